//! What lives under a comm's own lock: a sender or a receiver, joined to its QPs.
//!
//! The data path allocates nothing and formats nothing until something goes wrong. It never repairs anything either:
//! it notes the fault, and the session does the rest. The session holds the lock only for moments, and makes its slow
//! verbs calls on parts that it has taken out.

mod far;
mod faults;
mod flush;
mod observers;
mod poison;
mod progress;
mod recv;
mod request;
mod send;
mod stats;
mod test;
mod watch;

use std::time::{Duration, Instant};

use self::far::FarReceiver;
pub use self::far::{Distance, StagingStatus};
use self::faults::Faults;
use self::flush::Flusher;
use self::observers::RequestObservers;
pub use self::poison::poison_on_panic;
use self::progress::Endpoint;
pub use self::progress::{ProgressMark, TickResult, Use};
use self::recv::RecvComm;
pub use self::request::{BufferDesc, Posted, ProfiledQp, stale_request};
use self::send::{SendComm, find_send_buffer};
use self::stats::{CommStats, Waits};
pub use self::stats::{CounterDelta, Wait};
use self::test::Test;
pub use self::test::{Lookup, Open, Tested};
pub use self::watch::BulkPeriod;
use self::watch::QpWatch;
use crate::config::Config;
use crate::control::message::EpochParams;
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::observe::request_log::RequestLog;
use crate::observe::status::{Objects, Receives};
use crate::rdma::copier::Copier;
use crate::rdma::fault::{Fault, PathFault};
use crate::rdma::loopback::Readers;
use crate::rdma::qp_set::QpSet;
use crate::transfer::MAX_REQUESTS;
use crate::transfer::memory::{Keys, Regions};
use crate::transfer::receiver::Receiver;
use crate::transfer::receiver::staging::{Hint, Layout};
use crate::transfer::sender::Route;
use crate::transfer::watchdog::{self, Stall, Tick, WatchedQps};
use crate::transfer::{Delivered, QpMask, Role};
use crate::verbs::Wc;

/// The fields are in the order that puts what a message touches on the fewest cache lines.
#[repr(C)]
pub struct Comm {
    pub flusher: Flusher,
    pub stats: CommStats,
    endpoint: Endpoint,
    faults: Faults,
    /// `None` between epochs. Sends are then declined, and receives wait.
    qps: Option<QpSet>,
    pub observers: RequestObservers,
    pub regions: Regions,
    watch: QpWatch,
}

/// NCCL's calls. Each `try_` function does its namesake's work in the usual case, or nothing at all.
impl Comm {
    /// How a send is to be made. `None` declines it, since the one before it found no credit and none has come.
    ///
    /// It cannot panic.
    #[inline(always)]
    pub fn route(&mut self, desc: BufferDesc) -> Option<Route> {
        let Endpoint::Send(SendComm { sender, .. }) = &mut self.endpoint else {
            return Some(Route::Ungrouped);
        };
        if sender.was_starved()
            && let Some(qps) = &self.qps
            && sender.is_still_starved(qps)
            && find_send_buffer(&self.regions, desc).is_some()
            && self.faults.failure().is_none()
        {
            return None;
        }
        Some(sender.route(desc.len))
    }

    /// `route` is what [`Self::route`] has just given.
    #[inline(always)]
    pub fn try_isend(&mut self, route: Route, desc: BufferDesc) -> Option<Posted> {
        let Endpoint::Send(comm) = &mut self.endpoint else { return None };
        let qps = self.qps.as_mut()?;
        if self.faults.failure().is_some() || comm.is_paused {
            return None;
        }
        let regions = &self.regions;
        let request = comm.sender.try_send(
            route,
            qps,
            regions,
            #[inline(always)]
            || match route {
                // The route vouches for the size.
                Route::SingleQp => regions.find(desc.memory, desc.address, desc.len as u32),
                _ => find_send_buffer(regions, desc),
            },
            desc.tag,
        )?;
        Some(if let Some(request) = request { self.accepted(request) } else { Posted::Declined })
    }

    #[inline(never)]
    pub fn isend(&mut self, desc: BufferDesc) -> Result<Posted> {
        let Endpoint::Send(comm) = &mut self.endpoint else { return Err(self.wrong_end("isend", "receive")) };
        match comm.isend(self.qps.as_mut(), &self.regions, &self.faults, &self.stats, desc) {
            // A late send has a handle beyond the real ones, and is never reported done.
            Ok(Some(request)) if request.index() >= MAX_REQUESTS => Ok(Posted::Accepted(request)),
            Ok(Some(request)) => Ok(self.accepted(request)),
            Ok(None) => Ok(Posted::Declined),
            Err(error) => Err(self.faults.label_error(error)),
        }
    }

    #[inline(always)]
    pub fn try_irecv(&mut self, count: usize, desc: impl Fn(usize) -> BufferDesc) -> Option<Posted> {
        let (Endpoint::Recv(comm), Some(qps), None) =
            (&mut self.endpoint, &mut self.qps, self.faults.failure())
        else {
            return None;
        };
        let request = comm.try_irecv(qps, &self.regions, count, desc)?;
        Some(self.accepted(request))
    }

    /// `desc` is asked for each position below `count`, if that is valid.
    #[inline(never)]
    pub fn irecv(&mut self, count: usize, hint: Hint, desc: &dyn Fn(usize) -> BufferDesc) -> Result<Posted> {
        if let Some(posted) = self.try_irecv(count, desc) {
            return Ok(posted);
        }
        let Endpoint::Recv(comm) = &mut self.endpoint else { return Err(self.wrong_end("irecv", "send")) };
        match comm.irecv(self.qps.as_mut(), &self.regions, &mut self.faults, (count, hint), desc) {
            Ok(request) => Ok(self.accepted(request)),
            Err(error) => Err(self.faults.label_error(error)),
        }
    }

    /// A null handle means that no flush is needed.
    #[inline(always)]
    pub fn iflush(&mut self, count: usize, desc: impl Fn(usize) -> BufferDesc) -> Result<Handle> {
        let Endpoint::Recv(_) = self.endpoint else { return Err(self.wrong_end("iflush", "send")) };
        let request = self.flusher.iflush(&self.regions, &mut self.faults, count, desc);
        request.map_err(|error| self.faults.label_error(error))
    }

    /// The first step of `test`. It cannot panic.
    #[inline(always)]
    pub fn look_up(&mut self, request: Handle, set_size: impl Fn(usize, u32)) -> Lookup {
        let Self { endpoint, qps, regions, faults, observers, stats, .. } = self;
        let test = Test { request, set_size, qps, regions, faults, observers, stats };
        match endpoint {
            Endpoint::Send(comm) => test.look_up_send(comm),
            Endpoint::Recv(comm) => test.look_up_receive(comm),
            Endpoint::Poisoned => Lookup::Other,
        }
    }

    /// The second, which polls unless the request is delivered. `None` leaves the answer to [`Self::finish_test`].
    #[inline(always)]
    pub fn poll_and_test(
        &mut self,
        open: Open,
        request: Handle,
        set_size: impl Fn(usize, u32),
    ) -> Option<Tested> {
        let Self { endpoint, qps, regions, faults, observers, stats, .. } = self;
        let test = Test { request, set_size, qps, regions, faults, observers, stats };
        match (open, endpoint) {
            (Open::UndeliveredSend, Endpoint::Send(comm)) => test.poll_send(comm),
            (Open::UndeliveredReceive, Endpoint::Recv(comm)) => test.poll_receive(comm),
            (Open::DeliveredReceive, Endpoint::Recv(comm)) => test.report_receive(comm),
            _ => None,
        }
    }

    /// Whether the request is done. If so it is released, and `set_size` gets each buffer's position and size.
    #[inline(always)]
    pub fn finish_test(&mut self, request: Handle, set_size: impl Fn(usize, u32)) -> Result<bool> {
        let Self { endpoint, qps, regions, faults, flusher, observers, stats, .. } = self;
        let test = Test { request, set_size, qps, regions, faults, observers, stats };
        match endpoint {
            Endpoint::Send(comm) => test.finish_send(comm),
            Endpoint::Recv(comm) => test.finish_receive(comm, flusher),
            Endpoint::Poisoned => test.faults.check().map(|()| false),
        }
    }

    #[inline(always)]
    fn accepted(&mut self, request: Handle) -> Posted {
        if self.observers.watch_post() { Posted::Observed(request) } else { Posted::Accepted(request) }
    }

    /// Follows [`Posted::Observed`]. Returns a QP if NCCL's profiler is to be told of the request.
    #[inline(always)]
    pub fn observe_post(&mut self, request: Handle) -> Option<ProfiledQp> {
        self.observers.posted(request).then_some(self.observers.profiled_qp)
    }

    /// How many messages a request of this end had that has just been released.
    #[inline(always)]
    pub fn messages_of(&self, role: Role, request: Handle) -> usize {
        match (role, &self.endpoint) {
            (Role::Receiver, Endpoint::Recv(comm)) => comm.receiver.finished(request).count(),
            _ => 1,
        }
    }

    /// Follows that release, for each of those messages. Returns the profiler's event for it, or 0.
    #[inline(always)]
    pub fn observe_done(&mut self, role: Role, request: Handle, position: usize) -> usize {
        let Self { endpoint, observers, stats, .. } = self;
        match (role, &*endpoint) {
            (Role::Sender, Endpoint::Send(comm)) => {
                observers.send_done(stats, request, || comm.sender.finished(request))
            }
            (Role::Receiver, Endpoint::Recv(comm)) => {
                observers.receive_done(request, position, || comm.receiver.finished(request))
            }
            _ => {}
        }
        observers.take_event(request, position)
    }

    #[cold]
    #[inline(never)]
    fn wrong_end(&self, call: &str, end: &str) -> Error {
        match (&self.endpoint, self.faults.failure()) {
            (Endpoint::Poisoned, Some(failure)) => failure.clone(),
            _ => self.faults.label_error(error!(InvalidArgument, "{call} was called on a {end} comm")),
        }
    }

    /// Whether something has happened that the session must be woken for. It says so once.
    #[inline(always)]
    pub fn take_wake(&mut self) -> bool {
        self.faults.wakes_session && std::mem::take(&mut self.faults.wakes_session)
    }
}

/// Progress without NCCL's calls, and the comm's state.
impl Comm {
    pub fn new(role: Role, slot: usize, label: String, keeps_step_log: bool, error_delay: Duration) -> Self {
        Self {
            endpoint: match role {
                Role::Sender => Endpoint::Send(SendComm::new(slot)),
                Role::Receiver => Endpoint::Recv(RecvComm::new(slot)),
            },
            qps: None,
            regions: Regions::new(slot),
            faults: Faults::new(label, error_delay),
            flusher: Flusher::new(slot),
            observers: RequestObservers::new(keeps_step_log),
            stats: CommStats::new(role),
            watch: QpWatch::default(),
        }
    }

    /// Takes in completions, and posts what was waiting for them.
    pub fn progress(&mut self) {
        self.endpoint.progress(self.qps.as_mut(), &self.regions, &mut self.faults);
        if let Some(qps) = &mut self.qps {
            self.faults.take_from(qps);
        }
        if self.flusher.is_busy() && !self.is_poisoned() {
            self.flusher.advance(&self.regions, &mut self.faults);
        }
    }

    /// Keeps a comm moving that gets no calls, watches its QPs, and samples its waits.
    pub fn tick(&mut self, now: Instant, elapsed: Duration, config: &Config) -> TickResult {
        if self.is_poisoned() {
            return TickResult {
                wake: self.take_wake(),
                has_period: false,
                sends_bulk: false,
                drive_backlog: false,
                is_at_rest: true,
            };
        }
        let before = self.progress_mark();
        // A receiver that has gone quiet may have coalesced credits.
        if let (Endpoint::Recv(comm), Some(qps)) = (&mut self.endpoint, &mut self.qps) {
            comm.receiver.advance(qps, &self.regions);
        }
        if self.endpoint.waits_for_data() || self.awaits_completion() || self.has_backlog() {
            self.progress();
        }
        if let Endpoint::Recv(RecvComm { far: Some(far), .. }) = &mut self.endpoint {
            far.watch(elapsed, config.stall, &mut self.faults);
        }
        let waits = self.waits();
        self.stats.tick(waits, self.qps.as_ref(), self.endpoint.has_undelivered_sends(), now, elapsed);
        let (in_flight, has_period) = match (&mut self.endpoint, &mut self.qps) {
            (Endpoint::Send(comm), Some(qps)) if config.balance => {
                self.watch.measure((&mut comm.sender, qps), &self.stats, now, elapsed)
            }
            _ => Default::default(),
        };
        let was_starved =
            if let Endpoint::Send(comm) = &mut self.endpoint { comm.sender.take_starved() } else { false };
        let waits_for_peer = was_starved || self.endpoint.waits_for_data() || self.has_backlog();
        let has_news = self.qps.as_mut().is_some_and(|qps| {
            let tick = Tick {
                now,
                setting: config.stall,
                waits_for_peer,
                finds_stragglers: config.balance && config.recovery,
                bytes_in_flight: in_flight.bytes,
            };
            let has_news = self.watch.check(qps, tick);
            self.faults.take_from(qps);
            has_news
        });
        let may_wake = !self.faults.wakes_only_when_busy || self.is_busy();
        TickResult {
            wake: (may_wake && self.take_wake()) | has_news,
            has_period,
            sends_bulk: in_flight.is_bulk(),
            drive_backlog: self.has_backlog() && self.progress_mark() != before,
            is_at_rest: waits == Waits::default()
                && (self.qps.is_none() || !waits_for_peer && !self.awaits_completion()),
        }
    }

    /// Takes in completions, and gives the peer's NIC something new to acknowledge. Returns `None` between epochs.
    pub fn send_keepalive(&mut self) -> Option<ProgressMark> {
        self.progress();
        self.qps.as_mut()?.send_keepalive();
        Some(self.progress_mark())
    }

    pub fn progress_mark(&self) -> ProgressMark {
        ProgressMark {
            acknowledged: self.qps.as_ref().map_or(0, QpSet::acknowledged),
            arrived: self.endpoint.arrived(),
        }
    }

    fn awaits_completion(&self) -> bool {
        self.qps.as_ref().is_some_and(QpSet::awaits_completion)
    }

    /// Whether work waits in software.
    pub fn has_backlog(&self) -> bool {
        self.endpoint.has_backlog()
    }

    pub fn has_undelivered_sends(&self) -> bool {
        self.endpoint.has_undelivered_sends()
    }

    pub fn open_requests(&self) -> usize {
        self.endpoint.open_requests()
    }

    /// Whether a request is open, or a send waits for its credit.
    pub fn is_busy(&self) -> bool {
        self.open_requests() > 0 || self.flusher.is_busy() || self.waits().credit.is_some()
    }

    /// Has the session woken by the next `test` that has to wait, or by the first tick that finds it busy.
    pub fn wake_when_busy(&mut self) {
        if !std::mem::replace(&mut self.faults.wakes_session, true) {
            self.faults.wakes_only_when_busy = true;
        }
    }

    pub fn use_of(&self, memory: Handle) -> Use {
        match self.endpoint.use_of(memory.index()) {
            Use::None if self.flusher.may_read(memory.index()) => Use::Read,
            used => used,
        }
    }

    fn waits(&self) -> Waits {
        if self.failure().is_some() { Waits::default() } else { self.endpoint.waits(self.qps.as_ref()) }
    }

    /// The gravest thing that it waits for, and for how long that has not moved.
    pub fn waiting(&self, now: Instant) -> Option<(Wait, Duration)> {
        self.stats.waiting(self.waits(), now)
    }

    /// `None` at a sender.
    pub fn receives(&self) -> Option<Receives> {
        let Endpoint::Recv(RecvComm { receiver, .. }) = &self.endpoint else { return None };
        Some(Receives {
            is_collective: self.regions.are_protocol_buffers(),
            done_since_post: receiver.reported_since_post(),
            tags: receiver.tags().collect(),
            awaited_tags: receiver.awaited_tags().collect(),
        })
    }

    pub fn drain_counters(&mut self) -> CounterDelta {
        self.stats.read_rails(self.qps.as_ref());
        self.stats.drain(self.endpoint.reported())
    }

    /// Its verbs objects. A region or a loopback QP that several comms share counts for each.
    pub fn objects(&self) -> Objects {
        let (qps, rails) = self.qps.as_ref().map_or((0, 0), |qps| (qps.qp_count(), qps.nics().count()));
        let (readers, mrs) = (self.flusher.qp_count(), self.regions.count() * self.stats.rails.len());
        let copiers = match &self.endpoint {
            Endpoint::Recv(RecvComm { far: Some(far), .. }) => {
                far.copier.as_ref().map_or(0, Copier::qp_count)
            }
            _ => 0,
        };
        let [qps, cqs, mrs] = [qps + readers, rails + readers, mrs].map(|count| (count + copiers) as u64);
        Objects { qps, cqs, mrs }
    }

    /// Returns the log that it had.
    pub fn set_trace_log(&mut self, log: Option<Box<RequestLog>>) -> Option<Box<RequestLog>> {
        self.observers.set_trace_log(log)
    }
}

/// Faults, and the steps from one epoch to the next.
impl Comm {
    pub fn failure(&self) -> Option<&Error> {
        self.faults.failure()
    }

    /// A refusal by the peer's NIC that has yet to fail the comm.
    pub fn nak(&self) -> Option<&Error> {
        self.faults.nak.as_ref().filter(|_| self.failure().is_none())
    }

    /// Fails the comm for good. Returns the error that stands, which names both ends.
    pub fn fail(&mut self, cause: &Error) -> Error {
        self.faults.fail(cause)
    }

    /// Fails even the requests that seem delivered. The next tick has the session fence the comm and end.
    #[cold]
    #[inline(never)]
    fn poison(&mut self) {
        self.endpoint = Endpoint::Poisoned;
        self.faults.note(Fault::Fatal(error!(
            Internal,
            "a bug in Keel, please report it: a panic left it unusable"
        )));
    }

    fn is_poisoned(&self) -> bool {
        matches!(self.endpoint, Endpoint::Poisoned)
    }

    /// Has the coming failure show in `test`, and not in `isend`.
    pub fn accept_late_sends(&mut self, slot: usize) {
        if let (Endpoint::Send(comm), None) = (&mut self.endpoint, self.faults.failure()) {
            comm.accept_late_sends(slot);
        }
    }

    pub fn pause_sends(&mut self, is_paused: bool) {
        if let Endpoint::Send(comm) = &mut self.endpoint {
            comm.is_paused = is_paused;
        }
    }

    pub fn path_fault(&self) -> Option<PathFault> {
        self.faults.link.clone()
    }

    pub fn stall(&self) -> Option<Stall> {
        watchdog::stall(self.qps.as_ref()?)
    }

    pub fn usual_wait(&self) -> Duration {
        self.watch.stall_timer.usual_wait
    }

    /// The QPs that take part in a stall or a fault. Those that had no work were tried later than the first.
    pub fn silent_qps(&self, now: Instant, stall: Duration) -> QpMask {
        let time = self.watch.stall_timer.limit(stall) / 3;
        self.qps.as_ref().map_or(QpMask::NONE, |qps| qps.silent_qps(now, time))
    }

    pub fn take_bulk_period(&mut self) -> Option<BulkPeriod> {
        self.watch.period.take()
    }

    /// The first half of a fence. Nothing is posted or completed after it.
    pub fn take_qps(&mut self) -> Option<QpSet> {
        self.stats.read_rails(self.qps.as_ref());
        let mut qps = self.qps.take()?;
        self.faults.take_from(&mut qps);
        self.observers.profiled_qp.number = 0;
        Some(qps)
    }

    /// The second half of a fence, with what [`QpSet::stop`] found.
    pub fn absorb(&mut self, successes: &[Wc], fatal: Option<Error>) -> Result<()> {
        let violation = self.endpoint.absorb(successes).err();
        fatal.into_iter().chain(violation).for_each(|error| self.faults.note(Fault::Fatal(error)));
        self.faults.check()
    }

    /// This end's report after a fence.
    pub fn delivered(&self) -> Delivered {
        self.endpoint.delivered()
    }

    /// Takes in the peer's report, on a fenced comm.
    pub fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        match &mut self.endpoint {
            Endpoint::Send(comm) => comm.sender.settle(theirs),
            Endpoint::Recv(comm) => comm.receiver.settle(theirs)?,
            Endpoint::Poisoned => self.faults.check()?,
        }
        Ok(())
    }

    /// Posts nothing more in this epoch, which is to end for this fault.
    pub fn halt(&mut self, fault: PathFault) {
        if let Some(qps) = &mut self.qps {
            qps.stop_posting();
        }
        // A sender can fetch a credit that has only been prepared.
        if let Endpoint::Recv(RecvComm { far, receiver }) = &mut self.endpoint {
            far.get_or_insert_with(|| Box::new(FarReceiver::new(Distance::Near)));
            receiver.halt();
        }
        self.faults.note(Fault::Path(fault));
    }

    /// Starts an epoch, and replays what was not delivered, unless it is to `halt` at once.
    pub fn resume(&mut self, qps: QpSet, params: &EpochParams, distance: Distance, halt: Option<PathFault>) {
        self.endpoint.resume(&qps, params.layout, distance, &mut self.faults);
        if let Endpoint::Send(comm) = &mut self.endpoint {
            self.watch.resume(&mut comm.sender, params);
        }
        self.stats.begin_epoch(&qps);
        let nic = qps.nics().next().map_or(0, |nic| nic.index);
        self.observers.profiled_qp = ProfiledQp { nic, number: qps.first_qp_number() };
        (self.qps, self.faults.link) = (Some(qps), None);
        if let Some(fault) = halt {
            self.halt(fault);
        }
        if self.has_backlog() {
            self.progress();
        }
    }

    /// Takes what came of opening the flusher's readers. Returns any that are to be dropped outside the lock.
    pub fn install_readers(&mut self, opened: Result<Box<Readers>, Fault>) -> Option<Box<Readers>> {
        let unwanted = self.flusher.install(&mut self.faults, opened);
        self.progress();
        unwanted
    }
}

/// The session's part in staging. It drops the copiers that these return outside the comm's lock.
impl Comm {
    /// `None` unless it is a receiver on a far NIC, or has not yet copied all that came through one.
    pub fn staging_status(&mut self) -> Option<StagingStatus> {
        let (far, receiver) = self.far()?;
        let (need, staging) = (far.need(receiver), receiver.staging()?);
        let awaits_message = receiver.staged().any(|receive| !receive.is_delivered());
        Some(StagingStatus { need, is_empty: staging.is_empty(), awaits_message, uses: staging.uses() })
    }

    /// Takes what came of making a copier, and returns it if that is not wanted any more.
    pub fn install_copier(&mut self, made: Result<(Copier, Layout, Keys), Fault>) -> Option<Copier> {
        let Some((far, receiver)) = self.far() else { return made.ok().map(|(copier, ..)| copier) };
        far.has_asked = false;
        match made {
            Ok((copier, layout, keys)) => {
                receiver.staging_mut()?.attach(layout, keys);
                if far.is_stopped {
                    return Some(copier);
                }
                far.copier = Some(copier);
            }
            Err(fault) => {
                far.is_stopped = true;
                self.faults.note(fault);
            }
        }
        self.progress();
        None
    }

    /// Copies wait from now until the next epoch. If the comm fails before that, so do their receives.
    pub fn take_copier(&mut self) -> Option<Copier> {
        let (far, receiver) = self.far()?;
        receiver.staging_mut()?.detach();
        far.is_stopped = true;
        far.copier.take()
    }

    /// The session has ended, with its QPs destroyed. What has arrived is still copied.
    pub fn finish_staging(&mut self) {
        let Some((far, receiver)) = self.far() else { return };
        // A fence has stopped it for a recovery that will not come.
        (far.is_stopped, far.has_asked) = (far.is_stopped && far.copier.is_some(), false);
        receiver.forget_awaited_staging();
        if let Some(staging) = receiver.staging_mut() {
            staging.resume(None);
        }
    }

    /// Has the staging memory take no more receives. True if it holds none.
    pub fn retire_staging(&mut self) -> bool {
        let Some(staging) = self.far().and_then(|(_, receiver)| receiver.staging_mut()) else { return false };
        staging.retire();
        staging.is_empty()
    }

    /// Lets go of retired memory that holds no receive.
    pub fn release_staging(&mut self) -> Option<Copier> {
        let Endpoint::Recv(comm) = &mut self.endpoint else { return None };
        comm.receiver.staging_mut()?.release();
        let far = comm.far.as_mut()?;
        far.has_asked = false;
        let copier = far.copier.take();
        comm.leave_far_if_done(&mut self.faults);
        self.progress();
        copier
    }

    fn far(&mut self) -> Option<(&mut FarReceiver, &mut Receiver)> {
        let Endpoint::Recv(RecvComm { far, receiver }) = &mut self.endpoint else { return None };
        Some((far.as_mut()?, receiver))
    }
}

impl AsMut<Comm> for Comm {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Comm {
        self
    }
}
