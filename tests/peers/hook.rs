//! `minibatch_begin_hook`, as a training script sees it.

use std::fs;
use std::process::Command;

use keel_driver::build_dir;
use serde_json::Value;
use tempfile::TempDir;

use crate::bed::{Bed, Rank, Side};
use crate::orders::Order;

#[test]
fn steps_are_numbered_from_zero_and_by_default_nothing_else_happens() {
    let bed = Bed::new();
    let (sender, receiver) = (bed.process(Side::A, &[]), bed.rank(Side::B, &[]));
    assert_eq!(sender.snapshot()["step"], Value::Null);
    sender.order(Order::Hook);
    assert_eq!(sender.snapshot()["step"], 0, "before init");
    sender.order(Order::Init { table: 12 });
    let stream = sender.stream_to(&receiver);
    for step in 1..60 {
        sender.order(Order::Hook);
        assert_eq!(sender.snapshot()["step"], step);
    }
    stream.finish();
    assert_eq!(sender.each("sessions", "epoch"), [0]);
    assert_eq!(sender.warnings(), [""; 0]);
    assert_eq!(receiver.snapshot()["step"], Value::Null);
    [sender, receiver].iter().for_each(Rank::leave);
}

/// The first example in this language on the manual's page.
fn example(language: &str) -> &'static str {
    let (_, rest) = include_str!("../../docs/steps.md").split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

fn output_of(command: &mut Command) -> String {
    let output = command.env("LD_LIBRARY_PATH", build_dir()).output().expect("it is not installed");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_manuals_python_works() {
    assert_eq!(output_of(Command::new("python3").args(["-c", example("python")])), "2\n");
}

#[test]
fn the_manuals_c_compiles_against_the_header_and_works() {
    let folder = TempDir::new().unwrap();
    let (source, program) = (folder.path().join("steps.c"), folder.path().join("steps"));
    fs::write(&source, example("c")).unwrap();
    output_of(
        Command::new("cc")
            .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"])
            .arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/nccl-headers"))
            .arg(&source)
            .arg(format!("-L{}", build_dir().display()))
            .args(["-lnccl-net-keel", "-o"])
            .arg(&program),
    );
    let snapshot: Value = serde_json::from_str(&output_of(&mut Command::new(program))).unwrap();
    assert_eq!(snapshot["step"], 2);
}
