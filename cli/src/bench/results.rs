//! What a run found. This is the JSON document, which `docs/bench.md` describes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::link::Link;
use super::rank_info::RankInfo;
use super::standard::Standard;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub version: u32,
    pub healthy: bool,
    /// The emulators, such as Soft-RoCE, that any rank uses in place of a NIC.
    pub emulated_by: Vec<String>,
    pub all_pairs: bool,
    pub all_rails: bool,
    pub load: Load,
    pub rounds: usize,
    /// The standard for links over the fabric, or for loopback links if there are no others.
    pub standard: Option<Standard>,
    pub outliers: Vec<Outlier>,
    pub warnings: Vec<String>,
    pub ranks: Vec<RankInfo>,
    pub links: Vec<Link>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub message_bytes: usize,
    pub time_ms: u64,
    pub verify_all: bool,
}

impl Load {
    pub const MAX_KIB: i64 = 64 << 10;

    pub fn time(&self) -> Duration {
        Duration::from_millis(self.time_ms)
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

/// What an outlier is, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Link,
    Nic,
    Rank,
    Host,
    Rail,
}
