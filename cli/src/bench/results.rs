//! What a run found. This is the JSON document, which `docs/bench.md` describes.

use serde::{Deserialize, Serialize};

use super::protocol::Load;
use super::rank_info::RankInfo;
use super::standard::Standard;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub version: u32,
    pub healthy: bool,
    /// What stands in for a NIC at any rank.
    pub emulated_by: Vec<String>,
    pub all_pairs: bool,
    pub all_rails: bool,
    pub load: Load,
    pub rounds: usize,
    /// For links over the fabric, or for loopback links if there are no others.
    pub standard: Option<Standard>,
    pub outliers: Vec<Outlier>,
    pub warnings: Vec<String>,
    pub ranks: Vec<RankInfo>,
    pub links: Vec<Link>,
}

/// Two ranks on one rail.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Link {
    pub ends: [End; 2],
    pub rail: usize,
    /// Both ends are one NIC, so nothing crosses a cable.
    pub loopback: bool,
    pub state: State,
    pub detail: Option<String>,
    pub latency_us: Option<f64>,
    /// What each end sends to the other.
    pub gbps: Option<[f64; 2]>,
    pub attempts: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct End {
    pub rank: usize,
    pub host: String,
    pub nic: Option<String>,
    /// The same for all ranks that share the NIC.
    #[serde(skip)]
    pub nic_id: Option<usize>,
    /// `None` if the NIC cannot be used.
    #[serde(skip)]
    pub device: Option<i32>,
}

/// Of what the two ends report, the later state tells more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Ok,
    Slow,
    Failed,
    Unreachable,
    Rerouted,
    Down,
    Corrupt,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Slow => "slow",
            Self::Failed => "failed",
            Self::Unreachable => "unreachable",
            Self::Rerouted => "rerouted",
            Self::Down => "down",
            Self::Corrupt => "corrupt",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Outlier {
    pub kind: Kind,
    pub name: String,
    pub detail: String,
    /// The bad links that it accounts for, by position in [`Results::links`].
    pub links: Vec<usize>,
}

/// From the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Link,
    Nic,
    Rank,
    Host,
    Rail,
}

impl Link {
    pub fn name(&self) -> String {
        format!("{} <-> {}", self.ends[0].name(), self.ends[1].name())
    }
}

impl End {
    pub fn name(&self) -> String {
        format!("rank {} ({})", self.rank, self.place())
    }

    pub fn place(&self) -> String {
        self.nic.as_ref().map_or(self.host.clone(), |nic| format!("{} {nic}", self.host))
    }
}
