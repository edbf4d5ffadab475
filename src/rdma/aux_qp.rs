//! A queue pair with a completion queue and a page of its own: a probe, or a flush's reader.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::factory::{ControlMem, Depths, QpAttrs, QpFactory};
use super::fault::Fault;
use crate::control::message::{QpInfo, RemoteBlock};
use crate::device::{ControlBlock, Exposure, Nic};
use crate::error::Result;
use crate::verbs::{Access, Address, Cq, Operation, Qp, SendRequest, Verb, status};

pub struct AuxQp {
    qp: Qp,
    cq: Arc<Cq>,
    anchor: Arc<ControlMem>,
    nic: Arc<Nic>,
    /// The rail that its faults are held against.
    pub rail: u8,
    pub contact: QpInfo,
    depth: u32,
    posted: u64,
    completed: u64,
}

impl AuxQp {
    pub fn new(
        factory: &QpFactory,
        nic: &Arc<Nic>,
        address: &Address,
        depth: u32,
        access: Access,
    ) -> Result<Self> {
        let depth = depth.min(nic.caps.max_qp_wr).min(nic.caps.max_cqe);
        let exposure = if access == Access::REMOTE_WRITE { Exposure::PeerWrites } else { Exposure::Private };
        let anchor = factory.anchor(nic, 1, exposure)?;
        let cq = Cq::new(&nic.context, depth)?;
        let depths = Depths { sends: depth, receives: 1 };
        let (qp, contact) = factory.queue_pair((nic, address), &cq, &anchor, depths, access)?;
        Ok(Self { qp, cq, anchor, nic: nic.clone(), rail: 0, contact, depth, posted: 0, completed: 0 })
    }

    pub fn connect(&self, factory: &QpFactory, theirs: &QpInfo, attrs: QpAttrs) -> Result<()> {
        factory.connect(&self.qp, &self.contact, theirs, attrs)
    }

    pub fn block(&self) -> RemoteBlock {
        self.anchor.remote_block()
    }

    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.depth.into()
    }

    /// Moves `len` bytes between its own page and `remote`.
    pub fn post(&mut self, verb: Verb, remote: RemoteBlock, len: u32) -> Result<(), Fault> {
        let operation = Operation {
            id: self.posted,
            verb,
            local: (self.anchor.block.addr(), self.anchor.block.lkey()),
            remote: (remote.address, remote.key),
            len: len.min(ControlBlock::LEN as u32),
            signalled: true,
            inline: false,
        };
        // SAFETY: the only local memory is the page that the queue pair is anchored to.
        match unsafe { self.qp.post(&mut SendRequest::default(), &operation) } {
            0 => self.posted += 1,
            code => return Err(Fault::of_call("ibv_post_send", code, self.rail, &self.nic.name)),
        }
        Ok(())
    }

    /// Counts what has completed, up to the first failure.
    pub fn poll(&mut self) -> Result<(), Fault> {
        while self.completed < self.posted {
            let mut completion = [MaybeUninit::uninit()];
            match self.cq.poll(&mut completion) {
                Ok([]) => break,
                Ok([done, ..]) if done.status == status::SUCCESS => self.completed += 1,
                Ok([failed, ..]) => return Err(Fault::of_completion(failed, self.rail, &self.nic.name)),
                Err(code) => return Err(Fault::of_call("ibv_poll_cq", code, self.rail, &self.nic.name)),
            }
        }
        Ok(())
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn is_idle(&self) -> bool {
        self.completed == self.posted
    }
}
