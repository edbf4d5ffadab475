//! The table, and what a run leaves behind.

use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::Host;
use crate::harness::Run;

#[test]
fn the_table_gives_each_remedy_and_the_verdict_and_keeps_outside_text_harmless() {
    let mut host = Host::simple();
    let run = Run::of(&mut host.command(&["doctor"]));
    assert!(
        run.status == Some(0) && run.out.ends_with("would run on Keel here: 0 failures, 2 warnings.\n"),
        "{run:?}"
    );
    let run =
        Run::of(&mut host.set("NCCL_NET", "IB").set("NCCL_DEBUG_FILE", "a\x1b[2J\nb").command(&["doctor"]));
    let mut lines = run.out.lines().skip_while(|line| !line.starts_with("FAIL  plugin"));
    assert_eq!(lines.nth(1).map(str::trim), Some("-> set NCCL_NET=keel"), "{run:?}");
    assert!(
        run.status == Some(1) && run.err.contains("would fail or fall back") && !run.out.contains('\x1b'),
        "{run:?}"
    );
}

#[test]
fn a_terminal_gets_colour_and_lines_that_fit() {
    let mut host = Host::simple();
    let on_terminal = |host: &Host| {
        let line = format!("stty cols 90 rows 50; '{}' doctor", env!("CARGO_BIN_EXE_keel"));
        let mut command = Command::new("script");
        command
            .args(["-qec", &line, "/dev/null"])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .envs(&host.variables);
        Run::of(&mut command).out
    };
    assert!(on_terminal(&host).contains("\x1b[33mWARN\x1b[0m"));
    let plain = on_terminal(host.set("NO_COLOR", "1"));
    let fits = |line: &str| line.len() <= 90 || !line[17..].contains(' ');
    assert!(plain.contains("WARN") && !plain.contains('\x1b') && plain.lines().all(fits), "{plain}");
}

#[test]
fn the_jobs_dirs_stay_untouched() {
    let mut host = Host::simple();
    let dir = host.path("job");
    fs::create_dir(&dir).unwrap();
    host.set("NCCL_KEEL_JOURNAL_DIR", &dir).set("NCCL_KEEL_QUERY_DIR", &dir).set("TMPDIR", &dir);
    let before = fs::metadata(&dir).unwrap().modified().unwrap();
    host.doctor(&[]).is_healthy();
    host.fabric().link("soft0").lose_sent(softverbs_control::Loss::Data);
    host.doctor(&[]).fails("loopback", &[]);
    assert_eq!(fs::metadata(&dir).unwrap().modified().unwrap(), before);
}

#[test]
fn as_a_health_check_it_is_silent_unless_it_fails_and_then_names_the_host() {
    let (host, name) = (Host::simple(), keel::observe::origin::Origin::here().host);
    let doctor = |flags: &[&str]| Run::of(&mut host.command(&[&["doctor"], flags].concat()));
    assert!(doctor(&[]).out.starts_with(&format!("Host {name}\n")));
    let run = doctor(&["--quiet", "--ports", "1", "--speed", "2.5"]);
    assert_eq!((run.status, &*run.out, &*run.err), (Some(0), "", ""));
    for (flags, lines, words) in [
        (&["--strict"][..], 2, "WARN standbys: "),
        (&["--ports", "2"], 1, "FAIL ports: 1 usable port, and 2 expected -> "),
        (&["--speed", "3200"], 1, "FAIL ports: 0 usable ports of 3200 Gbit/s, and 1 expected; soft0 has "),
    ] {
        let run = doctor(&[flags, &["--quiet"]].concat());
        assert!(run.out.starts_with(&format!("{name}: {words}")) && run.err.contains(&name), "{run:?}");
        assert_eq!((run.status, run.out.lines().count()), (Some(1), lines), "{run:?}");
    }
    let run = doctor(&["--json", "--quiet", "--strict"]);
    assert!(run.out.len() < 512 && run.out.lines().count() == 1, "{run:?}");
    let json = run.json();
    assert_eq!(
        json!([json["host"], json["passed"], json["failed_checks"]]),
        json!([name, false, ["standbys", "sockets"]])
    );
    let json = doctor(&["--json", "--nccl", "absent/libnccl.so"]).json();
    assert!(json["host"] == name && json["passed"] == false && json["error"].is_string(), "{json}");
    for bad in [["--ports", "0"], ["--speed", "fast"], ["--speed", "nan"]] {
        assert_eq!(doctor(&bad).status, Some(2));
    }
}

#[test]
fn long_documents_of_many_processes_come_through_one_pipe_whole() {
    const PROCESSES: usize = 6;
    let mut host = Host::simple();
    host.set("NCCL_KEEL_JOURNAL_DIR", "x".repeat(100_000));
    let (mut reader, writer) = std::io::pipe().unwrap();
    let start = |_| {
        host.command(&["settings", "--json", "--nccl", "2.28.3"])
            .stdout(writer.try_clone().unwrap())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..PROCESSES).map(start).collect();
    drop(writer);
    // A slow reader, so that the writers wait together.
    let mut text = Vec::new();
    while reader.by_ref().take(4096).read_to_end(&mut text).unwrap() > 0 {
        std::thread::sleep(Duration::from_millis(2));
    }
    children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
    let text = String::from_utf8(text).unwrap();
    let whole =
        text.lines().filter(|line| line.len() > 100_000 && serde_json::from_str::<Value>(line).is_ok());
    assert_eq!((whole.count(), text.lines().count()), (PROCESSES, PROCESSES));
}
