//! A connection's staging memory on the NICs of one epoch, and the loopback QPs that copy from it to the GPU.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::aux_qp::AuxQp;
use super::factory::QpFactory;
use super::fault::{Fault, PathFault};
use crate::control::message::{RemoteBlock, TrafficClass};
use crate::device::Nic;
use crate::error::{Error, Result};
use crate::sys::pages::Pages;
use crate::transfer::LINE;
use crate::transfer::memory::Keys;
use crate::transfer::receiver::staging::{CopyQueues, Flags, MAX_SLOTS};
use crate::verbs::{Access, Mr, Verb};

/// A write and its flush.
const REQUESTS_PER_COPY: u64 = 2;

/// Dropping it can block. After that no NIC copies, and the peer cannot write to the memory.
pub struct Copier {
    /// One for each NIC. They take turns.
    qps: Vec<CopyQp>,
    next: usize,
    /// After the first fault it posts nothing more.
    fault: Option<Fault>,
    finished: u64,
    memory: Arc<Pages>,
}

/// The QP is destroyed before the region.
struct CopyQp {
    qp: AuxQp,
    mr: Mr,
    nic: usize,
    /// The NIC's first rail.
    rail: u8,
    max_write: usize,
    /// The slots whose copies are under way.
    open: VecDeque<u8>,
}

impl Copier {
    /// It can block. `rails` has this end's NIC on each rail, and the result the memory's remote key on each.
    pub fn new(
        factory: &QpFactory,
        rails: &[Arc<Nic>],
        memory: &Arc<Pages>,
    ) -> Result<(Self, Keys), PathFault> {
        let (mut qps, mut keys) = (Vec::<CopyQp>::new(), Keys::default());
        for (rail, nic) in (0..).zip(rails) {
            let at = qps.iter().position(|qp| qp.nic == nic.index).unwrap_or(qps.len());
            if at == qps.len() {
                let at_rail =
                    |error: Error| PathFault { rail: Some(rail), error: error.context("cannot stage") };
                qps.push(CopyQp::new(factory, nic, rail, memory).map_err(at_rail)?);
            }
            keys[usize::from(rail)] = qps[at].mr.rkey();
        }
        Ok((Self { qps, next: 0, fault: None, finished: 0, memory: memory.clone() }, keys))
    }

    /// Whether all that it has posted has completed.
    pub fn is_idle(&self) -> bool {
        self.qps.iter().all(|qp| qp.qp.is_idle())
    }

    /// Stops its copies. After an error a NIC may still write to the GPU.
    pub fn fence(self) -> Result<()> {
        self.qps.into_iter().map(|CopyQp { qp, mr: _mr, .. }| qp.fence()).fold(Ok(()), Result::and)
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// How many copies have been flushed.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// A rail on which a copy is under way.
    pub fn busy_rail(&self) -> Option<u8> {
        self.qps.iter().find(|qp| !qp.open.is_empty()).map(|qp| qp.rail)
    }

    /// The number of its QPs, and also of its CQs and of its regions.
    pub fn qp_count(&self) -> usize {
        self.qps.len()
    }
}

impl CopyQp {
    fn new(factory: &QpFactory, nic: &Arc<Nic>, rail: u8, memory: &Pages) -> Result<Self> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | nic.ordering;
        // SAFETY: the pages are reached only by address, and the copier holds them for longer than the region.
        let mr = unsafe { Mr::register(&nic.pd()?, memory.address(), memory.len(), access) }?;
        let (address, depth) = (nic.address()?, MAX_SLOTS as u32 * REQUESTS_PER_COPY as u32);
        let qp = AuxQp::new(factory, nic, &address, depth, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        let qp = qp.with_concurrent_reads().on_rail(rail);
        qp.connect(factory, &qp.info, factory.attrs(address.mtu, TrafficClass::default()))?;
        let max_write = ((nic.max_message / LINE).max(1) * LINE) as usize;
        Ok(Self { qp, mr, nic: nic.index, rail, max_write, open: VecDeque::with_capacity(MAX_SLOTS) })
    }

    /// The read goes behind the write on the same QP, and so pushes it into the GPU.
    fn post(&mut self, source: u64, target: RemoteBlock, len: u32) -> Result<(), Fault> {
        // SAFETY: the source is in the region, which outlives the QP.
        unsafe { self.qp.post_from(Verb::Write, (source, self.mr.lkey()), target, len) }?;
        self.qp.post(Verb::Read, RemoteBlock { address: target.address + u64::from(len) - 1, ..target }, 1)
    }

    fn take_finished(&mut self) -> Option<u8> {
        let unfinished = (self.qp.posted() - self.qp.completed()).div_ceil(REQUESTS_PER_COPY);
        if self.open.len() as u64 > unfinished { self.open.pop_front() } else { None }
    }
}

impl CopyQueues for Copier {
    fn invert(&mut self, bytes: Range<usize>, Flags { first, stride }: Flags) {
        let words = &self.memory.words()[bytes.start / 8..bytes.end / 8];
        for word in words.iter().skip(first / 8).step_by(stride / 8) {
            word.store(!word.load(Relaxed), Relaxed);
        }
    }

    fn try_copy(&mut self, slot: u8, bytes: Range<usize>, target: u64, keys: &Keys) -> Option<usize> {
        self.next = (self.next + 1) % self.qps.len();
        let qp = &mut self.qps[self.next];
        if self.fault.is_some() || qp.qp.room() < REQUESTS_PER_COPY {
            return None;
        }
        let (source, len) = (self.memory.address() + bytes.start, bytes.len().min(qp.max_write));
        let target = RemoteBlock { address: target, key: keys[usize::from(qp.rail)] };
        self.fault = qp.post(source as u64, target, len as u32).err();
        self.fault.is_none().then(|| qp.open.push_back(slot)).map(|()| len)
    }

    fn poll(&mut self) -> Option<u8> {
        for qp in &mut self.qps {
            if self.fault.is_some() {
                break;
            }
            let finished = qp.take_finished().or_else(|| {
                self.fault = qp.qp.poll().err();
                qp.take_finished()
            });
            if finished.is_some() {
                self.finished += 1;
                return finished;
            }
        }
        None
    }
}
