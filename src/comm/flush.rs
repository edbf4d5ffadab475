//! `iflush`: makes received bytes visible to the GPU, by reading one of them back through every NIC that writes.

use std::collections::VecDeque;

use super::faults::Faults;
use super::request::{BufferDesc, bad_count, bad_size, stale_request};
use crate::error::{Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};
use crate::rdma::fault::Fault;
use crate::rdma::loopback::{Loopback, ReadError, Readers};
use crate::transfer::memory::{Buffer, Region, Regions};
use crate::transfer::receiver::Receive;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// `NCCL_NET_MAX_REQUESTS`. A flush cannot be declined, so more than these do allocate.
const RESERVED_FLUSHES: usize = 32;

#[derive(Default)]
struct Flush {
    number: u64,
    /// The byte that it reads.
    address: u64,
    region: u32,
}

/// `Readers` are never dropped here, since that can block. Failed ones are kept until the session takes them.
enum State {
    /// Everything written so far has been flushed, and nothing is being written.
    Settled,
    /// Flushes wait for the session to open readers.
    Unopened {
        failed: Option<Box<Readers>>,
    },
    Reading(Box<Readers>),
    /// Flushes wait for the final flush, or for the comm's failure.
    Stopped {
        failed: Option<Box<Readers>>,
    },
}

/// A comm's flushes. They finish in the order in which they began.
pub struct Flusher {
    state: State,
    requests: Slab<Flush>,
    unposted: VecDeque<Buffer>,
    begun: u64,
    finished: u64,
    /// The number of the readers' first flush.
    first: u64,
    /// How many shared QPs in a row have failed under it before a flush finished.
    losses: u8,
    /// The session has been woken to open the readers.
    has_asked: bool,
    /// That of the epoch which runs, or ran last.
    loopback: Option<Loopback>,
}

impl Flusher {
    pub fn new(slot: usize) -> Self {
        Self {
            state: State::Settled,
            requests: Slab::growing(Handle::first(Kind::Flush, slot)),
            unposted: VecDeque::new(),
            begun: 0,
            finished: 0,
            first: 0,
            losses: 0,
            has_asked: false,
            loopback: None,
        }
    }

    /// Allocates what `iflush` will need. Most comms never flush, so this waits for their first GPU memory.
    pub fn reserve(&mut self) {
        self.requests.reserve(RESERVED_FLUSHES);
        self.unposted.reserve_exact(RESERVED_FLUSHES.saturating_sub(self.unposted.len()));
    }

    /// Flushes the last buffer that is on the GPU and not empty. A null handle means that there is nothing to wait for.
    #[inline(always)]
    pub fn iflush(
        &mut self,
        regions: &Regions,
        faults: &mut Faults,
        count: usize,
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Result<Handle> {
        // One byte is read. NCCL 2.20 to 2.23 pass a size that may run past the registration's end.
        let single = (count == 1).then(|| desc(0)).filter(|only| (1..=MAX_MESSAGE).contains(&only.len));
        match single.and_then(|only| regions.find(only.memory, only.address, 1)) {
            Some(found) if found.1.on_gpu => self.begin(regions, faults, found),
            _ => self.iflush_any(regions, faults, count, desc),
        }
    }

    #[inline(never)]
    fn iflush_any(
        &mut self,
        regions: &Regions,
        faults: &mut Faults,
        count: usize,
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Result<Handle> {
        if count > MAX_GROUP {
            return Err(bad_count("iflush", count));
        }
        let mut last_on_gpu = None;
        for BufferDesc { address, len, memory, .. } in (0..count).map(desc) {
            if len > MAX_MESSAGE {
                return Err(bad_size(len));
            }
            let (buffer, region) = regions.check(memory, address, len.min(1) as u32)?;
            if region.on_gpu && len > 0 {
                last_on_gpu = Some((buffer, region));
            }
        }
        last_on_gpu.map_or(Ok(Handle::NULL), |found| self.begin(regions, faults, found))
    }

    /// A null handle means that there is nothing to wait for.
    #[inline(always)]
    fn begin(
        &mut self,
        regions: &Regions,
        faults: &mut Faults,
        (buffer, region): (Buffer, &Region),
    ) -> Result<Handle> {
        if matches!(self.state, State::Settled) {
            return Ok(Handle::NULL);
        }
        let (handle, flush) =
            self.requests.claim().ok_or_else(|| error!(Internal, "a million flushes are open"))?;
        *flush = Flush { number: self.begun, address: buffer.address, region: buffer.region };
        self.begun += 1;
        let is_posted = match &mut self.state {
            State::Reading(readers) => self.unposted.is_empty() && readers.read(buffer.address, &region.keys),
            _ => false,
        };
        if !is_posted {
            self.enqueue(regions, faults, buffer.address, buffer.region);
        }
        Ok(handle)
    }

    #[cold]
    #[inline(never)]
    fn enqueue(&mut self, regions: &Regions, faults: &mut Faults, address: u64, region: u32) {
        self.unposted.push_back(Buffer { address, len: 1, region });
        self.advance(regions, faults);
    }

    /// Whether the flush has finished. If so it is released.
    #[inline(always)]
    pub fn test(&mut self, regions: &Regions, faults: &mut Faults, handle: Handle) -> Result<bool> {
        let number = self.requests.get(handle).ok_or_else(|| stale_request(handle))?.number;
        if number >= self.finished {
            self.advance(regions, faults);
        }
        if number < self.finished {
            return Ok(self.requests.release(handle));
        }
        // What a peer sent before it left can still be flushed.
        if matches!(self.state, State::Stopped { .. }) {
            faults.check()?;
        }
        Ok(false)
    }

    /// Begins or tests Keel's own flush of a delivered receive. Returns whether the GPU can see its bytes.
    #[cold]
    #[inline(never)]
    pub fn flush_receive(
        &mut self,
        regions: &Regions,
        faults: &mut Faults,
        receive: &mut Receive,
    ) -> Result<bool> {
        let mut filled =
            receive.targets().iter().filter(|target| target.size > 0).map(|target| target.buffer);
        if receive.flush.is_null()
            && let Some(buffer) = filled.rfind(|buffer| regions.is_on_gpu(buffer))
        {
            receive.flush = self.begin(regions, faults, (buffer, regions.of(&buffer)))?;
        }
        if receive.flush.is_null() { Ok(true) } else { self.test(regions, faults, receive.flush) }
    }

    /// Takes in completions, and posts what waited for its turn.
    #[inline(always)]
    pub fn advance(&mut self, regions: &Regions, faults: &mut Faults) {
        let State::Reading(readers) = &mut self.state else { return self.ask_for_readers(faults) };
        let Some(finished) = readers.poll() else { return self.on_failure(faults) };
        self.finished = self.first + finished;
        if !self.unposted.is_empty() {
            self.post_queued(regions);
        }
    }

    #[cold]
    #[inline(never)]
    fn post_queued(&mut self, regions: &Regions) {
        while let State::Reading(readers) = &mut self.state
            && let Some(buffer) = self.unposted.front()
            && readers.read(buffer.address, &regions.of(buffer).keys)
        {
            self.unposted.pop_front();
        }
    }

    #[cold]
    #[inline(never)]
    fn ask_for_readers(&mut self, faults: &mut Faults) {
        if self.awaits_readers() && !std::mem::replace(&mut self.has_asked, true) {
            faults.wake_session();
        }
    }

    /// A QP under the readers has failed.
    #[cold]
    #[inline(never)]
    fn on_failure(&mut self, faults: &mut Faults) {
        let Some(mut readers) = self.take_readers() else { return };
        let error = readers.error();
        self.finished = self.first + readers.finished();
        match error {
            ReadError::Lost => {
                self.losses = if self.finished > self.first { 1 } else { self.losses + 1 };
                self.state = State::Unopened { failed: Some(readers) };
                self.ask_for_readers(faults);
            }
            ReadError::Fault(fault) => {
                self.state = State::Stopped { failed: Some(readers) };
                faults.note(fault);
            }
        }
    }

    /// The loopback QPs that it reads through.
    pub fn qp_count(&self) -> usize {
        if let State::Reading(readers) = &self.state { readers.count() } else { 0 }
    }

    pub fn is_busy(&self) -> bool {
        self.finished < self.begun
    }

    pub fn may_read(&self, region: usize) -> bool {
        self.unfinished().any(|flush| flush.region as usize == region)
    }

    fn unfinished(&self) -> impl Iterator<Item = &Flush> {
        self.requests.iter().map(|(_, flush)| flush).filter(|flush| flush.number >= self.finished)
    }

    fn awaits_readers(&self) -> bool {
        self.is_busy() && matches!(self.state, State::Unopened { .. })
    }
}

/// The session's part. It drops what these return outside the comm's lock.
impl Flusher {
    pub fn has_flushed(&self) -> bool {
        self.begun > 0
    }

    /// Starts an epoch, with readers if they are open already. With no loopback it makes no flushes. Returns that of the
    /// last epoch.
    pub fn resume(&mut self, loopback: Option<Loopback>, readers: Option<Box<Readers>>) -> Option<Loopback> {
        debug_assert!(matches!(self.state, State::Settled));
        if loopback.is_some() {
            self.state = readers.map_or(State::Unopened { failed: None }, State::Reading);
        }
        (self.first, self.losses) = (self.begun, 0);
        std::mem::replace(&mut self.loopback, loopback)
    }

    /// If a flush waits for readers, the arguments of [`Loopback::open`].
    pub fn unopened(&self) -> Option<(Loopback, u8)> {
        self.loopback
            .as_ref()
            .filter(|_| self.awaits_readers())
            .map(|loopback| (loopback.clone(), self.losses))
    }

    /// Takes the outcome of opening readers, and queues every unfinished flush for them. Returns the readers that are
    /// not wanted any more.
    pub(super) fn install(
        &mut self,
        faults: &mut Faults,
        opened: Result<Box<Readers>, Fault>,
    ) -> Option<Box<Readers>> {
        self.has_asked = false;
        let State::Unopened { failed } = &mut self.state else { return opened.ok() };
        let failed = failed.take();
        match opened {
            Ok(readers) => (self.state, self.first) = (State::Reading(readers), self.finished),
            Err(fault) => {
                self.state = State::Stopped { failed: None };
                faults.note(fault);
            }
        }
        let mut again: Vec<_> =
            self.unfinished().map(|flush| (flush.number, flush.address, flush.region)).collect();
        again.sort_unstable();
        self.unposted.clear();
        self.unposted.extend(again.into_iter().map(|(_, address, region)| Buffer {
            address,
            len: 1,
            region,
        }));
        failed
    }

    /// The loopback, unless all that its NICs wrote has been flushed.
    pub fn unsettled(&self) -> Option<Loopback> {
        self.loopback.clone().filter(|_| !matches!(self.state, State::Settled))
    }

    /// Gives up the readers. Flushes wait from now until [`Self::settle`].
    pub fn take_readers(&mut self) -> Option<Box<Readers>> {
        self.has_asked = false;
        match std::mem::replace(&mut self.state, State::Stopped { failed: None }) {
            State::Settled => None,
            State::Reading(readers) => Some(readers),
            State::Unopened { failed } | State::Stopped { failed } => failed,
        }
    }

    /// Finishes every open flush, once the final flush has covered them.
    pub fn settle(&mut self) {
        self.unposted.clear();
        (self.finished, self.state) = (self.begun, State::Settled);
    }
}
