//! One end of a simulated connection. It checks that the actions on its QPs come in an order that is safe.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::comm::BulkPeriod;
use crate::control::message::{EpochParams, ProbeParams, QpSetInfo};
use crate::error::Error;
use crate::path::Pair;
use crate::path::routes::Route;
use crate::rdma::fault::PathFault;
use crate::recovery::queue::{JobId, Rank};
use crate::recovery::state::State;
use crate::recovery::{Event, Outcome, QpStatus, Recovery, Report};
use crate::transfer::watchdog::Stall;
use crate::transfer::{Delivered, QpMask, Role};

pub struct End {
    pub process: usize,
    pub recovery: Recovery,
    /// Each state that it has been seen in, in order.
    pub states: Vec<&'static str>,
    pub reports: Vec<(Instant, Report)>,
    pub ended: Option<(Instant, Outcome, Error)>,
    pub probe_qps: BTreeMap<u32, ProbeQp>,
    /// Those that the data path has.
    pub qps: Option<Qps>,
    pub next: Option<Qps>,
    pub is_busy: bool,
    pub usual_wait: Duration,
    pub wakes_when_busy: bool,
    pub inbox: VecDeque<Event>,
    pub rank: Option<Rank>,
    pub timer: Option<Instant>,
    /// Of the action that its task is in.
    pub result: Option<Event>,
    /// Its task has had the poll with which each run ends.
    pub has_polled: bool,
    settled_epoch: u32,
    delivered: u64,
}

pub struct ProbeQp {
    pub nic: u8,
    pub remote_nic: u8,
    /// Its own GID index, and its peer's.
    pub gids: [u8; 2],
    pub params: ProbeParams,
    pub call: Option<JobId>,
    /// Where it is to be connected to, and since when.
    pub route: Option<(Route, Instant)>,
    pub written_at: Option<Instant>,
    pub is_late: bool,
}

pub struct Qps {
    pub params: EpochParams,
    is_connected: bool,
    pub made_progress: bool,
    pub silent_since: Option<Instant>,
    pub fault: Option<PathFault>,
    pub is_stalled: bool,
    pub is_straggler: bool,
    pub silent: QpMask,
    /// The ticks and bytes of bulk traffic since the last period ended, and that period.
    pub carried: (u64, u64),
    pub period: Option<BulkPeriod>,
}

impl Qps {
    pub fn pair(&self) -> Pair {
        self.params.rails[0].pair
    }

    /// Whether at least half are not silent.
    pub fn has_straggler(&self) -> bool {
        let count = self.params.flow_labels.len();
        2 * (0..count).filter(|&qp| self.silent.contains(qp)).count() <= count
    }

    pub fn info(&self) -> QpSetInfo {
        let (params, ring) = (self.params.clone(), Default::default());
        QpSetInfo { params, qps: Vec::new(), ring, empty_targets: Vec::new(), max_write: 0 }
    }
}

impl End {
    pub fn new(process: usize, recovery: Recovery, is_busy: bool) -> Self {
        Self {
            process,
            recovery,
            states: vec!["Connecting"],
            reports: Vec::new(),
            ended: None,
            probe_qps: BTreeMap::new(),
            qps: None,
            next: None,
            is_busy,
            usual_wait: Duration::ZERO,
            wakes_when_busy: false,
            inbox: VecDeque::new(),
            rank: None,
            timer: None,
            result: None,
            has_polled: false,
            settled_epoch: 0,
            delivered: 0,
        }
    }

    /// Follows each event.
    pub fn note_state(&mut self) {
        let state = match self.recovery.machine().state() {
            State::Connecting => "Connecting",
            State::Running => "Running",
            State::Preparing(_) => "Preparing",
            State::Suspect(_) => "Suspect",
            State::Fencing(..) => "Fencing",
            State::Probing(_) => "Probing",
            State::Rebuilding(..) => "Rebuilding",
            State::Ended => "Ended",
        };
        if self.states.last() != Some(&state) {
            self.states.push(state);
        }
        self.rank = self.recovery.rank();
    }

    pub fn status(&mut self) -> QpStatus {
        let period = self.qps.as_mut().and_then(|qps| qps.period.take());
        let qps = self.qps.as_ref().filter(|_| self.recovery.machine().qps_are_up());
        QpStatus {
            fault: qps.and_then(|qps| qps.fault.clone()),
            stall: qps
                .filter(|qps| qps.is_stalled)
                .map(|qps| Stall { rail: 0, is_straggler: qps.is_straggler }),
            silent: qps.filter(|qps| qps.is_stalled).map_or(QpMask::NONE, |qps| qps.silent),
            usual_wait: self.usual_wait,
            period,
            is_busy: self.is_busy,
        }
    }

    /// This end's NIC in a pair.
    pub fn nic(&self, pair: Pair) -> u8 {
        if self.recovery.machine().role == Role::Sender { pair.sender } else { pair.receiver }
    }

    pub fn fence(&mut self, keeps_next: bool) -> Event {
        self.next.take_if(|_| !keeps_next);
        assert!(
            !keeps_next || self.next.as_ref().is_some_and(|next| next.is_connected),
            "no QPs to switch to"
        );
        let made_progress = self.qps.take().is_some_and(|qps| qps.made_progress);
        self.delivered += u64::from(made_progress);
        Event::Fenced {
            delivered: Delivered { all_below: 0, also: vec![(self.delivered, 0)] },
            made_progress,
            has_next: keeps_next,
        }
    }

    pub fn settle(&mut self, other: &Self) {
        assert!(self.qps.is_none() && other.qps.is_none(), "a settlement while QPs can still deliver");
        self.settled_epoch = self.epoch();
    }

    pub fn create_qps(&mut self, params: EpochParams) -> QpSetInfo {
        assert!(self.next.is_none(), "two sets of QPs for the next epoch");
        assert_eq!(self.settled_epoch, self.epoch(), "new QPs between a fence and its settlement");
        let qps = Qps {
            params,
            is_connected: false,
            made_progress: false,
            silent_since: None,
            fault: None,
            is_stalled: false,
            is_straggler: false,
            silent: QpMask::NONE,
            carried: (0, 0),
            period: None,
        };
        self.next.insert(qps).info()
    }

    pub fn connect_qps(&mut self, theirs: &QpSetInfo) -> QpSetInfo {
        let qps = self.next.as_mut().filter(|qps| !qps.is_connected).expect("QPs to connect");
        assert_eq!(qps.params, theirs.params, "the QPs of another epoch");
        qps.is_connected = true;
        qps.info()
    }

    pub fn resume(&mut self, other: &Self) {
        let qps = self.next.take().filter(|qps| qps.is_connected).expect("connected QPs");
        assert!(
            self.qps.is_none() && self.settled_epoch == self.epoch(),
            "an epoch before the last is settled"
        );
        let is_ready = |theirs: &Qps| theirs.is_connected && theirs.params == qps.params;
        let theirs = other.qps.as_ref().or(other.next.as_ref());
        assert!(theirs.is_none_or(is_ready), "traffic for QPs that are not ready for it");
        self.qps = Some(qps);
    }

    pub fn epoch(&self) -> u32 {
        self.recovery.machine().epoch()
    }

    pub fn error(&self) -> &Error {
        &self.ended.as_ref().expect("it has ended").2
    }

    /// The faults that the log has been told of.
    pub fn faults(&self) -> Vec<&Error> {
        self.reports
            .iter()
            .filter_map(|(_, report)| if let Report::Fault(error) = report { Some(error) } else { None })
            .collect()
    }

    /// Whether each probe of `pair` passed; `None` where it proved nothing.
    pub fn probes_of(&self, pair: Pair) -> Vec<Option<bool>> {
        let of_pair = |(_, report): &(Instant, Report)| match report {
            Report::Probed { pair: probed, result } if *probed == pair => {
                Some(result.as_ref().map(Result::is_ok))
            }
            _ => None,
        };
        self.reports.iter().filter_map(of_pair).collect()
    }
}
