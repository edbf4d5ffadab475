//! The wait graph: who waits for whom, among processes, hosts that gave no status, and ports or links of the fabric.

use std::collections::HashMap;

use super::graph;
use super::ports::{BadLinks, FaultSite, Link};
use super::process_index::{NS_PER_MS, ProcessIndex, State};
use super::wait_edges::{Reason, WaitEdge};

/// The time within which peers notice a death. Deaths closer than this may have come in any order.
const SIMULTANEOUS_NS: u64 = 500 * NS_PER_MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node<'a> {
    /// A process, at the same position as in the `ProcessIndex`.
    Process,
    Unseen {
        host_id: usize,
    },
    Unreachable {
        host_id: usize,
    },
    Fabric(FaultSite<'a>),
}

/// How a process or a path ended, the most serious first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EndingKind {
    PathLost,
    Failed,
    Died,
    Closed,
}

#[derive(Clone, Copy)]
pub struct Ending {
    pub kind: EndingKind,
    pub time_ns: u64,
}

pub struct WaitGraph<'a> {
    pub nodes: Vec<Node<'a>>,
    pub endings: Vec<Option<Ending>>,
    pub successors: Vec<Vec<usize>>,
    /// The edges that lead to each node, the oldest first.
    pub incoming: Vec<Vec<&'a WaitEdge<'a>>>,
    /// The longest wait from one node to another. A knock-on edge has none.
    pub longest_edge: HashMap<(usize, usize), &'a WaitEdge<'a>>,
    /// The nodes that have surely failed, or have been waited for long enough.
    pub suspects: Vec<usize>,
}

impl<'a> WaitGraph<'a> {
    pub fn of(index: &ProcessIndex<'a>, edges: &'a [WaitEdge<'a>], stuck_ms: u64) -> Self {
        let mut nodes = vec![Node::Process; index.entries.len()];
        let mut endings = vec![None; nodes.len()];
        for edge in edges {
            match edge.reason {
                Reason::PeerDied => record_ending(&mut endings[edge.peer], EndingKind::Died, edge),
                Reason::PeerClosed => record_ending(&mut endings[edge.peer], EndingKind::Closed, edge),
                Reason::PeerFailed => record_ending(&mut endings[edge.peer], EndingKind::Failed, edge),
                Reason::OwnFailure => record_ending(&mut endings[edge.waiter], EndingKind::Failed, edge),
                _ => {}
            }
        }
        // What has ended waits for nobody, and nothing that came later caused its end.
        let is_current = |edge: &&WaitEdge| {
            endings[edge.waiter].is_none_or(|ending: Ending| {
                !edge.reason.is_wait() && edge.since_ns <= ending.time_ns.saturating_add(SIMULTANEOUS_NS)
            })
        };
        let current: Vec<_> = edges.iter().filter(is_current).collect();
        let links: Vec<_> = current.iter().map(|edge| bad_link(index, &endings, edge)).collect();
        let bad_links = BadLinks::new(links.iter().flatten().copied());

        let mut numbers = HashMap::new();
        let mut number = |node| {
            *numbers.entry(node).or_insert_with(|| {
                nodes.push(node);
                nodes.len() - 1
            })
        };
        let mut target = |edge: &WaitEdge, link: Option<Link<'a>>| {
            let peer = &index[edge.peer];
            match (link, peer.state) {
                (Some(link), _) => number(Node::Fabric(bad_links.site(link))),
                _ if edge.reason == Reason::OwnFailure => edge.waiter,
                _ if endings[edge.peer].is_some() => edge.peer,
                (None, State::Unseen) => number(Node::Unseen { host_id: peer.host_id }),
                (None, State::Unreachable) => number(Node::Unreachable { host_id: peer.host_id }),
                (None, State::Responding | State::Stopped) => edge.peer,
            }
        };
        let targeted: Vec<_> =
            current.into_iter().zip(links).map(|(it, link)| (it, target(it, link))).collect();

        endings.resize(nodes.len(), None);
        let (successors, incoming) = (vec![Vec::new(); nodes.len()], vec![Vec::new(); nodes.len()]);
        // A process that is only slow to answer is no root unless it is waited for.
        let is_stopped = |&node: &usize| {
            index[node].state == State::Stopped && index[node].silent.is_some_and(|it| it.state == "stopped")
        };
        let suspects = (0..index.entries.len()).filter(is_stopped).collect();
        let mut waits = Self { nodes, endings, successors, incoming, longest_edge: HashMap::new(), suspects };
        targeted.into_iter().for_each(|(edge, target)| waits.add(edge, target, stuck_ms));
        waits.incoming.iter_mut().for_each(|incoming| incoming.sort_by_key(|edge| edge.since_ns));
        waits.add_knock_on_edges(index, edges);
        waits
    }

    /// Has processes that may wait for each other over NVLink lead to each other, unless they have ended.
    pub fn join(&mut self, processes: &[usize]) {
        let living: Vec<_> = processes.iter().copied().filter(|&node| self.endings[node].is_none()).collect();
        for &node in &living {
            self.successors[node].extend(living.iter().filter(|&&other| other != node));
        }
    }

    fn add(&mut self, edge: &'a WaitEdge<'a>, target: usize, stuck_ms: u64) {
        self.incoming[target].push(edge);
        if !edge.reason.is_wait() || edge.ms >= stuck_ms {
            self.suspects.push(target);
        }
        if edge.reason == Reason::PathLost && self.nodes[target] != Node::Process {
            record_ending(&mut self.endings[target], EndingKind::PathLost, edge);
        }
        let known = self.longest_edge.entry((edge.waiter, target)).or_insert_with(|| {
            self.successors[edge.waiter].push(target);
            edge
        });
        if edge.ms > known.ms {
            *known = edge;
        }
    }

    /// Adds an edge to a job's first ending from each process that ended later. One error brings a whole job down, and
    /// the processes that passed it on are often gone.
    fn add_knock_on_edges(&mut self, index: &ProcessIndex, edges: &[WaitEdge]) {
        let mut neighbours = graph::reversed(&self.successors);
        for (neighbours, successors) in neighbours.iter_mut().zip(&self.successors) {
            neighbours.extend(successors);
        }
        let connections = index.entries.iter().enumerate().flat_map(|(waiter, entry)| {
            let sessions = entry.status.into_iter().flat_map(|process| &process.sessions);
            sessions.filter_map(move |session| Some((waiter, index.peer_of(session)?)))
        });
        for (one, other) in connections.chain(edges.iter().map(|it| (it.waiter, it.peer))) {
            neighbours[one].push(other);
            neighbours[other].push(one);
        }
        let mut seen = vec![false; self.nodes.len()];
        for start in 0..self.nodes.len() {
            let job = graph::breadth_first(&neighbours, &[start], &mut seen);
            let ended: Vec<_> =
                job.iter().filter_map(|&(node, _)| Some((node, self.endings[node]?))).collect();
            let Some(&(first, cause)) = ended.iter().min_by_key(|(_, ending)| ending.order()) else {
                continue;
            };
            for (node, ending) in ended {
                let follows = ending.kind != cause.kind
                    || ending.time_ns > cause.time_ns.saturating_add(SIMULTANEOUS_NS);
                if follows && self.nodes[node] == Node::Process {
                    self.successors[node].push(first);
                }
            }
        }
    }
}

impl Ending {
    /// The key that sorts endings. A close counts as later, since it may overtake the news of the death that caused it.
    pub fn order(self) -> (u64, EndingKind) {
        let delay_ns = if self.kind == EndingKind::Closed { SIMULTANEOUS_NS } else { 0 };
        (self.time_ns.saturating_add(delay_ns), self.kind)
    }
}

fn record_ending(ending: &mut Option<Ending>, kind: EndingKind, edge: &WaitEdge) {
    let known = ending.get_or_insert(Ending { kind, time_ns: edge.since_ns });
    *known = Ending { kind: known.kind.min(kind), time_ns: known.time_ns.min(edge.since_ns) };
}

/// The link to blame for an edge. A recovery needs both ends, so unless a port is down, a peer that is stopped or gone
/// is the better explanation.
fn bad_link<'a>(index: &ProcessIndex, endings: &[Option<Ending>], edge: &WaitEdge<'a>) -> Option<Link<'a>> {
    let is_peer_out = matches!(index[edge.peer].state, State::Stopped | State::Unreachable)
        || edge.reason == Reason::Path && endings[edge.peer].is_some();
    matches!(edge.reason, Reason::Path | Reason::PathLost)
        .then(|| Link::of_edge(index, edge))
        .filter(|link| link.is_down() || !is_peer_out)
}
