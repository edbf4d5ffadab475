//! Protection domains and memory regions.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EFAULT, EINVAL, EOPNOTSUPP};
use rdma_sys::{ibv_access_flags, ibv_mr, ibv_pd};
use softverbs_control::{MrInfo, PeerMemory, Verb};

use crate::arena::{MAX_MRS, MrSlot, RKEY_BIT};
use crate::gpu::{self, GpuMemory, PAGE};
use crate::node::device::{Context, Nic, Users};
use crate::{CStruct, Result, lock, require};

pub const LOCAL_WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
pub const REMOTE_WRITE: u32 = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
pub const REMOTE_READ: u32 = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
const REMOTE_ATOMIC: u32 = ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0;
const RELAXED_ORDERING: u32 = 1 << 20;

#[repr(C)]
pub struct Pd {
    raw: CStruct<ibv_pd>,
    pub context: Arc<Context>,
    pub handle: u32,
    pub users: Users,
}

#[repr(C)]
pub struct Mr {
    raw: CStruct<ibv_mr>,
    pub pd: Arc<Pd>,
    handle: u32,
    pub info: MrInfo,
    gpu: Option<Arc<GpuMemory>>,
}

/// The PCI function through which a device reaches memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    Ordinary,
    DataDirect,
}

/// The memory behind a registration.
struct Backing {
    base: u64,
    gpu: Option<Arc<GpuMemory>>,
    dma_buf_offset: Option<u64>,
}

impl Pd {
    pub fn allocate(context: Arc<Context>) -> Result<*mut ibv_pd> {
        context.nic.call_alive(Verb::AllocPd)?;
        context.association.require()?;
        context.users.add();
        context.nic.pds.add();
        let handle = context.nic.node.new_handle();
        let raw = CStruct::new(ibv_pd { context: context.pointer(), handle });
        Ok(Arc::into_raw(Arc::new(Self { raw, context, handle, users: Users::default() })) as *mut _)
    }

    pub fn release(&self) -> Result<()> {
        self.context.nic.call(Verb::DeallocPd)?;
        self.users.require_none()?;
        self.context.users.remove();
        self.context.nic.pds.remove();
        Ok(())
    }

    pub fn pointer(&self) -> *mut ibv_pd {
        self.raw.get()
    }

    pub fn register(self: Arc<Self>, address: u64, len: u64, iova: u64, access: u32) -> Result<*mut ibv_mr> {
        let node = self.context.nic.node;
        self.context.nic.call_to_register(Verb::RegMr, len)?;
        self.context.association.require()?;
        require(len > 0 && address.checked_add(len).is_some(), EINVAL)?;
        let backing = match node.process.gpu.find(address) {
            Some((memory, offset)) => {
                require(node.dir.topology.peer_memory != PeerMemory::None, EFAULT)?;
                require(!self.context.nic.spec.lacks_peer_memory, EFAULT)?;
                require(offset + len <= memory.len, EFAULT)?;
                Backing { base: memory.base() + offset, gpu: Some(memory), dma_buf_offset: None }
            }
            None => {
                require(is_mapped(address, len) && !node.process.gpu.was_freed(address), EFAULT)?;
                Backing { base: address, gpu: None, dma_buf_offset: None }
            }
        };
        Mr::create(self, backing, iova, len, access, Function::Ordinary)
    }

    pub fn register_dma_buf(
        self: Arc<Self>,
        fd: i32,
        offset: u64,
        len: u64,
        iova: u64,
        access: u32,
        function: Function,
    ) -> Result<*mut ibv_mr> {
        let nic = self.context.nic;
        nic.call_to_register(Verb::RegDmabufMr, len)?;
        self.context.association.require()?;
        require(nic.spec.dma_buf, EOPNOTSUPP)?;
        if function == Function::DataDirect {
            require(iova.is_multiple_of(PAGE), EOPNOTSUPP)?;
            require(nic.spec.data_direct.is_some(), EINVAL)?;
        }
        let dma_buf = nic.node.process.gpu.find_dma_buf(fd)?;
        require(gpu::is_within(offset, len, dma_buf.len), EINVAL)?;
        let base = dma_buf.memory.base() + dma_buf.start + offset;
        let backing = Backing { base, gpu: Some(dma_buf.memory), dma_buf_offset: Some(offset) };
        Mr::create(self, backing, iova, len, access, function)
    }
}

impl Mr {
    fn create(
        pd: Arc<Pd>,
        backing: Backing,
        iova: u64,
        len: u64,
        access: u32,
        function: Function,
    ) -> Result<*mut ibv_mr> {
        require(access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0 || access & LOCAL_WRITE != 0, EINVAL)?;
        require(iova % PAGE == backing.base % PAGE, EINVAL)?;
        let Backing { base, gpu, dma_buf_offset } = backing;
        let nic = pd.context.nic;
        let mut objects = lock(&nic.node.objects);
        nic.mrs.require_below(nic.spec.max_mr)?;
        let handle = nic.node.new_handle();
        // The bits above the index tell a stale key from its successor, and are never all zero.
        let generation = handle % (RKEY_BIT / MAX_MRS as u32 - 1) + 1;
        let lkey = generation * MAX_MRS as u32 + objects.mr_indices.take()?;
        let rkey = lkey | RKEY_BIT;
        let place = gpu.as_ref().and_then(|memory| nic.node.dir.topology.gpus.get(memory.gpu?));
        let data_direct = function == Function::DataDirect;
        let path = if data_direct { &nic.spec.data_direct } else { &nic.spec.pci_path };
        let is_far = place.is_some_and(|gpu| !gpu.shares_switch(path.as_deref()));
        let plane_stride =
            gpu.as_ref().filter(|memory| memory.needs_flush || is_far).map_or(0, |memory| memory.len);

        let slot = nic.node.arena().mr(lkey);
        slot.pd.store(pd.handle, Relaxed);
        slot.access.store(access, Relaxed);
        slot.iova.store(iova, Relaxed);
        // Nothing lies within an empty region, so every access is refused.
        slot.len.store(if is_far && nic.spec.is_isolated { 0 } else { len }, Relaxed);
        slot.is_far.store(is_far, Relaxed);
        slot.base.store(base, Relaxed);
        slot.plane_stride.store(plane_stride, Relaxed);
        slot.gpu.store(gpu.is_some(), Relaxed);
        slot.key.store(lkey, SeqCst);

        pd.users.add();
        nic.mrs.add();
        let (context, addr) = (pd.context.pointer(), dma_buf_offset.unwrap_or(iova) as *mut _);
        let raw = CStruct::new(ibv_mr {
            context,
            pd: pd.pointer(),
            addr,
            length: len as usize,
            handle,
            lkey,
            rkey,
        });
        let device = nic.spec.name.clone();
        let info = MrInfo {
            device,
            address: iova,
            len,
            access,
            lkey,
            rkey,
            gpu: gpu.is_some(),
            dma_buf_offset,
            data_direct,
        };
        let mr = Arc::new(Self { raw, pd, handle, info, gpu });
        objects.mrs.insert(handle, mr.clone());
        if plane_stride != 0 {
            objects.mrs_needing_flush.insert(handle, mr.clone());
        }
        Ok(Arc::into_raw(mr) as *mut _)
    }

    pub fn release(&self) -> Result<()> {
        let nic = self.pd.context.nic;
        nic.call(Verb::DeregMr)?;
        self.slot().key.store(0, SeqCst);
        nic.node.arena().copy_slots.fence_mr(self.info.lkey);
        while self.slot().pins.load(SeqCst) != 0 {
            std::thread::yield_now();
        }
        let mut objects = lock(&nic.node.objects);
        self.flush();
        objects.mrs.remove(&self.handle);
        objects.mrs_needing_flush.remove(&self.handle);
        objects.mr_indices.release(self.info.lkey % MAX_MRS as u32);
        self.pd.users.remove();
        nic.mrs.remove();
        Ok(())
    }

    fn slot(&self) -> &MrSlot {
        self.pd.context.nic.node.arena().mr(self.info.lkey)
    }

    fn flush(&self) {
        if self.slot().plane_stride.load(Relaxed) != 0 {
            // SAFETY: the slot is this MR's, which keeps the memory mapped.
            unsafe { gpu::flush(self.slot(), &self.pd.context.nic.port_ids) }
        }
    }
}

/// Makes visible all that a device has written to this process's GPU memory.
pub fn flush_writes_of(nic: &Nic) {
    let objects = lock(&nic.node.objects);
    objects
        .mrs_needing_flush
        .values()
        .filter(|mr| std::ptr::eq(mr.pd.context.nic, nic))
        .for_each(|mr| mr.flush());
}

/// Makes visible what a read of GPU memory through a device pushes ahead of it.
pub fn flush_by_read(nic: &Nic) {
    let is_ordered = || {
        let is_strict_write = |mr: &Arc<Mr>| {
            std::ptr::eq(mr.pd.context.nic, nic)
                && mr.info.access & RELAXED_ORDERING == 0
                && mr.slot().unflushed.load(SeqCst) != 0
        };
        lock(&nic.node.objects).mrs_needing_flush.values().any(is_strict_write)
    };
    if !nic.node.dir.topology.reads_pass_relaxed_writes || is_ordered() {
        flush_writes_of(nic);
    }
}

fn is_mapped(address: u64, len: u64) -> bool {
    let start = address / PAGE * PAGE;
    // SAFETY: this advice is the default and changes no contents; it fails on any gap in the range.
    unsafe { libc::madvise(start as *mut _, (address + len - start) as usize, libc::MADV_NORMAL) == 0 }
}
