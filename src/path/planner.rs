//! Chooses a session's rails from the probe results, and says which probes are still wanted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inventory::{BEYOND_SWITCH, Inventory};
use super::table::{Lateness, PathTable, ProbeResult, ProbeState, Revisions};
use super::{NicSet, Pair, Priority, Rail, Timing, gids};
use crate::verbs::Address;

/// Probes of lesser pairs that start together, once better ones have failed or are late.
const MAX_BATCH: usize = 4;
const MAX_IN_FLIGHT: usize = 16;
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

/// Both ends' NICs at one moment, and what follows for a session from the [`PathTable`].
pub struct Planner {
    pub sender: Side,
    pub receiver: Side,
    /// The pairs that the session runs on, or last ran on.
    pub current: Vec<Rail>,
    /// Older probe results prove nothing.
    pub ignore_probes_before: Option<Instant>,
    /// An older pass of a pair in use proves nothing either.
    pub doubts_current_since: Option<Instant>,
    pub priority: Priority,
    /// Subnet-aware routing, with the length of a subnet's prefix.
    pub subnet_prefix: Option<u8>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// Empty while a better pair may still pass, or none has.
    pub rails: Vec<Rail>,
    pub probe: Vec<Pair>,
    /// When it will stop waiting for a late probe.
    pub next_change: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Primary,
    /// Members of the same two devices, paired otherwise.
    Crossed,
    Standby,
    /// Beyond the PCIe switch, for a new connection: NCCL may yet register GPU memory, which must not go there.
    Far,
}

impl Planner {
    pub fn decide(&self, table: &PathTable, timing: &Timing, now: Instant) -> Decision {
        let primary = self.primary_pairs();
        let proven = |&pair: &Pair| self.result(table, pair)?.rail(pair);
        if let Some(rails) = primary.iter().map(proven).collect() {
            return Decision { rails, ..Decision::default() };
        }

        let (mut rails, mut probe, mut retries) = (Vec::<Rail>::new(), Vec::new(), Vec::new());
        let (mut undecided, mut in_flight, mut awaited, mut passed_over) = (false, 0, 0, 0);
        let (mut is_near_pair_late, mut awaits_first_result, mut next_change) = (false, false, None);
        for (rank, (tier, pair)) in self.ranked(&primary).into_iter().enumerate() {
            let shares_a_nic =
                |rail: &Rail| rail.pair.sender == pair.sender || rail.pair.receiver == pair.receiver;
            if tier == Tier::Crossed && rails.iter().any(shares_a_nic)
                || tier >= Tier::Standby && !rails.is_empty()
            {
                continue;
            }
            let preferred = tier == Tier::Primary || self.is_current(pair);
            let head_start =
                if preferred && self.current.is_empty() { timing.primary_head_start } else { Duration::ZERO };
            let running = table.probe(pair, self.priority);
            in_flight += usize::from(running.is_some());
            match (self.result(table, pair), running) {
                (Some(&ProbeResult { outcome: Ok(mtu), gids, .. }), _) => {
                    undecided |= tier == Tier::Far && is_near_pair_late;
                    rails.push(Rail { pair, gids, mtu });
                }
                (Some(failed), _) => {
                    passed_over += 1;
                    // With the preferred NICs down, the best pair that is left is the likeliest way out.
                    let is_urgent = preferred || rank == 0;
                    if running.is_none()
                        && now
                            >= failed.at + if is_urgent { timing.retry_preferred } else { timing.retry_other }
                    {
                        retries.push((!is_urgent, failed.at, pair));
                    }
                }
                (None, Some(ProbeState::Late(since, lateness))) if now >= since + head_start => {
                    passed_over += 1;
                    let grace = match preferred {
                        true if self.current.is_empty() => timing.late_grace_at_connect,
                        true if lateness == Lateness::UnacknowledgedWrites => timing.late_grace_preferred,
                        // On a starved host, calls look blocked that are not.
                        _ => (4 * table.pass_time).clamp(timing.late_grace, timing.late_grace_preferred),
                    };
                    let grace_ends = Some(since + grace).filter(|&end| now < end);
                    next_change = next_change.max(grace_ends);
                    undecided |= grace_ends.is_some();
                    is_near_pair_late |= tier != Tier::Far;
                }
                (None, _) => {
                    undecided = true;
                    awaits_first_result |= rails.is_empty() && passed_over < MAX_BATCH;
                    let has_room = awaited <= passed_over.min(MAX_BATCH - 1) && in_flight < MAX_IN_FLIGHT;
                    if running.is_none() && (preferred || has_room) {
                        probe.push(pair);
                        in_flight += 1;
                    }
                    awaited += 1;
                }
            }
        }
        if !undecided && !rails.is_empty() {
            return Decision { rails, ..Decision::default() };
        }
        // While one of the best pairs is likely to pass, those that have failed are left alone.
        retries.retain(|_| !awaits_first_result);
        retries.sort();
        let room = MAX_IN_FLIGHT.saturating_sub(in_flight);
        let retries = retries.iter().enumerate().filter(|&(rank, &(lesser, ..))| !lesser || rank < room);
        probe.extend(retries.map(|(_, &(.., pair))| pair));
        Decision { rails: Vec::new(), probe, next_change }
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
        self.best_pairs().into_iter().all(|pair| self.failure_reason(table, pair).is_some())
    }

    /// Whether one of the best pairs has passed, or has a probe to come that nothing has yet gone wrong with.
    pub fn has_prospect(&self, table: &PathTable) -> bool {
        self.best_pairs().into_iter().any(|pair| self.is_promising(table, pair))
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

    pub(super) fn best_pairs(&self) -> Vec<Pair> {
        let mut pairs = self.primary_pairs();
        pairs.extend(self.ranked(&pairs).into_iter().take(MIN_TRIED).map(|(_, pair)| pair));
        pairs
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

    /// Every pair that could work, best first.
    fn ranked(&self, primary: &[Pair]) -> Vec<(Tier, Pair)> {
        let mut ranked = Vec::new();
        for pair in self.all_pairs() {
            let Ok((ours, theirs)) = self.addresses(pair) else { continue };
            let at_sender = self.sender.inventory.distance(pair.sender, &self.sender.primary);
            let at_receiver = self.receiver.inventory.distance(pair.receiver, &self.receiver.primary);
            let tier = match at_sender.max(at_receiver) {
                _ if primary.contains(&pair) => Tier::Primary,
                0 => Tier::Crossed,
                BEYOND_SWITCH.. if self.current.is_empty() => Tier::Far,
                _ => Tier::Standby,
            };
            // Hosts are usually alike, so NICs at the same position usually share a rail.
            let skew = pair.sender.abs_diff(pair.receiver);
            ranked.push((
                tier,
                !ours.same_subnet(theirs),
                at_sender.max(at_receiver),
                at_sender.saturating_add(at_receiver),
                skew,
                pair,
            ));
        }
        ranked.sort();
        ranked.into_iter().map(|(tier, .., pair)| (tier, pair)).collect()
    }

    fn all_pairs(&self) -> impl Iterator<Item = Pair> + use<> {
        let receivers = self.receiver.inventory.indices();
        let senders = self.sender.inventory.indices();
        senders.flat_map(move |sender| receivers.clone().map(move |receiver| Pair { sender, receiver }))
    }

    /// The sender's and the receiver's address, or why the pair is not worth a probe.
    pub fn addresses(&self, pair: Pair) -> Result<(&Address, &Address), &str> {
        let (ours, theirs) = (self.sender.address(pair.sender)?, self.receiver.address(pair.receiver)?);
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
        let doubted = self.doubts_current_since.filter(|_| result.outcome.is_ok() && self.is_current(pair));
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
        pairs.extend(
            self.ranked(&primary)
                .into_iter()
                .filter(|(tier, _)| *tier != Tier::Primary)
                .map(|(_, pair)| pair),
        );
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
            return Err(TOO_FAR_FOR_GPU);
        }
        Ok(address)
    }
}

pub const TOO_FAR_FOR_GPU: &str = "a NIC beyond the GPU's PCIe switch cannot reach its memory; turn PCIe ACS off, and set \
    the IOMMU to passthrough";

fn shorten(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > MAX_EXPLAINED {
        let rest = items.len() - MAX_EXPLAINED;
        items.truncate(MAX_EXPLAINED);
        items.push(format!("and {rest} more"));
    }
    items.join(separator)
}
