//! Work requests that are built once and posted many times.

use std::ptr::null_mut;

use rdma_sys::{ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode};

#[derive(Clone, Copy)]
pub enum Verb {
    Write,
    WriteWithImmediate(u32),
    Read,
}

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

pub struct SendRequest {
    request: ibv_send_wr,
    element: ibv_sge,
}

// SAFETY: its one pointer is set anew before each use.
unsafe impl Send for SendRequest {}

impl Default for SendRequest {
    fn default() -> Self {
        // SAFETY: both are integers and pointers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }
}

impl SendRequest {
    #[inline(always)]
    pub(super) fn fill(&mut self, operation: &Operation) -> *mut ibv_send_wr {
        let flag = |wanted, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
        self.element = ibv_sge { addr: operation.local.0, length: operation.len, lkey: operation.local.1 };
        let request = &mut self.request;
        request.wr_id = operation.id;
        request.sg_list = &raw mut self.element;
        // Some NICs take an element of length 0 for 2 GiB.
        request.num_sge = (operation.len > 0).into();
        request.send_flags = flag(operation.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
            | flag(operation.inline, ibv_send_flags::IBV_SEND_INLINE);
        request.wr.rdma.remote_addr = operation.remote.0;
        request.wr.rdma.rkey = operation.remote.1;
        request.opcode = match operation.verb {
            Verb::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            Verb::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            Verb::WriteWithImmediate(immediate) => {
                request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
                ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            }
        };
        request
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
