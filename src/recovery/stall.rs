//! Whether a stall calls for new QPs. They stay up until a path is proven, so congestion alone breaks nothing.
//!
//! Where the pair in use passes its probe, another probe takes a silent QP's flow label. If that one is lost, the QP's
//! route is dead.

use std::time::{Duration, Instant};

use super::interface::{Action, Event, Health, QpStatus};
use super::probe::{self, Probe, ProbeSource, Progress, Target};
use super::routing::Routing;
use super::state::Machine;
use super::timers::{
    self, BACKLOG_GRACE, MAX_STALL_DOUBLINGS, PROGRESS_GRACE, STALL_BACKOFF_RESET, STRAGGLER_REBUILDS,
};
use crate::control::message::ProbeKind;
use crate::error::{Error, error};
use crate::path::nic_health::RateLimit;
use crate::path::planner::Planner;
use crate::path::table::{Lateness, PathTable};
use crate::path::{Priority, Rail, flow_labels};

/// What the sender remembers from one stall to the next.
#[derive(Default)]
pub struct StallPolicy {
    /// Recent rebuilds on the same path, and when the last was.
    rebuilds: Option<(u32, Instant)>,
    /// Since when every epoch has stalled without moving anything.
    pub no_progress_since: Option<Instant>,
    route: RouteCheck,
    /// Both as of the last poll.
    is_straggler: bool,
    usual_wait: Duration,
    straggler_rebuilds: RateLimit,
    /// A probe of this stall has had to queue.
    was_held_up: bool,
    /// For the better path that it has found.
    leaves_at: Option<Instant>,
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

impl Finding {
    /// `None` unless it points to one route.
    pub fn as_route_fault(self, routing: &Routing, planner: &Planner) -> Option<Error> {
        let (rail, label) = routing.silent_route()?;
        let (port, pair) = (flow_labels::udp_port(label), planner.name(rail.pair));
        match self {
            Self::DeadRoute => Some(error!(
                DeadRoute,
                "the route of UDP source port {port} gets no answer, while others of {pair} work, so the trouble is a \
                 spine's or an uplink's and not a NIC's"
            )),
            Self::LostPackets if routing.is_partly_silent() => Some(error!(
                LossyRoute,
                "the route of UDP source port {port} has lost or held up a QP's packets, while others of {pair} work"
            )),
            _ => None,
        }
    }
}

impl StallPolicy {
    pub fn note(&mut self, qps: &QpStatus) {
        (self.is_straggler, self.usual_wait) =
            (qps.stall.is_some_and(|stall| stall.is_straggler), qps.usual_wait);
    }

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
            let until =
                *self.leaves_at.get_or_insert_with(|| leave_at(best, planner, health.paths).unwrap_or(now));
            return has_waited(machine, until).then_some(Finding::BetterPath);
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
                let dead_at =
                    (*late_since)? + timers::route_dead_after(health.paths, probe.pair, self.usual_wait, now);
                return has_waited(machine, dead_at).then_some(Finding::DeadRoute);
            }
            (RouteCheck::Dead, _) => return Some(Finding::DeadRoute),
            (&RouteCheck::Passed { was_slow }, _) => was_slow,
        };
        // A probe that had to queue shows congestion, which new QPs would only add to.
        let Some(passed_at) = planner.current_passed_promptly_at(health.paths).filter(|_| !is_route_slow)
        else {
            self.was_held_up = true;
            return self.probe_again(machine);
        };
        let outage = machine.outage()?;
        // Otherwise one more stall must pass first, since all may only be waiting in one queue.
        let path_has_failed = outage.path_has_failed;
        let (age, is_explained) = (outage.age(now), path_has_failed || routing.is_partly_silent());
        let is_stale = outage.doubts_current_since.is_none_or(|since| now >= since + config.stall);
        let grace = match self.is_straggler {
            _ if path_has_failed || self.was_held_up => BACKLOG_GRACE.max(2 * self.usual_wait),
            true => Duration::ZERO,
            false => PROGRESS_GRACE,
        };
        if !has_waited(machine, passed_at + grace) {
            return None;
        }
        if self.is_straggler && !self.straggler_rebuilds.take(STRAGGLER_REBUILDS.0, STRAGGLER_REBUILDS.1, now)
        {
            return None;
        }
        if !path_has_failed {
            let rail = routing.silent_route().map_or(best[0], |(rail, _)| rail);
            health.paths.health(rail.pair).note_loss(machine.trusted_since(), now);
        }
        let recent =
            self.rebuilds.filter(|&(_, at)| now < at + STALL_BACKOFF_RESET).map_or(0, |(count, _)| count);
        if age < config.stall * ((1 << recent.min(MAX_STALL_DOUBLINGS)) - u32::from(is_explained)) {
            // The path may yet fail during this wait.
            return if is_stale { self.probe_again(machine) } else { None };
        }
        self.rebuilds = Some((recent + 1, now));
        Some(Finding::LostPackets)
    }

    fn probe_again(&mut self, machine: &mut Machine) -> Option<Finding> {
        let now = Some(machine.now);
        let outage = machine.outage_mut()?;
        (outage.ignore_probes_before, outage.doubts_current_since) = (now, now);
        self.route = RouteCheck::NotBegun;
        None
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
        self.set_route(machine, result);
    }

    pub fn end_stall(&mut self, machine: &mut Machine) {
        (self.was_held_up, self.leaves_at) = (false, None);
        self.set_route(machine, RouteCheck::NotBegun);
    }

    fn set_route(&mut self, machine: &mut Machine, route: RouteCheck) {
        if let RouteCheck::Running(probe, _) = std::mem::replace(&mut self.route, route) {
            probe.free(machine);
        }
    }
}

/// If `best` passed only after the path in use had failed, the whole fabric may just have come back. The QPs then have
/// until this time to go on.
fn leave_at(best: &[Rail], planner: &Planner, paths: &PathTable) -> Option<Instant> {
    let failures =
        planner.current.iter().filter_map(|rail| paths.failures(rail.pair, planner.revisions(rail.pair)));
    let failed_at = failures.map(|failures| failures.first).min()?;
    let works_since = best.iter().filter_map(|rail| Some(planner.result(paths, rail.pair)?.at)).min()?;
    (works_since > failed_at).then(|| works_since + BACKLOG_GRACE)
}

/// Whether that time has come. If not, it is polled then.
fn has_waited(machine: &mut Machine, until: Instant) -> bool {
    if machine.now < until {
        machine.act(Action::PollAt(until));
    }
    machine.now >= until
}
