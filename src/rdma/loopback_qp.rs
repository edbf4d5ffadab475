//! A QP that is connected to itself, and that all comms on its NIC share.
//!
//! The data path never waits for it. A thread that finds it in use comes back with its next `test`. Whoever polls
//! publishes the count of completed reads, and each comm compares that with the numbers of its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Once, OnceLock};

use super::aux_qp::AuxQp;
use super::factory::QpFactory;
use super::fault::{Fault, PathFault};
use crate::control::message::{RemoteBlock, TrafficClass};
use crate::device::Nic;
use crate::error::{Result, error};
use crate::sys::lock::SpinLock;
use crate::verbs::{Access, Address, Verb};

/// One under a power of two, since drivers add a spare entry and then round up.
const DEPTH: u32 = 127;

pub struct LoopbackQp {
    queue: SpinLock<Queue>,
    /// Reads are numbered as they are posted, and those below this have succeeded.
    completed: AtomicU64,
    /// Set under the lock, as the QP stops running.
    failure: OnceLock<Fault>,
    destroyed: Once,
}

/// The QP is in one of the two until it is destroyed.
struct Queue {
    running: Option<AuxQp>,
    failed: Option<AuxQp>,
}

/// The QP takes no more reads, and completes none.
pub struct Failed;

impl LoopbackQp {
    /// It can block. `address` may be gone by now.
    pub fn new(factory: &QpFactory, nic: &Arc<Nic>, address: &Address) -> Result<Arc<Self>> {
        let address = &nic.loopback_address(address);
        let qp = AuxQp::new(factory, nic, address, DEPTH, Access::REMOTE_READ | Access::REMOTE_WRITE)?
            .with_concurrent_reads();
        qp.connect(factory, &qp.info, factory.attrs(address.mtu, TrafficClass::default()))?;
        Ok(Arc::new(Self {
            queue: SpinLock::new(Queue { running: Some(qp), failed: None }),
            completed: AtomicU64::new(0),
            failure: OnceLock::new(),
            destroyed: Once::new(),
        }))
    }

    /// Posts a read of one byte, and returns its number. `None` if the QP is in use, full or failed.
    #[inline(always)]
    pub fn try_read(&self, byte: RemoteBlock) -> Option<u64> {
        self.try_post(
            #[inline(always)]
            |qp| qp.post(Verb::Read, byte, 1),
        )
    }

    /// The same for a byte that has only a local key. The NIC reads it to write it to `sink`.
    pub fn try_read_local(&self, address: u64, lkey: u32, sink: RemoteBlock) -> Option<u64> {
        // SAFETY: a reader waits for its reads or destroys the QP, and its session deregisters nothing meanwhile.
        self.try_post(|qp| unsafe { qp.post_from(Verb::Write, (address, lkey), sink, 1) })
    }

    #[inline(always)]
    fn try_post(&self, post: impl FnOnce(&mut AuxQp) -> Result<(), Fault>) -> Option<u64> {
        let mut queue = self.queue.try_lock()?;
        let qp = queue.running.as_mut().filter(|qp| qp.has_room())?;
        let number = qp.posted();
        match post(qp) {
            Ok(()) => return Some(number),
            Err(fault) => self.fail(&mut queue, fault),
        }
        None
    }

    /// Takes in completions, unless the QP is in use. Returns [`Self::completed`].
    #[inline(always)]
    pub fn try_poll(&self) -> Result<u64, Failed> {
        match self.queue.try_lock() {
            Some(mut queue) => self.poll_locked(&mut queue),
            None => Ok(self.completed()),
        }
    }

    /// Like [`Self::try_poll`], but it waits for its turn, and so is not for the data path.
    pub fn poll(&self) -> Result<u64, Failed> {
        self.poll_locked(&mut self.queue.lock())
    }

    #[inline(always)]
    fn poll_locked(&self, queue: &mut Queue) -> Result<u64, Failed> {
        let qp = queue.running.as_mut().ok_or(Failed)?;
        let polled = qp.poll();
        let completed = qp.completed();
        self.completed.store(completed, Release);
        match polled {
            Ok(()) => return Ok(completed),
            Err(fault) => self.fail(queue, fault),
        }
        Err(Failed)
    }

    /// How many reads have succeeded. After a failed completion, it is also the number of that read.
    #[inline(always)]
    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    pub fn failure(&self) -> Option<&Fault> {
        self.failure.get()
    }

    #[cold]
    #[inline(never)]
    fn fail(&self, queue: &mut Queue, fault: Fault) {
        if let Some(qp) = queue.running.take() {
            queue.failed = Some(qp);
            self.failure.get_or_init(|| fault);
        }
    }

    /// Destroys the QP under all its holders. When this returns, for any caller, none of its reads touches memory.
    pub fn destroy(&self) {
        self.destroyed.call_once_force(|_| {
            let error = error!(QpFailed, "the loopback QP did not answer");
            let mut queue = self.queue.lock();
            self.fail(&mut queue, Fault::Path(PathFault { rail: None, error }));
            let qp = queue.failed.take();
            drop(queue);
            drop(qp);
        });
    }
}
