//! `keel bench`, started in each way, on a sound fabric and on a broken one.

mod faults;
mod rendezvous;

use std::io::Read;
use std::process::{Child, Command, Stdio};

use keel_rig::fabric::Nic;
use serde_json::Value;

use crate::harness::{Job, Run};

/// Small and brief, and never slow however busy the machine is.
const QUICK: [&str; 6] = ["--size", "16", "--time", "20", "--tolerance", "100"];

/// A rank. Dropping it kills it.
struct Running {
    child: Child,
    stderr: Vec<u8>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        Self {
            child: command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
            stderr: Vec::new(),
        }
    }

    /// Reads standard error up to and including `words`.
    fn read_until(&mut self, words: &str) -> String {
        while !self.stderr.ends_with(words.as_bytes()) {
            let mut byte = [0];
            let outcome = self.child.stderr.as_mut().unwrap().read_exact(&mut byte);
            assert!(outcome.is_ok(), "no {words:?} in {}", String::from_utf8_lossy(&self.stderr));
            self.stderr.extend(byte);
        }
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    fn finish(mut self) -> Run {
        let (mut out, mut errors) = (String::new(), self.child.stderr.take().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| errors.read_to_end(&mut self.stderr).unwrap());
            self.child.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        });
        Run {
            status: self.child.wait().unwrap().code(),
            out,
            err: String::from_utf8_lossy(&self.stderr).into(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn bench(job: &Job, nics: &[Nic], flags: &[&str]) -> Command {
    let names: Vec<_> = nics.iter().map(|&nic| job.name(nic)).collect();
    let mut command = job.command(&["bench"]);
    command.args(flags).env("NCCL_IB_HCA", format!("={}", names.join(",")));
    command
}

/// What torchrun sets on one host.
fn torchrun(run_id: &str, rank: usize, size: usize) -> [(&'static str, String); 4] {
    let (rank, size) = (rank.to_string(), size.to_string());
    [
        ("TORCHELASTIC_RUN_ID", run_id.into()),
        ("RANK", rank),
        ("WORLD_SIZE", size.clone()),
        ("LOCAL_WORLD_SIZE", size),
    ]
}

fn run_id(job: &Job) -> String {
    job.sockets().display().to_string()
}

/// A rank for each list of NICs.
fn start(job: &Job, ranks: &[&[Nic]], flags: &[&str]) -> Vec<Running> {
    let start = |(rank, nics): (usize, &&[Nic])| {
        let mut command = bench(job, nics, flags);
        command.envs(torchrun(&run_id(job), rank, ranks.len())).env("NCCL_KEEL_PROBE_DEADLINE_MSEC", "2500");
        Running::start(&mut command)
    };
    ranks.iter().enumerate().map(start).collect()
}

/// Rank 0's run, once the others have ended with the same status and left standard output to it.
fn finish(ranks: Vec<Running>) -> Run {
    let mut runs: Vec<_> = ranks.into_iter().map(Running::finish).collect();
    assert!(runs[1..].iter().all(|run| run.status == runs[0].status && run.out.is_empty()), "{runs:?}");
    runs.swap_remove(0)
}

fn each<'a>(results: &'a Value, list: &str, field: &str) -> Vec<&'a Value> {
    results[list]
        .as_array()
        .unwrap_or_else(|| panic!("{results}"))
        .iter()
        .map(|entry| &entry[field])
        .collect()
}

#[track_caller]
fn assert_healthy(run: &Run, links: usize) {
    let results = run.json();
    assert!(run.status == Some(0) && results["healthy"] == true && results["version"] == 1, "{run:?}");
    assert_eq!(each(&results, "links", "state"), vec!["ok"; links], "{run:?}");
    for link in results["links"].as_array().unwrap() {
        let figures = [&link["gbps"][0], &link["gbps"][1], &link["latency_us"]];
        assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{link}");
    }
}
