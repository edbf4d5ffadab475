//! A link, which is what the benchmark measures: two ranks on one rail.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Link {
    pub ends: [End; 2],
    pub rail: usize,
    /// Both ends are one NIC, so nothing crosses a cable.
    pub loopback: bool,
    pub state: State,
    pub detail: Option<String>,
    pub latency_us: Option<f64>,
    /// The bandwidth from each end to the other.
    pub gbps: Option<[f64; 2]>,
    pub attempts: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct End {
    pub rank: usize,
    pub host: String,
    pub nic: Option<String>,
    /// Identifies the NIC: ranks that share one have the same number.
    #[serde(skip)]
    pub nic_id: Option<usize>,
    /// NCCL's number for the NIC, or `None` if it cannot be used.
    #[serde(skip)]
    pub device: Option<i32>,
}

/// A link's state. If its ends report different ones, the later in this list wins.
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

impl Link {
    pub fn why(&self) -> &str {
        self.detail.as_deref().unwrap_or_default()
    }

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
