//! The conductor's end of a worker.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::protocol::Order;

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    is_busy: bool,
}

impl Worker {
    pub fn start(mut command: Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, answers, is_busy: false })
    }

    /// Gives an order without waiting, so that the peer can be given its part.
    pub fn tell(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        let orders = self.child.stdin.as_mut().expect("it is open until the drop");
        self.is_busy = true;
        orders.write_all(line.as_bytes()).context("the worker has ended")
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "the worker has ended");
        self.is_busy = false;
        serde_json::from_str(&line).with_context(|| format!("the worker answered {line:?}"))
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.tell(order)?;
        self.answer()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A busy one waits for a peer that has failed. An idle one ends when `wait` closes its input.
        if self.is_busy {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
    }
}
