//! `minibatch_begin_hook`, as a training script sees it.

use std::process::Command;

use keel_rig::{Cluster, Order, Rank, Side};
use serde_json::Value;

use crate::c::{example, output_of, output_of_example};

#[test]
fn steps_are_numbered_from_zero_and_by_default_nothing_else_happens() {
    let cluster = Cluster::new();
    let (sender, receiver) = (cluster.process(Side::A, &[]), cluster.rank(Side::B, &[]));
    assert_eq!(sender.snapshot()["step"], Value::Null);
    sender.order(Order::BeginStep);
    assert_eq!(sender.snapshot()["step"], 0, "before init");
    sender.order(Order::Init { table: 12 });
    let stream = sender.stream_to(&receiver);
    for step in 1..60 {
        sender.order(Order::BeginStep);
        assert_eq!(sender.snapshot()["step"], step);
    }
    stream.finish();
    assert_eq!(sender.each("sessions", "epoch"), [0]);
    assert_eq!(sender.warnings(), [""; 0]);
    assert_eq!(receiver.snapshot()["step"], Value::Null);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

const PAGE: &str = include_str!("../../docs/steps.md");

#[test]
fn the_manuals_python_works() {
    assert_eq!(output_of(Command::new("python3").args(["-c", example(PAGE, "python")])), "2\n");
}

#[test]
fn the_manuals_c_compiles_against_the_header_and_works() {
    let snapshot: Value = serde_json::from_str(&output_of_example(PAGE)).unwrap();
    assert_eq!(snapshot["step"], 2);
}
