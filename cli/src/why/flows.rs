//! The stuck connections, by the GPUs at their ends and by communicator.
//!
//! NCCL's proxy posts receives before its kernel runs, and sends for other GPUs of its host (PXN). So who waits for
//! whom on the network does not yet say whose GPU is behind.

use std::collections::{HashMap, HashSet};

use keel::observe::status::Receives;

use super::graph;
use super::process_index::{ProcessIndex, State};
use crate::describe::is_sender;
use crate::document::Connection;

/// The share of time below which a rail has been idle for some seconds.
const IDLE_SHARE: f32 = 0.2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Receives are open, and nothing has come since they were posted.
    Awaited,
    /// Some of them have been filled, so the sender's GPU has run.
    Begun,
    /// The sender has data, and there is no receive for it.
    Blocked,
}

/// A connection that has long stood still, and whose ends both answer.
pub struct Flow<'a> {
    pub stage: Stage,
    /// The processes whose GPUs send, or are awaited. Unless that `is_exact`, only the one that holds the connection.
    pub senders: Vec<usize>,
    pub is_exact: bool,
    pub receiver: usize,
    /// The sender's and the receiver's, as in [`Flows::hosts`].
    pub hosts: [usize; 2],
    pub communicator: usize,
    pub open: usize,
    pub receives: &'a Receives,
}

pub struct Flows<'a> {
    pub all: Vec<Flow<'a>>,
    /// Each process's host, as a position in `hosts`.
    pub host_of: Vec<usize>,
    /// The processes that reach each other over NVLink or shared memory, where Keel sees no wait.
    pub hosts: Vec<Vec<usize>>,
    /// Positions in `all`, by the receiver and its id for the connection.
    by_receiver: HashMap<(usize, u64), usize>,
}

/// Both ends of a connection: the sender's first.
struct Pair<'a> {
    processes: [usize; 2],
    ends: [&'a Connection; 2],
    receives: &'a Receives,
}

impl<'a> Flows<'a> {
    /// Waits shorter than `min_ms` are normal.
    pub fn of(index: &ProcessIndex<'a>, min_ms: u64) -> Self {
        let pairs = pairs(index);
        let (host_of, hosts) = hosts(index, &pairs, min_ms);
        let communicators = communicators(index, &pairs, &host_of);
        let ranked = |pair: &Pair, tag: i32| {
            let mates = &hosts[host_of[pair.processes[0]]];
            mates
                .iter()
                .copied()
                .find(|&mate| index[mate].who.rank.is_some_and(|rank| u32::try_from(tag) == Ok(rank)))
        };
        // A tag is a rank in its communicator, which need not be the launcher's.
        let renumbered: HashSet<_> = (pairs.iter().zip(&communicators))
            .filter(|(pair, _)| pair.receives.tags.iter().any(|&tag| ranked(pair, tag).is_none()))
            .map(|(_, communicator)| communicator)
            .collect();
        let (mut all, mut by_receiver) = (Vec::new(), HashMap::new());
        for (pair @ &Pair { processes: [proxy, receiver], ends, receives }, communicator) in
            pairs.iter().zip(&communicators)
        {
            let waits =
                |end: &Connection, what| end.waiting_ms >= min_ms && end.waiting_for.as_deref() == Some(what);
            let (stage, tags) = match receives.done_since_post {
                0 if waits(ends[1], "data") => (Stage::Awaited, &receives.awaited_tags),
                _ if waits(ends[1], "data") => (Stage::Begun, &receives.awaited_tags),
                _ if waits(ends[0], "credit") => (Stage::Blocked, &receives.tags),
                _ => continue,
            };
            let is_exact = !renumbered.contains(communicator) && !tags.is_empty();
            let senders = match is_exact {
                true => tags.iter().filter_map(|&tag| ranked(pair, tag)).collect(),
                false => vec![proxy],
            };
            let (hosts, open) = (pair.processes.map(|process| host_of[process]), ends[1].open_requests);
            by_receiver.insert((receiver, ends[1].id), all.len());
            all.push(Flow {
                stage,
                senders,
                is_exact,
                receiver,
                hosts,
                communicator: *communicator,
                open,
                receives,
            });
        }
        Self { all, host_of, hosts, by_receiver }
    }

    pub fn at(&self, receiver: usize, session: &Connection) -> Option<&Flow<'a>> {
        self.by_receiver.get(&(receiver, session.id)).map(|&at| &self.all[at])
    }

    /// The hosts at which a ring or a tree stands still.
    pub fn in_collectives(&self) -> impl Iterator<Item = &[usize]> {
        let flows = self.all.iter().filter(|flow| flow.receives.is_collective);
        let mut hosts: Vec<_> = flows.flat_map(|flow| flow.hosts).collect();
        hosts.sort_unstable();
        hosts.dedup();
        hosts.into_iter().map(|host| &self.hosts[host][..])
    }
}

fn running<'a>(index: &ProcessIndex<'a>, process: usize) -> impl Iterator<Item = &'a Connection> + use<'a> {
    let status = index[process].status.filter(|_| index[process].state == State::Responding);
    status.into_iter().flat_map(|status| &status.sessions).filter(|session| session.state == "running")
}

fn pairs<'a>(index: &ProcessIndex<'a>) -> Vec<Pair<'a>> {
    let ends = || (0..index.entries.len()).flat_map(|own| running(index, own).map(move |it| (own, it)));
    let senders: HashMap<_, _> =
        ends().filter(|(_, end)| is_sender(end)).map(|(own, end)| ((own, end.number), end)).collect();
    let pair = |(receiver, end): (usize, &'a Connection)| {
        let (receives, sender) = (end.receives.as_ref()?, index.peer_of(end)?);
        Some(Pair {
            processes: [sender, receiver],
            ends: [senders.get(&(sender, end.number))?, end],
            receives,
        })
    };
    ends().filter_map(pair).collect()
}

/// Each process's host, and each host's processes.
fn hosts(index: &ProcessIndex, pairs: &[Pair], min_ms: u64) -> (Vec<usize>, Vec<Vec<usize>>) {
    let is_moving = |process| {
        running(index, process).any(|session| {
            session.waiting_for.is_some() && session.waiting_ms < min_ms / 4
                || session.rails.iter().any(|rail| rail.busy_share >= IDLE_SHARE)
        }) && running(index, process).all(|session| session.waiting_ms < min_ms)
    };
    let keys: Vec<_> = (index.entries.iter().enumerate())
        .map(|(process, entry)| {
            let status =
                entry.status.filter(|it| entry.state == State::Responding && !it.host_id.is_empty())?;
            (!is_moving(process)).then_some((&status.host_id, &status.job))
        })
        .collect();
    // Processes that reach each other through Keel, or have the same rank, are not such neighbours.
    let ends = pairs.iter().map(|pair| pair.processes.map(|process| keys[process]));
    let mut split: HashSet<_> = ends.filter(|[one, other]| one == other).map(|[key, _]| key).collect();
    let mut ranks = HashSet::new();
    for (entry, &key) in index.entries.iter().zip(&keys) {
        split.extend(entry.who.rank.filter(|&rank| !ranks.insert((key, rank))).map(|_| key));
    }
    let (mut host_of, mut hosts, mut numbers) = (Vec::new(), Vec::<Vec<_>>::new(), HashMap::new());
    for (process, key) in keys.into_iter().enumerate() {
        let key = key.filter(|_| !split.contains(&key));
        let host = key.map_or(hosts.len(), |key| *numbers.entry(key).or_insert(hosts.len()));
        hosts.resize(hosts.len().max(host + 1), Vec::new());
        hosts[host].push(process);
        host_of.push(host);
    }
    (host_of, hosts)
}

/// A number for each pair's communicator. The processes of a host are taken to have made theirs in the same order.
fn communicators(index: &ProcessIndex, pairs: &[Pair], host_of: &[usize]) -> Vec<usize> {
    let (mut numbers, mut by_thread) = (HashMap::new(), HashMap::new());
    for (process, &host) in host_of.iter().enumerate() {
        let mut sessions: Vec<_> = running(index, process).collect();
        sessions.sort_by_key(|session| session.id);
        let mut seen = HashSet::new();
        let threads =
            sessions.iter().map(|session| session.proxy_thread).filter(|&thread| seen.insert(thread));
        for (ordinal, thread) in threads.enumerate() {
            let next = numbers.len();
            by_thread.insert((process, thread), *numbers.entry((host, ordinal)).or_insert(next));
        }
    }
    let ends = |pair: &Pair| [0, 1].map(|end| by_thread[&(pair.processes[end], pair.ends[end].proxy_thread)]);
    let components = graph::components(numbers.len(), pairs.iter().map(ends));
    pairs.iter().map(|pair| components[ends(pair)[0]]).collect()
}
