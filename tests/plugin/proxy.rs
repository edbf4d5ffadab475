//! A load like that of NCCL's proxy: a service thread connects and registers, a progress thread moves data.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use keel_driver::{Registration, pattern};
use serial_test::serial;

use crate::rig::*;

const STEPS: u64 = 8;
const SLOT: usize = 20 << 10;
const CONNECTIONS: usize = 6;

/// One comm that `ranks` senders share, each under its own tag.
struct Connection {
    pair: Pair,
    sources: Registration,
    targets: Registration,
    senders: Vec<Steps>,
    receiver: Steps,
}

/// As in NCCL, only the oldest open request is tested.
#[derive(Default)]
struct Steps {
    done: u64,
    open: VecDeque<Request>,
}

impl Steps {
    fn next(&self, total: u64) -> Option<u64> {
        Some(self.done + self.open.len() as u64).filter(|&step| step < total.min(self.done + STEPS))
    }

    fn test_oldest(&mut self) -> Result<Option<(u64, Vec<usize>)>> {
        let Some(sizes) = self.open.front().map_or(Ok(None), Request::test)? else { return Ok(None) };
        self.open.pop_front();
        self.done += 1;
        Ok(Some((self.done - 1, sizes.to_vec())))
    }
}

/// The seed of a message and its bytes in the ring. Some are empty.
fn message(rank: usize, step: u64) -> (u64, Range<usize>) {
    let (seed, start) = (step << 8 | rank as u64, (rank * STEPS as usize + (step % STEPS) as usize) * SLOT);
    (seed, start..start + (pattern::scramble(seed) as usize % (SLOT + 2000)).saturating_sub(2000))
}

impl Connection {
    fn new(pair: Pair, ranks: usize) -> Result<Self> {
        let size = ranks * STEPS as usize * SLOT;
        let (sources, targets) = (pair.send.allocate(size)?, pair.recv.allocate(size)?);
        let senders = (0..ranks).map(|_| Steps::default()).collect();
        Ok(Self { pair, sources, targets, senders, receiver: Steps::default() })
    }

    /// Tells whether all `total` steps are done.
    fn progress(&mut self, total: u64, received: &AtomicU64) -> Result<bool> {
        while let Some(step) = self.receiver.next(total) {
            let slot = |rank| message(rank, step).1.start;
            let group = (0..self.senders.len())
                .map(|rank| (self.targets.slice(slot(rank)..slot(rank) + SLOT), rank as i32));
            self.receiver.open.push_back(self.pair.recv.recv_group(&group.collect::<Vec<_>>())?);
        }
        for (rank, sender) in self.senders.iter_mut().enumerate().rev() {
            while let Some((seed, range)) = sender.next(total).map(|step| message(rank, step)) {
                self.sources.fill(range.clone(), seed);
                let Some(request) = self.pair.send.isend(self.sources.slice(range), rank as i32)? else {
                    break;
                };
                sender.open.push_back(request);
            }
            if let Some((step, sizes)) = sender.test_oldest()? {
                assert_eq!(sizes, [message(rank, step).1.len()]);
            }
        }
        if let Some((step, sizes)) = self.receiver.test_oldest()? {
            for (rank, size) in sizes.into_iter().enumerate() {
                let (seed, range) = message(rank, step);
                assert_eq!(size, range.len());
                self.targets.verify(range, seed)?;
            }
            received.fetch_add(1, Relaxed);
        }
        Ok(self.senders.iter().chain([&self.receiver]).all(|steps| steps.done == total))
    }
}

#[derive(Default)]
struct Proxy {
    abort: AtomicBool,
    received: AtomicU64,
}

impl Proxy {
    fn progress(&self, arrivals: Receiver<Connection>, steps: u64) -> Result<Vec<Connection>> {
        let (mut connections, mut finished) = (Vec::new(), 0);
        while finished < CONNECTIONS && !self.abort.load(Relaxed) {
            connections.extend(arrivals.try_iter());
            finished = 0;
            for connection in &mut connections {
                finished += usize::from(connection.progress(steps, &self.received)?);
            }
            thread::yield_now();
        }
        Ok(connections)
    }

    /// Connects while earlier connections carry traffic, and registers on comms that are in use.
    fn serve(&self, net: &Net, steps: u64, abort_after: u64) -> Result<Vec<Connection>> {
        let device = if net.table().version() >= 9 { net.fuse(&[0, 1])? } else { 0 };
        thread::scope(|scope| {
            let (hand_over, arrivals) = mpsc::channel();
            let progress = scope.spawn(move || self.progress(arrivals, steps));
            let (mut comms, pool) = (Vec::new(), Buffer::new(1 << 16));
            for ranks in [1, 2, 3, 8, 1, 5] {
                let pair = net.pair(if ranks % 2 == 0 { device } else { 2 }, device)?;
                comms.extend([(*pair.send).clone(), (*pair.recv).clone()]);
                hand_over.send(Connection::new(pair, ranks)?).unwrap();
            }
            while !progress.is_finished() {
                let registrations =
                    comms.iter().map(|comm| comm.register(&pool)).collect::<Result<Vec<_>>>()?;
                registrations.into_iter().try_for_each(Registration::deregister)?;
                self.abort.store(self.received.load(Relaxed) >= abort_after, Relaxed);
            }
            progress.join().unwrap()
        })
    }
}

fn tear_down(connections: Vec<Connection>) -> Result<()> {
    connections.into_iter().try_for_each(|connection| {
        connection.sources.deregister()?;
        connection.targets.deregister()?;
        connection.pair.close()
    })
}

#[test]
#[serial(cores)]
fn two_communicators_run_side_by_side() {
    for version in VERSIONS {
        case().version(version).run_bare(|rig| {
            let communicator = |net: Net| {
                let proxy = Proxy::default();
                tear_down(proxy.serve(&net, 300, u64::MAX)?)?;
                assert_eq!(proxy.received.into_inner(), 300 * CONNECTIONS as u64);
                net.finalize()
            };
            let (first, second) = (rig.open()?, rig.open()?);
            thread::scope(|scope| {
                let other = scope.spawn(|| communicator(first));
                communicator(second).and(other.join().unwrap())
            })?;
            assert_eq!(mentions(&[]), 0, "a healthy run warns of nothing");
            Ok(())
        });
    }
}

#[test]
#[serial(cores)]
fn an_abort_leaves_requests_open_and_frees_buffers_before_the_close() {
    for version in [8, 12] {
        case().version(version).run(|rig, net| {
            rig.fabric.link("soft0").set_delay(std::time::Duration::from_micros(200));
            let connections = Proxy::default().serve(net, u64::MAX, 500)?;
            assert!(connections.iter().any(|connection| !connection.receiver.open.is_empty()));
            tear_down(connections)?;
            net.pair(0, 1)?.transfer(4096, 1)
        });
    }
}
