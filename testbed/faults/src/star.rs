//! One rank, the hub, with many connections to many peers. The hub is alone on side a.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use keel_driver::{Code, DEFAULT_TIMEOUT};
use keel_rig::fabric::{Fault, Layout, Nic};
use keel_rig::{Cluster, ENDLESS, Flow, LogLine, Order, Progress, Rank, Side, Stream, Traffic};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::figures::{Figure, Row, Unit};
use crate::job::{Job, Transcript, log_level};
use crate::scenario::STATUS_INTERVAL;

const HUB: usize = 0;
/// Asking for thousands of flows takes time from the ranks, so a wait rests this many times as long as it asks.
const REST_FACTOR: u32 = 5;

#[derive(Clone)]
pub struct Setup {
    pub layout: Layout,
    pub traffic: Traffic,
    /// Otherwise it sends on half of its connections.
    pub hub_only_receives: bool,
    /// The time between a rank's polls.
    pub poll_interval: Duration,
    pub settings: Vec<(&'static str, &'static str)>,
    /// Counts are reported and not asserted, and the ranks are killed at the end.
    pub is_benchmark: bool,
}

/// Some of the hub's peers.
#[derive(Clone)]
pub struct Peers(Range<usize>);

/// Some of the connections.
#[derive(Clone)]
pub struct Group(Range<usize>);

impl Group {
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Busy,
    /// It carries one message, and then has no request open.
    Idle,
}

/// A rank, and what it last reported.
struct Member {
    rank: Rank,
    side: Side,
    flows: Vec<Progress>,
    /// Since the mark.
    warnings: usize,
    is_stopped: bool,
}

#[derive(Clone, Copy)]
struct FlowId {
    member: usize,
    number: usize,
}

struct Connection {
    send: FlowId,
    recv: FlowId,
    /// The messages that it may carry.
    limit: u64,
    began: SystemTime,
}

pub struct Star {
    /// They go before the cluster does.
    members: Vec<Member>,
    pub cluster: Cluster,
    pub setup: Setup,
    table: u32,
    connections: Vec<Connection>,
    transcript: Transcript,
    /// From the start to the end of the last command that injected or repaired.
    last_change: Range<SystemTime>,
    /// A connection that fails is counted, and does not fail the case.
    pub tolerates_errors: bool,
    pub figures: Vec<Figure>,
}

impl Star {
    pub fn new(cluster: Cluster, setup: Setup, table: u32) -> Self {
        let mut star = Self {
            members: Vec::new(),
            cluster,
            setup,
            table,
            connections: Vec::new(),
            transcript: Transcript::new(),
            last_change: SystemTime::now()..SystemTime::now(),
            tolerates_errors: false,
            figures: Vec::new(),
        };
        star.add_peers(Side::A, 1);
        star
    }

    pub fn hub(&self) -> &Rank {
        &self.members[HUB].rank
    }

    /// Starts ranks that may use all of a side's NICs.
    pub fn add_peers(&mut self, side: Side, count: usize) -> Peers {
        let (level, first) = (log_level(), self.members.len());
        let settings = [&[("NCCL_DEBUG", level.as_str())], &self.setup.settings[..]].concat();
        for _ in 0..count {
            let rank = self.cluster.start(&self.setup.layout.nics_of(side), &[], &settings);
            rank.order(Order::SetPollInterval(self.setup.poll_interval));
            rank.tell(Order::Init { table: self.table });
            self.members.push(Member { rank, side, flows: Vec::new(), warnings: 0, is_stopped: false });
        }
        self.members[first..].iter().for_each(|member| member.rank.answer::<()>());
        Peers(first..self.members.len())
    }

    /// Begins connections on a rail, shared out among the peers.
    pub fn connect(&mut self, peers: &Peers, count: usize, rail: usize, load: Load) -> Group {
        self.use_rail(peers, rail);
        let first = self.connections.len();
        for index in 0..count {
            let (turn, position) = (index / peers.0.len(), index % peers.0.len());
            let peer = peers.0.start + position;
            let hub_sends = (turn + position) % 2 == 0 && !self.setup.hub_only_receives;
            let (sender, receiver) = if hub_sends { (HUB, peer) } else { (peer, HUB) };
            let (began, limit) = (SystemTime::now(), if load == Load::Busy { ENDLESS } else { 1 });
            let seed = self.connections.len();
            let (recv, handle) = self.listen(receiver, seed, limit);
            let send = self.dial(sender, seed, handle, limit);
            self.connections.push(Connection { send, recv, limit, began });
        }
        Group(first..self.connections.len())
    }

    /// Has one peer listen, stops it, and begins the hub's connections to it.
    pub fn connect_to_stopped(&mut self, peer: &Peers, count: usize) -> Group {
        self.use_rail(peer, 0);
        let group = self.connections.len()..self.connections.len() + count;
        let listeners: Vec<_> = group.clone().map(|seed| self.listen(peer.0.start, seed, ENDLESS)).collect();
        self.set_stopped(peer, true);
        for (seed, (recv, handle)) in group.clone().zip(listeners) {
            let (began, send) = (SystemTime::now(), self.dial(HUB, seed, handle, ENDLESS));
            self.connections.push(Connection { send, recv, limit: ENDLESS, began });
        }
        Group(group)
    }

    pub fn set_stopped(&mut self, peers: &Peers, is_stopped: bool) {
        for member in &mut self.members[peers.0.clone()] {
            member.rank.signal(if is_stopped { Signal::SIGSTOP } else { Signal::SIGCONT });
            member.is_stopped = is_stopped;
        }
    }

    /// Gives idle connections one more message, and waits for it.
    pub fn wake(&mut self, group: &Group) {
        for index in group.0.clone() {
            self.connections[index].limit += 1;
            let connection = &self.connections[index];
            self.stream(connection).ends().into_iter().for_each(|end| end.set_limit(connection.limit));
        }
        self.await_traffic_of(group);
    }

    /// Pauses and warnings count from now.
    pub fn mark(&mut self) {
        self.refresh();
        for member in self.members.iter_mut().filter(|member| !member.is_stopped) {
            member.rank.order(Order::ResetLongestPauses);
            member.warnings = 0;
        }
    }

    /// Waits until each connection has delivered a message that it has not sent yet, or its last.
    pub fn await_traffic_of(&mut self, group: &Group) {
        self.refresh();
        let mark = |connection: &Connection| connection.limit.min(self.progress(connection.send).posted + 1);
        let marks: Vec<_> = self.of(group).map(mark).collect();
        self.wait("traffic", |job| {
            job.of(group).zip(&marks).all(|(connection, &mark)| {
                job.has_failed(connection) || job.ends(connection).iter().all(|end| end.messages >= mark)
            })
        });
    }

    pub fn wait(&mut self, what: &str, is_over: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            let asked = Instant::now();
            self.refresh();
            let mut errors =
                self.members.iter().flat_map(|member| &member.flows).filter_map(|flow| flow.error);
            if let Some(code) = errors.next().filter(|_| !self.tolerates_errors) {
                panic!("while waiting for {what}: a call returned {:?}", Code(code));
            }
            if is_over(self) {
                return;
            }
            assert!(start.elapsed() < DEFAULT_TIMEOUT, "hang: no {what} in {DEFAULT_TIMEOUT:?}");
            thread::sleep((asked.elapsed() * REST_FACTOR).clamp(STATUS_INTERVAL, Duration::from_secs(1)));
        }
    }

    pub fn all(&self) -> Group {
        Group(0..self.connections.len())
    }

    /// The longest that a message took since the mark, from when it was due.
    pub fn longest_pause(&self, group: &Group) -> Duration {
        let pauses =
            self.of(group).flat_map(|connection| self.ends(connection)).filter_map(|end| end.longest_pause);
        pauses.max().expect("no traffic").0.saturating_sub(self.gap())
    }

    /// How long after the last fault the first and the last sender finished a message that it had held up.
    pub fn first_and_last_to_resume(&self, group: &Group) -> [Duration; 2] {
        let command = &self.last_change;
        let pauses = self.of(group).filter_map(|connection| self.progress(connection.send).longest_pause);
        let pauses: Vec<_> = pauses
            .map(|(length, ended)| ended - length..ended)
            .filter(|pause| pause.start <= command.end && pause.end >= command.start)
            .collect();
        // In the guest the command itself is slow. The fault struck when the first of these messages was due.
        let first_due = pauses.iter().map(|pause| pause.start + self.gap()).min().expect("no pause");
        let struck = first_due.clamp(command.start, command.end);
        let ends = pauses.iter().map(|pause| pause.end.duration_since(struck).unwrap_or_default());
        [ends.clone().min(), ends.max()].map(Option::unwrap_or_default)
    }

    /// The longest time from `listen` until both ends had a comm and a registration.
    pub fn longest_setup(&self, group: &Group) -> Duration {
        let setup = |connection: &Connection| {
            self.ends(connection).map(|end| end.connected_at?.duration_since(connection.began).ok())
        };
        self.of(group).flat_map(setup).flatten().max().expect("no connection")
    }

    pub fn failed(&self) -> usize {
        self.connections.iter().filter(|connection| self.has_failed(connection)).count()
    }

    pub fn bytes_received(&self) -> u64 {
        self.connections.iter().map(|connection| self.progress(connection.recv).bytes).sum()
    }

    /// The hub's warnings since the mark, and the most of any peer.
    pub fn warnings(&self) -> [usize; 2] {
        let of_peers = self.members[HUB + 1..].iter().map(|member| member.warnings);
        [self.members[HUB].warnings, of_peers.max().unwrap_or(0)]
    }

    /// The hub's connections, as its status describes them.
    pub fn sessions(&self) -> Vec<Value> {
        serde_json::from_value(self.hub().snapshot()["sessions"].take()).unwrap()
    }

    /// How many of the hub's connections have a rail that does not run from one of its `own` NICs to the peer's.
    pub fn count_not_on(&self, own: &[Nic], peers: Nic) -> usize {
        let own = self.cluster.names(own);
        let is_on = |rail: &Value| {
            own.iter().any(|nic| rail["nic"] == *nic) && rail["peer_nic"] == self.cluster.name(peers)
        };
        let has_strayed = |session: &&Value| {
            session["state"] != "running" || !session["rails"].as_array().unwrap().iter().all(is_on)
        };
        self.sessions().iter().filter(has_strayed).count()
    }

    pub fn record_time(&mut self, title: &'static str, time: Duration, target: f32) {
        self.figures.push(Figure::time(self.row(title, Unit::Seconds, target), time));
    }

    /// Outside a benchmark, a count above its limit fails the case at its end.
    pub fn record_count(&mut self, title: &'static str, count: usize, limit: usize) {
        self.figures.push(Figure::Sample(self.row(title, Unit::Count, limit as f32), count as f32));
    }

    fn row(&self, title: &'static str, unit: Unit, target: f32) -> Row {
        Row { title, peers: self.members.len() - 1, connections: self.connections.len(), unit, target }
    }

    fn gap(&self) -> Duration {
        self.setup.traffic.gap.unwrap_or_default()
    }

    fn use_rail(&self, peers: &Peers, rail: usize) {
        for Member { rank, side, .. } in self.members[peers.0.clone()].iter().chain([&self.members[HUB]]) {
            rank.order(Order::UseDevices(vec![self.cluster.name(Nic { side: *side, rail })]));
        }
    }

    /// The rank, whose next flow will carry the stream of this seed.
    fn seeded(&self, member: usize, seed: usize) -> &Rank {
        let rank = &self.members[member].rank;
        rank.order(Order::SetTraffic(Traffic { seed: seed as u64, ..self.setup.traffic }));
        rank
    }

    fn listen(&self, member: usize, seed: usize, limit: u64) -> (FlowId, Vec<u8>) {
        let (Flow { number, .. }, handle) = self.seeded(member, seed).listen(limit);
        (FlowId { member, number }, handle)
    }

    fn dial(&self, member: usize, seed: usize, handle: Vec<u8>, limit: u64) -> FlowId {
        FlowId { member, number: self.seeded(member, seed).connect(handle, limit).number }
    }

    fn of(&self, group: &Group) -> impl Iterator<Item = &Connection> {
        self.connections[group.0.clone()].iter()
    }

    fn stream(&self, connection: &Connection) -> Stream<'_> {
        let flow = |FlowId { member, number }| Flow { rank: &self.members[member].rank, number };
        Stream { send: flow(connection.send), recv: flow(connection.recv) }
    }

    fn progress(&self, flow: FlowId) -> Progress {
        self.members[flow.member].flows.get(flow.number).copied().unwrap_or_default()
    }

    fn ends(&self, connection: &Connection) -> [Progress; 2] {
        [connection.send, connection.recv].map(|flow| self.progress(flow))
    }

    fn has_failed(&self, connection: &Connection) -> bool {
        self.ends(connection).iter().any(|end| end.error.is_some())
    }

    /// Fetches each running rank's progress and its new log lines.
    fn refresh(&mut self) {
        self.running().for_each(|member| member.rank.tell(Order::Status));
        for (index, member) in self.members.iter_mut().enumerate().filter(|(_, member)| !member.is_stopped) {
            let keel_rig::Status { flows, log } = member.rank.answer();
            member.flows = flows;
            for LogLine { is_warning, text } in log {
                member.warnings += usize::from(is_warning);
                let kind = if is_warning { "WARN" } else { "info" };
                self.transcript.note(&format!("{}{index} {kind} {text}", member.side.letter()));
            }
        }
    }

    fn running(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_stopped)
    }
}

impl Job for Star {
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool) {
        self.transcript.note_faults(&self.cluster, faults, present);
        let start = SystemTime::now();
        self.cluster.set_faults(faults, present);
        self.last_change = start..SystemTime::now();
    }

    fn sleep(&mut self, time: Duration) {
        thread::sleep(time);
        self.wait("the time to pass", |_| true);
    }

    fn await_traffic(&mut self) {
        self.await_traffic_of(&self.all());
    }

    fn finish(&mut self) -> Vec<Figure> {
        if self.setup.is_benchmark {
            return self.figures.clone();
        }
        let is_missed = |figure: &&Figure| matches!(figure, Figure::Sample(row, count) if row.unit == Unit::Count && *count > row.target);
        let missed: Vec<_> = self.figures.iter().filter(is_missed).map(Figure::to_string).collect();
        assert!(missed.is_empty(), "{}", missed.join("; "));

        for index in 0..self.connections.len() {
            if self.connections[index].limit == ENDLESS {
                self.connections[index].limit = self.stream(&self.connections[index]).end_after(0);
            }
        }
        self.wait("end of the streams", |job| {
            job.connections.iter().all(|it| job.ends(it).iter().all(|end| end.messages == it.limit))
        });
        self.running().for_each(|member| member.rank.tell(Order::CheckLeaks));
        self.running().for_each(|member| member.rank.answer::<()>());
        self.figures.clone()
    }

    fn transcript(mut self) -> String {
        // A rank may have died.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| self.refresh()));
        self.transcript.show(&self.cluster)
    }
}
