//! A work completion as a provider leaves it.

use std::mem::MaybeUninit;

use super::{Completion, opcode, status};

/// An `ibv_wc` that `ibv_poll_cq` has returned. Providers write only the fields that its status and opcode give a
/// meaning, so no other is read here.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Wc(MaybeUninit<Completion>);

impl Wc {
    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        // SAFETY: every completion has it.
        unsafe { (*self.0.as_ptr()).wr_id }
    }

    #[inline(always)]
    pub fn status(&self) -> u32 {
        // SAFETY: every completion has it.
        unsafe { (*self.0.as_ptr()).status }
    }

    #[inline(always)]
    pub fn is_success(&self) -> bool {
        self.status() == status::SUCCESS
    }

    /// 0 after a success.
    pub fn vendor_err(&self) -> u32 {
        // SAFETY: a failed completion has it.
        if self.is_success() { 0 } else { unsafe { (*self.0.as_ptr()).vendor_err } }
    }

    /// The immediate data in the host's byte order, if this is the successful receive of a write with some.
    #[inline(always)]
    pub fn imm(&self) -> Option<u32> {
        let wc = self.0.as_ptr();
        // SAFETY: a successful completion has its opcode, and one of this opcode has its immediate data.
        unsafe {
            if self.is_success() && (*wc).opcode == opcode::RECV_WITH_IMM {
                Some(u32::from_be((*wc).imm_data))
            } else {
                None
            }
        }
    }
}
