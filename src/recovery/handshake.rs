//! How two ends get from one epoch to the next: fence, agree on what was delivered, rebuild, resume.
//!
//! The sender leads. Whatever goes wrong on the way, it begins again under a higher epoch, and steps that belong
//! to another epoch or come twice are ignored. Epoch 0, the first, has nothing to fence.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::transfer::Delivered;
use crate::transfer::Role;

/// `E` is what one end must know of the other's queue pairs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step<E> {
    pub epoch: u32,
    pub kind: StepKind<E>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepKind<E> {
    /// My queue pairs have stopped for good, and this is what I saw.
    Fenced(Delivered),
    /// Connect to these.
    Endpoints(E),
    /// The sender's queue pairs are ready for credits.
    Go,
}

pub trait End {
    type Endpoints;

    /// When this succeeds, the NIC touches no buffer of the session. It may be called again.
    fn fence(&mut self) -> Result<Delivered>;
    fn settle(&mut self, theirs: &Delivered) -> Result<()>;
    /// Connects to the other end's queue pairs and returns ours. `None` means that the path failed, and that
    /// this end will see to a new epoch.
    fn connect(&mut self, theirs: Self::Endpoints) -> Result<Option<Self::Endpoints>>;
    fn resume(&mut self);
    fn send(&mut self, step: Step<Self::Endpoints>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The sender waits for the receiver to fence.
    Fencing,
    /// Both ends know what was delivered. The sender looks for a path.
    Agreed,
    /// This end has sent its endpoints.
    Connecting,
    Running,
    /// This end has given the epoch up.
    Broken,
}

#[derive(Clone, Copy)]
pub struct Agreement {
    role: Role,
    pub epoch: u32,
    pub phase: Phase,
}

impl Agreement {
    pub fn new(role: Role) -> Self {
        Self { role, epoch: 0, phase: Phase::Agreed }
    }

    /// Gives the epoch up. The sender begins the next one; the receiver must ask it to.
    pub fn abandon(&mut self, end: &mut impl End) -> Result<()> {
        self.phase = Phase::Broken;
        let ours = end.fence()?;
        if self.role == Role::Sender {
            self.epoch += 1;
            self.enter(Phase::Fencing, StepKind::Fenced(ours), end);
        }
        Ok(())
    }

    /// The sender, in [`Phase::Agreed`], has built its queue pairs.
    pub fn offer<T: End>(&mut self, ours: T::Endpoints, end: &mut T) {
        self.enter(Phase::Connecting, StepKind::Endpoints(ours), end);
    }

    pub fn handle<T: End>(&mut self, step: Step<T::Endpoints>, end: &mut T) -> Result<()> {
        match (self.role, self.phase, step.kind) {
            (Role::Receiver, _, StepKind::Fenced(theirs)) if step.epoch > self.epoch => {
                self.epoch = step.epoch;
                let ours = end.fence()?;
                end.settle(&theirs)?;
                self.enter(Phase::Agreed, StepKind::Fenced(ours), end);
            }
            _ if step.epoch != self.epoch => {}
            (Role::Sender, Phase::Fencing, StepKind::Fenced(theirs)) => {
                end.settle(&theirs)?;
                self.phase = Phase::Agreed;
            }
            (Role::Receiver, Phase::Agreed, StepKind::Endpoints(theirs)) => match end.connect(theirs)? {
                Some(ours) => self.enter(Phase::Connecting, StepKind::Endpoints(ours), end),
                None => self.phase = Phase::Broken,
            },
            (Role::Sender, Phase::Connecting, StepKind::Endpoints(theirs)) => match end.connect(theirs)? {
                Some(_) => {
                    end.resume();
                    self.enter(Phase::Running, StepKind::Go, end);
                }
                None => self.phase = Phase::Broken,
            },
            (Role::Receiver, Phase::Connecting, StepKind::Go) => {
                end.resume();
                self.phase = Phase::Running;
            }
            _ => {}
        }
        Ok(())
    }

    fn enter<T: End>(&mut self, phase: Phase, kind: StepKind<T::Endpoints>, end: &mut T) {
        self.phase = phase;
        end.send(Step { epoch: self.epoch, kind });
    }
}
