//! The service's part in a run: faults, and a control link that delays, repeats and reorders.

use super::fabric::Link;
use super::scenario::{EpochParams, Fault};
use super::world::World;
use crate::error::Result;
use crate::recovery::handshake::{End, EpochHandshake, EpochMsg, Phase};
use crate::transfer::Role;
use crate::transfer::{Delivered, QpLayout};

/// The endpoints of a step are the seed of the link that they belong to.
#[derive(Clone)]
enum SessionMsg {
    Epoch(Role, EpochMsg<u64>),
    Suspect { epoch: u32 },
}

pub struct Control {
    /// By role.
    agreements: [EpochHandshake; 2],
    on_the_way: Vec<SessionMsg>,
    history: Vec<SessionMsg>,
    cannot_connect: Option<Role>,
    /// The end whose connect has failed, until it begins a new epoch.
    setback: Option<Role>,
}

impl Control {
    pub fn new() -> Self {
        Self {
            agreements: [Role::Sender, Role::Receiver].map(EpochHandshake::new),
            on_the_way: Vec::new(),
            history: Vec::new(),
            cannot_connect: None,
            setback: None,
        }
    }

    fn of(&self, role: Role) -> EpochHandshake {
        self.agreements[role as usize]
    }

    pub fn is_running(&self, role: Role) -> bool {
        self.of(role).phase == Phase::Running
    }

    fn send(&mut self, signal: SessionMsg) {
        self.history.push(signal.clone());
        self.on_the_way.push(signal);
    }
}

impl World<'_> {
    pub fn strike(&mut self, fault: Fault) {
        match fault {
            Fault::SenderSuspects => self.suspect(Role::Sender),
            Fault::ReceiverSuspects => self.suspect(Role::Receiver),
            Fault::BothSuspect => {
                [Role::Sender, Role::Receiver].into_iter().for_each(|role| self.suspect(role))
            }
            Fault::CutLane => self.fabric.link.cut_a_lane(&mut self.dice),
            Fault::DelayAcknowledgements => self.fabric.link.delay_a_lane(&mut self.dice),
            Fault::LoseAcknowledgements => self.fabric.link.loses_acknowledgements = true,
            Fault::LoseNotices => self.fabric.link.loses_notices = true,
            Fault::FailConnect => {
                self.control.cannot_connect = Some(self.either_end());
                self.suspect(Role::Sender);
            }
            Fault::RepeatControl => self.control.on_the_way.extend_from_slice(&self.control.history),
        }
    }

    pub fn deliver_control(&mut self) -> bool {
        if self.control.on_the_way.is_empty() {
            return false;
        }
        let signal = self.dice.take(&mut self.control.on_the_way);
        if self.dice.one_in(6) {
            self.control.on_the_way.push(signal.clone());
        }
        match signal {
            SessionMsg::Epoch(to, step) => self.at(to, |agreement, end| agreement.handle(step, end).unwrap()),
            SessionMsg::Suspect { epoch } if epoch == self.control.of(Role::Sender).epoch => {
                self.suspect(Role::Sender)
            }
            SessionMsg::Suspect { .. } => {}
        }
        true
    }

    /// Offers a path, gives up an epoch that could not connect, or notices after a while that one is damaged.
    pub fn serve(&mut self) -> bool {
        let watcher = self.either_end();
        if let Some(role) = self.control.setback.take() {
            self.suspect(role);
        } else if self.control.of(Role::Sender).phase == Phase::Agreed {
            self.offer();
        } else if self.control.is_running(watcher) && self.fabric.link.is_damaged() && self.dice.one_in(8) {
            self.suspect(watcher);
        } else {
            return false;
        }
        true
    }

    fn either_end(&mut self) -> Role {
        if self.dice.one_in(2) { Role::Sender } else { Role::Receiver }
    }

    fn suspect(&mut self, role: Role) {
        if role == Role::Receiver {
            self.control.send(SessionMsg::Suspect { epoch: self.control.of(role).epoch });
        }
        self.at(role, |agreement, end| agreement.abandon(end).unwrap());
    }

    fn offer(&mut self) {
        let (old, epoch) = (&self.fabric.link, self.control.of(Role::Sender).epoch);
        assert!(
            !old.sender_is_open && !old.receiver_is_open,
            "epoch {epoch} began before both ends had fenced"
        );
        let (terms, seed) = (self.terms[epoch as usize % self.terms.len()], self.dice.roll());
        self.fabric.link = Link::new(EpochParams { layout: QpLayout { seed, ..terms.layout }, ..terms });
        self.sources.register(epoch);
        self.at(Role::Sender, |agreement, end| agreement.offer(seed, end));
    }

    fn at(&mut self, role: Role, act: impl FnOnce(&mut EpochHandshake, &mut At)) {
        let mut agreement = self.control.of(role);
        act(&mut agreement, &mut At { world: self, role });
        self.control.agreements[role as usize] = agreement;
    }
}

struct At<'a, 'w> {
    world: &'a mut World<'w>,
    role: Role,
}

impl At<'_, '_> {
    fn is_open(&mut self) -> &mut bool {
        let link = &mut self.world.fabric.link;
        if self.role == Role::Sender { &mut link.sender_is_open } else { &mut link.receiver_is_open }
    }
}

impl End for At<'_, '_> {
    type QpSetInfo = u64;

    /// Finds all, some or none of the completions that nobody had seen.
    fn fence(&mut self) -> Result<Delivered> {
        let drains = std::mem::take(self.is_open()) && !self.world.dice.one_in(3);
        if self.role == Role::Sender {
            while drains && self.world.take_receipts() && !self.world.dice.one_in(4) {}
            Ok(self.world.sender.delivered())
        } else {
            while drains && self.world.take_notices() && !self.world.dice.one_in(4) {}
            Ok(self.world.receiver.delivered())
        }
    }

    fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        assert!(!*self.is_open(), "an end settled before it fenced");
        let World { sender, receiver, tally, .. } = self.world;
        let (undelivered, arrived) = (sender.undelivered(), receiver.arrived());
        match self.role {
            Role::Sender => sender.settle(theirs),
            Role::Receiver => receiver.settle(theirs)?,
        }
        tally.sends_settled += undelivered - sender.undelivered();
        tally.receives_settled += (receiver.arrived() - arrived) as usize;
        Ok(())
    }

    fn connect(&mut self, theirs: u64) -> Result<Option<u64>> {
        assert_eq!(theirs, self.world.fabric.link.terms.layout.seed, "endpoints of another epoch");
        let control = &mut self.world.control;
        if control.cannot_connect == Some(self.role) {
            control.setback = control.cannot_connect.take();
            return Ok(None);
        }
        if self.role == Role::Receiver {
            self.world.targets.register(control.of(self.role).epoch);
        }
        assert!(!std::mem::replace(self.is_open(), true), "an end connected twice in one epoch");
        Ok(Some(theirs))
    }

    fn resume(&mut self) {
        assert!(*self.is_open(), "an end resumed on lanes that are fenced");
        let World { sender, receiver, fabric, tally, .. } = self.world;
        let terms = fabric.link.terms;
        if self.role == Role::Sender {
            tally.replays += sender.undelivered();
            sender.resume(terms.layout, terms.cuts());
        } else {
            receiver.resume(terms.layout, terms.window);
        }
    }

    fn send(&mut self, step: EpochMsg<u64>) {
        self.world.control.send(SessionMsg::Epoch(self.role.opposite(), step));
    }
}
