//! The sending end: matches sends to credits, cuts them into writes, and keeps each until it is delivered.

mod backlog;
mod matcher;

use std::ops::Range;
use std::time::{Duration, Instant};

use self::backlog::Backlog;
use self::matcher::{Match, Matcher};
use super::credit::Ring;
use super::imm_data::{EXACT_BELOW, ImmData};
use super::memory::{Buffer, Region, Regions};
use super::stripes::{Part, Stripes, Turn};
use super::{Delivered, MAX_COALESCING_SIZE, MAX_RAILS, MAX_REQUESTS, MAX_WRITE, QpLayout, WINDOW, slot_of};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};

const _: () = assert!(MAX_WRITE < EXACT_BELOW);

/// The QPs, as a sender uses them. A refused post shows later, as a fault.
pub trait SendQueues {
    fn ring(&self) -> &Ring;
    /// How many writes the next [`Self::post`] on this QP may have.
    fn room(&self, qp: usize) -> usize;
    #[inline(always)]
    fn has_room(&self, qp: usize) -> bool {
        self.room(qp) > 0
    }
    /// Posts the writes with one doorbell. Each comes back through [`Sender::on_acknowledged`].
    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>);
    /// Reads these bytes of the receiver's ring, on QP 0, to [`super::credit::FETCHED_AT`] further on in this one.
    fn fetch_credits(&mut self, bytes: Range<usize>);
}

/// An RDMA write of some of a send's bytes.
#[derive(Clone, Copy)]
pub struct Write {
    pub source: u64,
    pub target: u64,
    pub lkey: u32,
    pub rkey: u32,
    pub len: u32,
    /// Only on the last write of a part.
    pub imm: Option<ImmData>,
    /// The send's index.
    pub send: u8,
    /// The CPU must not read it, so it cannot go inline.
    pub on_gpu: bool,
    /// Whether its cookie must have its length, which only the weighing of rails needs.
    pub is_weighed: bool,
}

/// What a write's completion tells the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCookie {
    pub send: u8,
    pub len: u32,
    pub ends_part: bool,
}

impl Write {
    /// Moves both addresses on by `len` bytes.
    #[inline(always)]
    fn skip(&mut self, len: u32) {
        (self.source, self.target) = (self.source + u64::from(len), self.target.wrapping_add(len.into()));
    }

    #[inline(always)]
    pub fn cookie(&self) -> SendCookie {
        SendCookie {
            send: self.send,
            len: if self.is_weighed { self.len } else { 0 },
            ends_part: self.imm.is_some(),
        }
    }
}

/// An accepted send.
#[derive(Clone, Copy, Default)]
pub struct Send {
    /// Cut to the size of its receive.
    pub buffer: Buffer,
    pub tag: i32,
    pub sequence: u64,
    parts_left: u8,
    /// On several rails, the poll in which a part of it last finished; 0 for none.
    last_poll: u32,
}

impl Send {
    #[inline(always)]
    pub fn is_delivered(&self) -> bool {
        self.parts_left == 0
    }
}

/// What every message touches comes first, to share cache lines.
#[repr(C)]
pub struct Sender {
    sends: Slab<Send>,
    /// On the only QP, a message shorter than this is one write. It is 0 on several.
    single_qp_below: u32,
    /// The same on the only rail.
    single_write_below: u32,
    max_write: u32,
    /// Numbers the polls of several rails. It is odd, and so never 0.
    poll: u32,
    matcher: Matcher,
    backlog: Backlog,
    /// By slot, the size of the newest message.
    sizes: [u32; WINDOW],
    stripes: Stripes,
}

impl Sender {
    pub fn new(slot: usize) -> Self {
        let layout = QpLayout::SINGLE_QP;
        Self {
            sends: Slab::fixed(Handle::first(Kind::Send, slot), MAX_REQUESTS),
            single_write_below: 0,
            single_qp_below: 0,
            max_write: MAX_WRITE,
            poll: 1,
            matcher: Matcher::new(&layout),
            backlog: Backlog::default(),
            sizes: [0; WINDOW],
            stripes: Stripes::new(layout),
        }
    }

    /// Whether a send of this size is worth offering to [`Self::send_single`].
    #[inline(always)]
    pub fn may_be_single<const SINGLE_QP: bool>(&self, len: usize) -> bool {
        let below = if SINGLE_QP { self.single_qp_below } else { self.single_write_below };
        len < below as usize && !self.matcher.is_in_group()
    }

    /// [`Self::send`], specialised for one write on one rail into a receive of one buffer. The outer `None` has no
    /// effect, and leaves the send to that.
    #[inline(always)]
    pub fn send_single<const SINGLE_QP: bool>(
        &mut self,
        qps: &mut impl SendQueues,
        (buffer, region): (Buffer, &Region),
        tag: i32,
    ) -> Option<Option<Handle>> {
        let qp = if SINGLE_QP { 0 } else { self.stripes.next_qp(0) };
        if !self.may_be_single::<SINGLE_QP>(buffer.len as usize)
            || !self.backlog.is_empty()
            || !qps.has_room(qp)
        {
            return None;
        }
        let seen =
            self.matcher.peek_ungrouped(qps.ring()).filter(|seen| seen.seems_to_fit(tag, buffer.len))?;
        if !self.sends.can_reclaim() {
            return None;
        }
        // The rest of a torn credit is about to land, so this is no wait for the peer.
        let Some(credit) = self.matcher.format.verify(seen) else { return Some(None) };
        let (Some((handle, send)), sequence) = (self.sends.reclaim(), seen.sequence) else {
            return Some(None);
        };
        self.matcher.take_ungrouped();
        (send.buffer, send.tag, send.sequence, send.parts_left) = (buffer, tag, sequence, 1);
        self.sizes[slot_of(sequence)] = buffer.len;
        let write = Write {
            source: buffer.address,
            target: credit.address,
            lkey: region.keys[0],
            rkey: credit.first_key,
            len: buffer.len,
            imm: Some(ImmData::exact(sequence, buffer.len)),
            send: handle.index() as u8,
            on_gpu: region.on_gpu,
            is_weighed: false,
        };
        if !SINGLE_QP {
            self.stripes.pass_turn(0);
        }
        qps.post(qp, [write]);
        Some(Some(handle))
    }

    /// Accepts a send, or declines it with no effect. `on_cut` gets both sizes if its receive is shorter.
    #[inline(always)]
    pub fn send(
        &mut self,
        qps: &mut impl SendQueues,
        (mut buffer, region): (Buffer, &Region),
        tag: i32,
        on_cut: impl FnOnce(u32, u32),
    ) -> Option<Handle> {
        if self.backlog.has_replays() {
            return None;
        }
        let Some(found) = self.matcher.find(qps.ring(), tag) else {
            self.matcher.note_no_credit();
            return None;
        };
        let (handle, send) = self.sends.claim()?;
        if buffer.len > found.credit.capacity {
            on_cut(buffer.len, found.credit.capacity);
            buffer.len = found.credit.capacity;
        }
        *send = Send { buffer, tag, sequence: found.sequence, parts_left: 1, last_poll: 0 };
        self.sizes[slot_of(found.sequence)] = buffer.len;
        self.matcher.take(&found);
        let turn = if self.matcher.is_in_group() { Turn::Keep } else { Turn::Pass };
        if turn == Turn::Keep {
            self.backlog.hold_if_empty();
        }
        self.dispatch(qps, handle.index() as u8, (buffer, region), &found, turn);
        if turn == Turn::Pass && !self.backlog.is_empty() {
            self.backlog.post(qps, self.max_write);
        }
        Some(handle)
    }

    /// Posts each part of a send, or queues it if it is long, has no room, or belongs behind or beside others.
    #[inline(always)]
    fn dispatch(
        &mut self,
        qps: &mut impl SendQueues,
        send: u8,
        (buffer, region): (Buffer, &Region),
        &Match { sequence, credit }: &Match,
        turn: Turn,
    ) {
        let post_below = if turn == Turn::Pass && self.backlog.is_empty() { self.max_write + 1 } else { 0 };
        let (lkey, rkey, len) = (region.keys[0], credit.first_key, buffer.len);
        let imm = Some(ImmData::new(sequence, len));
        let mut write = Write {
            source: buffer.address,
            target: credit.address,
            lkey,
            rkey,
            len,
            imm,
            send,
            on_gpu: region.on_gpu,
            is_weighed: true,
        };
        let format = self.matcher.format;
        let keys_on =
            |rail: usize, ring: &Ring| (region.keys[rail % MAX_RAILS], format.key(ring, sequence, rail));
        if !self.stripes.is_striped(len) {
            let Part { qp, rail, .. } = self.stripes.assign(len, turn);
            if rail > 0 {
                (write.lkey, write.rkey) = keys_on(rail, qps.ring());
            }
            return if len < post_below {
                self.backlog.post_or_push(qps, qp, &write)
            } else {
                self.backlog.push(qp, write)
            };
        }
        self.sends[send.into()].parts_left = self.stripes.parts();
        let backlog = &mut self.backlog;
        self.stripes.split(
            len,
            turn,
            #[inline(always)]
            |Part { qp, rail, len }| {
                if rail > 0 {
                    (write.lkey, write.rkey) = keys_on(rail, qps.ring());
                }
                (write.len, write.imm) = (len, Some(ImmData::new(sequence, len).striped()));
                if len < post_below {
                    backlog.post_or_push(qps, qp, &write)
                } else {
                    backlog.push(qp, write)
                }
                write.skip(len);
            },
        );
    }

    /// Whether a send may be declined at once, since the last one found no credit and none has come.
    #[inline(always)]
    pub fn is_still_starved(&mut self, qps: &impl SendQueues) -> bool {
        self.matcher.skips_search(qps)
    }

    /// Follows a declined send: fetches the credits that the receiver may have coalesced, when that is due.
    pub fn fetch_credits_if_due(
        &mut self,
        qps: &mut impl SendQueues,
        latency: Duration,
        clock: impl FnOnce() -> Instant,
    ) {
        let is_eligible = self.single_qp_below > 0 && self.matcher.accepted() >= WINDOW as u64;
        let may_be_coalesced =
            || is_eligible && self.sizes.iter().fold(false, |any, &size| any | (size <= MAX_COALESCING_SIZE));
        if let Some(bytes) = self.matcher.due_fetch(latency, may_be_coalesced, clock)
            && qps.has_room(0)
        {
            qps.fetch_credits(bytes);
        }
    }

    /// Posts what had to wait for room, for a credit or for the rest of its group. It follows every poll.
    #[inline(always)]
    pub fn advance(&mut self, qps: &mut impl SendQueues, regions: &Regions) {
        if self.has_backlog() {
            self.post_backlog(qps, regions);
        }
    }

    /// Has the next [`Self::advance`] post the sends of an unfinished group too.
    pub fn end_hold(&mut self) {
        self.backlog.end_hold();
    }

    #[cold]
    #[inline(never)]
    fn post_backlog(&mut self, qps: &mut impl SendQueues, regions: &Regions) {
        if self.backlog.stays_held() {
            return;
        }
        while let Some(index) = self.backlog.next_replay() {
            let send = &mut self.sends[index.into()];
            let Send { buffer, sequence, .. } = *send;
            let Some(credit) = self.matcher.format.read(qps.ring(), sequence) else { break };
            (send.parts_left, send.last_poll) = (1, 0);
            self.dispatch(qps, index, (buffer, regions.of(&buffer)), &Match { sequence, credit }, Turn::Pass);
            self.backlog.pop_replay();
        }
        self.backlog.post(qps, self.max_write);
    }

    #[inline(always)]
    pub fn on_acknowledged(&mut self, cookie: SendCookie) {
        if cookie.ends_part {
            self.sends[cookie.send.into()].parts_left -= 1;
        }
    }

    /// Begins a poll of several rails. Within one, completions come only in the order in which the rails are polled.
    #[inline(always)]
    pub fn begin_poll(&mut self) {
        self.poll = self.poll.wrapping_add(2);
    }

    /// On several rails, learns from an acknowledgement how fast its rail is. It precedes [`Self::on_acknowledged`].
    #[inline(always)]
    pub fn weigh_rail(&mut self, rail: usize, cookie: SendCookie) {
        self.stripes.on_acknowledged(rail, cookie.len);
        if cookie.ends_part {
            let send = &mut self.sends[cookie.send.into()];
            let previous = std::mem::replace(&mut send.last_poll, self.poll);
            if send.parts_left == 1 && previous != 0 && previous != self.poll {
                self.stripes.on_finished_last(rail);
            }
        }
    }

    /// The send with this handle, unless that is stale.
    #[inline(always)]
    pub fn request(&self, handle: Handle) -> Option<&Send> {
        self.sends.get(handle)
    }

    /// Releases the send if it is delivered, and returns what `report` makes of it.
    #[inline(always)]
    pub fn finish<T>(&mut self, handle: Handle, report: impl FnOnce(&Send) -> T) -> Option<T> {
        self.sends.release_if(handle, |send| send.is_delivered().then(|| report(send))).flatten()
    }

    /// Whether a send has been declined for want of a credit since this was last asked.
    pub fn take_starved(&mut self) -> bool {
        self.matcher.take_starved()
    }

    /// Whether the last send was declined for want of a credit, and that still holds.
    pub fn is_starved(&self, qps: &impl SendQueues) -> bool {
        self.matcher.is_starved(qps.ring())
    }

    /// How many messages have been accepted.
    pub fn accepted(&self) -> u64 {
        self.matcher.accepted()
    }

    pub fn open_requests(&self) -> usize {
        self.sends.in_use()
    }

    /// How many messages have been reported done.
    pub fn reported(&self) -> u64 {
        self.accepted() - self.open_requests() as u64
    }

    pub fn undelivered(&self) -> usize {
        self.undelivered_sends().count()
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn may_read(&self, region: usize) -> bool {
        self.undelivered_sends().any(|(_, send)| send.buffer.uses(region))
    }

    /// This end's report after a fence.
    pub fn delivered(&self) -> Delivered {
        let open: Vec<_> = self.undelivered_sends().map(|(_, send)| send.sequence).collect();
        let delivered = self.matcher.recently_accepted().filter(|sequence| !open.contains(sequence));
        Delivered {
            all_below: 0,
            also: delivered.map(|sequence| (sequence, self.sizes[slot_of(sequence)])).collect(),
        }
    }

    /// Takes the receiver's word for sends whose acknowledgement was lost. The QPs must be fenced.
    pub fn settle(&mut self, theirs: &Delivered) {
        for index in self.undelivered_in_order() {
            let send = &mut self.sends[index.into()];
            if theirs.contains(send.sequence) {
                send.parts_left = 0;
            }
        }
    }

    /// Starts an epoch whose writes carry at most `max_write` bytes, a multiple of [`super::LINE`]. Every undelivered
    /// send goes again, whole, once its credit has.
    pub fn resume(&mut self, layout: QpLayout, max_write: u32) {
        self.max_write = max_write.min(MAX_WRITE);
        self.backlog = Backlog::new(layout.qps(), self.undelivered_in_order());
        self.stripes = Stripes::new(layout);
        self.single_write_below =
            if layout.rails == 1 { self.stripes.min_striped().min(self.max_write + 1) } else { 0 };
        self.single_qp_below = if layout.qps() == 1 { self.single_write_below } else { 0 };
        self.matcher.resume(&layout);
    }

    fn undelivered_sends(&self) -> impl Iterator<Item = (Handle, &Send)> {
        self.sends.iter().filter(|(_, send)| !send.is_delivered())
    }

    /// The indices of the undelivered sends, oldest first.
    fn undelivered_in_order(&self) -> Vec<u8> {
        let mut open: Vec<_> = self.undelivered_sends().collect();
        open.sort_by_key(|(_, send)| send.sequence);
        open.iter().map(|(handle, _)| handle.index() as u8).collect()
    }
}
