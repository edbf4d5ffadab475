//! The RDMA writes that a sender asks of its QPs.

use std::ops::Range;

use crate::transfer::credit::{Credit, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::memory::{Buffer, Region};

/// The QPs, as a sender uses them. A refused post shows later, as a fault. Each `try_` function posts with one
/// doorbell, or returns false for want of room. Completions come back in [`super::Sender::on_acknowledged`].
pub trait SendQueues {
    fn ring(&self) -> &Ring;
    /// How many writes the next [`Self::post`] on this QP may have.
    fn room(&self, qp: usize) -> usize;
    /// How many of this QP's work requests are not yet acknowledged.
    fn outstanding(&self, qp: usize) -> usize;
    /// Posts the writes with one doorbell.
    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>);
    /// Takes `len` bytes off the front of `rest`, and posts them as a part of `send`. `imm` has no size yet.
    fn try_post(&mut self, qp: usize, rest: &mut Extent, len: u32, imm: ImmData, send: u8) -> bool {
        let has_room = self.room(qp) > 0;
        if has_room {
            self.post(qp, [Write::ending_part(rest.split_off_front(len), imm.with_size(len), send)]);
        }
        has_room
    }
    /// The same for all of a send, where there is one QP.
    fn try_post_on_single_qp(&mut self, mut extent: Extent, imm: ImmData, send: u8) -> bool {
        let len = extent.len;
        self.try_post(0, &mut extent, len, imm, send)
    }
    /// Prepares the write at this position of a run.
    fn gather(&mut self, position: usize, extent: Extent);
    /// Posts the first `count` gathered writes unsignalled, and an empty write with the immediate. Its cookie has `send`.
    fn try_post_gathered(&mut self, qp: usize, count: u8, imm: ImmData, send: u8) -> bool;
    /// Reads these bytes of the receiver's ring, on QP 0, to [`crate::transfer::credit::FETCHED_AT`] further on in
    /// this one.
    fn fetch_credits(&mut self, bytes: Range<usize>);
}

/// Some of a send's bytes, where they go, and their keys on one rail.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub source: u64,
    pub target: u64,
    pub lkey: u32,
    pub rkey: u32,
    pub len: u32,
    /// The CPU must not read them, so they cannot go inline.
    pub on_gpu: bool,
}

impl Extent {
    /// A whole send, on rail 0.
    #[inline(always)]
    pub(super) fn of(buffer: Buffer, region: &Region, credit: &Credit) -> Self {
        Self {
            source: buffer.address,
            target: credit.address,
            lkey: region.keys[0],
            rkey: credit.first_key,
            len: buffer.len,
            on_gpu: region.on_gpu,
        }
    }

    /// Takes its first `len` bytes away.
    #[inline(always)]
    pub fn split_off_front(&mut self, len: u32) -> Self {
        let front = Self { len, ..*self };
        (self.source, self.target) = (self.source + u64::from(len), self.target.wrapping_add(len.into()));
        self.len -= len;
        front
    }
}

/// A signalled RDMA write.
#[derive(Clone, Copy)]
pub struct Write {
    pub extent: Extent,
    pub imm: Option<ImmData>,
    /// The index of its send.
    pub send: u8,
    pub ends_part: bool,
}

impl Write {
    #[inline(always)]
    pub fn ending_part(extent: Extent, imm: ImmData, send: u8) -> Self {
        Self { extent, imm: Some(imm), send, ends_part: true }
    }

    /// Takes its first `len` bytes away, as a write of their own.
    pub(super) fn split_off_front(&mut self, len: u32) -> Self {
        Self { extent: self.extent.split_off_front(len), imm: None, send: self.send, ends_part: false }
    }

    #[inline(always)]
    pub fn cookie(&self) -> SendCookie {
        SendCookie { send: self.send, ended: self.ends_part.into(), len: self.extent.len }
    }
}

/// What a write's completion tells the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCookie {
    /// The index of its send, or of the first of its run.
    pub send: u8,
    /// How many sends it ends a part of.
    pub ended: u8,
    /// The bytes that it acknowledges. Only the weighing of rails needs them, so on one rail it may be 0.
    pub len: u32,
}
