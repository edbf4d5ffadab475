//! The ids of work requests, and what a successful completion means to each end.

use super::data_qp::DataQp;
use super::fault::Fault;
use crate::error::{Error, Result};
use crate::sys::hint::unlikely;
use crate::transfer::imm_data::{Arrival, ImmData};
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::{SendCookie, Sender};
use crate::verbs::{Verb, Wc};

const WRITE: u8 = 0;
const WRITE_WITH_IMM: u8 = 1;
const READ: u8 = 2;
const RECV: u8 = 3;
const ENDS_ONE_PART: u64 = 1 << 15;

/// A `wr_id`. From the low end: the send's index (8 bits), the sends that it ends a part of (4), the opcode (3), whether
/// those are exactly one (1), the QP's count of posts (16), the QP's index (8), and the bytes that the completion acknowledges (24).
///
/// It carries the opcode because that field of a failed completion is undefined.
#[derive(Clone, Copy)]
pub struct WrId(pub u64);

impl WrId {
    #[inline(always)]
    pub fn new(verb: Verb, qp: u8, posted: u16) -> Self {
        let opcode = match verb {
            Verb::Write => WRITE,
            Verb::WriteWithImmediate(_) => WRITE_WITH_IMM,
            Verb::Read => READ,
        };
        Self(u64::from(opcode) << 12 | u64::from(posted) << 16 | (qp as u64) << 32)
    }

    pub fn of_recv(qp: usize) -> Self {
        Self(u64::from(RECV) << 12 | (qp as u64) << 32)
    }

    #[inline(always)]
    pub fn of(completion: &Wc) -> Self {
        Self(completion.wr_id())
    }

    #[inline(always)]
    pub fn with(self, SendCookie { send, ended, len }: SendCookie) -> Self {
        let one = if ended == 1 { ENDS_ONE_PART } else { 0 };
        Self(self.0 | one | u64::from(send) | u64::from(ended) << 8 | u64::from(len) << 40)
    }

    fn opcode(self) -> u8 {
        (self.0 >> 12) as u8 & 7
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

    /// Whether it ends a part of one send, as most do. It is quicker to tell than the whole cookie.
    #[inline(always)]
    fn ends_one_part(self) -> bool {
        self.0 & ENDS_ONE_PART != 0
    }

    #[inline(always)]
    fn cookie(self) -> SendCookie {
        SendCookie { send: self.0 as u8, ended: (self.0 >> 8) as u8 & 0xf, len: (self.0 >> 40) as u32 }
    }
}

/// What a comm or a rail has carried. On a rail, each part of a message counts as one.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// The rail of a completion, if there are several, with its counters.
pub type OnRail<'a> = Option<(usize, &'a mut Traffic)>;

/// The end of a connection that successful completions go to.
pub trait CompletionSink {
    /// Begins a poll of several rails.
    fn begin_poll(&mut self) {}

    /// Hears of a successful completion before it takes it, while it [`Self::wants_order`].
    fn note_order(&mut self, _: WrId) {}

    fn wants_order(&self) -> bool {
        false
    }

    /// Takes a successful completion of `qp`.
    fn complete(&mut self, qp: &mut DataQp, completion: &Wc, rail: OnRail) -> Result<(), Box<Fault>>;

    /// Takes the successful completions that a fence found. An error means that the peer broke the protocol.
    fn absorb(&mut self, completions: &[Wc]) -> Result<()>;
}

/// Has a sink note the order of its completions.
pub struct Ordered<'a, S>(pub &'a mut S);

impl<S: CompletionSink> CompletionSink for Ordered<'_, S> {
    fn begin_poll(&mut self) {
        self.0.begin_poll();
    }

    fn complete(&mut self, qp: &mut DataQp, completion: &Wc, rail: OnRail) -> Result<(), Box<Fault>> {
        self.0.note_order(WrId::of(completion));
        self.0.complete(qp, completion, rail)
    }

    fn absorb(&mut self, completions: &[Wc]) -> Result<()> {
        self.0.absorb(completions)
    }
}

impl CompletionSink for Sender {
    fn note_order(&mut self, id: WrId) {
        Sender::note_order(self, id.qp(), id.cookie());
    }

    fn wants_order(&self) -> bool {
        Sender::wants_order(self)
    }

    #[inline(always)]
    fn begin_poll(&mut self) {
        Sender::begin_poll(self);
    }

    #[inline(always)]
    fn complete(&mut self, qp: &mut DataQp, completion: &Wc, rail: OnRail) -> Result<(), Box<Fault>> {
        let id = WrId::of(completion);
        qp.count_acknowledgement(id);
        if id.ends_one_part() {
            acknowledge(self, SendCookie { ended: 1, ..id.cookie() }, rail);
        } else {
            unlikely();
            acknowledge(self, id.cookie(), rail);
        }
        Ok(())
    }

    fn absorb(&mut self, completions: &[Wc]) -> Result<()> {
        completions.iter().for_each(|completion| self.on_acknowledged(WrId::of(completion).cookie()));
        Ok(())
    }
}

#[inline(always)]
fn acknowledge(sender: &mut Sender, cookie: SendCookie, rail: OnRail) {
    let Some((rail, traffic)) = rail else { return sender.on_acknowledged(cookie) };
    traffic.bytes += u64::from(cookie.len);
    sender.on_acknowledged_by(rail, cookie);
    traffic.messages += u64::from(cookie.ended);
}

impl CompletionSink for Receiver {
    #[inline(always)]
    fn complete(&mut self, qp: &mut DataQp, completion: &Wc, rail: OnRail) -> Result<(), Box<Fault>> {
        let Some(imm) = completion.imm().map(ImmData) else {
            qp.count_acknowledgement(WrId::of(completion));
            return Ok(());
        };
        qp.count_recv();
        let Arrival::Part { size } = imm.arrival() else { return receive_other(self, qp, imm, rail) };
        let Some((_, traffic)) = rail else {
            return self.on_part(imm.slot(), size, imm.is_striped()).map_err(fatal);
        };
        traffic.bytes += u64::from(size);
        self.on_part(imm.slot(), size, imm.is_striped()).map_err(fatal)?;
        traffic.messages += 1;
        Ok(())
    }

    fn absorb(&mut self, completions: &[Wc]) -> Result<()> {
        completions.iter().filter_map(Wc::imm).try_for_each(|imm| self.on_imm(ImmData(imm)))
    }
}

#[cold]
#[inline(never)]
fn receive_other(
    receiver: &mut Receiver,
    qp: &mut DataQp,
    imm: ImmData,
    rail: OnRail,
) -> Result<(), Box<Fault>> {
    match imm.arrival() {
        // Runs travel only on a single rail, which keeps no count.
        Arrival::Run { count, size } => receiver.on_run(imm.slot(), count, size).map_err(fatal),
        Arrival::Prefix { size } | Arrival::Part { size } => receive_prefix(receiver, qp, imm, size, rail),
    }
}

#[cold]
#[inline(never)]
fn receive_prefix(
    receiver: &mut Receiver,
    qp: &mut DataQp,
    imm: ImmData,
    size: u32,
    rail: OnRail,
) -> Result<(), Box<Fault>> {
    receiver.on_imm(imm).map_err(fatal)?;
    if let Some((_, traffic)) = rail {
        traffic.bytes += u64::from(size);
    }
    // A very shallow queue may not hold both immediates of each long message.
    qp.replenish_recvs()
}

#[cold]
#[inline(never)]
fn fatal(violation: Error) -> Box<Fault> {
    Box::new(Fault::Fatal(violation))
}
