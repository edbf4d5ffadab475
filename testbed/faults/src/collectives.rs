//! Checked collectives under real NCCL, which `keel-job` runs with one rank on each side. It needs softverbs.

use std::io::{BufRead, BufReader, pipe};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use keel_driver::{DEFAULT_TIMEOUT, build_dir};
use keel_rig::fabric::{Fault, Layout, Nic, Side};
use keel_rig::{Cluster, Keel, Settings};
use serde_json::Value;
use softverbs_control::Placement;

use crate::cases::recovering::{MOVED, RECOVERED};
use crate::figures::{Figure, Totals};
use crate::job::{Job, Transcript};

/// Rank 0 says this after each round of [`COLLECTIVES_PER_ROUND`].
const ROUND_DONE: &str = "every word is right";
const COLLECTIVES_PER_ROUND: u64 = 4;
const MAX_WORDS: usize = 30_000;
const STOP_FILE: &str = "stop";
/// Small buffers make short operations wrap their rings. Sends and receives use LL over the network only if asked.
const SETTINGS: [(&str, &str); 4] = [
    ("NCCL_BUFFSIZE", "262144"),
    ("NCCL_LL128_BUFFSIZE", "327680"),
    ("NCCL_MAX_NCHANNELS", "2"),
    ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"),
];

#[derive(Clone)]
pub struct Setup {
    pub layout: Layout,
    pub sides: &'static [Side],
    /// NCCL's, with its table.
    pub release: (u32, &'static str),
    pub settings: Vec<(&'static str, &'static str)>,
}

pub struct Collectives {
    launcher: Child,
    /// What the launcher and the ranks print.
    lines: Receiver<String>,
    pub cluster: Cluster,
    transcript: Transcript,
    pub totals: Totals,
}

impl Collectives {
    pub fn new(cluster: Cluster, setup: &Setup) -> Self {
        let fabric = cluster.softverbs().expect("real NCCL is soaked only on softverbs");
        // The stand-in takes a line as soon as its flag is good, as a GPU does.
        fabric.set_placement(Placement::FlagsLast, 0);

        let settings = [&SETTINGS, &setup.settings[..]].concat();
        let hosts = Vec::from_iter(setup.sides.iter().map(|&side| setup.layout.nics_of(side)));
        let mut command = keel_job(&cluster, &settings, setup.release.1, "keel", &hosts);
        let rounds = format!("sizes-until={MAX_WORDS},{}", cluster.path(STOP_FILE).display());
        command.args(["init", &rounds, "destroy", "no-leaks"]);

        let ((reader, writer), (sender, lines)) = (pipe().unwrap(), mpsc::channel());
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        let launcher = command.spawn().expect("cannot run `keel-job`; run `make test-programs`");
        thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { launcher, lines, cluster, transcript: Transcript::new(), totals: Totals::default() }
    }

    /// Waits until every connection between the hosts of these two NICs runs on them.
    pub fn await_failback(&mut self, one: Nic, other: Nic) {
        let ([one, other], began) = ([one, other].map(|nic| self.cluster.name(nic)), Instant::now());
        let primaries = [format!("{one} -> {other} (MTU 4096)"), format!("{other} -> {one} (MTU 4096)")];
        loop {
            let mut status = Command::new(build_dir().join("keel"));
            status.args(["status", "--json", "--dir"]).arg(self.cluster.path("sockets"));
            let status: Value = serde_json::from_slice(&status.output().unwrap().stdout).unwrap();
            let sessions = status["processes"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(|rank| rank["sessions"].as_array().unwrap());
            let paths: Vec<_> = sessions.map(|session| session["path"].as_str().unwrap()).collect();
            if !paths.is_empty() && paths.iter().all(|path| primaries.iter().any(|primary| path == primary)) {
                return;
            }
            assert!(began.elapsed() < DEFAULT_TIMEOUT, "hang: no failback from {paths:?}");
            self.sleep(Duration::from_millis(300));
        }
    }

    /// Takes in one line of output, if one comes by the deadline.
    fn read_line(&mut self, deadline: Instant) -> Result<(), RecvTimeoutError> {
        let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))?;
        if line.contains(ROUND_DONE) {
            self.totals.collectives += COLLECTIVES_PER_ROUND;
        } else if !line.is_empty() {
            self.totals.recoveries += u64::from(line.contains(RECOVERED) || line.contains(MOVED));
            self.transcript.note(&line);
        }
        Ok(())
    }

    /// Takes in the output for this long, or until the job ends.
    fn read_for(&mut self, time: Duration) -> RecvTimeoutError {
        let deadline = Instant::now() + time;
        loop {
            if let Err(reason) = self.read_line(deadline) {
                return reason;
            }
        }
    }
}

/// `keel-job` with one rank on each host, which is given by its NICs. The caller adds the steps.
pub fn keel_job(
    cluster: &Cluster,
    settings: Settings,
    release: &str,
    net: &str,
    hosts: &[Vec<Nic>],
) -> Command {
    let environment = cluster.environment();
    let mut variables: Vec<_> = environment.iter().map(|(name, value)| (*name, value.as_str())).collect();
    variables.extend(settings);
    let mut command = cluster.command(Side::A, &variables, &[build_dir().join("keel-job").to_str().unwrap()]);
    // Each wait has its own limit.
    command.args([
        "--hosts",
        &hosts.len().to_string(),
        "--timeout",
        "1000000",
        "--nccl",
        release,
        "--net",
        net,
    ]);
    for (rank, nics) in hosts.iter().enumerate() {
        command.arg(format!("{rank}@env=NCCL_IB_HCA=={}", cluster.names(nics).join(",")));
    }
    // Not every release takes a path.
    if net == "keel" && env::var_os(Keel::PATH_VARIABLE).is_some() {
        command.arg(format!("env=NCCL_NET_PLUGIN={}", Keel::path().display()));
    }
    command
}

impl Job for Collectives {
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool) {
        self.transcript.note_faults(&self.cluster, faults, present);
        self.cluster.set_faults(faults, present);
    }

    fn sleep(&mut self, time: Duration) {
        assert!(self.read_for(time) == RecvTimeoutError::Timeout, "the job has ended");
    }

    fn await_traffic(&mut self) {
        self.sleep(Duration::ZERO);
        // The first round to end may have begun earlier.
        let mark = self.totals.collectives + 2 * COLLECTIVES_PER_ROUND;
        let deadline = Instant::now() + DEFAULT_TIMEOUT;
        while self.totals.collectives < mark {
            match self.read_line(deadline) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => panic!("hang: no collective in {DEFAULT_TIMEOUT:?}"),
                Err(RecvTimeoutError::Disconnected) => panic!("the job has ended"),
            }
        }
    }

    fn finish(&mut self) -> Vec<Figure> {
        fs::write(self.cluster.path(STOP_FILE), "").unwrap();
        // Longer than the job's own waits, so that it can say what it waited for.
        assert!(
            self.read_for(2 * DEFAULT_TIMEOUT) == RecvTimeoutError::Disconnected,
            "hang: the job does not end"
        );
        assert!(self.launcher.wait().unwrap().success(), "the job has failed");
        vec![Figure::Soaked(self.totals)]
    }

    fn transcript(mut self) -> String {
        self.read_for(Duration::ZERO);
        self.transcript.show(&self.cluster)
    }
}

impl Drop for Collectives {
    /// The ranks die with their launcher.
    fn drop(&mut self) {
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}
