//! Runs what may crash or hang, which is any library or driver, in a copy of this program with a time limit.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::units;

/// The marker between whatever libraries print and the child's answer.
const ANSWER: &str = "\nanswer of the child: ";
const MAX_OUTPUT: usize = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A variable's new value, or `None` to remove it.
pub type EnvChange = (String, Option<String>);

#[derive(Clone)]
pub struct ChildRunner {
    limit: Duration,
    /// Changes that the child makes itself, so that like NCCL's files they come too late for the dynamic loader.
    changes: Vec<EnvChange>,
}

impl ChildRunner {
    pub fn new(limit: Duration) -> Self {
        Self { limit, changes: Vec::new() }
    }

    pub fn with(&self, changes: impl IntoIterator<Item = EnvChange>) -> Self {
        Self { changes: self.changes.iter().cloned().chain(changes).collect(), ..*self }
    }

    /// Runs a task in a new child. The error is the task's own, or tells how the child ended.
    pub fn run<T: DeserializeOwned>(&self, task: impl Serialize) -> Result<T> {
        let request = serde_json::to_vec(&(task, &self.changes))?;
        let (reader, writer) = io::pipe()?;
        let mut child = Command::new(std::env::current_exe()?)
            .args(["doctor", "--child"])
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()
            .context("cannot start a child process")?;
        let mut input = child.stdin.take().expect("it is piped");
        thread::spawn(move || input.write_all(&request));
        let (status, output) = self.watch(&mut child, reader)?;
        let output = String::from_utf8_lossy(&output);
        let (printed, answer) = output.rsplit_once(ANSWER).unwrap_or((&output, ""));
        let ending = match (status, status.and_then(|status| status.signal())) {
            (None, _) => format!("it hung, and was stopped after {}", units::duration(self.limit)),
            (_, Some(signal)) => {
                format!("it crashed with {}", Signal::try_from(signal).map_or("a signal", Signal::as_str))
            }
            (Some(status), _) if !status.success() || answer.is_empty() => {
                format!("it ended early ({status})")
            }
            _ => {
                let answer: Result<T, String> =
                    serde_json::from_str(answer.lines().next().unwrap_or_default())?;
                return answer.map_err(|cause| anyhow!(cause));
            }
        };
        match printed.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => bail!("{ending}, having printed {:?}", line.chars().take(200).collect::<String>()),
            None => bail!(ending),
        }
    }

    /// Collects the child's output and its status, which is `None` after a timeout. It does not wait for the pipe to
    /// close, since a process that the child forked may hold it.
    fn watch(&self, child: &mut Child, mut reader: io::PipeReader) -> Result<(Option<ExitStatus>, Vec<u8>)> {
        let (sender, chunks) = mpsc::sync_channel(16);
        thread::spawn(move || {
            let mut chunk = vec![0; 1 << 16];
            while reader
                .read(&mut chunk)
                .is_ok_and(|len| len > 0 && sender.send(chunk[..len].to_vec()).is_ok())
            {}
        });
        let (began, mut output) = (Instant::now(), Vec::new());
        while began.elapsed() < self.limit {
            let status = child.try_wait()?;
            match (
                chunks.recv_timeout(if status.is_some() { 50 * POLL_INTERVAL } else { POLL_INTERVAL }),
                status,
            ) {
                (Ok(chunk), _) => {
                    output.drain(..output.len().saturating_sub(MAX_OUTPUT));
                    output.extend(chunk);
                }
                (Err(_), Some(_)) => return Ok((status, output)),
                (Err(RecvTimeoutError::Disconnected), None) => thread::sleep(POLL_INTERVAL / 10),
                (Err(RecvTimeoutError::Timeout), None) => (),
            }
        }
        child.kill()?;
        // A process that is stuck in a driver does not even die.
        let killed = Instant::now();
        while child.try_wait()?.is_none() && killed.elapsed() < 50 * POLL_INTERVAL {
            thread::sleep(POLL_INTERVAL);
        }
        Ok((None, output))
    }
}

/// The child's side: reads its task, and gives the text to print.
pub fn serve<T: DeserializeOwned>(run: impl FnOnce(T) -> Result<Value>) -> Result<String> {
    // SAFETY: this option takes one integer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let (task, changes): (T, Vec<EnvChange>) = serde_json::from_reader(io::stdin().lock())?;
    for (name, value) in changes {
        // SAFETY: the process has no other thread yet.
        unsafe {
            match value {
                Some(value) => std::env::set_var(name, value),
                None => std::env::remove_var(name),
            }
        }
    }
    Ok(format!("{ANSWER}{}\n", serde_json::to_string(&run(task).map_err(|cause| format!("{cause:#}")))?))
}
