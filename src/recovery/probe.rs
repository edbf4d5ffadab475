//! The sender's side of one probe: a QP at each end, over which both write, since data and credits may be lost apart.
//!
//! The sender sends `Probe`. Each end sends `ProbeReady` once its QP is connected, the receiver first, and then
//! writes. The receiver sends `ProbeDone` when its write is acknowledged, and the sender when it has a result. A probe
//! passes with the largest of the sender's packets that was acknowledged. In a *load probe* the sender writes for a
//! while instead, as fast as it can.
//!
//! No probe has a deadline, since it may be waiting for a thread. It is *late* once an end has seen one of its calls
//! block, or its writes go unacknowledged.

use std::time::{Duration, Instant};

use super::interface::{Action, Event, Health};
use super::state::Machine;
use super::timers;
use crate::control::message::{ProbeKind, ProbeParams, RemoteBlock, SessionMsg, TrafficClass, printable};
use crate::error::Error;
use crate::path::flow_labels::Draws;
use crate::path::gid_search::{Failure, Pass};
use crate::path::gids::Candidate;
use crate::path::planner::Planner;
use crate::path::table::{Lateness, PathTable};
use crate::path::{Pair, Priority};

/// For one session, at the receiver.
pub const MAX_ANSWERED_PROBES: usize = 64;

/// Begins a session's probes.
pub struct ProbeSource {
    class: TrafficClass,
    last_number: u32,
    pub draws: Draws,
}

/// Where a probe goes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub pair: Pair,
    pub addresses: &'a Candidate,
    pub mtu: u32,
    pub flow_label: u16,
}

pub struct Probe {
    pub number: u32,
    pub pair: Pair,
    pub params: ProbeParams,
    pub began: Instant,
    remote_gid_index: u8,
    /// Where to write, once the receiver has answered.
    target: Option<RemoteBlock>,
    is_connected: bool,
    /// Once the writes are done.
    pass: Option<Pass>,
    return_path_works: bool,
}

/// What an event means for a probe.
pub enum Progress {
    None,
    Created,
    /// A call has returned, so it is not late now.
    Advanced,
    Late(Lateness),
    Passed(Pass),
    /// A load probe has carried this many bytes a second.
    Loaded(u64),
    NotCreated(Error),
    Failed(Failure),
    /// The receiver has freed or declined it, which says nothing about the path.
    Expired,
}

impl ProbeSource {
    pub fn new(class: TrafficClass, seed: u64) -> Self {
        Self { class, last_number: 0, draws: Draws::new(seed) }
    }

    /// A new flow label for these addresses, or 0 if they take none.
    pub fn flow_label(&mut self, machine: &Machine, addresses: &Candidate) -> u16 {
        if machine.config.balance && addresses.takes_flow_labels() { self.draws.label() } else { 0 }
    }

    pub fn start(
        &mut self,
        machine: &mut Machine,
        Target { pair, addresses, mtu, flow_label }: Target,
        (kind, priority): (ProbeKind, Priority),
        paths: &PathTable,
    ) -> Probe {
        self.last_number += 1;
        let timers = timers::probe_timers(paths, pair, machine.now);
        let (number, params) =
            (self.last_number, ProbeParams { kind, mtu, class: self.class, flow_label, priority, timers });
        machine.act(Action::CreateProbeQp {
            number,
            nic: pair.sender,
            address: addresses.ours.clone(),
            params,
        });
        Probe {
            number,
            pair,
            params,
            began: machine.now,
            remote_gid_index: addresses.theirs.gid_index,
            target: None,
            is_connected: false,
            pass: None,
            return_path_works: false,
        }
    }
}

impl Probe {
    pub fn handle(&mut self, machine: &mut Machine, event: Event, paths: &mut PathTable) -> Progress {
        let Self { number, params, .. } = *self;
        let failed = |reason| Progress::Failed(Failure { reason, was_in_writes: self.is_connected });
        match event {
            Event::ProbeQpCreated { qp: Ok(from), .. } => {
                let (nic, gid_index) = (self.pair.receiver, self.remote_gid_index);
                machine.send(SessionMsg::Probe { number, nic, gid_index, from, params });
                return Progress::Created;
            }
            Event::ProbeQpCreated { qp: Err(error), .. } => return Progress::NotCreated(error),
            Event::Message(SessionMsg::ProbeReady { answer: Ok((remote, target)), .. })
                if self.target.is_none() =>
            {
                self.target = Some(target);
                machine.act(Action::ConnectProbeQp { number, remote });
                return Progress::Advanced;
            }
            Event::Message(SessionMsg::ProbeReady { answer: Err(reason), .. }) => {
                return failed(format!("at the peer, {}", printable(&reason)));
            }
            Event::ProbeQpConnected { answer: Err(reason), .. }
            | Event::ProbeWritten { mtu: Err(reason), .. } => {
                return failed(reason);
            }
            Event::ProbeQpConnected { .. } => {
                let Some(target) = self.target else { return Progress::None };
                self.is_connected = true;
                machine.act(match params.kind {
                    ProbeKind::Load { milliseconds } => {
                        Action::LoadProbe { number, target, time: Duration::from_millis(milliseconds.into()) }
                    }
                    _ => Action::WriteProbe { number, target, mtu: params.mtu },
                });
                return Progress::Advanced;
            }
            Event::ProbeWritten { mtu: Ok(mtu), took, .. } => {
                paths.note_round_trip(self.pair, took, machine.now);
                let was_slow = took > timers::probe_slow_after(params.timers);
                self.pass = Some(Pass { mtu, was_slow, flow_label: params.flow_label });
            }
            Event::ProbeLoaded { bytes_per_s, .. } => return Progress::Loaded(bytes_per_s),
            Event::Message(SessionMsg::ProbeDone { .. }) => self.return_path_works = true,
            Event::ProbeLate { lateness, .. } | Event::Message(SessionMsg::ProbeLate { lateness, .. }) => {
                return Progress::Late(lateness);
            }
            Event::Message(SessionMsg::ProbeExpired { .. }) => return Progress::Expired,
            _ => {}
        }
        self.pass.filter(|_| self.return_path_works).map_or(Progress::None, Progress::Passed)
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    pub fn free(self, machine: &mut Machine) {
        machine.send(SessionMsg::ProbeDone { number: self.number });
        machine.act(Action::DestroyProbeQp { number: self.number });
    }
}

/// A pair's addresses in the order of probing. Those in use lead, or else those that last passed with this peer.
pub fn candidates(pair: Pair, planner: &Planner, health: &Health) -> Vec<Candidate> {
    let known = planner.known_rail(health.paths, pair).map(|rail| rail.gids);
    let (sender, receiver) = (&planner.sender.inventory, &planner.receiver.inventory);
    health.routes.lock().working_gids.candidates(sender, receiver, pair, known)
}

/// The number of the probe that an event is about.
pub fn number_in(event: &Event) -> Option<u32> {
    match event {
        Event::ProbeQpCreated { number, .. }
        | Event::ProbeQpConnected { number, .. }
        | Event::ProbeWritten { number, .. }
        | Event::ProbeLoaded { number, .. }
        | Event::ProbeLate { number, .. }
        | Event::Message(
            SessionMsg::Probe { number, .. }
            | SessionMsg::ProbeReady { number, .. }
            | SessionMsg::ProbeLate { number, .. }
            | SessionMsg::ProbeDone { number }
            | SessionMsg::ProbeExpired { number },
        ) => Some(*number),
        _ => None,
    }
}
