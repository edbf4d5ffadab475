//! Runs `keel-job`.

use std::env;
use std::fs::{self, File};
use std::io::{Read, pipe};
use std::path::Path;
use std::process::{Child, Command};

use keel_driver::build_dir;
use keel_rig::wait_until;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Small buffers make short operations wrap their rings. Sends and receives use LL over the network only if asked.
const SETTINGS: [(&str, &str); 3] =
    [("NCCL_BUFFSIZE", "524288"), ("NCCL_LL128_BUFFSIZE", "655360"), ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1")];

/// All four collectives at many sizes, and the leak check.
pub const SIZES: &str = "init sizes=400000 destroy no-leaks";

/// The options and variables of a job, apart from its transport and steps.
#[derive(Clone)]
pub struct Job {
    options: String,
    variables: Vec<(String, String)>,
}

pub struct Outcome {
    pub passed: bool,
    /// The command, and all that the job printed.
    pub output: String,
}

/// A job in the background, with a directory for its sockets and files. Dropping it kills it.
pub struct Running {
    launcher: Child,
    dir: TempDir,
    steps: String,
}

impl Job {
    /// `options` are those of `keel-job`, separated by spaces.
    pub fn new(options: &str) -> Self {
        let job = Self { options: options.into(), variables: Vec::new() };
        SETTINGS.iter().fold(job, |job, (name, value)| job.env(name, value))
    }

    /// On memory where a NIC's writes show only once flushed. LL and LL128 never are, so they are turned off.
    pub fn needing_flush(options: &str) -> Self {
        let job = Self::new(&format!("--memory needs-flush {options}"));
        job.env("NCCL_PROTO", "Simple").env("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "0")
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    fn command(&self, net: &str, steps: &str) -> Command {
        let mut command = Command::new(build_dir().join("keel-job"));
        for (name, _) in
            env::vars().filter(|(name, _)| name.starts_with("NCCL_") || name.starts_with("SOFTVERBS_"))
        {
            command.env_remove(name);
        }
        command.envs(self.variables.iter().cloned());
        command.args(self.options.split_whitespace()).args(["--net", net]).args(steps.split_whitespace());
        command
    }

    /// Starts it on Keel, and returns once it has passed a barrier.
    pub fn start(&self, steps: &str) -> Running {
        let (dir, mut command) = (TempDir::new().unwrap(), self.command("keel", steps));
        let log = File::create(dir.path().join("log")).unwrap();
        command.env("NCCL_KEEL_QUERY_DIR", dir.path()).stdout(log.try_clone().unwrap()).stderr(log);
        let steps = format!("{:?} {} {steps}", self.variables, self.options);
        let mut job = Running { launcher: command.spawn().unwrap(), dir, steps };
        while !job.output().contains("barrier: done") {
            assert!(job.launcher.try_wait().unwrap().is_none(), "it has ended:\n{}", job.output());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        job
    }

    /// `net` is `keel`, `IB` or `Socket`.
    pub fn run(&self, net: &str, steps: &str) -> Outcome {
        let ((mut reader, writer), mut command) = (pipe().unwrap(), self.command(net, steps));
        let mut child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        drop(command);
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        let variables: String =
            self.variables.iter().map(|(name, value)| format!("{name}='{value}' ")).collect();
        let output = format!(
            "{variables}keel-job {} --net {net} {steps}\n{}",
            self.options,
            String::from_utf8_lossy(&bytes)
        );
        Outcome { passed: child.wait().unwrap().success(), output }
    }

    /// Runs it on NCCL's own transport, which checks the stand-in, and then on Keel, which must not warn.
    #[track_caller]
    pub fn passes_on_both(&self, steps: &str) -> Outcome {
        self.run("IB", steps).assert_passed();
        let outcome = self.run("keel", steps);
        outcome.assert_passed().assert_lacks("NCCL WARN");
        outcome
    }
}

impl Running {
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn output(&self) -> String {
        format!("{}\n{}", self.steps, String::from_utf8_lossy(&fs::read(self.dir().join("log")).unwrap()))
    }

    /// What `keel status --json` says of all its hosts.
    pub fn status(&self) -> Value {
        let mut keel = Command::new(build_dir().join("keel"));
        serde_json::from_slice(
            &keel.args(["status", "--json", "--dir"]).arg(self.dir()).output().unwrap().stdout,
        )
        .unwrap()
    }

    /// Signals the ranks, as `scancel` does. The launcher then cleans up.
    pub fn kill(&mut self) {
        let mut maps = String::new();
        let status = self.status();
        let pids =
            || status["processes"].as_array().into_iter().flatten().filter_map(|it| it["pid"].as_i64());
        maps.extend(pids().filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/maps")).ok()));
        pids().for_each(|pid| _ = kill(Pid::from_raw(pid as i32), Signal::SIGTERM));
        wait_until("the job's end", || self.launcher.try_wait().unwrap().is_some());
        // A killed NCCL leaves its shared memory behind.
        let files = maps.split_whitespace().filter(|path| path.starts_with("/dev/shm/nccl-"));
        files.for_each(|path| _ = fs::remove_file(path));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Outcome {
    #[track_caller]
    pub fn assert_passed(&self) -> &Self {
        assert!(self.passed, "it failed:\n{}", self.output);
        self
    }

    #[track_caller]
    pub fn assert_failed(&self) -> &Self {
        assert!(!self.passed, "it passed:\n{}", self.output);
        self
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        assert!(self.lines().any(|line| line.contains(text)), "no {text:?} in:\n{}", self.output);
        self
    }

    #[track_caller]
    pub fn assert_lacks(&self, text: &str) -> &Self {
        assert!(!self.lines().any(|line| line.contains(text)), "{text:?} is in:\n{}", self.output);
        self
    }

    /// What the job printed.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.output.lines().skip(1)
    }
}
