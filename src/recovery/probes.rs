//! The sender's probes. A pair passes with the largest packet that was acknowledged, if the receiver's write is too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::message::{QpInfo, RemoteBlock, SessionMsg, TrafficClass, printable};
use crate::control::peer::Peer;
use crate::error::{Kind, Result};
use crate::path::Pair;
use crate::path::planner::Planner;
use crate::path::table::Revisions;
use crate::session::Session;
use crate::session::probe::{Probe, SMALLEST_MTU};

/// How long other pairs wait for a probe's answer, and then for its writes.
const ANSWER_DUE: Duration = Duration::from_millis(300);
/// When traffic waits, a lesser pair soon is worth more than a better one late.
const ANSWER_DUE_IN_RECOVERY: Duration = Duration::from_millis(100);
const WRITES_DUE: Duration = Duration::from_millis(100);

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
    /// Where to write, once the receiver has answered.
    target: Option<RemoteBlock>,
    way_back_works: bool,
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
        choose: impl FnOnce(&crate::path::table::PathTable) -> (Vec<Pair>, T),
    ) -> Result<T> {
        // A probe from before a NIC changed would take a second to fail, and keep a new one from starting.
        let is_stale = |running: &Running| running.revisions != planner.revisions(running.pair);
        while let Some(index) = self.running.iter().position(is_stale) {
            self.finish(session, index, None);
        }
        let due =
            Instant::now() + if planner.current.is_empty() { ANSWER_DUE } else { ANSWER_DUE_IN_RECOVERY };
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
        session.send(SessionMsg::Probe { number, nic: pair.receiver, mtu, class: self.class, from });
        self.running.push(Running {
            probe,
            number,
            pair,
            revisions,
            mtu,
            due,
            target: None,
            way_back_works: false,
        });
        Ok(())
    }

    pub fn on_answer(
        &mut self,
        session: &Session,
        number: u32,
        answer: Result<(QpInfo, RemoteBlock), String>,
    ) {
        let Some(index) = self.running.iter().position(|running| running.number == number) else { return };
        let (theirs, block) = match answer {
            Ok(ready) => ready,
            Err(reason) => {
                return self.finish(
                    session,
                    index,
                    Some(Err(format!("at the peer, {}", printable(&reason)))),
                );
            }
        };
        let running = &mut self.running[index];
        running.due = Instant::now() + WRITES_DUE;
        self.peer.paths.lock().set_probe_due(running.pair, Some(running.due));
        running.target = Some(block);
        running.probe.connect(session, number, (theirs, running.mtu, self.class));
    }

    /// The receiver's write has been acknowledged.
    pub fn on_over(&mut self, number: u32) {
        let running = self.running.iter_mut().filter(|running| running.number == number);
        running.for_each(|running| running.way_back_works = true);
    }

    /// Without a result, the planner asks for the probe again.
    pub fn on_expired(&mut self, session: &Session, number: u32) {
        let index = self.running.iter().position(|running| running.number == number);
        index.into_iter().for_each(|index| self.finish(session, index, None));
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
        self.running.iter().filter_map(|running| running.probe.next_poll(now)).min()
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
        log::debug!("{session}: probe of {pair:?}: {outcome:?}");
        session.send(SessionMsg::ProbeDone { number });
        let is_sluggish = probe.is_sluggish;
        if !probe.try_free() {
            self.abandoned.push(probe);
        }
        let mut book = self.peer.paths.lock();
        book.set_probe_due(pair, None);
        if let Some(outcome) = outcome {
            book.record(pair, revisions, outcome, Instant::now());
            book.set_sluggish(pair, is_sluggish);
        }
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        let mut book = self.peer.paths.lock();
        self.running.iter().for_each(|running| book.set_probe_due(running.pair, None));
        drop(book);
        // Those that only queue go first, or each would be started and waited for in turn.
        self.running.retain(|running| !running.probe.try_free());
    }
}

impl Running {
    fn outcome(&mut self, now: Instant) -> Option<Result<u32, String>> {
        let outcome = self.probe.write(self.target?, self.mtu, now)?;
        (outcome.is_err() || self.way_back_works).then_some(outcome)
    }
}
