//! The query socket. The event loop waits for no client, and pauses between answers.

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
use crate::observe::query::{self, AnyRequest, MAX_REQUEST_LEN, Request};
use crate::observe::sockets::{Name, Published};
use crate::runtime::event_loop::HANDLER_TOKEN;
use crate::sys::fork::ParentOnly;
use crate::sys::{exit, random};

const MAX_CLIENTS: usize = 8;
const BACKLOG: i32 = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// The shorter timeouts after which a stalled client makes room for a new one.
const REQUEST_TIMEOUT_WHEN_FULL: Duration = Duration::from_millis(100);
const REPLY_TIMEOUT_WHEN_FULL: Duration = Duration::from_secs(1);
/// The longest pause. One is three times as long as its answer took, but the process may have been stopped in that.
const MAX_PAUSE: Duration = Duration::from_secs(1);

fn answer(monitor: &Monitor, request: AnyRequest, uid: u32) -> Vec<u8> {
    match request {
        AnyRequest::Nic(request) => query::answer(monitor.marks.answer(request, uid, Instant::now())),
        AnyRequest::Query(Request::Trace { id, action }) => query::answer(monitor.tracer.answer(id, action)),
        AnyRequest::Query(Request::Status) => query::answer(monitor.status()),
    }
}

/// The query socket and its clients. All share one token: they are few, and any event has each of them looked at.
pub struct Queries {
    // First, so that the files go before the socket closes.
    _files: Arc<Published>,
    listener: ParentOnly<Socket>,
    clients: VecDeque<Client>,
    /// There may be work that no further event will announce.
    is_due: bool,
    paused_until: Instant,
}

struct Client {
    socket: ParentOnly<Socket>,
    /// As the kernel gives it.
    uid: u32,
    stage: Stage,
    moved_at: Instant,
    deadline: Instant,
}

enum Stage {
    Receiving(Vec<u8>),
    Replying { reply: Vec<u8>, sent: usize },
}

impl Queries {
    /// Opens the socket. `None` if it is turned off or cannot be made; the job goes on either way.
    pub fn open(config: &Config, monitor: &Monitor, registry: &Registry) -> Option<Self> {
        let parent = &config.query_dir;
        let open = || {
            let listener = ParentOnly::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))?;
            let (name, status) =
                (Name::of_this_process(random::nonce() as u32), snapshot::to_json(&monitor.status()));
            let files = Arc::new(Published::new(parent, name, &listener, BACKLOG, status.as_bytes())?);
            registry.register(&mut SourceFd(&listener.as_raw_fd()), HANDLER_TOKEN, Interest::READABLE)?;
            log::debug!("answering queries on {}", files.socket().display());
            let weak = Arc::downgrade(&files);
            exit::before_exit(move || {
                if let Some(files) = weak.upgrade() {
                    files.remove();
                }
            });
            Ok(Self {
                _files: files,
                listener,
                clients: VecDeque::new(),
                is_due: false,
                paused_until: Instant::now(),
            })
        };
        let warn = |cause: &io::Error| {
            log::warn!(
                "`keel status` will not see this process: no query socket in {}: {cause}; set \
                 NCCL_KEEL_QUERY_DIR to a writable directory, or NCCL_KEEL_QUERY=0",
                parent.display()
            )
        };
        config.query.then(open)?.inspect_err(warn).ok()
    }

    pub fn on_ready(&mut self) {
        self.is_due = true;
    }

    /// Has the clients looked at: deadlines, and a backlog that had to wait, bring no event.
    pub fn tick(&mut self) {
        self.is_due |= !self.clients.is_empty();
    }

    /// When `advance` next has work, if that is known.
    pub fn due_at(&self) -> Option<Instant> {
        self.is_due.then_some(self.paused_until)
    }

    pub fn advance(&mut self, monitor: &Monitor, registry: &Registry, now: Instant) {
        if self.due_at().is_none_or(|due| now < due) {
            return;
        }
        let began = Instant::now();
        // One answer a turn, as it may be long.
        let mut may_answer = true;
        let mut has_waiting_client = false;
        self.clients.retain_mut(|client| {
            if let Stage::Receiving(_) = client.stage {
                if !may_answer {
                    has_waiting_client = true;
                    return true;
                }
                match client.read_request() {
                    Ok(None) => return now < client.deadline,
                    Ok(Some(request)) => {
                        client.reply(
                            request
                                .map_or_else(query::refusal, |request| answer(monitor, request, client.uid)),
                        );
                        may_answer = false;
                    }
                    Err(_) => return false,
                }
            }
            client.send().is_ok_and(|is_done| !is_done && now < client.deadline)
        });
        self.is_due = has_waiting_client;
        self.accept(registry);
        self.paused_until = Instant::now() + MAX_PAUSE.min(began.elapsed() * 3);
    }

    fn accept(&mut self, registry: &Registry) {
        let now = Instant::now();
        for _ in 0..BACKLOG {
            let is_full = self.clients.len() == MAX_CLIENTS;
            let stalled = self.clients.iter().position(|client| client.is_stalled(now));
            if is_full && stalled.is_none() {
                return;
            }
            let accept =
                || self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).map(|(socket, _)| socket);
            // For want of descriptors too: the next client's event tries again.
            let Ok(socket) = ParentOnly::open(accept) else { return };
            let uid = getsockopt(&*socket, PeerCredentials).ok().map(|peer| peer.uid());
            let Some(uid) = uid.filter(|uid| [0, geteuid().as_raw()].contains(uid)) else {
                let _ = socket.send_with_flags(&query::forbidden(), libc::MSG_NOSIGNAL);
                continue;
            };
            let interest = Interest::READABLE | Interest::WRITABLE;
            if registry.register(&mut SourceFd(&socket.as_raw_fd()), HANDLER_TOKEN, interest).is_ok() {
                if let Some(stalled) = stalled.filter(|_| is_full) {
                    self.clients.remove(stalled);
                }
                let stage = Stage::Receiving(Vec::new());
                self.clients.push_back(Client {
                    socket,
                    uid,
                    stage,
                    moved_at: now,
                    deadline: now + REQUEST_TIMEOUT,
                });
            }
        }
        self.is_due = true;
    }
}

impl Client {
    fn is_stalled(&self, now: Instant) -> bool {
        let has_sent = || self.socket.peek(&mut [MaybeUninit::uninit()]).is_ok();
        match self.stage {
            Stage::Receiving(_) => now >= self.moved_at + REQUEST_TIMEOUT_WHEN_FULL && !has_sent(),
            Stage::Replying { .. } => now >= self.moved_at + REPLY_TIMEOUT_WHEN_FULL,
        }
    }

    /// Reads what has come. `None` until the request is whole.
    fn read_request(&mut self) -> io::Result<Option<Result<AnyRequest, String>>> {
        let Stage::Receiving(received) = &mut self.stage else { return Ok(None) };
        // Fails if the client gave up, as while this process was stopped. Its request must not take effect now.
        self.socket.send_with_flags(&[], libc::MSG_NOSIGNAL)?;
        let room = (MAX_REQUEST_LEN - received.len()) as u64;
        let has_ended = match (&*self.socket).take(room).read_to_end(received) {
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
            read => read.is_ok(),
        };
        Ok(match received.iter().position(|&byte| byte == b'\n') {
            Some(end) => Some(AnyRequest::decode(&received[..end])),
            None if received.len() == MAX_REQUEST_LEN => {
                Some(Err(format!("a request may have {MAX_REQUEST_LEN} bytes")))
            }
            None => has_ended.then(|| AnyRequest::decode(received)),
        })
    }

    fn reply(&mut self, reply: Vec<u8>) {
        self.stage = Stage::Replying { reply, sent: 0 };
        self.deadline = Instant::now() + REPLY_TIMEOUT;
    }

    /// Sends more of the reply. True once all is sent.
    fn send(&mut self) -> io::Result<bool> {
        let Stage::Replying { reply, sent } = &mut self.stage else { return Ok(false) };
        match self.socket.send_with_flags(&reply[*sent..], libc::MSG_NOSIGNAL) {
            Ok(more) => (*sent, self.moved_at) = (*sent + more, Instant::now()),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        Ok(*sent == reply.len())
    }
}
