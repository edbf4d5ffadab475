//! A control link: one non-blocking TCP connection that carries frames.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use socket2::{SockRef, TcpKeepalive};

use super::frame::{self, Decoder, Frame, LinkHeader, Violation};
use crate::config::Config;
use crate::sys::descriptors::lacks_descriptors;
use crate::sys::fork::ParentOnly;

/// `TCP_USER_TIMEOUT`. TCP alone would back off for a quarter of an hour before it gave a dead route up.
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);

/// Why a link ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The peer sent a FIN.
    #[error("it closed the TCP connection")]
    Closed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Violation(#[from] Violation),
}

/// Sets sockets up, and gives each a token that is never used again.
pub struct Sockets {
    pub registry: Registry,
    pub config: Arc<Config>,
    /// This host's addresses whose interfaces share no cable with an RDMA NIC.
    pub apart: Vec<IpAddr>,
    pub next_token: usize,
    /// The last dial found no descriptor, and the log has been told.
    pub cannot_dial: bool,
}

impl Sockets {
    pub fn dial(&mut self, address: SocketAddr) -> io::Result<TcpLink> {
        match ParentOnly::open(|| TcpStream::connect(address)) {
            Err(cause) if lacks_descriptors(&cause) => {
                let error = io::Error::other(format!("{cause}; raise `ulimit -n`"));
                if !std::mem::replace(&mut self.cannot_dial, true) {
                    log::warn!("cannot dial peers: {error}. Connections wait meanwhile");
                }
                Err(error)
            }
            opened => {
                self.cannot_dial = false;
                self.register(opened?)
            }
        }
    }

    pub fn register(&mut self, mut stream: ParentOnly<TcpStream>) -> io::Result<TcpLink> {
        let socket = SockRef::from(&*stream);
        // Some sandboxed kernels lack these. Silence is also noticed without them, only later.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
        let _ = socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(KEEPALIVE_IDLE).with_interval(Duration::from_secs(1)),
        );
        self.config.socket_rcvbuf.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
        self.config.socket_sndbuf.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
        let token = Token(self.next_token);
        self.next_token += 1;
        self.registry.register(&mut *stream, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(TcpLink {
            is_apart: stream.local_addr().is_ok_and(|local| self.apart.contains(&local.ip().to_canonical())),
            stream,
            token,
            decoder: Decoder::default(),
            unsent: frame::preamble(),
            write_error: None,
        })
    }
}

pub struct TcpLink {
    stream: ParentOnly<TcpStream>,
    pub token: Token,
    /// This end is at one of [`Sockets::apart`].
    pub is_apart: bool,
    decoder: Decoder,
    unsent: Vec<u8>,
    /// The socket's error, if a write took it. After that a read looks as if the peer had closed.
    write_error: Option<io::Error>,
}

/// A link on which the peer's `Hello` or `Welcome` has come, with what that said.
pub struct NewLink {
    pub link: TcpLink,
    pub header: LinkHeader,
}

impl TcpLink {
    /// Whether a dial has reached the other host's kernel.
    pub fn is_connected(&self) -> io::Result<bool> {
        self.stream.take_error()?.map_or_else(|| Ok(self.stream.peer_addr().is_ok()), Err)
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.queue(bytes);
        self.flush();
    }

    pub fn queue(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    /// Writes what the socket takes. A broken link also turns readable, so [`Self::receive`] reports errors.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(written) if written == self.unsent.len() => self.unsent = Vec::new(),
                Ok(written @ 1..) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // A broken pipe follows the peer's close, or an error that was taken earlier.
                Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::BrokenPipe) => {
                    self.write_error = Some(error);
                    return;
                }
                _ => return,
            }
        }
    }

    /// The next frame, if a whole one has arrived.
    pub fn receive(&mut self) -> Result<Option<Frame>, LinkError> {
        let mut chunk = [0; 4096];
        loop {
            if let Some(frame) = self.decoder.next_frame()? {
                return Ok(Some(frame));
            }
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(self.write_error.take().map_or(LinkError::Closed, LinkError::Io)),
                Ok(count) => self.decoder.feed(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
