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
pub struct EpochMsg<E> {
    pub epoch: u32,
    pub kind: EpochMsgKind<E>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EpochMsgKind<E> {
    /// My queue pairs have stopped for good, and this is what I saw.
    Fenced(Delivered),
    /// Connect to these.
    QpSetInfo(E),
    /// The sender's queue pairs are ready for credits.
    Go,
}

pub trait End {
    type QpSetInfo;

    /// When this succeeds, the NIC touches no buffer of the session. It may be called again.
    fn fence(&mut self) -> Result<Delivered>;
    fn settle(&mut self, theirs: &Delivered) -> Result<()>;
    /// Connects to the other end's queue pairs and returns ours. `None` means that the path failed, and that
    /// this end will see to a new epoch.
    fn connect(&mut self, theirs: Self::QpSetInfo) -> Result<Option<Self::QpSetInfo>>;
    fn resume(&mut self);
    fn send(&mut self, step: EpochMsg<Self::QpSetInfo>);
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
pub struct EpochHandshake {
    role: Role,
    pub epoch: u32,
    pub phase: Phase,
}

impl EpochHandshake {
    pub fn new(role: Role) -> Self {
        Self { role, epoch: 0, phase: Phase::Agreed }
    }

    /// Gives the epoch up. The sender begins the next one; the receiver must ask it to.
    pub fn abandon(&mut self, end: &mut impl End) -> Result<()> {
        self.phase = Phase::Broken;
        let ours = end.fence()?;
        if self.role == Role::Sender {
            self.epoch += 1;
            self.enter(Phase::Fencing, EpochMsgKind::Fenced(ours), end);
        }
        Ok(())
    }

    /// The sender, in [`Phase::Agreed`], has built its queue pairs.
    pub fn offer<T: End>(&mut self, ours: T::QpSetInfo, end: &mut T) {
        self.enter(Phase::Connecting, EpochMsgKind::QpSetInfo(ours), end);
    }

    pub fn handle<T: End>(&mut self, step: EpochMsg<T::QpSetInfo>, end: &mut T) -> Result<()> {
        match (self.role, self.phase, step.kind) {
            (Role::Receiver, _, EpochMsgKind::Fenced(theirs)) if step.epoch > self.epoch => {
                self.epoch = step.epoch;
                let ours = end.fence()?;
                end.settle(&theirs)?;
                self.enter(Phase::Agreed, EpochMsgKind::Fenced(ours), end);
            }
            _ if step.epoch != self.epoch => {}
            (Role::Sender, Phase::Fencing, EpochMsgKind::Fenced(theirs)) => {
                end.settle(&theirs)?;
                self.phase = Phase::Agreed;
            }
            (Role::Receiver, Phase::Agreed, EpochMsgKind::QpSetInfo(theirs)) => match end.connect(theirs)? {
                Some(ours) => self.enter(Phase::Connecting, EpochMsgKind::QpSetInfo(ours), end),
                None => self.phase = Phase::Broken,
            },
            (Role::Sender, Phase::Connecting, EpochMsgKind::QpSetInfo(theirs)) => {
                match end.connect(theirs)? {
                    Some(_) => {
                        end.resume();
                        self.enter(Phase::Running, EpochMsgKind::Go, end);
                    }
                    None => self.phase = Phase::Broken,
                }
            }
            (Role::Receiver, Phase::Connecting, EpochMsgKind::Go) => {
                end.resume();
                self.phase = Phase::Running;
            }
            _ => {}
        }
        Ok(())
    }

    fn enter<T: End>(&mut self, phase: Phase, kind: EpochMsgKind<T::QpSetInfo>, end: &mut T) {
        self.phase = phase;
        end.send(EpochMsg { epoch: self.epoch, kind });
    }
}
