//! One end of a connection, from `connect` or `accept` to the end of its verified stream.

use keel_driver::stream::Stream;
use keel_driver::{Error, Handle, Listener, Net, Plan, RecvComm, Result, SendComm};

use crate::orders::{DEPTH, Progress, TAG};

const LARGEST_MESSAGE: usize = 12_000;

#[derive(Clone)]
pub enum End {
    Sender(SendComm),
    Receiver(RecvComm),
}

impl End {
    pub fn close(self) -> Result<()> {
        match self {
            Self::Sender(comm) => comm.close(),
            Self::Receiver(comm) => comm.close(),
        }
    }
}

enum Stage {
    Accepting(Listener),
    Connecting(Handle),
    Streaming(Stream, End),
}

pub struct Flow {
    stage: Stage,
    messages: u64,
    device: i32,
    pub held: bool,
    pub progress: Progress,
}

impl Flow {
    pub fn accepting(listener: Listener, messages: u64, device: i32) -> Self {
        Self::new(Stage::Accepting(listener), messages, device)
    }

    pub fn connecting(handle: Handle, messages: u64, device: i32) -> Self {
        Self::new(Stage::Connecting(handle), messages, device)
    }

    fn new(stage: Stage, messages: u64, device: i32) -> Self {
        Self { stage, messages, device, held: false, progress: Progress::default() }
    }

    pub fn end(&self) -> Option<End> {
        if let Stage::Streaming(_, end) = &self.stage { Some(end.clone()) } else { None }
    }

    pub fn set_limit(&mut self, messages: u64) {
        self.messages = messages;
        if let Stage::Streaming(stream, _) = &mut self.stage {
            stream.end_at(messages);
        }
    }

    pub fn poll(&mut self, net: &Net) {
        if !self.held && self.progress.error.is_none() {
            self.progress.error = self.advance(net).err().map(|error| code_of(&error));
        }
    }

    fn advance(&mut self, net: &Net) -> Result<()> {
        let plan = Plan { depth: DEPTH as usize, tag: TAG, ..Plan::mixed(self.messages, LARGEST_MESSAGE) };
        match &mut self.stage {
            Stage::Accepting(listener) => {
                let Some(comm) = listener.try_accept()? else { return Ok(()) };
                self.stage = Stage::Streaming(Stream::receiver(&comm, plan)?, End::Receiver(comm));
            }
            Stage::Connecting(handle) => {
                let Some(comm) = net.try_connect(self.device, handle)? else { return Ok(()) };
                self.stage = Stage::Streaming(Stream::sender(&comm, plan)?, End::Sender(comm));
            }
            Stage::Streaming(stream, _) => {
                let polled = stream.poll();
                let (posted, report) = (stream.posted(), stream.report());
                let (messages, bytes) = (report.messages, report.bytes);
                self.progress = Progress { connected: true, posted, messages, bytes, error: None };
                polled?;
            }
        }
        Ok(())
    }

    pub fn close(self) {
        if let Stage::Streaming(stream, end) = self.stage {
            drop(stream);
            end.close().unwrap();
        }
    }
}

/// A wrong byte or size is never an outcome that a case expects, so it ends the rank.
pub fn code_of(error: &Error) -> i32 {
    error.code().unwrap_or_else(|| panic!("{error}")).0
}
