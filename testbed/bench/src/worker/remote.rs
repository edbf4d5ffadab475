//! Connections to the peer process, driven as NCCL's proxy drives them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use keel_driver::{Buffer, End, Handle, Listener, Registration, Request, poll_until};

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
    ends: Vec<(End, Registration)>,
}

/// One end of a stream.
struct Window<'a> {
    end: &'a End,
    memory: &'a Registration,
    size: usize,
    unposted: usize,
    open: VecDeque<Request>,
    wrong_sizes: u64,
}

impl Ends {
    pub fn new(bytes: usize) -> Self {
        Self { buffer: Buffer::new(bytes.max(MIN_RECEIVE)), listeners: Vec::new(), ends: Vec::new() }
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
                let comms =
                    poll_all("connect", batch, |handle| device.net.try_connect(device.index, handle))?;
                wrong_sizes += self.add(comms.into_iter().map(End::Send))?;
            }
            Ok(wrong_sizes)
        })
    }

    pub fn accept(&mut self, width: usize) -> Result<Outcome> {
        timed(|| {
            let mut wrong_sizes = 0;
            while !self.listeners.is_empty() {
                let mut batch: Vec<_> = self.listeners.drain(..width.min(self.listeners.len())).collect();
                let comms = poll_all("accept", &mut batch, |listener| listener.try_accept())?;
                drop(batch);
                wrong_sizes += self.add(comms.into_iter().map(End::Recv))?;
            }
            Ok(wrong_sizes)
        })
    }

    /// Each new end moves a first message, so that nothing put off until then escapes the count.
    fn add(&mut self, ends: impl Iterator<Item = End>) -> Result<u64> {
        let known = self.ends.len();
        for end in ends {
            let memory = end.register(&self.buffer)?;
            self.ends.push((end, memory));
        }
        drain(&mut self.ends[known..].iter().map(|end| Window::new(end, SMALL, 1)).collect::<Vec<_>>())
    }

    pub fn run_traffic(&self, traffic: Traffic, messages: usize, is_sender: bool) -> Result<Outcome> {
        let first = |sends| self.ends.iter().find(|(end, _)| matches!(end, End::Send(_)) == sends);
        let (sender, receiver) = first(true).zip(first(false)).context("no connection")?;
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
    fn new((end, memory): &'a (End, Registration), size: usize, messages: usize) -> Self {
        Self { end, memory, size, unposted: messages, open: VecDeque::with_capacity(STEPS), wrong_sizes: 0 }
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
            End::Send(comm) => comm.isend(self.memory.slice(0..self.size), 0)?,
            End::Recv(comm) => comm.irecv(&[(self.memory.slice(0..self.size.max(MIN_RECEIVE)), 0)])?,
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
        self.wrong_sizes += u64::from(matches!(self.end, End::Recv(_)) && sizes[0] != self.size);
        Ok(true)
    }
}
