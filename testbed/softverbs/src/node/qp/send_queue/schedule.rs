//! When the requests of a QP on a shaped route land and are acknowledged.
//!
//! A request goes in bursts, of which only a window is queued at the links, so QPs share a link evenly. Lost packets
//! are recovered by go-back-N. Only times are worked out here: the bytes move in one piece when their request lands.
//! Each step is booked for the time at which it was due, so a late engine thread costs no bandwidth.

use std::collections::VecDeque;

use rdma_sys::ibv_qp_attr;

use super::Work;
use crate::node::shaping::Shaping;
use crate::node::transition::mtu_bytes;
use crate::random::Random;

const BURST: u64 = 16 << 10;
const BURSTS_IN_WINDOW: usize = 4;
const NEVER: u64 = u64::MAX;

/// One request's progress. Times that are not known yet are [`NEVER`].
#[derive(Clone, Copy)]
pub struct Transit {
    posted_ns: u64,
    /// The bytes that reach the responder in order.
    accepted: u64,
    pub lands_ns: u64,
    pub acknowledged_ns: u64,
    /// When its retries run out, unless it is acknowledged before.
    expires_ns: u64,
}

#[derive(Default)]
pub struct Schedule {
    random: Random,
    /// The number of the request that is sent next, and the offset in it.
    next: (u32, u64),
    /// When the last bursts leave the links, oldest first. The next may be queued once that one has.
    window: [u64; BURSTS_IN_WINDOW],
    /// Small requests count together as a burst.
    bytes_in_burst: u64,
    /// Nothing is sent before this.
    resumed_ns: u64,
    gap: Option<Gap>,
    /// A responder sends one NAK, and no other until the packet that it asked for has come.
    has_sent_nak: bool,
    /// Those in a row with no packet accepted.
    timeouts: u8,
}

/// A lost packet, after which the responder discards everything.
#[derive(Clone, Copy)]
struct Gap {
    resend_ns: u64,
    is_timeout: bool,
}

impl Transit {
    pub const UNSENT: Self =
        Self { posted_ns: NEVER, accepted: 0, lands_ns: NEVER, acknowledged_ns: NEVER, expires_ns: NEVER };
    const OVER: Self = Self { lands_ns: 0, acknowledged_ns: 0, ..Self::UNSENT };

    pub fn has_expired(&self, now: u64) -> bool {
        self.expires_ns <= now && self.expires_ns < self.acknowledged_ns
    }
}

impl Schedule {
    pub fn seeded(seed: u64) -> Self {
        Self { random: Random(seed), ..Self::default() }
    }

    /// Starts afresh on a route that has changed. What was still queued at the links is sent again.
    pub fn restart(&mut self, pending: &mut VecDeque<Work>, landed: usize, now: u64) {
        for (index, Work { transit, .. }) in pending.iter_mut().enumerate() {
            let queued = if transit.posted_ns == NEVER { 0 } else { BURST * BURSTS_IN_WINDOW as u64 };
            *transit = match index < landed || transit.lands_ns <= now {
                true => Transit::OVER,
                false => Transit { accepted: transit.accepted.saturating_sub(queued), ..Transit::UNSENT },
            };
        }
        *self = Self::seeded(self.random.0);
        self.go_back(pending, now);
    }

    /// Sends all that is due by now. Returns when more will be.
    pub fn advance(
        &mut self,
        pending: &mut VecDeque<Work>,
        shaping: &Shaping,
        qp: &ibv_qp_attr,
        now: u64,
    ) -> u64 {
        let is_new = |work: &&mut Work| work.transit.posted_ns == NEVER;
        pending.iter_mut().rev().take_while(is_new).for_each(|work| work.transit.posted_ns = now);
        loop {
            let index = self.next_index(pending);
            let ready = |work: &Work| work.transit.posted_ns.max(self.window[0]).max(self.resumed_ns);
            let send_ns = pending.get(index).map_or(NEVER, ready);
            match self.gap {
                Some(gap) if gap.resend_ns <= send_ns.min(now) => self.resend(pending, gap, qp.retry_cnt),
                _ if send_ns <= now => self.send_burst(pending, index, shaping, qp, send_ns),
                gap => return gap.map_or(send_ns, |gap| gap.resend_ns.min(send_ns)),
            }
        }
    }

    fn resend(&mut self, pending: &mut VecDeque<Work>, gap: Gap, retries: u8) {
        self.timeouts += u8::from(gap.is_timeout);
        if self.timeouts <= retries {
            return self.go_back(pending, gap.resend_ns);
        }
        self.go_back(pending, NEVER);
        let index = self.next_index(pending);
        pending[index].transit.expires_ns = gap.resend_ns;
    }

    /// Goes on from the first byte that the responder lacks.
    fn go_back(&mut self, pending: &VecDeque<Work>, time_ns: u64) {
        let index = pending.iter().take_while(|work| work.transit.lands_ns != NEVER).count();
        self.turn_to(pending, index);
        (self.gap, self.resumed_ns) = (None, time_ns);
    }

    fn next_index(&self, pending: &VecDeque<Work>) -> usize {
        self.next.0.wrapping_sub(pending[0].number) as usize
    }

    fn turn_to(&mut self, pending: &VecDeque<Work>, index: usize) {
        let offset = pending.get(index).map_or(0, |work| work.transit.accepted);
        self.next = (pending[0].number.wrapping_add(index as u32), offset);
    }

    fn send_burst(
        &mut self,
        pending: &mut VecDeque<Work>,
        index: usize,
        shaping: &Shaping,
        qp: &ibv_qp_attr,
        send_ns: u64,
    ) {
        let (work, mtu) = (&mut pending[index], u64::from(mtu_bytes(qp)));
        let len = (work.len - self.next.1).min(BURST);
        let left_ns = shaping.book(send_ns, len).max(self.window[BURSTS_IN_WINDOW - 1]);
        self.bytes_in_burst += len;
        if self.bytes_in_burst >= BURST {
            self.window.rotate_left(1);
            self.bytes_in_burst = 0;
        }
        self.window[BURSTS_IN_WINDOW - 1] = left_ns;

        // A cable's longest delay must not read as "not known yet".
        let sent_ns = left_ns.saturating_add(shaping.cable_delay_ns).min(NEVER / 2);
        let answered_ns = sent_ns + shaping.data.spine_delay_ns + shaping.acks.spine_delay_ns;
        for packet in 0..len.div_ceil(mtu).max(1) {
            match (self.random.chance(shaping.data.loss), self.gap) {
                (false, None) => {
                    work.transit.accepted += mtu.min(len - packet * mtu);
                    (self.has_sent_nak, self.timeouts) = (false, 0);
                }
                (true, None) => {
                    self.gap = Some(Gap { resend_ns: after_timeouts(sent_ns, qp, 1), is_timeout: true })
                }
                (false, Some(gap)) if !self.has_sent_nak => {
                    self.has_sent_nak = true;
                    if !self.random.chance(shaping.acks.loss) && answered_ns < gap.resend_ns {
                        self.gap = Some(Gap { resend_ns: answered_ns, is_timeout: false });
                    }
                }
                (_, Some(_)) => {}
            }
        }
        self.next.1 += len;
        if self.next.1 < work.len {
            return;
        }
        if self.gap.is_none() {
            work.transit.lands_ns = sent_ns + shaping.data.spine_delay_ns;
            work.transit.expires_ns = after_timeouts(sent_ns, qp, qp.retry_cnt + 1);
            let acknowledged_ns = self.acknowledgement(shaping, qp, answered_ns);
            // It stands for the earlier requests too.
            let covered = pending.range_mut(..=index).rev().map(|work| &mut work.transit.acknowledged_ns);
            covered.take_while(|time| **time > acknowledged_ns).for_each(|time| *time = acknowledged_ns);
        }
        self.turn_to(pending, index + 1);
    }

    /// When one gets through. After each that is lost, the last packet is sent again at the timeout.
    fn acknowledgement(&mut self, shaping: &Shaping, qp: &ibv_qp_attr, first_ns: u64) -> u64 {
        let passes = |&retry: &u8| {
            (retry == 0 || !self.random.chance(shaping.data.loss)) && !self.random.chance(shaping.acks.loss)
        };
        (0..=qp.retry_cnt).find(passes).map_or(NEVER, |retries| after_timeouts(first_ns, qp, retries))
    }
}

/// When so many of the QP's timeouts have passed since a time.
pub fn after_timeouts(since_ns: u64, qp: &ibv_qp_attr, timeouts: u8) -> u64 {
    let timeout = if qp.timeout == 0 { NEVER } else { 4096 << qp.timeout };
    since_ns.saturating_add(timeout.saturating_mul(timeouts.into()))
}
