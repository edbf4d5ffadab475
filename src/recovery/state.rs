//! A session's states, and every transition between them.
//!
//! ```text
//!                               +-- the QPs cannot be made, or the peer gives them up --+
//!                               v                                                       |
//!   Running --> Suspect --> Fencing ------------> Probing ------------------> Rebuilding --> Running
//!    ^ ^ |         |         ^   |                   ^                            ^
//!    | +-|- clears +         |   |  Connecting ------+                            |
//!    |   v                   |   +------------- a move has its QPs ---------------+
//!    +-- Preparing ----------+                                                any state --> Ended
//! ```
//!
//! An *epoch* is the life of one set of QPs. To *fence* is to stop them for good. To *settle* is to complete the
//! requests that either end saw delivered. A failover ends one epoch and begins the next. The sender leads it, and
//! the messages go over TCP:
//!
//! | | Sender | Message | Receiver |
//! |---|---|---|---|
//! | 1 | `suspect`: work fails, a port goes down, or a stall outlasts its probes | <- `Suspect` | `suspect`, and `fence` if it is certain |
//! | 2 | `fence`s, and then raises the epoch | `Recovering`, `Fenced` -> | fences, settles |
//! | 3 | settles | <- `Fenced` | |
//! | 4 | probes until a path passes | `Probe` ... | answers |
//! | 5 | `rebuild`: creates QPs | `Prepare`, `Qps` -> | `rebuild`: creates and connects QPs |
//! | 6 | connects, and `resume`s: replays the rest | <- `Qps`, `Go` -> | `resume`s |
//!
//! A new connection starts at 4. A drill (a failover forced as a test) enters `Suspect` as a planned outage, and goes
//! straight on to 2. If the new path fails on the way, the sender goes back to 2 under a higher epoch. A port that dies
//! during 5 or 6 shows when a verbs call fails, or else at the first poll after `resume`.
//!
//! A failback, or a rebuild for other routes, is a *move*: it takes 5 first, with `PrepareMove`, while the old QPs work. Then come 2 and 3, with
//! `Switch` for `Fenced`, and `Go`. Either end may cancel it until it fences. An end that has no QPs for it any more
//! says `Fenced`, and both go on at 4.
//!
//! Messages of another epoch, or that come twice, are ignored. A fence that fails ends the session.
//!
//! `initiator.rs` (the sender) and `responder.rs` (the receiver) decide when to take a transition. `hold.rs` gives up
//! when an outage has outlasted its time limit, the *hold*.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::interface::{Action, Health, Outcome, QpStatus, Report};
use super::outage::{Outage, OutageKind};
use super::rails::Rails;
use super::timers::{IDLE_MOVE_DELAY, RELAPSE_WINDOW};
use crate::config::Config;
use crate::control::message::{EpochMsg, EpochParams, ErrorInfo, QpSetInfo, SessionMsg};
use crate::error::{Cause, Error, Kind, Result, error};
use crate::path::inventory::Inventory;
use crate::path::{Priority, Rail};
use crate::rdma::fault::PathFault;
use crate::transfer::{Delivered, Role};

#[derive(Default)]
pub enum State {
    /// The sender waits for a permit, which bounds how many handshakes run at once. The receiver waits for the
    /// first message.
    #[default]
    Connecting,
    /// The QPs are up and work.
    Running,
    /// They still do, while the ends create and connect those of a move.
    Preparing(Box<Move>),
    /// The QPs are still up, but acknowledgements are missing, or a fence is about to come.
    Suspect(Outage),
    /// The ends stop their QPs, and tell each other what was delivered.
    Fencing(Outage, FenceStep),
    /// Both ends know what was delivered. The sender looks for a path, and the receiver answers its probes.
    Probing(Outage),
    /// The ends create and connect QPs on the path that the sender chose.
    Rebuilding(Outage, RebuildStep),
    Ended,
}

#[derive(Clone, Copy)]
pub enum FenceStep {
    /// This end fences of its own accord. It `was_up` unless a recovery was already under way.
    Leading {
        was_up: bool,
    },
    /// The receiver fences because the sender has.
    Following,
    AwaitingPeer {
        has_next: bool,
    },
}

#[derive(Clone, Copy)]
pub enum RebuildStep {
    Creating,
    AwaitingPeerQps,
    ConnectingQps,
    /// The receiver may send no credit before the sender's QPs are connected.
    AwaitingGo,
}

/// A planned change of path.
pub struct Move {
    pub params: EpochParams,
    pub reason: Error,
    pub began: Instant,
    rails: Rails,
    step: RebuildStep,
}

/// One end's state, and the actions that its transitions have queued.
pub struct Machine {
    pub role: Role,
    pub config: Arc<Config>,
    /// The time of the event that is being handled.
    pub now: Instant,
    state: State,
    epoch: u32,
    /// Of the epoch that runs, or ran last. Empty until one has.
    rails: Vec<Rail>,
    /// Of the latest rebuild, whether or not it ran.
    attempt: Rails,
    /// When the epoch began, or its last stall cleared.
    trusted_since: Instant,
    /// Since when an idle session has known of a fault of one of its ports.
    idle_fault_since: Option<Instant>,
    /// The previous outage, and when it ended.
    last_outage: Option<(Outage, Instant)>,
    actions: VecDeque<Action>,
}

/// The transitions, in the order of a recovery.
impl Machine {
    /// `Connecting` to `Probing`. The first epoch has nothing to fence.
    pub fn connect(&mut self) {
        if let State::Connecting = self.state {
            self.state = State::Probing(Outage::new(OutageKind::Connect, self.now));
        }
    }

    /// `Running` to `Suspect`. In a later state it adds `reason` to the outage that is under way.
    pub fn suspect(&mut self, kind: OutageKind, reason: &Error) -> &mut Outage {
        self.cancel_move(None);
        if self.outage().is_none() {
            self.state = State::Suspect(Outage::new(kind, self.now));
        }
        let outage = self.state.outage_mut().expect("it was just begun");
        outage.add(kind, reason, self.now);
        if outage.kind != OutageKind::Connect {
            self.actions
                .push_back(Action::Report(Report::Outage { reason: reason.clone(), since: outage.began }));
        }
        outage
    }

    /// Makes an outage urgent once this end is in use, and tells the peer.
    pub fn note_use(&mut self, is_busy: bool) {
        let Some(outage) = self.state.outage_mut().filter(|outage| !outage.is_urgent) else { return };
        outage.is_urgent = is_busy;
        self.act(if is_busy { Action::Send(SessionMsg::Expedite) } else { Action::PollWhenBusy });
    }

    /// Reports the outage as a fault, once. Fails if the user has forbidden a recovery.
    pub fn confirm_fault(&mut self, reason: &Error, health: &Health) -> Result<()> {
        let is_unplanned =
            |outage: &&mut Outage| matches!(outage.kind, OutageKind::Stall | OutageKind::Fault);
        // A peer that refuses TCP is probably dead, which fails work too. `runtime/dead_peers.rs` decides that.
        let (Some(outage), None) = (self.state.outage_mut().filter(is_unplanned), health.peer.refusal) else {
            return Ok(());
        };
        if !self.config.recovery {
            let error =
                error!(RecoveryDisabled, "{reason}. NCCL_KEEL_RECOVERY=0 forbids a recovery: unset it");
            return Err(error.at(reason.end()));
        }
        if !std::mem::replace(&mut outage.is_reported, true) {
            self.report(Report::Fault(reason.clone()));
        }
        Ok(())
    }

    /// `Suspect` back to `Running`: the acknowledgements came after all.
    pub fn clear_stall(&mut self) {
        if let State::Suspect(outage) = &self.state {
            self.report(Report::StallCleared { lasted: outage.age(self.now), was_fault: outage.is_reported });
            (self.state, self.trusted_since) = (State::Running, self.now);
        }
    }

    /// To `Fencing`: this end gives the epoch up.
    pub fn fence(&mut self) {
        let was_up = self.qps_are_up();
        self.enter(|outage| State::Fencing(outage, FenceStep::Leading { was_up }));
        self.act(Action::Fence { keeps_next: false });
    }

    /// This end's QPs have stopped. True for a relapse: the epoch began a moment ago and moved nothing.
    pub fn on_fenced(&mut self, delivered: Delivered, made_progress: bool, has_next: bool) -> bool {
        let State::Fencing(outage, step) = &mut self.state else { return false };
        let fenced = if has_next { EpochMsg::Switch(delivered) } else { EpochMsg::Fenced(delivered) };
        let FenceStep::Leading { was_up } = std::mem::replace(step, FenceStep::AwaitingPeer { has_next })
        else {
            // `Following`: the sender has fenced already, and waits for this answer.
            self.send_epoch_msg(fenced);
            self.enter(|outage| match has_next {
                true => State::Rebuilding(outage, RebuildStep::AwaitingGo),
                false => State::Probing(outage),
            });
            return false;
        };
        let is_relapse =
            |&(_, ended): &(_, Instant)| was_up && !made_progress && outage.began < ended + RELAPSE_WINDOW;
        let earlier = self.last_outage.take().filter(is_relapse);
        if let Some((earlier, _)) = &earlier {
            // Otherwise QPs that fail while their probes pass would renew the hold for ever.
            outage.held = earlier.held;
        }
        // Only the sender begins an epoch. The receiver has asked it to.
        if self.role == Role::Sender {
            self.epoch += 1;
            self.send_epoch_msg(fenced);
        }
        earlier.is_some()
    }

    /// The peer has taken a step of the epoch handshake. An error means that the next epoch's QPs cannot be made.
    pub fn on_epoch_msg(
        &mut self,
        epoch: u32,
        message: EpochMsg,
        local: &Inventory,
        remote: Option<&Inventory>,
    ) -> Result<(), PathFault> {
        let is_switch = matches!(message, EpochMsg::Switch(_));
        match (self.role, &mut self.state, message) {
            (Role::Receiver, _, EpochMsg::Fenced(theirs) | EpochMsg::Switch(theirs))
                if epoch > self.epoch =>
            {
                let keeps_next = is_switch && self.begin_switch();
                self.epoch = epoch;
                self.enter(|outage| State::Fencing(outage, FenceStep::Following));
                self.actions.extend([Action::Fence { keeps_next }, Action::Settle(theirs)]);
            }
            _ if epoch != self.epoch => {}
            (
                Role::Sender,
                &mut State::Fencing(_, FenceStep::AwaitingPeer { has_next }),
                EpochMsg::Fenced(theirs) | EpochMsg::Switch(theirs),
            ) => {
                self.act(Action::Settle(theirs));
                if has_next && is_switch {
                    self.enter(|outage| State::Rebuilding(outage, RebuildStep::ConnectingQps));
                    self.resume();
                } else {
                    self.actions.extend(has_next.then_some(Action::DiscardQps));
                    self.enter(State::Probing);
                }
            }
            (Role::Receiver, State::Probing(_), EpochMsg::Prepare(params)) => {
                return self.rebuild(params, local, remote);
            }
            (Role::Receiver, State::Running, EpochMsg::PrepareMove { params, reason }) => {
                return self.prepare_move(params, reason.to_error(""), local, remote);
            }
            (Role::Receiver, State::Suspect(_), EpochMsg::PrepareMove { params, .. }) => {
                self.send_epoch_msg(EpochMsg::CancelMove { seed: params.layout.seed, failure: None })
            }
            (_, State::Preparing(planned), EpochMsg::CancelMove { seed, failure })
                if seed == planned.params.layout.seed =>
            {
                if let Some((rail, error)) = failure {
                    return Err(PathFault { rail, error: error.to_error("at the receiver, ") });
                }
                self.cancel_move(None);
            }
            // Those of a move that has been cancelled.
            (_, State::Preparing(planned), EpochMsg::Qps(theirs)) if theirs.params != planned.params => {}
            (_, state, EpochMsg::Qps(theirs)) => {
                if let Some(step @ RebuildStep::AwaitingPeerQps) = state.step_mut() {
                    *step = RebuildStep::ConnectingQps;
                    self.act(Action::ConnectQps(theirs));
                }
            }
            (_, State::Rebuilding(_, RebuildStep::AwaitingGo), EpochMsg::Go) => self.resume(),
            _ => {}
        }
        Ok(())
    }

    /// `Probing` to `Rebuilding`. An error means that one of this end's NICs is down.
    pub fn rebuild(
        &mut self,
        params: EpochParams,
        local: &Inventory,
        remote: Option<&Inventory>,
    ) -> Result<(), PathFault> {
        if self.role == Role::Sender {
            // First, so that both ends create their QPs at the same time.
            self.send_epoch_msg(EpochMsg::Prepare(params.clone()));
        }
        self.enter(|outage| State::Rebuilding(outage, RebuildStep::Creating));
        self.attempt = Rails::new(&params.rails, self.role, local, remote);
        let nics = self.attempt.own_addresses()?;
        self.act(Action::CreateQps { params, nics });
        Ok(())
    }

    /// `Running` to `Preparing`. An error means that one of this end's NICs is down.
    pub fn prepare_move(
        &mut self,
        params: EpochParams,
        reason: Error,
        local: &Inventory,
        remote: Option<&Inventory>,
    ) -> Result<(), PathFault> {
        if self.role == Role::Sender {
            self.send_epoch_msg(EpochMsg::PrepareMove { params: params.clone(), reason: (&reason).into() });
        }
        let rails = Rails::new(&params.rails, self.role, local, remote);
        let (nics, step) = (rails.own_addresses(), RebuildStep::Creating);
        self.state =
            State::Preparing(Box::new(Move { params: params.clone(), reason, began: self.now, rails, step }));
        self.act(Action::CreateQps { params, nics: nics? });
        Ok(())
    }

    /// `Preparing` back to `Running`, if that is the state. A receiver gives the `failure` of its part.
    pub fn cancel_move(&mut self, failure: Option<&PathFault>) -> Option<Box<Move>> {
        let planned = self.take_move()?;
        let failure = failure.map(|fault| (fault.rail, (&fault.error).into()));
        self.send_epoch_msg(EpochMsg::CancelMove { seed: planned.params.layout.seed, failure });
        self.act(Action::DiscardQps);
        Some(planned)
    }

    pub fn on_qps_created(&mut self, ours: QpSetInfo) {
        let Some(step) = self.state.step_mut() else { return };
        *step = RebuildStep::AwaitingPeerQps;
        if self.role == Role::Sender {
            self.send_epoch_msg(EpochMsg::Qps(ours));
        }
    }

    /// The sender resumes, or fences for its move.
    pub fn on_qps_connected(&mut self, ours: QpSetInfo) {
        let Some(step) = self.state.step_mut() else { return };
        *step = RebuildStep::AwaitingGo;
        if self.role == Role::Receiver {
            self.send_epoch_msg(EpochMsg::Qps(ours));
        } else if self.begin_switch() {
            self.enter(|outage| State::Fencing(outage, FenceStep::Leading { was_up: true }));
            self.act(Action::Fence { keeps_next: true });
        } else {
            self.resume();
        }
    }

    /// `Preparing` to `Suspect`, if the move's QPs are connected.
    fn begin_switch(&mut self) -> bool {
        let is_connected = matches!(self.state.step_mut(), Some(RebuildStep::AwaitingGo));
        let Some(planned) = is_connected.then(|| self.take_move()).flatten() else { return false };
        self.attempt = planned.rails;
        self.suspect(OutageKind::Planned, &planned.reason);
        true
    }

    fn take_move(&mut self) -> Option<Box<Move>> {
        match std::mem::replace(&mut self.state, State::Running) {
            State::Preparing(planned) => return Some(planned),
            other => self.state = other,
        }
        None
    }

    /// `Rebuilding` to `Running`.
    fn resume(&mut self) {
        let State::Rebuilding(outage, _) = std::mem::replace(&mut self.state, State::Running) else { return };
        (self.rails, self.trusted_since) = (self.attempted_rails().collect(), self.now);
        self.idle_fault_since = None;
        self.act(Action::Resume);
        if self.role == Role::Sender {
            self.send_epoch_msg(EpochMsg::Go);
        }
        let (epoch, rails) = (self.epoch, self.rails.clone());
        self.report(Report::Resumed { epoch, rails, kind: outage.kind, lasted: outage.age(self.now) });
        self.last_outage = Some((outage, self.now));
    }

    /// To `Ended`: the policy has given up.
    pub fn fail(&mut self, error: Error) {
        self.end(Outcome::Failed, error, None);
    }

    /// To `Ended`, from outside.
    pub fn abort(&mut self, outcome: Outcome, error: Error) {
        self.actions.clear();
        self.end(outcome, error, None);
    }

    /// To `Ended`. What the peer saw delivered still counts, so a peer that finished and left costs nothing.
    pub fn on_peer_close(&mut self, delivered: Delivered, failure: Option<ErrorInfo>) {
        let (outcome, error) = match failure {
            Some(failure) => (Outcome::Failed, peer_failure(&failure)),
            None => (
                Outcome::PeerClosed,
                error!(PeerClosed, "the peer has closed its end. If that is early, look in its log"),
            ),
        };
        self.end(outcome, error.secondary(), Some(delivered));
    }

    fn end(&mut self, outcome: Outcome, error: Error, peer_delivered: Option<Delivered>) {
        self.state = State::Ended;
        self.act(Action::End { outcome, error, peer_delivered });
    }

    /// Carries the outage into the next state.
    fn enter(&mut self, next: impl FnOnce(Outage) -> State) {
        self.state = next(match std::mem::take(&mut self.state) {
            State::Suspect(outage)
            | State::Fencing(outage, _)
            | State::Probing(outage)
            | State::Rebuilding(outage, _) => outage,
            State::Connecting | State::Running | State::Preparing(_) | State::Ended => {
                Outage::new(OutageKind::Planned, self.now)
            }
        });
    }
}

/// What the policies read, and their way to the queue of actions.
impl Machine {
    pub fn new(role: Role, config: &Arc<Config>, now: Instant) -> Self {
        Self {
            role,
            config: config.clone(),
            now,
            state: State::Connecting,
            epoch: 0,
            rails: Vec::new(),
            attempt: Rails::default(),
            trusted_since: now,
            idle_fault_since: None,
            last_outage: None,
            actions: VecDeque::new(),
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn rails(&self) -> &[Rail] {
        &self.rails
    }

    pub fn attempted_rails(&self) -> impl Iterator<Item = Rail> {
        self.attempt.iter()
    }

    pub fn trusted_since(&self) -> Instant {
        self.trusted_since
    }

    pub fn priority(&self) -> Priority {
        match self.outage() {
            _ if !self.has_run() => Priority::Connect,
            Some(outage) if outage.is_urgent => Priority::Failover,
            _ => Priority::Background,
        }
    }

    pub fn planned_move(&self) -> Option<&Move> {
        if let State::Preparing(planned) = &self.state { Some(planned) } else { None }
    }

    pub fn has_run(&self) -> bool {
        !self.rails.is_empty()
    }

    pub fn qps_are_up(&self) -> bool {
        matches!(self.state, State::Running | State::Preparing(_) | State::Suspect(_))
    }

    pub fn outage(&self) -> Option<&Outage> {
        match &self.state {
            State::Suspect(outage)
            | State::Fencing(outage, _)
            | State::Probing(outage)
            | State::Rebuilding(outage, _) => Some(outage),
            State::Connecting | State::Running | State::Preparing(_) | State::Ended => None,
        }
    }

    pub fn outage_mut(&mut self) -> Option<&mut Outage> {
        self.state.outage_mut()
    }

    /// A fault that rules out going on with the QPs that are up. A port's change explains more than failed work does.
    ///
    /// An idle session keeps its QPs until it is used, or its sender has waited for the port for long enough.
    pub fn certain_fault(&mut self, qps: &QpStatus, health: &Health) -> Option<PathFault> {
        let is_idle = !qps.is_busy && qps.fault.is_none() && qps.stall.is_none() && self.outage().is_none();
        if is_idle {
            self.attempt.ignore_flaps(&health.local);
        }
        let fault = self.port_fault(health).or_else(|| qps.fault.clone().filter(|_| self.qps_are_up()));
        if fault.is_none() || !is_idle {
            self.idle_fault_since = None;
            return fault;
        }
        self.act(Action::PollWhenBusy);
        let due = *self.idle_fault_since.get_or_insert(self.now) + IDLE_MOVE_DELAY;
        match self.role {
            Role::Sender if self.now >= due => return fault,
            Role::Sender => self.act(Action::PollAt(due)),
            Role::Receiver => {}
        }
        None
    }

    /// A change of a port, at either end, under the QPs that are up, or that only wait for the peer's `Switch`.
    pub fn port_fault(&self, health: &Health) -> Option<PathFault> {
        let is_switching =
            matches!(self.state, State::Fencing(_, FenceStep::AwaitingPeer { has_next: true }));
        (self.qps_are_up() || is_switching).then(|| self.attempt.port_fault(self.role, health))?
    }

    /// Missing acknowledgements, which may be congestion.
    pub fn stall(&self, qps: &QpStatus, local: &Inventory) -> Option<PathFault> {
        self.attempt.stall(qps.stall?, local, self.config.stall.as_millis())
    }

    /// Fails if `error` ends the session. Before the first epoch only the network's errors are retried; later, all.
    pub fn check_retriable(&self, error: &Error) -> Result<()> {
        if error.kind() == Kind::Remote || self.has_run() { Ok(()) } else { Err(error.clone()) }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn send(&mut self, message: SessionMsg) {
        self.act(Action::Send(message));
    }

    /// Acts before all that is queued.
    pub fn act_first(&mut self, action: Action) {
        self.actions.push_front(action);
    }

    pub fn report(&mut self, report: Report) {
        self.act(Action::Report(report));
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        // An idle session keeps no buffer.
        self.actions.pop_front().or_else(|| std::mem::take(&mut self.actions).pop_front())
    }

    fn send_epoch_msg(&mut self, message: EpochMsg) {
        self.send(SessionMsg::Epoch { epoch: self.epoch, message });
    }
}

impl State {
    fn outage_mut(&mut self) -> Option<&mut Outage> {
        match self {
            Self::Suspect(outage)
            | Self::Fencing(outage, _)
            | Self::Probing(outage)
            | Self::Rebuilding(outage, _) => Some(outage),
            Self::Connecting | Self::Running | Self::Preparing(_) | Self::Ended => None,
        }
    }

    /// How far the next epoch's QPs are.
    fn step_mut(&mut self) -> Option<&mut RebuildStep> {
        match self {
            Self::Rebuilding(_, step) => Some(step),
            Self::Preparing(planned) => Some(&mut planned.step),
            _ => None,
        }
    }
}

/// This end's error for a failure of the peer. It keeps the peer's cause, unless that was the loss of this process.
fn peer_failure(failure: &ErrorInfo) -> Error {
    let theirs = failure.to_error("the peer failed: ");
    match theirs.cause() {
        Cause::PeerDied | Cause::PeerClosed | Cause::PeerFailed => error!(PeerFailed, "{theirs}"),
        _ => theirs,
    }
}
