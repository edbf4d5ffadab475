//! The transports that are compared.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub const KEEL: &str = "keel";
/// The one that the targets are set against.
pub const BASELINE: &str = "nccl-2.32.3";
pub const PERFTEST: &str = "perftest";
pub const USUAL: [&str; 4] = [KEEL, BASELINE, "nccl-2.21.5", PERFTEST];
pub const NCCL_FILE: &str = "libnccl.so.2";

/// A contender that has an `ncclNet` table.
pub struct Transport {
    pub name: String,
    pub library: PathBuf,
}

impl Transport {
    pub fn find(name: &str, cache: &Path) -> Result<Self> {
        let library = match name {
            KEEL => keel_rig::Keel::path(),
            _ if name.starts_with("nccl-") => cache.join(name).join(NCCL_FILE),
            _ => name.into(),
        };
        ensure!(library.is_file(), "contender {name}: there is no {}", library.display());
        Ok(Self { name: name.into(), library: library.canonicalize()? })
    }

    pub fn is_nvidia(&self) -> bool {
        self.library.ends_with(NCCL_FILE)
    }

    /// Before table v9, NVIDIA's transport fuses devices by itself, and fails on those that are not PCI.
    pub fn predates_fusion(&self) -> bool {
        self.name == "nccl-2.21.5"
    }
}
