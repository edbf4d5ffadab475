//! How the ranks find rank 0, and how it tells them from strangers.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keel::allowed_addresses;
use keel::config::Config;
use keel::observe::origin::Origin;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockAddr, Socket, Type};

use super::conductor::Team;
use super::launch::{Launch, Place, digest};
use super::line::Line;
use super::member::Member;
use super::protocol::{Greeting, Join, Order};
use super::text::ranks_in_words;
use crate::output::{printable, remark};
use crate::units::plural;

const GREETING_TIME: Duration = Duration::from_secs(10);
const DIAL_TIME: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);
/// Callers that have yet to greet, beyond one for each rank.
const MOST_STRANGERS: usize = 64;

/// Where rank 0 listens. Dropping it shuts it.
pub struct Door {
    listeners: Vec<Arc<Socket>>,
    name: String,
    arrivals: Receiver<Arrival>,
}

enum Arrival {
    Rank(Join, Line),
    OtherRelease(String),
    Stranger,
}

impl Door {
    pub fn open(launch: &Launch, config: &Config) -> Result<Self> {
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        let listeners = match &launch.place {
            Place::Local => vec![
                listen(&local_address(launch)?)
                    .context("another `keel bench` of this job is running here")?,
            ],
            Place::Tcp { hosts, port } => listen_on_tcp(hosts, *port, config)?,
        };
        let name = name_of(&listeners[0].local_addr()?);
        if launch.is_by_hand {
            let address = listeners[0].local_addr()?.as_socket().context("the listener has no port")?;
            let host =
                if address.ip().is_unspecified() { Origin::here().host } else { address.ip().to_string() };
            remark(&format!("waiting for: keel bench --connect {host} --port {}", address.port()));
        }
        let (sender, arrivals) = mpsc::channel();
        let listeners: Vec<_> = listeners.into_iter().map(Arc::new).collect();
        for listener in &listeners {
            let (listener, sender, job) =
                (listener.clone(), sender.clone(), Arc::<str>::from(launch.job.as_str()));
            let room = launch.size + MOST_STRANGERS;
            thread::spawn(move || accept(&listener, &job, room, &sender));
        }
        Ok(Self { listeners, name, arrivals })
    }

    /// Returns when the team is whole.
    pub fn admit(self, team: &mut Team, launch: &Launch, limit: Duration) -> Result<()> {
        let (start, mut strangers, mut missing) = (Instant::now(), 0, launch.size - 1);
        while missing > 0 && start.elapsed() < limit {
            team.check()?;
            match self.arrivals.recv_timeout(PAUSE) {
                Ok(Arrival::Rank(Join { rank, size, member }, line)) => {
                    if size != launch.size || !team.lacks(rank) {
                        let cause = format!(
                            "a process on {} joined as rank {rank} of {size}, but this job of {} has no such place \
                             free. Do two jobs have the same launcher's variables?",
                            printable(&member.host),
                            launch.size
                        );
                        line.writer().send(&Order::Abort(cause.clone()));
                        bail!(cause);
                    }
                    team.add(rank, member, line);
                    missing -= 1;
                }
                Ok(Arrival::OtherRelease(cause)) => bail!(cause),
                Ok(Arrival::Stranger) => strangers += 1,
                Err(_) => {}
            }
        }
        if strangers > 0 {
            remark(&format!("turned away {} that did not belong to this job", plural(strangers, "caller")));
        }
        ensure!(
            missing == 0,
            "{} did not join within {} s (--timeout). Rank 0 waited at {}: check that every rank has started, and \
             NCCL_SOCKET_IFNAME and any firewall",
            ranks_in_words((0..launch.size).filter(|&rank| team.lacks(rank))),
            limit.as_secs(),
            self.name
        );
        Ok(())
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        for listener in &self.listeners {
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

/// Each caller that has yet to greet has a thread, which holds a count of `job`.
fn accept(listener: &Socket, job: &Arc<str>, room: usize, arrivals: &Sender<Arrival>) {
    loop {
        match listener.accept() {
            Ok((socket, from)) if Arc::strong_count(job) <= room => {
                let (job, arrivals) = (job.clone(), arrivals.clone());
                thread::spawn(move || {
                    arrivals.send(greet(socket, &from, &job).unwrap_or(Arrival::Stranger)).is_ok()
                });
            }
            // A rank calls again.
            Ok(_) => {}
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

fn greet(socket: Socket, from: &SockAddr, job: &str) -> Result<Arrival> {
    let mut line = Line::new(socket)?;
    let greeting: Greeting = line.receive(GREETING_TIME)?;
    let is_ours = greeting.job == job;
    line.writer().send(&Greeting::of(if is_ours { job } else { "" }));
    ensure!(is_ours);
    Ok(match greeting.mismatch() {
        Some(mismatch) => Arrival::OtherRelease(format!("the rank at {} {mismatch}", name_of(from))),
        None => Arrival::Rank(line.receive(GREETING_TIME)?, line),
    })
}

/// Calls rank 0 until it answers.
pub fn join(launch: &Launch, config: &Config, member: Member, limit: Duration) -> Result<Line> {
    let start = Instant::now();
    let loopback = only_loopback(config)?;
    loop {
        let addresses = match (&launch.place, loopback) {
            (Place::Local, _) => Ok(vec![local_address(launch)?]),
            (Place::Tcp { port, .. }, Some(loopback)) => {
                Ok(vec![SocketAddr::new(loopback.ip(), *port).into()])
            }
            (Place::Tcp { hosts, port }, None) => {
                resolve(hosts, *port).map(|found| found.into_iter().map(SockAddr::from).collect())
            }
        };
        let mut causes = Vec::from_iter(addresses.as_ref().err().map(ToString::to_string));
        for address in addresses.unwrap_or_default() {
            let name = name_of(&address);
            match call(&address, &launch.job, GREETING_TIME.min(limit)) {
                Ok((greeting, line)) if greeting.job == launch.job => {
                    if let Some(mismatch) = greeting.mismatch() {
                        bail!("rank 0 at {name} {mismatch}");
                    }
                    line.writer().send(&Join { rank: launch.rank, size: launch.size, member });
                    return Ok(line);
                }
                Ok(_) => causes.push(format!("{name}: it is another job's; give this one another --port")),
                Err(cause) => causes.push(format!("{name}: {cause}")),
            }
        }
        ensure!(
            start.elapsed() < limit,
            "rank 0 was not found within {} s (--timeout): {}. {}",
            limit.as_secs(),
            causes.join("; "),
            match (&launch.place, loopback) {
                (Place::Local, _) => "Check that it has started",
                (_, Some(_)) =>
                    "Check that it has started on this host: NCCL_SOCKET_IFNAME allows only loopback",
                _ =>
                    "Check that it has started, and NCCL_SOCKET_IFNAME and any firewall; --connect names its host",
            }
        );
        thread::sleep((start.elapsed() / 4).clamp(PAUSE / 4, PAUSE * 10));
    }
}

fn call(address: &SockAddr, job: &str, limit: Duration) -> Result<(Greeting, Line)> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, DIAL_TIME)?;
    let mut line = Line::new(socket)?;
    line.writer().send(&Greeting::of(job));
    let greeting = line.receive(limit).map_err(|cause| anyhow!("what listens there {cause}"))?;
    Ok((greeting, line))
}

/// An abstract name needs no folder, and goes with its process.
fn local_address(launch: &Launch) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0keel-bench-{}-{:016x}", nix::unistd::getuid(), digest(&launch.job)))
}

fn name_of(address: &SockAddr) -> String {
    address.as_socket().map_or("a socket on this host".into(), |address| address.to_string())
}

fn resolve(hosts: &[String], port: u16) -> Result<Vec<SocketAddr>> {
    let mut found = Vec::new();
    for host in hosts {
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
        found.extend(addresses.map_err(|cause| anyhow!("{host}: {cause}"))?);
    }
    Ok(found)
}

/// The address to use, if `NCCL_SOCKET_IFNAME` keeps the job on this host.
fn only_loopback(config: &Config) -> Result<Option<SocketAddr>> {
    let first = config.socket_ifname.is_some().then(|| allowed_addresses(config)).transpose()?;
    Ok(first.map(|allowed| allowed[0]).filter(|address| address.ip().is_loopback()))
}

fn listen_on_tcp(hosts: &[String], mut port: u16, config: &Config) -> Result<Vec<Socket>> {
    let mut listen_on = |mut address: SocketAddr| -> Result<Socket> {
        address.set_port(port);
        let socket = listen(&address.into()).map_err(|cause| {
            anyhow!("cannot listen on {address}: {cause}. Give every rank another --port")
        })?;
        port = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        Ok(socket)
    };
    if let Some(loopback) = only_loopback(config)? {
        return Ok(vec![listen_on(loopback)?]);
    }
    if config.socket_ifname.is_none() {
        let any = listen_on((Ipv6Addr::UNSPECIFIED, 0).into());
        return Ok(vec![any.or_else(|_| listen_on((Ipv4Addr::UNSPECIFIED, 0).into()))?]);
    }
    let mut listeners =
        allowed_addresses(config)?.into_iter().map(&mut listen_on).collect::<Result<Vec<_>>>()?;
    // The others call the name that the launcher gave them, whichever interface that is on.
    listeners.extend(resolve(hosts, 0).into_iter().flatten().filter_map(|address| listen_on(address).ok()));
    Ok(listeners)
}

fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket)
}
