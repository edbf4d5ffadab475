//! Two hosts with a rank on each GPU. Each of side a's sends to its namesake, and all have the same work, as in a ring.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant};

use keel_driver::{Code, DEFAULT_TIMEOUT};
use keel_rig::fabric::{FRONT_END, Fault, Layout, Nic};
use keel_rig::{Cluster, Flow, Order, Progress, Rank, Side, Traffic};

use crate::figures::{Figure, Row, Unit};
use crate::job::{Job, Transcript, log_level};

const SIDES: [Side; 2] = [Side::A, Side::B];
pub const GPUS: usize = FRONT_END;
const STATUS_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Setup {
    pub layout: Layout,
    pub traffic: Traffic,
    /// Of each rank.
    pub connections: usize,
}

pub struct FullHosts {
    /// By side and GPU. They go before the cluster does.
    ranks: [Vec<Rank>; 2],
    pub cluster: Cluster,
    pub setup: Setup,
    /// What each connection has carried.
    messages: u64,
    transcript: Transcript,
    figures: Vec<Figure>,
}

impl FullHosts {
    pub fn new(cluster: Cluster, setup: Setup, table: u32) -> Self {
        let level = log_level();
        let settings = [("NCCL_DEBUG", level.as_str()), ("NCCL_KEEL_FAILBACK_MSEC", "50")];
        let start = |side, rail| {
            let rank = cluster.start(&setup.layout.nics_of(side), &[], &settings);
            rank.order(Order::Init { table });
            rank.order(Order::UseDevices(vec![cluster.name(Nic { side, rail })]));
            rank.order(Order::SetTraffic(setup.traffic));
            rank
        };
        let ranks = SIDES.map(|side| (0..GPUS).map(|rail| start(side, rail)).collect::<Vec<_>>());
        for (sender, receiver) in ranks[0].iter().zip(&ranks[1]) {
            (0..setup.connections).for_each(|_| _ = sender.connect_to(receiver, 0));
        }
        Self { ranks, cluster, setup, messages: 0, transcript: Transcript::new(), figures: Vec::new() }
    }

    /// Has every connection carry so many more messages. Returns the bytes per second of a rank, by the last to finish.
    pub fn step(&mut self, messages: u64) -> f32 {
        self.messages += messages;
        let bytes = |flows: Vec<Progress>| flows.iter().map(|flow| flow.bytes).sum::<u64>();
        let before = bytes(self.flows());
        // The clock starts with the senders.
        self.set_limits(Side::B);
        let began = Instant::now();
        self.set_limits(Side::A);
        loop {
            let flows = self.flows();
            if flows.iter().all(|flow| flow.connected && flow.messages == self.messages) {
                return (bytes(flows) - before) as f32 / (2 * GPUS) as f32 / began.elapsed().as_secs_f32();
            }
            assert!(began.elapsed() < DEFAULT_TIMEOUT, "hang: a step did not end in {DEFAULT_TIMEOUT:?}");
            thread::sleep(STATUS_INTERVAL);
        }
    }

    /// What each of a host's NICs has carried, for all of its ranks.
    pub fn bytes_by_nic(&self, side: Side) -> Vec<u64> {
        let snapshots: Vec<_> = self.ranks[side as usize].iter().map(Rank::snapshot).collect();
        let bytes = |nic| {
            let (name, all) = (self.cluster.name(nic), snapshots.iter());
            let nics = all.flat_map(|snapshot| snapshot["nics"].as_array().unwrap());
            nics.filter(|nic| nic["name"] == name).map(|nic| nic["counters"]["bytes"].as_u64().unwrap()).sum()
        };
        self.setup.layout.nics_of(side).into_iter().map(bytes).collect()
    }

    pub fn record(&mut self, title: &'static str, unit: Unit, value: f32, target: f32) {
        let row = Row { title, peers: GPUS, connections: GPUS * self.setup.connections, unit, target };
        self.figures.push(Figure::Sample(row, value));
    }

    fn set_limits(&self, side: Side) {
        for number in 0..self.setup.connections {
            self.ranks[side as usize].iter().for_each(|rank| Flow { rank, number }.set_limit(self.messages));
        }
    }

    /// Fetches every flow's progress, and the ranks' new log lines. No flow may have failed.
    fn flows(&mut self) -> Vec<Progress> {
        let mut flows = Vec::new();
        for (side, ranks) in SIDES.into_iter().zip(&self.ranks) {
            for (gpu, status) in ranks.iter().map(Rank::status).enumerate() {
                self.transcript.note_log(&format!("{}{gpu}", side.letter()), &status.log);
                flows.extend(status.flows);
            }
        }
        assert_eq!(flows.iter().find_map(|flow| flow.error.map(Code)), None, "a call failed");
        flows
    }
}

impl Job for FullHosts {
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool) {
        self.transcript.note_faults(&self.cluster, faults, present);
        self.cluster.set_faults(faults, present);
    }

    fn sleep(&mut self, time: Duration) {
        thread::sleep(time);
        self.flows();
    }

    fn await_traffic(&mut self) {
        self.step(1);
    }

    fn finish(&mut self) -> Vec<Figure> {
        self.ranks.iter().flatten().for_each(|rank| rank.tell(Order::CheckLeaks));
        self.ranks.iter().flatten().for_each(|rank| rank.answer::<()>());
        self.figures.clone()
    }

    fn transcript(mut self) -> String {
        // A rank may have died.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| self.flows()));
        self.transcript.show(&self.cluster)
    }
}
