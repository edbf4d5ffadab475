//! The hold: how long an outage may last before its session fails, and which of its time counts.

use std::time::Duration;

use super::interface::{Action, Health, PeerStatus, Report};
use super::outage::{Outage, OutageKind};
use super::state::{Machine, State};
use super::timers::{
    self, HEALTH_REFRESH_INTERVAL, MIN_STALL_HOLD, MIN_UNANSWERED_HOLD, RESPONDER_EXTRA_HOLD,
};
use crate::control::message::SessionMsg;
use crate::control::peer::Liveness;
use crate::error::{Error, Result, error};
use crate::path::planner::Planner;

/// Fails when the sender's time is up. `planner` is `None` until the peer has sent its inventory.
///
/// While the peer answers, time counts only if no path is in prospect. So no wait for a thread counts, at either end.
pub fn check_initiator(
    machine: &mut Machine,
    hold: Duration,
    planner: Option<&Planner>,
    health: &Health,
) -> Result<()> {
    let (config, now, liveness) = (machine.config.clone(), machine.now, health.peer.liveness);
    let is_responsive = liveness == Liveness::Responsive;
    let is_searching = matches!(machine.state(), State::Probing(_)) && is_responsive;
    let is_rebuilding = matches!(machine.state(), State::Rebuilding(..));
    let Some(outage) = machine.outage_mut() else { return Ok(()) };
    let has_prospect = || {
        !outage.distrusts_probes
            && (is_rebuilding || planner.is_some_and(|planner| planner.has_prospect(health.paths)))
    };
    let (counts, limit) = match outage.kind {
        OutageKind::Connect => (is_responsive, config.probe_deadline),
        OutageKind::Planned => (
            is_searching && !has_prospect() || liveness == Liveness::Unreachable,
            hold.max(config.probe_deadline),
        ),
        OutageKind::Fault if is_responsive => (!has_prospect(), hold),
        OutageKind::Fault => (!only_waits_for_stopped_peer(outage, liveness), hold),
        OutageKind::Stall => {
            let may_work = |planner: &Planner| match is_responsive {
                true if config.recovery => {
                    planner.has_prospect(health.paths) || planner.current_has_prospect(health.paths)
                }
                true => planner.current_has_prospect(health.paths),
                false => planner.current_has_passed(health.paths),
            };
            let hold = if config.recovery { hold } else { Duration::ZERO };
            (!planner.is_some_and(may_work), hold.max(MIN_STALL_HOLD))
        }
    };
    let time_left = limit.checked_sub(outage.held.advance(now, counts));
    let has_expired = time_left.is_none();
    let unreachable = outage.unanswered.advance(now, liveness == Liveness::Unreachable);
    let (kind, age) = (outage.kind, outage.age(now));

    if kind != OutageKind::Connect {
        if has_expired {
            return Err(timeout_error(machine, hold, planner, health));
        }
    } else if unreachable > timers::dial_timeout(&config) {
        return Err(dial_error(&health.peer));
    } else if let Some(planner) = planner
        // A peer that is only slow to answer, or whose probes queue behind those of others, has failed no pair.
        && has_expired
        && is_searching
        && planner.best_have_failed(health.paths)
    {
        for pair in planner.primary_pairs() {
            if let Some(reason) = planner.failure_reason(health.paths, pair) {
                machine.act(Action::Report(Report::PairFailed { name: planner.name(pair), reason }));
            }
        }
        return Err(error!(
            NoPath,
            "no pair of NICs can carry RDMA to the peer. Check the cabling, or allow more NICs in NCCL_IB_HCA. Tried: {}",
            planner.explain(health.paths)
        ));
    }
    keep_polling(machine, age, time_left.filter(|_| counts));
    Ok(())
}

/// Fails when the receiver's time is up. It leaves that to a sender that answers, which knows what was queueing.
pub fn check_responder(machine: &mut Machine, health: &Health) -> Result<()> {
    let (config, now, liveness) = (machine.config.clone(), machine.now, health.peer.liveness);
    let limit = if config.recovery { config.hold } else { config.stall * 2 };
    let leaves_it_to_sender = config.recovery && liveness == Liveness::Responsive;
    let Some(outage) = machine.outage_mut() else { return Ok(()) };
    let is_unplanned = matches!(outage.kind, OutageKind::Fault | OutageKind::Stall);
    let counts =
        is_unplanned && !only_waits_for_stopped_peer(outage, liveness) || liveness == Liveness::Unreachable;
    let (age, held) = (outage.age(now), outage.held.advance(now, counts));
    // Much of `held` may have been queueing, so one late answer of the sender's must not end it.
    let on_its_own = outage.unanswered.advance(now, !leaves_it_to_sender);
    if on_its_own > limit.min(MIN_UNANSWERED_HOLD)
        && !leaves_it_to_sender
        && held > limit + RESPONDER_EXTRA_HOLD
    {
        return Err(timeout_error(machine, config.hold, None, health));
    }
    if leaves_it_to_sender && held > limit && !std::mem::replace(&mut outage.has_sent_hold, true) {
        machine.send(SessionMsg::Hold(limit));
    }
    keep_polling(machine, age, (limit + RESPONDER_EXTRA_HOLD).checked_sub(held).filter(|_| counts));
    Ok(())
}

/// Nothing says that the network has failed the peer, which cannot help with a recovery until it runs again.
fn only_waits_for_stopped_peer(outage: &Outage, liveness: Liveness) -> bool {
    outage.began_at_own_port && liveness == Liveness::Stopped
}

fn keep_polling(machine: &mut Machine, outage_age: Duration, time_left: Option<Duration>) {
    if outage_age > HEALTH_REFRESH_INTERVAL {
        machine.act(Action::RefreshHealth);
    }
    let until_expiry = time_left.map_or(Duration::MAX, |left| left + Duration::from_millis(1));
    machine.act(Action::PollAt(machine.now + timers::poll_interval(outage_age).min(until_expiry)));
}

/// The error that ends a hold. With a planner, it lists the pairs that were tried.
pub fn timeout_error(machine: &Machine, hold: Duration, planner: Option<&Planner>, health: &Health) -> Error {
    let peer = match (health.peer.liveness, health.peer.refusal) {
        (Liveness::Responsive, _) => String::new(),
        (Liveness::Stopped, _) => {
            " The peer's host takes connections, but its process does not answer.".to_owned()
        }
        (Liveness::Unreachable, Some((refusal, _))) => {
            format!(" A failover needs TCP to the peer, but {refusal}: check any firewall.")
        }
        (Liveness::Unreachable, None) => {
            format!(" The peer's host seems gone: {}.", health.peer.dial_failure)
        }
    };
    let history = machine.outage().map(Outage::history).unwrap_or_default();
    let tried =
        planner.map(|planner| format!(" Tried: {}", planner.explain(health.paths))).unwrap_or_default();
    let hold = hold.as_secs_f32();
    error!(
        HoldExpired,
        "no path came back within {hold} s (NCCL_KEEL_HOLD_MSEC); check the cables, switch ports and the peer's \
         host.{peer} History: {history}.{tried}"
    )
}

fn dial_error(peer: &PeerStatus) -> Error {
    match peer.refusal {
        Some((refusal, owner)) => refusal.connect_error(owner),
        None => error!(
            TcpUnreachable,
            "cannot reach the peer over TCP: {}. Check NCCL_SOCKET_IFNAME at both ends, and any firewall between them",
            peer.dial_failure
        ),
    }
}
