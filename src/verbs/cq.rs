//! Completion queues.

use std::ffi::c_int;
use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::{ibv_cq, ibv_wc};

use super::{Association, Context, Handle, Wc};
use crate::error::Result;
use crate::observe::leaks::Kind;
use crate::sys::hint::unlikely;

/// `ibv_wc` in plain integers. After an error only `wr_id`, `status`, `vendor_err` and `qp_num` mean anything.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// In network byte order.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

const _: () = assert!(size_of::<Completion>() == size_of::<ibv_wc>());
const _: () = assert!(offset_of!(Completion, wc_flags) == offset_of!(ibv_wc, wc_flags));

/// Values of [`Completion::opcode`].
pub mod opcode {
    pub use rdma_sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM as RECV_WITH_IMM;
}

/// Values of [`Completion::status`].
pub mod status {
    macro_rules! statuses {
        ($($constant:ident = $verbs:ident, $name:literal;)+) => {
            $(pub const $constant: u32 = rdma_sys::ibv_wc_status::$verbs;)+

            /// The name in `verbs.h`.
            pub(crate) fn symbol(status: u32) -> &'static str {
                match status {
                    $($constant => stringify!($verbs),)+
                    _ => "an unknown ibv_wc_status",
                }
            }

            /// The status in words.
            pub fn name(status: u32) -> &'static str {
                match status {
                    $($constant => $name,)+
                    _ => "unknown status",
                }
            }
        };
    }

    statuses! {
        SUCCESS = IBV_WC_SUCCESS, "success";
        LOCAL_LENGTH = IBV_WC_LOC_LEN_ERR, "local length error";
        LOCAL_OPERATION = IBV_WC_LOC_QP_OP_ERR, "local QP operation error";
        LOCAL_PROTECTION = IBV_WC_LOC_PROT_ERR, "local protection error";
        FLUSHED = IBV_WC_WR_FLUSH_ERR, "work request flushed";
        BAD_RESPONSE = IBV_WC_BAD_RESP_ERR, "bad response";
        LOCAL_ACCESS = IBV_WC_LOC_ACCESS_ERR, "local access error";
        REMOTE_INVALID_REQUEST = IBV_WC_REM_INV_REQ_ERR, "remote invalid request";
        REMOTE_ACCESS = IBV_WC_REM_ACCESS_ERR, "remote access error";
        REMOTE_OPERATION = IBV_WC_REM_OP_ERR, "remote operation error";
        RETRY_EXCEEDED = IBV_WC_RETRY_EXC_ERR, "transport retries exceeded";
        RNR_RETRY_EXCEEDED = IBV_WC_RNR_RETRY_EXC_ERR, "receiver-not-ready retries exceeded";
        REMOTE_ABORT = IBV_WC_REM_ABORT_ERR, "remote abort";
        FATAL = IBV_WC_FATAL_ERR, "fatal error";
        RESPONSE_TIMEOUT = IBV_WC_RESP_TIMEOUT_ERR, "response timeout";
        GENERAL = IBV_WC_GENERAL_ERR, "general error";
    }
}

type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;

pub struct Cq {
    pub(super) raw: Handle<ibv_cq>,
    poll: PollCq,
    context: Arc<Context>,
    pub(super) association: Arc<Association>,
}

impl Cq {
    pub fn new(context: &Arc<Context>, entries: u32) -> Result<Arc<Self>> {
        let association = context.association();
        let create = || {
            let entries = entries.try_into().unwrap_or(c_int::MAX);
            // SAFETY: the context is open, and a CQ needs neither user data nor a channel.
            unsafe {
                let poll = (*association.as_ptr()).ops.poll_cq.ok_or(io::ErrorKind::Unsupported)?;
                let raw =
                    (context.library.ibv_create_cq)(association.as_ptr(), entries, null_mut(), null_mut(), 0);
                Ok(Self {
                    raw: Handle::new(raw)?,
                    poll,
                    context: context.clone(),
                    association: association.clone(),
                })
            }
        };
        let cq = create().map_err(|cause| {
            association.explain(context.cannot_create(format_args!("a CQ of {entries} entries"), cause))
        })?;
        context.held.cqs.fetch_add(1, Relaxed);
        Ok(Arc::new(cq))
    }

    /// Whether its device has been reset or removed under it.
    pub(crate) fn is_lost(&self) -> bool {
        self.association.is_lost()
    }

    /// Returns what has completed, or the provider's code if the queue is broken. A field that the provider does not
    /// write is 0.
    pub fn poll<'a>(&self, space: &'a mut [MaybeUninit<Completion>]) -> Result<&'a [Completion], c_int> {
        // SAFETY: the queue is alive.
        unsafe { poll_into_zeros(self.poll, &self.raw, space) }
    }
}

/// A CQ for the data path. It has what a poll needs in place, which saves a cache miss.
#[repr(C)]
pub(crate) struct CqPoller {
    raw: Handle<ibv_cq>,
    poll: PollCq,
    cq: Arc<Cq>,
}

impl CqPoller {
    pub fn new(cq: Arc<Cq>) -> Self {
        Self { raw: Handle(cq.raw.0), poll: cq.poll, cq }
    }

    pub fn cq(&self) -> &Arc<Cq> {
        &self.cq
    }

    /// Returns what has completed, or the provider's code if the queue is broken.
    #[inline(always)]
    pub fn poll<'a>(&self, space: &'a mut [MaybeUninit<Wc>]) -> Result<&'a [Wc], c_int> {
        // SAFETY: `cq` keeps the queue alive, and a `Wc` is an `ibv_wc` as the provider leaves it.
        unsafe { poll_into(self.poll, &self.raw, space) }
    }
}

/// # Safety
/// The queue is alive.
unsafe fn poll_into_zeros<'a>(
    poll: PollCq,
    cq: &Handle<ibv_cq>,
    space: &'a mut [MaybeUninit<Completion>],
) -> Result<&'a [Completion], c_int> {
    space.fill(MaybeUninit::zeroed());
    // SAFETY: the caller's promise. `Completion` has the layout of `ibv_wc`, and all its fields are initialised.
    unsafe { poll_into(poll, cq, space) }
}

/// # Safety
/// The queue is alive, `T` has the layout of `ibv_wc`, and an entry of `space` is a `T` once the provider has filled it.
#[inline(always)]
unsafe fn poll_into<'a, T>(
    poll: PollCq,
    cq: &Handle<ibv_cq>,
    space: &'a mut [MaybeUninit<T>],
) -> Result<&'a [T], c_int> {
    let room = space.len().min(c_int::MAX as usize) as c_int;
    // SAFETY: the caller's promise. The provider has filled as many entries as it says.
    unsafe {
        let count = poll(cq.as_ptr(), room, space.as_mut_ptr().cast());
        // Told apart first, since a caller that spins finds completions one at a time.
        if count == 1 {
            return Ok(std::slice::from_raw_parts(space.as_ptr().cast(), 1));
        }
        unlikely();
        let count = usize::try_from(count).map_err(|_| count)?;
        Ok(std::slice::from_raw_parts(space.as_ptr().cast(), count))
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: every QP holds its queue, so none is left.
        let code = unsafe { (self.context.library.ibv_destroy_cq)(self.raw.as_ptr()) };
        if self.association.destroyed(code, Kind::Cq, self.association.clone()).is_ok() {
            self.context.held.cqs.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use super::*;

    /// A provider with one failed completion, of which it writes only what verbs requires.
    unsafe extern "C" fn terse(_: *mut ibv_cq, _: c_int, wc: *mut ibv_wc) -> c_int {
        // SAFETY: the caller has room for one.
        unsafe { ((*wc).wr_id, (*wc).status, (*wc).vendor_err, (*wc).qp_num) = (1, status::FLUSHED, 2, 3) };
        1
    }

    /// What an earlier poll left: a receive with an immediate.
    fn stale() -> Completion {
        Completion { opcode: opcode::RECV_WITH_IMM, imm_data: 9, byte_len: 9, ..Completion::default() }
    }

    #[test]
    fn no_field_that_the_provider_left_alone_is_given_out() {
        let (cq, mut space) = (Handle(NonNull::dangling()), [MaybeUninit::new(stale())]);
        // SAFETY: this provider ignores its queue, and `Wc` has the layout of `Completion`.
        let wc = unsafe {
            poll_into::<Wc>(terse, &cq, &mut [std::mem::transmute::<Completion, MaybeUninit<Wc>>(stale())])
                .unwrap()[0]
        };
        assert_eq!((wc.wr_id(), wc.status(), wc.vendor_err(), wc.imm()), (1, status::FLUSHED, 2, None));

        // SAFETY: this provider ignores its queue.
        let whole = unsafe { poll_into_zeros(terse, &cq, &mut space).unwrap()[0] };
        assert_eq!((whole.wr_id, whole.opcode, whole.imm_data, whole.byte_len), (1, 0, 0, 0));
    }
}
