//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::step::{self, ScheduledStep};

/// Runs checked collectives under an unmodified NCCL or RCCL. CUDA or HIP, and the GPUs, are stood in for.
///
/// The NICs are softverbs', except in the Soft-RoCE guest. NCCL's and Keel's variables pass through.
#[derive(Parser)]
#[command(name = "keel-job", after_help = step::help())]
pub struct Options {
    /// The release of NCCL, which is fetched if need be
    #[arg(long, default_value = "2.32.3", value_name = "RELEASE")]
    pub nccl: String,
    /// Run Debian 13's RCCL instead
    #[arg(long, conflicts_with = "nccl")]
    pub rccl: bool,
    /// Run this libnccl.so.2 instead
    #[arg(long, conflicts_with_all = ["nccl", "rccl"], value_name = "PATH")]
    pub library: Option<PathBuf>,
    /// The transport: this build of Keel, one of NCCL's own, or whichever the environment selects
    #[arg(long, default_value = "keel", value_parser = ["keel", "IB", "Socket", "environment"])]
    pub net: String,
    /// One of softverbs' named machines, or `default`. Without it: SOFTVERBS_FABRIC if that is set, else hgx
    #[arg(long)]
    pub machine: Option<String>,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    pub hosts: u16,
    /// The ranks on each host
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub gpus: u16,
    /// The GPUs' memory. In the guest it is always plain
    #[arg(long, value_enum, default_value_t = Memory::Device)]
    pub memory: Memory,
    /// The compute capability. From 90, NCCL does not flush
    #[arg(long, default_value_t = 90)]
    pub sm: u16,
    /// The GPUs cannot do GPUDirect RDMA
    #[arg(long)]
    pub no_gdr: bool,
    /// The GPUs can export dma-bufs
    #[arg(long)]
    pub dma_buf: bool,
    /// Seconds after which an operation counts as hung
    #[arg(long, default_value_t = 60)]
    patience: u64,
    /// Seconds after which the job is killed
    #[arg(long, default_value_t = 300)]
    pub timeout: u64,
    /// [RANK@]STEP[=ARGUMENT[,ARGUMENT]]
    #[arg(required = true)]
    pub steps: Vec<ScheduledStep>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Memory {
    /// Ordinary pages
    Plain,
    /// It faults under the CPU
    Device,
    /// The same, and a NIC's writes stay invisible until they are flushed
    NeedsFlush,
}

impl Options {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.patience)
    }

    pub fn ranks(&self) -> usize {
        usize::from(self.hosts) * usize::from(self.gpus)
    }
}
