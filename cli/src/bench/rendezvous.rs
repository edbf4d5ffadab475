//! The rendezvous: the ranks connect to rank 0, which rejects whatever is not of this job.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keel::allowed_addresses;
use keel::config::Config;
use keel::observe::origin::Origin;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockAddr, Socket, Type};

use super::control::ControlSocket;
use super::coordinator::Coordinator;
use super::launch::{Launch, Rendezvous, digest};
use super::protocol::{Hello, Instruction, Join};
use super::rank_info::RankInfo;
use super::text::ranks_in_words;
use crate::output::{abridged, printable, remark};
use crate::units::plural;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many connections may await their hello, beyond one for each rank.
const MAX_EXTRA_PENDING: usize = 64;
const MAX_CAUSES: usize = 8;

/// Rank 0's listening sockets. Dropping it closes them.
pub struct Acceptor {
    listeners: Vec<Arc<Socket>>,
    name: String,
    arrivals: Receiver<Arrival>,
}

enum Arrival {
    Rank(Join, ControlSocket),
    OtherRelease(String),
    Rejected,
}

impl Acceptor {
    pub fn open(launch: &Launch, config: &Config) -> Result<Self> {
        if let Ok((_, max)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, max, max);
        }
        let listeners = match &launch.rendezvous {
            Rendezvous::Local => vec![
                listen(&local_address(launch)?)
                    .context("another `keel bench` of this job is running here")?,
            ],
            Rendezvous::Tcp { hosts, port } => listen_on_tcp(hosts, *port, config)?,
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
            let max_pending = launch.size + MAX_EXTRA_PENDING;
            thread::spawn(move || accept(&listener, &job, max_pending, &sender));
        }
        Ok(Self { listeners, name, arrivals })
    }

    /// Adds ranks to the coordinator until all have joined.
    pub fn accept_ranks(self, coordinator: &mut Coordinator, launch: &Launch, limit: Duration) -> Result<()> {
        let (start, mut rejected, mut missing) = (Instant::now(), 0, launch.size - 1);
        while missing > 0 && start.elapsed() < limit {
            coordinator.check()?;
            match self.arrivals.recv_timeout(POLL_INTERVAL) {
                Ok(Arrival::Rank(Join { rank, size, info }, control)) => {
                    if size != launch.size || !coordinator.is_missing(rank) {
                        let cause = format!(
                            "a process on {} joined as rank {rank} of {size}, but this job of {} has no such place \
                             free. Do two jobs have the same launcher's variables?",
                            printable(&info.host),
                            launch.size
                        );
                        control.writer().send(&Instruction::Abort(cause.clone()));
                        bail!(cause);
                    }
                    coordinator.add(rank, info, control);
                    missing -= 1;
                }
                Ok(Arrival::OtherRelease(cause)) => bail!(cause),
                Ok(Arrival::Rejected) => rejected += 1,
                Err(_) => {}
            }
        }
        if rejected > 0 {
            remark(&format!("rejected {} that did not belong to this job", plural(rejected, "connection")));
        }
        ensure!(
            missing == 0,
            "{} did not join within {} s (--timeout). Rank 0 waited at {}: check that every rank has started, and \
             NCCL_SOCKET_IFNAME and any firewall",
            ranks_in_words((0..launch.size).filter(|&rank| coordinator.is_missing(rank))),
            limit.as_secs(),
            self.name
        );
        Ok(())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        for listener in &self.listeners {
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

/// The accept loop. Each connection that awaits its hello has a thread, which the references to `job` count.
fn accept(listener: &Socket, job: &Arc<str>, max_pending: usize, arrivals: &Sender<Arrival>) {
    loop {
        match listener.accept() {
            Ok((socket, from)) if Arc::strong_count(job) <= max_pending => {
                let (job, arrivals) = (job.clone(), arrivals.clone());
                thread::spawn(move || {
                    arrivals.send(handshake(socket, &from, &job).unwrap_or(Arrival::Rejected)).is_ok()
                });
            }
            // Too many are pending. A real rank retries.
            Ok(_) => {}
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(POLL_INTERVAL),
        }
    }
}

fn handshake(socket: Socket, from: &SockAddr, job: &str) -> Result<Arrival> {
    let mut control = ControlSocket::new(socket)?;
    let hello: Hello = control.receive(HELLO_TIMEOUT)?;
    let is_ours = hello.job == job;
    control.writer().send(&Hello::of(if is_ours { job } else { "" }));
    ensure!(is_ours);
    Ok(match hello.mismatch() {
        Some(mismatch) => Arrival::OtherRelease(format!("the rank at {} {mismatch}", name_of(from))),
        None => Arrival::Rank(control.receive(HELLO_TIMEOUT)?, control),
    })
}

/// Connects to rank 0, and retries until it answers.
pub fn join(launch: &Launch, config: &Config, info: RankInfo, limit: Duration) -> Result<ControlSocket> {
    let start = Instant::now();
    let loopback = only_loopback(config)?;
    loop {
        // One at a time, since there may be many hosts to look up.
        let addresses: Box<dyn Iterator<Item = Result<SockAddr>>> = match (&launch.rendezvous, loopback) {
            (Rendezvous::Local, _) => Box::new(iter::once(Ok(local_address(launch)?))),
            (Rendezvous::Tcp { port, .. }, Some(loopback)) => {
                Box::new(iter::once(Ok(SocketAddr::new(loopback.ip(), *port).into())))
            }
            (Rendezvous::Tcp { hosts, port }, None) => {
                Box::new(resolve(hosts, *port).map(|found| found.map(SockAddr::from)))
            }
        };
        let mut causes = Vec::new();
        for address in addresses {
            if !causes.is_empty() && start.elapsed() >= limit {
                break;
            }
            let Ok(address) = address.inspect_err(|cause| causes.push(cause.to_string())) else { continue };
            let name = name_of(&address);
            match connect(&address, &launch.job, HELLO_TIMEOUT.min(limit)) {
                Ok((hello, control)) if hello.job == launch.job => {
                    if let Some(mismatch) = hello.mismatch() {
                        bail!("rank 0 at {name} {mismatch}");
                    }
                    control.writer().send(&Join { rank: launch.rank, size: launch.size, info });
                    return Ok(control);
                }
                Ok(_) => causes.push(format!("{name}: it is another job's; give this one another --port")),
                Err(cause) => causes.push(format!("{name}: {cause}")),
            }
        }
        ensure!(
            start.elapsed() < limit,
            "rank 0 was not found within {} s (--timeout): {}. {}",
            limit.as_secs(),
            abridged(causes, MAX_CAUSES, "").join("; "),
            match (&launch.rendezvous, loopback) {
                (Rendezvous::Local, _) => "Check that it has started",
                (_, Some(_)) =>
                    "Check that it has started on this host: NCCL_SOCKET_IFNAME allows only loopback",
                _ =>
                    "Check that it has started, and NCCL_SOCKET_IFNAME and any firewall; --connect names its host",
            }
        );
        thread::sleep((start.elapsed() / 4).clamp(POLL_INTERVAL / 4, POLL_INTERVAL * 10));
    }
}

fn connect(address: &SockAddr, job: &str, limit: Duration) -> Result<(Hello, ControlSocket)> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, CONNECT_TIMEOUT)?;
    let mut control = ControlSocket::new(socket)?;
    control.writer().send(&Hello::of(job));
    let hello = control.receive(limit).map_err(|cause| anyhow!("what listens there {cause}"))?;
    Ok((hello, control))
}

/// The Unix socket of a job on one host. Its name is abstract, so it needs no directory and goes with its process.
fn local_address(launch: &Launch) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0keel-bench-{}-{:016x}", nix::unistd::getuid(), digest(&launch.job)))
}

fn name_of(address: &SockAddr) -> String {
    address.as_socket().map_or("a socket on this host".into(), |address| address.to_string())
}

/// Each host's addresses, or why it has none.
fn resolve(hosts: &[String], port: u16) -> impl Iterator<Item = Result<SocketAddr>> {
    hosts.iter().flat_map(move |host| match (host.trim_matches(['[', ']']), port).to_socket_addrs() {
        Ok(addresses) => addresses.map(Ok).collect(),
        Err(cause) => vec![Err(anyhow!("{host}: {cause}"))],
    })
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
    // The other ranks connect to the name that the launcher gave them, whichever interface that is on.
    listeners.extend(resolve(hosts, 0).flatten().filter_map(|address| listen_on(address).ok()));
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
