//! The options that choose the table under test.

use std::path::PathBuf;

use keel_driver::{Library, Nccl, Result, Table};

/// Which table to drive.
#[derive(clap::Args)]
pub struct Subject {
    /// The version of the plugin's table
    #[arg(long, value_name = "VERSION", default_value_t = 12, value_parser = clap::value_parser!(u32).range(6..=12))]
    table: u32,
    /// The plugin [default: libnccl-net-keel.so beside this program]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
    /// Drive NVIDIA's own verbs transport, from this libnccl.so.2
    #[arg(long, value_name = "PATH", conflicts_with_all = ["table", "library"])]
    nvidia: Option<PathBuf>,
}

impl Subject {
    pub fn is_nvidia(&self) -> bool {
        self.nvidia.is_some()
    }

    pub fn load(&self) -> Result<Table> {
        match (&self.nvidia, &self.library) {
            (Some(nccl), _) => Nccl::open(nccl)?.verbs_table(),
            (None, Some(plugin)) => Library::open(plugin)?.table(self.table),
            (None, None) => Library::keel()?.table(self.table),
        }
    }
}
