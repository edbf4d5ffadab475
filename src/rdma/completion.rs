//! The ids of work requests, and what a successful completion means to each end.

use crate::error::Result;
use crate::transfer::Role;
use crate::transfer::imm_data::ImmData;
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::{SendCookie, Sender};
use crate::verbs::{Completion, Verb, opcode};

const WRITE: u8 = 0;
/// The only odd one, so that one bit tells it.
const WRITE_WITH_IMM: u8 = 1;
const READ: u8 = 2;
const RECV: u8 = 4;

/// A `wr_id`. From the low end: the send's index (8 bits), the opcode (8), the QP's count of posts (16), the QP's
/// index (8), and the bytes that the completion acknowledges (24).
///
/// It carries the opcode because that field of a failed completion is undefined.
#[derive(Clone, Copy)]
pub struct WrId(pub u64);

impl WrId {
    #[inline(always)]
    pub fn new(verb: Verb, qp: usize, posted: u16) -> Self {
        let opcode = match verb {
            Verb::Write => WRITE,
            Verb::WriteWithImmediate(_) => WRITE_WITH_IMM,
            Verb::Read => READ,
        };
        Self(u64::from(opcode) << 8 | u64::from(posted) << 16 | (qp as u64) << 32)
    }

    pub fn of_recv(qp: usize) -> Self {
        Self(u64::from(RECV) << 8 | (qp as u64) << 32)
    }

    /// Adds what the opcode does not say of `cookie`.
    #[inline(always)]
    pub fn with(self, cookie: SendCookie) -> Self {
        Self(self.0 | u64::from(cookie.send) | u64::from(cookie.len) << 40)
    }

    #[inline(always)]
    fn opcode(self) -> u8 {
        (self.0 >> 8) as u8
    }

    pub fn is_recv(self) -> bool {
        self.opcode() == RECV
    }

    pub fn opcode_name(self) -> &'static str {
        match self.opcode() {
            WRITE => "IBV_WR_RDMA_WRITE",
            WRITE_WITH_IMM => "IBV_WR_RDMA_WRITE_WITH_IMM",
            READ => "IBV_WR_RDMA_READ",
            _ => "IBV_WC_RECV_RDMA_WITH_IMM",
        }
    }

    #[inline(always)]
    pub fn posted(self) -> u16 {
        (self.0 >> 16) as u16
    }

    #[inline(always)]
    pub fn qp(self) -> usize {
        usize::from((self.0 >> 32) as u8)
    }

    #[inline(always)]
    fn cookie(self) -> SendCookie {
        SendCookie {
            send: self.0 as u8,
            len: (self.0 >> 40) as u32,
            ends_part: self.opcode() & WRITE_WITH_IMM != 0,
        }
    }
}

/// What a comm or a rail has carried. On a rail, each part of a message counts as one.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// The end of a connection that successful completions go to.
pub trait CompletionSink {
    /// A receiver takes only immediates, and a sender all completions.
    const ROLE: Role;

    /// An error means that the peer broke the protocol.
    fn complete(&mut self, id: WrId, completion: &Completion) -> Result<()>;

    /// Begins a poll of several rails.
    fn begin_poll(&mut self) {}

    /// On several rails, precedes [`Self::complete`], and adds to the rail's traffic.
    fn count(&mut self, rail: usize, id: WrId, completion: &Completion, traffic: &mut Traffic);

    /// Takes the successful completions that a fence found.
    fn absorb(&mut self, completions: &[Completion]) -> Result<()> {
        let mut own =
            completions.iter().filter(|completion| has_imm(completion) == (Self::ROLE == Role::Receiver));
        own.try_for_each(|completion| self.complete(WrId(completion.wr_id), completion))
    }
}

impl CompletionSink for Sender {
    const ROLE: Role = Role::Sender;

    #[inline(always)]
    fn complete(&mut self, id: WrId, _: &Completion) -> Result<()> {
        self.on_acknowledged(id.cookie());
        Ok(())
    }

    #[inline(always)]
    fn begin_poll(&mut self) {
        Sender::begin_poll(self);
    }

    #[inline(always)]
    fn count(&mut self, rail: usize, id: WrId, _: &Completion, traffic: &mut Traffic) {
        let cookie = id.cookie();
        self.weigh_rail(rail, cookie);
        traffic.messages += u64::from(cookie.ends_part);
        traffic.bytes += u64::from(cookie.len);
    }
}

impl CompletionSink for Receiver {
    const ROLE: Role = Role::Receiver;

    #[inline(always)]
    fn complete(&mut self, _: WrId, completion: &Completion) -> Result<()> {
        self.on_imm(imm_of(completion), completion.byte_len)
    }

    #[inline(always)]
    fn count(&mut self, _: usize, _: WrId, completion: &Completion, traffic: &mut Traffic) {
        traffic.messages += 1;
        traffic.bytes += u64::from(imm_of(completion).part_size(completion.byte_len));
    }
}

/// Whether a successful completion is that of a receive.
#[inline(always)]
pub fn has_imm(completion: &Completion) -> bool {
    completion.opcode == opcode::RECV_WITH_IMM
}

#[inline(always)]
fn imm_of(completion: &Completion) -> ImmData {
    ImmData(u32::from_be(completion.imm_data))
}
