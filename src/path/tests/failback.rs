//! When a session goes back to a pair that it left.

use std::time::{Duration, Instant};

use super::{MTU, NO_ANSWER};
use crate::path::Pair;
use crate::path::table::{Failback, PathTable, Revisions};

const HOME: Pair = Pair { sender: 0, receiver: 0 };
const SECOND: Duration = Duration::from_secs(1);
const DELAY: Duration = Duration::from_secs(2);

struct Away {
    table: PathTable,
    revisions: Revisions,
    now: Instant,
}

impl Away {
    fn new() -> Self {
        Self { table: PathTable::default(), revisions: (0, 0), now: Instant::now() }
    }

    fn advice(&self) -> Failback {
        self.table.failback(HOME, self.revisions, DELAY, self.now)
    }

    fn probe(&mut self, passes: bool) {
        let outcome = if passes { Ok(MTU) } else { Err(NO_ANSWER.to_owned()) };
        self.table.record(HOME, self.revisions, outcome, self.now);
    }

    fn fault(&mut self) {
        self.now += SECOND;
        self.table.note_fault(HOME, self.now, self.now);
    }

    /// Waits as told until the next probe, and returns how long that was.
    fn wait(&mut self) -> Duration {
        let began = self.now;
        if let Failback::WaitUntil(time) = self.advice() {
            self.now = time;
        }
        assert_eq!(self.advice(), Failback::Probe);
        self.now - began
    }

    /// The seconds until it may go back, if every probe passes.
    fn come_home(&mut self) -> u64 {
        let began = self.now;
        while self.advice() != Failback::GoBack {
            self.wait();
            self.probe(true);
            assert!(self.now < began + 1000 * SECOND, "it never goes back");
        }
        (self.now - began).as_secs()
    }

    /// The milliseconds after each of a row of failed probes.
    fn pauses<const N: usize>(&mut self) -> [u128; N] {
        std::array::from_fn(|_| {
            self.probe(false);
            self.wait().as_millis()
        })
    }
}

#[test]
fn one_good_probe_is_not_enough_and_neither_is_waiting() {
    let mut away = Away::new();
    assert_eq!(away.advice(), Failback::Probe);
    away.probe(true);
    assert_eq!(away.wait(), DELAY);
    away.probe(true);
    assert_eq!(away.advice(), Failback::GoBack);
    away.now += 60 * SECOND;
    assert_eq!(away.advice(), Failback::Probe, "an old proof is checked again");
}

#[test]
fn a_failed_probe_or_a_port_event_starts_the_proof_again() {
    for port_event in [false, true] {
        let mut away = Away::new();
        away.probe(true);
        away.now += SECOND;
        if port_event {
            away.revisions.1 += 1;
        } else {
            away.probe(false);
        }
        away.probe(true);
        assert_eq!(away.come_home(), DELAY.as_secs());
    }
}

#[test]
fn each_flap_doubles_the_delay_up_to_a_limit_and_is_forgiven_in_time() {
    let mut away = Away::new();
    let delays = [(); 8].map(|()| {
        away.fault();
        away.come_home()
    });
    assert_eq!(delays, [2, 4, 8, 16, 32, 64, 128, 128]);
    away.now += 600 * SECOND;
    away.fault();
    assert_eq!(away.come_home(), 2);
}

#[test]
fn sessions_that_leave_for_one_fault_count_once() {
    let mut away = Away::new();
    let began = away.now;
    for _ in 0..100 {
        away.now += Duration::from_millis(1);
        away.table.note_fault(HOME, began, away.now);
    }
    assert_eq!(away.come_home(), DELAY.as_secs());
}

#[test]
fn a_broken_pair_is_checked_for_ever_and_at_once_after_a_port_event() {
    let mut away = Away::new();
    away.probe(true);
    let pauses = away.pauses::<100>();
    assert_eq!((&pauses[..6], pauses[99]), (&[500, 1000, 2000, 4000, 8000, 8000][..], 8000));
    away.probe(false);
    away.revisions.0 += 1;
    assert_eq!(away.advice(), Failback::Probe);
    assert_eq!(away.pauses(), [500]);
}

#[test]
fn a_pair_that_never_worked_is_checked_seldom() {
    let pauses = Away::new().pauses::<100>();
    assert_eq!((pauses[0], pauses[99]), (8500, 308_000));
}
