//! `keel top`, in a real terminal.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use keel_rig::fabric::{B0, Fault};
use keel_rig::{wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::harness::{Job, Run};
use crate::mock::{Mock, assert_harmless};

/// A shell runs the tool, and then tells how it ended and whether the terminal's modes are as before.
const SCRIPT: &str = r#"modes=$(stty -g); echo before
sh -c 'echo $$ >pid; exec "$@"' sh "$@"
echo "ended with $?, modes $([ "$modes" = "$(stty -g)" ] && echo kept || echo changed)"; read -r line"#;

/// A tmux server of the test's own.
struct Terminal<'a>(&'a Job);

impl<'a> Terminal<'a> {
    fn run(job: &'a Job, arguments: &[&str]) -> Self {
        let terminal = Self(job);
        let start = [
            "new-session",
            "-d",
            "-x",
            "150",
            "-y",
            "30",
            "sh",
            "-c",
            SCRIPT,
            "sh",
            env!("CARGO_BIN_EXE_keel"),
        ];
        terminal.tmux(&[&start, arguments].concat());
        terminal
    }

    fn top(job: &'a Job) -> Self {
        let terminal = Self::run(job, &["top", "--interval", "0.2"]);
        terminal.shows(&["q quit"]);
        terminal
    }

    fn command(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.env_clear().envs(self.0.environment()).env("PATH", std::env::var_os("PATH").unwrap());
        tmux.env("LC_ALL", "C.UTF-8").current_dir(self.0.cluster.path("")).args([
            "-f",
            "/dev/null",
            "-S",
            "tmux",
        ]);
        tmux
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let run = Run::of(self.command().args(arguments));
        assert_eq!(run.status, Some(0), "{run:?}");
        run.out
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    /// Waits for a line that has all these parts.
    fn shows(&self, parts: &[&str]) -> String {
        let has_them =
            |screen: &String| screen.lines().any(|line| parts.iter().all(|part| line.contains(part)));
        wait_for(&format!("{parts:?}"), || Some(self.screen()).filter(has_them))
    }

    fn is_given_back(&self) -> bool {
        self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"]) == "0 1\n"
    }

    fn ends_with(&self, status: i32) {
        let screen = self.shows(&["ended with"]);
        assert!(screen.starts_with("before") && screen.contains(&format!("ended with {status}, modes kept")));
        assert!(self.is_given_back());
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(fs::read_to_string(self.0.cluster.path("pid")).unwrap().trim().parse().unwrap())
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.command().args(["capture-pane", "-p"]).status();
        }
        let _ = self.command().arg("kill-server").output();
    }
}

#[test]
fn it_follows_a_job_through_a_fault_and_a_stop() {
    let job = Job::new();
    let terminal = Terminal::top(&job);
    terminal.shows(&["no Keel process"]);
    let [sender, receiver] = job.ranks(&[]);
    let stream = sender.stream_to(&receiver);
    let is_moving = |line: &str| {
        line.contains("sender") && ["kbit/s", "Mbit/s", "Gbit/s"].iter().any(|unit| line.contains(unit))
    };
    wait_until("a rate", || terminal.screen().lines().any(is_moving));
    println!("{}", terminal.shows(&["2 processes, 2 connections"]));

    job.inject(B0, Fault::Cable);
    terminal.shows(&[&job.name(B0), "down"]);
    terminal.shows(&["receiver", "recovering"]);
    println!("{}", terminal.shows(&[" ago ", &receiver.pid.to_string()]));
    job.repair(B0, Fault::Cable);
    stream.await_progress();
    terminal.press("f");
    let faults = terminal.shows(&["f back"]);
    assert!(faults.contains(" ago ") && !faults.contains("COMMAND"));
    terminal.press("f");

    sender.signal(Signal::SIGSTOP);
    terminal.shows(&[&sender.pid.to_string(), "stopped", "tool"]);
    terminal.press("q");
    terminal.ends_with(0);
}

#[test]
fn it_scrolls_and_follows_the_size_of_the_terminal_offline() {
    let job = Job::new();
    let session =
        |id| json!({ "id": id, "peer": format!("peer-{id}."), "path": "-".repeat(150) + "far end" });
    let _mock =
        Mock::answering(&job.sockets(), json!({ "sessions": (0..2000).map(session).collect::<Value>() }));
    let terminal = Terminal::top(&job);
    assert!(!terminal.shows(&["peer-0."]).contains("peer-30."));
    terminal.press("NPage");
    assert!(!terminal.shows(&["peer-30."]).contains("peer-0."));
    terminal.press("End");
    assert!(terminal.shows(&["peer-1999."]).lines().nth(1).unwrap().contains("PEER"));
    (0..8).for_each(|_| terminal.press("Right"));
    terminal.shows(&["far end"]);
    terminal.press("Home");
    for (width, height, shown) in [("1", "1", "P"), ("20", "5", "q quit"), ("200", "60", "peer-50.")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
        terminal.shows(&[shown]);
    }
    terminal.press("C-c");
    terminal.shows(&["ended with 0, modes kept"]);
}

#[test]
fn signals_give_the_terminal_back_offline() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        let job = Job::new();
        let terminal = Terminal::top(&job);
        terminal.press("C-z");
        let state = || fs::read_to_string(format!("/proc/{}/status", terminal.pid())).unwrap();
        wait_until("it to be suspended", || terminal.is_given_back() && state().contains("(stopped)"));
        kill(terminal.pid(), Signal::SIGCONT).unwrap();
        terminal.shows(&["q quit"]);
        kill(terminal.pid(), signal).unwrap();
        terminal.ends_with(128 + signal as i32);
    }
}

#[test]
fn it_ends_when_its_terminal_does_offline() {
    let job = Job::new();
    let status = format!("/proc/{}/status", Terminal::top(&job).pid());
    wait_until("its end", || !fs::read_to_string(&status).is_ok_and(|status| !status.contains("(zombie)")));
}

#[test]
fn hostile_names_stay_text_and_colour_comes_with_a_terminal_offline() {
    let [top, status] = [["top"], ["status"]].map(|command| {
        let job = Job::new();
        let _mock = Mock::hostile(&job.sockets());
        let terminal = Terminal::run(&job, &command);
        assert_harmless(&terminal.shows(&["down"]));
        terminal.tmux(&["capture-pane", "-p", "-e"])
    });
    assert!(top.contains(r"evil\u{1b}[2J") && status.contains("\x1b[33m"), "{top}{status}");
}

#[test]
fn without_a_terminal_it_says_so_or_prints_json_lines() {
    let job = Job::new();
    let run = job.keel(&["top"]);
    assert!(run.status == Some(1) && run.out.is_empty() && run.err.contains("--json"), "{run:?}");
    assert_eq!(job.keel(&["top", "--json", "--count", "2", "--interval", "0.01"]).out.lines().count(), 2);

    let [sender, receiver] = job.ranks(&[]);
    let _stream = sender.stream_to(&receiver);
    let mut top =
        job.command(&["top", "--json", "--interval", "0.1"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(top.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(next()["rates"], json!([null, null]));
    wait_until("rates", || {
        let rates = &next()["rates"];
        rates[0]["sent_bytes_per_s"].as_f64() > Some(0.0)
            && rates[1]["received_bytes_per_s"].as_f64() > Some(0.0)
    });
    drop(lines);
    assert!(top.wait().unwrap().success(), "a closed pipe is no error");
}
