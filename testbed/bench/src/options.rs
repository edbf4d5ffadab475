//! The options of `keel-bench run`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;

use crate::contender::USUAL;

#[derive(clap::Args)]
pub struct Options {
    /// See `list`
    #[arg(required = true, value_name = "MEASURE")]
    pub measures: Vec<String>,
    /// Any of the default ones, or the path of another plugin with a v12 table
    #[arg(short, long, value_delimiter = ',', default_values = USUAL)]
    pub contenders: Vec<String>,
    /// How many turns each contender gets [default: the measure's own number]
    #[arg(short, long, value_parser = value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// About how long a timed turn lasts
    #[arg(long, value_name = "MSEC", default_value_t = 200, value_parser = value_parser!(u64).range(1..=60_000))]
    turn: u64,
    /// The connection counts of `growth`
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_values = ["10", "100", "1000", "10000"],
        value_parser = value_parser!(u32).range(4..))]
    pub connections: Vec<u32>,
    /// The results file; its other measures are kept
    #[arg(long, value_name = "FILE")]
    pub results: PathBuf,
    /// The folder that holds nccl-RELEASE/libnccl.so.2
    #[arg(long, value_name = "FOLDER")]
    pub cache: PathBuf,
    /// The sender's RDMA device
    #[arg(long, value_name = "NAME[:PORT]")]
    pub device: Option<String>,
    /// The receiver's [default: the sender's]
    #[arg(long, value_name = "NAME[:PORT]")]
    pub peer_device: Option<String>,
    /// The sender's devices for `fused`, already shaped to 120 and 30 Mbit/s
    #[arg(long, value_name = "NAME,NAME")]
    pub rails: Option<String>,
    /// The receiver's [default: the sender's]
    #[arg(long, value_name = "NAME,NAME")]
    pub peer_rails: Option<String>,
    /// The receiver's host, which has this program and the libraries at the same paths [default: this one]
    #[arg(long, value_name = "HOST")]
    pub peer: Option<String>,
    /// Runs a command line on the peer, as `PROGRAM HOST LINE`
    #[arg(long, value_name = "PROGRAM", default_value = "ssh")]
    pub remote_shell: String,
}

pub fn name_and_port(device: &str) -> (&str, &str) {
    device.split_once(':').unwrap_or((device, "1"))
}

impl Options {
    pub fn folder(&self) -> &Path {
        self.results.parent().unwrap_or(Path::new("."))
    }

    pub fn turn(&self) -> Duration {
        Duration::from_millis(self.turn)
    }

    pub fn rounds(&self, usual: usize) -> usize {
        self.rounds.map_or(usual, usize::from)
    }

    /// Whose turn it is, through all rounds. Each round starts with the next contender.
    pub fn turns(&self, usual_rounds: usize, contenders: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.rounds(usual_rounds))
            .flat_map(move |round| (0..contenders).map(move |at| (round + at) % contenders))
    }
}
