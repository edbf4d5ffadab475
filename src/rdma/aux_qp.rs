//! A QP with a CQ and a control block of its own: a probe, or a loopback QP.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::completion::WrId;
use super::factory::{ControlMem, Depths, QpAttrs, QpFactory};
use super::fault::{Fault, QpLabel};
use super::load;
use crate::control::message::{QpInfo, RemoteBlock};
use crate::device::{ControlBlock, Exposure, Nic};
use crate::error::Result;
use crate::verbs::{Access, Address, Cq, CqPoller, Operation, PinnedPages, Qp, SendChain, Verb};

/// The completions that one `ibv_poll_cq` may return.
const POLL_BATCH: usize = 16;

pub struct AuxQp {
    qp: Qp,
    cq: CqPoller,
    memory: Arc<ControlMem>,
    /// The address and local key of `memory`.
    local: (u64, u32),
    label: QpLabel,
    /// What its peer must know of it.
    pub info: QpInfo,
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
        let exposure = if access == Access::REMOTE_WRITE { Exposure::PeerWrites } else { Exposure::Private };
        Self::with_memory(factory, (nic, address), factory.control_mem(nic, 1, exposure)?, depth, access)
    }

    /// One end of a load probe.
    pub fn for_load(factory: &QpFactory, nic: &Arc<Nic>, address: &Address) -> Result<Self> {
        let mut memory = factory.control_mem(nic, 1, Exposure::Private)?;
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | nic.ordering;
        memory.load = Some(PinnedPages::new(&nic.pd()?, load::WRITE_LEN as usize, access)?);
        Self::with_memory(factory, (nic, address), memory, load::DEPTH, Access::REMOTE_WRITE)
    }

    fn with_memory(
        factory: &QpFactory,
        (nic, address): (&Arc<Nic>, &Address),
        memory: ControlMem,
        depth: u32,
        access: Access,
    ) -> Result<Self> {
        let (memory, depth) = (Arc::new(memory), depth.min(nic.caps.max_qp_wr).min(nic.caps.max_cqe));
        let cq = Cq::new(&nic.context, depth)?;
        let depths = Depths { sends: depth, receives: 1 };
        let (qp, info) = factory.queue_pair((nic, address), &cq, &memory, depths, access)?;
        let (local, label) = ((memory.block.addr(), memory.block.lkey()), QpLabel::new(nic, 0, &info));
        Ok(Self { qp, cq: CqPoller::new(cq), memory, local, label, info, depth, posted: 0, completed: 0 })
    }

    /// Lets several reads be under way at once. Call it before [`Self::connect`].
    pub fn with_concurrent_reads(mut self) -> Self {
        self.qp.allow_concurrent_reads();
        self
    }

    /// Holds its faults against this rail.
    pub fn on_rail(mut self, rail: u8) -> Self {
        self.label.rail = rail;
        self
    }

    pub fn connect(&self, factory: &QpFactory, theirs: &QpInfo, attrs: QpAttrs) -> Result<()> {
        self.label.set_remote(theirs);
        let flow_label = self.label.nic.flow_label(attrs.flow_label);
        factory.connect(&self.qp, &self.info, theirs, QpAttrs { flow_label, ..attrs })
    }

    /// Stops and destroys it. After an error the NIC may still carry out its requests.
    pub fn fence(self) -> Result<()> {
        let stopped = self.qp.set_error();
        self.qp.destroy().or(stopped)
    }

    /// Its control block, as its peer names it.
    pub fn block(&self) -> RemoteBlock {
        self.memory.remote_block()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.depth.into()
    }

    /// How many more requests it takes.
    pub fn room(&self) -> u64 {
        u64::from(self.depth) - (self.posted - self.completed)
    }

    /// Moves `len` bytes between its control block and `remote`.
    #[inline(always)]
    pub fn post(&mut self, verb: Verb, remote: RemoteBlock, len: u32) -> Result<(), Fault> {
        // SAFETY: the only local memory is the control block, which the QP holds.
        unsafe { self.post_from(verb, self.local, remote, len.min(ControlBlock::LEN as u32)) }
    }

    /// Writes the buffer of a load probe to `remote`.
    pub fn post_load(&mut self, remote: RemoteBlock) -> Result<(), Fault> {
        let Some(pages) = &self.memory.load else { return Ok(()) };
        let (local, len) =
            ((pages.addr() as u64, pages.mr().lkey()), load::WRITE_LEN.min(self.label.nic.max_message));
        // SAFETY: the QP holds the buffer.
        unsafe { self.post_from(Verb::Write, local, remote, len) }
    }

    /// Moves `len` bytes between an address with its local key and `remote`.
    ///
    /// # Safety
    /// The local bytes stay registered until the request has completed, or the QP is destroyed.
    #[inline(always)]
    pub unsafe fn post_from(
        &mut self,
        verb: Verb,
        local: (u64, u32),
        remote: RemoteBlock,
        len: u32,
    ) -> Result<(), Fault> {
        let mut space = [MaybeUninit::uninit()];
        let mut chain = SendChain::new(&mut space);
        chain.push(&Operation {
            id: WrId::new(verb, 0, 0).0,
            verb,
            local,
            remote: (remote.address, remote.key),
            len,
            signalled: true,
            inline: false,
        });
        // SAFETY: the caller's promise.
        match unsafe { self.qp.post_chain(chain) } {
            0 => self.posted += 1,
            code => return Err(self.label.refusal("ibv_post_send", code)),
        }
        Ok(())
    }

    /// Counts what one poll finds completed, up to the first failure.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<(), Fault> {
        if self.is_idle() {
            return Ok(());
        }
        let mut space = [const { MaybeUninit::uninit() }; POLL_BATCH];
        for completion in self.cq.poll(&mut space).map_err(|code| self.label.refusal("ibv_poll_cq", code))? {
            if !completion.is_success() {
                return Err(self.label.failure(completion));
            }
            self.completed += 1;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    #[inline(always)]
    pub fn completed(&self) -> u64 {
        self.completed
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.completed == self.posted
    }
}
