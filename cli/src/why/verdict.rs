//! The analysis: from status documents to the roots of what is stuck. It does no I/O and reads no clock.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::Serialize;

use super::complaints::{self, Reason};
use super::roster::{NS_PER_MS, Roster, State, Who};
use super::web::{Fate, Node, Web};
use super::wording::Case;
use super::{graph, slow};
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
    /// Ranks are not looked at in the same instant, so a chain is followed through shorter waits too.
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
    /// The gravest first.
    pub roots: Vec<Root>,
    pub notes: Vec<String>,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dead,
    Unreachable,
    Stopped,
    PathDown,
    Failed,
    ClosedEarly,
    NeverPosted,
    NotSeen,
    Outdated,
    /// After those, since the rings of other rails only seem closed while they wait for a late rank over NVLink.
    Deadlock,
    SlowRail,
}

#[derive(Debug, Serialize)]
pub struct Root {
    pub kind: Kind,
    pub summary: String,
    /// The culprits, or the users of the ports.
    pub processes: Vec<Who>,
    pub ports: Vec<PortName>,
    /// `receive`, `send` or both.
    pub unposted: Vec<&'static str>,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// The nearest to the root first.
    pub held_up: Vec<HeldUp>,
}

#[derive(Debug, Serialize)]
pub struct PortName {
    pub host: String,
    pub nic: String,
}

#[derive(Debug, Serialize)]
pub struct HeldUp {
    #[serde(flatten)]
    pub who: Who,
    /// The peer on the way to the root. Like the time, `None` for an echo and on a slow rail.
    pub behind: Option<Who>,
    pub reason: Reason,
    pub for_ms: Option<u64>,
}

pub fn judge(documents: &[Document], thresholds: Thresholds) -> Verdict {
    let roster = Roster::of(documents, thresholds.stuck_ms);
    let complaints = complaints::gather(&roster, thresholds.followed_ms());
    let web = Web::of(&roster, &complaints, thresholds.stuck_ms);
    let case =
        Case { roster: &roster, web: &web, hosts: documents.iter().map(|it| it.host.as_str()).collect() };

    let mut ends: Vec<_> = graph::dead_ends(&web.edges, &web.suspects)
        .into_iter()
        .map(|group| classify(&case, group, thresholds))
        .collect();
    ends.sort_by_cached_key(|(kind, nodes)| {
        let complaints = nodes.iter().flat_map(|&node| &web.against[node]);
        (*kind, Reverse(complaints.map(|complaint| complaint.ms).max()), nodes[0])
    });
    // Each process goes to the gravest root that it leads to, which also keeps this linear.
    let (waiters, mut taken) = (graph::reversed(&web.edges), vec![false; web.nodes.len()]);
    let mut roots = Vec::new();
    for (kind, nodes) in ends {
        let mut behind = graph::spread(&waiters, &nodes, &mut taken);
        let mut listed: HashSet<_> = behind.iter().map(|&(waiter, _)| waiter).collect();
        let direct = nodes.iter().flat_map(|&node| waiters[node].iter().map(move |&waiter| (waiter, node)));
        behind.splice(0..0, direct.filter(|&(waiter, _)| listed.insert(waiter)).collect::<Vec<_>>());
        behind.retain(|(waiter, target)| waiter != target);
        roots.push(case.root(kind, &nodes, &behind));
    }
    let slow = slow::find(&roster, thresholds.stuck_ms, thresholds.slow_factor);
    roots.extend(slow.iter().map(|(&spot, rails)| case.slow_root(spot, rails)));

    let sessions = || roster.members.iter().filter_map(|member| member.status).flat_map(|it| &it.sessions);
    let seen = roster.members.iter().filter(|member| member.status.is_some() || member.silent.is_some());
    Verdict {
        version: FORMAT_VERSION,
        processes: seen.count(),
        sessions: sessions().count(),
        longest_wait_ms: sessions().map(|session| session.waiting_ms).max().unwrap_or(0),
        roots,
        notes: notes(documents, &roster, &web, thresholds),
    }
}

/// A group of several nodes is a cycle. One that has ended breaks it.
fn classify(case: &Case, mut group: Vec<usize>, thresholds: Thresholds) -> (Kind, Vec<usize>) {
    let Case { roster, web, .. } = case;
    let ended = group.iter().filter_map(|&node| Some((node, web.endings[node]?)));
    let (node, fate) = match ended.min_by_key(|(_, ending)| ending.order()) {
        Some((node, ending)) => (node, Some(ending.fate)),
        None if group.len() == 1 => (group[0], None),
        None => {
            group.sort_by_key(|&member| (roster[member].who.rank, member));
            return (Kind::Deadlock, group);
        }
    };
    // Too early to show a wait of its own, if that began with those for it.
    let is_outdated = || {
        let (Some(oldest), Some(process)) = (web.against[node].first(), roster[node].status) else {
            return false;
        };
        let lasted_ms = process.time_ns.saturating_sub(oldest.since_ns) / NS_PER_MS;
        lasted_ms < thresholds.followed_ms().min(oldest.ms / 2)
    };
    let kind = match (web.nodes[node], fate) {
        (Node::Unseen { .. }, _) => Kind::NotSeen,
        (Node::Unreachable { .. }, _) => Kind::Unreachable,
        (Node::Fabric(_), _) => Kind::PathDown,
        (Node::Process, Some(Fate::Died)) => Kind::Dead,
        (Node::Process, Some(Fate::Closed)) => Kind::ClosedEarly,
        (Node::Process, Some(_)) => Kind::Failed,
        (Node::Process, None) if roster[node].state == State::Stopped => Kind::Stopped,
        (Node::Process, None) if is_outdated() => Kind::Outdated,
        (Node::Process, None) => Kind::NeverPosted,
    };
    (kind, vec![node])
}

fn notes(documents: &[Document], roster: &Roster, web: &Web, thresholds: Thresholds) -> Vec<String> {
    let mut notes = Vec::new();
    let answers = || roster.members.iter().filter(|member| member.state == State::Answers);
    let times = || answers().filter_map(|member| member.status).map(|process| process.time_ns / NS_PER_MS);
    let spread_ms = times().max().unwrap_or(0) - times().min().unwrap_or(0);
    if spread_ms > thresholds.stuck_ms {
        notes.push(format!(
            "The files were taken up to {} apart, or the hosts' clocks differ. The newest word of each process counts.",
            millis(spread_ms)
        ));
    }
    let open = answers().filter_map(|member| member.status).flat_map(|process| &process.sessions);
    let peers = open.filter(|it| it.ended_ns.is_none()).filter_map(|it| roster.find(&it.peer_id, &it.peer));
    let unseen: HashSet<_> =
        peers.filter(|&peer| roster[peer].state == State::Unseen && web.endings[peer].is_none()).collect();
    if let Some(&first) = unseen.iter().min() {
        notes.push(format!(
            "There is no status of {}, such as {:#}. Give every host's `keel status --json` for the whole picture.",
            plural(unseen.len(), "peer"),
            roster[first].who
        ));
    }
    let mute = roster.members.iter().filter(|member| member.state != State::Answers);
    let mut mute =
        mute.filter_map(|member| Some((&member.who, member.silent.filter(|it| it.state != "stopped")?)));
    if let Some((who, silent)) = mute.next() {
        let count = plural(mute.count() + 1, "process");
        notes.push(format!("There was no usable answer from {count}, such as {who:#}: {}.", silent.detail));
    }
    if documents.iter().any(|document| !document.forbidden.is_empty()) {
        notes.push("Some processes belong to other users. Root can see them.".to_owned());
    }
    notes
}
