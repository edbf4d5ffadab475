//! The control socket between a rank and rank 0. It carries lines of JSON; an empty line is a keepalive.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_LINE: usize = 1 << 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// The reading half. An error's text follows the other end's name: "rank 3" "has exited".
pub struct ControlSocket {
    writer: Writer,
    unread: Vec<u8>,
}

#[derive(Clone)]
pub struct Writer {
    socket: Arc<Socket>,
    lock: Arc<Mutex<()>>,
}

impl ControlSocket {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_read_timeout(Some(KEEPALIVE_INTERVAL))?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        if socket.local_addr()?.as_socket().is_some() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { writer: Writer { socket: socket.into(), lock: Arc::default() }, unread: Vec::new() })
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::new(one)?, Self::new(other)?))
    }

    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(line) = self.read()? {
                return parse(&line);
            }
            ensure!(start.elapsed() < limit, "does not answer");
        }
    }

    /// Starts a thread that sends keepalives, and delivers messages until `deliver` declines or the other end is lost.
    pub fn spawn_reader<T: DeserializeOwned + 'static>(
        mut self,
        keepalive_timeout: Duration,
        mut deliver: impl FnMut(Result<T>) -> bool + Send + 'static,
    ) {
        thread::spawn(move || {
            let mut last_keepalive = Instant::now();
            loop {
                let message = self.next_message(keepalive_timeout, &mut last_keepalive);
                let is_lost = message.is_err();
                if !deliver(message) || is_lost {
                    return;
                }
            }
        });
    }

    fn next_message<T: DeserializeOwned>(
        &mut self,
        keepalive_timeout: Duration,
        last_keepalive: &mut Instant,
    ) -> Result<T> {
        let mut quiet = Duration::ZERO;
        while quiet < keepalive_timeout {
            let start = Instant::now();
            if start - *last_keepalive >= KEEPALIVE_INTERVAL {
                self.writer.write(b"\n");
                *last_keepalive = start;
            }
            match self.read()? {
                Some(line) if line == b"\n" => quiet = Duration::ZERO,
                Some(line) => return parse(&line),
                // Time for which this process was itself stopped does not count.
                None => quiet += start.elapsed().min(KEEPALIVE_INTERVAL),
            }
        }
        bail!("has been silent for {} s: it is stopped, or its host is gone", keepalive_timeout.as_secs())
    }

    /// The next whole line, if it comes within one keepalive interval.
    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        if !self.unread.contains(&b'\n') {
            let mut chunk = [0; 16 << 10];
            match (&*self.writer.socket).read(&mut chunk) {
                Ok(count @ 1..) => self.unread.extend(&chunk[..count]),
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(cause) if cause.kind() != ErrorKind::ConnectionReset => {
                    bail!("cannot be read from: {cause}")
                }
                _ => bail!("has exited or was killed"),
            }
        }
        let end = self.unread.iter().position(|&byte| byte == b'\n');
        ensure!(end.unwrap_or(self.unread.len()) <= MAX_LINE, "sent a line that is too long");
        Ok(end.map(|end| self.unread.drain(..=end).collect()))
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|_| anyhow!("sent something that is no message of `keel bench`"))
}

impl Writer {
    pub fn send(&self, message: &impl Serialize) {
        let mut line = serde_json::to_vec(message).expect("messages have no maps");
        line.push(b'\n');
        self.write(&line);
    }

    /// Writes, and ignores errors: the reading half notices a lost peer, and knows more about why.
    fn write(&self, bytes: &[u8]) {
        let _guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = (&*self.socket).write_all(bytes);
    }
}
