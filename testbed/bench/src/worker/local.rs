//! Connections whose two ends are driven by one thread.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use keel_driver::abi::MAX_RECVS;
use keel_driver::{Buffer, Pair, Registration, Request, Slice};
use keel_rig::Memory;
use softverbs_control::Softverbs;

use super::{Device, sampler};
use crate::orders::{Load, SMALL, STEPS, Shape};

/// The slots in NVIDIA's ring of credits.
const FIRST_LAP: usize = 256;
const WARM_UP: usize = 4 * FIRST_LAP;

#[derive(Default)]
pub struct Loops {
    loops: Vec<Loop>,
    /// A page for each thread, shared by its connections so that buffers add nothing to their cost.
    pages: Vec<Buffer>,
}

struct Loop {
    pair: Pair,
    source: Registration,
    sink: Registration,
    shape: Shape,
}

/// callgrind counts only inside this function, and dumps its counts after each call.
#[unsafe(no_mangle)]
#[inline(never)]
fn keel_bench_counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    std::hint::black_box(std::hint::black_box(work)())
}

fn on_threads<T: Send>(threads: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let work = &work;
        let running: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        running.into_iter().map(|thread| thread.join().expect("a progress thread panicked")).collect()
    })
}

impl Loops {
    /// Connection `n` belongs to thread `n % threads`.
    pub fn grow(&mut self, device: &Device, total: usize, threads: usize) -> Result<f64> {
        self.pages.resize_with(threads, || Buffer::new(2 * SMALL * STEPS));
        let (new, start) = (self.loops.len()..total, Instant::now());
        let shares = on_threads(threads, |thread| {
            let share = new.clone().filter(|at| at % threads == thread);
            Ok(share.map(|_| Loop::new(device, &self.pages[thread])).collect::<Result<Vec<_>>>()?.into_iter())
        });
        let (seconds, mut shares) = (start.elapsed().as_secs_f64(), shares?);
        self.loops.extend(new.clone().filter_map(|at| shares[at % threads].next()));
        // Page faults on a ring's first lap are no part of a message's cost.
        self.loops[new.clone()].iter().try_for_each(|one| one.run(Load::Single, FIRST_LAP))?;
        Ok(seconds / new.len().max(1) as f64)
    }

    pub fn reshape(&mut self, shape: Shape) -> Result<()> {
        let (first, len) = (&mut self.loops[0], shape.size + SMALL * STEPS);
        first.source = shape.memory.allocate(&first.pair.send, len, false)?;
        first.sink = shape.memory.allocate(&first.pair.recv, len, false)?;
        first.shape = shape;
        Ok(())
    }

    pub fn count(&self, load: Load, repeats: usize) -> Result<()> {
        self.loops[0].run(load, WARM_UP.min(repeats))?;
        keel_bench_counted(&mut || self.loops[0].run(load, repeats))
    }

    pub fn count_visits(&self, rounds: usize) -> Result<()> {
        let round = || self.loops.iter().try_for_each(|one| one.run(Load::Single, 1));
        keel_bench_counted(&mut || (0..rounds).try_for_each(|_| round()))
    }

    /// The median of some batches, since a tick may post in any.
    pub fn count_work(&self) -> Result<f64> {
        let verbs = Softverbs::loaded().context("it needs softverbs")?;
        verbs.log_work(true);
        let batch = |_| self.loops[0].run(Load::Window, FIRST_LAP).map(|()| verbs.take_work_log().len());
        let mut counts = (0..5).map(batch).collect::<Result<Vec<_>>>()?;
        verbs.log_work(false);
        counts.sort_unstable();
        Ok(counts[counts.len() / 2] as f64 / FIRST_LAP as f64)
    }

    /// The mean over the threads. The clock and the samples get a pass each, since sampling takes time.
    pub fn time(&self, load: Load, repeats: usize, threads: usize, span: Duration) -> Result<f64> {
        let times = on_threads(threads, |thread| {
            let share: Vec<_> = self.loops.iter().skip(thread).step_by(threads).collect();
            let pass = |span| -> Result<f64> {
                let (start, mut done) = (Instant::now(), 0);
                while done == 0 || start.elapsed() < span {
                    share.iter().try_for_each(|one| one.run(load, repeats))?;
                    done += share.len() * repeats;
                }
                Ok(start.elapsed().as_secs_f64() / done as f64)
            };
            pass(span / 4)?;
            Ok(pass(span / 4)? * sampler::own_share(|| pass(span / 2).map(drop))?)
        })?;
        Ok(times.iter().sum::<f64>() / threads as f64)
    }
}

impl Loop {
    /// A connection that has carried a message, so that nothing put off until then escapes the clock.
    fn new(device: &Device, page: &Buffer) -> Result<Self> {
        let (pair, half) = (device.net.pair(device.index, device.index)?, SMALL * STEPS);
        let source = pair.send.register(&page.part(0..half))?;
        let sink = pair.recv.register(&page.part(half..2 * half))?;
        let new = Self { pair, source, sink, shape: Shape::SMALL };
        new.run(Load::Single, 1).map(|()| new)
    }

    fn run(&self, load: Load, repeats: usize) -> Result<()> {
        match load {
            Load::Single => (0..repeats).try_for_each(|_| self.finish(self.expect(0)?, 0)),
            Load::Window => self.slide(repeats),
            Load::EmptyTest => {
                let receive = self.expect(0)?;
                for _ in 0..repeats {
                    ensure!(receive.test()?.is_none(), "a receive finished with nothing sent");
                }
                self.finish(receive, 0)
            }
            Load::DeclinedSend => (0..repeats).try_for_each(|_| {
                let send = self.pair.send.isend(self.slice(&self.source, 0), 0)?;
                ensure!(send.is_none(), "a send was accepted with no receive posted");
                Ok(())
            }),
        }
    }

    /// Keeps every step's receive posted, and renews each as it finishes.
    fn slide(&self, messages: usize) -> Result<()> {
        let mut receives: [Option<Request>; STEPS] = Default::default();
        for message in 0..messages + STEPS {
            let step = message % STEPS;
            if let Some(receive) = receives[step].take() {
                self.finish(receive, step)?;
            }
            if message < messages {
                receives[step] = Some(self.expect(step)?);
            }
        }
        Ok(())
    }

    /// Large buffers overlap, since nothing looks at their bytes.
    fn slice<'a>(&self, memory: &'a Registration, step: usize) -> Slice<'a> {
        memory.slice(step * SMALL..step * SMALL + self.shape.size)
    }

    fn expect(&self, step: usize) -> Result<Request> {
        let group: [_; MAX_RECVS] = std::array::from_fn(|tag| (self.slice(&self.sink, step), tag as i32));
        Ok(self.pair.recv.recv_group(&group[..self.shape.group])?)
    }

    /// Sends to the oldest receive, and waits for both ends.
    fn finish(&self, receive: Request, step: usize) -> Result<()> {
        let Shape { size, group, memory } = self.shape;
        let (mut sends, mut early) = ([const { None }; MAX_RECVS], None);
        for (tag, send) in (0..).zip(&mut sends[..group]) {
            // A transport may hold a credit back until its receiver is polled, as NCCL's proxy would.
            *send = Some(keel_driver::poll_until("isend", keel_driver::DEFAULT_TIMEOUT, || {
                let send = self.pair.send.isend(self.slice(&self.source, step), tag)?;
                if send.is_none() {
                    early = receive.test()?;
                }
                Ok(send)
            })?);
            ensure!(early.is_none(), "a receive finished with nothing sent");
        }
        sends.iter().flatten().try_for_each(|send| send.wait().map(drop))?;
        let arrived = receive.wait()?[0];
        ensure!(arrived == size, "a message of {size} bytes arrived as {arrived}");
        if memory != Memory::Host {
            let flush = self.pair.recv.iflush(&[self.slice(&self.sink, step)])?;
            flush.context("GPU memory was not flushed")?.wait()?;
        }
        Ok(())
    }
}
