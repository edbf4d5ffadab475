//! One end of a connection, from `connect` or `accept` to the end of its verified stream.

use std::time::{Instant, SystemTime};

use keel_driver::stream::Stream;
use keel_driver::{End, Error, Handle, Listener, Net, Result};

use crate::memory::Pool;
use crate::orders::{Progress, Traffic};

pub enum Stage {
    Accepting(Listener),
    Connecting { device: i32, handle: Handle },
    Streaming(Stream),
}

pub struct Flow {
    stage: Stage,
    traffic: Traffic,
    messages: u64,
    connected_at: Option<SystemTime>,
    /// When a sender that leaves gaps may post its next message.
    next_due: Instant,
    error: Option<i32>,
    pub is_paused: bool,
}

impl Flow {
    pub fn new(stage: Stage, traffic: Traffic, messages: u64) -> Self {
        Self {
            stage,
            traffic,
            messages,
            connected_at: None,
            next_due: Instant::now(),
            error: None,
            is_paused: false,
        }
    }

    pub fn stream(&mut self) -> Option<&mut Stream> {
        if let Stage::Streaming(stream) = &mut self.stage { Some(stream) } else { None }
    }

    pub fn end(&mut self) -> Option<End> {
        self.stream().map(|stream| stream.end().clone())
    }

    pub fn progress(&self) -> Progress {
        let Self { error, connected_at, .. } = *self;
        let Stage::Streaming(stream) = &self.stage else { return Progress { error, ..Progress::default() } };
        let keel_driver::stream::Report { messages, bytes, longest_pause } = stream.report();
        Progress {
            connected: true,
            connected_at,
            posted: stream.posted(),
            messages,
            bytes,
            longest_pause,
            error,
        }
    }

    pub fn set_limit(&mut self, messages: u64) {
        self.messages = messages;
        if let Some(stream) = self.stream() {
            stream.end_at(messages);
        }
    }

    /// `on_connect` is called between the connection and its registration.
    pub fn poll(&mut self, net: &Net, pool: &mut Pool, on_connect: impl FnOnce()) {
        if !self.is_paused && self.error.is_none() {
            self.error = self.advance(net, pool, on_connect).err().map(code_of);
        }
    }

    fn advance(&mut self, net: &Net, pool: &mut Pool, on_connect: impl FnOnce()) -> Result<()> {
        let end = match &mut self.stage {
            Stage::Accepting(listener) => listener.try_accept()?.map(End::Recv),
            Stage::Connecting { device, handle } => net.try_connect(*device, handle)?.map(End::Send),
            Stage::Streaming(stream) => {
                let Some(gap) = self.traffic.gap.filter(|_| matches!(stream.end(), End::Send(_))) else {
                    return stream.poll().map(drop);
                };
                if Instant::now() >= self.next_due {
                    stream.end_at(self.messages.min(stream.report().messages + 1));
                    if stream.poll()? {
                        self.next_due = Instant::now() + gap;
                    }
                }
                return Ok(());
            }
        };
        if let Some(end) = end {
            on_connect();
            let plan = self.traffic.plan(self.messages);
            let ring = match self.traffic.is_pooled {
                true => pool.allocate(self.traffic.memory, &end, plan.ring_size())?,
                false => self.traffic.memory.allocate(&end, plan.ring_size(), true)?,
            };
            self.connected_at = Some(SystemTime::now());
            self.stage = Stage::Streaming(Stream::in_memory(end, plan, ring));
        }
        Ok(())
    }

    pub fn close(self) {
        if let Stage::Streaming(stream) = self.stage {
            stream.close().unwrap();
        }
    }
}

/// The plugin's result code. Any other error, such as a wrong byte, is never expected and ends the rank.
pub fn code_of(error: Error) -> i32 {
    error.code().unwrap_or_else(|| panic!("{error}")).0
}
