//! The controller's hold on one end.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use keel_driver::DEFAULT_TIMEOUT;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::end::protocol::{Answer, Failure, Order, Status};

/// NCCL limits the length of a line, so a long warning comes in pieces.
const CONTINUED: &str = "(continued)";
/// The start of a long error, said again for `ncclGetLastError`.
const SHORTENED: &str = "(in full above)";
/// It comes with the first fatal error, which the cases check by itself.
const DUMP_NOTICE: &str = "the events that led to the next error go to";

pub struct Process {
    child: Child,
    channel: BufReader<UnixStream>,
    pub status: Status,
    /// Every line, with the time at which the controller heard of it.
    pub log: Vec<(Instant, String)>,
    /// Those that no check has accounted for yet.
    pub warnings: Vec<String>,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        let child =
            command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).spawn()?;
        let (channel, status) = (BufReader::new(ours), Status::default());
        Ok(Self { child, channel, status, log: Vec::new(), warnings: Vec::new() })
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.child.id().try_into()?);
        kill(pid, signal)?;
        // Its threads may answer the peer until all of them have stopped.
        if signal == Signal::SIGSTOP {
            waitpid(pid, Some(WaitPidFlag::WUNTRACED))?;
        }
        Ok(())
    }

    pub fn tell(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        self.channel.get_mut().write_all(line.as_bytes()).context("an end has died")
    }

    /// The result of the last order.
    pub fn hear(&mut self) -> Result<Result<Vec<u8>, Failure>> {
        let mut line = String::new();
        self.channel.read_line(&mut line).context("an end hangs")?;
        ensure!(!line.is_empty(), "an end has died: {}", self.child.wait()?);
        let Answer { result, status, log } = serde_json::from_str(&line)?;
        self.status = status;
        for (is_warning, text) in log {
            self.log.push((Instant::now(), format!("{} {text}", if is_warning { "WARN" } else { "info" })));
            match (text.split_once(CONTINUED), self.warnings.last_mut()) {
                _ if !is_warning || text.contains(DUMP_NOTICE) || text.ends_with(SHORTENED) => {}
                (Some((_, rest)), Some(line)) => line.push_str(rest),
                _ => self.warnings.push(text),
            }
        }
        Ok(result)
    }

    pub fn ask(&mut self, order: &Order) -> Result<Vec<u8>> {
        self.tell(order)?;
        self.hear()?.map_err(|failure| anyhow!("{}", failure.text))
    }

    /// For an order that must fail.
    pub fn refusal(&mut self, order: &Order) -> Result<Failure> {
        self.tell(order)?;
        self.hear()?.err().with_context(|| format!("{order:?} should have failed"))
    }

    /// Takes the warnings, which must be just these lines. A line is given by pieces of its text.
    pub fn expect_warnings(&mut self, lines: &[&[&str]]) -> Result<()> {
        let said = std::mem::take(&mut self.warnings);
        let fits = |(line, pieces): (&String, &&[&str])| pieces.iter().all(|piece| line.contains(piece));
        ensure!(
            said.len() == lines.len() && said.iter().zip(lines).all(fits),
            "the warnings should be {lines:?}, but are {said:#?}"
        );
        Ok(())
    }

    pub fn count_warnings(&self, piece: &str) -> usize {
        self.warnings.iter().filter(|line| line.contains(piece)).count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
