//! Which of a pair of NICs' addresses to probe next, and what the probes so far say of the pair.
//!
//! The first candidate, the *leader*, is probed alone. The others follow once it is late or has failed. One that passes
//! is taken when the leader has failed a probe that began after that pass. So a lost ARP reply, or an outage that ends
//! in mid-search, does not put a job on another VLAN.

use super::gids::Candidate;
use super::table::Lateness;

/// Probes that run together and are not yet late.
const MAX_BATCH: usize = 4;

pub struct GidSearch {
    trials: Vec<Trial>,
    pace: Pace,
    has_rechecked_leader: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// For a new connection: the pair is late only when all its addresses are.
    Exhaustive,
    Usual,
    /// For a standby while requests wait: whatever passes first is taken.
    Urgent,
}

struct Trial {
    candidate: Candidate,
    state: State,
    /// It passed only packets of this size, once. A fault in the middle of a probe looks the same.
    unconfirmed_mtu: Option<u32>,
}

enum State {
    Waiting,
    /// To be probed at once.
    Due,
    Running,
    Late(Lateness),
    Failed(Failure),
    Passed(Pass),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The largest packet that was acknowledged.
    pub mtu: u32,
    pub was_slow: bool,
    pub flow_label: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: String,
    /// Both QPs were connected, so the addresses had resolved.
    pub was_in_writes: bool,
}

impl GidSearch {
    /// `None` without candidates.
    pub fn new(candidates: Vec<Candidate>, pace: Pace) -> Option<Self> {
        let trial = |candidate| Trial { candidate, state: State::Waiting, unconfirmed_mtu: None };
        let mut trials: Vec<_> = candidates.into_iter().map(trial).collect();
        trials.first_mut()?.state = State::Due;
        Some(Self { trials, pace, has_rechecked_leader: false })
    }

    pub fn candidate(&self, trial: usize) -> &Candidate {
        &self.trials[trial].candidate
    }

    pub fn leader(&self) -> &Candidate {
        self.candidate(0)
    }

    pub fn has_others(&self) -> bool {
        self.trials.len() > 1
    }

    /// The next one to probe, which then counts as running. Without room, only one that cannot wait.
    pub fn next_probe(&mut self, has_room: bool) -> Option<usize> {
        let running = self.states().filter(|state| matches!(state, State::Running)).count();
        let wants_more = has_room
            && running < MAX_BATCH
            && matches!(self.trials[0].state, State::Late(_) | State::Failed(_))
            && self.passed().is_none();
        let is_next =
            |state: &State| matches!(state, State::Due) || wants_more && matches!(state, State::Waiting);
        let next = self.states().position(is_next)?;
        self.trials[next].state = State::Running;
        Some(next)
    }

    /// With `None`, a call of its probe has returned, so it is no longer late.
    pub fn set_lateness(&mut self, trial: usize, lateness: Option<Lateness>) {
        let state = &mut self.trials[trial].state;
        if lateness.is_none() || matches!(state, State::Running) {
            *state = lateness.map_or(State::Running, State::Late);
        }
    }

    pub fn record(&mut self, trial: usize, result: Result<Pass, Failure>) {
        let Trial { candidate, state, unconfirmed_mtu } = &mut self.trials[trial];
        *state = match result {
            Ok(pass) if pass.mtu < candidate.mtu() && unconfirmed_mtu.replace(pass.mtu) != Some(pass.mtu) => {
                State::Due
            }
            Ok(pass) => State::Passed(pass),
            Err(failure) => State::Failed(failure),
        };
        let is_doubted = self.pace != Pace::Urgent && !self.has_rechecked_leader;
        if is_doubted && self.passed().is_some() && self.leaders_failure().is_some() {
            (self.trials[0].state, self.has_rechecked_leader) = (State::Due, true);
        }
    }

    /// How the pair as a whole is late.
    pub fn lateness(&self) -> Option<Lateness> {
        let is_open = |state: &State| matches!(state, State::Waiting | State::Due | State::Running);
        if self.passed().is_some() || self.pace == Pace::Exhaustive && self.states().any(is_open) {
            return None;
        }
        self.states().find_map(|state| if let State::Late(lateness) = state { Some(*lateness) } else { None })
    }

    /// The trial to use, or why none works. `None` while the search goes on.
    pub fn outcome(&self) -> Option<Result<(usize, Pass), String>> {
        if let Some((trial, pass)) = self.passed() {
            let may_pass = |state: &State| matches!(state, State::Due | State::Running);
            let is_settled = self.leaders_failure().is_some() && !self.states().take(trial).any(may_pass);
            return (trial == 0 || self.pace == Pace::Urgent || is_settled).then_some(Ok((trial, pass)));
        }
        let reason = self
            .leaders_failure()
            .filter(|_| self.states().all(|state| matches!(state, State::Failed(_))))?;
        Some(Err(match self.trials.len() {
            1 => reason.to_owned(),
            count => format!("all {count} pairs of their addresses fail, the first thus: {reason}"),
        }))
    }

    pub fn leaders_failure(&self) -> Option<&str> {
        if let State::Failed(failure) = &self.trials[0].state { Some(&failure.reason) } else { None }
    }

    /// Whether some addresses have resolved, and yet their writes went unacknowledged.
    pub fn has_lost_writes(&self) -> bool {
        self.states().any(|state| {
            matches!(
                state,
                State::Late(Lateness::UnacknowledgedWrites)
                    | State::Failed(Failure { was_in_writes: true, .. })
            )
        })
    }

    /// The best trial that has passed.
    fn passed(&self) -> Option<(usize, Pass)> {
        let passed = |(trial, state): (usize, &State)| {
            if let State::Passed(pass) = state { Some((trial, *pass)) } else { None }
        };
        self.states().enumerate().find_map(passed)
    }

    fn states(&self) -> impl Iterator<Item = &State> {
        self.trials.iter().map(|trial| &trial.state)
    }
}
