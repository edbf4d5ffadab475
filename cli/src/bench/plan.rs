//! Which links to measure, and which of them at the same time.

use std::collections::HashMap;
use std::hash::Hash;

use super::link::{End, Link, State};
use super::rank_info::{Nic, RankInfo};

/// A rank's NIC on each rail.
type Rails<'a> = Vec<Option<&'a Nic>>;

/// What is measured beyond a ring on one rail.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Coverage {
    /// Measure every pair of ranks, instead of a ring
    #[arg(long)]
    pub all_pairs: bool,
    /// Measure each pair on every rail, instead of one
    #[arg(long)]
    pub all_rails: bool,
}

/// What a link has to itself during a round.
#[derive(PartialEq, Eq, Hash)]
enum Resource {
    Rank(usize),
    Nic(usize),
}

pub fn links(infos: &[RankInfo], Coverage { all_pairs, all_rails }: Coverage) -> Vec<Link> {
    let nics =
        infos.iter().map(|info| (&info.boot_id, Vec::from_iter(info.nics.iter().map(|nic| &nic.name))));
    let (rails, local_ranks) = (rails(infos), local_ranks(nics));
    let mut nic_ids = HashMap::new();
    let mut links = Vec::new();
    for ranks in if all_pairs { every_pair(infos.len()) } else { ring(infos) } {
        let nic = |rank: usize, rail: usize| rails[rank].get(rail).copied().flatten();
        let mut chosen: Vec<_> = (0..rails[ranks[0]].len().max(rails[ranks[1]].len())).collect();
        if !all_rails {
            // Ranks that share NICs take one each, as they do under NCCL.
            chosen.retain(|&rail| ranks.iter().all(|&rank| nic(rank, rail).is_some()));
            chosen = Vec::from_iter(chosen.get(local_ranks[ranks[0]] % chosen.len().max(1)).copied());
        }
        if chosen.is_empty() {
            chosen.push(0);
        }
        for rail in chosen {
            let ranks = [ranks[0].min(ranks[1]), ranks[0].max(ranks[1])];
            let ends = ranks.map(|rank| {
                let (info, nic, next_id) = (&infos[rank], nic(rank, rail), nic_ids.len());
                End {
                    rank,
                    host: info.host.clone(),
                    nic: nic.map(|nic| nic.name.clone()),
                    nic_id: nic.map(|nic| *nic_ids.entry((&info.boot_id, &nic.name)).or_insert(next_id)),
                    device: nic.filter(|nic| nic.problem.is_none()).and_then(|nic| nic.device),
                }
            });
            let detail = ends.iter().find(|end| end.device.is_none()).map(|end| {
                let known = nic(end.rank, rail).map_or(&infos[end.rank].problem, |nic| &nic.problem);
                known.clone().unwrap_or(format!("rank {} has no usable NIC for rail {rail}", end.rank))
            });
            links.push(Link {
                loopback: ends[0].nic_id.is_some() && ends[0].nic_id == ends[1].nic_id,
                state: if detail.is_some() { State::Down } else { State::Ok },
                ends,
                rail,
                detail,
                ..Link::default()
            });
        }
    }
    links.sort_by_key(|link| (link.ends[0].rank, link.ends[1].rank, link.rail));
    links
}

/// Each rank's rails. Rail N is NCCL's device N, but a port that is down shifts those numbers, so the rank with the
/// most devices is the reference for the others.
fn rails(infos: &[RankInfo]) -> Vec<Rails<'_>> {
    fn offered(info: &RankInfo) -> Vec<&Nic> {
        info.nics.iter().filter(|nic| nic.device.is_some()).collect()
    }
    let reference = infos.iter().rev().map(offered).max_by_key(Vec::len).unwrap_or_default();
    let rails = infos.iter().map(|info| {
        let mut own = offered(info);
        if own.len() < reference.len() {
            if own.iter().all(|nic| reference.iter().any(|known| known.name == nic.name)) {
                let namesake = |known: &&Nic| info.nics.iter().find(|nic| nic.name == known.name);
                return reference.iter().map(namesake).collect();
            }
            if info.nics.len() == reference.len() {
                own = info.nics.iter().collect();
                own.sort_by_key(|nic| (nic.name.len(), &nic.name));
            }
        }
        own.into_iter().map(Some).collect()
    });
    rails.collect()
}

/// For each rank, how many lower ones have the same key.
fn local_ranks(keys: impl Iterator<Item = impl Hash + Eq>) -> Vec<usize> {
    let mut counts = HashMap::new();
    keys.map(|key| *counts.entry(key).and_modify(|count| *count += 1).or_insert(0)).collect()
}

/// The pairs of a ring that visits every host before it returns to one, so that its links cross the fabric.
fn ring(infos: &[RankInfo]) -> Vec<[usize; 2]> {
    let local_ranks = local_ranks(infos.iter().map(|info| &info.boot_id));
    let mut order: Vec<_> = (0..infos.len()).collect();
    order.sort_by_key(|&rank| local_ranks[rank]);
    let count = if order.len() == 2 { 1 } else { order.len() };
    (0..count).map(|at| [order[at], order[(at + 1) % order.len()]]).collect()
}

fn every_pair(size: usize) -> Vec<[usize; 2]> {
    (0..size).flat_map(|low| (low + 1..size).map(move |high| [low, high])).collect()
}

/// Splits the chosen links into rounds, in which no rank and no NIC appears twice.
pub fn rounds(links: &[Link], mut chosen: Vec<usize>) -> Vec<Vec<usize>> {
    // In the order of a round-robin tournament, the first round that fits is also the best.
    let last = links.iter().map(|link| link.ends[1].rank).max().unwrap_or(0) | 1;
    chosen.sort_by_key(|&index| {
        let [low, high] = links[index].ends.each_ref().map(|end| end.rank);
        ((low + if high == last { low } else { high }) % last, links[index].rail)
    });
    let mut rounds: Vec<Vec<usize>> = Vec::new();
    // For each rank and NIC, a bit for each round.
    let mut busy: HashMap<Resource, Vec<u64>> = HashMap::new();
    for index in chosen {
        let of_end = |end: &End| [Some(Resource::Rank(end.rank)), end.nic_id.map(Resource::Nic)];
        let needs: Vec<_> = links[index].ends.iter().flat_map(of_end).flatten().collect();
        let known: Vec<_> = needs.iter().filter_map(|need| busy.get(need)).collect();
        let used = |word: usize| known.iter().fold(0u64, |all, bits| all | bits.get(word).unwrap_or(&0));
        let word = (0..).take_while(|&word| used(word) == u64::MAX).count();
        let bit = used(word).trailing_ones() as usize;
        for need in needs {
            let bits = busy.entry(need).or_default();
            bits.resize(bits.len().max(word + 1), 0);
            bits[word] |= 1 << bit;
        }
        let round = 64 * word + bit;
        rounds.resize(rounds.len().max(round + 1), Vec::new());
        rounds[round].push(index);
    }
    rounds
}

#[cfg(test)]
pub mod tests {
    use std::collections::HashSet;

    use super::*;

    pub const ALL: Coverage = Coverage { all_pairs: true, all_rails: true };

    pub fn cluster(hosts: usize, ranks_per_host: usize, nics: i32) -> Vec<RankInfo> {
        let nic = |device| Nic { name: format!("mlx5_{device}"), device: Some(device), ..Nic::default() };
        let info = |rank| {
            let host = format!("node{}", rank / ranks_per_host);
            RankInfo { boot_id: host.clone(), host, nics: (0..nics).map(nic).collect(), problem: None }
        };
        (0..hosts * ranks_per_host).map(info).collect()
    }

    /// Checks that each link is measured once and alone on its ranks and NICs.
    fn count_rounds(links: &[Link]) -> usize {
        let rounds = rounds(links, (0..links.len()).collect());
        let mut all = rounds.concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..links.len()));
        for round in &rounds {
            let (mut ranks, mut nics) = (HashSet::new(), HashSet::new());
            for link in round.iter().map(|&index| &links[index]) {
                assert!(link.ends.iter().all(|end| ranks.insert(end.rank)));
                assert!(link.ends[usize::from(link.loopback)..].iter().all(|end| nics.insert(end.place())));
            }
        }
        rounds.len()
    }

    #[test]
    fn the_ring_crosses_the_fabric_with_every_nic_in_a_few_rounds_at_any_size() {
        for hosts in [2, 3, 32, 129] {
            let links = links(&cluster(hosts, 8, 8), Coverage::default());
            let nics: HashSet<_> = links.iter().flat_map(|link| &link.ends).map(End::place).collect();
            assert_eq!((links.len(), nics.len()), (8 * hosts, 8 * hosts));
            assert!(links.iter().all(|link| !link.loopback) && count_rounds(&links) <= 4, "{hosts}");
        }
    }

    #[test]
    fn all_pairs_take_as_few_rounds_as_a_tournament() {
        for (hosts, rails, rounds) in [(2, 4, 4), (7, 1, 7), (8, 2, 14), (70, 1, 69)] {
            let links = links(&cluster(hosts, 1, rails), ALL);
            assert_eq!(
                (links.len(), count_rounds(&links)),
                (hosts * (hosts - 1) / 2 * rails as usize, rounds)
            );
        }
        count_rounds(&links(&cluster(3, 4, 2), ALL));
    }

    #[test]
    fn a_port_that_is_down_keeps_its_rail_and_one_that_is_down_everywhere_is_none() {
        let mut infos = cluster(2, 1, 3);
        infos[0].nics.rotate_left(1);
        infos[0].nics[2].device = None;
        infos.iter_mut().for_each(|info| info.nics.push(Nic { name: "spare".into(), ..Nic::default() }));
        let links = links(&infos, ALL);
        assert!(links.iter().map(|link| link.state).eq([State::Down, State::Ok, State::Ok]));
        assert!(links.iter().all(|link| link.ends[0].nic == link.ends[1].nic));
    }
}
