//! A cluster with a rank on each side, and the steps that cases are made of. A step that fails panics.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use keel_driver::{Code, DEFAULT_TIMEOUT};
use keel_rig::fabric::{A0, B0, Backend, Fault, Hosts, Layout, LinkLayer, NICS, Nic, Wiring};
use keel_rig::{Cluster, ENDLESS, Flow, LogLine, Memory, Order, Progress, Rank, Side, Stream, Traffic};

use crate::figures::{Figure, Row, Unit};
use crate::job::{Job, Transcript, log_level};

/// The time between two requests for the ranks' status.
pub const STATUS_INTERVAL: Duration = Duration::from_millis(40);
/// The time between a rank's polls.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Groups in flight.
const DEPTH: u64 = 3;
const MAX_MESSAGE: usize = 40_000;
/// NCCL limits the length of a line, so a long warning comes in pieces.
const CONTINUED: &str = "(continued)";
/// The start of a long error, said again for `ncclGetLastError`.
const SHORTENED: &str = "(in full above)";
/// It comes with the first fatal error, which the cases check by itself.
const DUMP_NOTICE: &str = "the events that led to the next error go to";

#[derive(Clone)]
pub struct Setup {
    pub layout: Layout,
    /// What NCCL chose. Two NICs of a side are fused.
    pub chosen: Vec<Nic>,
    /// What `NCCL_IB_HCA` allows.
    pub allowed: Vec<Nic>,
    /// Of side a and side b.
    pub memory: [Memory; 2],
    pub settings: Vec<(&'static str, &'static str)>,
    /// A shell line that ends by running its arguments, side a's process. It has its own mount namespace.
    pub confinement: Option<&'static str>,
}

impl Setup {
    /// `hgx` hosts with GPU memory. The guest has two rails and host memory.
    pub fn on(wiring: Wiring) -> Self {
        Self::on_hosts(Hosts::Hgx(LinkLayer::Ethernet), wiring)
    }

    pub fn on_hosts(hosts: Hosts, wiring: Wiring) -> Self {
        let (layout, memory) = match (Backend::at_hand(), hosts) {
            (Backend::SoftRoce, _) => (Layout::two_rails(wiring), [Memory::Host; 2]),
            (_, Hosts::Hgx(link_layer)) => (Layout::hgx(link_layer, wiring), [Memory::Gpu, Memory::DmaBuf]),
            (_, hosts) => (Layout { hosts, ..Layout::two_rails(wiring) }, [Memory::DmaBuf, Memory::Gpu]),
        };
        let allowed = [Side::A, Side::B].map(|side| layout.nics_of(side)).concat();
        Self { layout, chosen: vec![A0, B0], allowed, memory, settings: Vec::new(), confinement: None }
    }

    /// Two NICs under one PCIe switch.
    pub fn twins(wiring: Wiring) -> Self {
        Self::on_hosts(Hosts::Twins(LinkLayer::Ethernet), wiring)
    }

    pub fn one_standby(wiring: Wiring) -> Self {
        Self { allowed: NICS.to_vec(), ..Self::on(wiring) }
    }

    pub fn one_nic() -> Self {
        Self { allowed: vec![A0, B0], ..Self::on(Wiring::Rails) }
    }

    pub fn fused(self) -> Self {
        Self { chosen: NICS.to_vec(), ..self }
    }

    pub fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.settings.push((variable, value));
        self
    }
}

/// A rank, and what it last reported.
pub struct End {
    pub rank: Rank,
    flows: Vec<Progress>,
    /// Those that no check has accounted for yet, each in one piece.
    pub warnings: Vec<String>,
}

impl End {
    /// Takes the warnings, which must be just these lines. A line is given by pieces of its text.
    pub fn expect_warnings(&mut self, lines: &[&[&str]]) {
        let said = std::mem::take(&mut self.warnings);
        let fits = |(line, pieces): (&String, &&[&str])| pieces.iter().all(|piece| line.contains(piece));
        assert!(
            said.len() == lines.len() && said.iter().zip(lines).all(fits),
            "the warnings should be {lines:?}, but are {said:#?}"
        );
    }

    pub fn count_warnings(&self, piece: &str) -> usize {
        self.warnings.iter().filter(|line| line.contains(piece)).count()
    }

    fn error(&self) -> Option<Code> {
        self.flows.iter().find_map(|flow| flow.error.map(Code))
    }
}

pub struct Scenario {
    /// Side a's and side b's. They go before the cluster does.
    pub ends: [End; 2],
    pub cluster: Cluster,
    setup: Setup,
    table: u32,
    transcript: Transcript,
    last_change: SystemTime,
    has_failed_as_expected: bool,
    pub figures: Vec<Figure>,
}

impl Scenario {
    pub fn new(cluster: Cluster, setup: Setup, table: u32) -> Self {
        let level = log_level();
        let settings = [&[("NCCL_DEBUG", level.as_str())], &setup.settings[..]].concat();
        let ends = [Side::A, Side::B].map(|side| {
            let confinement = setup.confinement.filter(|_| side == Side::A);
            let wrapper =
                confinement.map_or(Vec::new(), |line| vec!["unshare", "--mount", "sh", "-ec", line, "sh"]);
            let rank = cluster.start(&on_side(&setup.allowed, side), &wrapper, &settings);
            rank.order(Order::SetPollInterval(POLL_INTERVAL));
            rank.order(Order::ForbidGrowth);
            End { rank, flows: Vec::new(), warnings: Vec::new() }
        });
        Self {
            ends,
            cluster,
            setup,
            table,
            transcript: Transcript::new(),
            last_change: SystemTime::now(),
            has_failed_as_expected: false,
            figures: Vec::new(),
        }
    }

    pub fn end(&mut self, side: Side) -> &mut End {
        &mut self.ends[side as usize]
    }

    pub fn name(&self, nic: Nic) -> String {
        self.cluster.name(nic)
    }

    /// The NICs that may be used, and that NCCL did not choose.
    pub fn standbys(&self) -> Vec<Nic> {
        self.setup.allowed.iter().copied().filter(|nic| !self.setup.chosen.contains(nic)).collect()
    }

    /// As the log names a NIC.
    pub fn name_at_host(&self, nic: Nic) -> String {
        format!("{}@{}", self.name(nic), nix::unistd::gethostname().unwrap_or_default().display())
    }

    /// As the log names a path.
    pub fn path(&self, from: Nic, to: Nic) -> String {
        format!("{} -> {}", self.name_at_host(from), self.name_at_host(to))
    }

    pub fn init_order(&self) -> Order {
        Order::Init { table: self.table }
    }

    /// Calls `init` at both ends, and takes the chosen devices.
    pub fn open(&mut self) {
        self.order_both(|_| self.init_order());
        self.order_both(|side| Order::UseDevices(self.cluster.names(&on_side(&self.setup.chosen, side))));
        self.refresh();
    }

    /// Gives an order that must fail, and returns its code.
    pub fn expect_refusal(&mut self, side: Side, order: Order) -> Code {
        let rank = &self.end(side).rank;
        rank.tell(order);
        let code = rank.outcome::<()>().expect_err("the order should have failed");
        self.refresh();
        code
    }

    /// Begins a connection on which `sender` sends. Flows have the same numbers at both ends.
    pub fn begin_connect(&mut self, sender: Side) {
        let seed = self.ends[0].flows.len() as u64;
        self.order_both(|side| {
            let memory = self.setup.memory[side as usize];
            Order::SetTraffic(Traffic {
                seed,
                depth: DEPTH,
                max_size: MAX_MESSAGE,
                is_grouped: true,
                memory,
                ..Traffic::default()
            })
        });
        self.ends[sender as usize].rank.connect_to(&self.ends[sender.other() as usize].rank, ENDLESS);
    }

    pub fn connect(&mut self, sender: Side) {
        self.begin_connect(sender);
        self.wait("a connection", |job| job.flows().all(|flow| flow.connected));
    }

    /// Opens both ends, and gets a stream from a to b going.
    pub fn start(&mut self) {
        self.open();
        self.connect(Side::A);
        self.await_traffic();
        self.order_both(|_| Order::ResetLongestPauses);
    }

    /// Waits until `is_over`. No flow may fail meanwhile.
    pub fn wait(&mut self, what: &str, is_over: impl Fn(&Self) -> bool) {
        self.watch(what, |job| match job.ends.iter().find_map(End::error) {
            Some(code) => panic!("while waiting for {what}: a call returned {code:?}"),
            None => is_over(job),
        });
    }

    fn watch(&mut self, what: &str, is_over: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        self.refresh();
        while !is_over(self) {
            assert!(start.elapsed() < DEFAULT_TIMEOUT, "hang: no {what} in {DEFAULT_TIMEOUT:?}");
            thread::sleep(STATUS_INTERVAL);
            self.refresh();
        }
    }

    pub fn await_groups(&mut self, groups: u64) {
        self.refresh();
        let marks: Vec<_> = self.flows().map(|flow| flow.messages + groups).collect();
        self.wait("traffic", |job| job.flows().zip(&marks).all(|(flow, &mark)| flow.messages >= mark));
    }

    /// Waits until both ends have warned with these words.
    pub fn await_warning(&mut self, words: &str) {
        self.wait(&format!("warning with {words:?}"), |job| {
            job.ends.iter().all(|end| end.count_warnings(words) > 0)
        });
    }

    /// Each end must have warned with just these lines since the last check.
    pub fn expect_warnings(&mut self, lines: &[&[&str]]) {
        self.refresh();
        self.ends.iter_mut().for_each(|end| end.expect_warnings(lines));
    }

    /// Both ends must fail with `ncclRemoteError`, and their last warning must say why in these words.
    pub fn expect_failure(&mut self, words: &[&str]) {
        self.watch("error at both ends", |job| job.ends.iter().all(|end| end.error().is_some()));
        for end in &mut self.ends {
            assert_eq!(end.error(), Some(Code::REMOTE_ERROR), "the wrong error");
            let earlier = end.warnings.drain(..end.warnings.len().saturating_sub(1)).collect();
            end.expect_warnings(&[words]);
            end.warnings = earlier;
        }
        self.has_failed_as_expected = true;
    }

    pub fn flows(&self) -> impl Iterator<Item = &Progress> {
        self.ends.iter().flat_map(|end| &end.flows)
    }

    /// Records the longest pause of any stream since the last one was recorded.
    pub fn record(&mut self, row: Row) {
        let (whole, ended) = self.flows().filter_map(|flow| flow.longest_pause).max().expect("no traffic");
        let since_repair = ended.duration_since(self.last_change).unwrap_or_default();
        self.figures
            .push(Figure::time(row, if row.unit == Unit::SecondsFromRepair { since_repair } else { whole }));
        self.order_both(|_| Order::ResetLongestPauses);
    }

    /// The two ends carry their orders out at the same time.
    fn order_both(&self, order: impl Fn(Side) -> Order) {
        [Side::A, Side::B].into_iter().for_each(|side| self.ends[side as usize].rank.tell(order(side)));
        self.ends.iter().for_each(|end| end.rank.answer::<()>());
    }

    /// Fetches each rank's progress and its new log lines.
    fn refresh(&mut self) {
        for side in [Side::A, Side::B] {
            let status = self.end(side).rank.status();
            self.end(side).flows = status.flows;
            self.transcript.note_log(&side.letter().to_string(), &status.log);
            for LogLine { is_warning, text } in status.log {
                let warnings = &mut self.end(side).warnings;
                match (text.split_once(CONTINUED), warnings.last_mut()) {
                    _ if !is_warning || text.contains(DUMP_NOTICE) || text.ends_with(SHORTENED) => {}
                    (Some((_, rest)), Some(line)) => line.push_str(rest),
                    _ => warnings.push(text),
                }
            }
        }
    }
}

impl Job for Scenario {
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool) {
        self.transcript.note_faults(&self.cluster, faults, present);
        self.last_change = SystemTime::now();
        self.cluster.set_faults(faults, present);
    }

    fn sleep(&mut self, time: Duration) {
        thread::sleep(time);
        self.wait("the time to pass", |_| true);
    }

    fn await_traffic(&mut self) {
        self.await_groups(3 * DEPTH);
    }

    /// Runs streams that still work to a common end, closes them, and checks for leaks.
    fn finish(&mut self) -> Vec<Figure> {
        if !self.has_failed_as_expected {
            let end_soon = |number| {
                // With nothing more to send, it does not matter which end is the sender.
                let [send, recv] = self.ends.each_ref().map(|end| Flow { rank: &end.rank, number });
                Stream { send, recv }.end_after(0)
            };
            let totals: Vec<_> = (0..self.ends[0].flows.len()).map(end_soon).collect();
            self.wait("end of the streams", |job| {
                job.flows().zip(totals.iter().cycle()).all(|(flow, &total)| flow.messages == total)
            });
        }
        self.order_both(|_| Order::CheckLeaks);
        self.figures.clone()
    }

    fn transcript(mut self) -> String {
        // A rank may have died.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| self.refresh()));
        self.transcript.show(&self.cluster)
    }
}

fn on_side(nics: &[Nic], side: Side) -> Vec<Nic> {
    nics.iter().copied().filter(|nic| nic.side == side).collect()
}
