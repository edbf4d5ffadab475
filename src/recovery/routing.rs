//! The sender's choice of QPs and their flow labels, and so of routes through the fabric.
//!
//! A QP keeps its label from epoch to epoch, until it falls silent or lags. A connection with sustained bulk traffic
//! gets more QPs. While the old QPs work, each new label is probed before a move puts it to use.

use std::time::Instant;

use super::interface::{Event, Health};
use super::probe::{self, Probe, ProbeSource, Progress, Target};
use super::state::Machine;
use super::striping;
use super::timers::{MAX_REROUTE_PAUSE, MIN_REROUTE_PAUSE};
use crate::comm::BulkPeriod;
use crate::control::message::{EpochParams, ProbeKind};
use crate::error::{Error, error};
use crate::path::flow_labels;
use crate::path::planner::Planner;
use crate::path::{Priority, Rail};
use crate::transfer::{MAX_QPS, QpMask};

/// For each new label. Nearly half fail where one spine of four is dead.
const MAX_DRAWS_PER_QP: usize = 6;

#[derive(Default)]
pub struct Routing {
    /// Of the epoch that runs, or ran last. QP `n` is on rail `n % rails`.
    rails: Vec<Rail>,
    labels: Vec<u16>,
    /// Its QPs that are not to keep their labels.
    silent: QpMask,
    is_bulk: bool,
    draft: Option<Box<Draft>>,
    /// How many drafts it has begun lately, and when the last.
    drafts: Option<(u32, Instant)>,
}

/// The next epoch's QPs, on the rails in use.
struct Draft {
    reason: Error,
    labels: Vec<u16>,
    /// By QP, of the labels that are still to pass.
    probes: Vec<(usize, Probe)>,
    draws_left: usize,
}

impl Routing {
    /// The labels of the QPs for a path. Their number is a multiple of the rails'.
    pub fn labels_for(
        &self,
        machine: &Machine,
        (rails, planner): (&[Rail], &Planner),
        source: &mut ProbeSource,
        health: &mut Health,
    ) -> Vec<u16> {
        let (qps_per_rail, mut labels) = (qps_per_rail(machine, rails, planner, self.is_bulk), Vec::new());
        labels.resize(qps_per_rail * rails.len(), 0);
        for (index, rail) in rails.iter().enumerate() {
            let addresses = probe::candidates(rail.pair, planner, health);
            let fresh = addresses.first().map_or(0, |addresses| source.flow_label(machine, addresses));
            if fresh == 0 {
                continue;
            }
            let old: Vec<_> = self.qps_on(rail).collect();
            let proven = planner.result(health.paths, rail.pair).map(|result| result.flow_label);
            let first = match old.first() {
                Some(&qp) => self.labels[qp],
                // Only one connection takes the probe's, or all would share its route.
                None => health.paths.claim_flow_label(rail.pair).unwrap_or(fresh),
            };
            for (place, label) in labels.iter_mut().skip(index).step_by(rails.len()).enumerate() {
                *label = match old.get(place) {
                    None => flow_labels::sibling(first, place),
                    Some(&qp) if !self.silent.contains(qp) => self.labels[qp],
                    Some(&qp) => {
                        proven.filter(|&proven| proven != 0 && proven != self.labels[qp]).unwrap_or(fresh)
                    }
                };
            }
        }
        labels
    }

    fn qps_on(&self, rail: &Rail) -> impl Iterator<Item = usize> {
        let index = self.rails.iter().position(|known| (known.pair, known.gids) == (rail.pair, rail.gids));
        (index.unwrap_or(usize::MAX)..self.labels.len()).step_by(self.rails.len().max(1))
    }

    /// The label of the first QP on a rail that is among `qps`, unless it has none.
    pub fn label_among(&self, rail: &Rail, qps: QpMask) -> Option<u16> {
        self.qps_on(rail).find(|&qp| qps.contains(qp)).map(|qp| self.labels[qp]).filter(|&label| label != 0)
    }

    pub fn qp_count_on(&self, rail: &Rail) -> usize {
        self.qps_on(rail).count()
    }

    /// The rail and the label of a silent QP, if one has a label.
    pub fn silent_route(&self) -> Option<(Rail, u16)> {
        self.rails.iter().find_map(|rail| Some((*rail, self.label_among(rail, self.silent)?)))
    }

    /// Whether some QPs are silent, and others not.
    pub fn is_partly_silent(&self) -> bool {
        self.silent != QpMask::NONE && (0..self.labels.len()).any(|qp| !self.silent.contains(qp))
    }

    pub fn note_silent(&mut self, qps: QpMask) {
        self.silent = self.silent.union(qps);
    }

    pub fn clear_stall(&mut self) {
        self.silent = QpMask::NONE;
    }

    /// A silent QP's route works. If all of several were silent, the trouble was the pair's, and they keep their labels.
    pub fn clear_common_silence(&mut self) {
        if self.labels.len() > self.rails.len() && !self.is_partly_silent() {
            self.clear_stall();
        }
    }

    pub fn begin_epoch(&mut self, params: &EpochParams) {
        (self.rails, self.labels, self.silent) =
            (params.rails.clone(), params.flow_labels.clone(), QpMask::NONE);
    }

    /// QPs could not be made, and fewer may do.
    pub fn shrink(&mut self) {
        self.is_bulk = false;
    }

    /// Begins a draft if the traffic calls for one. The QPs work.
    pub fn judge(
        &mut self,
        machine: &mut Machine,
        (period, planner): (&BulkPeriod, &Planner),
        source: &mut ProbeSource,
        health: &mut Health,
    ) {
        if !self.may_draft(machine.now) || !self.labels.iter().any(|&label| label != 0) {
            return;
        }
        let wanted = qps_per_rail(machine, &self.rails, planner, true) * self.rails.len();
        let mut labels = self.labels.clone();
        let (new, reason): (Vec<_>, _) = if period.throughput.is_sustained
            && wanted > labels.len()
            && striping::allows_extra_qps(machine, health)
        {
            for qp in labels.len()..wanted {
                let first = labels[qp % self.rails.len()];
                labels.push(if first == 0 { 0 } else { flow_labels::sibling(first, qp / self.rails.len()) });
            }
            (
                (self.labels.len()..wanted).collect(),
                error!(BulkTraffic, "its bulk traffic takes {wanted} QPs"),
            )
        } else {
            let lagging: Vec<_> = period.lagging.iter().filter(|&qp| labels.get(qp) > Some(&0)).collect();
            let misplaced: Vec<_> = (0..labels.len()).filter(|&qp| self.is_misplaced(qp, planner)).collect();
            let (new, reason) = match (lagging.len(), misplaced.len()) {
                (0, 0) => return,
                (0, count) => (misplaced, error!(BulkTraffic, "{count} of its QPs take routes of their own")),
                (count, _) => {
                    let text = format!("{count} of its {} QPs stayed far behind the others", labels.len());
                    (lagging, self.slow_route(&text, planner))
                }
            };
            if !health.nics.lock().admit_redraw(machine.now) {
                return;
            }
            new.iter().for_each(|&qp| labels[qp] = self.draw(qp, planner, source));
            (new, reason)
        };
        self.begin_draft(reason, labels, MAX_DRAWS_PER_QP * new.len(), machine.now);
        for qp in new {
            self.probe(machine, qp, planner, source, health);
        }
    }

    /// On a bond, a label of the member that is this QP's by its place.
    fn member_label(&self, qp: usize, planner: &Planner) -> Option<u16> {
        let (rail, place) = (qp % self.rails.len(), qp / self.rails.len());
        (planner.bond_members(self.rails[rail].pair) > 1)
            .then(|| flow_labels::sibling(self.labels[rail], place))
    }

    /// Whether a QP shares a sibling's route, or has left its member of a bond. Silent QPs take any label that passed.
    fn is_misplaced(&self, qp: usize, planner: &Planner) -> bool {
        let (label, step) = (self.labels[qp], self.rails.len());
        label != 0
            && match self.member_label(qp, planner) {
                Some(own) => !flow_labels::share_a_member(label, own),
                None => (qp % step..qp).step_by(step).any(|sibling| self.labels[sibling] == label),
            }
    }

    fn draw(&self, qp: usize, planner: &Planner, source: &mut ProbeSource) -> u16 {
        match self.member_label(qp, planner) {
            Some(label) => source.draws.label_on_member_of(label),
            None => source.draws.label(),
        }
    }

    /// A load probe has shown that `better` takes a far better route than `label` does.
    pub fn replace(&mut self, (label, better): (u16, u16), planner: &Planner, now: Instant) {
        if self.may_draft(now) && self.labels.contains(&label) {
            let labels = self.labels.iter().map(|&old| if old == label { better } else { old }).collect();
            self.begin_draft(self.slow_route("another flow label carried far more", planner), labels, 0, now);
        }
    }

    fn slow_route(&self, evidence: &str, planner: &Planner) -> Error {
        let pairs: Vec<_> = self.rails.iter().map(|rail| planner.name(rail.pair)).collect();
        error!(SlowRoute, "a route of {} is slow, not a NIC: {evidence}", pairs.join(" and "))
    }

    fn may_draft(&self, now: Instant) -> bool {
        let pause = |count: u32| MAX_REROUTE_PAUSE.min(MIN_REROUTE_PAUSE * (1 << count.min(16)));
        self.draft.is_none() && self.drafts.is_none_or(|(count, last)| now >= last + pause(count))
    }

    fn begin_draft(&mut self, reason: Error, labels: Vec<u16>, draws_left: usize, now: Instant) {
        let recent = self.drafts.filter(|&(_, last)| now < last + 2 * MAX_REROUTE_PAUSE);
        self.drafts = Some((recent.map_or(0, |(count, _)| count + 1), now));
        self.draft = Some(Box::new(Draft { reason, labels, probes: Vec::new(), draws_left }));
    }

    fn probe(
        &mut self,
        machine: &mut Machine,
        qp: usize,
        planner: &Planner,
        source: &mut ProbeSource,
        health: &Health,
    ) {
        let Rail { pair, mtu, .. } = self.rails[qp % self.rails.len()];
        let (Some(draft), addresses) = (&mut self.draft, probe::candidates(pair, planner, health)) else {
            return;
        };
        let Some(addresses) = addresses.first().filter(|_| draft.draws_left > 0) else {
            return self.cancel(machine);
        };
        draft.draws_left -= 1;
        let target = Target { pair, addresses, mtu, flow_label: draft.labels[qp] };
        let kind = if qp < self.labels.len() { ProbeKind::Plain } else { ProbeKind::ExtraQp };
        let probe = source.start(machine, target, (kind, Priority::Background), health.paths);
        draft.probes.push((qp, probe));
    }

    pub fn has_probe(&self, number: u32) -> bool {
        self.draft.iter().flat_map(|draft| &draft.probes).any(|(_, probe)| probe.number == number)
    }

    pub fn handle(
        &mut self,
        machine: &mut Machine,
        (event, planner): (Event, &Planner),
        source: &mut ProbeSource,
        health: &mut Health,
    ) {
        let (Some(draft), number) = (&mut self.draft, probe::number_in(&event)) else { return };
        let Some(at) = draft.probes.iter().position(|(_, probe)| Some(probe.number) == number) else {
            return;
        };
        let mtu = draft.probes[at].1.params.mtu;
        let has_passed = match draft.probes[at].1.handle(machine, event, health.paths) {
            Progress::Passed(pass) => pass.mtu >= mtu,
            Progress::Failed(failure) if failure.was_in_writes => false,
            Progress::Failed(_) | Progress::NotCreated(_) | Progress::Expired => return self.cancel(machine),
            _ => return,
        };
        let (qp, probe) = draft.probes.swap_remove(at);
        probe.free(machine);
        if !has_passed {
            let label = self.draw(qp, planner, source);
            if let Some(draft) = self.draft.as_mut().filter(|draft| draft.labels[qp] != 0) {
                draft.labels[qp] = label;
            }
            self.probe(machine, qp, planner, source, health);
        }
    }

    /// The labels for a move, and its reason, once all have passed.
    pub fn take_draft(&mut self) -> Option<(Vec<u16>, Error)> {
        let draft = self.draft.take_if(|draft| draft.probes.is_empty())?;
        self.is_bulk |= draft.labels.len() > self.labels.len();
        Some((draft.labels, draft.reason))
    }

    pub fn cancel(&mut self, machine: &mut Machine) {
        self.draft
            .take()
            .into_iter()
            .flat_map(|draft| draft.probes)
            .for_each(|(_, probe)| probe.free(machine));
    }
}

fn qps_per_rail(machine: &Machine, rails: &[Rail], planner: &Planner, is_bulk: bool) -> usize {
    let config = &machine.config;
    // Standbys share the QPs of the NIC that they stand in for.
    let sharers = if planner.is_standby(rails[0].pair) { rails.len() } else { 1 };
    let wanted = match is_bulk && !config.is_set("NCCL_IB_QPS_PER_CONNECTION") {
        true => config.bulk_qps.div_ceil(rails.len()),
        false => config.qps_per_connection.div_ceil(sharers),
    };
    // A bond hashes each QP onto one member.
    let bond_members = rails.iter().map(|rail| planner.bond_members(rail.pair));
    bond_members.fold(wanted, usize::max).min(MAX_QPS / rails.len())
}
