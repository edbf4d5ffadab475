//! The steps of a job. Each acts on the newest communicator. Counts are of 32-bit words.

use std::path::PathBuf;
use std::str::FromStr;

use clap::{CommandFactory, Parser};

#[derive(Clone, Parser)]
#[command(multicall = true, disable_help_subcommand = true)]
pub enum Step {
    /// Makes a communicator of all ranks
    Init,
    /// The same, with several GPUs in each process. They need `together`
    InitSeveral { gpus: usize },
    /// Begins to make a communicator, and aborts it
    AbortInit { after_ms: u64 },
    /// Makes a communicator of the ranks that are equal modulo PARTS
    Split { parts: i32 },
    /// Makes a communicator without one rank
    Shrink { rank: i32 },
    /// The same, with NCCL_SHRINK_ABORT
    ShrinkAbort { rank: i32 },
    /// ncclCommDestroy
    Destroy,
    /// ncclCommAbort
    Abort,
    /// Makes the communicator before the newest the newest. What follows waits for the other's stream
    Swap,
    /// Registers the input and the output
    Register,
    /// Undoes that. Destroying a communicator first can crash NCCL
    Deregister,

    /// Checked all-reduces
    AllReduce {
        count: usize,
        #[arg(default_value_t = 1)]
        times: usize,
    },
    /// A checked all-gather, of COUNT from each rank
    AllGather { count: usize },
    /// A checked reduce-scatter, of COUNT to each rank
    ReduceScatter { count: usize },
    /// Checked sends to each rank, and receives from each
    AllToAll {
        count: usize,
        #[arg(default_value_t = 1)]
        times: usize,
    },
    /// All four, at counts from 1 to MAX. Under RCCL, the first and the last
    Sizes { max: usize },
    /// The same, again and again until a file exists. Rank 0 reports each count
    SizesUntil { max: usize, file: PathBuf },
    /// Checked all-reduces on all communicators at once
    Together { count: usize, times: usize },
    /// Starts an all-reduce, and leaves it open
    Start { count: usize },
    /// Waits for that, and checks it
    Finish,
    /// Starts a send, and leaves it open
    Send { peer: i32, count: usize },
    /// Starts a receive, and leaves it open
    Recv { peer: i32, count: usize },
    /// Waits for those
    Wait,
    /// All-reduces until NCCL has an error, and prints ncclGetLastError
    UntilError { count: usize },

    /// Notes the numbers of descriptors and threads
    Baseline,
    /// Fails if a QP, CQ, MR or PD is left, or if there are more descriptors or threads than at `baseline`
    NoLeaks,
    /// Prints the processor time of NCCL's progress threads so far. It needs NCCL_SET_THREAD_NAME=1
    ProxyTime,

    /// Waits for the other living ranks, outside NCCL
    Barrier,
    /// Sleeps
    Sleep { ms: u64 },
    /// Stalls the GPU in its next kernel, after some rounds of work
    StallGpu {
        ms: u64,
        #[arg(default_value_t = 0)]
        rounds: u32,
    },
    /// Dies of SIGKILL, at once or later. That does not fail the job
    Kill {
        #[arg(default_value_t = 0)]
        after_ms: u64,
    },
    /// Stops itself with SIGSTOP
    Stop,
    /// Has its TCP sockets drop all that comes, as if its host had crashed
    DropTcp,
    /// Takes a port of softverbs down, on every host
    LinkDown { device: String },
    /// Brings it up again
    LinkUp { device: String },
    /// Limits its rate
    LinkRate { device: String, bytes_per_s: u64 },
    /// Ends the NTH work request from now with an ibv_wc_status, on softverbs
    FailWork { nth: u64, status: u32 },
    /// Runs a shell command, which must succeed
    Shell { command: Vec<String> },
    /// Sets NAME=VALUE from the start of the process
    Env { assignment: Vec<String> },
}

/// A step, for all ranks or for one.
#[derive(Clone)]
pub struct ScheduledStep {
    pub rank: Option<usize>,
    pub step: Step,
    /// As it was given, without the rank.
    pub text: String,
}

impl ScheduledStep {
    pub fn is_for(&self, rank: usize) -> bool {
        self.rank.is_none_or(|only| only == rank)
    }
}

impl FromStr for ScheduledStep {
    type Err = clap::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let for_one = text.split_once('@').and_then(|(rank, rest)| Some((Some(rank.parse().ok()?), rest)));
        let (rank, text) = for_one.unwrap_or((None, text));
        let words = match text.split_once('=') {
            Some((name, arguments)) => [name].into_iter().chain(arguments.split(',')).collect(),
            None => vec![text],
        };
        Ok(Self { rank, step: Step::try_parse_from(words)?, text: text.into() })
    }
}

/// The list of steps, for `--help`.
pub fn help() -> String {
    let line = |step: &clap::Command| {
        let arguments: Vec<_> =
            step.get_positionals().map(|argument| argument.get_id().as_str().to_uppercase()).collect();
        let usage = format!("{}={}", step.get_name(), arguments.join(","));
        format!("  {:26}{}\n", usage.trim_end_matches('='), step.get_about().unwrap_or_default())
    };
    let lines: String = Step::command().get_subcommands().map(line).collect();
    format!("Steps act on the newest communicator, and count in 32-bit words:\n{lines}")
}
