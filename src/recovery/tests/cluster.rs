//! Two simulated hosts with connections between them. It carries out actions as `session/` does, and checks that
//! they come in an order that is safe.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::control::message::{EpochParams, QpInfo, QpSetInfo, SessionMsg};
use crate::control::peer::Liveness;
use crate::error::{Error, error};
use crate::path::inventory::{Inventory, NicState};
use crate::path::table::PathTable;
use crate::path::{NicSet, Pair};
use crate::rdma::fault::PathFault;
use crate::recovery::state::State;
use crate::recovery::timers::PROBE_WRITES_TIMEOUT;
use crate::recovery::{
    Action, ConnectParams, Event, Health, Outcome, PeerStatus, QpStatus, Recovery, Report,
};
use crate::transfer::Delivered;
use crate::verbs::{Address, LinkLayer};

/// The hosts. Every connection goes from the first to the second.
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
pub const PRIMARY: Pair = Pair { sender: 0, receiver: 0 };
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
const NICS: u8 = 2;
const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The port of this host's NIC goes down, and the host hears of it.
    PortDown(usize, u8),
    /// Its cable drops every packet, and nobody is told.
    CableCut(usize, u8),
    /// The QPs of this host's connections fail.
    QpsFail(usize),
    /// The host's next call to create or connect QPs fails.
    VerbsFail(usize),
    /// The host's process gets SIGSTOP.
    Stop(usize),
    /// TCP between the hosts carries nothing.
    Partition,
    Drill(usize),
}

/// What happens to data QPs on a pair whose probes pass.
#[derive(Clone, Copy, PartialEq)]
pub enum BadQps {
    Fail,
    Stall,
}

enum Task {
    Event(usize, Event),
    Inventory(Arc<Inventory>),
    Poll(usize),
    Timer(usize),
}

pub struct Host {
    pub ends: Vec<End>,
    pub paths: PathTable,
    /// A probe QP is connected no sooner.
    pub probe_pool_busy_until: Instant,
    pub fails_to_create_probe_qps: bool,
    inventory: Arc<Inventory>,
    remote: Option<Arc<Inventory>>,
    cut: HashSet<u8>,
    fails_next_call: bool,
    is_stopped: bool,
}

/// One end of a connection.
pub struct End {
    pub recovery: Recovery,
    /// Each state that it has been seen in, in order.
    pub states: Vec<&'static str>,
    pub reports: Vec<(Instant, Report)>,
    pub ended: Option<(Instant, Outcome, Error)>,
    /// The NICs at this end and at the other of each probe QP.
    pub probe_qps: HashMap<u32, (u8, u8)>,
    pub holds_permit: bool,
    qps: Option<Qps>,
    settled_epoch: u32,
    timer: Option<Instant>,
}

struct Qps {
    params: EpochParams,
    is_connected: bool,
    is_running: bool,
    made_progress: bool,
    silent_since: Option<Instant>,
    status: (Option<PathFault>, Option<u8>),
}

pub struct Cluster {
    pub config: Arc<Config>,
    pub now: Instant,
    pub hosts: [Host; 2],
    pub bad_qps: HashMap<Pair, BadQps>,
    /// Data makes no progress, and probes take this long.
    pub congestion: Option<Duration>,
    /// The largest packet that the switches carry.
    pub fabric_mtu: u32,
    /// How many actions have been carried out.
    pub steps: usize,
    /// Faults that strike just before the step with this number.
    pub scheduled: Vec<(usize, Fault)>,
    /// The host and the state of each end at whose step one has struck.
    pub struck: HashSet<(usize, &'static str)>,
    is_partitioned: bool,
    /// By time, and then in the order in which they were queued.
    tasks: BTreeMap<(Instant, u64), (usize, Task)>,
    tasks_queued: u64,
    /// For a stopped host, or behind a partition.
    held_back: Vec<(usize, Task)>,
    next_tick: Instant,
}

impl Cluster {
    pub fn new(settings: &[(&str, &str)]) -> Self {
        let now = Instant::now();
        let host = |name: &str| Host {
            ends: Vec::new(),
            paths: PathTable::default(),
            probe_pool_busy_until: now,
            fails_to_create_probe_qps: false,
            inventory: Arc::new(Inventory {
                host: name.to_owned(),
                nics: (0..NICS).map(nic_state).collect(),
            }),
            remote: None,
            cut: HashSet::new(),
            fails_next_call: false,
            is_stopped: false,
        };
        let mut cluster = Self {
            config: Arc::new(Config::from_vars(settings.iter().copied()).unwrap()),
            now,
            hosts: [host("a"), host("b")],
            bad_qps: HashMap::new(),
            congestion: None,
            fabric_mtu: 4096,
            steps: 0,
            scheduled: Vec::new(),
            struck: HashSet::new(),
            is_partitioned: false,
            tasks: BTreeMap::new(),
            tasks_queued: 0,
            held_back: Vec::new(),
            next_tick: now + TICK,
        };
        [SENDER, RECEIVER].into_iter().for_each(|host| cluster.publish(host));
        cluster
    }

    /// With one connection that has been running for a second.
    pub fn running(settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(settings);
        cluster.connect();
        cluster.run_for(SECOND);
        assert_eq!(cluster.path(0), Some(PRIMARY));
        cluster
    }

    /// Begins a connection between the first NICs.
    pub fn connect(&mut self) {
        let (local_nics, remote_nics, number) = (vec![0], vec![0], self.hosts[SENDER].ends.len());
        let params = ConnectParams {
            token: 0,
            local_nics,
            remote_nics,
            class: Default::default(),
            seed: number as u64,
        };
        let ends = [
            Recovery::initiator(&self.config, params, self.now),
            Recovery::responder(&self.config, self.now),
        ];
        for (host, recovery) in ends.into_iter().enumerate() {
            self.hosts[host].ends.push(End {
                recovery,
                states: vec!["Connecting"],
                reports: Vec::new(),
                ended: None,
                probe_qps: HashMap::new(),
                holds_permit: host == SENDER,
                qps: None,
                settled_epoch: 0,
                timer: None,
            });
        }
        self.post(SENDER, number, Event::Start);
    }

    /// An end of the first connection.
    pub fn end(&self, host: usize) -> &End {
        &self.hosts[host].ends[0]
    }

    /// The pair of a connection whose ends both run, in one epoch.
    pub fn path(&self, number: usize) -> Option<Pair> {
        let [sender, receiver] = self.hosts.each_ref().map(|host| host.ends[number].recovery.machine());
        let both_run = matches!((sender.state(), receiver.state()), (State::Running, State::Running));
        (both_run && sender.epoch() == receiver.epoch()).then(|| sender.rails()[0].pair)
    }

    pub fn post(&mut self, host: usize, number: usize, event: Event) {
        self.queue(self.now, host, Task::Event(number, event));
    }

    pub fn strike(&mut self, fault: Fault) {
        match fault {
            Fault::PortDown(host, nic) => self.set_port(host, nic, Err(format!("nic{nic} is down"))),
            Fault::CableCut(host, nic) => _ = self.hosts[host].cut.insert(nic),
            Fault::QpsFail(host) => {
                for qps in self.hosts[host].ends.iter_mut().filter_map(|end| end.qps.as_mut()) {
                    qps.status.0 = Some(retry_exceeded());
                }
                self.wake_all(host);
            }
            Fault::VerbsFail(host) => self.hosts[host].fails_next_call = true,
            Fault::Stop(host) => self.hosts[host].is_stopped = true,
            Fault::Partition => self.is_partitioned = true,
            Fault::Drill(host) => {
                (0..self.hosts[host].ends.len()).for_each(|number| self.post(host, number, Event::Drill))
            }
        }
    }

    /// Undoes every [`Fault`].
    pub fn repair(&mut self) {
        self.is_partitioned = false;
        // They go before all that is still on its way, since the control link keeps its order.
        let later = std::mem::take(&mut self.tasks).into_iter().map(|((time, _), task)| (time, task));
        let now = self.now;
        for (time, (host, task)) in
            std::mem::take(&mut self.held_back).into_iter().map(|task| (now, task)).chain(later)
        {
            self.queue(time, host, task);
        }
        for host in [SENDER, RECEIVER] {
            (self.hosts[host].is_stopped, self.hosts[host].fails_next_call) = (false, false);
            self.hosts[host].cut.clear();
            (0..NICS).for_each(|nic| self.set_port(host, nic, nic_state(nic).address));
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns how long it took until `is_done`, or `None` if `limit` passed first.
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Option<Duration> {
        let began = self.now;
        while !is_done(self) {
            let next =
                self.tasks.first_key_value().map_or(self.next_tick, |(key, _)| key.0.min(self.next_tick));
            self.now = next.min(began + limit);
            if next > self.now {
                return None;
            } else if next == self.next_tick {
                self.tick();
            } else if let Some((_, (host, task))) = self.tasks.pop_first() {
                self.run(host, task);
            }
        }
        Some(self.now - began)
    }

    fn queue(&mut self, time: Instant, host: usize, task: Task) {
        self.tasks_queued += 1;
        assert!(self.tasks_queued < 1_000_000, "the policy spins");
        self.tasks.insert((time, self.tasks_queued), (host, task));
    }

    fn wake_all(&mut self, host: usize) {
        (0..self.hosts[host].ends.len()).for_each(|number| self.queue(self.now, host, Task::Poll(number)));
    }

    fn set_port(&mut self, host: usize, nic: u8, address: Result<Address, String>) {
        let state = &mut Arc::make_mut(&mut self.hosts[host].inventory).nics[usize::from(nic)];
        if state.address != address {
            (state.address, state.revision) = (address, state.revision + 1);
            self.publish(host);
            self.wake_all(host);
        }
    }

    fn publish(&mut self, host: usize) {
        self.queue(self.now + MS, 1 - host, Task::Inventory(self.hosts[host].inventory.clone()));
    }

    fn carries(&self, pair: Pair) -> bool {
        let works = |host: &Host, nic| host.inventory.address(nic).is_ok() && !host.cut.contains(&nic);
        works(&self.hosts[SENDER], pair.sender) && works(&self.hosts[RECEIVER], pair.receiver)
    }

    /// The data path: every connection always has traffic, which moves or stalls.
    fn tick(&mut self) {
        self.next_tick += TICK;
        for (host, number) in
            (0..self.hosts[SENDER].ends.len()).flat_map(|number| [(SENDER, number), (RECEIVER, number)])
        {
            let Some(qps) = self.hosts[host].ends[number].qps.as_ref().filter(|qps| qps.is_running) else {
                continue;
            };
            let (pair, other) = (qps.params.rails[0].pair, &self.hosts[1 - host].ends[number].qps);
            let (bad, has_peer) = (
                self.bad_qps.get(&pair).copied(),
                other.as_ref().is_some_and(|other| other.params == qps.params),
            );
            let moves = has_peer && self.carries(pair) && bad.is_none() && self.congestion.is_none();
            let Some(qps) = &mut self.hosts[host].ends[number].qps else { continue };
            qps.made_progress |= moves;
            qps.silent_since = (!moves).then(|| qps.silent_since.unwrap_or(self.now));
            let stalled_rail =
                qps.silent_since.filter(|&since| self.now >= since + self.config.stall).map(|_| 0);
            if bad == Some(BadQps::Fail) {
                qps.status.0 = Some(retry_exceeded());
            }
            if std::mem::replace(&mut qps.status.1, stalled_rail) != stalled_rail || qps.status.0.is_some() {
                self.queue(self.now, host, Task::Poll(number));
            }
        }
    }

    fn run(&mut self, host: usize, task: Task) {
        let is_from_peer = matches!(task, Task::Inventory(_) | Task::Event(_, Event::Message(_)));
        if self.hosts[host].is_stopped || self.is_partitioned && is_from_peer {
            return self.held_back.push((host, task));
        }
        let number = match task {
            Task::Inventory(inventory) => {
                self.hosts[host].remote = Some(inventory);
                return self.wake_all(host);
            }
            Task::Event(number, event) => {
                if let Event::ProbeQpConnected { number: probe, answer } = &event {
                    let ready = SessionMsg::ProbeReady { number: *probe, answer: answer.clone() };
                    self.queue(self.now + MS, 1 - host, Task::Event(number, Event::Message(ready)));
                }
                self.dispatch(host, number, event);
                number
            }
            Task::Timer(number) => {
                self.hosts[host].ends[number].timer.take_if(|timer| *timer <= self.now);
                number
            }
            Task::Poll(number) => number,
        };
        let qps = self.hosts[host].ends[number].qps.as_ref().filter(|qps| qps.is_running);
        let (fault, stalled_rail) = qps.map(|qps| qps.status.clone()).unwrap_or_default();
        self.dispatch(host, number, Event::Poll(QpStatus { fault, stalled_rail }));
    }

    fn dispatch(&mut self, host: usize, number: usize, event: Event) {
        self.handle(host, number, event);
        let mut owes_probe = false;
        while let Some(action) = self.hosts[host].ends[number].recovery.poll_action() {
            let steps = self.steps;
            for (_, fault) in self.scheduled.extract_if(.., |(step, _)| *step == steps).collect::<Vec<_>>() {
                self.struck.extend(self.hosts[host].ends[number].states.last().map(|&state| (host, state)));
                self.strike(fault);
            }
            self.steps += 1;
            let is_probe = matches!(action, Action::Send(SessionMsg::Probe { .. }));
            assert_eq!(std::mem::take(&mut owes_probe), is_probe, "a probe waits for something else");
            if let Some(result) = self.execute(host, number, action) {
                owes_probe = host == SENDER && matches!(result, Event::ProbeQpCreated { qp: Ok(_), .. });
                self.handle(host, number, result);
                owes_probe &= self.hosts[host].ends[number].states.last() != Some(&"Ended");
            }
        }
    }

    fn handle(&mut self, host: usize, number: usize, event: Event) {
        let liveness = match self.hosts[1 - host].is_stopped {
            _ if self.is_partitioned => Liveness::Unreachable,
            true => Liveness::Stopped,
            false => Liveness::Responsive,
        };
        let peer = PeerStatus { liveness, refusal: None, dial_failure: "no route".to_owned() };
        let Host { ends, paths, inventory, remote, .. } = &mut self.hosts[host];
        let mut health = Health {
            local: inventory.clone(),
            remote: remote.clone(),
            allowed_nics: NicSet::ALL,
            paths,
            peer,
        };
        let end = &mut ends[number];
        end.recovery.handle(event, self.now, &mut health);
        let state = match end.recovery.machine().state() {
            State::Connecting => "Connecting",
            State::Running => "Running",
            State::Suspect(_) => "Suspect",
            State::Fencing(..) => "Fencing",
            State::Probing(_) => "Probing",
            State::Rebuilding(..) => "Rebuilding",
            State::Ended => "Ended",
        };
        if end.states.last() != Some(&state) {
            end.states.push(state);
        }
    }

    fn execute(&mut self, host: usize, number: usize, action: Action) -> Option<Event> {
        let now = self.now;
        let [own, other] = self.hosts.get_disjoint_mut([host, 1 - host]).unwrap();
        let (end, other) = (&mut own.ends[number], &other.ends[number]);
        let epoch = end.recovery.machine().epoch();
        assert!(end.ended.is_none(), "an action after the last");
        let mut verbs_call =
            || if std::mem::take(&mut own.fails_next_call) { Err(unresolved()) } else { Ok(()) };
        let info = |params: &EpochParams| QpSetInfo {
            params: params.clone(),
            qps: Vec::new(),
            ring: Default::default(),
            empty_targets: Vec::new(),
            max_write: 0,
        };
        match action {
            Action::Send(SessionMsg::Open { .. }) | Action::RefreshHealth => {}
            Action::Send(message) => {
                self.queue(now + MS, 1 - host, Task::Event(number, Event::Message(message)))
            }
            Action::Fence => {
                let made_progress = end.qps.take().is_some_and(|qps| qps.made_progress);
                return Some(Event::Fenced { delivered: Delivered::default(), made_progress });
            }
            Action::Settle(_) => {
                assert!(end.qps.is_none() && other.qps.is_none(), "a settlement while QPs can still deliver");
                end.settled_epoch = epoch;
            }
            Action::CreateQps { params, .. } => {
                assert!(
                    end.qps.is_none() && end.settled_epoch == epoch,
                    "new QPs before the old are fenced and settled"
                );
                let created = verbs_call().map(|()| info(&params));
                let (status, silent_since) = (Default::default(), None);
                let qps = Qps {
                    params,
                    is_connected: false,
                    is_running: false,
                    made_progress: false,
                    silent_since,
                    status,
                };
                end.qps = created.is_ok().then_some(qps);
                return Some(Event::QpsCreated(created));
            }
            Action::ConnectQps(theirs) => {
                let qps = end.qps.as_mut().filter(|qps| !qps.is_connected).expect("QPs to connect");
                assert_eq!(qps.params, theirs.params, "the QPs of another epoch");
                let connected = verbs_call().map(|()| info(&qps.params));
                qps.is_connected = connected.is_ok();
                return Some(Event::QpsConnected(connected));
            }
            Action::Resume => {
                let qps = end.qps.as_mut().filter(|qps| qps.is_connected).expect("connected QPs");
                let is_ready = |theirs: &Qps| theirs.is_connected && theirs.params == qps.params;
                assert!(other.qps.as_ref().is_none_or(is_ready), "traffic for QPs that are not ready for it");
                qps.is_running = true;
            }
            Action::CreateProbeQp { number, .. } if own.fails_to_create_probe_qps => {
                return Some(Event::ProbeQpCreated {
                    number,
                    qp: Err(error!(System, "ibv_create_qp failed")),
                });
            }
            Action::CreateProbeQp { number, nic, address } => {
                assert!(end.probe_qps.insert(number, (nic, 0)).is_none(), "two probes with one number");
                return Some(Event::ProbeQpCreated {
                    number,
                    qp: Ok(QpInfo { address, qpn: nic.into(), psn: 0, ece: None }),
                });
            }
            Action::ConnectProbeQp { number: probe, remote, .. } => {
                let nics = end.probe_qps.get_mut(&probe).expect("a probe QP to connect");
                nics.1 = remote.qpn as u8;
                let answer =
                    verbs_call().map(|()| (QpInfo { qpn: nics.0.into(), ..remote }, Default::default()));
                let event = Event::ProbeQpConnected {
                    number: probe,
                    answer: answer.map_err(|fault| fault.error.to_string()),
                };
                let done = own.probe_pool_busy_until.max(now) + MS;
                self.queue(done, host, Task::Event(number, event));
            }
            Action::WriteProbe { number: probe, mtu, .. } => {
                let (ours, theirs) = end.probe_qps[&probe];
                let (sender, receiver) = if host == SENDER { (ours, theirs) } else { (theirs, ours) };
                let (takes, mtu) =
                    match other.probe_qps.contains_key(&probe) && self.carries(Pair { sender, receiver }) {
                        true => (self.congestion.unwrap_or(MS), Ok(mtu.min(self.fabric_mtu))),
                        false => (PROBE_WRITES_TIMEOUT, Err("no acknowledgement".to_owned())),
                    };
                let event = Event::ProbeWritten { number: probe, mtu, was_slow: takes > MS };
                self.queue(now + takes, host, Task::Event(number, event));
            }
            Action::DestroyProbeQp { number } => _ = end.probe_qps.remove(&number),
            Action::PollAt(time) if end.timer.is_none_or(|timer| time < timer) => {
                end.timer = Some(time);
                self.queue(time, host, Task::Timer(number));
            }
            Action::PollAt(_) => {}
            Action::ReleasePermit => assert!(std::mem::take(&mut end.holds_permit)),
            Action::Report(report) => end.reports.push((now, report)),
            Action::End { outcome, error, .. } => {
                let close =
                    SessionMsg::Close { delivered: Delivered::default(), failure: Some((&error).into()) };
                (end.qps, end.ended) = (None, Some((now, outcome, error)));
                end.probe_qps.clear();
                self.queue(now + MS, 1 - host, Task::Event(number, Event::Message(close)));
            }
        }
        None
    }
}

impl End {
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

pub fn nic_state(nic: u8) -> NicState {
    let address = Address {
        link_layer: LinkLayer::Ethernet,
        lid: 0,
        gid: Ipv4Addr::new(10, 0, 0, nic).to_ipv6_mapped().octets(),
        gid_index: 1,
        roce_v2: true,
        needs_grh: false,
        mtu: 4096,
        prefix_len: Some(24),
    };
    NicState {
        name: format!("nic{nic}"),
        address: Ok(address),
        revision: 0,
        bond_members: 1,
        distances: vec![1; NICS.into()],
    }
}

fn retry_exceeded() -> PathFault {
    PathFault { rail: Some(0), error: error!(RetryExceeded, "IBV_WC_RETRY_EXC_ERR") }
}

fn unresolved() -> PathFault {
    PathFault { rail: Some(0), error: error!(AddressUnresolved, "ibv_modify_qp timed out") }
}
