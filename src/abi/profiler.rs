//! Tells NCCL's profiler when a request begins and ends, in the terms of NCCL's own verbs transport.
//!
//! NCCL passes its callback and a parent event whether or not a profiler is loaded. So a comm offers only its
//! samples until one is recorded, and from then on every request. No lock is held during a call.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use rdma_sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;

use super::nccl::{self, ncclProfilerCallback_t};
use crate::handle::Handle;
use crate::plugin::ProfiledQp;
use crate::plugin::data::Profiler;

static CALLBACK: AtomicPtr<()> = AtomicPtr::new(null_mut());

pub fn install(callback: ncclProfilerCallback_t) {
    CALLBACK.store(callback.map_or(null_mut(), |callback| callback as *mut ()), Ordering::Release);
}

fn installed() -> ncclProfilerCallback_t {
    // SAFETY: the pointer is null or came from a callback, and an optional function pointer is laid out so.
    unsafe { std::mem::transmute::<*mut (), ncclProfilerCallback_t>(CALLBACK.load(Ordering::Acquire)) }
}

/// A request's buffers by position, as NCCL's profiler is offered them.
pub struct Buffers<F>(F);

pub struct Buffer {
    pub parent: *mut c_void,
    pub length: usize,
}

impl<F: Fn(usize) -> Option<Buffer>> Buffers<F> {
    /// # Safety
    /// Each parent event is null, or what NCCL passed to this call.
    #[inline(always)]
    pub unsafe fn new(buffer: F) -> Self {
        Self(buffer)
    }
}

impl<F: Fn(usize) -> Option<Buffer>> Profiler for Buffers<F> {
    #[inline(always)]
    fn start(&self, request: Handle, qp: ProfiledQp, position: usize) -> Option<usize> {
        let Buffer { parent, length } = self.0(position)?;
        let Some(callback) = installed().filter(|_| !parent.is_null()) else { return Some(0) };
        let mut details = nccl::ncclProfilerNetIbDescr_v1_t {
            kind: nccl::NCCL_PROFILER_QP as u8,
            qp: nccl::ncclProfilerQp_t {
                device: qp.nic as _,
                request: request.0,
                opcode: IBV_WR_RDMA_WRITE_WITH_IMM as _,
                number: qp.number as _,
                length,
            },
        };
        let (mut event, plugin) = (null_mut(), nccl::NCCL_PROFILER_VERBS_V1.into());
        // SAFETY: the promise of `new`. The profiler copies the details.
        unsafe {
            callback(&mut event, nccl::NCCL_PROFILER_START as _, parent, plugin, (&raw mut details).cast())
        };
        Some(event.expose_provenance())
    }
}

/// Stops an event of a request that is done.
#[inline(always)]
pub fn stop(event: usize) {
    let Some(callback) = installed() else { return };
    let mut event = with_exposed_provenance_mut(event);
    // SAFETY: the callback started this event, which is stopped only here.
    unsafe { callback(&mut event, nccl::NCCL_PROFILER_STOP as _, null_mut(), 0, null_mut()) };
}
