//! Runs both ends' real state machines over a simulated fabric, in an order that a seed decides.
//!
//! Every run asserts that each message arrives once, in its own receive, with its true size; that no buffer is
//! touched after it was reported done; that a reader polling flags sees only whole, current lines; and that all
//! finishes once the faults stop.

mod buffers;
mod fabric;
mod rng;
mod scenario;
mod world;

mod balance_tests;
mod credit_tests;
mod fault_tests;
mod protocol_tests;
mod striping_tests;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// Runs `test` on the same cases every time, and shrinks the first that panics.
fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 300, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
