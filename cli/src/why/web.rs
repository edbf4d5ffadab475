//! Who waits for whom, as a graph of processes, of hosts that cannot be seen, and of places in the fabric.

use std::collections::HashMap;

use super::complaints::{Complaint, Reason};
use super::graph;
use super::ports::{Blame, Link, Spot};
use super::roster::{NS_PER_MS, Roster, State};

/// Peers notice a death within about this time. Deaths closer than this may have come in any order.
const AT_ONCE_NS: u64 = 500 * NS_PER_MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node<'a> {
    /// Its number is the same in the roster.
    Process,
    Unseen {
        place: usize,
    },
    Unreachable {
        place: usize,
    },
    Fabric(Spot<'a>),
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    PathLost,
    Failed,
    Died,
    Closed,
}

#[derive(Clone, Copy)]
pub struct Ending {
    pub fate: Fate,
    pub time_ns: u64,
}

pub struct Web<'a> {
    pub nodes: Vec<Node<'a>>,
    pub endings: Vec<Option<Ending>>,
    pub edges: Vec<Vec<usize>>,
    /// The complaints against each node.
    pub against: Vec<Vec<&'a Complaint<'a>>>,
    /// The longest-standing complaint behind an edge. An edge from an echo to its first cause has none.
    pub grounds: HashMap<(usize, usize), &'a Complaint<'a>>,
    /// What is wrong for sure, or has been waited for long enough.
    pub suspects: Vec<usize>,
}

impl<'a> Web<'a> {
    pub fn of(roster: &Roster<'a>, complaints: &'a [Complaint<'a>], stuck_ms: u64) -> Self {
        let mut nodes = vec![Node::Process; roster.members.len()];
        let mut endings = vec![None; nodes.len()];
        for complaint in complaints {
            match complaint.reason {
                Reason::PeerDied => note(&mut endings[complaint.peer], Fate::Died, complaint),
                Reason::PeerClosed => note(&mut endings[complaint.peer], Fate::Closed, complaint),
                Reason::PeerFailed => note(&mut endings[complaint.peer], Fate::Failed, complaint),
                Reason::OwnFailure => note(&mut endings[complaint.by], Fate::Failed, complaint),
                _ => {}
            }
        }
        // What has ended waits for nobody, and nothing that came later caused its end.
        let stands = |complaint: &&Complaint| {
            endings[complaint.by].is_none_or(|ending: Ending| {
                !complaint.reason.is_wait() && complaint.since_ns <= ending.time_ns.saturating_add(AT_ONCE_NS)
            })
        };
        let standing: Vec<_> = complaints.iter().filter(stands).collect();
        let links: Vec<_> = standing.iter().map(|complaint| bad_link(roster, &endings, complaint)).collect();
        let blame = Blame::among(links.iter().flatten().copied());

        let mut numbers = HashMap::new();
        let mut number = |node| {
            *numbers.entry(node).or_insert_with(|| {
                nodes.push(node);
                nodes.len() - 1
            })
        };
        let mut target = |complaint: &Complaint, link: Option<Link<'a>>| {
            let peer = &roster[complaint.peer];
            match (link, peer.state) {
                (Some(link), _) => number(Node::Fabric(blame.spot(link))),
                _ if complaint.reason == Reason::OwnFailure => complaint.by,
                _ if endings[complaint.peer].is_some() => complaint.peer,
                (None, State::Unseen) => number(Node::Unseen { place: peer.place }),
                (None, State::Unreachable) => number(Node::Unreachable { place: peer.place }),
                (None, State::Answers | State::Stopped) => complaint.peer,
            }
        };
        let aimed: Vec<_> =
            standing.into_iter().zip(links).map(|(it, link)| (it, target(it, link))).collect();

        endings.resize(nodes.len(), None);
        let (edges, against) = (vec![Vec::new(); nodes.len()], vec![Vec::new(); nodes.len()]);
        // A process that is only slow to answer is no root unless it is waited for.
        let is_stopped = |&member: &usize| {
            roster[member].state == State::Stopped
                && roster[member].silent.is_some_and(|it| it.state == "stopped")
        };
        let suspects = (0..roster.members.len()).filter(is_stopped).collect();
        let mut web = Self { nodes, endings, edges, against, grounds: HashMap::new(), suspects };
        aimed.into_iter().for_each(|(complaint, target)| web.add(complaint, target, stuck_ms));
        web.against.iter_mut().for_each(|against| against.sort_by_key(|complaint| complaint.since_ns));
        web.tie_echoes(roster, complaints);
        web
    }

    fn add(&mut self, complaint: &'a Complaint<'a>, target: usize, stuck_ms: u64) {
        self.against[target].push(complaint);
        if !complaint.reason.is_wait() || complaint.ms >= stuck_ms {
            self.suspects.push(target);
        }
        if complaint.reason == Reason::PathLost && self.nodes[target] != Node::Process {
            note(&mut self.endings[target], Fate::PathLost, complaint);
        }
        let known = self.grounds.entry((complaint.by, target)).or_insert_with(|| {
            self.edges[complaint.by].push(target);
            complaint
        });
        if complaint.ms > known.ms {
            *known = complaint;
        }
    }

    /// One error brings a whole job down, and those that passed it on are often gone. So within a job, a process
    /// that ended after the first ending is put down to it.
    fn tie_echoes(&mut self, roster: &Roster, complaints: &[Complaint]) {
        let mut neighbours = graph::reversed(&self.edges);
        for (neighbours, edges) in neighbours.iter_mut().zip(&self.edges) {
            neighbours.extend(edges);
        }
        let connections = roster.members.iter().enumerate().flat_map(|(by, member)| {
            let sessions = member.status.into_iter().flat_map(|process| &process.sessions);
            sessions.filter_map(move |session| Some((by, roster.find(&session.peer_id, &session.peer)?)))
        });
        for (one, other) in connections.chain(complaints.iter().map(|it| (it.by, it.peer))) {
            neighbours[one].push(other);
            neighbours[other].push(one);
        }
        let mut seen = vec![false; self.nodes.len()];
        for start in 0..self.nodes.len() {
            let job = graph::spread(&neighbours, &[start], &mut seen);
            let ended: Vec<_> =
                job.iter().filter_map(|&(node, _)| Some((node, self.endings[node]?))).collect();
            let Some(&(first, cause)) = ended.iter().min_by_key(|(_, ending)| ending.order()) else {
                continue;
            };
            for (node, ending) in ended {
                let follows =
                    ending.fate != cause.fate || ending.time_ns > cause.time_ns.saturating_add(AT_ONCE_NS);
                if follows && self.nodes[node] == Node::Process {
                    self.edges[node].push(first);
                }
            }
        }
    }
}

impl Ending {
    /// A close arrives at once, so it may overtake the news of the death that caused it.
    pub fn order(self) -> (u64, Fate) {
        (self.time_ns.saturating_add(if self.fate == Fate::Closed { AT_ONCE_NS } else { 0 }), self.fate)
    }
}

fn note(ending: &mut Option<Ending>, fate: Fate, complaint: &Complaint) {
    let known = ending.get_or_insert(Ending { fate, time_ns: complaint.since_ns });
    *known = Ending { fate: known.fate.min(fate), time_ns: known.time_ns.min(complaint.since_ns) };
}

/// A recovery needs both ends. So unless a port is down, a peer that is out of action is the better explanation.
fn bad_link<'a>(roster: &Roster, endings: &[Option<Ending>], complaint: &Complaint<'a>) -> Option<Link<'a>> {
    let is_out = matches!(roster[complaint.peer].state, State::Stopped | State::Unreachable)
        || complaint.reason == Reason::Path && endings[complaint.peer].is_some();
    matches!(complaint.reason, Reason::Path | Reason::PathLost)
        .then(|| Link::of_complaint(roster, complaint))
        .filter(|link| link.is_down() || !is_out)
}
