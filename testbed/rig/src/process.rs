//! A child that reads orders from its standard input and answers on its standard output, as lines of JSON.
//!
//! So it works the same under `unshare`, valgrind or ssh.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Begins an answer, to tell it from whatever else the child prints.
const RECORD_SEPARATOR: char = '\x1e';

/// The parent's end. Dropping it ends the child.
pub struct Process {
    /// `None` for a process that a child has forked.
    child: Option<Child>,
    socket: BufReader<UnixStream>,
    is_busy: bool,
}

impl Process {
    /// `timeout` bounds the wait for each answer.
    pub fn start(mut command: Command, timeout: Option<Duration>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Self::new(Some(child), ours, timeout)
    }

    pub(crate) fn new(child: Option<Child>, socket: UnixStream, timeout: Option<Duration>) -> Result<Self> {
        socket.set_read_timeout(timeout)?;
        Ok(Self { child, socket: BufReader::new(socket), is_busy: false })
    }

    /// Gives an order without waiting, so that a peer can be given its part.
    pub fn tell(&mut self, order: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        self.is_busy = true;
        self.socket.get_mut().write_all(line.as_bytes()).context("the process has ended")
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        for line in (&mut self.socket).lines() {
            match line.as_ref().map(|line| line.split_once(RECORD_SEPARATOR)) {
                Ok(Some((_, json))) => {
                    self.is_busy = false;
                    return serde_json::from_str(json)
                        .with_context(|| format!("the process answered {json}"));
                }
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the process hangs"),
                Err(_) => break,
            }
        }
        bail!("the process has ended")
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        self.tell(order)?;
        self.answer()
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.child.is_none()
    }

    pub(crate) fn kill(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A busy one may wait for a peer that has failed. An idle one ends with its input.
        if self.is_busy {
            self.kill();
        }
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}

/// In the child: waits for the next order. `None` once the parent has dropped its end.
pub fn next_order<T: DeserializeOwned>() -> Option<T> {
    let line = io::stdin().lines().next()?.ok()?;
    Some(serde_json::from_str(&line).expect("the parent is another build"))
}

/// In the child: answers the last order.
pub fn reply(answer: &impl Serialize) {
    println!("{RECORD_SEPARATOR}{}", serde_json::to_string(answer).expect("an answer is plain data"));
}
