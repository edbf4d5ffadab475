//! A session's data QPs from one epoch to the next: it creates, connects, hands over, fences and destroys them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::nics::Nics;
use super::pool::Share;
use super::{Session, flush, memory};
use crate::comm::ProgressMark;
use crate::control::message::{EpochParams, QpSetInfo};
use crate::device::Nic;
use crate::error::{Error, Result, error};
use crate::observe::counters::Counters;
use crate::observe::thread_counters;
use crate::rdma::cq_cache::CqCache;
use crate::rdma::factory::QpFactory;
use crate::rdma::fault::PathFault;
use crate::rdma::qp_set::QpSet;
use crate::rdma::setup::RetiredQps;
use crate::recovery::Event;
use crate::transfer::Delivered;
use crate::verbs::Address;

pub struct EpochResources {
    factory: QpFactory,
    nics: Arc<Nics>,
    cqs: CqCache,
    /// The next epoch's QPs, until they run.
    next: Option<NextEpoch>,
    /// QPs of earlier epochs that another thread is to destroy.
    retired: Vec<Arc<Mutex<Option<Retired>>>>,
    /// Of the epoch that runs, or ran last. `None` until one has.
    progress_at_resume: Option<ProgressMark>,
}

/// Data QPs or loopback QPs, which are destroyed as it is dropped.
type Retired = Box<dyn Send>;

struct NextEpoch {
    qps: QpSet,
    ours: QpSetInfo,
    /// This end's NIC on each rail.
    rails: Vec<(Arc<Nic>, Address)>,
}

impl EpochResources {
    pub fn new(factory: QpFactory, nics: &Arc<Nics>) -> Self {
        Self {
            factory,
            nics: nics.clone(),
            cqs: CqCache::default(),
            next: None,
            retired: Vec::new(),
            progress_at_resume: None,
        }
    }

    pub fn create(
        &mut self,
        session: &Session,
        params: EpochParams,
        nics: Vec<(u8, Address)>,
    ) -> Result<Event> {
        if !params.layout.is_valid() || params.rails.len() != usize::from(params.layout.rails) {
            return Err(mismatch());
        }
        let rails: Vec<_> =
            nics.into_iter().map(|(nic, address)| (self.nics.get(nic).clone(), address)).collect();
        let created = QpSet::build(&self.factory, &mut self.cqs, session.role, &rails, params)
            .inspect_err(|_| self.cqs.clear())
            .map_err(|error| PathFault { rail: None, error })
            .and_then(|(qps, ours)| {
                memory::move_to(session, rails.iter().map(|(nic, _)| nic.clone()).collect())?;
                Ok(self.next.insert(NextEpoch { qps, ours, rails }).ours.clone())
            });
        self.cqs.keep_only(&session.device.members);
        Ok(Event::QpsCreated(created))
    }

    pub fn connect(&mut self, session: &Session, theirs: &QpSetInfo) -> Result<Event> {
        let fits = |next: &&mut NextEpoch| {
            next.ours.params == theirs.params
                && next.ours.qps.len() == theirs.qps.len()
                && next.ours.empty_targets.len() == theirs.empty_targets.len()
        };
        let NextEpoch { qps, ours, .. } = self.next.as_mut().filter(fits).ok_or_else(mismatch)?;
        Ok(Event::QpsConnected(match qps.connect(&self.factory, session.role, ours, theirs) {
            Ok(()) => Ok(ours.clone()),
            Err((rail, error)) => Err(PathFault { rail: Some(rail), error }),
        }))
    }

    pub fn resume(&mut self, session: &Session) {
        let Some(NextEpoch { qps, ours, rails }) = self.next.take() else { return };
        let (flushes_itself, unused) = flush::resume(session, &self.nics, &self.factory, &rails);
        if let Some(unused) = unused {
            self.destroy_later(session, unused);
        }
        session.collect_counters();
        if self.progress_at_resume.is_some() {
            // Against the NICs that it leaves.
            session.count(session.nics(), &Counters { recoveries: 1, ..Counters::default() });
        }
        let progress = session.with_comm(|comm| {
            let arrived = comm.progress_mark().arrived;
            comm.resume(qps, ours.params.layout, flushes_itself);
            ProgressMark { acknowledged: 0, arrived }
        });
        self.progress_at_resume = Some(progress.unwrap_or_default());
    }

    /// Stops the QPs for a recovery, and flushes what their NICs wrote to the GPU.
    pub fn fence(&mut self, session: &Session) -> Result<Event> {
        let (progress, qps) = self.take_qps(session)?;
        let made_progress = qps.is_some() && Some(progress) != self.progress_at_resume;
        if let Some(qps) = qps {
            let (unseen, mut retired) = qps.stop();
            // Replaying would hide it.
            let fatal = retired.fatal.take();
            let stopped = if retired.is_drained {
                self.destroy_later(session, Box::new(retired));
                Ok(())
            } else {
                self.cqs.clear();
                self.destroy_now(session, retired)
            };
            session.with_comm(|comm| comm.absorb(&unseen))?;
            stopped.and(fatal.map_or(Ok(()), Err))?;
        }
        let delivered = session.with_comm(|comm| comm.delivered())?;
        flush::final_flush(session)?;
        Ok(Event::Fenced { delivered, made_progress })
    }

    /// Stops the QPs of a session that ends, and destroys them. Flushes go on working.
    pub fn destroy_qps(&mut self, session: &Session) -> Result<Delivered> {
        self.cqs.clear();
        if let (_, Some(qps)) = self.take_qps(session)? {
            let (unseen, retired) = qps.stop();
            let destroyed = self.destroy_now(session, retired);
            session.with_comm(|comm| comm.absorb(&unseen))?;
            destroyed?;
        }
        session.with_comm(|comm| comm.delivered())
    }

    /// When this returns, the QPs of earlier epochs are gone.
    pub fn destroy_retired_qps(&mut self) {
        for retired in self.retired.drain(..) {
            *retired.lock() = None;
        }
    }

    fn take_qps(&mut self, session: &Session) -> Result<(ProgressMark, Option<QpSet>)> {
        self.next = None;
        session.with_comm(|comm| (comm.progress_mark(), comm.take_qps()))
    }

    fn destroy_now(&self, session: &Session, retired: RetiredQps) -> Result<()> {
        let destroyed = retired.destroy(|nic| self.nics.ports.is_lost(nic));
        destroyed.inspect_err(|error| session.status.lock().failed_fence = Some(error.clone()))
    }

    /// Destroying a QP can take seconds on a dead link, so a recovery leaves drained ones to another thread.
    fn destroy_later(&mut self, session: &Session, retired: Retired) {
        let (retired, me) = (Arc::new(Mutex::new(Some(retired))), session.me.clone());
        self.retired.retain(|earlier| Arc::strong_count(earlier) > 1);
        self.retired.push(retired.clone());
        let count = move |leaks: &_| {
            if let Some(session) = me.upgrade() {
                session.count(session.nics(), leaks);
            }
        };
        self.nics
            .probers
            .submit(Share::RetiredQps, || thread_counters::during(move || *retired.lock() = None, count));
    }
}

fn mismatch() -> Error {
    error!(
        ProtocolViolation,
        "the peer broke the protocol with QPs that do not fit the epoch's parameters; check that both ends run the \
         same release of Keel"
    )
}
