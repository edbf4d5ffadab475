//! Finds the fewest NICs, ranks, hosts or rails that explain the bad links.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::link::{End, Link, State};
use super::results::{Kind, Outlier};
use crate::units::plural;

/// A NIC, rank, host or rail, by its number or name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suspect<'a> {
    kind: Kind,
    number: usize,
    host: &'a str,
}

impl Suspect<'_> {
    fn numbered(kind: Kind, number: usize) -> Self {
        Self { kind, number, host: "" }
    }
}

fn suspects_at(end: &End) -> impl Iterator<Item = Suspect<'_>> {
    let nic = end.nic_id.map(|id| Suspect::numbered(Kind::Nic, id));
    let host = Suspect { kind: Kind::Host, number: 0, host: &end.host };
    nic.into_iter().chain([Suspect::numbered(Kind::Rank, end.rank), host])
}

pub fn outliers(links: &[Link]) -> Vec<Outlier> {
    let mut outliers = unusable_ends(links);
    let mut unexplained: BTreeSet<_> =
        (0..links.len()).filter(|&index| !matches!(links[index].state, State::Ok | State::Down)).collect();

    // A loopback link crosses no cable, so it counts only if there is no other kind.
    let has_cables = links.iter().any(|link| !link.loopback);
    let mut links_of: BTreeMap<Suspect, BTreeSet<usize>> = BTreeMap::new();
    for (index, link) in links.iter().enumerate() {
        if link.state != State::Down && link.loopback != has_cables {
            let rail = Suspect::numbered(Kind::Rail, link.rail);
            for suspect in link.ends.iter().flat_map(suspects_at).chain([rail]) {
                links_of.entry(suspect).or_default().insert(index);
            }
        }
    }
    let is_ok = |index: &&usize| links[**index].state == State::Ok;
    let has_ok_link = |suspect: &Suspect| links_of[suspect].iter().any(|index| is_ok(&index));
    let healthy: BTreeSet<_> = links_of.keys().copied().filter(has_ok_link).collect();
    links_of.retain(|&suspect, own| {
        4 * own.iter().filter(is_ok).count() <= own.len() && stands_out(suspect, own, links, &healthy)
    });

    loop {
        let scores =
            links_of.iter().map(|(suspect, own)| (own.intersection(&unexplained).count(), Reverse(suspect)));
        let Some((2.., Reverse(&suspect))) = scores.max() else { break };
        let own = &links_of[&suspect];
        let bad: Vec<_> = own.intersection(&unexplained).copied().collect();
        unexplained.retain(|index| !own.contains(index));
        let example = &links[bad[0]];
        let states: BTreeSet<_> = bad.iter().map(|&index| links[index].state.word()).collect();
        let (states, why) = (Vec::from_iter(states).join(" or "), example.why());
        let detail =
            format!("{} of its {} links are {states}. For {}: {why}", bad.len(), own.len(), example.name());
        outliers.push(Outlier { kind: suspect.kind, name: name(suspect, example), detail, links: bad });
    }
    outliers.extend(unexplained.into_iter().map(|index| {
        let link = &links[index];
        let detail = format!("{}: {}", link.state.word(), link.why());
        Outlier { kind: Kind::Link, name: link.name(), detail, links: vec![index] }
    }));
    outliers
}

/// Whether a suspect is bad with two partners or more, of which one works elsewhere. With one, either may be at fault.
fn stands_out(suspect: Suspect, own: &BTreeSet<usize>, links: &[Link], healthy: &BTreeSet<Suspect>) -> bool {
    if suspect.kind == Kind::Rail {
        return healthy.iter().any(|other| other.kind == Kind::Rail && *other != suspect);
    }
    let bad = own.iter().map(|&index| &links[index]).filter(|link| link.state != State::Ok);
    let involved = bad.flat_map(|link| &link.ends).flat_map(suspects_at);
    let partners: BTreeSet<_> =
        involved.filter(|other| other.kind == suspect.kind && *other != suspect).collect();
    partners.len() >= 2 && !partners.is_disjoint(healthy)
}

fn name(suspect: Suspect, link: &Link) -> String {
    let end = &link.ends[usize::from(!suspects_at(&link.ends[0]).any(|other| other == suspect))];
    match suspect.kind {
        Kind::Nic => end.place(),
        Kind::Rank => format!("rank {} ({})", end.rank, end.host),
        Kind::Host => end.host.clone(),
        Kind::Rail | Kind::Link => format!("rail {}", link.rail),
    }
}

/// The NICs that are down and the ranks that have none, each with the links that could not be measured.
fn unusable_ends(links: &[Link]) -> Vec<Outlier> {
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, link) in links.iter().enumerate().filter(|(_, link)| link.state == State::Down) {
        let end = &link.ends[usize::from(link.ends[0].device.is_some())];
        let who = if end.nic.is_some() { (Kind::Nic, end.place()) } else { (Kind::Rank, end.name()) };
        groups.entry((who, link.why())).or_default().push(index);
    }
    let outlier = |(((kind, name), cause), links): (((Kind, String), &str), Vec<usize>)| {
        let detail = format!("{} could not be measured: {cause}", plural(links.len(), "link"));
        Outlier { kind, name, detail, links }
    };
    groups.into_iter().map(outlier).collect()
}

#[cfg(test)]
mod tests {
    use super::super::plan::tests::{ALL, cluster};
    use super::super::plan::{self, Coverage};
    use super::*;

    /// The outliers among four hosts with two rails.
    fn named(
        coverage: Coverage,
        ranks_per_host: usize,
        is_slow: impl Fn(&Link, &End) -> bool,
    ) -> Vec<String> {
        let mut links = plan::links(&cluster(4, ranks_per_host, 2), coverage);
        for link in &mut links {
            if !link.loopback && link.ends.iter().any(|end| is_slow(link, end)) {
                link.state = State::Slow;
            }
        }
        outliers(&links).into_iter().map(|outlier| format!("{:?} {}", outlier.kind, outlier.name)).collect()
    }

    #[test]
    fn the_narrowest_thing_that_the_bad_links_share_is_named() {
        for (coverage, ranks) in [(Coverage::default(), 2), (ALL, 1), (ALL, 2)] {
            assert_eq!(named(coverage, ranks, |_, end| end.place() == "node2 mlx5_1"), ["Nic node2 mlx5_1"]);
        }
        assert_eq!(named(ALL, 2, |_, end| end.rank == 3), ["Rank rank 3 (node1)"]);
        assert_eq!(named(ALL, 2, |_, end| end.host == "node3"), ["Host node3"]);
        assert_eq!(named(ALL, 1, |link, _| link.rail == 1), ["Rail rail 1"]);
        assert!(named(ALL, 2, |_, _| false).is_empty());
    }

    #[test]
    fn a_lone_link_is_named_beside_a_nic_and_nobody_is_when_all_are_bad() {
        let is_lone = |link: &Link| link.rail == 0 && link.ends[1].rank == 1;
        let found = named(ALL, 1, |link, end| is_lone(link) || end.place() == "node2 mlx5_1");
        assert_eq!(found, ["Nic node2 mlx5_1", "Link rank 0 (node0 mlx5_0) <-> rank 1 (node1 mlx5_0)"]);
        assert!(named(ALL, 1, |_, _| true).iter().all(|name| name.starts_with("Link")));
    }
}
