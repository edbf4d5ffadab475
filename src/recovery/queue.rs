//! Which job gets a thread next. `session/pool.rs` has the threads.
//!
//! Jobs run in the order of their [`Rank`]. One that makes a call that can block holds [`Share`]s, so that one NIC or
//! host can take only some of the threads. A job that has blocked no longer counts against the number that may run.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::timers::JOB_BLOCKED_AFTER;
use crate::path::routes::Route;
use crate::path::{HostId, Priority};

/// Jobs that have not blocked. Verbs calls mostly wait for firmware, so this may exceed the cores. It is more than one
/// NIC or host may have, so a slow one leaves room too.
const MAX_ACTIVE: usize = 18;
/// Those of them that hold no share, and so only compute.
const MAX_COMPUTING: usize = 4;
/// With those that have. It is more than a sick NIC and a sick host can hold together.
const MAX_RUNNING: usize = 95;

/// Orders the jobs of one [`Priority`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Many sessions may be waiting for its result.
    Probe,
    UnderWay,
    Cleanup,
    Beginning,
}

/// The least goes first. So a move that has begun ends before the next begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Priority,
    pub stage: Stage,
    pub since: Instant,
}

impl Rank {
    /// The better priority, stage and age of the two.
    pub fn or(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self {
            priority: self.priority.min(other.priority),
            stage: self.stage.min(other.stage),
            since: self.since.min(other.since),
        }
    }
}

/// A group of jobs that together get only some of the threads. A number is a local NIC's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Share {
    Nic(u8),
    Host(HostId),
    NicAndHost(u8, HostId),
    /// Creating probe QPs. The next six are for connecting them.
    NewProbes(u8),
    ProbesOnNic(u8),
    ProbesToHost(HostId),
    /// Each of a silent NIC's standby pairs blocks too. These two keep room for the host's other pairs.
    ProbesOnNicToHost(u8, HostId),
    ProbesToAddress(([u8; 16], u16)),
    /// One at a time, since the first to block answers for the rest.
    ProbesOfRoute(Route),
    /// Of addresses that did not resolve last time.
    UnresolvedProbes,
    Cleanup(u8),
}

pub type Shares = SmallVec<[Share; 3]>;

impl Share {
    /// For calls on a session's data QPs and memory.
    pub fn of_qps(nics: impl IntoIterator<Item = u8>, host: HostId) -> Shares {
        let of_nics = nics.into_iter().flat_map(|nic| [Self::NicAndHost(nic, host), Self::Nic(nic)]);
        of_nics.chain([Self::Host(host)]).collect()
    }

    /// For connecting a probe QP.
    pub fn of_probe(route: Route, host: HostId, is_unresolved: bool) -> Shares {
        let mut shares = Shares::from_slice(&[Self::ProbesOfRoute(route)]);
        match is_unresolved {
            true => shares.push(Self::UnresolvedProbes),
            false => shares.extend([
                Self::ProbesOnNic(route.nic),
                Self::ProbesToHost(host),
                Self::ProbesOnNicToHost(route.nic, host),
                Self::ProbesToAddress(route.destination()),
            ]),
        }
        shares
    }

    fn limit(self) -> usize {
        match self {
            // Those of more than three hosts, which is how many it takes to show that the NIC is at fault.
            Self::ProbesOnNic(_) => 24,
            Self::Nic(_) | Self::Host(_) | Self::ProbesToHost(_) => 14,
            Self::NewProbes(_) | Self::UnresolvedProbes => 8,
            Self::NicAndHost(..) | Self::Cleanup(_) => 6,
            Self::ProbesOnNicToHost(..) | Self::ProbesToAddress(_) => 4,
            Self::ProbesOfRoute(_) => 1,
        }
    }
}

/// What a job of this priority may use of a limit. Background work leaves room for a failover.
fn allowance(limit: usize, priority: Priority) -> usize {
    if priority == Priority::Background { (2 * limit).div_ceil(3) } else { limit }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum JobId {
    /// A session's task, by the session's id.
    Session(u64),
    /// A call that is made apart from any task.
    Call(u64),
}

pub struct Queue<J> {
    waiting: HashMap<JobId, Waiting<J>>,
    ready: BTreeSet<(Rank, JobId)>,
    /// Each under a share that it found full.
    parked: HashMap<Share, BTreeSet<(Rank, JobId)>>,
    running: Vec<Running<J>>,
}

struct Waiting<J> {
    job: J,
    rank: Rank,
    shares: Shares,
    parked_on: Option<Share>,
}

struct Running<J> {
    id: JobId,
    rank: Rank,
    /// When its latest call began.
    since: Instant,
    shares: Shares,
    /// It was submitted again while it ran.
    again: Option<(Rank, J)>,
    /// What it was refused, and will hold when it runs again.
    refused: Shares,
}

impl<J> Default for Queue<J> {
    fn default() -> Self {
        Self { waiting: HashMap::new(), ready: BTreeSet::new(), parked: HashMap::new(), running: Vec::new() }
    }
}

impl<J> Queue<J> {
    /// A job with this id runs after this call, and never twice at once. One that waits already only gains the rank.
    pub fn submit(&mut self, id: JobId, rank: Rank, shares: Shares, job: J) {
        if let Some(running) = self.running.iter_mut().find(|running| running.id == id) {
            running.again = Some((rank.or(running.again.as_ref().map(|(rank, _)| *rank)), job));
            return;
        }
        let waiting = self.waiting.entry(id).or_insert(Waiting { job, rank, shares, parked_on: None });
        let key = (waiting.rank, id);
        waiting.rank = rank.or(Some(waiting.rank));
        match waiting.parked_on.take().and_then(|share| self.parked.get_mut(&share)) {
            Some(parked) => parked.remove(&key),
            None => self.ready.remove(&key),
        };
        self.ready.insert((waiting.rank, id));
    }

    /// The job to run now, which holds its shares until [`Self::finish`].
    pub fn pop(&mut self, now: Instant) -> Option<(JobId, J)> {
        while self.may_start(now) {
            let (rank, id) = self.ready.pop_first()?;
            let shares = self.waiting[&id].shares.clone();
            let Some(full) = self.first_full(&shares, rank.priority) else {
                let job = self.waiting.remove(&id)?.job;
                let refused = Shares::new();
                self.running.push(Running { id, rank, since: now, shares, again: None, refused });
                return Some((id, job));
            };
            self.waiting.get_mut(&id)?.parked_on = Some(full);
            self.parked.entry(full).or_default().insert((rank, id));
            // It may have been woken for one of its other shares, whose turn now passes on.
            self.unpark(&shares);
        }
        None
    }

    /// Has a running job hold these shares in place of its own. If that is refused, the job must submit itself again.
    pub fn acquire(&mut self, id: JobId, shares: Shares, priority: Priority, now: Instant) -> bool {
        let Some(index) = self.running.iter().position(|running| running.id == id) else { return true };
        let running = &mut self.running[index];
        (running.since, running.rank.priority) = (now, priority.min(running.rank.priority));
        if running.shares == shares {
            return true;
        }
        let (priority, held) = (running.rank.priority, std::mem::take(&mut running.shares));
        let has_room = self.first_full(&shares, priority).is_none();
        let running = &mut self.running[index];
        *if has_room { &mut running.shares } else { &mut running.refused } = shares;
        self.unpark(&held);
        has_room
    }

    pub fn finish(&mut self, id: JobId) {
        let Some(index) = self.running.iter().position(|running| running.id == id) else { return };
        let Running { rank: own, shares, again, refused, .. } = self.running.swap_remove(index);
        self.unpark(&shares);
        if let Some((rank, job)) = again {
            // One that was refused has not finished, and keeps its place.
            self.submit(id, rank.or((!refused.is_empty()).then_some(own)), refused, job);
        } else if self.waiting.is_empty() {
            // A burst must not leave its memory behind.
            self.waiting.shrink_to(16);
            self.parked.clear();
        }
    }

    /// Whether the job's call has taken longer than `limit`, or it waits for a share that only such calls hold.
    pub fn is_blocked(&self, id: JobId, limit: Duration, now: Instant) -> bool {
        let is_slow = |running: &Running<J>| now >= running.since + limit;
        let Some(waiting) = self.waiting.get(&id) else {
            return self.running.iter().any(|running| running.id == id && is_slow(running));
        };
        waiting.shares.iter().any(|&share| {
            self.holders(share).filter(|running| is_slow(running)).count()
                >= allowance(share.limit(), waiting.rank.priority)
        })
    }

    /// Whether [`Self::pop`] is worth a call.
    pub fn may_start(&self, now: Instant) -> bool {
        self.ready.first().is_some_and(|(rank, _)| {
            let computing = self.active(now).filter(|running| running.shares.is_empty()).count();
            self.running.len() < MAX_RUNNING
                && self.active(now).count() < allowance(MAX_ACTIVE, rank.priority)
                && computing < allowance(MAX_COMPUTING, rank.priority)
        })
    }

    /// When a job may start although none has finished, because a running one then counts as blocked.
    pub fn next_start(&self, now: Instant) -> Option<Instant> {
        self.ready.first()?;
        self.active(now).map(|running| running.since + JOB_BLOCKED_AFTER).min()
    }

    #[cfg(test)]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn holder_count(&self, share: Share) -> usize {
        self.holders(share).count()
    }

    fn active(&self, now: Instant) -> impl Iterator<Item = &Running<J>> {
        self.running.iter().filter(move |running| now < running.since + JOB_BLOCKED_AFTER)
    }

    fn holders(&self, share: Share) -> impl Iterator<Item = &Running<J>> {
        self.running.iter().filter(move |running| running.shares.contains(&share))
    }

    fn first_full(&self, shares: &[Share], priority: Priority) -> Option<Share> {
        shares.iter().copied().find(|&share| self.holder_count(share) >= allowance(share.limit(), priority))
    }

    /// Makes the best job that waits for each share ready, where there is room for it.
    fn unpark(&mut self, shares: &[Share]) {
        for &share in shares {
            let best = self.parked.get(&share).and_then(BTreeSet::first).copied();
            let Some(key) = best.filter(|(rank, _)| self.first_full(&[share], rank.priority).is_none())
            else {
                continue;
            };
            self.parked.entry(share).or_default().remove(&key);
            self.waiting.entry(key.1).and_modify(|waiting| waiting.parked_on = None);
            self.ready.insert(key);
        }
    }
}
