//! What peers say to each other.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ProcessKey;
use crate::config::Config;
use crate::device::{MAX_ADDRESSES, MAX_NICS};
use crate::error::{Cause, End, Error, Kind};
use crate::observe::status::Degradation;
use crate::path::inventory::Inventory;
use crate::path::nic_health::NicReading;
use crate::path::penalty::PenaltyChange;
use crate::path::spread::Spread;
use crate::path::table::Lateness;
use crate::path::{NicSet, Pair, Priority, Rail};
use crate::transfer::Role;
use crate::transfer::{Delivered, QpLayout, QpMask};
use crate::verbs::{Address, Ece};

/// In characters.
const MAX_NAME_LEN: usize = 80;
const MAX_REASON_LEN: usize = 1024;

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
    Session { id: u64, to: Role, message: SessionMsg },
    /// A connection has waited long for the addressee, which is to save its status too.
    LongWait,
}

/// What the two ends of a session say to each other. `recovery/state.rs` shows their order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SessionMsg {
    /// To the receiver: a session for the listener with this token.
    Open {
        token: u128,
    },
    Epoch {
        epoch: u32,
        message: EpochMsg,
    },
    /// To the receiver: `connect` has returned, so `accept` may.
    Accept,
    /// To the receiver: why the next epoch begins.
    Recovering {
        reason: ErrorInfo,
        is_planned: bool,
        is_urgent: bool,
    },
    /// To the sender. Unless it `is_certain`, the receiver's QPs are still up and it only misses acknowledgements.
    Suspect {
        epoch: u32,
        rail: Option<u8>,
        reason: ErrorInfo,
        silent: QpMask,
        is_certain: bool,
        is_urgent: bool,
    },
    /// A connection that was moving in the background is now in use at this end.
    Expedite,
    /// To the sender: the receiver's hold has run out, and is this long. Only the sender can tell what counts against it.
    Hold(Duration),
    /// To the sender: the acknowledgements came after all.
    StallCleared,
    /// To the sender: the receiver gives this epoch up with no fault, as for a drill.
    Rebuild {
        epoch: u32,
        reason: ErrorInfo,
    },
    /// To the sender: the receiver's NICs, without those that have proved unable to reach its GPU memory.
    AllowedNics(NicSet),
    /// To the receiver: connect a QP at this GID of your `nic` to this one. `recovery/probe.rs` has the rest.
    Probe {
        number: u32,
        nic: u8,
        gid_index: u8,
        from: QpInfo,
        params: ProbeParams,
    },
    /// My probe QP is connected, and this is where to write; or why my part failed.
    ProbeReady {
        number: u32,
        answer: Result<(QpInfo, RemoteBlock), String>,
    },
    /// To the sender: a call of my part has blocked, or my write is unacknowledged.
    ProbeLate {
        number: u32,
        lateness: Lateness,
    },
    ProbeDone {
        number: u32,
    },
    /// To the sender: the probe took so long that it was freed, or it is declined. That says nothing about the path.
    ProbeExpired {
        number: u32,
    },
    /// This end is fenced for good.
    Close {
        delivered: Delivered,
        failure: Option<ErrorInfo>,
    },
    /// To the receiver: may the next epoch be striped over several standbys?
    StripeRequest(Priority),
    /// To the sender: the finest spread that the receiver allows.
    StripeReply(Spread),
    /// To the receiver: what has this NIC of yours received?
    NicQuery {
        nic: u8,
        begins_comparison: bool,
    },
    /// To the sender. `None` declines the comparison.
    NicReport(Option<NicReading>),
    /// To the receiver: a comparison's verdict on this NIC of yours.
    Penalty {
        nic: u8,
        change: PenaltyChange,
    },
    /// To the receiver: the pairs that NCCL chose, and that this epoch is not on.
    Displaced(Vec<Displacement>),
    /// To the receiver: why the connection stays on a marked NIC.
    Stays(ErrorInfo),
}

/// A pair that a session is not on, and the end that is to blame, as the holder or the message's author sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Displacement {
    pub pair: Pair,
    pub end: End,
    pub reason: Degradation,
}

/// A step of the handshake that ends one epoch and begins the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum EpochMsg {
    /// My QPs have stopped for good, and this is what I saw delivered.
    Fenced(Delivered),
    /// To the receiver: create your QPs for this path.
    Prepare(EpochParams),
    /// Connect to these.
    Qps(QpSetInfo),
    /// To the receiver: my QPs are ready for credits.
    Go,
    /// To the receiver: create the next epoch's QPs for this path, while this epoch's go on working.
    PrepareMove { params: EpochParams, reason: ErrorInfo },
    /// Like `Fenced`, and I still have the QPs of the move.
    Switch(Delivered),
    /// I have given up the move whose layout has this seed. With a `failure`, my QPs for it could not be made.
    CancelMove { seed: u64, failure: Option<(Option<u8>, ErrorInfo)> },
}

/// An error on its way to the peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorInfo {
    cause: Cause,
    /// As the process that sent it sees it.
    end: End,
    text: String,
}

impl From<&Error> for ErrorInfo {
    fn from(error: &Error) -> Self {
        Self { cause: error.cause(), end: error.end(), text: error.to_string() }
    }
}

impl ErrorInfo {
    /// The error as the process that received it sees it, with `prefix` before its text.
    pub fn to_error(&self, prefix: &str) -> Error {
        let text = format!("{prefix}{}", printable(&self.text));
        Error::caused_by(self.cause, text).with_kind(Kind::Remote).at(self.end.opposite())
    }
}

/// One QP, as its peer must know it.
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

/// What the sender decided for a probe.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeParams {
    pub kind: ProbeKind,
    pub mtu: u32,
    pub class: TrafficClass,
    pub flow_label: u16,
    pub priority: Priority,
    pub timers: ProbeTimers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeKind {
    Plain,
    /// For a QP that the connection can do without. A receiver with many connections declines it.
    ExtraQp,
    Load {
        milliseconds: u16,
    },
}

/// In milliseconds. `recovery/timers.rs` derives the rest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeTimers {
    /// The least that has been measured with this peer.
    pub round_trip: u16,
    pub timeout: u16,
}

/// What the sender decided for an epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochParams {
    pub rails: Vec<Rail>,
    pub layout: QpLayout,
    pub class: TrafficClass,
    /// By QP.
    pub flow_labels: Vec<u16>,
}

/// One end's QPs for an epoch, as its peer must know them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpSetInfo {
    pub params: EpochParams,
    pub qps: Vec<QpInfo>,
    /// Where credits go at the sender, and where they are prepared at the receiver.
    pub ring: RemoteBlock,
    /// By rail, what the peer's empty writes are to name.
    pub empty_targets: Vec<RemoteBlock>,
    /// The longest write that every NIC of this end takes.
    pub max_write: u32,
}

/// Cuts a peer's inventory down to what is used. Its texts are repeated for every pair of NICs, and in many logs.
pub(super) fn sanitize(inventory: &mut Inventory) {
    let cut = |text: &mut String, max| *text = printable(text).chars().take(max).collect();
    cut(&mut inventory.host, MAX_NAME_LEN);
    inventory.nics.truncate(MAX_NICS);
    for nic in &mut inventory.nics {
        cut(&mut nic.name, MAX_NAME_LEN);
        nic.other_addresses.list.truncate(MAX_ADDRESSES - 1);
        for text in nic.address.as_mut().err().into_iter().chain(&mut nic.arp_flux) {
            cut(text, MAX_REASON_LEN);
        }
    }
}

/// A peer's text, made safe for one line of a log or a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { '?' } else { letter }).collect()
}
