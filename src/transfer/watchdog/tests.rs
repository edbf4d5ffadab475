use super::*;

const STALL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

struct Qps {
    qps: Vec<(Reading, Watchdog)>,
    rails: usize,
    timer: StallTimer,
    tick: Tick,
    keepalives: usize,
}

impl WatchedQps for Qps {
    fn qp_count(&self) -> usize {
        self.qps.len()
    }

    fn rail_count(&self) -> usize {
        self.rails
    }

    fn reading(&self, qp: usize) -> Reading {
        self.qps[qp].0
    }

    fn watchdog(&self, qp: usize) -> &Watchdog {
        &self.qps[qp].1
    }

    fn watchdog_mut(&mut self, qp: usize) -> &mut Watchdog {
        &mut self.qps[qp].1
    }

    fn try_post_keepalive(&mut self, qp: usize) -> bool {
        self.keepalives += 1;
        self.post([qp]);
        true
    }
}

impl Qps {
    fn new(count: usize) -> Self {
        let tick = Tick {
            now: Instant::now(),
            setting: STALL,
            waits_for_peer: false,
            finds_stragglers: true,
            bytes_in_flight: 4 << 20,
        };
        Self {
            qps: vec![Default::default(); count],
            rails: 1,
            timer: StallTimer::default(),
            tick,
            keepalives: 0,
        }
    }

    fn post(&mut self, qps: impl IntoIterator<Item = usize>) {
        qps.into_iter().for_each(|qp| self.qps[qp].0.awaits_completion = true);
    }

    fn acknowledge(&mut self, qps: &[usize]) {
        for &qp in qps {
            let reading = &mut self.qps[qp].0;
            if reading.awaits_completion {
                *reading = Reading { acknowledged: reading.acknowledged + 1, ..Reading::default() };
            }
        }
    }

    fn tick(&mut self) -> Option<Stall> {
        self.tick.now += TICK;
        let (mut timer, tick) = (std::mem::take(&mut self.timer), self.tick);
        check(self, &mut timer, tick);
        self.timer = timer;
        stall(self)
    }

    /// The tick, from 1, at which it stalls while these QPs answer at once.
    fn first_stall(&mut self, working: &[usize], ticks: usize) -> Option<(usize, Stall)> {
        (1..=ticks).find_map(|tick| {
            self.acknowledge(working);
            Some((tick, self.tick()?))
        })
    }

    fn silent(&self) -> Vec<usize> {
        let is_silent = |&qp: &usize| self.watchdog(qp).is_silent(self.reading(qp), self.tick.now, STALL / 3);
        (0..self.qps.len()).filter(is_silent).collect()
    }
}

const WHOLE: Stall = Stall { rail: 0, is_straggler: false };
const STRAGGLER: Stall = Stall { rail: 0, is_straggler: true };

#[test]
fn only_work_without_progress_is_a_stall_and_an_acknowledgement_ends_it_at_once() {
    let mut qps = Qps::new(1);
    assert_eq!(qps.first_stall(&[], 90), None);
    qps.post([0]);
    assert_eq!(qps.first_stall(&[], 9), None);
    qps.acknowledge(&[0]);
    qps.post([0]);
    assert_eq!(qps.first_stall(&[], 20), Some((11, WHOLE)));
    qps.acknowledge(&[0]);
    assert_eq!((stall(&qps), qps.keepalives), (None, 0));
}

#[test]
fn the_limit_follows_long_waits_and_forgets_one_outage() {
    let mut timer = StallTimer::default();
    let mut limit_after = |wait, times| {
        (0..times).for_each(|_| timer.note(wait, STALL));
        timer.limit(STALL)
    };
    assert_eq!(limit_after(TICK, 20), STALL);
    assert!(limit_after(60 * STALL, 1) < 2 * STALL);
    assert_eq!(limit_after(TICK, 3), STALL);
    assert!(limit_after(2 * STALL, 3) > 3 * STALL);
    assert_eq!(limit_after(60 * STALL, 20), MAX_STALL_STRETCH * STALL);
}

#[test]
fn a_waiting_end_sends_a_keepalive_soon_after_a_credit_and_then_rarely() {
    let mut qps = Qps::new(1);
    (qps.tick.waits_for_peer, qps.qps[0].0.has_unsignalled) = (true, true);
    let mut keepalives_after = |ticks| {
        assert_eq!(qps.first_stall(&[0], ticks), None);
        qps.keepalives
    };
    assert_eq!([2, 1, 10, 1].map(&mut keepalives_after), [0, 1, 1, 2]);
}

#[test]
fn a_straggler_stalls_early_and_brings_out_an_idle_qp_whose_route_is_dead() {
    let mut qps = Qps::new(4);
    qps.post([1]);
    assert_eq!(qps.first_stall(&[0, 2], 20), Some((5, STRAGGLER)));
    assert_eq!(qps.silent(), [1, 3]);
    let keepalives = qps.keepalives;
    qps.acknowledge(&[0, 2]);
    assert_eq!((qps.tick(), qps.keepalives), (Some(STRAGGLER), keepalives));
    qps.acknowledge(&[1, 3]);
    assert_eq!(stall(&qps), None);
}

#[test]
fn any_other_silence_takes_a_whole_stall() {
    let first_stall = |edit: fn(&mut Qps), working: &[usize]| {
        let mut qps = Qps::new(4);
        qps.post([0]);
        edit(&mut qps);
        qps.first_stall(working, 20).map(|found| (found, qps.silent()))
    };
    assert_eq!(first_stall(|_| {}, &[]), Some(((11, WHOLE), vec![0, 1, 2, 3])));
    assert_eq!(
        first_stall(|qps| qps.tick.bytes_in_flight = 1 << 30, &[1, 2, 3]),
        Some(((11, WHOLE), vec![0]))
    );
    assert_eq!(first_stall(|_| {}, &[3]), Some(((11, WHOLE), vec![0, 1, 2])));
    assert_eq!(first_stall(|qps| qps.rails = 2, &[1, 3]), Some(((11, WHOLE), vec![0, 2])));
    assert_eq!(
        first_stall(|qps| qps.tick.finds_stragglers = false, &[1, 2, 3]),
        Some(((11, WHOLE), vec![0]))
    );
}

#[test]
fn the_last_qp_to_go_on_after_a_pause_is_no_straggler() {
    for (busy, pause) in [(1, 5), (4, 4), (4, 5)] {
        let mut qps = Qps::new(4);
        qps.post(0..busy);
        assert_eq!(qps.first_stall(&[], pause), None);
        assert_eq!(qps.first_stall(&[1, 2, 3], 5), None);
    }
}

#[test]
fn a_route_that_is_always_slow_has_no_straggler() {
    let mut qps = Qps::new(4);
    let mut stalls = (0..12).map(|_| {
        qps.post([0]);
        let found = qps.first_stall(&[1, 2, 3], 5);
        qps.acknowledge(&[0]);
        found
    });
    assert!(stalls.next().unwrap().is_some());
    assert!(stalls.skip(3).all(|found| found.is_none()));
}
