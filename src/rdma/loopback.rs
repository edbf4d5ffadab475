//! QPs that are connected to themselves. A read of GPU memory through one pushes its NIC's earlier writes into the GPU.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::aux_qp::AuxQp;
use super::factory::QpFactory;
use super::fault::{Fault, PathFault};
use crate::control::message::{RemoteBlock, TrafficClass};
use crate::device::Nic;
use crate::error::{Error, Kind, Result, error};
use crate::observe::origin::at_this_host;
use crate::transfer::MAX_RAILS;
use crate::transfer::memory::Keys;
use crate::verbs::{Access, Address, Verb};

const DEPTH: u32 = 16;
/// A NIC whose port is down may never answer its own read.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_millis(50);
const BACKOFF: Duration = Duration::from_secs(5);

/// NICs that have just failed a final flush. The other connections that leave them do not each wait again.
#[derive(Default)]
pub struct FlushBackoff(Mutex<HashMap<usize, Instant>>);

impl FlushBackoff {
    fn contains(&self, nic: &Nic) -> bool {
        self.0.lock().get(&nic.index).is_some_and(|since| since.elapsed() < BACKOFF)
    }
}

/// A reading QP on each of an epoch's NICs. They are made on first use.
pub struct Loopback {
    readers: Vec<AuxQp>,
    factory: QpFactory,
    rails: Vec<(Arc<Nic>, Address)>,
}

impl Loopback {
    pub fn new(factory: QpFactory, rails: Vec<(Arc<Nic>, Address)>) -> Self {
        Self { readers: Vec::new(), factory, rails }
    }

    /// Another on the same NICs, which can be opened outside the comm's lock.
    pub fn unopened_copy(&self) -> Self {
        Self::new(self.factory.clone(), self.rails.clone())
    }

    /// Makes the QPs, which can block. It is a link fault if a NIC is no longer at its address.
    pub fn open(mut self) -> Result<Self, Fault> {
        let open = |rail: usize| {
            let (nic, address) = &self.rails[rail];
            // The port may have been down for just that moment.
            let again =
                |error: Error| if error.kind() == Kind::Remote { self.reader(rail) } else { Err(error) };
            match self.reader(rail).or_else(again).map_err(|error| error.context("cannot flush")) {
                Ok(reader) => Ok(reader),
                Err(error) if has_moved(nic, address) => {
                    Err(Fault::Path(PathFault { rail: Some(rail as u8), error }))
                }
                Err(error) => Err(Fault::Fatal(error)),
            }
        };
        self.readers = self.distinct_rails().map(open).collect::<Result<_, _>>()?;
        Ok(self)
    }

    /// 0 until it is opened.
    #[inline(always)]
    pub fn qp_count(&self) -> usize {
        self.readers.len()
    }

    /// Whether [`Self::read`] may be called.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        !self.readers.is_empty() && self.readers.iter().all(AuxQp::has_room)
    }

    /// Reads the byte at `address` through every NIC.
    #[inline(always)]
    pub fn read(&mut self, address: u64, keys: &Keys) -> Result<(), Fault> {
        for reader in &mut self.readers {
            reader.post(Verb::Read, RemoteBlock { address, key: keys[reader.rail() % MAX_RAILS] }, 1)?;
        }
        Ok(())
    }

    /// Takes in completions. Returns how many reads have finished on every NIC.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<u64, Fault> {
        let mut finished = if self.readers.is_empty() { 0 } else { u64::MAX };
        for reader in &mut self.readers {
            reader.poll()?;
            finished = finished.min(reader.completed());
        }
        Ok(finished)
    }

    /// Flushes all that these NICs wrote before a connection leaves them, since no later flush can. `samples` has an
    /// address in each GPU registration, with its keys.
    ///
    /// Where a NIC cannot do it any more, its QPs have at least been drained, and a recovery takes far longer than a
    /// write stays in flight on PCIe.
    pub fn final_flush(mut self, samples: &[(u64, Keys)], backoff: &FlushBackoff) {
        // They may be what failed.
        self.readers.clear();
        for rail in self.distinct_rails() {
            let nic = &self.rails[rail].0;
            if samples.is_empty() || backoff.contains(nic) {
                continue;
            }
            let bytes = samples.iter().map(|&(address, keys)| RemoteBlock { address, key: keys[rail] });
            if let Err(cause) = self.reader(rail).and_then(|reader| read_all(reader, bytes)) {
                backoff.0.lock().insert(nic.index, Instant::now());
                log::info!("no last flush through {}: {cause}", at_this_host(&nic.name));
            }
        }
    }

    fn reader(&self, rail: usize) -> Result<AuxQp> {
        let (nic, address) = &self.rails[rail];
        let address = &nic.loopback_address(address);
        let reader = AuxQp::new(&self.factory, nic, address, DEPTH, Access::REMOTE_READ)?.on_rail(rail as u8);
        reader.connect(
            &self.factory,
            &reader.info,
            self.factory.attrs(address.mtu, TrafficClass::default()),
        )?;
        Ok(reader)
    }

    /// The first rail on each NIC.
    fn distinct_rails(&self) -> impl Iterator<Item = usize> {
        let nic = |rail: usize| self.rails[rail].0.index;
        (0..self.rails.len()).filter(move |&rail| (0..rail).all(|earlier| nic(earlier) != nic(rail)))
    }
}

/// Reads each of `bytes`, and waits for all of them.
fn read_all(mut reader: AuxQp, mut bytes: impl Iterator<Item = RemoteBlock>) -> Result<()> {
    let deadline = Instant::now() + FINAL_FLUSH_TIMEOUT;
    loop {
        while reader.has_room()
            && let Some(byte) = bytes.next()
        {
            reader.post(Verb::Read, byte, 1).map_err(Fault::into_error)?;
        }
        if reader.is_idle() {
            return Ok(());
        }
        // Judged before the poll, so that a thread that was held up does not blame the NIC.
        let (is_late, completed) = (Instant::now() > deadline, reader.completed());
        reader.poll().map_err(Fault::into_error)?;
        if reader.completed() == completed {
            if is_late {
                return Err(error!(System, "it did not answer"));
            }
            std::thread::yield_now();
        }
    }
}

/// Asks the device itself, as the event may not have come yet. The port monitor learns of the change on its own.
fn has_moved(nic: &Nic, address: &Address) -> bool {
    nic.refresh();
    nic.address().ok().as_ref() != Some(address)
}
