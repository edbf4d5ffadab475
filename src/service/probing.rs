//! The sender's probes. Each writes one packet of every MTU, smallest first: the last to be acknowledged is the path's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Session;
use super::probe::Probe;
use crate::comm::fault::Fault;
use crate::control::message::{Contact, RemoteBlock, Signal, TrafficClass, printable};
use crate::control::peer::Peer;
use crate::error::{Kind, Result};
use crate::path::Pair;
use crate::path::book::Revisions;
use crate::path::planner::Planner;
use crate::verbs::Verb;

const SMALLEST_MTU: u32 = 256;
/// How long other pairs wait for a probe's answer, and then for its writes.
const ANSWER_DUE: Duration = Duration::from_millis(300);
const WRITES_DUE: Duration = Duration::from_millis(100);
/// A little over the probe's retries, for devices that round those up.
const WRITES_LIMIT: Duration = Duration::from_millis(1200);
const SILENT: &str = "RDMA writes get no acknowledgement, although the address resolves; check that both NICs are on \
    one fabric, and that nothing drops RoCE (UDP 4791)";

pub struct Probing {
    peer: Arc<Peer>,
    class: TrafficClass,
    running: Vec<Running>,
    /// Cancelled while a thread was connecting them.
    abandoned: Vec<Probe>,
    /// Pairs that passed only smaller packets, once. A fault in the middle of a probe looks the same.
    doubted: Vec<(Pair, u32)>,
    launched: u32,
}

struct Running {
    probe: Probe,
    number: u32,
    pair: Pair,
    revisions: Revisions,
    mtu: u32,
    due: Instant,
    writing_since: Option<Instant>,
}

impl Probing {
    pub fn new(peer: &Arc<Peer>, class: TrafficClass) -> Self {
        Self {
            peer: peer.clone(),
            class,
            running: Vec::new(),
            abandoned: Vec::new(),
            doubted: Vec::new(),
            launched: 0,
        }
    }

    /// `choose` runs under the book's lock, so that no two sessions probe one pair.
    pub fn launch<T>(
        &mut self,
        session: &Session,
        planner: &Planner,
        choose: impl FnOnce(&crate::path::book::Book) -> (Vec<Pair>, T),
    ) -> Result<T> {
        let due = Instant::now() + ANSWER_DUE;
        let mut book = self.peer.paths.lock();
        let (pairs, rest) = choose(&book);
        pairs.iter().for_each(|&pair| book.set_probe_due(pair, Some(due)));
        drop(book);

        let mut outcome = Ok(rest);
        for pair in pairs {
            let Err(error) = self.start(session, planner, pair, due) else { continue };
            // If a session cannot make its very first queue pair, the fault is this host's and not the path's.
            let is_fatal = self.launched == 0 && error.kind() != Kind::Remote && planner.current.is_empty();
            let mut book = self.peer.paths.lock();
            book.set_probe_due(pair, None);
            if is_fatal {
                outcome = Err(error);
            } else {
                book.record(pair, planner.revisions(pair), Err(error.to_string()), Instant::now());
            }
        }
        outcome
    }

    fn start(&mut self, session: &Session, planner: &Planner, pair: Pair, due: Instant) -> Result<()> {
        let (probe, from) = Probe::new(session, planner.sender.inventory, pair.sender)?;
        let mtu = planner.addresses(pair).map_or(SMALLEST_MTU, |(ours, theirs)| ours.mtu.min(theirs.mtu));
        self.launched += 1;
        let (number, revisions) = (self.launched, planner.revisions(pair));
        session.send(Signal::Probe { number, nic: pair.receiver, mtu, class: self.class, from });
        self.running.push(Running { probe, number, pair, revisions, mtu, due, writing_since: None });
        Ok(())
    }

    pub fn on_answer(
        &mut self,
        session: &Session,
        number: u32,
        answer: Result<(Contact, RemoteBlock), String>,
    ) {
        let Some(index) = self.running.iter().position(|running| running.number == number) else { return };
        let (theirs, block) = match answer {
            Ok(ready) => ready,
            Err(reason) => {
                return self.finish(session, index, Some(Err(format!("at the peer, {}", printable(&reason)))));
            }
        };
        let running = &mut self.running[index];
        running.due = Instant::now() + WRITES_DUE;
        self.peer.paths.lock().set_probe_due(running.pair, Some(running.due));
        let sizes = sizes(running.mtu);
        running.probe.connect(session, (theirs, running.mtu, self.class), move |_, lone, connected| {
            connected?;
            { sizes }.try_for_each(|size| lone.post(Verb::Write, block, size)).map_err(Fault::into_error)
        });
    }

    /// Enters the results that are in. Returns when to look for more.
    pub fn advance(&mut self, session: &Session, now: Instant) -> Option<Instant> {
        self.abandoned.retain(|probe| !probe.try_free());
        for index in (0..self.running.len()).rev() {
            let Some(outcome) = self.running[index].outcome(now) else { continue };
            let Running { pair, mtu, .. } = self.running[index];
            let doubt = outcome.as_ref().ok().filter(|&&passed| passed < mtu).map(|&passed| (pair, passed));
            let is_confirmed = doubt.is_none_or(|doubt| self.doubted.contains(&doubt));
            self.doubted.retain(|&(doubted, _)| doubted != pair);
            self.doubted.extend(doubt.filter(|_| !is_confirmed));
            self.finish(session, index, is_confirmed.then_some(outcome));
        }
        let youngest = self.running.iter().filter_map(|running| running.writing_since).max()?;
        Some(
            now + (now.saturating_duration_since(youngest) / 4)
                .clamp(Duration::from_micros(200), Duration::from_millis(40)),
        )
    }

    /// A path has been found, or none is needed. Probes that are late are held against their pairs, so that
    /// later connections need not wait for them again.
    pub fn cancel(&mut self, session: &Session, blame_late: bool, now: Instant) {
        while let Some(last) = self.running.last() {
            let is_late = blame_late && now >= last.due;
            let outcome = is_late.then(|| Err("its probe was slower than another pair's".to_owned()));
            self.finish(session, self.running.len() - 1, outcome);
        }
    }

    fn finish(&mut self, session: &Session, index: usize, outcome: Option<Result<u32, String>>) {
        let Running { probe, number, pair, revisions, .. } = self.running.swap_remove(index);
        session.send(Signal::ProbeOver { number });
        if !probe.try_free() {
            self.abandoned.push(probe);
        }
        let mut book = self.peer.paths.lock();
        book.set_probe_due(pair, None);
        outcome.into_iter().for_each(|outcome| book.record(pair, revisions, outcome, Instant::now()));
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        let mut book = self.peer.paths.lock();
        self.running.iter().for_each(|running| book.set_probe_due(running.pair, None));
    }
}

impl Running {
    fn outcome(&mut self, now: Instant) -> Option<Result<u32, String>> {
        let mut state = self.probe.try_state()?;
        if let Err(error) = state.connected.as_ref()? {
            return Some(Err(error.to_string()));
        }
        let since = *self.writing_since.get_or_insert(now);
        let polled = state.lone.poll();
        if polled.is_ok() && !state.lone.is_idle() && now < since + WRITES_LIMIT {
            return None;
        }
        Some(match (sizes(self.mtu).take(state.lone.completed() as usize).last(), polled) {
            (_, Err(Fault::Fatal(error))) => Err(error.to_string()),
            (Some(largest), _) => Ok(largest),
            (None, _) => Err(SILENT.to_owned()),
        })
    }
}

fn sizes(mtu: u32) -> impl Iterator<Item = u32> + Send {
    (0..5).map(|doublings| SMALLEST_MTU << doublings).take_while(move |&size| size <= mtu.max(SMALLEST_MTU))
}
