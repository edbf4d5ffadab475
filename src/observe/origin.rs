//! Which process this is, in the terms that an operator knows it by.

use serde::{Deserialize, Serialize};

/// The rank variables of torchrun, Open MPI, MPICH, PMIx and Slurm. The innermost launcher comes first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    pub pid: u32,
    /// The rank that the launcher set, if any.
    pub rank: Option<u32>,
}

impl Origin {
    pub fn here() -> Self {
        Self {
            host: host(),
            pid: std::process::id(),
            rank: RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()),
        }
    }
}

/// A NIC of this host as messages name it, `mlx5_0@host`: hosts are alike, and a message may be read at the peer.
pub(crate) fn at_this_host(nic: &str) -> String {
    format!("{nic}@{}", host())
}

fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
