//! A fabric with an end on each side, and the moves that cases are made of.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keel_driver::{Code, DEFAULT_TIMEOUT};

use crate::bench::Row;
use crate::end::DEPTH;
use crate::end::protocol::{Memory, Order, Progress, Traffic};
use crate::fabric::{A0, A1, B0, B1, Fabric, Fault, Layout, NICS, Nic, Side, Wiring};
use crate::process::Process;

/// The rest between two looks at the ends.
pub const GLANCE: Duration = Duration::from_millis(40);
const MAX_LINES_SHOWN: usize = 80;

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
    pub fn on(wiring: Wiring) -> Self {
        Self {
            layout: Layout { wiring, small_mtu: None },
            chosen: vec![A0, B0],
            allowed: NICS.to_vec(),
            memory: [Memory::Host; 2],
            settings: Vec::new(),
            confinement: None,
        }
    }

    pub fn one_nic() -> Self {
        Self { allowed: vec![A0, B0], ..Self::on(Wiring::Rails) }
    }

    pub fn fused(self) -> Self {
        Self { chosen: vec![A0, A1, B0, B1], ..self }
    }

    pub fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.settings.push((variable, value));
        self
    }
}

/// What a case has measured. No test looks at it.
#[derive(Clone, Copy)]
pub enum Figure {
    Pause(Row, Duration),
    Soaked { faults: u64, recoveries: u64, bytes: u64 },
}

pub struct Rig {
    /// Side a's and side b's. They go before the fabric does.
    pub ends: [Process; 2],
    fabric: Box<dyn Fabric>,
    setup: Setup,
    table: u32,
    began: Instant,
    notes: Vec<(Instant, String)>,
    last_change: SystemTime,
    has_failed_as_expected: bool,
    pub figures: Vec<Figure>,
}

impl Rig {
    pub fn new(fabric: Box<dyn Fabric>, setup: Setup, table: u32) -> Result<Self> {
        let start = |side| {
            let program = env::current_exe()?;
            let mut command = Command::new(&program);
            if let (Some(line), Side::A) = (setup.confinement, side) {
                command = Command::new("unshare");
                command.args(["--mount", "sh", "-ec", line, "sh"]).arg(&program);
            }
            let allowed = format!("={}", names(&*fabric, &setup.allowed, side).join(","));
            command.arg("end").envs(fabric.environment()).envs(setup.settings.iter().copied());
            command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_HCA", allowed);
            Process::start(command)
        };
        let (ends, began, last_change) =
            ([start(Side::A)?, start(Side::B)?], Instant::now(), SystemTime::now());
        Ok(Self {
            ends,
            fabric,
            setup,
            table,
            began,
            notes: Vec::new(),
            last_change,
            has_failed_as_expected: false,
            figures: Vec::new(),
        })
    }

    pub fn end(&mut self, side: Side) -> &mut Process {
        &mut self.ends[side as usize]
    }

    pub fn name(&self, nic: Nic) -> String {
        self.fabric.name(nic)
    }

    /// As the log names a path.
    pub fn path(&self, from: Nic, to: Nic) -> String {
        format!("{} -> {}", self.name(from), self.name(to))
    }

    pub fn opening(&self, side: Side) -> Order {
        Order::Open { table: self.table, devices: names(&*self.fabric, &self.setup.chosen, side) }
    }

    pub fn open(&mut self) -> Result<()> {
        self.order([self.opening(Side::A), self.opening(Side::B)])
    }

    /// Begins a connection on which `sender` sends.
    pub fn dial(&mut self, sender: Side) -> Result<()> {
        let (seed, memory) = (self.ends[0].status.streams.len() as u64, self.setup.memory);
        let traffic = |side: Side| Traffic { seed, memory: memory[side as usize] };
        let handle = self.end(sender.other()).ask(&Order::Listen)?;
        self.end(sender.other()).ask(&Order::Accept(traffic(sender.other())))?;
        self.end(sender).ask(&Order::Connect(traffic(sender), handle)).map(drop)
    }

    pub fn connect(&mut self, sender: Side) -> Result<()> {
        let count = self.ends[0].status.streams.len() + 1;
        self.dial(sender)?;
        self.wait("a connection", |rig| rig.ends.iter().all(|end| end.status.streams.len() == count))
    }

    /// Opens both ends, and gets a stream from a to b going.
    pub fn start(&mut self) -> Result<()> {
        self.open()?;
        self.connect(Side::A)?;
        self.flow()?;
        self.forget_pauses()
    }

    pub fn inject(&mut self, faults: &[(Nic, Fault)]) -> Result<()> {
        self.change(faults, true)
    }

    pub fn repair(&mut self, faults: &[(Nic, Fault)]) -> Result<()> {
        self.change(faults, false)
    }

    fn change(&mut self, faults: &[(Nic, Fault)], present: bool) -> Result<()> {
        let what: Vec<_> =
            faults.iter().map(|&(nic, fault)| format!("{fault:?} at {}", self.name(nic))).collect();
        self.notes.push((
            Instant::now(),
            format!("{} {}", if present { "inject" } else { "repair" }, what.join(", ")),
        ));
        self.last_change = SystemTime::now();
        self.fabric.set(faults, present)
    }

    /// Looks at both ends until `is_over`. A stream's failure is an error.
    pub fn wait(&mut self, what: &str, is_over: impl Fn(&Self) -> bool) -> Result<()> {
        self.watch(what, |rig| match rig.ends.iter().find_map(|end| end.status.failure.as_ref()) {
            Some(failure) => bail!("while waiting for {what}: {}", failure.text),
            None => Ok(is_over(rig)),
        })
    }

    fn watch(&mut self, what: &str, is_over: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        loop {
            self.order([Order::Look, Order::Look])?;
            if is_over(self)? {
                return Ok(());
            }
            ensure!(start.elapsed() < DEFAULT_TIMEOUT, "hang: no {what} in {DEFAULT_TIMEOUT:?}");
            thread::sleep(GLANCE);
        }
    }

    /// Waits until every stream has moved more than it can have had in flight.
    pub fn flow(&mut self) -> Result<()> {
        self.flow_by(3 * DEPTH)
    }

    pub fn flow_by(&mut self, groups: u64) -> Result<()> {
        self.order([Order::Look, Order::Look])?;
        let marks: Vec<_> = self.streams().map(|stream| stream.done + groups).collect();
        self.wait("traffic", |rig| rig.streams().zip(&marks).all(|(stream, &mark)| stream.done >= mark))
    }

    /// Lets an outage or a load last. No stream may fail meanwhile.
    pub fn linger(&mut self, time: Duration) -> Result<()> {
        thread::sleep(time);
        self.wait("the time to pass", |_| true)
    }

    /// Waits until both ends have warned with these words.
    pub fn hear(&mut self, words: &str) -> Result<()> {
        self.wait(&format!("warning with {words:?}"), |rig| {
            rig.ends.iter().all(|end| end.count_warnings(words) > 0)
        })
    }

    /// Each end must have warned with just these lines since the last check.
    pub fn expect_warnings(&mut self, lines: &[&[&str]]) -> Result<()> {
        self.order([Order::Look, Order::Look])?;
        self.ends.iter_mut().try_for_each(|end| end.expect_warnings(lines))
    }

    /// Both ends must fail with `ncclRemoteError`, and their last warning must say why in these words.
    pub fn expect_failure(&mut self, words: &[&str]) -> Result<()> {
        self.watch("error at both ends", |rig| Ok(rig.ends.iter().all(|end| end.status.failure.is_some())))?;
        for end in &mut self.ends {
            let failure = end.status.failure.clone().context("the error is not sticky")?;
            ensure!(failure.code == Some(Code::REMOTE_ERROR.0), "the wrong error: {}", failure.text);
            let earlier = end.warnings.drain(..end.warnings.len().saturating_sub(1)).collect();
            end.expect_warnings(&[words])?;
            end.warnings = earlier;
        }
        self.has_failed_as_expected = true;
        Ok(())
    }

    pub fn streams(&self) -> impl Iterator<Item = &Progress> {
        self.ends.iter().flat_map(|end| &end.status.streams)
    }

    pub fn forget_pauses(&mut self) -> Result<()> {
        self.order([Order::ForgetPauses, Order::ForgetPauses])
    }

    /// Records the longest pause of any stream since the last one was recorded.
    pub fn record(&mut self, row: Row) -> Result<()> {
        let (whole, ended) =
            self.streams().filter_map(|stream| stream.longest_pause).max().context("no traffic")?;
        let since_repair = ended.duration_since(self.last_change).unwrap_or_default();
        self.figures.push(Figure::Pause(row, if row.counts_from_repair { since_repair } else { whole }));
        self.forget_pauses()
    }

    /// Runs streams that still work to a common end, closes them, and checks for leaks.
    pub fn finish(&mut self) -> Result<()> {
        if !self.has_failed_as_expected {
            self.order([Order::Halt, Order::Halt])?;
            let [a, b] = self.ends.each_ref().map(|end| &end.status.streams);
            let limits: Vec<_> = a.iter().zip(b).map(|(a, b)| a.posted.max(b.posted)).collect();
            self.order([Order::EndAt(limits.clone()), Order::EndAt(limits.clone())])?;
            self.wait("end of the streams", |rig| {
                rig.streams().zip(limits.iter().cycle()).all(|(stream, &limit)| stream.done == limit)
            })?;
        }
        self.order([Order::Close, Order::Close])
    }

    fn order(&mut self, orders: [Order; 2]) -> Result<()> {
        self.ends.iter_mut().zip(&orders).try_for_each(|(end, order)| end.tell(order))?;
        let [a, b] = self.ends.each_mut().map(Process::hear);
        a?.and(b?).map(drop).map_err(|failure| anyhow!("{}", failure.text))
    }

    /// The last of what the controller did and the ends logged, in order.
    pub fn transcript(&self) -> String {
        let sources = [('*', &self.notes), ('a', &self.ends[0].log), ('b', &self.ends[1].log)];
        let mut lines: Vec<_> = sources
            .iter()
            .flat_map(|(who, lines)| lines.iter().map(move |(at, text)| (at, who, text)))
            .collect();
        lines.sort_by_key(|&(at, ..)| at);
        let shown = lines.iter().skip(lines.len().saturating_sub(MAX_LINES_SHOWN));
        shown
            .map(|&(at, who, text)| format!("  {:7.3} {who} {text}\n", (*at - self.began).as_secs_f32()))
            .collect()
    }
}

fn names(fabric: &dyn Fabric, nics: &[Nic], side: Side) -> Vec<String> {
    nics.iter().filter(|nic| nic.side == side).map(|&nic| fabric.name(nic)).collect()
}
