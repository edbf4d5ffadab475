//! The sending end: matches sends to credits, cuts them into writes, and keeps each until it is delivered.

mod backlog;
mod dispatch;
mod held;
mod matcher;
mod write;

use std::time::{Duration, Instant};

use self::backlog::Backlog;
use self::dispatch::{Dispatcher, Matched};
use self::held::HeldSends;
use self::matcher::{Match, Matcher};
pub use self::write::{Extent, SendCookie, SendQueues, Write};
use super::balance::Balancer;
use super::credit::Credit;
use super::memory::{Buffer, Region, Regions};
use super::stripes::Turn;
use super::throughput::InFlight;
use super::{
    Delivered, MAX_COALESCING_SIZE, MAX_GROUP, MAX_REQUESTS, MAX_WRITE, QpLayout, QpMask, WINDOW, slot_of,
};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};

/// An accepted send.
#[derive(Clone, Copy, Default)]
pub struct Send {
    /// Cut to the size of its receive.
    pub buffer: Buffer,
    pub tag: i32,
    pub sequence: u64,
    parts_left: u8,
    /// Of the first send of a run, the indices of all.
    run: [u8; MAX_GROUP],
    /// On several rails, the poll in which a part of it last finished; 0 for none.
    last_poll: u32,
}

impl Send {
    #[inline(always)]
    fn open(&mut self, buffer: Buffer, tag: i32, sequence: u64) {
        (self.buffer, self.tag, self.sequence, self.parts_left) = (buffer, tag, sequence, 1);
    }

    #[inline(always)]
    fn begin_parts(&mut self, parts: u8) {
        (self.parts_left, self.last_poll) = (parts, 0);
    }

    #[inline(always)]
    pub fn is_delivered(&self) -> bool {
        self.parts_left == 0
    }
}

/// Which specialisation of [`Sender::send`] may take the next send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// One write on the only QP, into a receive of one buffer.
    SingleQp,
    /// Any other send into such a receive.
    Ungrouped,
    Grouped,
}

/// What every message touches lies together, to share cache lines.
#[repr(C)]
pub struct Sender {
    /// By slot, the size of the newest message.
    sizes: [u32; WINDOW],
    dispatcher: Dispatcher,
    /// Numbers the polls of several rails. It is odd, and so never 0.
    poll: u32,
    held: HeldSends,
    sends: Slab<Send, MAX_REQUESTS>,
    matcher: Matcher,
    balancer: Balancer,
}

impl Sender {
    pub fn new(slot: usize) -> Self {
        let layout = QpLayout::SINGLE_QP;
        Self {
            sends: Slab::fixed(Handle::first(Kind::Send, slot)),
            matcher: Matcher::new(&layout),
            dispatcher: Dispatcher::new(layout, MAX_WRITE, Backlog::default()),
            held: HeldSends::default(),
            balancer: Balancer::default(),
            poll: 1,
            sizes: [0; WINDOW],
        }
    }

    /// Accepts a send, or declines it with no effect. `on_cut` gets both sizes if its receive is shorter.
    pub fn send(
        &mut self,
        qps: &mut impl SendQueues,
        regions: &Regions,
        (mut buffer, region): (Buffer, &Region),
        tag: i32,
        on_cut: impl FnOnce(u32, u32),
    ) -> Option<Handle> {
        if self.dispatcher.backlog.has_replays() {
            return None;
        }
        let Some(found) = self.matcher.find(qps.ring(), tag) else {
            self.matcher.note_no_credit();
            return None;
        };
        if !self.sends.prepare_vacant() {
            return None;
        }
        let capacity = match found {
            Match::Ungrouped(credit) => credit.capacity,
            Match::Grouped(position) => self.matcher.credit_at(position).capacity,
        };
        if buffer.len > capacity {
            on_cut(buffer.len, capacity);
            buffer.len = capacity;
        }
        match found {
            Match::Ungrouped(credit) => {
                self.accept_ungrouped::<false>(qps, (buffer, region), credit, self.is_blocked())
            }
            Match::Grouped(position) => self.accept_grouped(qps, regions, (buffer, region), position),
        }
    }

    #[inline(always)]
    pub fn route(&self, len: usize) -> Route {
        if self.matcher.is_in_group() {
            Route::Grouped
        } else if self.dispatcher.fits_single_qp(len) {
            Route::SingleQp
        } else {
            Route::Ungrouped
        }
    }

    /// [`Self::send`] on the route that [`Self::route`] has just given. `None` has no effect, and leaves the send to
    /// that; `Some(None)` declines it. `buffer` is asked late, which leaves the registers to the credit's checksum.
    #[inline(always)]
    pub fn try_send<'a>(
        &mut self,
        route: Route,
        qps: &mut impl SendQueues,
        regions: &Regions,
        buffer: impl FnOnce() -> Option<(Buffer, &'a Region)>,
        tag: i32,
    ) -> Option<Option<Handle>> {
        if route == Route::Grouped {
            let buffer = buffer()?;
            return match self.matcher.find_in_group(tag) {
                Some(position) if buffer.0.len <= self.matcher.credit_at(position).capacity => {
                    self.accept_grouped(qps, regions, buffer, position).map(Some)
                }
                None if self.matcher.has_group_credits() && !self.is_blocked() => {
                    self.matcher.note_no_credit();
                    Some(None)
                }
                _ => None,
            };
        }
        debug_assert!(!self.matcher.is_in_group());
        if self.is_blocked() {
            return None;
        }
        let credit = match route {
            Route::SingleQp => self.matcher.find_ungrouped::<true>(qps.ring(), tag)?,
            _ => self.matcher.find_ungrouped::<false>(qps.ring(), tag)?,
        };
        let buffer = buffer()?;
        match route {
            _ if buffer.0.len > credit.capacity => None,
            Route::SingleQp => self.accept_ungrouped::<true>(qps, buffer, credit, false).map(Some),
            _ => self.accept_ungrouped::<false>(qps, buffer, credit, false).map(Some),
        }
    }

    /// `None` has no effect.
    #[inline(always)]
    fn accept_ungrouped<const SINGLE_QP: bool>(
        &mut self,
        qps: &mut impl SendQueues,
        (buffer, region): (Buffer, &Region),
        credit: Credit,
        is_blocked: bool,
    ) -> Option<Handle> {
        let (handle, send) = self.sends.vacant()?.claim();
        let sequence = self.matcher.take_ungrouped();
        send.open(buffer, credit.tag, sequence);
        self.sizes[slot_of(sequence)] = buffer.len;
        let matched =
            Matched { extent: Extent::of(buffer, region, &credit), sequence, index: handle.index() as u8 };
        if SINGLE_QP {
            self.dispatcher.dispatch_on_single_qp(qps, matched);
        } else {
            send.begin_parts(self.dispatcher.stripes.parts(buffer.len));
            self.dispatcher.dispatch(qps, matched, &region.keys, Turn::Pass, is_blocked);
            self.dispatcher.post_backlog(qps);
        }
        Some(handle)
    }

    /// Holds the send, unless it is its group's last. `None` has no effect.
    #[inline(always)]
    fn accept_grouped(
        &mut self,
        qps: &mut impl SendQueues,
        regions: &Regions,
        (buffer, region): (Buffer, &Region),
        position: usize,
    ) -> Option<Handle> {
        let (handle, send) = self.sends.vacant()?.claim();
        let (sequence, credit) = (self.matcher.first() + position as u64, self.matcher.credit_at(position));
        send.open(buffer, credit.tag, sequence);
        self.sizes[slot_of(sequence)] = buffer.len;
        qps.gather(position, Extent::of(buffer, region, credit));
        self.held.push(position, handle.index() as u8, buffer.len);
        if self.matcher.take_grouped(position) {
            self.post_group(qps, regions);
        }
        Some(handle)
    }

    /// Posts the group whose last send has come, as NCCL's own transport does.
    #[inline(never)]
    fn post_group(&mut self, qps: &mut impl SendQueues, regions: &Regions) {
        let (first, count) = (self.matcher.first(), self.matcher.group_len());
        if let Some((len, run)) = self.held.as_run(count)
            && self.dispatcher.try_post_run(qps, first, count, len, run[0])
        {
            (self.sends[run[0].into()].run, self.held) = (run, HeldSends::default());
        } else {
            self.post_held(qps, regions);
        }
        self.matcher.close_group();
        // A group tends to follow a group, and after the doorbell its credits cost no latency.
        self.matcher.open_group(qps.ring());
    }

    /// Posts the held sends, each with an immediate of its own, but with shared doorbells.
    #[inline(never)]
    fn post_held(&mut self, qps: &mut impl SendQueues, regions: &Regions) {
        let mut held = std::mem::take(&mut self.held).into_sends().peekable();
        while let Some((position, index)) = held.next() {
            let turn = if held.peek().is_some() { Turn::Keep } else { Turn::Pass };
            self.queue(qps, regions, index, *self.matcher.credit_at(position), turn);
        }
        self.dispatcher.post_backlog(qps);
    }

    /// Queues a send that was held, or is replayed.
    #[inline(never)]
    fn queue(&mut self, qps: &mut impl SendQueues, regions: &Regions, index: u8, credit: Credit, turn: Turn) {
        let send = &mut self.sends[index.into()];
        let region = regions.of(&send.buffer);
        let matched =
            Matched { extent: Extent::of(send.buffer, region, &credit), sequence: send.sequence, index };
        send.begin_parts(self.dispatcher.stripes.parts(send.buffer.len));
        self.dispatcher.dispatch(qps, matched, &region.keys, turn, true);
    }

    /// Whether the last send found no credit, so that [`Self::is_still_starved`] is worth asking.
    #[inline(always)]
    pub fn was_starved(&self) -> bool {
        self.matcher.may_skip_search()
    }

    /// Whether a send may be declined at once, since the last one found no credit and none has come.
    #[inline(always)]
    pub fn is_still_starved(&mut self, qps: &impl SendQueues) -> bool {
        self.was_starved() && self.matcher.skip_search(qps.ring())
    }

    /// Follows a declined send: fetches the credits that the receiver may have coalesced, when that is due.
    pub fn fetch_credits_if_due(
        &mut self,
        qps: &mut impl SendQueues,
        latency: Duration,
        clock: impl FnOnce() -> Instant,
    ) {
        let is_eligible = self.dispatcher.fits_single_qp(0) && self.matcher.accepted() >= WINDOW as u64;
        let may_be_coalesced =
            || is_eligible && self.sizes.iter().fold(false, |any, &size| any | (size <= MAX_COALESCING_SIZE));
        if let Some(bytes) = self.matcher.due_fetch(qps.ring(), latency, may_be_coalesced, clock)
            && qps.room(0) > 0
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
        self.held.expire();
    }

    #[cold]
    #[inline(never)]
    fn post_backlog(&mut self, qps: &mut impl SendQueues, regions: &Regions) {
        while let Some(index) = self.dispatcher.backlog.next_replay() {
            let Some(credit) = self.matcher.format.read(qps.ring(), self.sends[index.into()].sequence) else {
                break;
            };
            self.queue(qps, regions, index, credit, Turn::Pass);
            self.dispatcher.backlog.pop_replay();
        }
        if self.held.is_due() {
            self.post_held(qps, regions);
        }
        self.dispatcher.post_backlog(qps);
    }

    /// Takes a completion. Beside other rails, [`Self::on_acknowledged_by`] does, unless the QPs are fenced.
    #[inline(always)]
    pub fn on_acknowledged(&mut self, SendCookie { send, ended, .. }: SendCookie) {
        match ended {
            1 => self.sends[send.into()].parts_left -= 1,
            0 => {}
            _ => self.end_run(send, ended),
        }
    }

    #[inline(never)]
    fn end_run(&mut self, first: u8, count: u8) {
        for index in self.sends[first.into()].run.into_iter().take(count.into()) {
            self.sends[index.into()].parts_left = 0;
        }
    }

    /// Begins a poll of several rails. Within one, completions come only in the order in which the rails are polled.
    #[inline(always)]
    pub fn begin_poll(&mut self) {
        self.poll = self.poll.wrapping_add(2);
    }

    /// Takes a completion on one of several rails, and learns from it how fast that is.
    #[inline(always)]
    pub fn on_acknowledged_by(&mut self, rail: usize, cookie: SendCookie) {
        self.dispatcher.stripes.on_acknowledged(rail, cookie.len);
        if cookie.ended > 0 {
            let send = &mut self.sends[cookie.send.into()];
            send.parts_left -= 1;
            if send.parts_left > 0 {
                send.last_poll = self.poll;
            } else if send.last_poll != self.poll && send.last_poll != 0 {
                self.dispatcher.stripes.on_finished_last(rail);
            }
        }
    }

    /// The send with this handle, unless that is stale.
    #[inline(always)]
    pub fn request(&self, handle: Handle) -> Option<&Send> {
        self.sends.get(handle)
    }

    /// The send that [`Self::finish`] has just released.
    #[inline(always)]
    pub fn finished(&self, handle: Handle) -> &Send {
        &self.sends[handle.index()]
    }

    /// Releases an open send if it is delivered, and returns its size.
    #[inline(always)]
    pub fn finish(&mut self, open: Handle) -> Option<u32> {
        self.sends.release_open_if(
            open,
            #[inline(always)]
            |send| send.is_delivered().then_some(send.buffer.len),
        )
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

    pub fn in_flight(&self) -> InFlight {
        self.undelivered_sends().fold(InFlight::default(), |sum, (_, send)| InFlight {
            sends: sum.sends + 1,
            bytes: sum.bytes + u64::from(send.buffer.len),
        })
    }

    /// Follows [`Self::resume`]. QPs that have kept their routes keep their weights.
    pub fn set_routes(&mut self, layout: QpLayout, flow_labels: &[u16]) {
        self.balancer.resume(layout, flow_labels);
        self.dispatcher.stripes.weigh_qps(self.balancer.weights());
    }

    /// Weighs the QPs anew, after work has been in flight for `elapsed`.
    pub fn balance(&mut self, elapsed: Duration) {
        self.balancer.tick(elapsed);
        self.dispatcher.stripes.weigh_qps(self.balancer.weights());
    }

    /// Whether [`Self::note_order`] is to precede each completion.
    pub fn wants_order(&self) -> bool {
        self.balancer.wants_completions()
    }

    pub fn note_order(&mut self, qp: usize, cookie: SendCookie) {
        if cookie.ended > 0 {
            self.balancer.note_completion(qp, self.sends[cookie.send.into()].sequence);
        }
    }

    pub fn lagging_qps(&self) -> QpMask {
        self.balancer.lagging()
    }

    /// Whether any write waits: for room, for a credit or for the rest of its group.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.dispatcher.backlog.len() | self.held.positions() != 0
    }

    /// Whether any waits for room or for a credit.
    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        !self.dispatcher.backlog.is_empty()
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
        let backlog = Backlog::new(layout.qps(), self.undelivered_in_order());
        (self.dispatcher, self.held) = (Dispatcher::new(layout, max_write, backlog), HeldSends::default());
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
