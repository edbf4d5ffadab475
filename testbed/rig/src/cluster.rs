//! A fabric, the processes on it, and a folder for their files.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use keel_driver::DEFAULT_TIMEOUT;
use tempfile::TempDir;

use crate::fabric::{A0, Backend, Fabric, Fault, Layout, Nic, Shape, Side};
use crate::orders::{Order, RANK_VARIABLE};
use crate::process::Process;
use crate::rank::Rank;
use crate::wait::wait_for;

/// Environment variables.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// Longer than a rank's own waits, so that it can say what it waited for.
const ANSWER_TIMEOUT: Option<Duration> = Some(DEFAULT_TIMEOUT.saturating_mul(2));

/// A host that has the programs at the same paths, and runs a command line as `SHELL NAME LINE`.
pub struct RemoteHost {
    pub shell: String,
    pub name: String,
}

pub struct Cluster {
    fabric: Box<dyn Fabric>,
    /// Where side B's processes run, if not here.
    remote: Option<RemoteHost>,
    folder: TempDir,
}

impl Default for Cluster {
    fn default() -> Self {
        Self::new()
    }
}

impl Cluster {
    /// One NIC on each side.
    pub fn new() -> Self {
        Self::with_layout(Layout::ONE_RAIL, 0)
    }

    /// On Soft-RoCE in the guest, and elsewhere on softverbs. In the guest, clusters of one `slot` take turns.
    pub fn with_layout(layout: Layout, slot: usize) -> Self {
        let fabric = Backend::at_hand().fabric(slot, layout);
        Self::on(fabric.unwrap_or_else(|error| panic!("{error:#}")), None)
    }

    pub fn on(fabric: Box<dyn Fabric>, remote: Option<RemoteHost>) -> Self {
        Self { fabric, remote, folder: TempDir::new().unwrap() }
    }

    /// The verbs device's name.
    pub fn name(&self, nic: Nic) -> String {
        self.fabric.name(nic)
    }

    pub fn names(&self, nics: &[Nic]) -> Vec<String> {
        nics.iter().map(|&nic| self.name(nic)).collect()
    }

    /// The controls that only softverbs has, such as the cost of each verb.
    pub fn softverbs(&self) -> Option<&softverbs_control::Fabric> {
        self.fabric.softverbs()
    }

    pub fn inject(&self, nic: Nic, fault: Fault) {
        self.set_faults(&[(nic, fault)], true);
    }

    pub fn repair(&self, nic: Nic, fault: Fault) {
        self.set_faults(&[(nic, fault)], false);
    }

    /// Pulls the cable of side A's first NIC, or puts it back.
    pub fn set_cable(&self, up: bool) {
        self.set_faults(&[(A0, Fault::Cable)], !up);
    }

    /// Makes the faults present or absent, as nearly at once as it can.
    pub fn set_faults(&self, faults: &[(Nic, Fault)], present: bool) {
        self.fabric.set(faults, present).unwrap_or_else(|error| panic!("{error:#}"));
    }

    pub fn shape_spines(&self, spines: &[usize], shape: Shape) {
        self.fabric.shape_spines(spines, shape).unwrap_or_else(|error| panic!("{error:#}"));
    }

    /// What a side has sent to each spine so far.
    pub fn spine_bytes(&self, from: Side) -> Vec<u64> {
        self.fabric.spine_bytes(from).unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What all ranks have written to standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// What puts a process on this fabric, on loopback, and in a folder of query sockets that no other cluster sees.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let own = [("NCCL_KEEL_QUERY_DIR", self.path("sockets").into()), ("NCCL_SOCKET_IFNAME", "lo".into())];
        let all = self.softverbs().into_iter().flat_map(|fabric| fabric.environment()).chain(own);
        all.map(|(name, value)| (name, value.into_string().unwrap())).collect()
    }

    /// A command line on the host of `side`.
    pub fn command(&self, side: Side, variables: Settings, words: &[&str]) -> Command {
        let (Side::B, Some(host)) = (side, &self.remote) else {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]).envs(variables.iter().copied());
            return command;
        };
        let quote = |word: &str| format!(" '{}'", word.replace('\'', r"'\''"));
        let mut line = String::from("env");
        line.extend(variables.iter().map(|(name, value)| quote(&format!("{name}={value}"))));
        line.extend(words.iter().copied().map(quote));
        let mut command = Command::new(&host.shell);
        command.args([&host.name, &line]);
        command
    }

    /// Runs this program again, under `wrapper`, as a rank that may use these NICs and has not called `init`.
    pub fn start(&self, nics: &[Nic], wrapper: &[&str], settings: Settings) -> Rank {
        let (program, allowed) = (env::current_exe().unwrap(), format!("={}", self.names(nics).join(",")));
        let environment = self.environment();
        let mut variables = vec![(RANK_VARIABLE, "1"), ("NCCL_IB_HCA", &allowed), ("NCCL_DEBUG", "TRACE")];
        variables.extend(environment.iter().map(|(name, value)| (*name, value.as_str())));
        variables.extend(settings);
        let words = [program.to_str().unwrap(), "--exact", "rank::serve", "--ignored", "--nocapture"];
        let mut command = self.command(nics[0].side, &variables, &[wrapper, &words].concat());
        command.stderr(File::options().create(true).append(true).open(self.path("log")).unwrap());
        Rank::new(Process::start(command, ANSWER_TIMEOUT).unwrap())
    }

    /// A rank on a side's first NIC that has not called `init`.
    pub fn process(&self, side: Side, settings: Settings) -> Rank {
        self.start(&[Nic { side, rail: 0 }], &[], settings)
    }

    /// A rank on a side's first NIC that has called `init`.
    pub fn rank(&self, side: Side, settings: Settings) -> Rank {
        let rank = self.process(side, settings);
        rank.order(Order::Init { table: 12 });
        rank
    }

    pub fn pair(&self, settings: Settings) -> [Rank; 2] {
        [Side::A, Side::B].map(|side| self.rank(side, settings))
    }

    /// A forked worker, which has not called `init`.
    pub fn fork(&self, parent: &Rank) -> Rank {
        let path = self.path("fork");
        let listener = UnixListener::bind(&path).unwrap();
        listener.set_nonblocking(true).unwrap();
        parent.order(Order::Fork(path.clone()));
        let (socket, _) = wait_for("the forked worker", || listener.accept().ok());
        fs::remove_file(path).unwrap();
        Rank::new(Process::new(None, socket, ANSWER_TIMEOUT).unwrap())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("The ranks logged:\n{}", self.log());
        }
    }
}
