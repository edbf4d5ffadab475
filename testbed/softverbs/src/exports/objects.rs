//! Creating, changing and destroying PDs, MRs, CQs and QPs.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libc::{EINVAL, EIO, EOPNOTSUPP};
use rdma_sys::{ibv_context, ibv_cq, ibv_ece, ibv_mr, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_init_attr};

use super::{code, context_of, pointer, share};
use crate::node::cq::Cq;
use crate::node::device::Context;
use crate::node::memory::{Function, Mr, Pd};
use crate::node::qp::Qp;
use crate::{Result, require};

/// Drops the caller's reference to a live object if `release` agrees.
unsafe fn destroy<T: Send + Sync + 'static>(
    object: *const T,
    context: fn(&T) -> &Context,
    release: fn(&T) -> Result<()>,
) -> c_int {
    // SAFETY: the pointer came from `Arc::into_raw`, and the caller gives it up on success.
    code(|| unsafe {
        let association = &context(&*object).association;
        if association.refuses_destroys() {
            association.refuse(object, release);
            return Err(EIO);
        }
        release(&*object).map(|()| drop(Arc::from_raw(object)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is live.
    pointer(|| Pd::allocate(unsafe { context_of(context) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *const Pd) -> c_int {
    // SAFETY: the PD is live.
    unsafe { destroy(pd, |pd| &pd.context, Pd::release) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(pd: *mut ibv_pd, address: u64, len: u64, access: u32) -> *mut ibv_mr {
    // SAFETY: the PD is live.
    unsafe { ibv_reg_mr_iova2(pd, address, len, address, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    address: u64,
    len: u64,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the PD is live.
    pointer(|| unsafe { share::<Pd, _>(pd) }.register(address, len, iova, access))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: u64,
    iova: u64,
    fd: c_int,
    access: u32,
) -> *mut ibv_mr {
    pointer(|| {
        // SAFETY: the PD is live.
        unsafe { share::<Pd, _>(pd) }.register_dma_buf(fd, offset, len, iova, access, Function::Ordinary)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *const Mr) -> c_int {
    // SAFETY: the MR is live.
    unsafe { destroy(mr, |mr| &mr.pd.context, Mr::release) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut c_void,
    _vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the context is live.
    let context = unsafe { context_of(context) };
    pointer(|| require(channel.is_null(), EOPNOTSUPP).and_then(|()| Cq::create(context, entries, cq_context)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *const Cq) -> c_int {
    // SAFETY: the CQ is live.
    unsafe { destroy(cq, |cq| &cq.context, Cq::release) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: &ibv_qp_init_attr) -> *mut ibv_qp {
    pointer(|| {
        require(!init.send_cq.is_null() && !init.recv_cq.is_null(), EINVAL)?;
        // SAFETY: the PD and both CQs are live.
        unsafe { Qp::create(share(pd), share(init.send_cq), share(init.recv_cq), init) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, change: &ibv_qp_attr, mask: u32) -> c_int {
    code(|| qp.modify(change, mask))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: &Qp,
    out: *mut ibv_qp_attr,
    _mask: u32,
    init_out: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: both outputs are writable.
    code(|| unsafe {
        let (attributes, init) = qp.query()?;
        out.write(attributes);
        init_out.write(init);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *const Qp) -> c_int {
    // SAFETY: the QP is live.
    unsafe { destroy(qp, |qp| &qp.pd.context, Qp::release) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_ece(qp: &Qp, out: *mut ibv_ece) -> c_int {
    // SAFETY: the output is writable.
    code(|| qp.query_ece().map(|ece| unsafe { out.write(ece) }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_set_ece(qp: &Qp, ece: &mut ibv_ece) -> c_int {
    code(|| qp.set_ece(ece))
}
