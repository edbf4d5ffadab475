//! Carries out the steps of the agreement on epochs with real queue pairs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Session;
use super::Stage;
use super::pool::Share;
use crate::comm::{Comm, Loopback, ProgressMark};
use crate::control::message::{EpochParams, QpSetInfo, SessionMsg};
use crate::device::Nic;
use crate::error::{Error, Kind, Result, error};
use crate::observe::incidents;
use crate::path::Rail;
use crate::path::planner::TOO_FAR_FOR_GPU;
use crate::rdma::fault::LinkFault;
use crate::rdma::qp_set::QpSet;
use crate::rdma::setup::RetiredQps;
use crate::recovery::handshake::{End, EpochMsg, EpochMsgKind};
use crate::transfer::Delivered;
use crate::transfer::Role;
use crate::verbs::Address;

#[derive(Default)]
pub struct EpochResources {
    /// Lanes of earlier epochs that another thread is to destroy.
    spent: Vec<Arc<Mutex<Option<RetiredQps>>>>,
    /// The next epoch's wire, until it runs.
    built: Option<Built>,
    /// Of the epoch that runs, or ran last. `None` until one has.
    pub params: Option<EpochParams>,
    /// The rails of the epoch that was built last, whether or not it ran.
    pub attempted: Vec<Rail>,
    /// This end's NIC on each of them, and its revision then.
    revisions: Vec<(u8, u32)>,
    /// Why the last attempt to build failed.
    pub setback: Option<LinkFault>,
    pulse_at_resume: ProgressMark,
    /// Whether the epoch that was fenced last had moved anything.
    pub had_progress: bool,
}

struct Built {
    wire: QpSet,
    ours: QpSetInfo,
    rails: Vec<(Arc<Nic>, Address)>,
}

impl EpochResources {
    pub fn at<'a>(&'a mut self, session: &'a Session) -> AtWork<'a> {
        AtWork { works: self, session }
    }

    pub fn rails(&self) -> &[Rail] {
        self.params.as_ref().map_or(&[], |params| &params.rails)
    }

    /// When this returns, the lanes of earlier epochs are gone. That can take seconds on a dead link.
    pub fn destroy_spent_lanes(&mut self) {
        self.spent.drain(..).for_each(|spent| drop(spent.lock().take()));
    }

    /// A NIC under the wire that has gone down or changed its address.
    pub fn changed_nic(&self, session: &Session) -> Option<LinkFault> {
        let inventory = session.service.nics.inventory();
        self.revisions.iter().enumerate().find_map(|(rail, &(nic, revision))| {
            let state = inventory.get(nic).filter(|state| state.revision != revision)?;
            let error = match &state.address {
                Ok(address) => {
                    error!(AddressChanged, "the address of {} changed, and is now {address}", state.name)
                }
                Err(reason) => error!(PortDown, "{reason}"),
            };
            Some(LinkFault { rail: Some(rail as u8), error })
        })
    }
}

pub struct AtWork<'a> {
    works: &'a mut EpochResources,
    session: &'a Session,
}

impl AtWork<'_> {
    /// Makes this end's queue pairs and registers its memory for them. `None` leaves a setback.
    pub fn build(&mut self, params: EpochParams) -> Result<Option<QpSetInfo>> {
        if !params.layout.is_valid() || params.rails.len() != usize::from(params.layout.rails) {
            return Err(misfit());
        }
        self.works.attempted = params.rails.clone();
        let built = self.try_build(params);
        self.works.built = self.unless_setback(built)?;
        Ok(self.works.built.as_ref().map(|built| built.ours.clone()))
    }

    fn try_build(&mut self, params: EpochParams) -> Result<Built, (Option<u8>, Error)> {
        let session = self.session;
        let inventory = session.service.nics.inventory();
        let own =
            |rail: &Rail| if session.role == Role::Sender { rail.pair.sender } else { rail.pair.receiver };
        let mut rails = Vec::new();
        for (rail, nic) in params.rails.iter().map(own).enumerate() {
            rails.push(
                session.service.nics.usable(&inventory, nic).map_err(|error| (Some(rail as u8), error))?,
            );
        }
        let revision = |nic| Some((nic, inventory.get(nic)?.revision));
        self.works.revisions = params.rails.iter().map(own).filter_map(revision).collect();

        let (wire, ours) =
            QpSet::build(&session.factory(), session.role, &rails, params).map_err(|error| (None, error))?;
        let mut registry = session.registry.lock();
        let too_far = rails.iter().position(|(nic, _)| !session.may_hold_gpu_memory_on(nic));
        if let Some(rail) = too_far.filter(|_| registry.has_gpu_memory()) {
            return Err((Some(rail as u8), error!(GpuTooFar, "{TOO_FAR_FOR_GPU}")));
        }
        let nics = rails.iter().map(|(nic, _)| nic.clone()).collect();
        let keys =
            registry.move_to(nics, &session.device.members).map_err(|(rail, error)| (Some(rail), error))?;
        let rekey =
            |comm: &mut Comm| keys.into_iter().for_each(|(handle, keys)| comm.regions.set_keys(handle, keys));
        session.with_comm(rekey).map_err(|error| (None, error))?;
        Ok(Built { wire, ours, rails })
    }

    /// A new connection fails on anything but the network. One that has run tries another path instead.
    fn unless_setback<T>(&mut self, attempt: Result<T, (Option<u8>, Error)>) -> Result<Option<T>> {
        match attempt {
            Err((_, error)) if error.kind() != Kind::Remote && self.works.params.is_none() => Err(error),
            Err((rail, error)) => {
                self.works.setback = Some(LinkFault { rail, error });
                Ok(None)
            }
            Ok(done) => Ok(Some(done)),
        }
    }

    /// Fences the lanes and destroys them. Flushes go on working.
    pub fn destroy_lanes(&mut self) -> Result<Delivered> {
        self.stop_lanes(false)
    }

    /// Destroying a queue pair can take seconds on a dead link, so a recovery leaves that to another thread.
    fn stop_lanes(&mut self, is_recovery: bool) -> Result<Delivered> {
        let session = self.session;
        (self.works.built, self.works.setback) = (None, None);
        let (progress_mark, wire) = session.with_comm(|comm| (comm.progress_mark(), comm.take_qps()))?;
        let Some(wire) = wire else { return session.with_comm(|comm| comm.delivered()) };
        self.works.had_progress = progress_mark != self.works.pulse_at_resume;
        let (unseen, mut stopped) = wire.stop();
        // Replaying would hide it. A session that ends has its cause already.
        let fatal = stopped.fatal.take().filter(|_| is_recovery);
        let mut fenced = Ok(());
        if is_recovery && stopped.is_drained {
            let spent = Arc::new(Mutex::new(Some(stopped)));
            self.works.spent.retain(|earlier| Arc::strong_count(earlier) > 1);
            self.works.spent.push(spent.clone());
            let me = session.me.clone();
            let charge = move |leaks: &_| me.upgrade().iter().for_each(|session| session.count(leaks));
            session
                .service
                .probers
                .submit(Share::RetiredQps, || incidents::during(move || *spent.lock() = None, charge));
        } else {
            fenced = stopped.destroy(|nic| session.service.nics.is_lost(nic));
            if let Err(error) = &fenced {
                session.status.lock().failed_fence = Some(error.clone());
            }
        }
        let delivered = session.with_comm(|comm| {
            comm.absorb(&unseen);
            comm.delivered()
        });
        fenced.and(fatal.map_or(delivered, Err))
    }
}

impl End for AtWork<'_> {
    type QpSetInfo = QpSetInfo;

    fn fence(&mut self) -> Result<Delivered> {
        let delivered = self.stop_lanes(true)?;
        // Held so that no buffer is deregistered while it is read.
        let _registry = self.session.registry.lock();
        let (loopback, samples) =
            self.session.with_comm(|comm| (comm.take_loopback(), comm.gpu_samples()))?;
        loopback
            .into_iter()
            .for_each(|loopback| loopback.final_flush(&samples, &self.session.service.flush_backoff));
        self.session.with_comm(Comm::settle_flushes)?;
        Ok(delivered)
    }

    fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        self.session.with_comm(|comm| comm.settle(theirs))?
    }

    fn connect(&mut self, theirs: QpSetInfo) -> Result<Option<QpSetInfo>> {
        // A setback has left nothing to connect.
        let Some(mut built) = self.works.built.take() else { return Ok(None) };
        if built.ours.params != theirs.params || built.ours.qps.len() != theirs.qps.len() {
            return Err(misfit());
        }
        let connected =
            built.wire.connect(&self.session.factory(), self.session.role, &mut built.ours, &theirs);
        self.works.built =
            self.unless_setback(connected.map_err(|(rail, error)| (Some(rail), error)))?.map(|()| built);
        Ok(self.works.built.as_ref().map(|built| built.ours.clone()))
    }

    fn resume(&mut self) {
        let Some(Built { wire, ours, rails }) = self.works.built.take() else { return };
        let session = self.session;
        let flushes = session.role == Role::Receiver && !session.service.config.gdr_flush_disable;
        let flushes_itself = flushes && rails.iter().any(|(nic, _)| !session.is_near(nic));
        let loopback = flushes.then(|| Loopback::new(session.factory(), rails));
        session.book_comm();
        let resumed = session.with_comm(|comm| {
            let arrived = comm.progress_mark().arrived;
            comm.resume(wire, ours.params.layout, loopback, flushes_itself);
            ProgressMark { acknowledged: 0, arrived }
        });
        (self.works.pulse_at_resume, self.works.params) = (resumed.unwrap_or_default(), Some(ours.params));
    }

    fn send(&mut self, step: EpochMsg<QpSetInfo>) {
        // A new connection's claim follows at once, and the receiver can do nothing before it.
        if step.kind == EpochMsgKind::Go && self.session.status.lock().stage != Stage::Open {
            return self.session.send_with_next(SessionMsg::Epoch(step));
        }
        self.session.send(SessionMsg::Epoch(step));
    }
}

fn misfit() -> Error {
    error!(
        ProtocolViolation,
        "the peer broke the protocol with queue pairs that do not fit its terms; check that both ends run the same release of Keel"
    )
}
