//! One request to one process.

use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use keel::observe::query::{self, Reply, VERSION};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Target, procfs};
use crate::units;

/// How often the kernel is asked about a process that says nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// For a process that the kernel shows to be running, and so may only be short of CPU time.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// For one in a pid namespace that we cannot see into.
const HIDDEN_PID_TIMEOUT: Duration = Duration::from_millis(750);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REPLY: usize = 1 << 30;

pub enum Failure {
    Gone,
    Forbidden,
    Stopped(&'static str),
    Silent(String),
    Unreadable(String),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Self::Gone,
            ErrorKind::PermissionDenied => Self::Forbidden,
            _ => Self::Unreadable(format!("cannot ask it: {cause}")),
        }
    }
}

struct SilenceTimer {
    pid: Option<u32>,
    quiet_since: Instant,
    was_stopped: bool,
}

impl SilenceTimer {
    fn new(target: &Target) -> Self {
        Self { pid: target.origin.host_pid, quiet_since: Instant::now(), was_stopped: false }
    }

    fn check(&mut self) -> Result<(), Failure> {
        let stop = self.pid.and_then(procfs::how_stopped);
        // Twice in a row, since a tracer stops a process for moments.
        if let (true, Some(how)) = (std::mem::replace(&mut self.was_stopped, stop.is_some()), stop) {
            return Err(Failure::Stopped(how));
        }
        let (timeout, guess) = match self.pid {
            Some(_) => (
                SILENCE_TIMEOUT,
                "it is not stopped, so it is starved, out of descriptors or stuck in the kernel",
            ),
            None => (HIDDEN_PID_TIMEOUT, "it is probably stopped, but its pid namespace is out of sight"),
        };
        if self.quiet_since.elapsed() >= timeout {
            return Err(Failure::Silent(format!("no answer in {}; {guess}", units::duration(timeout))));
        }
        Ok(())
    }
}

pub fn ask<T: DeserializeOwned>(target: &Target, request: &impl Serialize) -> Result<T, Failure> {
    let reply = exchange(target, request)?;
    let newer = |version| {
        Failure::Unreadable(format!("it is newer than this tool: it speaks version {version}, not {VERSION}"))
    };
    match serde_json::from_slice::<Reply<T>>(&reply) {
        Ok(Reply { version, .. }) if version > VERSION => Err(newer(version)),
        Ok(Reply { answer: Some(answer), .. }) => Ok(answer),
        Ok(Reply { forbidden: true, .. }) => Err(Failure::Forbidden),
        Ok(Reply { error, .. }) => {
            Err(Failure::Unreadable(format!("it refused: {}", error.unwrap_or_default())))
        }
        Err(cause) => Err(match serde_json::from_slice::<Reply<IgnoredAny>>(&reply) {
            Ok(Reply { version, .. }) if version > VERSION => newer(version),
            _ if has_ended(target) => Failure::Gone,
            _ => Failure::Unreadable(format!("its answer is damaged: {cause}")),
        }),
    }
}

/// Whether the process has exited. It waits a moment, since a dying process closes its sockets one by one.
fn has_ended(target: &Target) -> bool {
    thread::sleep(POLL_INTERVAL);
    !target.dir.living().is_ok_and(|names| names.contains(&target.name))
}

fn exchange(target: &Target, request: &impl Serialize) -> Result<Vec<u8>, Failure> {
    let (began, mut timer) = (Instant::now(), SilenceTimer::new(target));
    let mut stream = loop {
        match target.dir.connect(&target.name) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => timer.check()?,
            connected => break connected?,
        }
        thread::sleep(POLL_INTERVAL);
    };
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(POLL_INTERVAL))?;
    stream.set_write_timeout(Some(HIDDEN_PID_TIMEOUT))?;
    // A process that refuses the request has still written why.
    let _ = stream.write_all(&query::encode(request));
    let (mut reply, mut piece) = (Vec::new(), vec![0; 1 << 16]);
    while reply.last() != Some(&b'\n') {
        match stream.read(&mut piece) {
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                timer.check()?
            }
            Ok(0) | Err(_) => break,
            Ok(_) if reply.len() > MAX_REPLY || began.elapsed() > REQUEST_TIMEOUT => {
                return Err(Failure::Unreadable("its answer does not end".into()));
            }
            Ok(len) => {
                reply.extend_from_slice(&piece[..len]);
                timer = SilenceTimer::new(target);
            }
        }
    }
    Ok(reply)
}
