//! Makes received bytes visible to the GPU, by reading one of them back through every NIC that writes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::control::message::{RemoteBlock, TrafficClass};
use crate::device::Nic;
use crate::error::{Error, Kind as ErrorKind, Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};
use crate::rdma::aux_qp::AuxQp;
use crate::rdma::factory::QpFactory;
use crate::rdma::fault::{Fault, LinkFault};
use crate::transfer::memory::{Buffer, Keys, Regions};
use crate::verbs::{Access, Address, Verb};

const DEPTH: u32 = 16;
/// `NCCL_NET_MAX_REQUESTS`. A flush cannot be declined, so more than these do allocate.
const RESERVED_FLUSHES: usize = 32;
/// A NIC whose port is down may never answer its own read.
const PARTING_LIMIT: Duration = Duration::from_millis(50);
const MUTE_FOR: Duration = Duration::from_secs(5);

/// NICs that have just failed a parting flush. The other sessions that leave them do not each wait again.
#[derive(Default)]
pub struct FlushBackoff(Mutex<HashMap<usize, Instant>>);

impl FlushBackoff {
    fn contains(&self, nic: &Nic) -> bool {
        self.0.lock().get(&nic.index).is_some_and(|since| since.elapsed() < MUTE_FOR)
    }
}

/// Self-connected queue pairs on an epoch's NICs, made on first use.
pub struct Loopback {
    factory: QpFactory,
    rails: Vec<(Arc<Nic>, Address)>,
    readers: Vec<AuxQp>,
}

impl Loopback {
    pub fn new(factory: QpFactory, rails: Vec<(Arc<Nic>, Address)>) -> Self {
        Self { factory, rails, readers: Vec::new() }
    }

    fn reader(&self, rail: usize) -> Result<AuxQp> {
        let (nic, address) = &self.rails[rail];
        let address = &nic.loopback_address(address);
        let mut reader = AuxQp::new(&self.factory, nic, address, DEPTH, Access::REMOTE_READ)?;
        reader.rail = rail as u8;
        let attrs = self.factory.attrs(address.mtu, TrafficClass::default());
        reader.connect(&self.factory, &reader.contact, attrs)?;
        Ok(reader)
    }

    /// The first rail on each NIC.
    fn distinct_rails(&self) -> impl Iterator<Item = usize> {
        let nic = |rail: usize| self.rails[rail].0.index;
        (0..self.rails.len()).filter(move |&rail| (0..rail).all(|earlier| nic(earlier) != nic(rail)))
    }

    pub(super) fn blueprint(&self) -> Self {
        Self::new(self.factory.clone(), self.rails.clone())
    }

    /// Makes the readers, which can block. It is a link fault if a NIC is no longer at its address.
    pub fn open(mut self) -> Result<Self, Fault> {
        let open = |rail: usize| {
            let (nic, address) = &self.rails[rail];
            // The port may have been down for just that moment.
            let again =
                |error: Error| if error.kind() == ErrorKind::Remote { self.reader(rail) } else { Err(error) };
            match self.reader(rail).or_else(again).map_err(|error| error.context("cannot flush")) {
                Ok(reader) => Ok(reader),
                Err(error) if has_moved(nic, address) => {
                    Err(Fault::Link(LinkFault { rail: Some(rail as u8), error }))
                }
                Err(error) => Err(Fault::Fatal(error)),
            }
        };
        self.readers = self.distinct_rails().map(open).collect::<Result<_, _>>()?;
        Ok(self)
    }

    /// Flushes all that the old NICs wrote before a session leaves them, since no later flush can.
    ///
    /// Where a NIC cannot do it any more, its lanes have at least been drained, and a recovery takes
    /// far longer than a write stays in flight on PCIe.
    pub fn final_flush(mut self, samples: &[(u64, Keys)], mute: &FlushBackoff) {
        // They may be what failed.
        self.readers.clear();
        for rail in
            self.distinct_rails().filter(|&rail| !samples.is_empty() && !mute.contains(&self.rails[rail].0))
        {
            let flushed = self.reader(rail).and_then(|mut reader| {
                let deadline = Instant::now() + PARTING_LIMIT;
                let mut unread =
                    samples.iter().map(|&(address, keys)| RemoteBlock { address, key: keys[rail] });
                loop {
                    // Judged before the poll, so that a thread that was held up does not blame the NIC.
                    let (is_late, completed) = (Instant::now() > deadline, reader.completed());
                    match reader.has_room().then(|| unread.next()) {
                        Some(Some(byte)) => reader.post(Verb::Read, byte, 1).map_err(Fault::into_error)?,
                        Some(None) if reader.is_idle() => return Ok(()),
                        _ => {
                            reader.poll().map_err(Fault::into_error)?;
                            if reader.completed() > completed {
                                continue;
                            }
                            if is_late {
                                return Err(error!(System, "it did not answer"));
                            }
                            std::thread::yield_now();
                        }
                    }
                }
            });
            if let Err(cause) = flushed {
                mute.0.lock().insert(self.rails[rail].0.index, Instant::now());
                log::info!("no last flush through {}: {cause}", self.rails[rail].0);
            }
        }
    }
}

/// Asks the device itself: the event may not have come yet. The service learns of the change by its own refresh.
fn has_moved(nic: &Nic, address: &Address) -> bool {
    nic.refresh();
    nic.address().ok().as_ref() != Some(address)
}

#[derive(Default)]
struct Flush {
    number: u64,
    region: u32,
}

enum State {
    /// Everything written so far has been flushed, and nothing is being written.
    Settled,
    /// `first` is the number of the loopback's first flush.
    Reading { loopback: Loopback, first: u64 },
    /// The service has the loopback, or it has failed.
    Waiting,
}

/// Flushes finish in the order in which they began.
pub struct Flusher {
    requests: Slab<Flush>,
    unposted: VecDeque<Buffer>,
    begun: u64,
    finished: u64,
    state: State,
    /// A failed loopback, kept so that the service can part with its NICs.
    broken: Option<Loopback>,
}

impl Flusher {
    pub fn new(slot: usize) -> Self {
        let requests = Slab::growing(Handle::first(Kind::Flush, slot));
        Self {
            requests,
            unposted: VecDeque::new(),
            begun: 0,
            finished: 0,
            state: State::Settled,
            broken: None,
        }
    }

    /// Allocates what `iflush` will need. Most comms never flush, so this waits for their first GPU memory.
    pub fn reserve(&mut self) {
        self.requests.reserve(RESERVED_FLUSHES);
        self.unposted.reserve_exact(RESERVED_FLUSHES.saturating_sub(self.unposted.len()));
    }

    /// A null handle means that there is nothing to wait for.
    pub fn begin(&mut self, buffer: Buffer) -> Result<Handle> {
        if matches!(self.state, State::Settled) {
            return Ok(Handle::NULL);
        }
        let (handle, flush) =
            self.requests.claim().ok_or_else(|| error!(Internal, "a million flushes are open"))?;
        *flush = Flush { number: self.begun, region: buffer.region };
        self.begun += 1;
        self.unposted.push_back(buffer);
        Ok(handle)
    }

    pub fn readers(&self) -> usize {
        if let State::Reading { loopback, .. } = &self.state { loopback.readers.len() } else { 0 }
    }

    /// The loopback, if a flush waits for the service to open it.
    pub fn unopened(&self) -> Option<&Loopback> {
        match &self.state {
            State::Reading { loopback, .. } if self.is_busy() && loopback.readers.is_empty() => {
                Some(loopback)
            }
            _ => None,
        }
    }

    /// Hands `opened` back if no flush waits for it any more.
    pub fn install(&mut self, opened: Result<Loopback, Fault>) -> Result<Option<Loopback>, Fault> {
        match (opened, &mut self.state) {
            (Ok(opened), State::Reading { loopback, .. }) => *loopback = opened,
            (Err(fault), State::Reading { .. }) => {
                self.broken = self.take_loopback();
                return Err(fault);
            }
            (opened, _) => return Ok(opened.ok()),
        }
        Ok(None)
    }

    pub fn advance(&mut self, regions: &Regions) -> Result<(), Fault> {
        self.read(regions).inspect_err(|_| self.broken = self.take_loopback())
    }

    fn read(&mut self, regions: &Regions) -> Result<(), Fault> {
        let State::Reading { loopback: Loopback { readers, .. }, first } = &mut self.state else {
            return Ok(());
        };
        readers.iter_mut().try_for_each(AuxQp::poll)?;
        self.finished = *first + readers.iter().map(AuxQp::completed).min().unwrap_or(0);
        while !readers.is_empty() && readers.iter().all(AuxQp::has_room) {
            let Some(buffer) = self.unposted.pop_front() else { break };
            for reader in readers.iter_mut() {
                let byte = RemoteBlock {
                    address: buffer.address,
                    key: regions.of(&buffer).keys[usize::from(reader.rail)],
                };
                reader.post(Verb::Read, byte, 1)?;
            }
        }
        Ok(())
    }

    /// `None` for a stale handle. A finished flush is released.
    pub fn take_if_finished(&mut self, handle: Handle) -> Option<bool> {
        let is_finished = self.requests.get(handle)?.number < self.finished;
        Some(is_finished && self.requests.release(handle))
    }

    pub fn is_busy(&self) -> bool {
        self.finished < self.begun
    }

    /// Whether open flushes can finish without a new epoch.
    pub fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading { .. })
    }

    pub fn may_read(&self, region: usize) -> bool {
        self.requests
            .iter()
            .any(|(_, flush)| flush.number >= self.finished && flush.region as usize == region)
    }

    /// Flushes wait from now until [`Self::settle`].
    pub fn take_loopback(&mut self) -> Option<Loopback> {
        match std::mem::replace(&mut self.state, State::Waiting) {
            State::Reading { loopback, .. } => Some(loopback),
            _ => self.broken.take(),
        }
    }

    pub fn settle(&mut self) {
        self.unposted.clear();
        (self.finished, self.state) = (self.begun, State::Settled);
    }

    pub fn resume(&mut self, loopback: Loopback) {
        self.state = State::Reading { loopback, first: self.begun };
    }
}
