//! A session's data QPs from one epoch to the next: it creates, connects, hands over, fences and destroys them.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::nics::Nics;
use super::staging::{self, StagingMemory, Step};
use super::{Session, flush, memory};
use crate::comm::{Distance, ProgressMark};
use crate::control::message::{EpochParams, QpSetInfo};
use crate::device::Nic;
use crate::error::{Cause, Error, Result, error};
use crate::observe::counters::Counters;
use crate::observe::thread_counters;
use crate::path::routes::Route;
use crate::rdma::cq_cache::CqCache;
use crate::rdma::factory::QpFactory;
use crate::rdma::fault::PathFault;
use crate::rdma::loopback::Loopback;
use crate::rdma::qp_set::QpSet;
use crate::rdma::setup::RetiredQps;
use crate::recovery::Event;
use crate::recovery::timers::UNRESOLVED_FOR;
use crate::transfer::receiver::staging::{Need, StagingPolicy};
use crate::transfer::{Delivered, Role};
use crate::verbs::{Address, Association};

/// The size of LL128's buffer in NCCL, unless the user sets it. RCCL's is smaller.
const LL128_BUFFSIZE: usize = 4_915_200;

pub struct EpochResources {
    factory: QpFactory,
    nics: Arc<Nics>,
    cqs: CqCache,
    /// The NICs of the QPs that the comm has.
    running: Vec<u8>,
    /// Those NICs' devices, as they were open when the QPs were made.
    associations: Vec<Arc<Association>>,
    /// The next epoch's QPs, until they run.
    next: Option<NextEpoch>,
    /// QPs that another thread is to destroy.
    retired: Vec<Doomed>,
    /// Of the epoch that runs, or ran last. `None` until one has.
    progress_at_resume: Option<ProgressMark>,
    staging: Option<Box<StagingMemory>>,
}

/// Data QPs or loopback QPs, until they are destroyed.
type Doomed = Arc<Mutex<Option<Box<dyn Send>>>>;

struct NextEpoch {
    qps: QpSet,
    ours: QpSetInfo,
    /// This end's NIC on each rail.
    rails: Vec<(Arc<Nic>, Address)>,
    associations: Vec<Arc<Association>>,
}

impl EpochResources {
    pub fn new(factory: QpFactory, nics: &Arc<Nics>) -> Self {
        let (nics, running, retired) = (nics.clone(), Vec::new(), Vec::new());
        Self {
            factory,
            nics,
            cqs: CqCache::default(),
            running,
            associations: Vec::new(),
            next: None,
            retired,
            progress_at_resume: None,
            staging: None,
        }
    }

    pub fn running_nics(&self) -> impl Iterator<Item = u8> {
        self.running.iter().copied()
    }

    pub fn next_nics(&self) -> impl Iterator<Item = u8> {
        self.next.iter().flat_map(|next| &next.rails).map(|(nic, _)| nic.index as u8)
    }

    /// A device that has been reset under the running QPs. They are gone, though no completion may tell.
    pub fn lost_device(&self) -> Option<PathFault> {
        first_lost(&self.associations)
    }

    pub fn create(
        &mut self,
        session: &Session,
        params: EpochParams,
        nics: Vec<(u8, Address)>,
    ) -> Result<Event> {
        let EpochParams { layout, rails, flow_labels, .. } = &params;
        if !layout.is_valid() || rails.len() != usize::from(layout.rails) || flow_labels.len() != layout.qps()
        {
            return Err(mismatch());
        }
        let rails: Vec<_> =
            nics.into_iter().map(|(nic, address)| (self.nics.get(nic).clone(), address)).collect();
        let associations: Vec<_> = rails.iter().map(|(nic, _)| nic.context.association()).collect();
        let created = self
            .build(session, &rails, params)
            .map_err(|error| PathFault { rail: None, error })
            .and_then(|(qps, ours)| {
                match self.running.is_empty() {
                    true => self.move_memory(session, &rails)?,
                    false => memory::prepare_move(session, nics_of(&rails))?,
                }
                // Otherwise some of what was made may be from before a reset, and some from after it.
                first_lost(&associations).map_or(Ok(()), Err)?;
                Ok(self.next.insert(NextEpoch { qps, ours, rails, associations }).ours.clone())
            });
        self.cqs.keep_only(&session.device.members);
        Ok(Event::QpsCreated(created))
    }

    fn move_memory(&mut self, session: &Session, rails: &[(Arc<Nic>, Address)]) -> Result<(), PathFault> {
        let is_far = |nic: &Nic| !session.device.is_near(nic);
        let loopback = || flush::loopback(session, &self.nics, &self.factory, rails).only(is_far);
        let mut far = rails.iter().any(|(nic, _)| is_far(nic)).then(loopback);
        let moved = memory::move_to(session, nics_of(rails), &mut far);
        self.destroy_loopback_later(session, far.and_then(Loopback::release));
        moved
    }

    fn build(
        &mut self,
        session: &Session,
        rails: &[(Arc<Nic>, Address)],
        params: EpochParams,
    ) -> Result<(QpSet, QpSetInfo)> {
        let built = QpSet::build(&self.factory, &mut self.cqs, session.role, rails, params.clone());
        let Err(error) = &built else { return built };
        self.cqs.clear();
        // A limit, Keel's or the device's, may have been reached only because its old QPs still wait for their turn.
        if matches!(error.cause(), Cause::LimitReached | Cause::System) && !self.retired.is_empty() {
            self.destroy_retired_qps();
            return self.build(session, rails, params);
        }
        built
    }

    pub fn connect(&mut self, session: &Session, theirs: &QpSetInfo) -> Result<Event> {
        let fits = |next: &&mut NextEpoch| {
            next.ours.params == theirs.params
                && next.ours.qps.len() == theirs.qps.len()
                && next.ours.empty_targets.len() == theirs.empty_targets.len()
        };
        let NextEpoch { qps, ours, rails, .. } = self.next.as_mut().filter(fits).ok_or_else(mismatch)?;
        // QP `n` is the first on rail `n`.
        let route = |rail: u8| {
            let (nic, address) = &rails[usize::from(rail)];
            Route::new(nic.index as u8, address, &theirs.qps[usize::from(rail)].address)
        };
        let (routes, all_rails, now) = (&self.nics.routes, 0..rails.len() as u8, Instant::now());
        let known = |rail| Some((rail, routes.lock().failure_since(route(rail), now - UNRESOLVED_FOR)?));
        let connected = all_rails.clone().find_map(known).map(Err).unwrap_or_else(|| {
            let connected = qps.connect(&self.factory, session.role, ours, theirs);
            let note = |rail, outcome| {
                routes.lock().note_connect(route(rail), session.peer.host_id(), outcome, Instant::now())
            };
            match &connected {
                Ok(()) => all_rails.for_each(|rail| note(rail, Ok(()))),
                Err((rail, error)) => note(*rail, Err(error)),
            }
            connected
        });
        Ok(Event::QpsConnected(match connected {
            Ok(()) => Ok(ours.clone()),
            Err((rail, error)) => Err(PathFault { rail: Some(rail), error }),
        }))
    }

    /// Gives up the next epoch's QPs, which have never run.
    pub fn discard(&mut self, session: &Session) {
        drop(memory::prepare_move(session, Vec::new()));
        if let Some(NextEpoch { qps, rails, .. }) = self.next.take() {
            self.destroy_later(session, rails[0].0.index as u8, Box::new(qps));
        }
    }

    pub fn resume(&mut self, session: &Session) {
        self.running = self.next_nics().collect();
        let Some(NextEpoch { qps, ours, rails, associations }) = self.next.take() else { return };
        self.associations = associations;
        let distance = self.distance(session, &rails);
        if session.role == Role::Receiver {
            // The setting speaks of the NIC that NCCL chose.
            let flushes = !self.factory.config.gdr_flush_disable
                || matches!(distance, Distance::Far(_))
                || self.staging.is_some();
            let loopback = flushes.then(|| flush::loopback(session, &self.nics, &self.factory, &rails));
            self.destroy_loopback_later(session, flush::resume(session, loopback));
        }
        session.collect_counters();
        if self.progress_at_resume.is_some() && !session.status.lock().is_tuning() {
            // Against the NICs that it leaves.
            session.count(session.nics(), &Counters { recoveries: 1, ..Counters::default() });
        }
        let progress = session.with_comm(|comm| {
            let arrived = comm.progress_mark().arrived;
            comm.resume(qps, &ours.params, distance, session.memory.reach.fault());
            ProgressMark { acknowledged: 0, arrived }
        });
        self.progress_at_resume = Some(progress.unwrap_or_default());
    }

    fn distance(&self, session: &Session, rails: &[(Arc<Nic>, Address)]) -> Distance {
        if rails.iter().all(|(nic, _)| session.device.is_near(nic)) {
            return Distance::Near;
        }
        let config = &self.factory.config;
        Distance::Far((!config.far_gpu_moves && !config.proto_excludes_ll128).then(|| StagingPolicy {
            lines: session.devices.ll128_lines,
            max_len: config.ll128_buffsize.unwrap_or(0).max(LL128_BUFFSIZE) as u64,
            trusts_absent_hint: config.optional_recv_completion,
        }))
    }

    /// What staging waits for. After the session has ended, what has arrived is still copied.
    pub fn staging_step(&mut self, session: &Session, has_ended: bool) -> Step {
        staging::next_step(session, &mut self.staging, &self.nics, has_ended || !self.running.is_empty())
    }

    /// It can block. False if the session must wait for its turn.
    pub fn serve_staging(&mut self, session: &Session, need: Need) -> Result<bool> {
        staging::serve(session, &mut self.staging, need, &self.nics, &self.factory)
    }

    /// Gives back the staging memory of a session that is reaped.
    pub fn release_staging(&mut self, session: &Session) {
        drop(staging::stop(session));
        self.staging = None;
    }

    /// Stops the QPs for a recovery, and flushes what their NICs wrote to the GPU.
    pub fn fence(&mut self, session: &Session, keeps_next: bool) -> Result<Event> {
        let (nic, next) = (self.running.first().copied().unwrap_or(0), self.next.take_if(|_| keeps_next));
        let (progress, qps) = self.take_qps(session)?;
        let made_progress = qps.is_some() && Some(progress) != self.progress_at_resume;
        if let Some(qps) = qps {
            let (unseen, mut retired) = qps.stop();
            // Replaying would hide it.
            let fatal = retired.fatal.take();
            let stopped = if retired.is_drained {
                self.destroy_later(session, nic, Box::new(retired));
                Ok(())
            } else {
                self.cqs.clear();
                self.destroy_now(session, retired)
            };
            let absorbed = session.with_comm(|comm| comm.absorb(&unseen, fatal))?;
            stopped.and(absorbed)?;
        }
        let delivered = session.with_comm(|comm| comm.delivered())?;
        if let Some(idle) = staging::stop(session)? {
            let claim = self.staging.as_ref().map(|memory| memory.claim());
            self.destroy_later(session, nic, Box::new((idle, claim)));
        }
        flush::final_flush(session)?;
        // Only memory that was registered since the move was prepared can fail here. A rebuild then says why.
        self.next = next.filter(|next| self.move_memory(session, &next.rails).is_ok());
        Ok(Event::Fenced { delivered, made_progress, has_next: self.next.is_some() })
    }

    /// Stops the QPs of a session that ends, and destroys them. Flushes go on working.
    pub fn destroy_qps(&mut self, session: &Session) -> Result<Delivered> {
        self.cqs.clear();
        if let (_, Some(qps)) = self.take_qps(session)? {
            let (unseen, retired) = qps.stop();
            let destroyed = self.destroy_now(session, retired);
            _ = session.with_comm(|comm| comm.absorb(&unseen, None))?;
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
        self.running.clear();
        self.associations.clear();
        session.with_comm(|comm| (comm.progress_mark(), comm.take_qps()))
    }

    fn destroy_now(&self, session: &Session, retired: RetiredQps) -> Result<()> {
        retired.destroy().inspect_err(|error| session.status.lock().failed_fence = Some(error.clone()))
    }

    fn destroy_loopback_later(&mut self, session: &Session, unused: Option<Box<dyn Send>>) {
        if let Some(unused) = unused {
            let left = session.nics().first().map_or(0, |&nic| nic as u8);
            self.destroy_later(session, left, unused);
        }
    }

    /// Destroying a QP can take seconds on a dead link, so a recovery leaves drained ones to another thread.
    fn destroy_later(&mut self, session: &Session, nic: u8, qps: Box<dyn Send>) {
        let (retired, me) = (Arc::new(Mutex::new(Some(qps))), session.me.clone());
        self.retired.retain(|earlier| Arc::strong_count(earlier) > 1);
        self.retired.push(retired.clone());
        let count = move |leaks: &_| {
            if let Some(session) = me.upgrade() {
                session.count(session.nics(), leaks);
            }
        };
        self.nics.workers.clean_up(nic, || thread_counters::during(move || *retired.lock() = None, count));
    }
}

fn first_lost(associations: &[Arc<Association>]) -> Option<PathFault> {
    let (lost, rail) = associations.iter().zip(0..).find(|(association, _)| association.is_lost())?;
    Some(PathFault { rail: Some(rail), error: lost.loss() })
}

fn nics_of(rails: &[(Arc<Nic>, Address)]) -> Vec<Arc<Nic>> {
    rails.iter().map(|(nic, _)| nic.clone()).collect()
}

fn mismatch() -> Error {
    error!(
        ProtocolViolation,
        "the peer broke the protocol with QPs that do not fit the epoch's parameters; check that both ends run the \
         same release of Keel"
    )
}
