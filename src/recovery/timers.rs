//! Every time that the recovery policy uses. Those that users can set are fields of `Config`: `stall`, `hold`,
//! `probe_deadline` and `failback`.

use std::time::{Duration, Instant};

use crate::config::Config;
use crate::control::message::ProbeTimers;
use crate::path::table::PathTable;
use crate::path::{Pair, Timing};

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// Threads.

/// A job whose call has taken this long has blocked, and another may start beside it.
pub const JOB_BLOCKED_AFTER: Duration = ms(100);

// Connecting.

/// A handshake that takes longer gives its permit to the next one.
pub const PERMIT_TIMEOUT: Duration = ms(250);

/// A new connection probes a pair again whose last failure is older than this.
pub const FAILURE_LIFETIME: Duration = ms(3000);
/// It waits for second tries no longer than this, however the primary pair flaps.
pub const MAX_SECOND_TRY_WAIT: Duration = ms(5000);

/// For a peer that cannot be dialled: as long as NCCL's own sockets try, whose nth pause is n times the first.
pub fn dial_timeout(config: &Config) -> Duration {
    let pauses = u64::from(config.socket_retry_cnt) * (u64::from(config.socket_retry_cnt) + 1) / 2;
    config.socket_retry_sleep.saturating_mul(pauses.try_into().unwrap_or(u32::MAX)).max(ms(1000))
}

// Probes.

/// A probe is late, and lesser pairs are tried, once one of its calls has taken this long. While traffic waits, a lesser
/// pair soon is worth more than a better one late.
pub fn probe_call_due(has_run: bool) -> Duration {
    if has_run { ms(100) } else { ms(300) }
}

/// The pause between looks at a call that has not returned. The first finds it late, if it began at once.
pub const PROBE_CALL_POLL_INTERVAL: Duration = ms(105);
/// In the background, a pass with another rank of the peer's host stands for a probe for this long.
pub const SHARED_PASS_LIFETIME: Duration = ms(1000);
/// An address that did not resolve is not tried again for data QPs within this time, unless a probe has reached it.
pub const UNRESOLVED_FOR: Duration = ms(2000);
/// A count of 7 would be for ever on some devices.
pub const PROBE_QP_RETRY_CNT: u8 = 6;
/// For a probe's writes, on a short path. On a long or crowded one it is 4 round trips, up to the second.
pub const PROBE_WRITES_TIMEOUT: Duration = ms(1200);
const MAX_PROBE_WRITES_TIMEOUT: Duration = ms(4800);
/// The receiver frees a probe this long after it has answered, however long that waited for a thread.
pub const PROBE_LIFETIME: Duration = ms(10_000);

pub fn probe_timers(paths: &PathTable, pair: Pair, now: Instant) -> ProbeTimers {
    let timeout = match paths.least_round_trip() {
        Some(_) => 4 * paths.round_trip(pair, now),
        // Nothing has been measured, so the peer may be further away than the first tries allowed for.
        None if paths.failure_count(pair) >= 2 => 2 * PROBE_WRITES_TIMEOUT,
        None => Duration::ZERO,
    };
    let millis = |time: Duration| time.min(MAX_PROBE_WRITES_TIMEOUT).as_millis() as u16;
    let round_trip = millis(paths.least_round_trip().unwrap_or_default());
    ProbeTimers { round_trip, timeout: millis(timeout.max(PROBE_WRITES_TIMEOUT)) }
}

/// Writes that take longer had to queue, or were retransmitted.
pub fn probe_slow_after(timers: ProbeTimers) -> Duration {
    ms(60).max(2 * ms(timers.round_trip.into()))
}

/// A probe is also late once its writes have been unacknowledged for this long.
pub fn probe_writes_due(timers: ProbeTimers) -> Duration {
    ms(100).max(3 * ms(timers.round_trip.into()))
}

pub fn probe_writes_timeout(timers: ProbeTimers) -> Duration {
    ms(timers.timeout.into()).min(MAX_PROBE_WRITES_TIMEOUT)
}

/// The probe QP's `timeout`: 134 ms a try on a short path. Its retries end a little before the writes' timeout does.
pub fn probe_qp_timeout(timers: ProbeTimers) -> u8 {
    let multiple = probe_writes_timeout(timers).as_millis().div_ceil(PROBE_WRITES_TIMEOUT.as_millis());
    15 + multiple.next_power_of_two().ilog2() as u8
}

/// The pause between polls of a probe's CQ.
pub fn probe_poll_interval(since_post: Duration) -> Duration {
    (since_post / 4).clamp(Duration::from_micros(200), ms(40))
}

/// When pairs that have failed are probed again.
pub const PATHS: Timing = Timing {
    retry_preferred: ms(100),
    retry_other: ms(1500),
    late_grace: ms(150),
    late_grace_preferred: PROBE_WRITES_TIMEOUT,
    late_grace_at_connect: ms(5000),
    primary_head_start: ms(700),
    // Under the time in which one probe times out, so that two of those are enough.
    second_try: ms(900),
    same_fault_within: ms(10_000),
    first_recheck: ms(250),
    max_recheck: ms(8000),
    max_recheck_never_worked: ms(300_000),
    flap_window: ms(600_000),
};

// Idle connections.

/// One whose port has changed waits this long for it to come back, unless it is used.
pub const IDLE_MOVE_DELAY: Duration = ms(2000);

// Staging.

/// A connection gives its staging memory back once that has been empty for this long.
pub const STAGING_IDLE: Duration = ms(5000);
/// While others wait for that memory, its credits may stay unanswered for this long.
pub const STAGING_TURN: Duration = ms(200);

// Stalls.

/// A queue that has just drained lets a probe through before a tick has seen the data go.
pub const PROGRESS_GRACE: Duration = ms(150);
/// The same after probes too were held up, as by pause frames. Every QP of the fabric then has a backlog.
pub const BACKLOG_GRACE: Duration = ms(500);

/// A route counts as dead once its probe has been late for this long, if another route of the pair has just passed.
/// The connection's own waits show how long the queues on its routes are.
pub fn route_dead_after(paths: &PathTable, pair: Pair, usual_wait: Duration, now: Instant) -> Duration {
    ms(200).max(8 * paths.round_trip(pair, now)).max(2 * usual_wait)
}

/// A connection is rebuilt for so many stragglers in a row, and then for one in this time. Others wait for a whole stall,
/// since a QP that congestion control has throttled looks the same.
pub const STRAGGLER_REBUILDS: (u32, Duration) = (4, ms(10_000));

/// A stall that probes cannot explain is borne twice as long each time, up to this often.
pub const MAX_STALL_DOUBLINGS: u32 = 6;
/// The doubling begins anew after this long without such a stall.
pub const STALL_BACKOFF_RESET: Duration = ms(60_000);

// Routes and load probes.

/// The pause before a connection that works is rebuilt for its routes again. It doubles each time, between these.
pub const MIN_REROUTE_PAUSE: Duration = ms(2000);
pub const MAX_REROUTE_PAUSE: Duration = ms(256_000);
/// The longest that a load probe writes, on a short path. A penalised pair's may share a NIC with the job, and queue.
pub const LOAD_PROBE_TIME: Duration = ms(300);
pub const RETEST_PROBE_TIME: Duration = ms(1000);
/// A connection that has left a pair measures its rate on the standby before it compares the two, for this long at most.
pub const MAX_WAIT_FOR_RATE: Duration = ms(2000);
/// A NIC's count of bytes follows the ticks, so its rate is not taken over less than this.
pub const MIN_READING_INTERVAL: Duration = ms(100);

pub fn load_probe_time(least: Duration, paths: &PathTable) -> Duration {
    (8 * paths.least_round_trip().unwrap_or_default()).clamp(least, MAX_PROBE_WRITES_TIMEOUT)
}

// The hold.

/// Time for a probe to show whether a stall is a fault, however short the hold.
pub const MIN_STALL_HOLD: Duration = ms(2000);
/// The receiver's hold is this much longer: the sender knows what was tried, so its error should come first.
pub const RESPONDER_EXTRA_HOLD: Duration = ms(1000);
/// The receiver ends its hold by itself only after this much of it, or all, with no answer from the sender.
pub const MIN_UNANSWERED_HOLD: Duration = ms(10_000);
/// A fault this soon after a recovery that moved nothing continues that recovery's hold.
pub const RELAPSE_WINDOW: Duration = ms(60_000);
/// A longer gap between two polls means that this process was stopped itself, and counts as `GAP_WHILE_STOPPED`.
pub const MAX_POLL_GAP: Duration = ms(3000);
pub const GAP_WHILE_STOPPED: Duration = ms(250);

/// The pause between polls in an outage. Messages and probes' results wake a session anyway, and thousands may wait.
pub fn poll_interval(outage_age: Duration) -> Duration {
    (outage_age / 4).clamp(ms(200), ms(1000))
}

// Health.

/// An older outage pings the peer, and queries the ports this often: some drivers send no event for some changes.
pub const HEALTH_REFRESH_INTERVAL: Duration = ms(500);
/// After failed work the ports are queried, unless another session has asked for that this recently.
pub const PORT_QUERY_FRESH_FOR: Duration = ms(20);

/// The longest that a NAK waits for the peer to answer or die. A large process takes seconds to exit.
pub const MAX_WAIT_AFTER_NAK: Duration = ms(10_000);

// Failback.

/// The pause between polls while a better pair is being probed.
pub const FAILBACK_POLL_INTERVAL: Duration = ms(250);
/// A session that could not leave a marked NIC tries again after a pause, which doubles between these.
pub const MIN_LEAVE_PAUSE: Duration = ms(2000);
pub const MAX_LEAVE_PAUSE: Duration = ms(128_000);
