//! The client of a dynolog daemon. It runs on the event loop's tick, and never waits.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use socket2::{Domain, SockAddr, Socket, Type};

use super::tracing::Tracer;
use crate::config::Config;
use crate::observe::dynolog::{self, Reply, Status};
use crate::sys::fork::ParentOnly;
use crate::sys::{exit, random};

/// An unanswered request is repeated after this many polls. The daemon's queue is short, and PyTorch needs it too.
const REPLY_TIMEOUT_POLLS: u32 = 10;
const MAX_REPLY_LEN: usize = 64 << 10;
const MAX_REPLIES_PER_TICK: usize = 8;
/// More datagrams than the kernel keeps for a socket.
const MAX_QUEUED_DATAGRAMS: usize = 4096;
const MAX_ANCESTRY: usize = 8;
const MAX_WARNINGS: u32 = 8;

pub struct Dynolog {
    config: Arc<Config>,
    /// The socket. It is opened at the first poll that can, since the daemon may make its directory later.
    daemon: Option<DaemonSocket>,
    ancestry: Vec<i32>,
    next_poll: Instant,
    /// Whether the daemon could be reached when the log last heard of it.
    was_reached: Option<bool>,
    warnings: u32,
}

struct DaemonSocket {
    socket: ParentOnly<Socket>,
    /// Its path, or `None` if it is abstract.
    file: Option<PathBuf>,
    buffer: Vec<u8>,
    /// Whether it is connected, and so takes datagrams from the daemon alone.
    is_connected: bool,
    unanswered_polls: Option<u32>,
    reported: Option<Status>,
}

impl Dynolog {
    pub fn new(config: &Arc<Config>) -> Option<Self> {
        config.dynolog.then(|| Self {
            config: config.clone(),
            daemon: None,
            ancestry: ancestry(),
            next_poll: Instant::now(),
            was_reached: None,
            warnings: 0,
        })
    }

    pub fn tick(&mut self, tracer: &Tracer, now: Instant) {
        for _ in 0..MAX_REPLIES_PER_TICK {
            let Some(reply) = self.daemon.as_mut().and_then(DaemonSocket::receive) else { break };
            if let Err(error) = reply.and_then(|reply| self.handle_reply(tracer, reply)) {
                self.warn(format_args!("dynolog's reply {error}, and is passed over"));
            }
        }
        if now < self.next_poll {
            return;
        }
        self.next_poll = now + self.config.dynolog_poll;
        let polled = self.poll(tracer);
        match (self.was_reached.replace(polled.is_ok()), polled) {
            (None | Some(false), Ok(())) => {
                log::info!("polling dynolog as job {}", self.config.dynolog_job)
            }
            (None | Some(true), Err(cause)) => self.warn(format_args!(
                "cannot reach dynolog: {cause}. Check that it runs with --enable_ipc_monitor, and \
                 KINETO_IPC_SOCKET_DIR; the job goes on, and Keel keeps trying"
            )),
            _ => {}
        }
    }

    fn handle_reply(&self, tracer: &Tracer, reply: Reply) -> Result<(), String> {
        let Reply::Trace(asked) = reply else { return Ok(()) };
        let started = tracer.trace_to_file(asked.span, asked.path(self.ancestry[0]));
        started.map_err(|refusal| format!("asks for a trace while {refusal}"))
    }

    fn poll(&mut self, tracer: &Tracer) -> io::Result<()> {
        let daemon = match &mut self.daemon {
            Some(daemon) => daemon,
            None => self.daemon.insert(DaemonSocket::open(&self.config)?),
        };
        daemon.poll(&self.config, tracer, &self.ancestry).inspect_err(|_| daemon.is_connected = false)
    }

    fn warn(&mut self, text: std::fmt::Arguments) {
        self.warnings = self.warnings.saturating_add(1);
        log::log!(if self.warnings <= MAX_WARNINGS { log::Level::Warn } else { log::Level::Debug }, "{text}");
    }
}

impl DaemonSocket {
    fn open(config: &Config) -> io::Result<Self> {
        let socket = ParentOnly::open(|| Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None))?;
        let own = address(config, &format!("keel-{:016x}", random::nonce()))?;
        socket.bind(&own)?;
        let file = own.as_pathname().map(PathBuf::from);
        if let Some(file) = file.clone() {
            // The daemon may run as another user.
            let _ = fs::set_permissions(&file, Permissions::from_mode(0o666));
            exit::before_exit(move || drop(fs::remove_file(file)));
        }
        let buffer = vec![0; MAX_REPLY_LEN];
        Ok(Self { socket, file, buffer, is_connected: false, unanswered_polls: None, reported: None })
    }

    fn poll(&mut self, config: &Config, tracer: &Tracer, ancestry: &[i32]) -> io::Result<()> {
        let pid = ancestry[0];
        if let Some(polls) = &mut self.unanswered_polls {
            *polls += 1;
            if *polls < REPLY_TIMEOUT_POLLS {
                return Ok(());
            }
            (self.is_connected, self.unanswered_polls) = (false, None);
        }
        if !self.is_connected {
            let was_open_to_all = self.socket.peer_addr().is_err();
            self.socket.connect(&address(config, &config.dynolog_socket)?)?;
            if was_open_to_all {
                (0..MAX_QUEUED_DATAGRAMS).find(|_| self.receive().is_none());
            }
            (self.is_connected, self.reported) = (true, None);
            self.send(&dynolog::registration(config.dynolog_job, pid))?;
        }
        let status = tracer.status();
        if config.dynolog_status && self.reported.replace(status) != Some(status) {
            status.datagrams(config.dynolog_job, pid).iter().try_for_each(|datagram| self.send(datagram))?;
        }
        self.send(&dynolog::request(config.dynolog_job, ancestry))?;
        self.unanswered_polls = Some(0);
        Ok(())
    }

    fn send(&self, datagram: &[u8]) -> io::Result<()> {
        self.socket.send(datagram).map(drop)
    }

    /// The next reply, if one has come. A datagram longer than the buffer is cut, and then does not have the size that
    /// it states.
    fn receive(&mut self) -> Option<Result<Reply, String>> {
        self.socket.peer_addr().ok()?;
        let len = (&*self.socket).read(&mut self.buffer).ok()?;
        let reply = dynolog::parse_reply(&self.buffer[..len]);
        self.unanswered_polls.take_if(|_| reply != Ok(Reply::Registered));
        Some(reply)
    }
}

impl Drop for DaemonSocket {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = fs::remove_file(file);
        }
    }
}

/// A socket's address, spelled exactly as the daemon spells it: the daemon exits on hearing from a name that begins
/// otherwise.
fn address(config: &Config, name: &str) -> io::Result<SockAddr> {
    let text = match &config.dynolog_dir {
        Some(dir) => format!("{dir}/{name}"),
        None => format!("\0{name}\0"),
    };
    SockAddr::unix(OsStr::new(&text))
}

/// This process and its ancestors, so that `dyno gputrace --pids` can name a launcher.
fn ancestry() -> Vec<i32> {
    let parent_of = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok().filter(|&parent| parent > 1)
    };
    std::iter::successors(Some(std::process::id() as i32), parent_of).take(MAX_ANCESTRY).collect()
}
