//! The data path, which callers reach through the context's table of operations.

use std::ffi::c_int;

use rdma_sys::{ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_wc};
use softverbs_control::Verb;

use super::{code, set_errno};
use crate::lock;
use crate::node::cq::Cq;
use crate::node::qp::Qp;

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is live, the list and what it points to are readable, and `bad` is writable.
    code(|| unsafe {
        let qp = &*qp.cast::<Qp>();
        qp.nic().call(Verb::PostSend).inspect_err(|_| bad.write(next))?;
        let state = &mut *lock(&qp.state);
        while let Some(request) = next.as_ref() {
            qp.post_send(state, request).inspect_err(|_| bad.write(next))?;
            next = request.next;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is live, the list is readable, and `bad` is writable.
    code(|| unsafe {
        let qp = &*qp.cast::<Qp>();
        qp.nic().call(Verb::PostRecv).inspect_err(|_| bad.write(next))?;
        let state = lock(&qp.state);
        while let Some(request) = next.as_ref() {
            qp.post_receive(&state, request).inspect_err(|_| bad.write(next))?;
            next = request.next;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the CQ is live, and the output has room for that many completions.
    let polled =
        unsafe { (*cq.cast::<Cq>()).poll(std::slice::from_raw_parts_mut(out.cast(), room.max(0) as usize)) };
    polled.map_or_else(|errno| -set_errno(errno), |count| count as c_int)
}
