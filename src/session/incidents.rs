//! Groups the reports of sessions that one event has hit, so that the log has the first of each and a summary.
//!
//! Sessions share an incident if their paths share a NIC, and were in use before it began. So a later fault of a
//! connection is always a new incident, however soon it comes.

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::control::ProcessKey;
use crate::error::Cause;

#[cfg(test)]
mod tests;

/// From the second peer's report to the first summary. Busy connections have moved by then.
const FIRST_SUMMARY_AFTER: Duration = Duration::from_secs(2);
/// An incident with no report for this long takes no more sessions, and gets its final summary. Idle connections move
/// well after the busy ones.
const QUIET_TIME: Duration = Duration::from_secs(30);
/// How many incidents may begin side by side. The last takes in all further ones, as when a switch fails.
const MAX_CONCURRENT: usize = 3;
const MAX_KEPT: usize = 256;
const MAX_NAMED_PEERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Fault,
    Failback,
    /// A move off a NIC that is so, such as drained.
    Avoidance(&'static str),
    /// New QPs on the same path, as for a drill.
    Rebuild,
    /// Something is amiss with a path that works, and this is its topic.
    PathWarning(String),
}

impl Kind {
    /// The kind of a planned move with this cause. Any other follows from a fault.
    pub fn of_move(cause: Cause) -> Self {
        match cause {
            Cause::Failback => Self::Failback,
            Cause::Drain => Self::Avoidance("drained"),
            Cause::Penalised => Self::Avoidance("penalised"),
            Cause::Drill | Cause::StagingLimit => Self::Rebuild,
            _ => Self::Fault,
        }
    }

    fn is_at_a_nic(&self) -> bool {
        matches!(self, Self::Fault | Self::Failback)
    }
}

/// What places a session in an incident.
pub struct Witness<'a> {
    pub peer: ProcessKey,
    pub peer_name: &'a str,
    /// The NICs, at either end, at which the event may lie.
    pub nics: Vec<String>,
    /// When its path came into use. `None` if that does not matter.
    pub path_since: Option<Instant>,
}

#[derive(Default)]
pub struct Incidents(Mutex<Vec<Arc<Mutex<Incident>>>>);

struct Incident {
    kind: Kind,
    began: Instant,
    last_report: Instant,
    /// Those that all its sessions have in common.
    nics: Vec<String>,
    /// It has taken in sessions that have no NIC in common with the others.
    is_mixed: bool,
    peers: HashSet<ProcessKey>,
    named_peers: Vec<String>,
    sessions: usize,
    waiting: usize,
    resumed: usize,
    longest: Duration,
    /// This end's NICs under the resumed sessions.
    now_on: BTreeSet<String>,
    has_told_of_barred_nics: bool,
    /// Since when it has concerned several peers.
    widespread_since: Option<Instant>,
    has_summary: bool,
    /// A session has joined or resumed since the last summary.
    has_news: bool,
}

/// A session's place in an incident. Dropping it before [`Member::resume`] counts the session as ended.
pub struct Member {
    incident: Arc<Mutex<Incident>>,
    /// Its report has begun the incident.
    pub is_first: bool,
}

impl Incidents {
    pub fn join(&self, kind: Kind, witness: Witness, now: Instant) -> Member {
        let mut all = self.0.lock();
        let is_open = |incident: &&Arc<Mutex<Incident>>| {
            let incident = incident.lock();
            incident.kind == kind
                && now < incident.last_report + QUIET_TIME
                && witness.path_since.is_none_or(|since| since < incident.began)
        };
        let open: Vec<_> = all.iter().rev().filter(is_open).collect();
        let explains = |incident: &&&Arc<Mutex<Incident>>| {
            !kind.is_at_a_nic() || incident.lock().nics.iter().any(|nic| witness.nics.contains(nic))
        };
        let recent = open.iter().filter(|incident| now < incident.lock().began + QUIET_TIME);
        let found = open.iter().find(explains).or(open.first().filter(|_| recent.count() >= MAX_CONCURRENT));
        let (incident, is_first) = match found {
            Some(&incident) => (incident.clone(), false),
            None => {
                let incident = Arc::new(Mutex::new(Incident::new(kind, witness.nics.clone(), now)));
                if all.len() == MAX_KEPT {
                    all.remove(0);
                }
                all.push(incident.clone());
                (incident, true)
            }
        };
        incident.lock().add(&witness, now);
        Member { incident, is_first }
    }

    /// The summaries that are due. It forgets the incidents that are over.
    pub fn take_summaries(&self, now: Instant) -> Vec<String> {
        let mut summaries = Vec::new();
        self.0.lock().retain(|incident| {
            let mut incident = incident.lock();
            let is_quiet = now >= incident.last_report + QUIET_TIME;
            let is_first_due = !incident.has_summary
                && incident.kind.is_at_a_nic()
                && incident.widespread_since.is_some_and(|since| now >= since + FIRST_SUMMARY_AFTER);
            if is_quiet || is_first_due {
                summaries.extend(incident.take_summary());
            }
            !is_quiet || incident.waiting > 0
        });
        summaries
    }

    /// All that are owed, when the plugin stops.
    pub fn take_final_summaries(&self) -> Vec<String> {
        self.0.lock().drain(..).filter_map(|incident| incident.lock().take_summary()).collect()
    }
}

impl Member {
    /// The session runs again, on these NICs of this end. True for the incident's first.
    pub fn resume(self, nics: &[String], took: Duration, now: Instant) -> bool {
        let mut incident = self.incident.lock();
        incident.resumed += 1;
        incident.longest = incident.longest.max(took);
        incident.now_on.extend(nics.iter().cloned());
        (incident.last_report, incident.has_news) = (now, true);
        incident.resumed == 1
    }

    /// Only NICs that cannot reach the session's GPU still work. True for the incident's first.
    pub fn note_barred_nics(&self) -> bool {
        !std::mem::replace(&mut self.incident.lock().has_told_of_barred_nics, true)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.incident.lock().waiting -= 1;
    }
}

impl Incident {
    fn new(kind: Kind, nics: Vec<String>, now: Instant) -> Self {
        Self {
            kind,
            began: now,
            last_report: now,
            nics,
            is_mixed: false,
            peers: HashSet::new(),
            named_peers: Vec::new(),
            sessions: 0,
            waiting: 0,
            resumed: 0,
            longest: Duration::ZERO,
            now_on: BTreeSet::new(),
            has_told_of_barred_nics: false,
            widespread_since: None,
            has_summary: false,
            has_news: false,
        }
    }

    fn add(&mut self, witness: &Witness, now: Instant) {
        self.nics.retain(|nic| witness.nics.contains(nic));
        self.is_mixed = self.kind.is_at_a_nic() && self.sessions > 0 && self.nics.is_empty();
        if self.peers.insert(witness.peer) && self.named_peers.len() < MAX_NAMED_PEERS {
            self.named_peers.push(witness.peer_name.to_owned());
        }
        self.sessions += 1;
        self.waiting += 1;
        (self.last_report, self.has_news) = (now, true);
        // With one peer, the first session's lines have said it all. A drill has a summary of its own.
        if (self.peers.len() > 1 || self.is_mixed) && self.kind != Kind::Rebuild {
            self.widespread_since.get_or_insert(now);
        }
    }

    fn take_summary(&mut self) -> Option<String> {
        self.widespread_since.filter(|_| std::mem::take(&mut self.has_news))?;
        self.has_summary = true;
        Some(self.to_string())
    }

    fn peer_list(&self) -> String {
        let mut list = self.named_peers.join(", ");
        if let others @ 1.. = self.peers.len() - self.named_peers.len() {
            let _ = write!(list, " and {others} more");
        }
        list
    }
}

impl Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { sessions, waiting, resumed, .. } = *self;
        let (peers, longest) = (self.peers.len(), self.longest.as_millis());
        let peers = format!("{peers} peer{} ({})", if peers == 1 { "" } else { "s" }, self.peer_list());
        let now_on = self.now_on.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        match &self.kind {
            Kind::PathWarning(topic) => write!(f, "summary: {peers} had the warning about {topic}")?,
            Kind::Avoidance(adjective) => write!(
                f,
                "summary: {sessions} connections with {peers} have left a {adjective} NIC, the slowest in {longest} ms, and are \
                 on {now_on}"
            )?,
            Kind::Failback | Kind::Rebuild => write!(
                f,
                "summary: {sessions} connections with {peers} have moved back, the slowest in {longest} ms, and are on \
                 {now_on}"
            )?,
            Kind::Fault => {
                let place = match self.is_mixed {
                    true => "faults at several NICs".to_owned(),
                    false => format!("a fault at {}", self.nics.join(" or ")),
                };
                write!(
                    f,
                    "summary: {sessions} connections with {peers} met {place}. {resumed} have recovered"
                )?;
                if resumed > 0 {
                    write!(f, ", the slowest in {longest} ms, and are on {now_on}")?;
                }
                if waiting > 0 {
                    write!(f, "; {waiting} still look for a path")?;
                }
                if let ended @ 1.. = sessions.saturating_sub(resumed + waiting) {
                    write!(f, "; {ended} have ended")?;
                }
            }
        }
        write!(f, ". NCCL_DEBUG=INFO shows each")
    }
}
