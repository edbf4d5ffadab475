//! The arguments and results of the data path's calls, and the errors of wrong ones.

use std::num::NonZeroU64;

use crate::error::{Error, error};
use crate::handle::Handle;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// A buffer as the caller describes it.
#[derive(Clone, Copy)]
pub struct BufferDesc {
    pub address: u64,
    /// Negative `int` sizes arrive here as huge ones.
    pub len: usize,
    pub tag: i32,
    pub memory: Handle,
}

/// What came of an `isend` or an `irecv`.
pub struct Posted {
    /// Null declines.
    pub request: Handle,
    /// `Some` if NCCL's profiler is to be told of it.
    pub for_profiler: Option<ProfiledQp>,
}

impl Posted {
    pub const DECLINED: Self = Self { request: Handle::NULL, for_profiler: None };
}

/// The QP that NCCL's profiler is told of: the connection's first. It is one word, so that results stay in registers.
#[derive(Clone, Copy)]
pub struct ProfiledQp(NonZeroU64);

impl ProfiledQp {
    pub(super) fn new(nic: u16, number: u32) -> Self {
        Self(NonZeroU64::MIN | u64::from(nic) << 16 | u64::from(number) << 32)
    }

    pub fn nic(self) -> u16 {
        (self.0.get() >> 16) as u16
    }

    /// 0 between epochs.
    pub fn number(self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

/// What came of a `test`. It is as wide as an error, so that a result stays in registers.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Tested {
    Pending,
    Done,
    /// Done, and NCCL's profiler has events open for it.
    Profiled,
    /// Pending, and the session may have to act.
    Blocked,
}

impl Tested {
    #[inline(always)]
    pub fn is_done(self) -> bool {
        matches!(self, Self::Done | Self::Profiled)
    }
}

#[cold]
pub fn stale_request(handle: Handle) -> Error {
    error!(InvalidArgument, "request {handle} is stale: it was already reported done, or never made")
}

#[cold]
pub fn bad_count(call: &str, count: usize) -> Error {
    error!(Internal, "{call} was given {} buffers, and takes 1 to {MAX_GROUP}", count as isize)
}

#[cold]
pub fn bad_size(len: usize) -> Error {
    error!(
        InvalidArgument,
        "a size of {} bytes is out of range: a message has 0 to {MAX_MESSAGE}", len as isize
    )
}
