//! Bulk streams between two leaves, as a ring's channels carry them, with a rank on each NIC that they use.

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{mem, thread};

use keel_driver::{Code, DEFAULT_TIMEOUT, build_dir};
use keel_rig::fabric::{Fault, Layout, Nic, Shape};
use keel_rig::{Cluster, ENDLESS, Flow, Order, Progress, Rank, Side, Stream, Traffic};
use serde_json::Value;
use softverbs_control::QpInfo;

use crate::figures::{Figure, Row, Unit};
use crate::job::{Job, Transcript, log_level};

/// The release whose own transport is the baseline.
pub const NCCL_RELEASE: &str = "2.32.3";
/// Outside the CUDA stand-in, NVIDIA's transport reads the real `/sys`, which has none of softverbs' devices.
const NVIDIA_SETTINGS: [(&str, &str); 2] = [("NCCL_IB_MERGE_NICS", "0"), ("NCCL_IB_GID_INDEX", "1")];
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const STATUS_INTERVAL: Duration = Duration::from_millis(200);
/// How often the transcript gives the rates.
const RATES_INTERVAL: Duration = Duration::from_secs(2);
const READY_TO_SEND: u32 = 3;

#[derive(Clone)]
pub struct Setup {
    pub layout: Layout,
    /// Of every cable while it is healthy.
    pub cable_rate: Option<u64>,
    /// Every spine while it is healthy.
    pub spine: Shape,
    pub connections: Vec<Connection>,
    /// NVIDIA's transport runs in place of Keel.
    pub is_nvidia: bool,
}

#[derive(Clone)]
pub struct Connection {
    /// The NICs that NCCL chose for the sender and the receiver. Their hosts' others are standbys.
    pub nics: [Nic; 2],
    pub traffic: Traffic,
    /// A rank has those of its first connection.
    pub settings: Vec<(&'static str, &'static str)>,
}

/// What a connection's sender has told of it. NVIDIA's transport tells nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Session {
    pub qps: u64,
    /// The epochs since it connected.
    pub rebuilds: u64,
    /// The times that its NICs were seen to have changed.
    pub moves: u64,
    /// The sender's and the receiver's NIC of each rail.
    pub rails: Vec<[String; 2]>,
}

/// A connection that has been made.
struct Watched {
    /// The sender's and the receiver's rank and flow, by their numbers.
    ends: [(usize, usize); 2],
    received: Progress,
    last_message: Instant,
    first_epoch: Option<u64>,
    session: Session,
}

pub struct Bulk {
    /// They go before the cluster does.
    ranks: Vec<(Nic, Rank)>,
    pub cluster: Cluster,
    pub setup: Setup,
    connections: Vec<Watched>,
    /// All that have been injected.
    faults: Vec<(Nic, Fault)>,
    last_rates: (Instant, Vec<u64>),
    pub transcript: Transcript,
    pub figures: Vec<Figure>,
}

impl Bulk {
    pub fn new(cluster: Cluster, setup: Setup, table: u32) -> Self {
        let mut ranks: Vec<(Nic, Rank)> = Vec::new();
        for connection in &setup.connections {
            for nic in connection.nics {
                if ranks.iter().all(|(other, _)| *other != nic) {
                    ranks.push((nic, start_rank(&cluster, &setup, nic, &connection.settings, table)));
                }
            }
        }
        let mut job = Self {
            ranks,
            cluster,
            setup,
            connections: Vec::new(),
            faults: Vec::new(),
            last_rates: (Instant::now(), Vec::new()),
            transcript: Transcript::new(),
            figures: Vec::new(),
        };
        job.shape_fabric(job.setup.cable_rate, job.setup.spine);
        job
    }

    /// Makes every connection, and leaves it idle.
    pub fn connect(&mut self) {
        for (seed, Connection { nics, traffic, .. }) in (0..).zip(self.setup.connections.clone()) {
            let ranks = nics.map(|nic| self.ranks.iter().position(|(other, _)| *other == nic).unwrap());
            let [sender, receiver] = ranks.map(|rank| &self.ranks[rank].1);
            [sender, receiver]
                .iter()
                .for_each(|rank| rank.order(Order::SetTraffic(Traffic { seed, ..traffic })));
            let Stream { send, recv } = sender.deliver(receiver, 0);
            self.connections.push(Watched {
                ends: [(ranks[0], send.number), (ranks[1], recv.number)],
                received: Progress::default(),
                last_message: Instant::now(),
                first_epoch: None,
                session: Session::default(),
            });
        }
        self.refresh();
    }

    /// Makes every connection, and gets its stream going.
    pub fn start(&mut self) {
        self.connect();
        (0..self.connections.len()).for_each(|index| self.run(index));
    }

    /// Gives a connection an endless stream.
    pub fn run(&self, index: usize) {
        self.stream(index).ends().into_iter().for_each(|end| end.set_limit(ENDLESS));
    }

    /// Has a connection carry so many more messages. Returns their bytes, and the time that they took.
    pub fn step(&mut self, index: usize, messages: u64) -> (u64, Duration) {
        let stream = self.stream(index);
        let (before, began) = (stream.recv.progress(), Instant::now());
        stream.ends().into_iter().for_each(|end| end.set_limit(before.messages + messages));
        stream.recv.await_messages(before.messages + messages);
        let done = (stream.recv.progress().bytes - before.bytes, began.elapsed());
        self.refresh();
        done
    }

    pub fn stream(&self, index: usize) -> Stream<'_> {
        let [send, recv] =
            self.connections[index].ends.map(|(rank, number)| Flow { rank: &self.ranks[rank].1, number });
        Stream { send, recv }
    }

    pub fn session(&self, index: usize) -> &Session {
        &self.connections[index].session
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.connections.iter().map(|connection| &connection.session)
    }

    /// On softverbs: the QPs of a connection's sending rank that are connected to another.
    pub fn sender_qps(&self, index: usize) -> Vec<QpInfo> {
        let mut qps: Vec<QpInfo> = self.stream(index).send.rank.ask(Order::Qps);
        qps.retain(|qp| qp.state == READY_TO_SEND && qp.dest_qp_num != qp.qp_num);
        qps
    }

    /// Each connection's bytes per second over the coming window.
    pub fn rates(&mut self, window: Duration) -> Vec<f32> {
        self.refresh();
        let before = self.bytes_received();
        self.sleep(window);
        self.rates_since(&before)
    }

    pub fn reset_pauses(&self) {
        self.ranks.iter().for_each(|(_, rank)| rank.order(Order::ResetLongestPauses));
    }

    /// The longest time in which no message arrived, which may not be over yet.
    pub fn longest_pause(&self, index: usize) -> Duration {
        let Watched { received, last_message, .. } = &self.connections[index];
        received.longest_pause.map_or(Duration::ZERO, |(pause, _)| pause).max(last_message.elapsed())
    }

    pub fn shape_spines(&mut self, spines: &[usize], shape: Shape) {
        self.transcript.note(&format!("* {shape:?} at spines {spines:?}"));
        self.cluster.shape_spines(spines, shape);
    }

    pub fn all_spines(&self) -> Vec<usize> {
        (0..self.setup.layout.spines.map_or(0, |spines| spines.count.into())).collect()
    }

    pub fn all_nics(&self) -> Vec<Nic> {
        [Side::A, Side::B].map(|side| self.setup.layout.nics_of(side)).concat()
    }

    /// Waits until `is_over`. No flow may fail meanwhile.
    pub fn wait(&mut self, what: &str, is_over: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        self.refresh();
        while !is_over(self) {
            assert!(began.elapsed() < DEFAULT_TIMEOUT, "hang: no {what} in {DEFAULT_TIMEOUT:?}");
            self.sleep(STATUS_INTERVAL);
        }
    }

    pub fn record(&mut self, title: &str, unit: Unit, value: f32, target: f32) {
        let peers = self.ranks.iter().filter(|(nic, _)| nic.side == Side::A).count();
        let row =
            Row { title: title.to_owned().leak(), peers, connections: self.connections.len(), unit, target };
        self.figures.push(Figure::Sample(row, value));
    }

    fn shape_fabric(&mut self, cable_rate: Option<u64>, spine: Shape) {
        if let Some(bytes_per_second) = cable_rate {
            let limits = Vec::from_iter(
                self.all_nics().into_iter().map(|nic| (nic, Fault::Slow { bytes_per_second })),
            );
            self.cluster.set_faults(&limits, true);
            self.faults.extend(limits);
        }
        if self.setup.layout.spines.is_some() {
            self.cluster.shape_spines(&self.all_spines(), spine);
        }
    }

    fn bytes_received(&self) -> (Instant, Vec<u64>) {
        (Instant::now(), self.connections.iter().map(|connection| connection.received.bytes).collect())
    }

    fn rates_since(&self, (then, before): &(Instant, Vec<u64>)) -> Vec<f32> {
        let both = self.connections.iter().zip(before);
        both.map(|(now, before)| (now.received.bytes - before) as f32 / then.elapsed().as_secs_f32())
            .collect()
    }

    /// Fetches the ranks' sessions, progress and new log lines. No flow may have failed.
    fn refresh(&mut self) {
        if !self.setup.is_nvidia {
            (0..self.connections.len()).for_each(|index| self.refresh_session(index));
        }
        for (number, (nic, rank)) in self.ranks.iter().enumerate() {
            let status = rank.status();
            self.transcript.note_log(&format!("{}{}", nic.side.letter(), nic.rail), &status.log);
            assert_eq!(status.flows.iter().find_map(|flow| flow.error.map(Code)), None, "a call failed");
            for connection in self.connections.iter_mut().filter(|connection| connection.ends[1].0 == number)
            {
                let before = mem::replace(&mut connection.received, status.flows[connection.ends[1].1]);
                if before.messages != connection.received.messages {
                    connection.last_message = Instant::now();
                }
            }
        }
        if self.last_rates.0.elapsed() >= RATES_INTERVAL || self.last_rates.1.is_empty() {
            let rates = Vec::from_iter(self.rates_since(&self.last_rates).iter().map(|rate| rate / 1e6));
            if !rates.is_empty() {
                self.transcript.note(&format!("= {rates:.2?} MB/s"));
            }
            self.last_rates = self.bytes_received();
        }
    }

    fn refresh_session(&mut self, index: usize) {
        let sender = self.stream(index).send;
        let snapshot = sender.rank.snapshot();
        // A rank only sends or only receives, and its sessions are in the order of its flows.
        let told = &snapshot["sessions"][sender.number];
        let (connection, epoch) = (&mut self.connections[index], told["epoch"].as_u64().expect("no session"));
        let name = |nic: &Value| nic.as_str().unwrap().split('@').next().unwrap().to_owned();
        let rails = told["rails"].as_array().unwrap().iter();
        let mut rails: Vec<_> = rails.map(|rail| [name(&rail["nic"]), name(&rail["peer_nic"])]).collect();
        rails.sort();
        if told["state"] != "running" || rails.is_empty() {
            return;
        }
        let old = &connection.session;
        let session = Session {
            qps: told["objects"]["qps"].as_u64().unwrap(),
            rebuilds: epoch - *connection.first_epoch.get_or_insert(epoch),
            moves: old.moves + u64::from(!old.rails.is_empty() && old.rails != rails),
            rails,
        };
        if session != *old {
            self.transcript.note(&format!("= connection {index}: {session:?}"));
            connection.session = session;
        }
    }
}

impl Job for Bulk {
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool) {
        self.transcript.note_faults(&self.cluster, faults, present);
        self.cluster.set_faults(faults, present);
        self.faults.retain(|fault| !faults.contains(fault));
        self.faults.extend(faults.iter().filter(|_| present));
    }

    fn sleep(&mut self, time: Duration) {
        let deadline = Instant::now() + time;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            thread::sleep(left.min(STATUS_INTERVAL));
            self.refresh();
        }
    }

    fn await_traffic(&mut self) {
        self.refresh();
        // A receiver that has nothing posted is idle.
        let mark = |Watched { received, .. }: &Watched| {
            received.posted + u64::from(received.posted > received.messages)
        };
        let marks: Vec<_> = self.connections.iter().map(mark).collect();
        self.wait("traffic", |job| {
            job.connections.iter().zip(&marks).all(|(it, &mark)| it.received.messages >= mark)
        });
    }

    /// Lifts every fault and limit once the streams have an end, so that one that is stuck gets there too.
    fn finish(&mut self) -> Vec<Figure> {
        let totals = Vec::from_iter((0..self.connections.len()).map(|index| self.stream(index).end_after(0)));
        self.cluster.set_faults(&mem::take(&mut self.faults), false);
        self.shape_fabric(None, Shape::default());
        totals.into_iter().enumerate().for_each(|(index, total)| self.stream(index).await_messages(total));
        let close = || if self.setup.is_nvidia { Order::CloseAll } else { Order::CheckLeaks };
        self.ranks.iter().for_each(|(_, rank)| rank.tell(close()));
        self.ranks.iter().for_each(|(_, rank)| rank.answer::<()>());
        self.connections.clear();
        self.figures.clone()
    }

    fn transcript(mut self) -> String {
        // A rank may have died.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| self.refresh()));
        self.transcript.show(&self.cluster)
    }
}

fn start_rank(cluster: &Cluster, setup: &Setup, nic: Nic, settings: &[(&str, &str)], table: u32) -> Rank {
    let level = log_level();
    let mut settings = [&[("NCCL_DEBUG", level.as_str())], settings].concat();
    let (allowed, init) = if setup.is_nvidia {
        settings.extend(NVIDIA_SETTINGS);
        (vec![nic], Order::InitNvidia(nccl_library()))
    } else {
        (setup.layout.nics_of(nic.side), Order::Init { table })
    };
    let rank = cluster.start(&allowed, &[], &settings);
    rank.order(Order::SetPollInterval(POLL_INTERVAL));
    rank.order(init);
    rank.order(Order::UseDevices(vec![cluster.name(nic)]));
    rank
}

fn nccl_library() -> PathBuf {
    let output =
        Command::new(build_dir().join("../../testbed/fetch-nccl")).arg(NCCL_RELEASE).output().unwrap();
    assert!(output.status.success(), "cannot fetch NCCL: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}
