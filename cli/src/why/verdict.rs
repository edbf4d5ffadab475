//! The analysis: from status documents to the roots of what is stuck. It does no I/O and reads no clock.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::Serialize;

use super::explain::Explainer;
use super::flows::Flows;
use super::laggards::Laggards;
use super::process_index::{NS_PER_MS, ProcessIndex, State};
use super::root::{Kind, Root};
use super::wait_graph::{EndingKind, Node, WaitGraph};
use super::{degraded, graph, slow, wait_edges};
use crate::describe;
use crate::document::Document;
use crate::units::{millis, plural};

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy)]
pub struct Thresholds {
    /// A wait this long is stuck.
    pub stuck_ms: u64,
    pub slow_factor: f64,
}

impl Thresholds {
    /// The shortest wait that a chain is followed through. It is below `stuck_ms`, as ranks are not sampled at once.
    pub fn followed_ms(self) -> u64 {
        self.stuck_ms / 2
    }
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    version: u32,
    pub processes: usize,
    pub sessions: usize,
    pub longest_wait_ms: u64,
    /// The most serious first.
    pub roots: Vec<Root>,
    pub notes: Vec<String>,
}

pub fn judge(documents: &[Document], thresholds: Thresholds) -> Verdict {
    let index = ProcessIndex::of(documents, thresholds.stuck_ms);
    let flows = Flows::of(&index, thresholds.followed_ms());
    let edges = wait_edges::collect(&index, &flows, thresholds.followed_ms());
    let mut waits = WaitGraph::of(&index, &edges, thresholds.stuck_ms);
    flows.in_collectives().for_each(|host| waits.join(host));
    let laggards = Laggards::new(&index, &flows);
    let hosts = documents.iter().map(|it| it.host.as_str()).collect();
    let explainer = Explainer { index: &index, waits: &waits, flows: &flows, hosts };

    let mut ends: Vec<_> = graph::sink_components(&waits.successors, &waits.suspects)
        .into_iter()
        .map(|group| classify(&explainer, group, thresholds))
        .flat_map(|(kind, nodes)| {
            let culprits = if kind == Kind::Deadlock { laggards.among(&nodes) } else { Vec::new() };
            let late = |ranks: Vec<usize>| match ranks.len() {
                1 => classify(&explainer, ranks, thresholds),
                _ => (Kind::NeverPosted, ranks),
            };
            if culprits.is_empty() { vec![(kind, nodes)] } else { culprits.into_iter().map(late).collect() }
        })
        .collect();
    ends.sort_by_cached_key(|(kind, nodes)| {
        let edges = nodes.iter().flat_map(|&node| &waits.incoming[node]);
        (*kind, Reverse(edges.map(|edge| edge.ms).max()), nodes[0])
    });
    // Each process goes to the most serious root that it leads to, which also keeps this linear.
    let (waiters, mut taken) = (graph::reversed(&waits.successors), vec![false; waits.nodes.len()]);
    let mut roots = Vec::new();
    for (kind, nodes) in ends {
        let mut behind = graph::breadth_first(&waiters, &nodes, &mut taken);
        let mut listed: HashSet<_> = behind.iter().map(|&(waiter, _)| waiter).collect();
        let direct = nodes.iter().flat_map(|&node| waiters[node].iter().map(move |&waiter| (waiter, node)));
        behind.splice(0..0, direct.filter(|&(waiter, _)| listed.insert(waiter)).collect::<Vec<_>>());
        let culprits: HashSet<_> = nodes.iter().collect();
        behind.retain(|(waiter, _)| !culprits.contains(waiter));
        roots.push(explainer.root(kind, &nodes, &behind));
    }
    let slow = slow::find(&index, thresholds.stuck_ms, thresholds.slow_factor);
    roots.extend(slow.iter().map(|(&site, rails)| explainer.slow_root(site, rails)));
    // A port that stops the job is named already.
    let down: HashSet<_> = (waits.nodes.iter())
        .flat_map(|node| if let Node::Fabric(site) = node { site.ports() } else { Vec::new() })
        .collect();
    let mut degraded = degraded::find(&index);
    degraded.retain(|site, _| roots.is_empty() || !site.ports().iter().any(|port| down.contains(port)));
    roots.extend(degraded.iter().map(|(&site, trouble)| explainer.degraded_root(site, trouble)));

    let sessions = || index.entries.iter().filter_map(|entry| entry.status).flat_map(|it| &it.sessions);
    let seen = index.entries.iter().filter(|entry| entry.status.is_some() || entry.silent.is_some());
    Verdict {
        version: FORMAT_VERSION,
        processes: seen.count(),
        sessions: sessions().count(),
        longest_wait_ms: sessions().map(|session| session.waiting_ms).max().unwrap_or(0),
        roots,
        notes: notes(documents, &index, &waits, thresholds),
    }
}

/// The kind of root that a sink component is, and its nodes. Several nodes are a deadlock, unless one has ended.
fn classify(explainer: &Explainer, mut group: Vec<usize>, thresholds: Thresholds) -> (Kind, Vec<usize>) {
    let Explainer { index, waits, .. } = explainer;
    let ended = group.iter().filter_map(|&node| Some((node, waits.endings[node]?)));
    let (node, kind) = match ended.min_by_key(|(_, ending)| ending.order()) {
        Some((node, ending)) => (node, Some(ending.kind)),
        None if group.len() == 1 => (group[0], None),
        None => {
            group.sort_by_key(|&node| (index[node].who.rank, node));
            return (Kind::Deadlock, group);
        }
    };
    // Its status is too old to show a wait of its own that began when the others' did.
    let is_outdated = || {
        let (Some(oldest), Some(process)) = (waits.incoming[node].first(), index[node].status) else {
            return false;
        };
        let lasted_ms = process.time_ns.saturating_sub(oldest.since_ns) / NS_PER_MS;
        lasted_ms < thresholds.followed_ms().min(oldest.ms / 2)
    };
    let kind = match (waits.nodes[node], kind) {
        (Node::Unseen { .. }, _) => Kind::NotSeen,
        (Node::Unreachable { .. }, _) => Kind::Unreachable,
        (Node::Fabric(_), _) => Kind::PathDown,
        (Node::Process, Some(EndingKind::Died)) => Kind::Dead,
        (Node::Process, Some(EndingKind::Closed)) => Kind::ClosedEarly,
        (Node::Process, Some(_)) => Kind::Failed,
        (Node::Process, None) if index[node].state == State::Stopped => Kind::Stopped,
        (Node::Process, None) if is_outdated() => Kind::Outdated,
        (Node::Process, None) => Kind::NeverPosted,
    };
    (kind, vec![node])
}

fn notes(
    documents: &[Document],
    index: &ProcessIndex,
    waits: &WaitGraph,
    thresholds: Thresholds,
) -> Vec<String> {
    let mut notes = Vec::new();
    let answers = || index.entries.iter().filter(|entry| entry.state == State::Responding);
    let times = || answers().filter_map(|entry| entry.status).map(|process| process.time_ns / NS_PER_MS);
    let spread_ms = times().max().unwrap_or(0) - times().min().unwrap_or(0);
    if spread_ms > thresholds.stuck_ms {
        notes.push(format!(
            "The files were taken up to {} apart, or the hosts' clocks differ. The newest report of each process counts.",
            millis(spread_ms)
        ));
    }
    let open = answers().filter_map(|entry| entry.status).flat_map(|process| &process.sessions);
    let peers = open.filter(|it| it.ended_ns.is_none()).filter_map(|it| index.peer_of(it));
    let unseen: HashSet<_> =
        peers.filter(|&peer| index[peer].state == State::Unseen && waits.endings[peer].is_none()).collect();
    if let Some(&first) = unseen.iter().min() {
        notes.push(format!(
            "There is no status of {}, such as {:#}. Give every host's `keel status --json` for the whole picture.",
            plural(unseen.len(), "peer"),
            index[first].who
        ));
    }
    let sessions = || answers().filter_map(|entry| entry.status).flat_map(|process| &process.sessions);
    let latest = sessions().filter(|it| describe::is_sender(it)).max_by_key(|it| it.routes.last_ns);
    if let Some((changes, latest)) = describe::route_changes(sessions()).zip(latest) {
        let pairs: Vec<_> =
            latest.rails.iter().map(|rail| format!("{} to {}", rail.nic, rail.peer_nic)).collect();
        let peer =
            index.peer_of(latest).map_or_else(String::new, |peer| format!(" of {:#}", index[peer].who));
        notes.push(format!(
            "Connections have {changes}. The latest goes from {}{peer}. Check the spines and uplinks.",
            pairs.join(" and ")
        ));
    }
    let unresponsive = index.entries.iter().filter(|entry| entry.state != State::Responding);
    let mut unresponsive =
        unresponsive.filter_map(|entry| Some((&entry.who, entry.silent.filter(|it| it.state != "stopped")?)));
    if let Some((who, silent)) = unresponsive.next() {
        let count = plural(unresponsive.count() + 1, "process");
        notes.push(format!("There was no usable answer from {count}, such as {who:#}: {}.", silent.detail));
    }
    if documents.iter().any(|document| !document.forbidden.is_empty()) {
        notes.push("Some processes belong to other users. Root can see them.".to_owned());
    }
    notes
}
