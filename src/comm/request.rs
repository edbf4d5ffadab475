//! The arguments and results of the data path's calls, and the errors of wrong ones.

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
#[derive(Clone, Copy)]
pub enum Posted {
    Declined,
    Accepted(Handle),
    /// Accepted, and an observer is to hear of it.
    Observed(Handle),
}

/// The QP that NCCL's profiler is told of: the connection's first.
#[derive(Clone, Copy, Default)]
pub struct ProfiledQp {
    pub nic: usize,
    /// 0 between epochs.
    pub number: u32,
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
