//! Connections to the peer process, driven as NCCL's proxy drives them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use keel_driver::{Buffer, Handle, Listener, RecvComm, Registration, Request, SendComm, poll_until};

use super::Device;
use crate::orders::{Outcome, SMALL, STEPS, Traffic};

/// No progress for this long is a hang.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// As in NCCL, a small message goes to a larger receive, so a wrong size shows.
const MIN_RECEIVE: usize = 4096;

pub struct Ends {
    /// Every step of every connection uses it, as perftest uses one buffer.
    buffer: Buffer,
    listeners: Vec<Listener>,
    senders: Vec<(SendComm, Registration)>,
    receivers: Vec<(RecvComm, Registration)>,
}

/// One end of a stream.
struct Window<'a> {
    end: End<'a>,
    size: usize,
    unposted: usize,
    open: VecDeque<Request>,
    wrong_sizes: u64,
}

#[derive(Clone, Copy)]
enum End<'a> {
    Sender(&'a (SendComm, Registration)),
    Receiver(&'a (RecvComm, Registration)),
}

impl Ends {
    pub fn new(bytes: usize) -> Self {
        let buffer = Buffer::new(bytes.max(MIN_RECEIVE));
        Self { buffer, listeners: Vec::new(), senders: Vec::new(), receivers: Vec::new() }
    }

    pub fn listen(&mut self, device: &Device, count: usize) -> Result<(Vec<Vec<u8>>, f64)> {
        let start = Instant::now();
        self.listeners = (0..count).map(|_| device.net.listen(device.index)).collect::<Result<_, _>>()?;
        let seconds = start.elapsed().as_secs_f64();
        Ok((self.listeners.iter().map(|listener| listener.handle().to_vec()).collect(), seconds))
    }

    pub fn connect(&mut self, device: &Device, handles: &[Vec<u8>], width: usize) -> Result<Outcome> {
        let handles = handles.iter().map(|handle| Handle::try_from(&handle[..]));
        let mut handles = handles.collect::<Result<Vec<_>, _>>()?;
        timed(|| {
            let mut wrong_sizes = 0;
            for batch in handles.chunks_mut(width) {
                let known = self.senders.len();
                for comm in poll_all("connect", batch, |handle| device.net.try_connect(device.index, handle))?
                {
                    let memory = comm.register(&self.buffer)?;
                    self.senders.push((comm, memory));
                }
                wrong_sizes += first_messages(self.senders[known..].iter().map(End::Sender))?;
            }
            Ok(wrong_sizes)
        })
    }

    pub fn accept(&mut self, width: usize) -> Result<Outcome> {
        timed(|| {
            let mut wrong_sizes = 0;
            while !self.listeners.is_empty() {
                let mut batch: Vec<_> = self.listeners.drain(..width.min(self.listeners.len())).collect();
                let known = self.receivers.len();
                for comm in poll_all("accept", &mut batch, |listener| listener.try_accept())? {
                    let memory = comm.register(&self.buffer)?;
                    self.receivers.push((comm, memory));
                }
                drop(batch);
                wrong_sizes += first_messages(self.receivers[known..].iter().map(End::Receiver))?;
            }
            Ok(wrong_sizes)
        })
    }

    pub fn run_traffic(&self, traffic: Traffic, messages: usize, is_sender: bool) -> Result<Outcome> {
        let (sender, receiver) = self.senders.first().zip(self.receivers.first()).context("no connection")?;
        let (sender, receiver) = (End::Sender(sender), End::Receiver(receiver));
        match traffic {
            Traffic::Stream { size } => {
                let window = Window::new(if is_sender { sender } else { receiver }, size, messages);
                timed(|| drain(&mut [window]))
            }
            Traffic::PingPong => {
                let (pings, pongs) = (Window::new(sender, SMALL, 0), Window::new(receiver, SMALL, messages));
                timed(|| ping_pong(pings, pongs, messages, is_sender))
            }
        }
    }
}

/// `work` gives its count of wrong sizes.
fn timed(work: impl FnOnce() -> Result<u64>) -> Result<Outcome> {
    let start = Instant::now();
    work().map(|wrong_sizes| Outcome { seconds: start.elapsed().as_secs_f64(), wrong_sizes })
}

/// Polls in turn until each has given a value.
fn poll_all<S, T>(
    what: &'static str,
    states: &mut [S],
    poll: impl Fn(&mut S) -> keel_driver::Result<Option<T>>,
) -> Result<Vec<T>> {
    let mut values: Vec<_> = states.iter().map(|_| None).collect();
    poll_until(what, STALL_TIMEOUT, || {
        for (state, value) in states.iter_mut().zip(&mut values).filter(|(_, value)| value.is_none()) {
            *value = poll(state)?;
        }
        Ok(values.iter().all(Option::is_some).then_some(()))
    })?;
    Ok(values.into_iter().flatten().collect())
}

/// A first message on each, so that nothing put off until then escapes the count.
fn first_messages<'a>(ends: impl Iterator<Item = End<'a>>) -> Result<u64> {
    drain(&mut ends.map(|end| Window::new(end, SMALL, 1)).collect::<Vec<_>>())
}

fn drain(windows: &mut [Window]) -> Result<u64> {
    while windows.iter().any(|window| window.remaining() > 0) {
        advance(windows)?;
    }
    Ok(windows.iter().map(|window| window.wrong_sizes).sum())
}

/// Each message waits for the peer's. Receives stay posted ahead, as NCCL's are.
fn ping_pong(outgoing: Window, incoming: Window, messages: usize, is_first: bool) -> Result<u64> {
    let (mut windows, mut released) = ([incoming, outgoing], 0);
    while released < messages {
        let due = (messages - windows[0].remaining() + usize::from(is_first)).min(messages);
        if due > released {
            (windows[1].unposted, released) = (windows[1].unposted + due - released, due);
            windows[1].post()?;
        } else {
            advance(&mut windows)?;
        }
    }
    drain(&mut windows)
}

/// Waits until any of them has moved. Like the proxy, it yields after a pass in which none did.
fn advance(windows: &mut [Window]) -> Result<()> {
    Ok(poll_until("a stream", STALL_TIMEOUT, || {
        let mut has_moved = false;
        for window in windows.iter_mut() {
            has_moved |= window.post()? | window.reap()?;
        }
        Ok(has_moved.then_some(()))
    })?)
}

impl<'a> Window<'a> {
    fn new(end: End<'a>, size: usize, messages: usize) -> Self {
        Self { end, size, unposted: messages, open: VecDeque::with_capacity(STEPS), wrong_sizes: 0 }
    }

    fn remaining(&self) -> usize {
        self.unposted + self.open.len()
    }

    /// Posts one step, if one is free.
    fn post(&mut self) -> keel_driver::Result<bool> {
        if self.unposted == 0 || self.open.len() == STEPS {
            return Ok(false);
        }
        let request = match self.end {
            End::Sender((comm, memory)) => comm.isend(memory.slice(0..self.size), 0)?,
            End::Receiver((comm, memory)) => {
                comm.irecv(&[(memory.slice(0..self.size.max(MIN_RECEIVE)), 0)])?
            }
        };
        let Some(request) = request else { return Ok(false) };
        self.open.push_back(request);
        self.unposted -= 1;
        Ok(true)
    }

    /// Tests the oldest step only.
    fn reap(&mut self) -> keel_driver::Result<bool> {
        let Some(sizes) = self.open.front().map(Request::test).transpose()?.flatten() else {
            return Ok(false);
        };
        self.open.pop_front();
        self.wrong_sizes += u64::from(matches!(self.end, End::Receiver(_)) && sizes[0] != self.size);
        Ok(true)
    }
}
