//! One process of a job, which carries out its steps.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, iter, ptr, thread};

use anyhow::{Context, Result, anyhow, ensure};
use keel_rig::census::{Baseline, Usage, VerbsObjects, check_leaks};
use nix::sys::signal::{Signal, raise};
use socket2::{Protocol, SockFilter, SockRef};
use softverbs_control::{Fabric, Softverbs, Topology};

use crate::communicator::Communicator;
use crate::nccl::*;
use crate::options::Options;
use crate::rendezvous::Rendezvous;
use crate::step::Step;

const SHRINK_ABORT: c_int = 1;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

struct Rank<'a> {
    options: &'a Options,
    rendezvous: Rendezvous,
    /// The newest is last.
    communicators: Vec<Communicator>,
    /// NCCL and Keel each keep some descriptors and threads after a first communicator, so only growth is a leak.
    baseline: Baseline,
    start: Instant,
}

/// Returns only if every step succeeded.
pub fn run(options: &Options, rendezvous: Rendezvous) {
    // SAFETY: nothing has used the stream yet. NCCL logs to it, and a rank that is killed must not lose lines.
    unsafe { libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0) };
    let mut rank = Rank {
        options,
        rendezvous,
        communicators: Vec::new(),
        baseline: Baseline::Any,
        start: Instant::now(),
    };
    if let Err(error) = rank.run() {
        rank.say(format_args!("FAILED: {error:#}"));
        // SAFETY: it has no precondition. Exit handlers would race with NCCL's threads.
        unsafe { libc::_exit(1) }
    }
}

impl Rank<'_> {
    fn run(&mut self) -> Result<()> {
        let rank = self.rendezvous.rank;
        cudaSetDevice((rank % usize::from(self.options.gpus)) as c_int)?;
        for scheduled in self.options.steps.iter().filter(|scheduled| scheduled.is_for(rank)) {
            let start = Instant::now();
            let remark = self.execute(&scheduled.step).with_context(|| scheduled.text.clone())?;
            if (rank == 0 || scheduled.rank.is_some()) && !matches!(scheduled.step, Step::Env { .. }) {
                self.say(format_args!(
                    "{}: done in {:.3} s{remark}",
                    scheduled.text,
                    start.elapsed().as_secs_f32()
                ));
            }
        }
        Ok(())
    }

    /// Returns what to add to the line that reports the step.
    fn execute(&mut self, step: &Step) -> Result<String> {
        match *step {
            Step::Init => self.init(&[self.rendezvous.rank % usize::from(self.options.gpus)])?,
            Step::InitSeveral { gpus } => self.init(&Vec::from_iter(0..gpus))?,
            Step::AbortInit { after_ms } => self.abort_init(Duration::from_millis(after_ms))?,
            Step::Split { parts } => {
                self.derive(|old, rank, new| ncclCommSplit(old, rank % parts.max(1), rank, new, None))?
            }
            Step::Shrink { rank } => {
                self.derive(|old, _, new| ncclCommShrink(old, &rank, 1, new, None, 0))?
            }
            Step::ShrinkAbort { rank } => {
                self.derive(|old, _, new| ncclCommShrink(old, &rank, 1, new, None, SHRINK_ABORT))?
            }
            Step::Destroy => self.take_newest()?.close(ncclCommDestroy)?,
            Step::Abort => self.take_newest()?.close(ncclCommAbort)?,
            Step::Swap => {
                let (newest, before) = (self.take_newest()?, self.take_newest()?);
                before.follow(&newest)?;
                self.communicators.extend([newest, before]);
            }
            Step::Register => self.newest()?.register()?,
            Step::Deregister => self.newest()?.deregister()?,

            Step::AllReduce { count, times } => return self.all_reduces(count, times),
            Step::AllGather { count } => self.newest()?.all_gather(count)?,
            Step::ReduceScatter { count } => self.newest()?.reduce_scatter(count)?,
            Step::AllToAll { count, times } => {
                (0..times).try_for_each(|_| self.newest()?.all_to_all(count))?
            }
            Step::Sizes { max } => counts_up_to(max).try_for_each(|count| self.each_collective(count))?,
            Step::SizesUntil { max, ref file } => self.sizes_until(max, file)?,
            Step::Together { count, times } => {
                (0..times).try_for_each(|_| self.all_reduce_together(count))?
            }
            Step::Start { count } => self.newest()?.start_all_reduce(count)?,
            Step::Finish => self.newest()?.finish_all_reduce()?,
            Step::Send { peer, count } => self.newest()?.start_send(peer, count)?,
            Step::Recv { peer, count } => self.newest()?.start_recv(peer, count)?,
            Step::Wait => self.newest()?.finish()?,
            Step::UntilError { count } => {
                let error = self.newest()?.all_reduce_until_error(count)?;
                self.say(format_args!("error: {error}"));
            }

            Step::Baseline => self.baseline = Baseline::AtMost(Usage::now()),
            Step::NoLeaks => self.await_no_leaks()?,
            Step::ProxyTime => self.say(format_args!("proxy time: {:.6} s", proxy_time()?.as_secs_f64())),

            Step::Barrier => self.rendezvous.barrier(self.options.ranks())?,
            Step::Sleep { ms } => thread::sleep(Duration::from_millis(ms)),
            Step::StallGpu { ms, rounds } => keel_standin_stall(ms, rounds)?,
            Step::Kill { after_ms: 0 } => raise(Signal::SIGKILL)?,
            Step::Kill { after_ms } => drop(thread::spawn(move || {
                thread::sleep(Duration::from_millis(after_ms));
                raise(Signal::SIGKILL)
            })),
            Step::Stop => raise(Signal::SIGSTOP)?,
            Step::DropTcp => drop_tcp()?,
            Step::LinkRate { ref device, bytes_per_s } => fabric()?.link(device).set_rate(Some(bytes_per_s)),
            Step::LinkDown { ref device } => fabric()?.link(device).down(),
            Step::LinkUp { ref device } => fabric()?.link(device).up(),
            Step::FailWork { nth, status } => Softverbs::load().fail_work(nth, status),
            Step::Shell { ref command } => {
                let status = Command::new("sh").args(["-c", &command.join(",")]).status()?;
                ensure!(status.success(), "it ended with {status}");
            }
            // The launcher has set it.
            Step::Env { .. } => {}
        }
        Ok(String::new())
    }

    /// Joins one communicator with each of these GPUs.
    fn init(&mut self, gpus: &[usize]) -> Result<()> {
        let (id, ranks) = (self.unique_id()?, self.options.ranks() * gpus.len());
        let mut handles = vec![0; gpus.len()];
        ncclGroupStart()?;
        for (index, (&gpu, handle)) in gpus.iter().zip(&mut handles).enumerate() {
            cudaSetDevice(gpu as c_int)?;
            ncclCommInitRank(
                handle,
                ranks as c_int,
                id,
                (self.rendezvous.rank * gpus.len() + index) as c_int,
            )?;
        }
        ncclGroupEnd()?;
        handles.into_iter().try_for_each(|handle| self.add(handle))
    }

    fn abort_init(&mut self, after: Duration) -> Result<()> {
        let (id, mut handle) = (self.unique_id()?, 0);
        let (ranks, rank) = (self.options.ranks() as c_int, self.rendezvous.rank as c_int);
        ncclCommInitRankConfig(&mut handle, ranks, id, rank, &NONBLOCKING)?;
        thread::sleep(after);
        ncclCommAbort(handle)
    }

    /// Makes a communicator from the newest, given its handle and this process's rank in it.
    fn derive(&mut self, make: impl FnOnce(Handle, c_int, &mut Handle) -> Result<()>) -> Result<()> {
        let (old, mut new) = (self.newest()?, 0);
        make(old.handle, old.rank as c_int, &mut new)?;
        self.add(new)
    }

    fn all_reduces(&mut self, count: usize, times: usize) -> Result<String> {
        let mut longest = Duration::ZERO;
        for _ in 0..times {
            let start = Instant::now();
            self.newest()?.all_reduce(count)?;
            longest = longest.max(start.elapsed());
        }
        Ok(format!("; every word is right, and the longest took {:.3} s", longest.as_secs_f32()))
    }

    fn each_collective(&mut self, count: usize) -> Result<()> {
        let is_rccl = self.options.rccl;
        let communicator = self.newest()?;
        communicator.all_reduce(count)?;
        if !is_rccl {
            communicator.all_gather(count)?;
            communicator.reduce_scatter(count)?;
        }
        communicator.all_to_all(count)
    }

    fn sizes_until(&mut self, max: usize, file: &Path) -> Result<()> {
        for count in counts_up_to(max).cycle() {
            // Only one rank looks, so that all stop after the same collective.
            if self.rendezvous.broadcast(|| Ok(vec![file.exists().into()]))? == [1] {
                break;
            }
            self.each_collective(count)?;
            if self.rendezvous.rank == 0 {
                self.say(format_args!("every word is right at a count of {count}"));
            }
        }
        Ok(())
    }

    fn all_reduce_together(&mut self, count: usize) -> Result<()> {
        ncclGroupStart()?;
        self.communicators.iter_mut().try_for_each(|communicator| communicator.start_all_reduce(count))?;
        ncclGroupEnd()?;
        self.communicators.iter_mut().try_for_each(Communicator::finish_all_reduce)
    }

    fn unique_id(&mut self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        let bytes = self.rendezvous.broadcast(|| ncclGetUniqueId(&mut id).map(|()| id.0.into()))?;
        Ok(UniqueId(bytes[..].try_into()?))
    }

    fn add(&mut self, handle: Handle) -> Result<()> {
        self.communicators.push(Communicator::new(handle, self.options.timeout())?);
        Ok(())
    }

    /// NCCL's threads may outlive `ncclCommDestroy` for a moment, and verbs objects with them.
    fn await_no_leaks(&self) -> Result<()> {
        let deadline = Instant::now() + self.options.timeout();
        let check = || check_leaks(VerbsObjects::default(), self.baseline, Duration::ZERO);
        while Instant::now() < deadline && check().is_err() {
            thread::sleep(Duration::from_millis(50));
        }
        check()
    }

    fn newest(&mut self) -> Result<&mut Communicator> {
        self.communicators.last_mut().context("there is no communicator")
    }

    fn take_newest(&mut self) -> Result<Communicator> {
        self.communicators.pop().context("there is no communicator")
    }

    /// One write, so that the ranks' lines do not mix.
    fn say(&self, text: impl Display) {
        let line = format!(
            "job: {:7.3} s  rank {}: {text}\n",
            self.start.elapsed().as_secs_f32(),
            self.rendezvous.rank
        );
        io::stdout().write_all(line.as_bytes()).ok();
    }
}

/// The counts are no multiples of anything, so the ends of chunks and lines vary.
fn counts_up_to(max: usize) -> impl Iterator<Item = usize> + Clone {
    iter::successors(Some(1), |count| Some(count * 5 + 2)).take_while(move |&count| count <= max)
}

fn proxy_time() -> Result<Duration> {
    let mut times = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        if fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("NCCL Progress")) {
            let statistics = fs::read_to_string(task.join("schedstat")).context("no schedstat in /proc")?;
            times.push(Duration::from_nanos(statistics.split(' ').next().unwrap_or_default().parse()?));
        }
    }
    ensure!(!times.is_empty(), "no thread is called NCCL Progress; set NCCL_SET_THREAD_NAME=1");
    Ok(times.into_iter().sum())
}

fn drop_tcp() -> Result<()> {
    let accept_nothing = [SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)];
    for entry in fs::read_dir("/proc/self/fd")? {
        // SAFETY: a descriptor that another thread closes meanwhile only makes a call fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(entry?.file_name().to_string_lossy().parse()?) };
        let socket = SockRef::from(&descriptor);
        if socket.protocol().is_ok_and(|protocol| protocol == Some(Protocol::TCP)) {
            socket.attach_filter(&accept_nothing)?;
        }
    }
    Ok(())
}

fn fabric() -> Result<Fabric> {
    Topology::from_environment().map(Fabric::join).map_err(|error| anyhow!(error))
}
