//! Runs the built `keel`, and gives it a job to look at.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::{array, env, fs};

use keel_rig::fabric::{A0, A1, B0, B1, Fault, Layout, Nic, Wiring};
use keel_rig::{Cluster, ENDLESS, Order, Rank, Settings, Stream, wait_until};
use serde_json::Value;

/// The NIC of each of [`Job::ranks`].
pub const NIC_OF_RANK: [Nic; 4] = [A0, B0, A1, B1];

/// The tool, with nothing in its environment but `PATH`.
pub fn keel(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keel"));
    command.args(arguments).env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|cause| panic!("{cause}: {self:?}"))
    }
}

/// Four NICs on one switch, and a directory of query sockets that no other test sees.
pub struct Job {
    pub cluster: Cluster,
}

impl Deref for Job {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Job {
    pub fn new() -> Self {
        Self::on(Cluster::with_layout(Layout::two_rails(Wiring::Flat), 0))
    }

    pub fn on(cluster: Cluster) -> Self {
        let job = Self { cluster };
        fs::create_dir(job.sockets()).unwrap();
        job
    }

    pub fn sockets(&self) -> PathBuf {
        self.cluster.path("sockets")
    }

    /// A process that has called `init`, and may use only these NICs. Dropping it kills it.
    pub fn rank(&self, number: usize, nics: &[Nic], settings: Settings) -> Rank {
        let rank = self.start(nics, &[], &[&[("RANK", &*number.to_string())], settings].concat());
        rank.order(Order::Init { table: 12 });
        rank
    }

    /// Ranks from 0, with one NIC each, so that none has a standby.
    pub fn ranks<const N: usize>(&self, settings: Settings) -> [Rank; N] {
        array::from_fn(|number| self.rank(number, &[NIC_OF_RANK[number % NIC_OF_RANK.len()]], settings))
    }

    /// The tool in this job's environment, not yet started.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = keel(arguments);
        command.envs(self.environment());
        command
    }

    pub fn keel(&self, arguments: &[&str]) -> Run {
        Run::of(&mut self.command(arguments))
    }
}

/// Connects each rank to the next. Stream `n` leads from rank `n`, and stops after that many messages.
pub fn ring<const N: usize>(ranks: &[Rank; N], messages: u64) -> [Stream<'_>; N] {
    let streams: [_; N] = array::from_fn(|at| ranks[at].connect_to(&ranks[(at + 1) % N], messages));
    streams.iter().for_each(|stream| stream.await_messages(if messages == ENDLESS { 1 } else { messages }));
    streams
}

#[test]
fn a_ring_streams_through_an_injected_fault() {
    let job = Job::new();
    let ranks = [job.rank(0, &[A0, A1], &[]), job.rank(1, &[B0], &[])];
    ranks[0].order(Order::UseDevices(job.names(&[A0, A1])));
    let streams = ring(&ranks, ENDLESS);
    job.inject(B0, Fault::Cable);
    wait_until("a hold", || ranks[1].each("sessions", "state") == ["recovering"; 2]);
    job.repair(B0, Fault::Cable);
    streams.into_iter().for_each(Stream::finish);
}

#[test]
fn the_tool_sees_the_nics_of_the_ranks() {
    let job = Job::new();
    let ([rank], run) = (job.ranks(&[]), job.keel(&["devices"]));
    assert!(rank.log().concat().contains(&job.name(A0)));
    assert!(NIC_OF_RANK.iter().all(|&nic| run.out.contains(&job.name(nic))), "{run:?}");
}
