//! When a session goes back to a pair that it left.

use std::time::{Duration, Instant};

use super::{MTU, NO_ANSWER, TIMING};
use crate::path::Pair;
use crate::path::table::{Failback, PathTable, Revisions};

const PRIMARY: Pair = Pair { sender: 0, receiver: 0 };
const SECOND: Duration = Duration::from_secs(1);
const DELAY: Duration = Duration::from_secs(2);

struct OnStandby {
    table: PathTable,
    revisions: Revisions,
    now: Instant,
}

impl OnStandby {
    fn new() -> Self {
        Self { table: PathTable::default(), revisions: (0, 0), now: Instant::now() }
    }

    fn advice(&self) -> Failback {
        self.table.failback(PRIMARY, self.revisions, DELAY, &TIMING, self.now)
    }

    fn probe(&mut self, passes: bool) {
        let outcome = if passes { Ok(MTU) } else { Err(NO_ANSWER.to_owned()) };
        self.table.record(PRIMARY, self.revisions, outcome, self.now);
    }

    fn fault(&mut self) {
        self.now += SECOND;
        self.table.note_fault(PRIMARY, self.now, &TIMING, self.now);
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
    fn fail_back(&mut self) -> u64 {
        let began = self.now;
        while self.advice() != Failback::Ready {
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
    let mut session = OnStandby::new();
    assert_eq!(session.advice(), Failback::Probe);
    session.probe(true);
    assert_eq!(session.wait(), DELAY);
    session.probe(true);
    assert_eq!(session.advice(), Failback::Ready);
    session.now += 60 * SECOND;
    assert_eq!(session.advice(), Failback::Probe, "an old proof is checked again");
}

#[test]
fn a_failed_probe_or_a_port_event_starts_the_proof_again() {
    for port_event in [false, true] {
        let mut session = OnStandby::new();
        session.probe(true);
        session.now += SECOND;
        if port_event {
            session.revisions.1 += 1;
        } else {
            session.probe(false);
        }
        session.probe(true);
        assert_eq!(session.fail_back(), DELAY.as_secs());
    }
}

#[test]
fn each_flap_doubles_the_delay_up_to_a_limit_and_is_forgiven_in_time() {
    let mut session = OnStandby::new();
    let delays = [(); 8].map(|()| {
        session.fault();
        session.fail_back()
    });
    assert_eq!(delays, [2, 4, 8, 16, 32, 64, 128, 128]);
    session.now += 600 * SECOND;
    session.fault();
    assert_eq!(session.fail_back(), 2);
}

#[test]
fn sessions_that_leave_for_one_fault_count_once() {
    let mut session = OnStandby::new();
    let began = session.now;
    for _ in 0..100 {
        session.now += Duration::from_millis(1);
        session.table.note_fault(PRIMARY, began, &TIMING, session.now);
    }
    assert_eq!(session.fail_back(), DELAY.as_secs());
}

#[test]
fn a_broken_pair_is_checked_for_ever_and_at_once_after_a_port_event() {
    let mut session = OnStandby::new();
    session.probe(true);
    let pauses = session.pauses::<100>();
    assert_eq!((&pauses[..6], pauses[99]), (&[500, 1000, 2000, 4000, 8000, 8000][..], 8000));
    session.probe(false);
    session.revisions.0 += 1;
    assert_eq!(session.advice(), Failback::Probe);
    assert_eq!(session.pauses(), [500]);
}

#[test]
fn a_pair_that_never_worked_is_checked_seldom() {
    let pauses = OnStandby::new().pauses::<100>();
    assert_eq!((pauses[0], pauses[99]), (8500, 308_000));
}
