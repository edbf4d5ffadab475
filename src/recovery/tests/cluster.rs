//! Simulated processes with connections between them. It runs jobs and carries out actions as `session/` does.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::end::{End, ProbeQp};
use super::fabric::{self, BadQps, Fabric, Port};
use super::spines::SpineFault;
use crate::comm::BulkPeriod;
use crate::config::Config;
use crate::control::message::{ProbeKind, QpInfo, SessionMsg};
use crate::control::peer::Liveness;
use crate::error::{Error, Result, error};
use crate::path::inventory::{Inventory, Mark};
use crate::path::nic_health::NicHealth;
use crate::path::routes::{Route, RouteTable};
use crate::path::spread::{Load, StripeBudget};
use crate::path::table::{Lateness, PathTable};
use crate::path::{HostId, NicSet, Pair, Priority, Rail};
use crate::rdma::fault::PathFault;
use crate::recovery::queue::{JobId, Queue, Rank, Share, Shares, Stage};
use crate::recovery::state::State;
use crate::recovery::timers::{self, PROBE_CALL_POLL_INTERVAL, UNRESOLVED_FOR};
use crate::recovery::{self, Action, ConnectParams, Event, Health, PeerStatus, Recovery};
use crate::transfer::throughput::Throughput;
use crate::transfer::{Delivered, QpMask};

/// The ends of a connection. In a cluster of two, also their hosts and processes.
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
pub const PRIMARY: Pair = Pair { sender: 0, receiver: 0 };
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const RANKS_PER_HOST: usize = 8;
const TICK: Duration = Duration::from_millis(100);
/// Of bulk traffic, in ticks.
const PERIOD: u64 = 8;
/// After this many bytes a load probe ends.
const MAX_LOAD: u64 = 128 << 20;
/// After a pause, until every QP has had an acknowledgement.
const BACKLOG_TIME: Duration = Duration::from_millis(300);
/// Of a message.
const LATENCY: Duration = Duration::from_micros(200);
const JOB_OVERHEAD: Duration = Duration::from_micros(20);

/// Assumed numbers of verbs calls, and their microseconds.
type Cost = (usize, u64);
const CREATE: Cost = (3, 2300);
const CONNECT: Cost = (2, 600);
const FENCE: Cost = (1, 300);
const DESTROY: Cost = (2, 2000);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The port of this host's NIC goes down, and the host hears of it.
    PortDown(usize, u8),
    /// Its cable drops every packet, and nobody is told.
    CableCut(usize, u8),
    /// The same, and no address resolves.
    Silence(usize, u8),
    /// The QPs of this process's connections fail.
    QpsFail(usize),
    /// The process's next call to create or connect QPs fails.
    VerbsFail(usize),
    /// The process gets SIGSTOP.
    Stop(usize),
    /// TCP carries nothing.
    Partition,
    Drill(usize),
}

/// A connection's number, and [`SENDER`] or [`RECEIVER`].
type EndId = (usize, usize);

enum Job {
    Task(EndId),
    CreateProbeQp(EndId, u32),
    /// With the time at which it was queued.
    ConnectProbeQp(EndId, u32, Route, Instant),
    Destroy(u8),
}

/// Something that is due in a process.
enum Due {
    Event(EndId, Event),
    /// From this process.
    Inventory(usize, Arc<Inventory>),
    Timer(EndId),
    Submit(JobId, Rank, Shares, Job),
    /// A job's call returns, with this failure.
    Return(JobId, Job, Option<Error>),
    /// A running job now counts as blocked.
    Dispatch,
}

#[derive(Default)]
pub struct Process {
    pub host: usize,
    pub peers: BTreeMap<usize, Peer>,
    /// A probe's job is not started sooner.
    pub threads_busy_until: Option<Instant>,
    pub fails_to_create_probe_qps: bool,
    pub counts: Counts,
    queue: Queue<Job>,
    routes: Mutex<RouteTable>,
    nics: Mutex<NicHealth>,
    stripes: Mutex<StripeBudget>,
    /// As of the last fault, or [`Cluster::count_loads`].
    load: Load,
    next_dispatch: Option<Instant>,
    fails_next_call: bool,
    is_stopped: bool,
}

#[derive(Default)]
pub struct Peer {
    pub paths: PathTable,
    inventory: Option<Arc<Inventory>>,
    host_id: HostId,
    ends: Vec<EndId>,
}

/// What a process has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Both those that it began and those that it answered.
    pub probes: usize,
    /// Sent and received.
    pub messages: usize,
    pub verbs_calls: usize,
    pub jobs: usize,
    /// The most that waited at once, which is what grows in memory.
    pub peak_queued: usize,
}

pub struct Connection {
    pub ends: [End; 2],
    /// The longest time for which its requests could not move.
    pub longest_pause: Duration,
    /// While it is busy, its messages are large. Only then are its NICs watched.
    pub is_bulk: bool,
    paused_since: Option<Instant>,
}

pub struct Cluster {
    pub config: Arc<Config>,
    pub began: Instant,
    pub now: Instant,
    pub fabric: Fabric,
    pub processes: Vec<Process>,
    pub connections: Vec<Connection>,
    /// How many actions have been carried out.
    pub steps: usize,
    /// Faults that strike just before the step with this number.
    pub scheduled: Vec<(usize, Fault)>,
    /// The end and its state at each step at which one has struck.
    pub struck: HashSet<(usize, &'static str)>,
    is_partitioned: bool,
    /// The connections that have traffic.
    busy: Vec<usize>,
    /// By time, and then in the order in which they were scheduled.
    due: BTreeMap<(Instant, u64), (usize, Due)>,
    last_number: u64,
    /// For a stopped process, or behind a partition.
    held_back: Vec<(usize, Due)>,
    next_tick: Instant,
}

/// What tests do.
impl Cluster {
    /// Two processes, on hosts with two NICs.
    pub fn new(settings: &[(&str, &str)]) -> Self {
        Self::with_peers(1, 2, settings)
    }

    /// Process 0 is alone on host 0, and its peers fill the other hosts.
    pub fn with_peers(peers: usize, nics: u8, settings: &[(&str, &str)]) -> Self {
        let (now, process) = (Instant::now(), |number: usize| Process {
            host: number.div_ceil(RANKS_PER_HOST),
            ..Process::default()
        });
        Self {
            config: Arc::new(Config::from_vars(settings.iter().copied()).unwrap()),
            began: now,
            now,
            fabric: Fabric::new(1 + peers.div_ceil(RANKS_PER_HOST), nics),
            processes: (0..=peers).map(process).collect(),
            connections: Vec::new(),
            steps: 0,
            scheduled: Vec::new(),
            struck: HashSet::new(),
            is_partitioned: false,
            busy: Vec::new(),
            due: BTreeMap::new(),
            last_number: 0,
            held_back: Vec::new(),
            next_tick: now + TICK,
        }
    }

    /// Two processes with one busy connection that has been running for a second.
    pub fn running(settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(settings);
        cluster.connect();
        cluster.run_for(SECOND);
        assert_eq!(cluster.path(0), Some(PRIMARY));
        cluster
    }

    /// Begins a busy connection between the first NICs of the first two processes.
    pub fn connect(&mut self) {
        self.connect_between([SENDER, RECEIVER], PRIMARY, true);
    }

    /// Returns its number.
    pub fn connect_between(&mut self, processes: [usize; 2], pair: Pair, is_busy: bool) -> usize {
        let (number, local_nics, remote_nics) =
            (self.connections.len(), vec![pair.sender], vec![pair.receiver]);
        let params = ConnectParams {
            token: 0,
            local_nics,
            remote_nics,
            class: Default::default(),
            seed: number as u64,
            peer_seed: processes.iter().sum::<usize>() as u64,
        };
        let ends = [
            End::new(processes[SENDER], Recovery::initiator(&self.config, params, self.now), is_busy),
            End::new(processes[RECEIVER], Recovery::responder(&self.config, self.now), is_busy),
        ];
        self.connections.push(Connection {
            ends,
            longest_pause: Duration::ZERO,
            is_bulk: false,
            paused_since: None,
        });
        self.busy.extend(is_busy.then_some(number));
        for (side, process) in processes.into_iter().enumerate() {
            let other = processes[1 - side];
            let peer = self.processes[process].peers.entry(other).or_default();
            peer.ends.push((number, side));
            if peer.ends.len() == 1 {
                self.publish(process, other);
            }
        }
        self.post((number, SENDER), Event::Start);
        number
    }

    /// Opens a request at one end of an idle connection.
    pub fn begin_to_use(&mut self, id @ (number, _): EndId) {
        self.busy.push(number);
        self.at(id).is_busy = true;
        self.watch_pause(number);
        if std::mem::take(&mut self.at(id).wakes_when_busy) {
            self.wake(id, Priority::Failover);
        }
    }

    /// An end of the first connection.
    pub fn end(&self, side: usize) -> &End {
        &self.connections[0].ends[side]
    }

    pub fn ends(&self) -> impl Iterator<Item = &End> {
        self.connections.iter().flat_map(|connection| &connection.ends)
    }

    /// The pair of a connection whose ends both run, in one epoch.
    pub fn path(&self, number: usize) -> Option<Pair> {
        let [sender, receiver] = &self.connections[number].ends;
        let runs = |end: &End| matches!(end.recovery.machine().state(), State::Running) && end.qps.is_some();
        let both_run = runs(sender) && runs(receiver) && sender.epoch() == receiver.epoch();
        sender.qps.as_ref().filter(|_| both_run).map(|qps| qps.pair())
    }

    /// Whether the first process seems to be probing this pair to the second.
    pub fn is_probed(&self, pair: Pair) -> bool {
        self.processes[SENDER].peers[&RECEIVER].paths.probe(pair, Priority::Background).is_some()
    }

    /// Begins to count anew.
    pub fn reset_figures(&mut self) {
        self.processes.iter_mut().for_each(|process| process.counts = Counts::default());
        self.connections.iter_mut().for_each(|connection| connection.longest_pause = Duration::ZERO);
    }

    pub fn post(&mut self, id: EndId, event: Event) {
        self.schedule(self.now, self.process_of(id), Due::Event(id, event));
    }

    pub fn has_marks(&self) -> bool {
        self.fabric.inventories.iter().any(|inventory| inventory.marked() != NicSet::default())
    }

    pub fn count_loads(&mut self) {
        for Process { peers, load, .. } in &mut self.processes {
            let is_busy = |&&(number, side): &&EndId| self.connections[number].ends[side].is_busy;
            let busy = peers.values().map(|peer| peer.ends.iter().filter(is_busy).count());
            *load = Load {
                connections: busy.clone().sum(),
                peers: busy.filter(|&count| count > 0).count(),
                bulk_senders: (peers.values().flat_map(|peer| &peer.ends))
                    .filter(|&&(number, side)| side == SENDER && self.connections[number].is_bulk)
                    .count(),
                is_minor: false,
            };
        }
    }

    pub fn strike(&mut self, fault: Fault) {
        self.count_loads();
        match fault {
            Fault::PortDown(host, nic) => self.set_port((host, nic), false),
            Fault::CableCut(host, nic) => _ = self.fabric.cut.insert((host, nic)),
            Fault::Silence(host, nic) => _ = self.fabric.silent.insert((host, nic)),
            Fault::QpsFail(process) => {
                for id in self.ends_in(process) {
                    if let Some(qps) = &mut self.at(id).qps {
                        qps.fault = Some(retry_exceeded());
                        self.wake(id, Priority::Failover);
                    }
                }
            }
            Fault::VerbsFail(process) => self.processes[process].fails_next_call = true,
            Fault::Stop(process) => self.processes[process].is_stopped = true,
            Fault::Partition => self.is_partitioned = true,
            Fault::Drill(process) => {
                self.ends_in(process).into_iter().for_each(|id| self.post(id, Event::Drill))
            }
        }
        self.busy.clone().into_iter().for_each(|number| self.watch_pause(number));
    }

    /// Undoes every [`Fault`].
    pub fn repair(&mut self) {
        self.is_partitioned = false;
        // They go before all that is still on its way, since the control link keeps its order.
        let later = std::mem::take(&mut self.due).into_iter().map(|((time, _), due)| (time, due));
        let now = self.now;
        for (time, (process, due)) in
            std::mem::take(&mut self.held_back).into_iter().map(|due| (now, due)).chain(later)
        {
            self.schedule(time, process, due);
        }
        for process in &mut self.processes {
            (process.is_stopped, process.fails_next_call) = (false, false);
        }
        self.fabric.cut.clear();
        self.fabric.silent.clear();
        for host in 0..self.fabric.inventories.len() {
            self.fabric.inventories[host].indices().for_each(|nic| self.set_port((host, nic), true));
        }
        self.busy.clone().into_iter().for_each(|number| self.watch_pause(number));
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns how long it took until `is_done`, or `None` if `limit` passed first.
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Option<Duration> {
        let began = self.now;
        while !is_done(self) {
            let next =
                self.due.first_key_value().map_or(self.next_tick, |(key, _)| key.0.min(self.next_tick));
            self.now = next.min(began + limit);
            if next > self.now {
                return None;
            } else if next == self.next_tick {
                self.tick();
            } else if let Some((_, (process, due))) = self.due.pop_first() {
                self.run(process, due);
            }
        }
        Some(self.now - began)
    }
}

/// The clock, the network and the data path.
impl Cluster {
    fn at(&mut self, (number, side): EndId) -> &mut End {
        &mut self.connections[number].ends[side]
    }

    fn process_of(&self, (number, side): EndId) -> usize {
        self.connections[number].ends[side].process
    }

    fn port(&self, id: EndId, nic: u8) -> Port {
        (self.processes[self.process_of(id)].host, nic)
    }

    fn ports(&self, number: usize, pair: Pair) -> [Port; 2] {
        [self.port((number, SENDER), pair.sender), self.port((number, RECEIVER), pair.receiver)]
    }

    fn peer_of(&self, id: EndId) -> &Peer {
        &self.processes[self.process_of(id)].peers[&self.process_of(other(id))]
    }

    fn ends_in(&self, process: usize) -> Vec<EndId> {
        self.processes[process].peers.values().flat_map(|peer| &peer.ends).copied().collect()
    }

    fn schedule(&mut self, time: Instant, process: usize, due: Due) {
        self.last_number += 1;
        assert!(self.last_number < 1_000_000 + 1000 * self.connections.len() as u64, "the policy spins");
        self.due.insert((time, self.last_number), (process, due));
    }

    fn send(&mut self, from: EndId, message: SessionMsg) {
        let processes = [from, other(from)].map(|id| self.process_of(id));
        processes.into_iter().for_each(|process| self.processes[process].counts.messages += 1);
        self.schedule(self.now + LATENCY, processes[1], Due::Event(other(from), Event::Message(message)));
    }

    fn set_port(&mut self, port @ (host, _): Port, is_up: bool) {
        if self.fabric.set_port(port, is_up) {
            self.announce_ports(host);
        }
    }

    /// Tells a host's sessions and their peers that its inventory has changed.
    pub fn announce_ports(&mut self, host: usize) {
        for process in 0..self.processes.len() {
            if self.processes[process].host == host {
                let peers: Vec<_> = self.processes[process].peers.keys().copied().collect();
                peers.into_iter().for_each(|peer| self.publish(process, peer));
                self.wake_for_change(self.ends_in(process));
            }
        }
    }

    fn publish(&mut self, from: usize, to: usize) {
        let inventory = self.fabric.inventories[self.processes[from].host].clone();
        self.schedule(self.now + LATENCY, to, Due::Inventory(from, inventory));
    }

    /// The pair on which a connection's data can move now.
    fn working_pair(&self, number: usize) -> Option<Pair> {
        let [Some(sender), Some(receiver)] =
            self.connections[number].ends.each_ref().map(|end| end.qps.as_ref())
        else {
            return None;
        };
        let (pair, gids) = (sender.pair(), sender.params.rails[0].gids);
        let is_clear = self.fabric.bad_qps.get(&pair).is_none_or(|&bad| bad == BadQps::LagLast)
            && self.fabric.congestion.is_none()
            && self.fabric.paused_until.is_none_or(|end| self.now >= end + BACKLOG_TIME)
            && self.qps_meeting(number, SpineFault::Dead) == QpMask::NONE;
        (sender.params == receiver.params
            && is_clear
            && self.fabric.carries(self.ports(number, pair), [gids.sender, gids.receiver]))
        .then_some(pair)
    }

    /// A connection's QPs whose routes have this fault.
    fn qps_meeting(&self, number: usize, fault: SpineFault) -> QpMask {
        let spines = &self.fabric.spines;
        let qps = self.connections[number].ends[SENDER].qps.as_ref().filter(|_| spines.fault == Some(fault));
        qps.map_or(QpMask::NONE, |qps| {
            let ports = self.ports(number, qps.pair());
            QpMask::of(qps.params.flow_labels.iter().map(|&label| spines.fault_on(ports, label).is_some()))
        })
    }

    fn watch_pause(&mut self, number: usize) {
        let (moves, now) = (self.working_pair(number).is_some(), self.now);
        let connection = &mut self.connections[number];
        if let Some(since) = connection.paused_since.take_if(|_| moves) {
            connection.longest_pause = connection.longest_pause.max(now - since);
        } else if !moves && connection.ends.iter().any(|end| end.is_busy) {
            connection.paused_since.get_or_insert(now);
        }
    }

    /// The traffic of each busy end moves or stalls.
    fn tick(&mut self) {
        self.next_tick += TICK;
        let (now, stall) = (self.now, self.config.stall);
        for id @ (number, side) in
            self.busy.clone().into_iter().flat_map(|number| [(number, SENDER), (number, RECEIVER)])
        {
            let moves = self.working_pair(number).is_some();
            let on_dead_spine = self.qps_meeting(number, SpineFault::Dead);
            self.watch_pause(number);
            let end = &mut self.connections[number].ends[side];
            let Some(qps) = end.qps.as_mut().filter(|_| end.is_busy) else { continue };
            qps.made_progress |= moves;
            qps.silent = match self.fabric.bad_qps.get(&qps.pair()) {
                Some(BadQps::StallFirst) => QpMask::of([true]),
                _ if on_dead_spine == QpMask::NONE => QpMask::ALL,
                _ => on_dead_spine,
            };
            qps.silent_since = (!moves).then(|| qps.silent_since.unwrap_or(now));
            let silence = qps.silent_since.map_or(Duration::ZERO, |since| now - since);
            qps.is_straggler =
                side == SENDER && qps.has_straggler() && (stall / 4 + TICK..stall).contains(&silence);
            let is_stalled = qps.is_straggler || silence >= stall;
            if self.fabric.bad_qps.get(&qps.pair()) == Some(&BadQps::Fail) {
                qps.fault = Some(retry_exceeded());
            }
            if std::mem::replace(&mut qps.is_stalled, is_stalled) != is_stalled || qps.fault.is_some() {
                self.wake(id, Priority::Failover);
            }
        }
        self.carry_bulk_traffic();
    }

    /// On each connection's first rail.
    fn carry_bulk_traffic(&mut self) {
        let bulk: Vec<_> =
            self.busy.iter().copied().filter(|&number| self.connections[number].is_bulk).collect();
        self.fabric.spines.users.clear();
        self.fabric.spines.carried.clear();
        for &number in &bulk {
            for port in self
                .working_pair(number)
                .into_iter()
                .flat_map(|pair| self.ports(number, pair))
                .collect::<Vec<_>>()
            {
                *self.fabric.spines.users.entry(port).or_default() += 1;
            }
        }
        for &number in &bulk {
            let moves = self.working_pair(number).is_some();
            let Some(qps) = &self.connections[number].ends[SENDER].qps else { continue };
            let (pair, labels) = (qps.pair(), &qps.params.flow_labels);
            let rate = self.fabric.spines.data_rate(self.ports(number, pair), labels);
            let bytes = if moves { (rate as f64 * TICK.as_secs_f64()) as u64 } else { 0 };
            let lagging = match self.fabric.bad_qps.get(&pair) {
                _ if labels.len() == 1 => QpMask::NONE,
                Some(BadQps::LagLast) => QpMask::of((1..=labels.len()).map(|count| count == labels.len())),
                _ => self.qps_meeting(number, SpineFault::Lossy),
            };
            for (side, nic) in [(SENDER, pair.sender), (RECEIVER, pair.receiver)] {
                let port = self.port((number, side), nic);
                *self.fabric.spines.carried.entry(port).or_default() += if moves { rate } else { 0 };
                let mut carried = vec![[0; 2]; usize::from(nic) + 1];
                carried[usize::from(nic)][side] = bytes;
                self.processes[self.process_of((number, side))].nics.lock().add_bytes(&carried, self.now);
            }
            let qps = self.at((number, SENDER)).qps.as_mut().unwrap();
            qps.carried = (qps.carried.0 + 1, qps.carried.1 + bytes);
            if qps.carried.0 == PERIOD {
                let bytes_per_s =
                    (std::mem::take(&mut qps.carried).1 as f64 / (TICK * PERIOD as u32).as_secs_f64()) as u64;
                let throughput = Throughput { bytes_per_s, is_sustained: true };
                qps.period = Some(BulkPeriod { throughput, lagging, slowest_rail: 0 });
                self.wake((number, SENDER), Priority::Background);
            }
        }
        for id in bulk.into_iter().flat_map(|number| [(number, SENDER), (number, RECEIVER)]) {
            let Process { host, ref nics, .. } = self.processes[self.process_of(id)];
            let updates = nics.lock().tick(&self.fabric.inventories[host], self.now);
            for update in updates {
                Arc::make_mut(&mut self.fabric.inventories[host]).nics[usize::from(update.nic)].mark =
                    update.after.map(Mark::Penalised);
                self.announce_ports(host);
            }
        }
    }

    fn run(&mut self, process: usize, due: Due) {
        let is_from_peer = matches!(due, Due::Inventory(..) | Due::Event(_, Event::Message(_)));
        if self.processes[process].is_stopped || self.is_partitioned && is_from_peer {
            return self.held_back.push((process, due));
        }
        let now = self.now;
        match due {
            Due::Event(id, event) => self.deliver(id, event),
            Due::Inventory(from, inventory) => {
                let peer = self.processes[process].peers.entry(from).or_default();
                if peer.inventory.replace(inventory.clone()).is_none() {
                    peer.host_id = inventory.host_id();
                }
                let ends = peer.ends.clone();
                self.wake_for_change(ends);
            }
            Due::Timer(id) => {
                self.at(id).timer.take_if(|timer| *timer <= now);
                self.wake(id, Priority::Background);
            }
            Due::Submit(id, rank, shares, job) => self.submit(process, id, rank, shares, job),
            Due::Return(id, job, failure) => self.on_return(process, id, job, failure),
            Due::Dispatch => _ = self.processes[process].next_dispatch.take_if(|time| *time <= now),
        }
        self.dispatch(process);
    }
}

/// The pool.
impl Cluster {
    fn deliver(&mut self, id: EndId, event: Event) {
        let rank = recovery::rank_for(&event, self.now);
        self.at(id).inbox.push_back(event);
        self.submit_task(id, rank);
    }

    fn wake_for_change(&mut self, ends: Vec<EndId>) {
        for id in ends {
            let priority = if self.at(id).is_busy { Priority::Failover } else { Priority::Background };
            self.wake(id, priority);
        }
    }

    fn wake(&mut self, id: EndId, priority: Priority) {
        self.submit_task(id, Rank { priority, stage: Stage::Beginning, since: self.now });
    }

    fn submit_task(&mut self, id: EndId, rank: Rank) {
        let rank = rank.or(self.at(id).rank);
        self.submit(self.process_of(id), task_id(id), rank, Shares::new(), Job::Task(id));
    }

    fn submit(&mut self, process: usize, id: JobId, rank: Rank, shares: Shares, job: Job) {
        let Process { queue, counts, .. } = &mut self.processes[process];
        queue.submit(id, rank, shares, job);
        counts.peak_queued = counts.peak_queued.max(queue.waiting());
        self.dispatch_at(process, self.now);
    }

    fn call(
        &mut self,
        process: usize,
        (priority, stage): (Priority, Stage),
        shares: Shares,
        job: Job,
    ) -> JobId {
        let since = self.processes[process].threads_busy_until.map_or(self.now, |time| time.max(self.now));
        let (id, rank) = (JobId::Call(self.last_number), Rank { priority, stage, since });
        self.schedule(since, process, Due::Submit(id, rank, shares, job));
        id
    }

    fn destroy_later(&mut self, id: EndId, nic: u8) {
        let shares = Shares::from_slice(&[Share::Cleanup(nic)]);
        self.call(self.process_of(id), (Priority::Background, Stage::Cleanup), shares, Job::Destroy(nic));
    }

    fn dispatch_at(&mut self, process: usize, time: Instant) {
        if self.processes[process].next_dispatch.is_none_or(|next| time < next) {
            self.processes[process].next_dispatch = Some(time);
            self.schedule(time, process, Due::Dispatch);
        }
    }

    /// Starts the jobs that may run.
    fn dispatch(&mut self, process: usize) {
        while let Some((id, job)) = self.processes[process].queue.pop(self.now) {
            self.processes[process].counts.jobs += 1;
            let (takes, failure) = match job {
                Job::Task(end) => {
                    self.at(end).has_polled = false;
                    (Duration::ZERO, None)
                }
                Job::Destroy(nic) => (self.pay(process, nic, DESTROY), None),
                Job::CreateProbeQp(end, number) | Job::ConnectProbeQp(end, number, ..)
                    if !self.at(end).probe_qps.contains_key(&number) =>
                {
                    (Duration::ZERO, None)
                }
                Job::CreateProbeQp(end, number) => {
                    let (nic, fails) = (
                        self.at(end).probe_qps[&number].nic,
                        self.processes[process].fails_to_create_probe_qps,
                    );
                    (self.pay(process, nic, CREATE), fails.then(|| error!(System, "ibv_create_qp failed")))
                }
                Job::ConnectProbeQp(end, number, route, queued_at) => {
                    let known = self.processes[process].routes.lock().failure_while_waiting(route, queued_at);
                    let remote_nic = self.at(end).probe_qps[&number].remote_nic;
                    match known {
                        Some(error) => (Duration::ZERO, Some(error.secondary())),
                        None => self.move_to_rtr(end, route.nic, remote_nic),
                    }
                }
            };
            self.schedule(self.now + JOB_OVERHEAD + takes, process, Due::Return(id, job, failure));
        }
        if let Some(time) = self.processes[process].queue.next_start(self.now) {
            self.dispatch_at(process, time);
        }
    }

    fn on_return(&mut self, process: usize, id: JobId, job: Job, failure: Option<Error>) {
        match job {
            Job::Task(end) => {
                if let Some(takes) = self.run_task(end) {
                    return self.schedule(self.now + takes, process, Due::Return(id, job, None));
                }
            }
            Job::CreateProbeQp(end, number) => {
                if let Some(qp) = self.end_probe_call(end, number) {
                    self.deliver(end, Event::ProbeQpCreated { number, qp: failure.map_or(Ok(qp), Err) });
                }
            }
            Job::ConnectProbeQp(end, number, route, _) => {
                let qp = self.end_probe_call(end, number);
                // A failure that was known already is marked secondary, and a cancelled call has shown nothing.
                if failure.as_ref().map_or(qp.is_some(), |error| !error.is_secondary()) {
                    self.note_connect(end, route, failure.as_ref());
                }
                if let Some(qp) = qp {
                    self.report_connect(end, number, failure.map_or(Ok(qp), Err));
                }
            }
            Job::Destroy(_) => {}
        }
        self.processes[process].queue.finish(id);
    }

    fn report_connect(&mut self, id: EndId, number: u32, qp: Result<QpInfo>) {
        let answer = qp.map(|qp| (qp, Default::default())).map_err(|error| error.to_string());
        self.deliver(id, Event::ProbeQpConnected { number, answer: answer.clone() });
        self.send(id, SessionMsg::ProbeReady { number, answer });
    }

    /// `None` if the probe has been destroyed, or has its result.
    fn end_probe_call(&mut self, id: EndId, number: u32) -> Option<QpInfo> {
        let probe = self.at(id).probe_qps.get_mut(&number)?;
        probe.call.take()?;
        let (nic, gid_index) = (probe.nic, probe.gids[0]);
        Some(QpInfo { address: fabric::address_at(self.port(id, nic), gid_index), qpn: 0, psn: 0, ece: None })
    }

    fn pay(&mut self, process: usize, nic: u8, (calls, microseconds): Cost) -> Duration {
        self.processes[process].counts.verbs_calls += calls;
        self.fabric.time_for((self.processes[process].host, nic), microseconds)
    }

    /// How long it takes, and its failure.
    fn move_to_rtr(&mut self, id: EndId, nic: u8, remote_nic: u8) -> (Duration, Option<Error>) {
        let takes = self.pay(self.process_of(id), nic, CONNECT);
        match self.fabric.resolves([self.port(id, nic), self.port(other(id), remote_nic)]) {
            true => (takes, self.verbs_call(id).err()),
            false => (takes + SECOND, Some(unresolved())),
        }
    }

    fn verbs_call(&mut self, id: EndId) -> Result<()> {
        let process = self.process_of(id);
        if std::mem::take(&mut self.processes[process].fails_next_call) { Err(unresolved()) } else { Ok(()) }
    }

    fn note_connect(&mut self, id: EndId, route: Route, failure: Option<&Error>) {
        let mut routes = self.processes[self.process_of(id)].routes.lock();
        routes.note_connect(route, self.peer_of(id).host_id, failure.map_or(Ok(()), Err), self.now);
    }
}

/// A session's task.
impl Cluster {
    /// Runs it until it makes a call, and returns how long that takes.
    fn run_task(&mut self, id: EndId) -> Option<Duration> {
        loop {
            if let Some(result) = self.at(id).result.take() {
                if let Event::QpsConnected(Err(fault)) = &result
                    && !fault.error.is_secondary()
                {
                    let route = self.next_route(id);
                    self.note_connect(id, route, Some(&fault.error));
                }
                self.handle(id, result);
            } else if let Some(action) = self.at(id).recovery.poll_action() {
                if !self.acquire_for(id, &action) {
                    self.at(id).recovery.put_back(action);
                    self.wake(id, Priority::Background);
                    return None;
                }
                self.strike_if_scheduled(id);
                let takes = self.execute(id, action);
                self.watch_pause(id.0);
                if !takes.is_zero() {
                    return Some(takes);
                }
            } else if self.at(id).has_polled {
                return None;
            } else {
                let event =
                    self.at(id).inbox.pop_front().or_else(|| self.late_probe(id)).unwrap_or_else(|| {
                        self.at(id).has_polled = true;
                        Event::Poll(self.at(id).status())
                    });
                self.handle(id, event);
            }
        }
    }

    fn acquire_for(&mut self, id: EndId, action: &Action) -> bool {
        let end = &self.connections[id.0].ends[id.1];
        let [running, next] = [&end.qps, &end.next].map(|qps| qps.as_ref().map(|qps| end.nic(qps.pair())));
        let nics = match action {
            Action::CreateQps { nics, .. } => [Some(nics[0].0), None],
            Action::ConnectQps(_) => [next, None],
            Action::Resume if id.1 == RECEIVER => [next, None],
            Action::Fence { keeps_next: true } => [running, None],
            Action::Fence { .. } | Action::End { .. } => [running, next],
            _ => return true,
        };
        let shares = Share::of_qps(nics.into_iter().flatten(), self.peer_of(id).host_id);
        self.processes[end.process].queue.acquire(
            task_id(id),
            shares,
            end.recovery.machine().priority(),
            self.now,
        )
    }

    fn strike_if_scheduled(&mut self, id: EndId) {
        let steps = self.steps;
        for (_, fault) in self.scheduled.extract_if(.., |(step, _)| *step == steps).collect::<Vec<_>>() {
            let state = self.at(id).states.last().copied();
            self.struck.extend(state.map(|state| (id.1, state)));
            self.strike(fault);
        }
        self.steps += 1;
    }

    fn late_probe(&mut self, id: EndId) -> Option<Event> {
        let end = &mut self.connections[id.0].ends[id.1];
        let known = end.probe_qps.iter_mut().find_map(|(&number, probe)| {
            let (route, since) = probe.route?;
            let error = self.processes[end.process].routes.lock().failure_while_waiting(route, since)?;
            probe.call.take().map(|_| (number, error))
        });
        if let Some((number, error)) = known {
            self.report_connect(id, number, Err(error));
            return self.at(id).inbox.pop_front();
        }
        let end = &mut self.connections[id.0].ends[id.1];
        let (queue, now) = (&self.processes[end.process].queue, self.now);
        let call_due = timers::probe_call_due(end.recovery.machine().has_run());
        let is_overdue = |probe: &ProbeQp| {
            probe
                .written_at
                .is_some_and(|written_at| now >= written_at + timers::probe_writes_due(probe.params.timers))
                || probe.call.is_some_and(|call| queue.is_blocked(call, call_due, now))
        };
        if let Some((&number, probe)) =
            end.probe_qps.iter_mut().find(|(_, probe)| !probe.is_late && is_overdue(probe))
        {
            probe.is_late = true;
            let lateness =
                if probe.call.is_some() { Lateness::BlockedCall } else { Lateness::UnacknowledgedWrites };
            return Some(Event::ProbeLate { number, lateness });
        }
        if end
            .probe_qps
            .values()
            .any(|probe| probe.call.is_some() || !probe.is_late && probe.written_at.is_some())
        {
            self.poll_at(id, now + PROBE_CALL_POLL_INTERVAL);
        }
        None
    }

    fn poll_at(&mut self, id: EndId, time: Instant) {
        if self.at(id).timer.is_none_or(|timer| time < timer) {
            self.at(id).timer = Some(time);
            self.schedule(time, self.process_of(id), Due::Timer(id));
        }
    }

    fn next_route(&self, id: EndId) -> Route {
        let [end, peer] = [id, other(id)].map(|(number, side)| &self.connections[number].ends[side]);
        let Rail { pair, gids, .. } = end.next.as_ref().expect("QPs to connect").params.rails[0];
        let address =
            |id: EndId, nic| fabric::address_at(self.port(id, nic), [gids.sender, gids.receiver][id.1]);
        Route::new(end.nic(pair), &address(id, end.nic(pair)), &address(other(id), peer.nic(pair)))
    }

    fn handle(&mut self, id: EndId, event: Event) {
        let (process, peer) = (self.process_of(id), self.process_of(other(id)));
        let liveness = match self.processes[peer].is_stopped {
            _ if self.is_partitioned => Liveness::Unreachable,
            true => Liveness::Stopped,
            false => Liveness::Responsive,
        };
        let Process { host, peers, routes, nics, stripes, load, .. } = &mut self.processes[process];
        let Peer { paths, inventory, .. } = peers.entry(peer).or_default();
        let mut health = Health {
            local: self.fabric.inventories[*host].clone(),
            remote: inventory.clone(),
            allowed_nics: NicSet::ALL,
            paths,
            routes,
            nics,
            stripes,
            load: *load,
            peer: PeerStatus { liveness, refusal: None, dial_failure: "no route".to_owned() },
        };
        let end = &mut self.connections[id.0].ends[id.1];
        if let Event::ProbeWritten { number, .. } = &event {
            end.probe_qps.entry(*number).and_modify(|probe| probe.written_at = None);
        }
        end.recovery.handle(event, self.now, &mut health);
        end.note_state();
    }

    /// `None` if the probe's packets are lost.
    fn probe_ports(&self, id: EndId, number: u32) -> Option<[Port; 2]> {
        let ProbeQp { nic, remote_nic, gids, params, .. } =
            self.connections[id.0].ends[id.1].probe_qps[&number];
        let ports = [self.port(id, nic), self.port(other(id), remote_nic)];
        let is_lost = self.fabric.spines.fault_on(ports, params.flow_label) == Some(SpineFault::Dead);
        (self.fabric.carries(ports, gids) && !is_lost).then_some(ports)
    }

    /// Returns how long it takes.
    fn execute(&mut self, id @ (number, side): EndId, action: Action) -> Duration {
        let (now, process) = (self.now, self.process_of(id));
        let [end, peer] = self.connections[number].ends.get_disjoint_mut([side, 1 - side]).unwrap();
        assert!(end.ended.is_none(), "an action after the last");
        let on_rail = |error| PathFault { rail: Some(0), error };
        match action {
            Action::Send(SessionMsg::Open { .. }) | Action::RefreshHealth => {}
            Action::Send(message) => self.send(id, message),
            Action::Fence { keeps_next } => {
                let nic = end.qps.as_ref().map(|qps| end.nic(qps.pair()));
                end.result = Some(end.fence(keeps_next));
                if let Some(nic) = nic {
                    self.destroy_later(id, nic);
                    return self.pay(process, nic, FENCE);
                }
            }
            Action::Settle(_) => end.settle(peer),
            Action::CreateQps { params, nics } => {
                let created = self.verbs_call(id).map(|()| self.at(id).create_qps(params));
                self.at(id).result = Some(Event::QpsCreated(created.map_err(on_rail)));
                return self.pay(process, nics[0].0, CREATE);
            }
            Action::ConnectQps(theirs) => {
                let (remote_nic, route) = (peer.nic(theirs.params.rails[0].pair), self.next_route(id));
                let known = self.processes[process].routes.lock().failure_since(route, now - UNRESOLVED_FOR);
                let (takes, failure) = match known {
                    Some(error) => (Duration::ZERO, Some(error.secondary())),
                    None => self.move_to_rtr(id, route.nic, remote_nic),
                };
                let connected = failure.map_or_else(|| Ok(self.at(id).connect_qps(&theirs)), Err);
                self.at(id).result = Some(Event::QpsConnected(connected.map_err(on_rail)));
                return takes;
            }
            Action::DiscardQps => {
                if let Some(nic) = end.next.take().map(|qps| end.nic(qps.pair())) {
                    self.destroy_later(id, nic);
                }
            }
            Action::Resume => end.resume(peer),
            Action::CreateProbeQp { number, nic, address, params } => {
                if matches!(params.kind, ProbeKind::Load { .. })
                    && self.fabric.with_link_errors.contains(&self.port(id, nic))
                {
                    let errors = (now - self.began).as_millis() as u64;
                    self.processes[process].nics.lock().note_link_errors(nic, errors, now);
                }
                self.processes[process].counts.probes += 1;
                let shares = Shares::from_slice(&[Share::NewProbes(nic)]);
                let call = Some(self.call(
                    process,
                    (params.priority, Stage::Probe),
                    shares,
                    Job::CreateProbeQp(id, number),
                ));
                let probe = ProbeQp {
                    nic,
                    remote_nic: 0,
                    gids: [address.gid_index, 0],
                    params,
                    call,
                    route: None,
                    written_at: None,
                    is_late: false,
                };
                assert!(self.at(id).probe_qps.insert(number, probe).is_none(), "two probes with one number");
                self.poll_at(id, now + PROBE_CALL_POLL_INTERVAL);
            }
            Action::ConnectProbeQp { number, remote, .. } => {
                let ProbeQp { nic, params, gids, .. } = end.probe_qps[&number];
                let route =
                    Route::new(nic, &fabric::address_at(self.port(id, nic), gids[0]), &remote.address);
                let is_unresolved = self.processes[process].routes.lock().is_unresolved(route);
                let shares = Share::of_probe(route, self.peer_of(id).host_id, is_unresolved);
                let call = self.call(
                    process,
                    (params.priority, Stage::Probe),
                    shares,
                    Job::ConnectProbeQp(id, number, route, now),
                );
                let probe = self.at(id).probe_qps.get_mut(&number).unwrap();
                (probe.remote_nic, probe.call) = (fabric::nic_at(&remote.address), Some(call));
                (probe.route, probe.is_late) = (Some((route, now)), false);
                probe.gids[1] = remote.address.gid_index;
            }
            Action::WriteProbe { number, mtu, .. } => {
                let probe = end.probe_qps.get_mut(&number).unwrap();
                (probe.written_at, probe.is_late) = (Some(now), false);
                let (timeout, has_target) =
                    (timers::probe_writes_timeout(probe.params.timers), peer.probe_qps.contains_key(&number));
                // The first NIC's own backlog goes first.
                let backlog = if probe.nic == 0 { 20 * MS } else { Duration::ZERO };
                let pause =
                    self.fabric.paused_until.map(|end| (end + backlog).saturating_duration_since(now));
                let took =
                    self.fabric.congestion.unwrap_or(self.fabric.round_trip) + pause.unwrap_or_default();
                let (took, mtu) = match has_target && took < timeout && self.probe_ports(id, number).is_some()
                {
                    true => (took, Ok(mtu.min(self.fabric.mtu))),
                    false => (timeout, Err("no acknowledgement".to_owned())),
                };
                self.schedule(now + took, process, Due::Event(id, Event::ProbeWritten { number, mtu, took }));
            }
            Action::LoadProbe { number, time, .. } => {
                let label = end.probe_qps[&number].params.flow_label;
                let bytes_per_s = self
                    .probe_ports(id, number)
                    .map_or(0, |ports| self.fabric.spines.probe_rate(ports, label));
                let takes = Duration::try_from_secs_f64(MAX_LOAD as f64 / bytes_per_s as f64)
                    .map_or(time, |all| all.min(time));
                self.schedule(
                    now + takes,
                    process,
                    Due::Event(id, Event::ProbeLoaded { number, bytes_per_s }),
                );
            }
            Action::DestroyProbeQp { number } => {
                if let Some(probe) = end.probe_qps.remove(&number) {
                    self.destroy_later(id, probe.nic);
                }
            }
            Action::PollAt(time) => self.poll_at(id, time),
            Action::PollWhenBusy if end.is_busy => self.wake(id, Priority::Failover),
            Action::PollWhenBusy => end.wakes_when_busy = true,
            Action::PollSiblings => {
                for sibling in self.peer_of(id).ends.clone() {
                    if sibling.1 == SENDER && sibling != id && self.at(sibling).rank.is_some() {
                        self.wake(sibling, Priority::Background);
                    }
                }
            }
            Action::PollAllSiblings => self.wake_for_change(self.peer_of(id).ends.clone()),
            Action::Report(report) => end.reports.push((now, report)),
            Action::End { outcome, error, .. } => {
                let close =
                    SessionMsg::Close { delivered: Delivered::default(), failure: Some((&error).into()) };
                (end.qps, end.next, end.ended) = (None, None, Some((now, outcome, error)));
                end.probe_qps.clear();
                self.send(id, close);
            }
        }
        Duration::ZERO
    }
}

fn other((number, side): EndId) -> EndId {
    (number, 1 - side)
}

fn task_id((number, side): EndId) -> JobId {
    JobId::Session((2 * number + side) as u64)
}

fn retry_exceeded() -> PathFault {
    PathFault { rail: Some(0), error: error!(RetryExceeded, "IBV_WC_RETRY_EXC_ERR") }
}

fn unresolved() -> Error {
    error!(AddressUnresolved, "ibv_modify_qp timed out")
}
