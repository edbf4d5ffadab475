//! Tells a late rank or a hung GPU from a deadlock, among processes that all seem to wait for each other.
//!
//! It finds the host that is behind in each communicator, and then the ranks on it. `docs/why.md` has the reasoning.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::flows::{Flow, Flows, Stage};
use super::process_index::ProcessIndex;

/// The receives that NCCL's proxy keeps open in a long operation. It posts more as they are filled and consumed.
const WINDOWS: [usize; 2] = [4, 8];

/// What one communicator's rings and trees show of a host.
#[derive(Default)]
struct Part {
    is_blocked: bool,
    has_begun_to_send: bool,
    /// Its proxy has the operation: receives are open, or a window of them is full.
    has_posted: bool,
    /// The connections on which nothing has come, by the host that is to send.
    awaits: HashMap<usize, usize>,
    /// How many of those have no like wait the other way. Each shows that another host is further behind.
    one_sided: usize,
    /// The messages that it has received, less those that it has sent.
    surplus: i128,
    /// The connections that wait for it.
    waiters: usize,
}

struct Collective<'a> {
    flows: Vec<&'a Flow<'a>>,
    parts: BTreeMap<usize, Part>,
    /// Hosts wait for each other in pairs, as a parent and its child do.
    is_tree: bool,
}

pub struct Laggards<'a> {
    index: &'a ProcessIndex<'a>,
    flows: &'a Flows<'a>,
    collectives: BTreeMap<usize, Collective<'a>>,
    /// The flows that begin or end at each host.
    by_host: HashMap<usize, Vec<&'a Flow<'a>>>,
}

impl<'a> Laggards<'a> {
    pub fn new(index: &'a ProcessIndex<'a>, flows: &'a Flows<'a>) -> Self {
        let (mut grouped, mut by_host) = (BTreeMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for flow in &flows.all {
            flow.hosts.iter().for_each(|&host| by_host.entry(host).or_default().push(flow));
            if flow.receives.is_collective {
                grouped.entry(flow.communicator).or_default().push(flow);
            }
        }
        let collectives =
            grouped.into_iter().map(|(number, flows)| (number, Collective::of(flows))).collect();
        Self { index, flows, collectives, by_host }
    }

    /// The culprits among processes whose waits lead only to each other. Each list has the ranks that cannot be told
    /// apart. There is none in a deadlock.
    pub fn among(&self, processes: &[usize]) -> Vec<Vec<usize>> {
        let Some(hosts) =
            processes.iter().map(|&it| self.flows.host_of.get(it).copied()).collect::<Option<BTreeSet<_>>>()
        else {
            return Vec::new();
        };
        let touching = || hosts.iter().flat_map(|&host| self.flows_at(host));
        if let (1, Some(&host)) = (hosts.len(), hosts.first()) {
            let is_collective = touching().any(|flow| flow.receives.is_collective);
            return Vec::from_iter(is_collective.then(|| self.ranks_on(host, self.flows_at(host).collect())));
        }
        let inner = || touching().filter(|flow| flow.hosts.iter().all(|host| hosts.contains(host)));
        let numbers: BTreeSet<_> =
            inner().filter(|it| it.receives.is_collective).map(|it| it.communicator).collect();
        if numbers.is_empty() {
            return self.in_exchanges(inner().collect());
        }
        let mut collectives: Vec<_> = numbers.iter().map(|number| &self.collectives[number]).collect();
        // The others are only queued behind these.
        if collectives.iter().any(|it| it.has_started()) {
            collectives.retain(|it| it.has_started());
        }
        let behind: Vec<_> =
            collectives.iter().map(|it| it.behind(&hosts, |host| self.first_rank(host))).collect();
        // A GPU that has sent in one communicator runs, and so does not hold the other up of its own accord.
        let runs_elsewhere = |host: usize| {
            collectives.iter().zip(&behind).any(|(it, behind)| !behind.contains(&host) && it.has_sent(host))
        };
        let waits = |host: usize| inner().any(|flow| flow.hosts[1] == host && flow.stage != Stage::Blocked);
        let (mut found, mut listed) = (Vec::new(), HashSet::new());
        for (collective, behind) in collectives.iter().zip(&behind) {
            let is_culprit = |&&host: &&usize| {
                !runs_elsewhere(host)
                    && (collective.parts[&host].has_posted || !waits(host))
                    && listed.insert(host)
            };
            let ranks = behind.iter().filter(is_culprit).flat_map(|&host| {
                let flows =
                    self.flows_at(host).filter(|it| it.communicator == collective.flows[0].communicator);
                self.ranks_on(host, flows.collect())
            });
            found.push(ranks.collect::<Vec<_>>());
        }
        found.retain(|ranks| !ranks.is_empty());
        found
    }

    /// Among sends and receives, the ranks that send nothing although a peer has begun an exchange with them.
    fn in_exchanges(&self, flows: Vec<&Flow>) -> Vec<Vec<usize>> {
        let pairs = |is_blocked: bool| {
            let flows = flows.iter().filter(move |flow| (flow.stage == Stage::Blocked) == is_blocked);
            flows.flat_map(|flow| flow.senders.iter().map(|&sender| (sender, flow.receiver)))
        };
        let (blocked, sending): (HashSet<_>, HashSet<_>) = pairs(true).map(|pair| (pair, pair.0)).unzip();
        let owing =
            pairs(false).filter(|&(owes, to)| blocked.contains(&(to, owes)) && !sending.contains(&owes));
        owing.map(|(owes, _)| owes).collect::<BTreeSet<_>>().into_iter().map(|rank| vec![rank]).collect()
    }

    /// The ranks that may be what holds a host up, given the flows at it.
    fn ranks_on(&self, host: usize, flows: Vec<&Flow>) -> Vec<usize> {
        let (inputs, outputs): (Vec<&Flow>, Vec<&Flow>) =
            flows.iter().partition(|flow| flow.hosts[1] == host);
        let senders = |is_wanted: &dyn Fn(&Flow) -> bool| -> BTreeSet<usize> {
            outputs.iter().filter(|flow| is_wanted(flow)).flat_map(|flow| flow.senders.clone()).collect()
        };
        let have_sent = senders(&|flow| flow.stage != Stage::Awaited && flow.receives.is_collective);
        let owing = senders(&|flow| flow.stage == Stage::Awaited);
        let awaits =
            |rank: usize| inputs.iter().any(|flow| flow.receiver == rank && flow.stage != Stage::Blocked);
        let mates = self.flows.hosts[host].iter().copied();
        let is_seen =
            |rank: &usize| flows.iter().any(|flow| flow.receiver == *rank || flow.senders.contains(rank));
        let with_unseen =
            |ranks: BTreeSet<usize>| mates.clone().filter(|it| ranks.contains(it) || !is_seen(it)).collect();

        // In a ring, a rank's first message depends on nobody. With a full window, it may have come and been consumed.
        let is_first_of_ring = |flow: &Flow| {
            let is_same = |input: &&Flow| {
                input.stage == Stage::Begun
                    && input.open.saturating_add(input.receives.done_since_post) == flow.open
            };
            flow.stage == Stage::Awaited
                && flow.is_exact
                && !WINDOWS.contains(&flow.open)
                && inputs.iter().any(is_same)
        };
        let never_began = senders(&is_first_of_ring);
        if !never_began.is_empty() {
            return never_began.into_iter().collect();
        }
        // The most input lies before the GPU that takes none.
        let backlog = |flow: &Flow| {
            let begun = (flow.stage == Stage::Begun).then_some(flow.receives.done_since_post);
            (begun.is_none(), !have_sent.contains(&flow.receiver), !awaits(flow.receiver), begun)
        };
        let holding = || inputs.iter().filter(|flow| flow.stage != Stage::Awaited);
        if let Some(most @ (is_blocked, ..)) = holding().map(|flow| backlog(flow)).max() {
            let ranks: BTreeSet<_> =
                holding().filter(|flow| backlog(flow) == most).map(|it| it.receiver).collect();
            return if is_blocked { ranks.into_iter().collect() } else { with_unseen(ranks) };
        }
        let not_called: Vec<_> = owing.iter().copied().filter(|&rank| !awaits(rank)).collect();
        if (1..owing.len()).contains(&not_called.len()) {
            return not_called;
        }
        let silent: Vec<_> = match owing.is_empty() {
            true => mates.clone().filter(|rank| !have_sent.contains(rank)).collect(),
            false => with_unseen(owing),
        };
        if silent.is_empty() { mates.collect() } else { silent }
    }

    fn flows_at(&self, host: usize) -> impl Iterator<Item = &'a Flow<'a>> {
        self.by_host.get(&host).into_iter().flatten().copied()
    }

    fn first_rank(&self, host: usize) -> Option<u32> {
        let tags =
            self.flows_at(host).filter(|flow| flow.hosts[0] == host).flat_map(|flow| &flow.receives.tags);
        let in_communicator = tags.filter_map(|&tag| u32::try_from(tag).ok()).min();
        in_communicator.or_else(|| self.index[self.flows.hosts[host][0]].who.rank)
    }
}

impl<'a> Collective<'a> {
    fn of(flows: Vec<&'a Flow<'a>>) -> Self {
        let mut parts = BTreeMap::<_, Part>::new();
        for flow in &flows {
            let done = flow.receives.done_since_post;
            let surplus = if flow.stage == Stage::Begun { done as i128 } else { 0 };
            let sender = parts.entry(flow.hosts[0]).or_default();
            sender.is_blocked |= flow.stage == Stage::Blocked;
            sender.has_begun_to_send |= flow.stage == Stage::Begun;
            sender.waiters += usize::from(flow.stage != Stage::Blocked);
            sender.surplus -= surplus;
            let receiver = parts.entry(flow.hosts[1]).or_default();
            receiver.has_posted |= flow.stage != Stage::Blocked || done >= WINDOWS[0];
            receiver.surplus += surplus;
            if flow.stage == Stage::Awaited {
                *receiver.awaits.entry(flow.hosts[0]).or_default() += 1;
            }
        }
        let back = |own: usize, peer: &usize| parts[peer].awaits.get(&own).copied().unwrap_or(0);
        let is_tree = parts.iter().any(|(&own, part)| part.awaits.keys().any(|peer| back(own, peer) > 0));
        let one_sided = |(&own, part): (&usize, &Part)| {
            part.awaits.iter().map(|(peer, count)| count.saturating_sub(back(own, peer))).sum()
        };
        let counts: Vec<usize> = parts.iter().map(one_sided).collect();
        parts.values_mut().zip(counts).for_each(|(part, count)| part.one_sided = count);
        Self { flows, parts, is_tree }
    }

    fn has_sent(&self, host: usize) -> bool {
        let part = self.parts.get(&host);
        part.is_some_and(|part| {
            part.is_blocked || part.has_begun_to_send || self.is_tree && part.one_sided > 0
        })
    }

    fn has_started(&self) -> bool {
        self.parts.keys().any(|&host| self.has_sent(host))
    }

    /// Those of `hosts` that are furthest behind.
    fn behind(&self, hosts: &BTreeSet<usize>, first_rank: impl Fn(usize) -> Option<u32>) -> BTreeSet<usize> {
        let blocking: HashSet<_> =
            self.flows.iter().filter(|flow| flow.stage == Stage::Blocked).map(|flow| flow.hosts[1]).collect();
        let candidates = || {
            let parts = self.parts.iter().filter(|(host, part)| hosts.contains(host) && !part.is_blocked);
            parts.filter(|(host, part)| part.waiters > 0 || blocking.contains(host))
        };
        let progress =
            |part: &Part| (part.one_sided, Reverse(part.surplus), part.awaits.len(), Reverse(part.waiters));
        let least = candidates().map(|(_, part)| progress(part)).min();
        let mut behind: BTreeSet<_> =
            candidates().filter(|(_, part)| Some(progress(part)) == least).map(|(&host, _)| host).collect();
        // A tree's root looks like a leaf that has not sent. The first host is the root of the tree that is used first.
        if let Some(root) = behind.iter().copied().min_by_key(|&host| first_rank(host))
            && self.is_tree
            && behind.len() > 1
        {
            behind.remove(&root);
        }
        behind
    }
}
