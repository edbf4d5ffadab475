//! `keel metrics`

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use keel_rig::{Order, in_guest, wait_until};
use nix::sys::signal::Signal;

use crate::harness::{Job, Run, ring};
use crate::mock::{HOSTILE, Mock, assert_harmless};
use crate::socket::listening;

/// Each series with its value. Fails if one comes twice.
pub fn series(text: &str) -> HashMap<String, f64> {
    let mut all = HashMap::new();
    for (name, value) in
        text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap())
    {
        assert_eq!(all.insert(name.to_owned(), value.parse().unwrap()), None, "{name}");
    }
    all
}

#[track_caller]
fn value(text: &str, name: &str, pid: u32, label: &str) -> f64 {
    let (name, pid) = (format!("keel_{name}{{"), format!("pid=\"{pid}\""));
    let is_it = |(series, _): &(String, f64)| {
        series.starts_with(&name) && series.contains(&pid) && series.contains(label)
    };
    let found: Vec<_> = series(text).into_iter().filter(is_it).collect();
    assert_eq!(found.len(), 1, "{name} {pid} {label} in {text}");
    found[0].1
}

#[test]
fn they_count_what_was_delivered_and_show_a_stopped_process_as_down() {
    let job = Job::new();
    let ranks = job.ranks::<2>(&[]);
    let (streams, pid) = (ring(&ranks, 100), ranks[0].pid);
    ranks[1].signal(Signal::SIGSTOP);
    wait_until("the stop", || value(&job.keel(&["metrics"]).out, "up", ranks[1].pid, "rank=\"1\"") == 0.0);
    let text = job.keel(&["metrics"]).out;
    for scope in ["", "nic_", "peer_"] {
        let bytes = value(&text, &format!("{scope}bytes_total"), pid, "\"sent\"");
        assert_eq!(bytes, streams[0].send.progress().bytes as f64);
        assert_eq!(value(&text, &format!("{scope}messages_total"), pid, "\"received\""), 100.0);
    }
    assert_eq!([value(&text, "up", pid, ""), value(&text, "sessions", pid, "running")], [1.0, 2.0]);
    assert_eq!(
        value(&text, "send_latency_seconds_count", pid, ""),
        value(&text, "send_latency_seconds_bucket", pid, "+Inf")
    );

    let json = job.keel(&["metrics", "--json", "--peers", "0"]).json();
    let omitted = &json["metrics"]["keel_peers_omitted"];
    assert!(
        json["version"] == 1 && omitted["type"] == "gauge" && omitted["samples"][0]["value"] == 1,
        "{json}"
    );
    assert!(json["metrics"]["keel_peer_bytes_total"].is_null());
}

#[test]
fn no_counter_goes_back_while_sessions_and_peers_come_and_go() {
    let job = Job::new();
    let rank = listening(&job, &[]);
    let mut command = job.command(&["metrics", "--pid", &rank.pid.to_string()]);
    let (churning, is_churning) = std::sync::mpsc::channel::<()>();
    let watcher = thread::spawn(move || {
        let mut highest = HashMap::new();
        loop {
            let is_last = is_churning.try_recv() == Err(std::sync::mpsc::TryRecvError::Disconnected);
            let text = Run::of(&mut command).out;
            for (name, now) in series(&text)
                .into_iter()
                .filter(|(name, _)| name.contains("_total{") || name.contains("latency"))
            {
                let before = highest.insert(name.clone(), now).unwrap_or(0.0);
                assert!(before <= now, "{name} fell from {before} to {now}");
            }
            if is_last {
                return text;
            }
        }
    });
    let rounds = if in_guest() { 2 } else { 12 };
    for _ in 0..rounds {
        let peer = job.rank(1, &[keel_rig::fabric::B0], &[]);
        rank.deliver(&peer, 50);
        rank.order(Order::CloseAll);
    }
    drop(churning);
    assert_eq!(
        value(&watcher.join().unwrap(), "messages_total", rank.pid, "\"sent\""),
        f64::from(50 * rounds)
    );
}

#[test]
fn promtool_accepts_them_with_hostile_names_too_on_softverbs() {
    let job = Job::new();
    let (ranks, _mock) = (job.ranks::<2>(&[]), Mock::hostile(&job.sockets()));
    ring(&ranks, 100);
    ranks[0].order(Order::BeginStep);
    let (text, file) = (job.keel(&["metrics"]).out, job.cluster.path("metrics"));
    assert_harmless(&text);
    assert!(text.contains(r#"nic="evil\\u{1b}[2J\\nforged 1\"} \\\\u{9b}\\u{202e}<b>""#), "{text}");
    assert!(series(&text).len() > 200);
    let json = job.keel(&["metrics", "--json", "--pid", "7"]).json();
    assert_eq!(json["metrics"]["keel_nic_up"]["samples"][0]["labels"]["nic"], HOSTILE);

    let check = |text: &str| {
        fs::write(&file, text).unwrap();
        Run::of(fetched("promtool").args(["check", "metrics"]).stdin(fs::File::open(&file).unwrap()))
    };
    let run = check(&text);
    assert!(run.status == Some(0) && run.err.is_empty() && run.out.is_empty(), "{run:?}");
    assert_ne!(check(&text.replace("\\\"", "\"")).status, Some(0), "promtool must be able to object");
}

/// `promtool` or `prometheus`.
pub fn fetched(program: &str) -> Command {
    let run =
        Run::of(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../testbed/fetch-promtool")).arg(program));
    assert_eq!(run.status, Some(0), "{run:?}");
    Command::new(run.out.trim())
}

pub struct Server(pub Child);

impl Server {
    /// `keel metrics` on a free port of loopback, and its address.
    pub fn of_metrics(job: &Job, arguments: &[&str]) -> (Self, String) {
        let mut command = job.command(&["metrics", "--listen", "0"]);
        let mut server = Self(command.args(arguments).stderr(Stdio::piped()).spawn().unwrap());
        let said = BufReader::new(server.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        let address =
            said.split('/').nth(2).filter(|address| address.starts_with("127.0.0.1:")).expect(&said);
        (server, address.into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn they_are_served_on_loopback_beside_clients_that_misbehave() {
    let job = Job::new();
    let (_server, address) = Server::of_metrics(&job, &[]);
    let address = address.as_str();
    let ask = |request: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(keel_driver::DEFAULT_TIMEOUT)).unwrap();
        let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply));
        reply
    };
    let _silent = [(); 5].map(|()| TcpStream::connect(address).unwrap());
    assert_eq!(ask(&format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(100_000))), "");
    assert!(
        ask("POST /metrics HTTP/1.1\r\nContent-Length: 99999999999999\r\n\r\n").starts_with("HTTP/1.1 405")
    );
    assert!(ask("GET /../etc HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(ask("HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
    assert!(ask("GET /metrics HTTP/1.0\r\n\r\n").contains("keel_processes{state=\"answering\"} 0\n"));

    let rank = listening(&job, &[]);
    let reply = ask("GET /metrics?a=b HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(
        head.starts_with("HTTP/1.1 200") && head.contains(&format!("Content-Length: {}\r", body.len())),
        "{head}"
    );
    assert_eq!(value(body, "up", rank.pid, ""), 1.0);

    let second = job.keel(&["metrics", "--listen", address]);
    assert!(second.status == Some(1) && second.err.contains("cannot listen"), "{second:?}");
    assert_eq!(job.keel(&["metrics", "--listen", "nonsense"]).status, Some(2));
}
