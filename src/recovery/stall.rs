//! Whether a stall calls for new QPs. They stay up until a path is proven, so congestion alone breaks nothing.
//!
//! Where the pair in use passes its probe, another probe takes a silent QP's flow label. If that one is lost, the QP's
//! route is dead.

use std::time::Instant;

use super::interface::{Action, Event, Health};
use super::probe::{self, Probe, ProbeSource, Progress, Target};
use super::routing::Routing;
use super::state::Machine;
use super::timers::{self, MAX_STALL_DOUBLINGS, PROGRESS_GRACE, STALL_BACKOFF_RESET};
use crate::control::message::ProbeKind;
use crate::path::planner::Planner;
use crate::path::table::{Lateness, PathTable};
use crate::path::{Priority, Rail};

/// What the sender remembers from one stall to the next.
#[derive(Default)]
pub struct StallPolicy {
    /// Recent rebuilds on the same path, and when the last was.
    rebuilds: Option<(u32, Instant)>,
    /// Since when every epoch has stalled without moving anything.
    pub no_progress_since: Option<Instant>,
    route: RouteCheck,
}

#[derive(Default)]
enum RouteCheck {
    #[default]
    NotBegun,
    /// With the time since which its writes are late.
    Running(Box<Probe>, Option<Instant>),
    Passed {
        was_slow: bool,
    },
    Dead,
}

/// Why the QPs are to be given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    BetterPath,
    DeadRoute,
    /// The path and the route are clear, so the QPs sit in a long retransmission timeout.
    LostPackets,
}

impl StallPolicy {
    /// `best` is the path that has passed its probes since the stall began, if one has.
    pub fn judge(
        &mut self,
        machine: &mut Machine,
        (best, planner): (&[Rail], &Planner),
        routing: &Routing,
        source: &mut ProbeSource,
        health: &mut Health,
    ) -> Option<Finding> {
        let (config, now) = (machine.config.clone(), machine.now);
        if best.is_empty() || !config.recovery {
            return None;
        }
        if best != planner.current {
            return Some(Finding::BetterPath);
        }
        let is_route_slow = match (&self.route, routing.silent_route()) {
            (_, None) => false,
            (RouteCheck::NotBegun, Some((Rail { pair, mtu, .. }, flow_label))) => {
                let addresses = probe::candidates(pair, planner, health);
                let target = Target { pair, addresses: addresses.first()?, mtu, flow_label };
                let probe =
                    source.start(machine, target, (ProbeKind::Plain, Priority::Failover), health.paths);
                self.route = RouteCheck::Running(Box::new(probe), None);
                return None;
            }
            (RouteCheck::Running(probe, late_since), _) => {
                let dead_at = (*late_since)? + timers::route_dead_after(health.paths, probe.pair, now);
                machine.act(Action::PollAt(dead_at));
                return (now >= dead_at).then_some(Finding::DeadRoute);
            }
            (RouteCheck::Dead, _) => return Some(Finding::DeadRoute),
            (&RouteCheck::Passed { was_slow }, _) => was_slow,
        };
        let trusted_since = machine.trusted_since();
        let outage = machine.outage_mut()?;
        // Otherwise one more stall must pass first, since all may only be waiting in one queue.
        let path_has_failed = outage.path_has_failed;
        let (age, is_explained) = (outage.age(now), path_has_failed || routing.is_partly_silent());
        let is_stale = outage.doubts_current_since.is_none_or(|since| now >= since + config.stall);
        let mut probe_again = || {
            (outage.ignore_probes_before, outage.doubts_current_since) = (Some(now), Some(now));
            self.route = RouteCheck::NotBegun;
            None
        };
        // A probe that had to queue shows congestion, which new QPs would only add to.
        let Some(passed_at) = planner.current_passed_promptly_at(health.paths).filter(|_| !is_route_slow)
        else {
            return probe_again();
        };
        if now < passed_at + PROGRESS_GRACE {
            return None;
        }
        if !path_has_failed {
            let rail = routing.silent_route().map_or(best[0], |(rail, _)| rail);
            health.paths.health(rail.pair).note_loss(trusted_since, now);
        }
        let recent =
            self.rebuilds.filter(|&(_, at)| now < at + STALL_BACKOFF_RESET).map_or(0, |(count, _)| count);
        if age < config.stall * ((1 << recent.min(MAX_STALL_DOUBLINGS)) - u32::from(is_explained)) {
            // The path may yet fail during this wait.
            return if is_stale { probe_again() } else { None };
        }
        self.rebuilds = Some((recent + 1, now));
        Some(Finding::LostPackets)
    }

    /// Other QPs worked beside the silent ones, and messages were delivered. So the next stall need not wait longer.
    pub fn forget_rebuilds(&mut self) {
        self.rebuilds = None;
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.route, RouteCheck::Running(..))
    }

    pub fn has_probe(&self, number: u32) -> bool {
        matches!(&self.route, RouteCheck::Running(probe, _) if probe.number == number)
    }

    pub fn handle(&mut self, machine: &mut Machine, event: Event, paths: &mut PathTable) {
        let RouteCheck::Running(probe, late_since) = &mut self.route else { return };
        let result = match probe.handle(machine, event, paths) {
            Progress::Late(Lateness::UnacknowledgedWrites) => {
                late_since.get_or_insert(machine.now);
                return;
            }
            Progress::Passed(pass) => RouteCheck::Passed { was_slow: pass.was_slow },
            Progress::Failed(failure) if failure.was_in_writes => RouteCheck::Dead,
            // That says nothing of the route, so the pair's own probe decides.
            Progress::Failed(_) | Progress::NotCreated(_) | Progress::Expired => {
                RouteCheck::Passed { was_slow: false }
            }
            _ => return,
        };
        self.end_stall(machine);
        self.route = result;
    }

    pub fn end_stall(&mut self, machine: &mut Machine) {
        if let RouteCheck::Running(probe, _) = std::mem::take(&mut self.route) {
            probe.free(machine);
        }
    }
}
