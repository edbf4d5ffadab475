//! `iflush`: makes received bytes visible to the GPU, by reading one of them back through every NIC that writes.

use std::collections::VecDeque;

use super::faults::Faults;
use super::request::{BufferDesc, bad_count, bad_size, stale_request};
use crate::error::{Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};
use crate::rdma::fault::Fault;
use crate::rdma::loopback::Loopback;
use crate::transfer::memory::{Buffer, Region, Regions};
use crate::transfer::receiver::Receive;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// `NCCL_NET_MAX_REQUESTS`. A flush cannot be declined, so more than these do allocate.
const RESERVED_FLUSHES: usize = 32;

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
    /// The session has the loopback, or it has failed.
    Waiting,
}

/// A comm's flushes. They finish in the order in which they began.
pub struct Flusher {
    requests: Slab<Flush>,
    unposted: VecDeque<Buffer>,
    begun: u64,
    finished: u64,
    state: State,
    /// A failed loopback, kept so that the session can make its final flush.
    broken: Option<Box<Loopback>>,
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
        *flush = Flush { number: self.begun, region: buffer.region };
        self.begun += 1;
        match &mut self.state {
            State::Reading { loopback, .. } if self.unposted.is_empty() && loopback.has_room() => {
                if let Err(fault) = loopback.read(buffer.address, &region.keys) {
                    self.on_fault(faults, fault);
                }
            }
            _ => self.enqueue(regions, faults, buffer.address, buffer.region),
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
        if !matches!(self.state, State::Reading { .. }) {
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

    /// Takes in completions, and posts what waited for room.
    #[inline(always)]
    pub fn advance(&mut self, regions: &Regions, faults: &mut Faults) {
        let State::Reading { loopback, first } = &mut self.state else { return };
        match loopback.poll() {
            Ok(finished) => self.finished = *first + finished,
            Err(fault) => return self.on_fault(faults, fault),
        }
        if !self.unposted.is_empty() {
            self.post_queued(regions, faults);
        }
    }

    #[cold]
    #[inline(never)]
    fn post_queued(&mut self, regions: &Regions, faults: &mut Faults) {
        faults.wakes_session |= self.unopened().is_some();
        while let State::Reading { loopback, .. } = &mut self.state
            && loopback.has_room()
            && let Some(buffer) = self.unposted.pop_front()
        {
            if let Err(fault) = loopback.read(buffer.address, &regions.of(&buffer).keys) {
                self.on_fault(faults, fault);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn on_fault(&mut self, faults: &mut Faults, fault: Fault) {
        self.broken = self.take_loopback().map(Box::new);
        faults.note(fault);
    }

    pub fn qp_count(&self) -> usize {
        if let State::Reading { loopback, .. } = &self.state { loopback.qp_count() } else { 0 }
    }

    /// The loopback, if a flush waits for the session to open it.
    pub fn unopened(&self) -> Option<&Loopback> {
        match &self.state {
            State::Reading { loopback, .. } if self.is_busy() && loopback.qp_count() == 0 => Some(loopback),
            _ => None,
        }
    }

    /// Takes the outcome of opening the loopback. Hands it back if no flush waits for it any more.
    pub fn install(&mut self, faults: &mut Faults, opened: Result<Loopback, Fault>) -> Option<Loopback> {
        match (opened, &mut self.state) {
            (Ok(opened), State::Reading { loopback, .. }) => *loopback = opened,
            (Err(fault), State::Reading { .. }) => self.on_fault(faults, fault),
            (opened, _) => return opened.ok(),
        }
        None
    }

    pub fn is_busy(&self) -> bool {
        self.finished < self.begun
    }

    pub fn may_read(&self, region: usize) -> bool {
        self.requests
            .iter()
            .any(|(_, flush)| flush.number >= self.finished && flush.region as usize == region)
    }

    /// Gives up the loopback. Flushes wait from now until [`Self::settle`].
    pub fn take_loopback(&mut self) -> Option<Loopback> {
        match std::mem::replace(&mut self.state, State::Waiting) {
            State::Reading { loopback, .. } => Some(loopback),
            _ => self.broken.take().map(|loopback| *loopback),
        }
    }

    /// Finishes every open flush, once the final flush has covered them.
    pub fn settle(&mut self) {
        self.unposted.clear();
        (self.finished, self.state) = (self.begun, State::Settled);
    }

    pub fn resume(&mut self, loopback: Loopback) {
        self.state = State::Reading { loopback, first: self.begun };
    }
}
