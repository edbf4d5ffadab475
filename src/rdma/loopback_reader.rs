//! One comm's reads on one loopback QP: which of the QP's reads are its own, and whose fault a failure is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fault::{Fault, PathFault};
use super::loopback_qp::{Failed, LoopbackQp};
use crate::control::message::RemoteBlock;
use crate::error::{Cause, error};
use crate::transfer::MAX_RAILS;
use crate::transfer::memory::Keys;

/// The reads that one comm may have posted, so that it cannot fill a shared queue.
const WINDOW: u64 = 16;
/// How long a worker waits for a QP that completes nothing. A NIC whose port is down may never answer its own read.
const TIMEOUT: Duration = Duration::from_millis(50);

/// Why reads did not complete.
pub enum ReadError {
    /// A shared QP failed, and not for a read of this comm. Another QP may be tried.
    Lost,
    Fault(Fault),
}

/// Dropping it can block: it waits for its reads, and destroys the QP if they do not complete.
pub struct Reader {
    qp: Arc<LoopbackQp>,
    posted: u64,
    completed: u64,
    /// The rail whose keys it uses, and against which its faults are held.
    rail: u8,
    is_shared: bool,
    /// The QP's number for each read that is open.
    numbers: [u64; WINDOW as usize],
}

impl Reader {
    pub fn new(qp: Arc<LoopbackQp>, rail: u8, is_shared: bool) -> Self {
        Self { qp, posted: 0, completed: 0, rail, is_shared, numbers: Default::default() }
    }

    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    #[inline(always)]
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Reads the byte at `address`. False if that cannot be posted now; [`Self::poll`] makes room, or tells why not.
    #[inline(always)]
    pub fn read(&mut self, address: u64, keys: &Keys) -> bool {
        self.read_into(None, address, keys)
    }

    /// With a `sink` the keys are local ones.
    #[inline(always)]
    fn read_into(&mut self, sink: Option<RemoteBlock>, address: u64, keys: &Keys) -> bool {
        if self.posted - self.completed == WINDOW {
            return false;
        }
        let key = keys[usize::from(self.rail) % MAX_RAILS];
        let posted = match sink {
            None => self.qp.try_read(RemoteBlock { address, key }),
            Some(sink) => self.qp.try_read_local(address, key, sink),
        };
        let Some(number) = posted else { return false };
        self.numbers[(self.posted % WINDOW) as usize] = number;
        self.posted += 1;
        true
    }

    /// Takes in completions. After a failure, ask [`Self::error`].
    #[inline(always)]
    pub fn poll(&mut self) -> Result<(), Failed> {
        let completed = self.qp.try_poll()?;
        self.complete_below(completed);
        Ok(())
    }

    #[inline(always)]
    fn complete_below(&mut self, number: u64) {
        while self.oldest().is_some_and(|oldest| oldest < number) {
            self.completed += 1;
        }
    }

    #[inline(always)]
    fn oldest(&self) -> Option<u64> {
        (self.completed < self.posted).then(|| self.numbers[(self.completed % WINDOW) as usize])
    }

    /// What the failure of its QP, if any, means to this comm. It counts the reads that succeeded before that.
    pub fn error(&mut self) -> Option<ReadError> {
        let fault = self.qp.failure()?.clone();
        let first_failed = self.qp.completed();
        self.complete_below(first_failed);
        // A flushed read or a refused call does not tell who broke the QP.
        let names_a_read = !matches!(&fault, Fault::Path(fault) if fault.error.cause() == Cause::QpFailed);
        let is_own = !self.is_shared || names_a_read && self.oldest() == Some(first_failed);
        Some(match fault {
            _ if !is_own => ReadError::Lost,
            Fault::Path(fault) => ReadError::Fault(Fault::Path(PathFault { rail: Some(self.rail), ..fault })),
            fatal => ReadError::Fault(fatal),
        })
    }

    /// Reads each of `bytes`, and waits for all of its reads. It destroys a QP that does not answer.
    ///
    /// With a `sink` their keys are local ones, and they are written there.
    pub fn read_all(
        &mut self,
        mut bytes: &[(u64, Keys)],
        sink: Option<RemoteBlock>,
    ) -> Result<(), ReadError> {
        let (mut completed, mut deadline) = (self.qp.completed(), Instant::now() + TIMEOUT);
        loop {
            while let [(address, keys), rest @ ..] = bytes
                && self.read_into(sink, *address, keys)
            {
                (bytes, deadline) = (rest, Instant::now() + TIMEOUT);
            }
            if bytes.is_empty() && self.oldest().is_none() {
                return Ok(());
            }
            // Judged before the poll, so that a thread that was held up does not blame the NIC.
            let is_late = Instant::now() > deadline;
            let Ok(now_completed) = self.qp.poll() else {
                return Err(self.error().unwrap_or(ReadError::Lost));
            };
            self.complete_below(now_completed);
            if now_completed != completed {
                (completed, deadline) = (now_completed, Instant::now() + TIMEOUT);
            } else if is_late {
                self.qp.destroy();
                let error = error!(System, "it did not answer");
                return Err(ReadError::Fault(Fault::Path(PathFault { rail: Some(self.rail), error })));
            } else {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.read_all(&[], None).is_err() || self.qp.failure().is_some() {
            self.qp.destroy();
        }
    }
}
