//! What the host's processes say of their NICs, for `keel drain`, `undrain` and `drill`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use keel::observe::query::{NicAction, NicRequest, NicUse};

use crate::describe;
use crate::document::Origin;
use crate::live::{Replies, Selection};
use crate::output::abridged;
use crate::units::plural;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_LISTED: usize = 16;

pub struct Processes(Replies<Vec<NicUse>>);

impl Processes {
    pub fn look(selection: &Selection) -> Result<Self> {
        selection.ask_all(&NicRequest::default()).map(Self)
    }

    pub fn tell(selection: &Selection, nic: &str, action: NicAction) -> Result<Self> {
        selection.ask_all(&NicRequest::new(nic, action)).map(Self)
    }

    /// Asks again and again. Returns the last answers, which are not `is_done` if the time ran out.
    pub fn poll(
        mut ask: impl FnMut() -> Result<Self>,
        limit: Duration,
        mut is_done: impl FnMut(&Self) -> bool,
    ) -> Result<Self> {
        let began = Instant::now();
        loop {
            let processes = ask()?;
            if is_done(&processes) || began.elapsed() >= limit {
                return Ok(processes);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    pub fn count(&self) -> usize {
        self.0.answers.len()
    }

    pub fn nics(&self) -> impl Iterator<Item = &NicUse> {
        self.0.answers.iter().flat_map(|(_, nics)| nics)
    }

    /// The processes that have this NIC.
    pub fn with<'a>(&'a self, nic: &'a str) -> impl Iterator<Item = (&'a Origin, &'a NicUse)> {
        let find = move |(origin, nics): &'a (Origin, Vec<NicUse>)| {
            Some((origin, nics.iter().find(|it| it.name == nic)?))
        };
        self.0.answers.iter().filter_map(find)
    }

    pub fn sum(&self, nic: &str, count: impl Fn(&NicUse) -> usize) -> usize {
        self.with(nic).map(|(_, it)| count(it)).fold(0, usize::saturating_add)
    }

    /// A line for each process of which there is something to say.
    pub fn remarks(&self, nic: &str, say: impl Fn(&NicUse) -> Option<String>) -> Vec<String> {
        let lines = self.with(nic).filter_map(|(origin, it)| Some(format!("{}: {}", name(origin), say(it)?)));
        abridged(lines, MAX_LISTED, " processes")
    }

    /// The processes whose connections could not leave the NIC.
    pub fn obstacles(&self, nic: &str, is_concerned: impl Fn(&NicUse) -> bool) -> Vec<String> {
        self.remarks(nic, |it| match (it.has_standby, it.may_move) {
            _ if !is_concerned(it) => None,
            (false, _) => Some(format!("{nic} has no standby: any other NIC in its NCCL_IB_HCA is down, drained or of another link layer")),
            (_, false) if it.connections > 0 => Some("NCCL_KEEL_RECOVERY=0 forbids its connections to move".into()),
            _ => None,
        })
    }

    /// Whether each connection has left the NIC, or is known to stay.
    pub fn have_settled(&self, nic: &str) -> bool {
        self.with(nic).all(|(_, it)| it.connections <= it.staying || !it.may_move)
    }

    /// The connections that are still on the NIC, and why.
    pub fn still_on(&self, nic: &str) -> Vec<String> {
        self.remarks(nic, |it| {
            let why = match &it.why_staying {
                _ if !it.may_move => "NCCL_KEEL_RECOVERY=0 forbids a move",
                Some(why) => why,
                None => "the time ran out (--timeout), and they go on trying; a peer may be stopped",
            };
            (it.connections > 0)
                .then(|| format!("{} still on {nic}: {why}", plural(it.connections, "connection")))
        })
    }

    /// The processes that have not heard the request.
    pub fn unreached(&self) -> Vec<String> {
        let silent = self.0.stopped.iter().map(|silent| {
            format!(
                "{} was not reached ({}); run this again once it answers",
                name(&silent.origin),
                describe::why_silent(silent)
            )
        });
        let others = self.0.forbidden.iter().map(|other| {
            format!("the jobs of user {} were not reached: only that user and root may do this", other.uid)
        });
        abridged(silent.chain(others), MAX_LISTED, "")
    }
}

fn name(origin: &Origin) -> String {
    origin.host_pid.map_or_else(|| origin.socket.clone(), |pid| format!("pid {pid}"))
}
