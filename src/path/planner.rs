//! Both ends' NICs as one session sees them, and what the probe results say of their pairs.

use std::sync::Arc;
use std::time::Instant;

use super::inventory::{Inventory, Mark};
use super::penalty::Penalty;
use super::ranking::{self, Ranking};
use super::table::{PathTable, ProbeResult, ProbeState, Revisions};
use super::{NicSet, Pair, Priority, Rail, Timing, gids};
use crate::verbs::Address;

/// A new connection does not give up before this many pairs have failed. All of them could take minutes.
const MIN_TRIED: usize = 8;
const MAX_EXPLAINED: usize = 12;

/// One end, as the sender sees it.
#[derive(Clone)]
pub struct Side {
    pub inventory: Arc<Inventory>,
    /// The members of the device that NCCL chose.
    pub primary: Vec<u8>,
    /// Narrowed by GPU registrations.
    pub allowed: NicSet,
}

/// How a search treats NICs that have a [`Mark`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MarkedNics {
    Allowed,
    /// Penalised ones come before those of a drain or a drill.
    LastResort,
    /// Penalised ones are the last resort, and the others are barred.
    OnlyPenalised,
    Barred,
}

impl MarkedNics {
    /// What a search tries first.
    pub fn stricter(self) -> Option<Self> {
        match self {
            Self::LastResort => Some(Self::OnlyPenalised),
            Self::OnlyPenalised => Some(Self::Barred),
            Self::Allowed | Self::Barred => None,
        }
    }

    fn bars(self, mark: Mark) -> bool {
        self == Self::Barred || self == Self::OnlyPenalised && !mark.is_penalty()
    }
}

/// Both ends' NICs at one moment, and what follows for a session from the [`PathTable`].
#[derive(Clone)]
pub struct Planner {
    pub sender: Side,
    pub receiver: Side,
    /// The pairs that the session runs on, or last ran on.
    pub current: Vec<Rail>,
    /// Older probe results prove nothing.
    pub ignore_probes_before: Option<Instant>,
    /// An older pass of a pair in use proves nothing either.
    pub doubts_current_since: Option<Instant>,
    /// Older failures have expired.
    pub ignore_failures_before: Option<Instant>,
    /// Until then, a new connection waits for the second try of a primary pair.
    pub second_try_until: Option<Instant>,
    /// Pairs that have failed are probed again until one passes.
    pub retries_failures: bool,
    pub marked_nics: MarkedNics,
    /// Each counts as a mark on that pair alone.
    pub pair_penalties: Vec<(Pair, Penalty)>,
    /// The most standbys to stripe over, once the two ends have agreed on that.
    pub width: Option<usize>,
    /// Random, so that the sessions of all processes spread over equal standbys.
    pub seed: u64,
    pub priority: Priority,
    /// Subnet-aware routing, with the length of a subnet's prefix.
    pub subnet_prefix: Option<u8>,
}

impl Planner {
    /// For a session that has never run, and believes every result.
    pub fn new(sender: Side, receiver: Side) -> Self {
        Self {
            sender,
            receiver,
            current: Vec::new(),
            ignore_probes_before: None,
            doubts_current_since: None,
            ignore_failures_before: None,
            second_try_until: None,
            retries_failures: true,
            marked_nics: MarkedNics::LastResort,
            pair_penalties: Vec::new(),
            width: None,
            seed: 0,
            priority: Priority::Connect,
            subnet_prefix: None,
        }
    }

    /// The pairs that NCCL's choice of devices implies. The end with fewer members repeats them.
    pub fn primary_pairs(&self) -> Vec<Pair> {
        let (senders, receivers) = (&self.sender.primary, &self.receiver.primary);
        let members =
            senders.iter().cycle().zip(receivers.iter().cycle()).take(senders.len().max(receivers.len()));
        let mut pairs = Vec::new();
        for (&sender, &receiver) in members {
            let pair = self.on_one_subnet(Pair { sender, receiver });
            if !pairs.contains(&pair) {
                pairs.push(pair);
            }
        }
        pairs
    }

    /// The greatest mark on the pair, or at either of its ends.
    pub fn mark(&self, pair: Pair) -> Option<Mark> {
        let own = self.pair_penalty(pair).map(Mark::Penalised);
        own.max(self.sender.inventory.mark(pair.sender)).max(self.receiver.inventory.mark(pair.receiver))
    }

    pub fn pair_penalty(&self, pair: Pair) -> Option<Penalty> {
        self.pair_penalties.iter().find(|(penalised, _)| *penalised == pair).map(|&(_, penalty)| penalty)
    }

    /// What keeps sessions off the pair, if only a penalty does.
    pub fn penalty(&self, pair: Pair) -> Option<Penalty> {
        if let Some(Mark::Penalised(penalty)) = self.mark(pair) { Some(penalty) } else { None }
    }

    /// The pair as it is in use, or else as it last passed a probe.
    pub fn known_rail(&self, table: &PathTable, pair: Pair) -> Option<Rail> {
        let in_use = self.current.iter().find(|rail| rail.pair == pair).copied();
        in_use.or_else(|| table.result(pair, self.revisions(pair))?.rail(pair))
    }

    /// What to compare a pair with: as fast, with other NICs at both ends, and on one rail, as far as there is such a pair.
    /// `seed` chooses among equals.
    pub fn best_standby_for(&self, table: &PathTable, pair: Pair, seed: u64) -> Option<Pair> {
        let has_failed = |other| self.failure_reason(table, other).is_some();
        let demerits = |&other: &Pair| {
            let shared = u8::from(other.sender == pair.sender) + u8::from(other.receiver == pair.receiver);
            let is_slower = self.speed([other]) < self.speed([pair]);
            (has_failed(other), is_slower, shared, self.skew(other) > 0, self.is_current(other))
        };
        let is_usable =
            |&other: &Pair| other != pair && self.mark(other).is_none() && self.addresses(other).is_ok();
        let mut others: Vec<_> = self.all_pairs().filter(is_usable).collect();
        let least = others.iter().map(demerits).min()?;
        others.retain(|other| demerits(other) == least);
        Some(others[(seed % others.len() as u64) as usize])
    }

    pub(super) fn is_barred_by_mark(&self, pair: Pair) -> bool {
        self.mark(pair).is_some_and(|mark| self.marked_nics.bars(mark))
    }

    pub fn is_current(&self, pair: Pair) -> bool {
        self.current.iter().any(|rail| rail.pair == pair)
    }

    /// Whether every rail in use has passed a probe.
    pub fn current_has_passed(&self, table: &PathTable) -> bool {
        self.current
            .iter()
            .all(|rail| self.result(table, rail.pair).is_some_and(|result| result.outcome.is_ok()))
    }

    /// Whether some rail in use is known not to work.
    pub fn current_has_failed(&self, table: &PathTable) -> bool {
        self.current.iter().any(|rail| {
            self.failure_reason(table, rail.pair).is_some()
                || self.result(table, rail.pair).is_some_and(|result| result.gids != rail.gids)
        })
    }

    /// When the last of the rails in use passed its probe. `None` if one passed only after a wait.
    pub fn current_passed_promptly_at(&self, table: &PathTable) -> Option<Instant> {
        let passed = |rail: &Rail| Some(self.result(table, rail.pair).filter(|result| !result.was_slow)?.at);
        self.current.iter().map(passed).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// Whether so many of the best pairs have failed that a new connection may.
    pub fn best_have_failed(&self, table: &PathTable) -> bool {
        self.best_pairs(table).into_iter().all(|pair| self.failure_reason(table, pair).is_some())
    }

    pub fn all_have_failed(&self, table: &PathTable) -> bool {
        self.all_pairs().all(|pair| self.failure_reason(table, pair).is_some())
    }

    /// Whether one of the best pairs has passed, or has a probe to come that nothing has yet gone wrong with.
    pub fn has_prospect(&self, table: &PathTable) -> bool {
        self.best_pairs(table).into_iter().any(|pair| self.is_promising(table, pair))
    }

    /// The same of every rail in use.
    pub fn current_has_prospect(&self, table: &PathTable) -> bool {
        self.current.iter().all(|rail| self.is_promising(table, rail.pair))
    }

    fn is_promising(&self, table: &PathTable, pair: Pair) -> bool {
        let is_late = || matches!(table.probe(pair, self.priority), Some(ProbeState::Late(..)));
        self.addresses(pair).is_ok()
            && self.result(table, pair).map_or(!is_late(), |result| result.outcome.is_ok())
    }

    /// The first to be probed, with one of every group, and all that have passed.
    fn best_pairs(&self, table: &PathTable) -> Vec<Pair> {
        let ranking = Ranking::new(self, table);
        let has_passed = |pair| self.result(table, pair).is_some_and(|result| result.outcome.is_ok());
        let is_first = |pair| ranking.standbys.iter().any(|group| group.probe_order[0] == pair);
        let is_best =
            |&(place, pair): &(usize, Pair)| place < MIN_TRIED || is_first(pair) || has_passed(pair);
        ranking.probe_order().enumerate().filter(is_best).map(|(_, pair)| pair).collect()
    }

    /// Whether a new connection waits for another probe of a primary pair, whose failures may be one short fault.
    pub fn is_owed_second_try(&self, table: &PathTable, pair: Pair, timing: &Timing, now: Instant) -> bool {
        let failures = table.failures(pair, self.revisions(pair));
        self.second_try_until.is_some_and(|until| now < until)
            && failures.is_some_and(|failures| failures.last < failures.first + timing.second_try)
            && self.primary_pairs().contains(&pair)
    }

    /// Whether a new connection is to probe a pair again that failed some time ago.
    pub(super) fn has_expired_failure(&self, table: &PathTable, pair: Pair) -> bool {
        let failures = table.failures(pair, self.revisions(pair));
        failures.is_some_and(|failures| Some(failures.last) < self.ignore_failures_before)
    }

    /// Whether the pair is of other NICs than those of the devices that NCCL chose.
    pub fn is_standby(&self, pair: Pair) -> bool {
        !(self.sender.primary.contains(&pair.sender) && self.receiver.primary.contains(&pair.receiver)
            || self.primary_pairs().contains(&pair))
    }

    /// The standbys that are faster than those in use, in the order in which to probe them.
    pub fn faster_standbys(&self, table: &PathTable) -> Vec<Pair> {
        let Some(pair) = self.current.first().map(|rail| rail.pair) else { return Vec::new() };
        let speed = self.speed([pair]);
        if !self.is_standby(pair) || speed >= self.speed(self.primary_pairs()) {
            return Vec::new();
        }
        let mut groups = Ranking::new(self, table).standbys;
        groups.retain(|group| group.merit.speed.0 > speed);
        ranking::interleave(&groups, |group| group.pairs.len()).map(|(_, pair)| pair).collect()
    }

    /// What a path of these pairs can carry, in Mbit/s: the sum of its NICs' speeds, at the end where that is less.
    pub fn speed(&self, pairs: impl IntoIterator<Item = Pair, IntoIter: Clone>) -> u32 {
        let pairs = pairs.into_iter();
        let senders = self.sender.inventory.total_speed(pairs.clone().map(|pair| pair.sender));
        senders.min(self.receiver.inventory.total_speed(pairs.map(|pair| pair.receiver)))
    }

    /// How many rails apart the pair's NICs are, if the hosts are alike, as they usually are.
    pub(super) fn skew(&self, pair: Pair) -> u8 {
        let place = |side: &Side, nic| side.inventory.get(nic).map_or(nic, |state| state.pci_order);
        place(&self.sender, pair.sender).abs_diff(place(&self.receiver, pair.receiver))
    }

    /// Whether GPU memory keeps the session off a NIC that is up.
    pub fn bars_a_usable_nic(&self) -> bool {
        [&self.sender, &self.receiver].into_iter().any(|Side { inventory, allowed, .. }| {
            inventory.indices().any(|nic| !allowed.contains(nic) && inventory.address(nic).is_ok())
        })
    }

    /// The members of the larger bond at the pair's two ends; 1 if neither is one.
    pub fn bond_members(&self, pair: Pair) -> usize {
        let members = |side: &Side, nic| side.inventory.get(nic).map_or(1, |state| state.bond_members);
        members(&self.sender, pair.sender).max(members(&self.receiver, pair.receiver)).into()
    }

    fn on_one_subnet(&self, pair: Pair) -> Pair {
        let Some(bits) = self.subnet_prefix else { return pair };
        let others = self.sender.inventory.indices().map(|sender| Pair { sender, ..pair });
        let local = others.filter(|&other| {
            self.addresses(other).is_ok_and(|(ours, theirs)| ours.shares_prefix(theirs, bits))
        });
        local.min_by_key(|other| self.sender.inventory.distance(other.sender, &[pair.sender])).unwrap_or(pair)
    }

    pub(super) fn all_pairs(&self) -> impl Iterator<Item = Pair> + use<> {
        let receivers = self.receiver.inventory.indices();
        let senders = self.sender.inventory.indices();
        senders.flat_map(move |sender| receivers.clone().map(move |receiver| Pair { sender, receiver }))
    }

    /// The sender's and the receiver's address, or why the pair is not worth a probe.
    pub fn addresses(&self, pair: Pair) -> Result<(&Address, &Address), &str> {
        let (ours, theirs) = (self.sender.address(pair.sender)?, self.receiver.address(pair.receiver)?);
        if let Some(mark) = self.mark(pair).filter(|&mark| self.marked_nics.bars(mark)) {
            return Err(mark.adjective());
        }
        if ours.link_layer != theirs.link_layer {
            return Err("one is InfiniBand and the other Ethernet");
        }
        let first = gids::of_one_family(&self.sender.inventory, &self.receiver.inventory, pair).next();
        first.ok_or("one has an IPv4 address and the other none; check `ip address` at both ends")
    }

    pub fn revisions(&self, pair: Pair) -> Revisions {
        (self.sender.inventory.revision(pair.sender), self.receiver.inventory.revision(pair.receiver))
    }

    /// The pair's latest probe result, if that still holds.
    pub fn result<'b>(&self, table: &'b PathTable, pair: Pair) -> Option<&'b ProbeResult> {
        self.addresses(pair).ok()?;
        let result = table.result(pair, self.revisions(pair))?;
        let doubted = match result.outcome {
            Ok(_) => self.doubts_current_since.filter(|_| self.is_current(pair)),
            Err(_) => self.ignore_failures_before,
        };
        (Some(result.at) >= self.ignore_probes_before.max(doubted)).then_some(result)
    }

    /// Why a pair is known not to work.
    pub fn failure_reason(&self, table: &PathTable, pair: Pair) -> Option<String> {
        match self.addresses(pair) {
            Err(reason) => Some(reason.to_owned()),
            Ok(_) => self.result(table, pair)?.outcome.clone().err(),
        }
    }

    pub fn name(&self, pair: Pair) -> String {
        pair.name_with_hosts(&self.sender.inventory, &self.receiver.inventory)
    }

    /// What was tried and why each failed, best first, with pairs that failed alike listed together.
    pub fn explain(&self, table: &PathTable) -> String {
        let primary = self.primary_pairs();
        let mut pairs = primary.clone();
        pairs.extend(Ranking::new(self, table).probe_order().filter(|pair| !primary.contains(pair)));
        pairs.extend(
            self.all_pairs().filter(|pair| !primary.contains(pair) && self.addresses(*pair).is_err()),
        );
        // The hosts are said once, since NCCL cuts a long line.
        let (ours, theirs) = (&self.sender.inventory, &self.receiver.inventory);
        let mut groups: Vec<(String, Vec<String>)> = Vec::new();
        for pair in pairs {
            let reason = self.failure_reason(table, pair).unwrap_or_else(|| "no result yet".to_owned());
            match groups.iter_mut().find(|(known, _)| *known == reason) {
                Some((_, names)) => names.push(pair.name(ours, theirs)),
                None => groups.push((reason, vec![pair.name(ours, theirs)])),
            }
        }
        let lines = groups.into_iter().map(|(reason, names)| format!("[{}: {reason}]", shorten(names, ", ")));
        format!("from {} to {}, {}", ours.host, theirs.host, shorten(lines.collect(), " "))
    }
}

impl Side {
    fn address(&self, nic: u8) -> Result<&Address, &str> {
        let state = self.inventory.get(nic).ok_or("the handle names a NIC that its process does not have")?;
        let address = state.address.as_ref().map_err(String::as_str)?;
        if !self.allowed.contains(nic) {
            return Err(CANNOT_REACH_GPU);
        }
        Ok(address)
    }
}

pub const CANNOT_REACH_GPU: &str = "a NIC beyond the GPU's PCIe switch cannot reach its memory; turn PCIe ACS off, and set \
    the IOMMU to passthrough";

fn shorten(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > MAX_EXPLAINED {
        let rest = items.len() - MAX_EXPLAINED;
        items.truncate(MAX_EXPLAINED);
        items.push(format!("and {rest} more"));
    }
    items.join(separator)
}
