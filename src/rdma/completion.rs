//! What a successful completion means to each end.

use crate::comm::stats::Traffic;
use crate::error::Result;
use crate::handle::Handle;
use crate::transfer::imm_data::ImmData;
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::{SendCookie, Sender};
use crate::verbs::{Completion, opcode, status};

/// A work request's id. From the top: the lane's count of posts (16 bits), the lane (8), and the receipt.
#[derive(Clone, Copy)]
pub(crate) struct WrId(pub u64);

impl WrId {
    pub const NO_RECEIPT: SendCookie = SendCookie { send: 0, bytes: 0, ends_part: false };

    #[inline(always)]
    pub fn new(posted: u16, lane: usize, receipt: SendCookie) -> Self {
        let receipt =
            u64::from(receipt.send) << 32 | u64::from(receipt.ends_part) << 31 | u64::from(receipt.bytes);
        Self(u64::from(posted) << 48 | (lane as u64) << 40 | receipt)
    }

    /// A failed completion has no opcode, so a receive is marked by a receipt that a receiver never writes.
    pub fn of_receive(lane: usize) -> Self {
        Self::new(0, lane, SendCookie { ends_part: true, ..Self::NO_RECEIPT })
    }

    /// Only at a receiver.
    pub fn is_receive(self) -> bool {
        self.receipt().ends_part
    }

    #[inline(always)]
    pub fn posted(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline(always)]
    pub fn lane(self) -> usize {
        usize::from((self.0 >> 40) as u8)
    }

    #[inline(always)]
    fn receipt(self) -> SendCookie {
        SendCookie {
            send: (self.0 >> 32) as u8,
            bytes: self.0 as u32 & !(1 << 31),
            ends_part: self.0 >> 31 & 1 != 0,
        }
    }
}

/// Only on one lane, where a send has one part.
#[inline(always)]
pub(crate) fn ends_send(completion: &Completion, send: Handle) -> bool {
    let receipt = WrId(completion.wr_id).receipt();
    completion.status == status::SUCCESS && receipt.ends_part && receipt.send == send.index() as u8
}

/// With the length of the write that carried it.
#[inline(always)]
pub(crate) fn notice_in(completion: &Completion) -> Option<(ImmData, u32)> {
    (completion.status == status::SUCCESS && completion.opcode == opcode::RECV_WITH_IMM)
        .then(|| (notice_of(completion), completion.byte_len))
}

#[inline(always)]
fn notice_of(completion: &Completion) -> ImmData {
    ImmData(u32::from_be(completion.imm_data))
}

pub(crate) trait Completes: Sized {
    /// A receiver cares only for notices, and a sender only for its own writes.
    const TAKES_NOTICES: bool;

    /// An error means that the peer broke the protocol.
    fn complete<const ONE_LANE: bool>(&mut self, completion: &Completion) -> Result<()>;

    /// What the completion adds to its rail's traffic, on a wire of several lanes.
    fn carried(completion: &Completion) -> Traffic;

    /// Takes what a fence found.
    fn absorb(&mut self, unseen: &[Completion]) -> Result<()> {
        let mut own =
            unseen.iter().filter(|seen| (seen.opcode == opcode::RECV_WITH_IMM) == Self::TAKES_NOTICES);
        own.try_for_each(|completion| self.complete::<false>(completion))
    }
}

impl Completes for Sender {
    const TAKES_NOTICES: bool = false;

    #[inline(always)]
    fn complete<const ONE_LANE: bool>(&mut self, completion: &Completion) -> Result<()> {
        let id = WrId(completion.wr_id);
        match ONE_LANE {
            true => self.on_acknowledged_plain(id.receipt()),
            false => self.on_acknowledged(id.lane(), id.receipt()),
        }
        Ok(())
    }

    fn carried(completion: &Completion) -> Traffic {
        let receipt = WrId(completion.wr_id).receipt();
        Traffic { messages: receipt.ends_part.into(), bytes: receipt.bytes.into() }
    }
}

impl Completes for Receiver {
    const TAKES_NOTICES: bool = true;

    #[inline(always)]
    fn complete<const ONE_LANE: bool>(&mut self, completion: &Completion) -> Result<()> {
        self.on_notice(notice_of(completion), completion.byte_len)
    }

    fn carried(completion: &Completion) -> Traffic {
        Traffic { messages: 1, bytes: notice_of(completion).part_size(completion.byte_len) }
    }
}
