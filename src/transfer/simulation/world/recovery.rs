//! The sessions' part in a run: faults, the real epoch handshake, and a control link that delays, repeats and reorders.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use super::World;
use crate::config::Config;
use crate::control::message::{self, EpochMsg, QpSetInfo, SessionMsg};
use crate::path::inventory::Inventory;
use crate::recovery::Action;
use crate::recovery::state::{Machine, State};
use crate::transfer::simulation::fabric::Link;
use crate::transfer::simulation::scenario::{EpochParams, Fault};
use crate::transfer::{Delivered, QpLayout, Role};

static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| Arc::new(Config::from_vars([("", ""); 0]).unwrap()));

#[derive(Clone)]
enum Message {
    Epoch { to: Role, epoch: u32, message: EpochMsg },
    Suspect { epoch: u32 },
}

pub struct Control {
    /// By role.
    machines: [Machine; 2],
    on_the_way: Vec<Message>,
    history: Vec<Message>,
    cannot_connect: Option<Role>,
    /// The end whose connect has failed, until it begins a new epoch.
    failed_to_connect: Option<Role>,
}

impl Control {
    pub fn new() -> Self {
        let mut machines =
            [Role::Sender, Role::Receiver].map(|role| Machine::new(role, &CONFIG, Instant::now()));
        machines.iter_mut().for_each(Machine::connect);
        Self {
            machines,
            on_the_way: Vec::new(),
            history: Vec::new(),
            cannot_connect: None,
            failed_to_connect: None,
        }
    }

    fn of(&mut self, role: Role) -> &mut Machine {
        &mut self.machines[role as usize]
    }

    pub fn is_running(&self, role: Role) -> bool {
        self.machines[role as usize].qps_are_up()
    }

    fn send(&mut self, message: Message) {
        self.history.push(message.clone());
        self.on_the_way.push(message);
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
            Fault::CutQp => self.fabric.link.cut_a_qp(&mut self.rng),
            Fault::DelayAcknowledgements => self.fabric.link.delay_a_qp(&mut self.rng),
            Fault::LoseAcknowledgements => self.fabric.link.loses_acknowledgements = true,
            Fault::LoseImmediates => self.fabric.link.loses_immediates = true,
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
        let message = self.rng.take(&mut self.control.on_the_way);
        if self.rng.one_in(6) {
            self.control.on_the_way.push(message.clone());
        }
        match message {
            Message::Epoch { to, epoch, message } => {
                // The real link is ordered, and the receiver counts on that only here.
                if let EpochMsg::Qps(theirs) = &message {
                    self.receive(to, epoch, EpochMsg::Prepare(theirs.params.clone()));
                }
                self.receive(to, epoch, message);
            }
            Message::Suspect { epoch } if epoch == self.control.of(Role::Sender).epoch() => {
                self.suspect(Role::Sender)
            }
            Message::Suspect { .. } => {}
        }
        true
    }

    /// Offers a path, gives up an epoch that could not connect, or notices after a while that one is damaged.
    pub fn serve(&mut self) -> bool {
        let watcher = self.either_end();
        if let Some(role) = self.control.failed_to_connect.take() {
            self.suspect(role);
        } else if matches!(self.control.of(Role::Sender).state(), State::Probing(_)) {
            self.offer();
        } else if self.control.is_running(watcher) && self.fabric.link.is_damaged() && self.rng.one_in(8) {
            self.suspect(watcher);
        } else {
            return false;
        }
        true
    }

    fn either_end(&mut self) -> Role {
        if self.rng.one_in(2) { Role::Sender } else { Role::Receiver }
    }

    fn receive(&mut self, role: Role, epoch: u32, message: EpochMsg) {
        self.control.of(role).on_epoch_msg(epoch, message, &Inventory::default(), None).unwrap();
        self.execute(role);
    }

    fn suspect(&mut self, role: Role) {
        let epoch = self.control.of(role).epoch();
        if role == Role::Receiver {
            self.control.send(Message::Suspect { epoch });
        }
        self.control.of(role).fence();
        self.execute(role);
    }

    fn offer(&mut self) {
        let (old, epoch) = (&self.fabric.link, self.control.of(Role::Sender).epoch());
        assert!(
            !old.sender_is_open && !old.receiver_is_open,
            "epoch {epoch} began before both ends had fenced"
        );
        let params = self.params[epoch as usize % self.params.len()];
        let layout = QpLayout { seed: self.rng.next_u64(), ..params.layout };
        self.fabric.link = Link::new(EpochParams { layout, ..params });
        self.sources.register(epoch);
        let params = message::EpochParams {
            rails: Vec::new(),
            layout,
            class: Default::default(),
            flow_labels: Vec::new(),
        };
        self.control.of(Role::Sender).rebuild(params, &Inventory::default(), None).unwrap();
        self.execute(Role::Sender);
    }

    fn execute(&mut self, role: Role) {
        while let Some(action) = self.control.of(role).poll_action() {
            match action {
                Action::Send(SessionMsg::Epoch { epoch, message }) => {
                    self.control.send(Message::Epoch { to: role.opposite(), epoch, message })
                }
                Action::Fence { .. } => {
                    let delivered = self.fence(role);
                    self.control.of(role).on_fenced(delivered, true, false);
                }
                Action::Settle(theirs) => self.settle(role, &theirs),
                Action::CreateQps { params, .. } => {
                    let ours = QpSetInfo {
                        params,
                        qps: Vec::new(),
                        ring: Default::default(),
                        empty_targets: Vec::new(),
                        max_write: 0,
                    };
                    self.control.of(role).on_qps_created(ours);
                }
                Action::ConnectQps(theirs) => self.connect(role, theirs),
                Action::Resume => self.resume(role),
                _ => {}
            }
        }
    }

    fn is_open(&mut self, role: Role) -> &mut bool {
        let link = &mut self.fabric.link;
        if role == Role::Sender { &mut link.sender_is_open } else { &mut link.receiver_is_open }
    }

    /// Finds all, some or none of the completions that nobody had seen.
    fn fence(&mut self, role: Role) -> Delivered {
        let drains = std::mem::take(self.is_open(role)) && !self.rng.one_in(3);
        if role == Role::Sender {
            while drains && self.take_acknowledgements() && !self.rng.one_in(4) {}
            self.sender.delivered()
        } else {
            while drains && self.take_immediates() && !self.rng.one_in(4) {}
            self.receiver.delivered()
        }
    }

    fn settle(&mut self, role: Role, theirs: &Delivered) {
        assert!(!*self.is_open(role), "an end settled before it fenced");
        let World { sender, receiver, stats, .. } = self;
        let (undelivered, arrived) = (sender.undelivered(), receiver.arrived());
        match role {
            Role::Sender => sender.settle(theirs),
            Role::Receiver => receiver.settle(theirs).unwrap(),
        }
        stats.sends_settled += undelivered - sender.undelivered();
        stats.receives_settled += (receiver.arrived() - arrived) as usize;
    }

    fn connect(&mut self, role: Role, theirs: QpSetInfo) {
        assert_eq!(theirs.params.layout.seed, self.fabric.link.params.layout.seed, "QPs of another epoch");
        if self.control.cannot_connect == Some(role) {
            self.control.failed_to_connect = self.control.cannot_connect.take();
            return;
        }
        if role == Role::Receiver {
            self.targets.register(self.control.of(role).epoch());
        }
        assert!(!std::mem::replace(self.is_open(role), true), "an end connected twice in one epoch");
        self.control.of(role).on_qps_connected(theirs);
    }

    fn resume(&mut self, role: Role) {
        assert!(*self.is_open(role), "an end resumed on QPs that are fenced");
        let World { sender, receiver, fabric, stats, .. } = self;
        let params = fabric.link.params;
        if role == Role::Sender {
            stats.replays += sender.undelivered();
            sender.resume(params.layout, params.max_write);
        } else {
            receiver.resume(params.layout, params.window);
        }
    }
}
