//! The order of a session's pairs: those of the devices that NCCL chose, and then the standbys in groups of equals.

use std::cmp::Reverse;

use super::Pair;
use super::inventory::BEYOND_SWITCH;
use super::planner::Planner;
use super::table::PathTable;

/// A group whose first few pairs fail is taken not to work. One would not do, since its NIC may be at fault.
pub const MIN_SAMPLES: usize = 2;

/// Every pair that is worth a probe.
pub struct Ranking {
    pub primary: Vec<Pair>,
    /// Members of the same two devices, paired otherwise.
    pub crossed: Vec<Pair>,
    /// Best first.
    pub standbys: Vec<Group>,
}

/// Standby pairs that are equally good, over which connections are spread.
pub struct Group {
    pub merit: Merit,
    /// In this session's order: those in use, and then the rest, beginning where its seed says.
    pub pairs: Vec<Pair>,
    /// The same, beginning with those that show whether the group works.
    pub probe_order: Vec<Pair>,
    /// How many those are.
    pub samples: usize,
}

/// What a standby pair is ranked by, weightiest first. The least is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    /// Of the slower end, in Mbit/s. More than NCCL's choice had counts for nothing.
    pub speed: Reverse<u32>,
    /// It has a NIC of a penalised pair, of which either may be at fault.
    has_suspect_nic: bool,
    /// Beyond its PCIe switch, a receiver may have to stage GPU memory through the host's.
    receiver_is_far: bool,
    /// It joins two subnets, although others of its speed do not.
    pub is_routed: bool,
    sender_is_far: bool,
    /// It joins two rails, where those may not meet.
    crosses_rails: bool,
    /// The greater, the sum, and the receiver's. All NICs beyond the switch count as equally far: those of one NUMA
    /// node are too few to share a dead NIC's load.
    distances: [u32; 3],
    /// Both ends move, and not to the same rail.
    is_skewed: bool,
}

impl Ranking {
    pub fn new(planner: &Planner, table: &PathTable) -> Self {
        let (sender, receiver) = (&planner.sender, &planner.receiver);
        let mut primary = planner.primary_pairs();
        let max_speed = Some(planner.speed(primary.iter().copied())).filter(|&speed| speed > 0);
        let speed = |pair| planner.speed([pair]).min(max_speed.unwrap_or(u32::MAX));
        let distances = |pair: Pair| {
            [(sender, pair.sender), (receiver, pair.receiver)]
                .map(|(side, nic)| side.inventory.distance(nic, &side.primary).min(BEYOND_SWITCH))
        };
        let on_one_subnet =
            |pair| planner.addresses(pair).is_ok_and(|(ours, theirs)| ours.same_subnet(theirs));
        let is_usable = |&pair: &Pair| planner.addresses(pair).is_ok();

        let others = planner.all_pairs().filter(|pair| is_usable(pair) && !primary.contains(pair));
        let (mut crossed, mut others): (Vec<_>, Vec<_>) = others.partition(|&pair| distances(pair) == [0, 0]);
        crossed.sort_by_key(|&pair| (!on_one_subnet(pair), planner.skew(pair)));
        let rails_may_not_meet =
            primary.iter().any(|&pair| planner.skew(pair) > 0 && !table.has_ever_passed(pair));
        primary.retain(is_usable);

        let unrouted_speeds: Vec<_> =
            others.iter().copied().filter(|&pair| on_one_subnet(pair)).map(speed).collect();
        let merit = |&pair: &Pair| {
            let ([at_sender, at_receiver], is_skewed) = (distances(pair), planner.skew(pair) > 0);
            Merit {
                speed: Reverse(speed(pair)),
                has_suspect_nic: (planner.pair_penalties.iter())
                    .any(|(bad, _)| bad.sender == pair.sender || bad.receiver == pair.receiver),
                receiver_is_far: at_receiver == BEYOND_SWITCH,
                is_routed: !on_one_subnet(pair) && unrouted_speeds.contains(&speed(pair)),
                sender_is_far: at_sender == BEYOND_SWITCH,
                crosses_rails: is_skewed && rails_may_not_meet,
                distances: [at_sender.max(at_receiver), at_sender + at_receiver, at_receiver],
                is_skewed: is_skewed && at_sender.min(at_receiver) > 0,
            }
        };
        let mut ranked: Vec<_> = others.drain(..).map(|pair| (merit(&pair), pair)).collect();
        ranked.sort();
        let groups = ranked.chunk_by(|(one, _), (other, _)| one == other);
        let group = |equals: &[(Merit, Pair)]| {
            Group::new(planner, table, equals[0].0, equals.iter().map(|&(_, pair)| pair).collect())
        };
        Self { primary, crossed, standbys: groups.map(group).collect() }
    }

    /// All pairs, in the order in which a search probes them if none passes.
    pub fn probe_order(&self) -> impl Iterator<Item = Pair> {
        let standbys = interleave(&self.standbys, |group| group.pairs.len()).map(|(_, pair)| pair);
        self.primary.iter().chain(&self.crossed).copied().chain(standbys)
    }
}

impl Group {
    fn new(planner: &Planner, table: &PathTable, merit: Merit, mut pairs: Vec<Pair>) -> Self {
        let first = (planner.seed % pairs.len() as u64) as usize;
        pairs.rotate_left(first);
        let place_in_use = |pair| planner.current.iter().position(|rail| rail.pair == pair);
        pairs.sort_by_key(|&pair| {
            (place_in_use(pair).unwrap_or(usize::MAX), if merit.is_skewed { planner.skew(pair) } else { 0 })
        });

        let in_use = pairs.iter().filter(|&&pair| planner.is_current(pair)).count();
        let (mut probe_order, mut samples) = (pairs.clone(), in_use.max(MIN_SAMPLES).min(pairs.len()));
        // Neighbours fail together, as the ports of storage cards do on a fabric of their own.
        if in_use == 0 && !merit.is_skewed && pairs.len() > 2 {
            probe_order.swap(1, pairs.len() / 2);
        }
        // The sessions with a peer share their samples.
        probe_order[in_use..].sort_by_key(|&pair| {
            let is_sampled =
                planner.result(table, pair).is_some() || table.probe(pair, planner.priority).is_some();
            (!is_sampled, !planner.has_expired_failure(table, pair))
        });
        // Where rails do not meet, only the pair on one rail can work.
        let on_one_rail = probe_order.iter().position(|&pair| planner.skew(pair) == 0);
        if let Some(place) = on_one_rail.filter(|&place| place >= samples) {
            probe_order[in_use.max(1)..=place].rotate_right(1);
            samples += 1;
        }
        Self { merit, pairs, probe_order, samples }
    }
}

/// The first pair of each group, then the second of each, and so on up to the group's `depth`.
///
/// A group mostly works or fails as a whole, so this finds a path after few probes. Slower groups begin only once the
/// fastest have had their samples.
pub fn interleave(groups: &[Group], depth: impl Fn(&Group) -> usize) -> impl Iterator<Item = (&Group, Pair)> {
    let mut pairs = Vec::new();
    for group in groups {
        let first = group.probe_order.iter().take(depth(group));
        let first_turn = if group.merit.speed == groups[0].merit.speed { 0 } else { MIN_SAMPLES - 1 };
        pairs.extend((first_turn..).zip(first).map(|(turn, &pair)| (turn, group, pair)));
    }
    pairs.sort_by_key(|&(turn, ..)| turn);
    pairs.into_iter().map(|(_, group, pair)| (group, pair))
}
