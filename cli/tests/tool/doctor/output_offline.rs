//! The table, and what a run leaves behind.

use std::fs;
use std::process::Command;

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
