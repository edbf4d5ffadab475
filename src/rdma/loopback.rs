//! A comm's way to flush. A read of GPU memory through a loopback QP pushes that NIC's earlier writes into the GPU.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::factory::QpFactory;
use super::fault::{Fault, PathFault};
use super::loopback_qp::LoopbackQp;
pub use super::loopback_reader::ReadError;
use super::loopback_reader::Reader;
use super::one_or_many::OneOrMany;
use crate::control::message::RemoteBlock;
use crate::device::Nic;
use crate::error::{Error, Kind, Result};
use crate::observe::origin::at_this_host;
use crate::transfer::Role;
use crate::transfer::memory::Keys;
use crate::verbs::{Address, Association};

/// After this many shared QPs in a row have failed under it, a comm takes one of its own. There any fault is its own,
/// so a comm that breaks QPs is found even if no completion names it, and the others get past it.
const MAX_LOSSES: u8 = 2;
const BACKOFF: Duration = Duration::from_secs(5);

/// What the receivers on each NIC share, by the NIC's index. Only they keep it alive.
#[derive(Default)]
pub struct LoopbackTable(Mutex<HashMap<usize, (PortState, Weak<SharedQp>)>>);

/// A port's address and revision. A QP from before a change may have fallen silent, so later epochs share another.
type PortState = (Address, u32);

impl LoopbackTable {
    /// The loopback of an epoch on `rails`. It makes no verbs call.
    pub fn loopback(
        &self,
        factory: &QpFactory,
        rails: &[(Arc<Nic>, Address)],
        revision: impl Fn(&Nic) -> u32,
    ) -> Loopback {
        let mut nics: Vec<(u8, Arc<SharedQp>)> = Vec::with_capacity(rails.len());
        for ((nic, address), rail) in rails.iter().zip(0..) {
            if nics.iter().all(|(_, shared)| shared.nic.index != nic.index) {
                nics.push((rail, self.shared(factory, nic, (address.clone(), revision(nic)))));
            }
        }
        Loopback(nics)
    }

    fn shared(&self, factory: &QpFactory, nic: &Arc<Nic>, port: PortState) -> Arc<SharedQp> {
        let mut table = self.0.lock();
        let known = table.get(&nic.index).filter(|(known, _)| *known == port);
        known.and_then(|(_, shared)| shared.upgrade()).unwrap_or_else(|| {
            let shared = Arc::new(SharedQp {
                factory: factory.clone(),
                nic: nic.clone(),
                association: nic.context.association(),
                address: port.0.clone(),
                current: Mutex::default(),
                failed_at: Mutex::default(),
            });
            table.insert(nic.index, (port, Arc::downgrade(&shared)));
            shared
        })
    }
}

/// A NIC's loopback QP. It is made on first use, replaced after a failure, and destroyed with the last receiver.
struct SharedQp {
    factory: QpFactory,
    nic: Arc<Nic>,
    /// That of its users' keys, which mean nothing to a device that has been reset since.
    association: Arc<Association>,
    address: Address,
    current: Mutex<Option<Arc<LoopbackQp>>>,
    /// When a final flush last failed. The other connections that leave the NIC do not each wait again.
    failed_at: Mutex<Option<Instant>>,
}

impl SharedQp {
    fn reader(&self, rail: u8, losses: u8) -> Result<Reader> {
        let is_shared = losses < MAX_LOSSES;
        Ok(Reader::new(if is_shared { self.get()? } else { self.create()? }, rail, is_shared))
    }

    fn get(&self) -> Result<Arc<LoopbackQp>> {
        let working = |qp: &Option<Arc<LoopbackQp>>| qp.as_ref().filter(|qp| qp.failure().is_none()).cloned();
        if let Some(qp) = working(&self.current.lock()) {
            return Ok(qp);
        }
        // No QP is created or destroyed under the lock. The loser of a race drops its own.
        let created = self.create()?;
        let mut current = self.current.lock();
        let (qp, surplus) = match working(&current) {
            Some(winner) => (winner, Some(created)),
            None => (created.clone(), current.replace(created)),
        };
        drop(current);
        drop(surplus);
        Ok(qp)
    }

    fn create(&self) -> Result<Arc<LoopbackQp>> {
        let created = LoopbackQp::new(&self.factory, &self.nic, &self.address);
        if self.association.is_lost() { Err(self.association.loss()) } else { created }
    }

    /// Asks the device itself, as the event may not have come yet. The port monitor learns of the change on its own.
    fn has_moved(&self) -> bool {
        self.nic.refresh();
        self.association.is_lost() || !self.nic.addresses().is_ok_and(|all| all.contains(&self.address))
    }

    fn read_all(&self, rail: u8, samples: &[(u64, Keys)], sink: Option<RemoteBlock>) -> Result<(), Fault> {
        let mut losses = 0;
        loop {
            let reader = self.reader(rail, losses);
            match reader
                .map_err(|error| Fault::Path(PathFault { rail: None, error }))?
                .read_all(samples, sink)
            {
                Ok(()) => return Ok(()),
                // The QP that was there may be what failed, or its address may be gone.
                Err(ReadError::Fault(Fault::Path(_))) if losses == 0 => losses += 1,
                Err(ReadError::Lost) => losses += 1,
                Err(ReadError::Fault(fault)) => return Err(fault),
            }
        }
    }
}

/// The NICs of an epoch, each with its first rail. Dropping it can block.
#[derive(Clone)]
pub struct Loopback(Vec<(u8, Arc<SharedQp>)>);

impl Loopback {
    /// Makes any QP that is missing, which can block. `losses` counts the [`ReadError::Lost`] in a row.
    ///
    /// A failure is a path fault if a NIC is no longer at its address, or has just lost a QP.
    pub fn open(&self, losses: u8) -> Result<Box<Readers>, Fault> {
        let open = |&(rail, ref shared): &(u8, Arc<SharedQp>)| {
            let reader = || shared.reader(rail, losses);
            // The port may have been down for just that moment.
            let again = |error: Error| if error.kind() == Kind::Remote { reader() } else { Err(error) };
            reader().or_else(again).map_err(|error| match error.context("cannot flush") {
                error if losses > 0 || shared.has_moved() => {
                    Fault::Path(PathFault { rail: Some(rail), error })
                }
                error => Fault::Fatal(error),
            })
        };
        Ok(Box::new(Readers(OneOrMany::new(self.0.iter().map(open).collect::<Result<_, _>>()?))))
    }

    /// Keeps the NICs that are `wanted`.
    pub fn only(mut self, wanted: impl Fn(&Nic) -> bool) -> Self {
        self.0.retain(|(_, shared)| wanted(&shared.nic));
        self
    }

    /// Has each NIC read each of `samples`, whose keys are those of an end with this role. It can block.
    ///
    /// Returns the first NIC that could not, with its rail. The fault is fatal if the NIC refused a read.
    pub fn check_reach(&self, role: Role, samples: &[(u64, Keys)]) -> Result<(), (u8, Arc<Nic>, Fault)> {
        for (rail, shared) in self.0.iter().filter(|_| !samples.is_empty()) {
            let failed = |fault| (*rail, shared.nic.clone(), fault);
            // A sender's memory is open to no remote access.
            let page = (role == Role::Sender).then(|| shared.nic.empty_write_target()).transpose();
            let page = page.map_err(|error| failed(Fault::Path(PathFault { rail: None, error })))?;
            let sink =
                page.as_ref().map(|page| RemoteBlock { address: page.addr() as u64, key: page.mr().rkey() });
            shared.read_all(*rail, samples, sink).map_err(failed)?;
        }
        Ok(())
    }

    /// Drops it without blocking. Returns the QPs that nobody else uses, which are destroyed as the result is dropped.
    pub fn release(self) -> Option<Box<dyn Send>> {
        let unused =
            self.0.into_iter().filter_map(|(_, shared)| Arc::into_inner(shared)?.current.into_inner());
        let unused: Vec<_> = unused.collect();
        (!unused.is_empty()).then(|| Box::new(unused) as _)
    }

    /// Flushes all that these NICs wrote before a connection leaves them, since no later flush can. `samples` has an
    /// address in each GPU registration, with its keys.
    ///
    /// Where a NIC cannot do it any more, its QPs have at least been drained, and a recovery takes far longer than a
    /// write stays in flight on PCIe.
    pub fn final_flush(&self, samples: &[(u64, Keys)]) {
        for (rail, shared) in &self.0 {
            if samples.is_empty() || shared.failed_at.lock().is_some_and(|time| time.elapsed() < BACKOFF) {
                continue;
            }
            let Err(fault) = shared.read_all(*rail, samples, None) else { continue };
            // A bad key says nothing of the NIC.
            if matches!(fault, Fault::Path(_)) {
                *shared.failed_at.lock() = Some(Instant::now());
            }
            log::info!("no last flush through {}: {}", at_this_host(&shared.nic.name), fault.into_error());
        }
    }
}

/// A comm's reader on each of its NICs. A flush is one read on each. Dropping them can block.
pub struct Readers(OneOrMany<Reader>);

impl Readers {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Reads the byte at `address` through every NIC. If that returns false, the next call must be for the same byte.
    #[inline(always)]
    pub fn read(&mut self, address: u64, keys: &Keys) -> bool {
        let OneOrMany::One(only) = &mut self.0 else { return self.read_on_each(address, keys) };
        only.read(address, keys)
    }

    #[inline(never)]
    fn read_on_each(&mut self, address: u64, keys: &Keys) -> bool {
        let posted = self.0.iter().map(Reader::posted).fold(u64::MAX, u64::min);
        let behind = self.0.iter_mut().filter(|reader| reader.posted() == posted);
        behind.fold(true, |all, reader| reader.read(address, keys) & all)
    }

    /// Takes in completions, and returns [`Self::finished`]. After `None`, ask [`Self::error`].
    #[inline(always)]
    pub fn poll(&mut self) -> Option<u64> {
        let OneOrMany::One(only) = &mut self.0 else { return self.poll_each() };
        only.poll().ok()?;
        Some(only.completed())
    }

    #[inline(never)]
    fn poll_each(&mut self) -> Option<u64> {
        self.0.iter_mut().try_for_each(Reader::poll).ok()?;
        Some(self.finished())
    }

    /// How many flushes have completed on every NIC.
    pub fn finished(&self) -> u64 {
        self.0.iter().map(Reader::completed).fold(u64::MAX, u64::min)
    }

    /// What the failure of a QP means to this comm.
    pub fn error(&mut self) -> ReadError {
        let errors = self.0.iter_mut().filter_map(Reader::error);
        errors
            .reduce(|first, next| if matches!(first, ReadError::Lost) { next } else { first })
            .unwrap_or(ReadError::Lost)
    }
}
