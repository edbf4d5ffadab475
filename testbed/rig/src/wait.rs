//! Waiting for a condition, with a timeout that tells a hang from a slow machine.

use std::thread;
use std::time::{Duration, Instant};

use keel_driver::DEFAULT_TIMEOUT;

use crate::in_guest;

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < DEFAULT_TIMEOUT, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(if in_guest() { 20 } else { 2 }));
    }
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

/// Prints a timing, which `--nocapture` shows. No case asserts one.
pub fn print_time(what: &str, since: Instant) {
    println!("time: {what}: {} ms", since.elapsed().as_millis());
}
