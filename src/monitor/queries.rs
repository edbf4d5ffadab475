//! The query socket. The event loop waits for no client, and rests between answers.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use socket2::{Domain, Socket, Type};

use super::{Monitor, snapshot};
use crate::config::Config;
use crate::observe::query::{self, MAX_REQUEST_LEN, Request};
use crate::observe::sockets::{Name, Published};
use crate::runtime::event_loop::HANDLER_TOKEN;
use crate::sys::fork::ParentOnly;
use crate::sys::{exit, random};

const MOST_CLIENTS: usize = 8;
const BACKLOG: i32 = 64;
const TIME_TO_ASK: Duration = Duration::from_secs(2);
const TIME_TO_READ: Duration = Duration::from_secs(10);
/// A client that has stalled for this long gives way when there is no room.
const GRACE_TO_ASK: Duration = Duration::from_millis(100);
const GRACE_TO_READ: Duration = Duration::from_secs(1);
/// The process may have been stopped in the middle of an answer.
const LONGEST_REST: Duration = Duration::from_secs(1);

fn answer(monitor: &Monitor, request: Request) -> Vec<u8> {
    match request {
        Request::Trace { id, action } => query::answer(monitor.tracer.answer(id, action)),
        Request::Status => query::answer(monitor.status()),
    }
}

/// The listener and all clients share one token: they are few, and any event has each of them looked at.
pub struct Queries {
    // First, so that the files go before the socket closes.
    _files: Arc<Published>,
    listener: ParentOnly<Socket>,
    clients: VecDeque<Client>,
    /// There may be work that no further event will announce.
    is_due: bool,
    rests_until: Instant,
}

struct Client {
    socket: ParentOnly<Socket>,
    stage: Stage,
    moved_at: Instant,
    deadline: Instant,
}

enum Stage {
    Asking(Vec<u8>),
    Reading { reply: Vec<u8>, sent: usize },
}

impl Queries {
    /// `None` if it is turned off or cannot be made. The job goes on either way.
    pub fn open(config: &Config, monitor: &Monitor, registry: &Registry) -> Option<Self> {
        let parent = &config.query_dir;
        let open = || {
            let listener = ParentOnly::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))?;
            let (name, card) =
                (Name::of_this_process(random::nonce() as u32), snapshot::to_json(&monitor.status()));
            let files = Arc::new(Published::new(parent, name, &listener, BACKLOG, card.as_bytes())?);
            registry.register(&mut SourceFd(&listener.as_raw_fd()), HANDLER_TOKEN, Interest::READABLE)?;
            log::debug!("answering queries on {}", files.socket().display());
            let left = Arc::downgrade(&files);
            exit::before_exit(move || left.upgrade().iter().for_each(|files| files.remove()));
            Ok(Self {
                _files: files,
                listener,
                clients: VecDeque::new(),
                is_due: false,
                rests_until: Instant::now(),
            })
        };
        let warn = |cause: &io::Error| {
            log::warn!(
                "`keel status` will not see this process: no query socket in {}: {cause}; set \
                 NCCL_KEEL_QUERY_DIR to a writable folder, or NCCL_KEEL_QUERY=0",
                parent.display()
            )
        };
        config.query.then(open)?.inspect_err(warn).ok()
    }

    pub fn on_ready(&mut self) {
        self.is_due = true;
    }

    /// Deadlines, and a backlog that had to wait, have no event.
    pub fn tick(&mut self) {
        self.is_due |= !self.clients.is_empty();
    }

    /// When `advance` next has work, if that is known.
    pub fn due_at(&self) -> Option<Instant> {
        self.is_due.then_some(self.rests_until)
    }

    pub fn advance(&mut self, monitor: &Monitor, registry: &Registry, now: Instant) {
        if self.due_at().is_none_or(|due| now < due) {
            return;
        }
        let began = Instant::now();
        // One answer a turn, as it may be long.
        let mut may_answer = true;
        let mut is_waited_for = false;
        self.clients.retain_mut(|client| {
            if let Stage::Asking(_) = client.stage {
                if !may_answer {
                    is_waited_for = true;
                    return true;
                }
                match client.listen() {
                    Ok(None) => return now < client.deadline,
                    Ok(Some(request)) => {
                        client.reply(request.map_or_else(query::refusal, |request| answer(monitor, request)));
                        may_answer = false;
                    }
                    Err(_) => return false,
                }
            }
            client.send().is_ok_and(|is_done| !is_done && now < client.deadline)
        });
        self.is_due = is_waited_for;
        self.accept(registry);
        self.rests_until = Instant::now() + LONGEST_REST.min(began.elapsed() * 3);
    }

    fn accept(&mut self, registry: &Registry) {
        let now = Instant::now();
        for _ in 0..BACKLOG {
            let is_full = self.clients.len() == MOST_CLIENTS;
            let stalled = self.clients.iter().position(|client| client.is_stalled(now));
            if is_full && stalled.is_none() {
                return;
            }
            let accept =
                || self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).map(|(socket, _)| socket);
            // For want of descriptors too: the next caller's event tries again.
            let Ok(socket) = ParentOnly::open(accept) else { return };
            let is_allowed = getsockopt(&*socket, PeerCredentials)
                .is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()));
            let interest = Interest::READABLE | Interest::WRITABLE;
            if !is_allowed {
                let _ = socket.send_with_flags(&query::forbidden(), libc::MSG_NOSIGNAL);
            } else if registry.register(&mut SourceFd(&socket.as_raw_fd()), HANDLER_TOKEN, interest).is_ok() {
                stalled.filter(|_| is_full).and_then(|stalled| self.clients.remove(stalled));
                let stage = Stage::Asking(Vec::new());
                self.clients.push_back(Client { socket, stage, moved_at: now, deadline: now + TIME_TO_ASK });
            }
        }
        self.is_due = true;
    }
}

impl Client {
    fn is_stalled(&self, now: Instant) -> bool {
        let has_spoken = || self.socket.peek(&mut [MaybeUninit::uninit()]).is_ok();
        match self.stage {
            Stage::Asking(_) => now >= self.moved_at + GRACE_TO_ASK && !has_spoken(),
            Stage::Reading { .. } => now >= self.moved_at + GRACE_TO_READ,
        }
    }

    /// `None` until the request is whole.
    fn listen(&mut self) -> io::Result<Option<Result<Request, String>>> {
        let Stage::Asking(heard) = &mut self.stage else { return Ok(None) };
        // Fails if the client gave up, as while this process was stopped. Its request must not take effect now.
        self.socket.send_with_flags(&[], libc::MSG_NOSIGNAL)?;
        let room = (MAX_REQUEST_LEN - heard.len()) as u64;
        let has_ended = match (&*self.socket).take(room).read_to_end(heard) {
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
            read => read.is_ok(),
        };
        Ok(match heard.iter().position(|&byte| byte == b'\n') {
            Some(end) => Some(Request::decode(&heard[..end])),
            None if heard.len() == MAX_REQUEST_LEN => {
                Some(Err(format!("a request may have {MAX_REQUEST_LEN} bytes")))
            }
            None => has_ended.then(|| Request::decode(heard)),
        })
    }

    fn reply(&mut self, reply: Vec<u8>) {
        self.stage = Stage::Reading { reply, sent: 0 };
        self.deadline = Instant::now() + TIME_TO_READ;
    }

    /// True once all is sent.
    fn send(&mut self) -> io::Result<bool> {
        let Stage::Reading { reply, sent } = &mut self.stage else { return Ok(false) };
        match self.socket.send_with_flags(&reply[*sent..], libc::MSG_NOSIGNAL) {
            Ok(more) => (*sent, self.moved_at) = (*sent + more, Instant::now()),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        Ok(*sent == reply.len())
    }
}
