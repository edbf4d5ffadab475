//! What peers say to each other.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::ProcessKey;
use crate::config::Config;
use crate::device::MAX_NICS;
use crate::path::inventory::Inventory;
use crate::path::{NicSet, Rail};
use crate::recovery::handshake::EpochMsg;
use crate::transfer::Role;
use crate::transfer::{Delivered, QpLayout};
use crate::verbs::{Address, Ece};

/// In characters.
const LONGEST_NIC_NAME: usize = 80;
const LONGEST_NIC_REASON: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub key: ProcessKey,
    pub host: String,
    pub pid: u32,
    /// Where its listener is, best first.
    pub addresses: Vec<SocketAddr>,
    /// The launcher's. It follows the greeting, where a Keel that does not know of it never looks.
    #[serde(skip)]
    pub rank: Option<u32>,
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} pid {}", printable(&self.host), self.pid)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Sent first, and again after every change.
    Inventory(Inventory),
    /// Asks only to be acknowledged.
    Ping,
    /// `id` is the sender's number for the session.
    Session { id: u64, to: Role, signal: SessionMsg },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SessionMsg {
    /// To the receiver: a session for the listener with this token.
    Open {
        token: u128,
    },
    /// To the receiver: it can build its queue pairs for these terms while the sender builds its own.
    Prepare {
        epoch: u32,
        params: EpochParams,
    },
    Epoch(EpochMsg<QpSetInfo>),
    /// To the receiver: `connect` has returned, so `accept` may.
    Accept,
    /// To the receiver: why the next epoch begins.
    Recovering {
        cause: String,
        planned: bool,
    },
    /// To the sender. Unless it is `certain`, the receiver's lanes are still up and it only misses acknowledgements.
    Suspect {
        epoch: u32,
        rail: Option<u8>,
        cause: String,
        certain: bool,
    },
    /// To the sender: the acknowledgements came after all.
    StallCleared,
    /// To the sender: the receiver has fenced this epoch for a drill.
    Drill {
        epoch: u32,
    },
    /// To the sender: the NICs to which the receiver's GPU memory lets it move.
    AllowedNics(NicSet),
    Probe {
        number: u32,
        nic: u8,
        mtu: u32,
        class: TrafficClass,
        from: QpInfo,
    },
    ProbeReady {
        number: u32,
        answer: Result<(QpInfo, RemoteBlock), String>,
    },
    ProbeDone {
        number: u32,
    },
    /// To the sender: it took so long that the probe was freed. That says nothing about the path.
    ProbeExpired {
        number: u32,
    },
    /// This end is fenced for good.
    Close {
        delivered: Delivered,
        failure: Option<String>,
    },
}

/// One queue pair, as its peer must know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpInfo {
    pub address: Address,
    pub qpn: u32,
    pub psn: u32,
    pub ece: Option<Ece>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBlock {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficClass {
    pub sl: u8,
    pub tc: u8,
}

impl TrafficClass {
    pub fn for_credits(self, config: &Config) -> Self {
        Self { tc: config.fifo_tc.unwrap_or(self.tc), ..self }
    }
}

/// What the sender decided for an epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochParams {
    pub rails: Vec<Rail>,
    pub layout: QpLayout,
    pub class: TrafficClass,
    /// The rails in words, for the receiver's log.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpSetInfo {
    pub params: EpochParams,
    pub qps: Vec<QpInfo>,
    /// Where credits go at the sender, and where they are staged at the receiver.
    pub ring: RemoteBlock,
    /// The longest write that every NIC of this end takes.
    pub longest_write: u32,
}

/// Cuts a peer's inventory down to what is used. Its texts are repeated for every pair of NICs, and in many logs.
pub(super) fn sanitize(inventory: &mut Inventory) {
    let cut = |text: &mut String, most| *text = printable(text).chars().take(most).collect();
    inventory.0.truncate(MAX_NICS);
    for nic in &mut inventory.0 {
        cut(&mut nic.name, LONGEST_NIC_NAME);
        nic.address.as_mut().err().into_iter().for_each(|reason| cut(reason, LONGEST_NIC_REASON));
    }
}

/// A peer's text, made safe for one line of a log or a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { '?' } else { letter }).collect()
}
