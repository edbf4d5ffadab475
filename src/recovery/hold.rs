//! The hold: how long an outage may last before its session fails, and which of its time counts.

use std::time::Duration;

use super::interface::{Action, Health, PeerStatus, Report};
use super::outage::{Outage, OutageKind};
use super::state::{Machine, State};
use super::timers::{
    self, HEALTH_REFRESH_INTERVAL, MIN_STALL_HOLD, RESPONDER_EXTRA_HOLD, RESPONDER_POLL_INTERVAL,
};
use crate::control::peer::Liveness;
use crate::error::{Error, Result, error};
use crate::path::planner::Planner;

/// Fails when the sender's time is up. `planner` is `None` until the peer has sent its inventory.
pub fn check_initiator(machine: &mut Machine, planner: Option<&Planner>, health: &Health) -> Result<()> {
    let (config, now, liveness) = (machine.config.clone(), machine.now, health.peer.liveness);
    let is_searching = matches!(machine.state(), State::Probing(_)) && liveness == Liveness::Responsive;
    let Some(outage) = machine.outage_mut() else { return Ok(()) };
    let (counts, limit) = match outage.kind {
        OutageKind::Connect => (liveness == Liveness::Responsive, config.probe_deadline),
        OutageKind::Planned => {
            (is_searching || liveness == Liveness::Unreachable, config.hold.max(config.probe_deadline))
        }
        OutageKind::Fault => (!only_waits_for_stopped_peer(outage, liveness), config.hold),
        OutageKind::Stall => {
            let hold = if config.recovery { config.hold } else { Duration::ZERO };
            (
                planner.is_none_or(|planner| !planner.current_has_passed(health.paths)),
                hold.max(MIN_STALL_HOLD),
            )
        }
    };
    let has_expired = outage.held.advance(now, counts) > limit;
    let unreachable = outage.unreachable.advance(now, liveness == Liveness::Unreachable);
    let (kind, age) = (outage.kind, outage.age(now));

    if kind != OutageKind::Connect {
        if has_expired {
            return Err(timeout_error(machine, planner, health));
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
    keep_polling(machine, age, timers::poll_interval(age));
    Ok(())
}

/// Fails when the receiver's time is up.
pub fn check_responder(machine: &mut Machine, health: &Health) -> Result<()> {
    let (config, now, liveness) = (&machine.config, machine.now, health.peer.liveness);
    let limit = if config.recovery { config.hold } else { config.stall * 2 } + RESPONDER_EXTRA_HOLD;
    let Some(outage) = machine.outage_mut() else { return Ok(()) };
    let is_unplanned = matches!(outage.kind, OutageKind::Fault | OutageKind::Stall);
    let counts =
        is_unplanned && !only_waits_for_stopped_peer(outage, liveness) || liveness == Liveness::Unreachable;
    let age = outage.age(now);
    if outage.held.advance(now, counts) > limit {
        return Err(timeout_error(machine, None, health));
    }
    keep_polling(machine, age, RESPONDER_POLL_INTERVAL);
    Ok(())
}

/// Nothing says that the network has failed the peer, which cannot help with a recovery until it runs again.
fn only_waits_for_stopped_peer(outage: &Outage, liveness: Liveness) -> bool {
    outage.began_at_own_port && liveness == Liveness::Stopped
}

fn keep_polling(machine: &mut Machine, outage_age: Duration, interval: Duration) {
    if outage_age > HEALTH_REFRESH_INTERVAL {
        machine.act(Action::RefreshHealth);
    }
    machine.act(Action::PollAt(machine.now + interval));
}

/// The error that ends a hold. With a planner, it lists the pairs that were tried.
pub fn timeout_error(machine: &Machine, planner: Option<&Planner>, health: &Health) -> Error {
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
    let hold = machine.config.hold.as_secs_f32();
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
