//! Work requests.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use rdma_sys::{ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode};

/// The opcode of a send work request.
#[derive(Clone, Copy)]
pub enum Verb {
    Write,
    WriteWithImmediate(u32),
    Read,
}

/// What a send work request is to do.
#[derive(Clone, Copy)]
pub struct Operation {
    pub id: u64,
    pub verb: Verb,
    /// The address and key of the local bytes, and of the remote ones.
    pub local: (u64, u32),
    pub remote: (u64, u32),
    pub len: u32,
    pub signalled: bool,
    pub inline: bool,
}

/// Room for an `ibv_send_wr` and its one scatter/gather element.
#[repr(C)]
pub struct SendRequest {
    request: ibv_send_wr,
    element: ibv_sge,
}

// SAFETY: its pointers are set anew before each use.
unsafe impl Send for SendRequest {}

impl Default for SendRequest {
    fn default() -> Self {
        // SAFETY: both are integers and pointers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }
}

impl SendRequest {
    /// Writes every field that verbs reads for these opcodes on a reliable connection, as the last of a list.
    ///
    /// # Safety
    /// `this` is writable. It need not be initialised.
    #[inline(always)]
    pub(super) unsafe fn fill(this: *mut Self, operation: &Operation) -> *mut ibv_send_wr {
        let flag = |wanted, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
        let (opcode, immediate) = match operation.verb {
            Verb::Write => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0),
            Verb::Read => (ibv_wr_opcode::IBV_WR_RDMA_READ, 0),
            Verb::WriteWithImmediate(immediate) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM, immediate),
        };
        // SAFETY: the caller's promise. No field is read, and none has a destructor.
        unsafe {
            let (request, element) = (&raw mut (*this).request, &raw mut (*this).element);
            *element = ibv_sge { addr: operation.local.0, length: operation.len, lkey: operation.local.1 };
            (*request).wr_id = operation.id;
            (*request).next = null_mut();
            (*request).sg_list = element;
            // Some NICs take an element of length 0 for 2 GiB.
            (*request).num_sge = (operation.len > 0).into();
            (*request).opcode = opcode;
            (*request).send_flags = flag(operation.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
                | flag(operation.inline, ibv_send_flags::IBV_SEND_INLINE);
            (*request).imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
            (*request).wr.rdma.remote_addr = operation.remote.0;
            (*request).wr.rdma.rkey = operation.remote.1;
            request
        }
    }
}

/// Send work requests for one `ibv_post_send`. They are built on the caller's stack, which is always in the cache.
pub(crate) struct SendChain<'a> {
    space: *mut SendRequest,
    capacity: usize,
    len: usize,
    _space: PhantomData<&'a mut [MaybeUninit<SendRequest>]>,
}

impl<'a> SendChain<'a> {
    #[inline(always)]
    pub fn new(space: &'a mut [MaybeUninit<SendRequest>]) -> Self {
        Self { space: space.as_mut_ptr().cast(), capacity: space.len(), len: 0, _space: PhantomData }
    }

    /// # Panics
    /// If its space is full.
    #[inline(always)]
    pub fn push(&mut self, operation: &Operation) {
        assert!(self.len < self.capacity);
        // SAFETY: this entry and the one before it lie in the space, which is borrowed and so cannot move.
        unsafe {
            let request = SendRequest::fill(self.space.add(self.len), operation);
            if let Some(previous) = self.len.checked_sub(1) {
                (*self.space.add(previous)).request.next = request;
            }
        }
        self.len += 1;
    }

    /// The head of the list; null if that is empty.
    #[inline(always)]
    pub(super) fn head(&mut self) -> *mut ibv_send_wr {
        if self.len == 0 { null_mut() } else { self.space.cast() }
    }
}

/// A linked list of empty receives with one id.
pub struct ReceiveBatch(Vec<ibv_recv_wr>);

// SAFETY: its pointers lead only into its own allocation, which never moves.
unsafe impl Send for ReceiveBatch {}

impl ReceiveBatch {
    pub fn new(id: u64, len: usize) -> Self {
        let empty = || ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: null_mut(), num_sge: 0 };
        let mut requests: Vec<_> = std::iter::repeat_with(empty).take(len.max(1)).collect();
        let first = requests.as_mut_ptr();
        for index in 1..requests.len() {
            // SAFETY: both indices are inside the vector.
            unsafe { (*first.add(index - 1)).next = first.add(index) };
        }
        Self(requests)
    }

    /// The tail of the list, with as many of `wanted` as there are.
    pub(super) fn chain(&mut self, wanted: usize) -> (*mut ibv_recv_wr, usize) {
        let taken = wanted.min(self.0.len());
        (self.0.as_mut_ptr().wrapping_add(self.0.len() - taken), taken)
    }
}
