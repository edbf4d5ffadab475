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
use crate::plugin::{Posted, ProfilerEvents, data};

static CALLBACK: AtomicPtr<()> = AtomicPtr::new(null_mut());

pub fn install(callback: ncclProfilerCallback_t) {
    CALLBACK.store(callback.map_or(null_mut(), |callback| callback as *mut ()), Ordering::Release);
}

fn installed() -> ncclProfilerCallback_t {
    // SAFETY: the pointer is null or came from a callback, and an optional function pointer is laid out so.
    unsafe { std::mem::transmute::<*mut (), ncclProfilerCallback_t>(CALLBACK.load(Ordering::Acquire)) }
}

/// Starts an event for each buffer, given as its parent event and its length. Returns the request.
///
/// # Safety
/// Each parent is null, or what NCCL passed to this call.
pub unsafe fn start(posted: Posted, buffers: impl Iterator<Item = (*mut c_void, usize)>) -> Handle {
    let (Some(place), Some(callback)) = (posted.for_profiler, installed()) else { return posted.request };
    let mut events = ProfilerEvents::default();
    for (event, (parent, length)) in
        events.iter_mut().zip(buffers).filter(|(_, (parent, _))| !parent.is_null())
    {
        let mut details = nccl::ncclProfilerNetIbDescr_v1_t {
            kind: nccl::NCCL_PROFILER_QP as u8,
            qp: nccl::ncclProfilerQp_t {
                device: place.nic as _,
                request: posted.request.0,
                opcode: IBV_WR_RDMA_WRITE_WITH_IMM as _,
                number: place.qp as _,
                length,
            },
        };
        let (mut started, plugin) = (null_mut(), nccl::NCCL_PROFILER_VERBS_V1.into());
        // SAFETY: the caller's promise. The profiler copies the details.
        unsafe {
            callback(&mut started, nccl::NCCL_PROFILER_START as _, parent, plugin, (&raw mut details).cast())
        };
        *event = started.expose_provenance();
    }
    if events != ProfilerEvents::default() {
        data::keep_profiler_events(posted.request, events);
    }
    posted.request
}

pub fn stop(events: ProfilerEvents) {
    let Some(callback) = installed() else { return };
    for mut event in events.into_iter().filter(|&event| event != 0).map(with_exposed_provenance_mut) {
        // SAFETY: the callback started this event, which is stopped only here.
        unsafe { callback(&mut event, nccl::NCCL_PROFILER_STOP as _, null_mut(), 0, null_mut()) };
    }
}
