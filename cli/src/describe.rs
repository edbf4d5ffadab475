//! The words that `status`, `top` and `metrics` share.

use std::collections::BTreeMap;

use keel::error::End;
use keel::observe::status::{Degradation, Limits, Status, Usage};

use crate::document::{Connection, Document, Forbidden, Origin, Silent};
use crate::output::Tone;
use crate::units::{self, plural};

/// A wait this long is shown. Healthy connections have shorter ones all the time.
const LONG_WAIT_MS: u64 = 1000;
const MAX_COMMAND: usize = 100;

/// How much a connection needs attention, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    None,
    Waiting,
    Degraded,
    Recovering,
    Failed,
}

impl Severity {
    pub fn of(session: &Connection) -> Self {
        match session.state.as_str() {
            "failed" => Self::Failed,
            "recovering" => Self::Recovering,
            _ if !session.degraded.is_empty() => Self::Degraded,
            _ if session.waiting_for.is_some() && session.waiting_ms >= LONG_WAIT_MS => Self::Waiting,
            _ => Self::None,
        }
    }

    /// The worst of a process's connections and NICs.
    pub fn of_process(process: &Status) -> Self {
        let nics = process.nics.iter().filter_map(|nic| nic.degraded.map(|_| Self::Degraded));
        process.sessions.iter().map(Self::of).chain(nics).max().unwrap_or(Self::None)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::None => "ok",
            Self::Waiting => "waiting",
            Self::Degraded => "degraded",
            Self::Recovering => "recovering",
            Self::Failed => "failed",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            Self::None => Tone::Plain,
            Self::Waiting | Self::Degraded | Self::Recovering => Tone::Warning,
            Self::Failed => Tone::Bad,
        }
    }
}

/// A connection's state, which is `degraded` while it runs away from the NICs that NCCL chose.
pub fn state(session: &Connection) -> &str {
    if session.state == "running" && !session.degraded.is_empty() { "degraded" } else { &session.state }
}

/// Each degraded NIC or path in a few words, this host's own NICs first.
pub fn degraded<'a>(processes: impl IntoIterator<Item = &'a Status>) -> Vec<String> {
    let mut all = BTreeMap::<(bool, String, Degradation), usize>::new();
    for process in processes {
        for (nic, reason) in process.nics.iter().filter_map(|nic| Some((nic, nic.degraded?))) {
            let displaced = all.entry((false, nic.name.clone(), reason)).or_default();
            *displaced = displaced.saturating_add(nic.displaced);
        }
        for far in process.sessions.iter().flat_map(|it| &it.degraded).filter(|it| it.end != End::Local) {
            let whose = if far.end == End::Peer { "peer " } else { "" };
            *all.entry((true, format!("{whose}{}", far.place()), far.reason)).or_default() += 1;
        }
    }
    let line = |((_, place, reason), displaced)| match displaced {
        0 => format!("{place} ({reason})"),
        _ => format!("{place} ({reason}, {} displaced)", plural(displaced, "connection")),
    };
    all.into_iter().map(line).collect()
}

/// How often connections have left a route, if any has.
pub fn route_changes<'a>(sessions: impl IntoIterator<Item = &'a Connection>) -> Option<String> {
    let senders = sessions.into_iter().filter(|it| is_sender(it));
    let (dead, slow) = senders
        .fold((0, 0), |(dead, slow), it| (dead + it.routes.dead as usize, slow + it.routes.slow as usize));
    let counts = [(dead, "dead route"), (slow, "slow route")].into_iter().filter(|&(count, _)| count > 0);
    let counts: Vec<_> = counts.map(|(count, what)| plural(count, what)).collect();
    (!counts.is_empty())
        .then(|| format!("left {} through the fabric, with no NIC at fault", counts.join(" and ")))
}

pub fn headline(document: &Document) -> String {
    let sessions = document.processes.iter().map(|process| process.sessions.len()).sum();
    let processes = plural(document.processes.len() + document.stopped.len(), "process");
    let silent = match document.stopped.len() {
        0 => String::new(),
        count => format!(" ({count} not answering)"),
    };
    format!("{}: {processes}{silent}, {}", document.host, plural(sessions, "connection"))
}

pub fn title(origin: &Origin, pid: u32, rank: Option<u32>, job: Option<&str>, command: &str) -> String {
    let pid = match origin.host_pid {
        Some(here) if here == pid => format!("pid {pid}"),
        Some(here) => format!("pid {here} ({pid} in its container)"),
        None => format!("pid {pid} in another namespace"),
    };
    let rank = rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
    let job = job.map(|job| format!(", job {job}")).unwrap_or_default();
    let mut short: String = command.chars().take(MAX_COMMAND).collect();
    short.extend((short.len() < command.len()).then_some('…'));
    format!("{pid}{rank}{job}: {short}")
}

pub fn why_silent(silent: &Silent) -> String {
    if silent.detail.starts_with(&silent.state) {
        return silent.detail.clone();
    }
    format!("{}: {}", silent.state, silent.detail)
}

pub fn forbidden(other: &Forbidden) -> String {
    format!("not shown: {} belongs to user {}; ask as that user or as root", other.path, other.uid)
}

pub fn waiting(session: &Connection) -> String {
    match &session.waiting_for {
        Some(what) if session.waiting_ms >= LONG_WAIT_MS => {
            format!("{what} {}", units::millis(session.waiting_ms))
        }
        Some(what) => what.clone(),
        None => "-".into(),
    }
}

pub fn limits(limits: &Limits) -> [(&'static str, Usage); 3] {
    [
        ("sessions", limits.sessions),
        ("queue_pairs", limits.queue_pairs),
        ("registered_bytes", limits.registered_bytes),
    ]
}

pub fn is_sender(session: &Connection) -> bool {
    session.role == "sender"
}
