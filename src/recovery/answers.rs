//! The receiver's side of the sender's probes. `probe.rs` has their steps.

use std::time::Instant;

use super::interface::{Action, Event, Health};
use super::probe::{MAX_ANSWERED_PROBES, number_in};
use super::state::Machine;
use super::striping;
use super::timers::PROBE_LIFETIME;
use crate::control::message::{ProbeKind, ProbeParams, QpInfo, SessionMsg};
use crate::error::{Error, Result, error};
use crate::path::{MIN_MTU, Priority};

#[derive(Default)]
pub struct Answers {
    running: Vec<Answer>,
    /// How many the sender has asked for.
    requests: u64,
}

struct Answer {
    number: u32,
    remote: QpInfo,
    priority: Priority,
    /// `None` while its QP is being connected.
    expires: Option<Instant>,
}

impl Answers {
    /// Ignores an event that is about none of its probes.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &Health) -> Result<()> {
        let Some(number) = number_in(&event) else { return Ok(()) };
        let refuse = |machine: &mut Machine, error: Error| {
            machine.send(SessionMsg::ProbeReady { number, answer: Err(error.to_string()) })
        };
        match (self.running.iter().position(|answer| answer.number == number), event) {
            (None, Event::Message(SessionMsg::Probe { nic, gid_index, from, params, .. })) => {
                self.requests += 1;
                match health.local.address_at(nic, gid_index) {
                    _ if params.kind == ProbeKind::ExtraQp
                        && !striping::allows_extra_qps(machine, health) =>
                    {
                        machine.send(SessionMsg::ProbeExpired { number })
                    }
                    _ if self.running.len() == MAX_ANSWERED_PROBES => refuse(
                        machine,
                        error!(ProbeFailed, "{MAX_ANSWERED_PROBES} probes are already running"),
                    ),
                    Err(error) => refuse(machine, error),
                    Ok(address) => {
                        // Its write stands for the credits, which may have a traffic class of their own.
                        let params =
                            ProbeParams { class: params.class.for_credits(&machine.config), ..params };
                        self.running.push(Answer {
                            number,
                            remote: from,
                            priority: params.priority,
                            expires: None,
                        });
                        machine.act(Action::CreateProbeQp { number, nic, address, params });
                    }
                }
            }
            (Some(index), Event::ProbeQpCreated { qp: Ok(_), .. }) => {
                machine.act(Action::ConnectProbeQp { number, remote: self.running[index].remote.clone() });
            }
            (Some(index), Event::ProbeQpCreated { qp: Err(error), .. }) => {
                if self.requests == 1 {
                    machine.check_retriable(&error)?;
                }
                self.running.swap_remove(index);
                refuse(machine, error);
            }
            (Some(index), Event::ProbeQpConnected { .. }) => {
                self.running[index].expires = Some(machine.now + PROBE_LIFETIME);
            }
            (Some(index), Event::Message(SessionMsg::ProbeReady { answer: Ok((_, target)), .. }))
                if self.running[index].expires.is_some() =>
            {
                machine.act(Action::WriteProbe { number, target, mtu: MIN_MTU });
            }
            (Some(_), Event::ProbeLate { lateness, .. }) => {
                machine.send(SessionMsg::ProbeLate { number, lateness })
            }
            (Some(_), Event::ProbeWritten { mtu, .. }) => machine.send(match mtu {
                Ok(_) => SessionMsg::ProbeDone { number },
                Err(reason) => SessionMsg::ProbeReady { number, answer: Err(reason) },
            }),
            (Some(index), Event::Message(SessionMsg::ProbeDone { .. })) => {
                self.running.swap_remove(index);
                machine.act(Action::DestroyProbeQp { number });
            }
            _ => {}
        }
        Ok(())
    }

    /// That of its most urgent probe.
    pub fn priority(&self) -> Option<Priority> {
        self.running.iter().map(|answer| answer.priority).min()
    }

    /// Frees the probes that the sender has not finished in time, and asks for a poll when the next is due.
    pub fn expire(&mut self, machine: &mut Machine) {
        let now = machine.now;
        let has_expired = |answer: &mut Answer| answer.expires.is_some_and(|expires| now >= expires);
        for Answer { number, .. } in self.running.extract_if(.., has_expired) {
            machine.send(SessionMsg::ProbeExpired { number });
            machine.act(Action::DestroyProbeQp { number });
        }
        if let Some(next) = self.running.iter().filter_map(|answer| answer.expires).min() {
            machine.act(Action::PollAt(next));
        }
    }
}
