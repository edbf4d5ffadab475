//! A contender's two processes, and the connections between them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keel_rig::process::Process;
use keel_rig::{Cluster, Side};
use serde::de::DeserializeOwned;

use crate::bench::{Bench, start_worker};
use crate::contender::Transport;
use crate::orders::{Order, Outcome, Traffic};
use crate::results::Measurement;

/// perftest runs no fewer.
const MIN_MESSAGES: usize = 5;
const MAX_RESTARTS: usize = 2;

pub struct WorkerPair<'a> {
    pub transport: &'a Transport,
    cluster: &'a Cluster,
    buffer_bytes: usize,
    /// The sender and the receiver; empty before the first attempt and after a failure.
    workers: Vec<Process>,
    wrong_sizes: u64,
}

impl<'a> WorkerPair<'a> {
    pub fn of_each(bench: &'a Bench, cluster: &'a Cluster, buffer_bytes: usize) -> Vec<Self> {
        let pair = |transport| Self { transport, cluster, buffer_bytes, workers: Vec::new(), wrong_sizes: 0 };
        bench.transports.iter().map(pair).collect()
    }

    /// Runs `work` with a connection each way in place. NVIDIA's transport can read a half-written credit on
    /// Soft-RoCE, so its wrong sizes and failures are counted. Any other contender's end the run.
    pub fn attempt<T>(&mut self, out: &mut Measurement, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        let name = &self.transport.name;
        let mut restarts = 0;
        loop {
            let outcome = self.start().and_then(|()| work(self)).with_context(|| name.clone());
            let wrong_sizes = std::mem::take(&mut self.wrong_sizes);
            if wrong_sizes > 0 {
                ensure!(self.transport.is_nvidia(), "{name} reported {wrong_sizes} wrong sizes");
                *out.wrong_sizes.entry(name.clone()).or_default() += wrong_sizes;
            }
            match outcome {
                Err(error) if self.transport.is_nvidia() && restarts < MAX_RESTARTS => {
                    eprintln!("{error:#}; starting it again");
                    restarts += 1;
                    *out.restarts.entry(name.clone()).or_default() += 1;
                    self.stop();
                }
                outcome => return outcome,
            }
        }
    }

    fn start(&mut self) -> Result<()> {
        if self.workers.is_empty() {
            for side in [Side::A, Side::B] {
                self.workers.push(start_worker(self.cluster, side, self.transport, &[])?);
            }
            self.ask_both::<()>(&Order::Reserve { bytes: self.buffer_bytes })?;
            self.connect(1, 1)?;
            self.workers.reverse();
            self.connect(1, 1)?;
            self.workers.reverse();
        }
        Ok(())
    }

    /// The next attempt gets new processes.
    pub fn stop(&mut self) {
        self.workers.clear();
    }

    pub fn ask_both<T: DeserializeOwned>(&mut self, order: &Order) -> Result<[T; 2]> {
        self.workers.iter_mut().try_for_each(|worker| worker.tell(order))?;
        Ok([self.workers[0].answer()?, self.workers[1].answer()?])
    }

    /// Adds connections, `width` at a time. Gives the time for each, from `listen` to its first message.
    pub fn connect(&mut self, count: usize, width: usize) -> Result<f64> {
        let (handles, listening): (_, f64) = self.workers[1].ask(&Order::Listen { count })?;
        let connecting = self.run_both(&Order::Connect { handles, width }, &Order::Accept { width })?;
        Ok((listening + connecting) / count as f64)
    }

    /// Gives the time for each message.
    pub fn run_traffic(&mut self, traffic: Traffic, messages: usize) -> Result<f64> {
        let part = |is_sender| Order::RunTraffic { traffic, messages, is_sender };
        Ok(self.run_both(&part(true), &part(false))? / messages as f64)
    }

    /// Warms up, and gives the number of messages that take about `span`.
    pub fn calibrate(&mut self, traffic: Traffic, span: Duration) -> Result<usize> {
        let mut messages = 1;
        loop {
            let fitting = (span.as_secs_f64() / self.run_traffic(traffic, messages)?) as usize;
            if fitting <= 2 * messages {
                return Ok(fitting.max(MIN_MESSAGES));
            }
            messages = fitting.min(16 * messages);
        }
    }

    /// Gives the sender's time.
    fn run_both(&mut self, sender: &Order, receiver: &Order) -> Result<f64> {
        self.workers[1].tell(receiver)?;
        let outcomes: [Outcome; 2] = [self.workers[0].ask(sender)?, self.workers[1].answer()?];
        self.wrong_sizes += outcomes[0].wrong_sizes + outcomes[1].wrong_sizes;
        Ok(outcomes[0].seconds)
    }
}
