//! Gives any bytes to each command that reads files. `fuzz/` builds the tool around this, as the fuzzer `files`.

use std::io::Write;

use clap::Parser;
use tempfile::NamedTempFile;

use crate::bench::node_list;
use crate::document::{self, Document};
use crate::nccl::{Flavor, Nccl, Release, conf};
use crate::output::Report;
use crate::{Arguments, Command, history, status, trace, why};

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| files(input));

fn files(input: &[u8]) {
    for name in node_list::expand(&String::from_utf8_lossy(input)).into_iter().flatten() {
        assert!(!name.is_empty() && !name.contains(['[', ']', ',']), "{name:?} is no node");
    }
    for release in [Release::CONF_FILE, Release::NEWEST] {
        let lines = 1..=input.split(|&byte| byte == b'\n').count();
        assert!(conf::assignments(input, release).iter().all(|assignment| lines.contains(&assignment.line)));
        let misreadings = conf::misreadings(input, &Nccl::new(Flavor::Nccl, Some(release)));
        assert!(
            misreadings.iter().filter_map(|misreading| misreading.line).all(|line| lines.contains(&line))
        );
    }
    // Most inputs end here, which is much quicker than a command.
    if document::parse_versioned::<Document>(input, document::FORMAT, document::VERSION).is_ok() {
        let (_file, path) = file_of(input);
        run(&["status", "--all", &path]);
    }
    if input.windows(5).any(|word| word == b"keel-") {
        let (_file, path) = file_of(input);
        run(&["why", "--all", &path]);
    }
    if keel::observe::history::History::parse(input).is_ok() {
        let (_file, path) = file_of(input);
        run(&["history", "--all", &path, &path]);
    }
    if keel::observe::reader::read(input).is_ok() {
        let ((_file, path), (_timeline, output)) = (file_of(input), file_of(b""));
        run(&["trace", &path, "--output", &output]);
        serde_json::from_slice::<serde::de::IgnoredAny>(&std::fs::read(output).unwrap()).unwrap();
    }
}

fn file_of(bytes: &[u8]) -> (NamedTempFile, String) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let path = file.path().display().to_string();
    (file, path)
}

fn run(words: &[&str]) {
    let report = match Arguments::parse_from([&["keel"], words].concat()).command {
        Command::Status(arguments) => status::report(arguments),
        Command::Why(arguments) => why::investigate(&arguments).map_or_else(Report::failure, |it| it.0),
        Command::History(arguments) => history::report(arguments),
        Command::Trace(arguments) => trace::report(arguments),
        _ => unreachable!("{words:?} reads no file"),
    };
    let is_garbled = report.text.contains(|letter: char| letter.is_control() && letter != '\n');
    assert!(!is_garbled, "{:?} would garble a terminal", report.text);
}

#[test]
fn the_kept_inputs_pass() {
    let dir = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/inputs/files")).unwrap();
    let inputs: Vec<_> = dir.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
    assert!(!inputs.is_empty());
    inputs.iter().for_each(|input| files(input));
}
