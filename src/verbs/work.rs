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
        let Operation { id, verb, local, remote, len, signalled, inline } = *operation;
        // SAFETY: the caller's promise.
        unsafe {
            if len == 0 {
                Self::set_empty(this, remote);
            } else {
                Self::set_bytes(this, local, remote, len);
            }
            Self::set_verb(this, id, verb, signalled, inline)
        }
    }

    /// # Safety
    /// As for [`Self::fill`].
    #[inline(always)]
    unsafe fn set_bytes(this: *mut Self, local: (u64, u32), remote: (u64, u32), len: u32) {
        // SAFETY: the caller's promise. No field is read, and none has a destructor.
        unsafe {
            (*this).element = ibv_sge { addr: local.0, length: len, lkey: local.1 };
            ((*this).request.sg_list, (*this).request.num_sge) = (&raw mut (*this).element, 1);
            ((*this).request.wr.rdma.remote_addr, (*this).request.wr.rdma.rkey) = remote;
        }
    }

    /// Some NICs take an element of length 0 for 2 GiB, so an empty request has none.
    ///
    /// # Safety
    /// As for [`Self::fill`].
    #[inline(always)]
    unsafe fn set_empty(this: *mut Self, remote: (u64, u32)) {
        // SAFETY: the caller's promise. No field is read, and none has a destructor.
        unsafe {
            ((*this).request.sg_list, (*this).request.num_sge) = (null_mut(), 0);
            ((*this).request.wr.rdma.remote_addr, (*this).request.wr.rdma.rkey) = remote;
        }
    }

    /// # Safety
    /// As for [`Self::fill`].
    #[inline(always)]
    unsafe fn set_verb(
        this: *mut Self,
        id: u64,
        verb: Verb,
        signalled: bool,
        inline: bool,
    ) -> *mut ibv_send_wr {
        let flag = |wanted, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
        let (opcode, immediate) = match verb {
            Verb::Write => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0),
            Verb::Read => (ibv_wr_opcode::IBV_WR_RDMA_READ, 0),
            Verb::WriteWithImmediate(immediate) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM, immediate),
        };
        // SAFETY: the caller's promise. No field is read, and none has a destructor.
        unsafe {
            let request = &raw mut (*this).request;
            ((*request).wr_id, (*request).next, (*request).opcode) = (id, null_mut(), opcode);
            (*request).send_flags = flag(signalled, ibv_send_flags::IBV_SEND_SIGNALED)
                | flag(inline, ibv_send_flags::IBV_SEND_INLINE);
            (*request).imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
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
        // SAFETY: the entry lies in the space, which is borrowed and so cannot move.
        let request = unsafe { SendRequest::fill(self.next_entry(), operation) };
        self.link(request);
    }

    /// Begins a request with its bytes, so that they need not be kept at hand while the rest is decided.
    ///
    /// # Panics
    /// If its space is full.
    #[inline(always)]
    pub fn begin(&mut self, local: (u64, u32), remote: (u64, u32), len: u32) -> Unfinished<'_, 'a> {
        let entry = self.next_entry();
        // SAFETY: as in `push`.
        unsafe { SendRequest::set_bytes(entry, local, remote, len) };
        Unfinished { chain: self, entry }
    }

    #[inline(always)]
    fn next_entry(&self) -> *mut SendRequest {
        assert!(self.len < self.capacity);
        self.space.wrapping_add(self.len)
    }

    #[inline(always)]
    fn link(&mut self, request: *mut ibv_send_wr) {
        if let Some(previous) = self.len.checked_sub(1) {
            // SAFETY: that entry lies in the space too.
            unsafe { (*self.space.add(previous)).request.next = request };
        }
        self.len += 1;
    }

    /// The head of the list; null if that is empty.
    #[inline(always)]
    pub(super) fn head(&mut self) -> *mut ibv_send_wr {
        if self.len == 0 { null_mut() } else { self.space.cast() }
    }
}

/// A request that has its bytes. It joins its chain when it is finished, which needs bytes that are not empty.
pub(crate) struct Unfinished<'c, 'a> {
    chain: &'c mut SendChain<'a>,
    entry: *mut SendRequest,
}

impl Unfinished<'_, '_> {
    #[inline(always)]
    pub fn finish(self, id: u64, verb: Verb, signalled: bool, inline: bool) {
        // SAFETY: the entry lies in the chain's space.
        self.chain.link(unsafe { SendRequest::set_verb(self.entry, id, verb, signalled, inline) });
    }
}

/// A linked list of unsignalled writes, which is kept between posts so that only what differs is written again.
pub(crate) struct WriteList(Vec<SendRequest>);

impl WriteList {
    pub fn new(len: usize) -> Self {
        let mut requests: Vec<_> = std::iter::repeat_with(SendRequest::default).take(len).collect();
        let first = requests.as_mut_ptr();
        for index in 0..len {
            // SAFETY: the index is inside the vector, which never moves. The last link is replaced for each post.
            unsafe {
                let this = first.add(index);
                (*this).request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
                ((*this).request.sg_list, (*this).request.num_sge) = (&raw mut (*this).element, 1);
                (*this).request.next = this.add(1).cast();
            }
        }
        Self(requests)
    }

    /// Sets a write's bytes. It must not be posted with none.
    ///
    /// # Panics
    /// If the list is not that long.
    #[inline(always)]
    pub fn set(&mut self, index: usize, local: (u64, u32), remote: (u64, u32), len: u32) {
        assert!(index < self.0.len());
        // SAFETY: the index is inside the vector.
        unsafe {
            let this = self.0.as_mut_ptr().add(index);
            (*this).element = ibv_sge { addr: local.0, length: len, lkey: local.1 };
            ((*this).request.wr.rdma.remote_addr, (*this).request.wr.rdma.rkey) = remote;
        }
    }

    /// Calls `post` with the first `count` writes, which get this id, followed by `tail`.
    ///
    /// # Panics
    /// If `count` is 0, or the list is not that long.
    #[inline(always)]
    pub(super) fn with_tail<T>(
        &mut self,
        count: usize,
        id: u64,
        tail: *mut ibv_send_wr,
        post: impl FnOnce(*mut ibv_send_wr) -> T,
    ) -> T {
        assert!((1..=self.0.len()).contains(&count));
        let first = self.0.as_mut_ptr();
        // SAFETY: all indices are inside the vector.
        unsafe {
            if (*first).request.wr_id != id {
                (0..self.0.len()).for_each(|index| (*first.add(index)).request.wr_id = id);
            }
            let link = &raw mut (*first.add(count - 1)).request.next;
            let next = link.replace(tail);
            let result = post(first.cast());
            link.write(next);
            result
        }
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
