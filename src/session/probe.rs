//! The QPs of a session's probes. Each call that can block is a job of its own, so that one NIC holds up no other's probe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Session;
use super::nics::Nics;
use crate::control::message::{ProbeKind, ProbeParams, QpInfo, RemoteBlock, SessionMsg};
use crate::error::Result;
use crate::path::MIN_MTU;
use crate::path::routes::Route;
use crate::path::table::Lateness;
use crate::rdma::aux_qp::AuxQp;
use crate::rdma::factory::{QpAttrs, QpFactory};
use crate::rdma::fault::Fault;
use crate::rdma::load;
use crate::recovery::Event;
use crate::recovery::queue::{JobId, Rank, Share, Shares, Stage};
use crate::recovery::timers::{self, PROBE_CALL_POLL_INTERVAL, PROBE_QP_RETRY_CNT};
use crate::sys::interface::Interface;
use crate::verbs::{Access, Address, Verb};

/// One write for each MTU.
const DEPTH: u32 = 5;
const NO_ACKNOWLEDGEMENT: &str = "RDMA writes get no acknowledgement, although the address resolves; check that \
    both NICs are on one fabric, and that nothing drops RoCE (UDP 4791)";

pub struct ProbeQps {
    factory: QpFactory,
    nics: Arc<Nics>,
    probes: Vec<Probe>,
    /// Those that a job is still to destroy.
    doomed: Vec<Arc<SharedQp>>,
}

struct Probe {
    number: u32,
    nic: u8,
    address: Address,
    params: ProbeParams,
    shared: Arc<SharedQp>,
    last_call: Option<JobId>,
    /// Where it is to be connected to, and since when.
    route: Option<(Route, Instant)>,
    /// When its writes were posted, until they have a result.
    posted_at: Option<Instant>,
    /// For how long they have been seen to be unacknowledged.
    took: Duration,
    is_late: bool,
}

/// What a probe shares with its jobs.
#[derive(Default)]
struct SharedQp {
    /// Locked during a call.
    qp: Mutex<Option<AuxQp>>,
    /// A call is queued or under way. Whoever clears this reports its result.
    has_call: AtomicBool,
    is_cancelled: AtomicBool,
}

impl ProbeQps {
    pub fn new(factory: QpFactory, nics: &Arc<Nics>) -> Self {
        Self { factory, nics: nics.clone(), probes: Vec::new(), doomed: Vec::new() }
    }

    pub fn create(
        &mut self,
        session: &Session,
        number: u32,
        (nic, address): (u8, Address),
        params: ProbeParams,
    ) {
        let (factory, device, shared) = (self.factory.clone(), self.nics.get(nic).clone(), Arc::default());
        let mut probe = Probe {
            number,
            nic,
            address: address.clone(),
            params,
            shared,
            last_call: None,
            route: None,
            posted_at: None,
            took: Duration::ZERO,
            is_late: false,
        };
        let nics = self.nics.clone();
        let create = move |qp: &mut Option<AuxQp>| {
            let created = match params.kind {
                ProbeKind::Load { .. } => {
                    if let Some(errors) = device.link_errors() {
                        nics.health.lock().note_link_errors(nic, errors, Instant::now());
                    }
                    AuxQp::for_load(&factory, &device, &address)
                }
                _ => AuxQp::new(&factory, &device, &address, DEPTH, Access::REMOTE_WRITE),
            };
            Some(created.map(|created| qp.insert(created).info.clone()))
        };
        let shares = Shares::from_slice(&[Share::NewProbes(nic)]);
        probe.call(session, shares, create, move |session, qp| {
            session.post(Event::ProbeQpCreated { number, qp })
        });
        self.probes.push(probe);
    }

    pub fn connect(&mut self, session: &Session, number: u32, remote: QpInfo) {
        let Some(probe) = self.probes.iter_mut().find(|probe| probe.number == number) else { return };
        let (route, host) = (Route::new(probe.nic, &probe.address, &remote.address), session.peer.host_id());
        let (factory, nics, queued_at) = (self.factory.clone(), self.nics.clone(), Instant::now());
        let shares = Share::of_probe(route, host, nics.routes.lock().is_unresolved(route));
        let ProbeParams { kind, mtu, class, flow_label, timers, .. } = probe.params;
        let attrs = match kind {
            // It is to suffer from loss as the data does.
            ProbeKind::Load { .. } => QpAttrs { flow_label, ..factory.attrs(mtu, class) },
            _ => QpAttrs {
                mtu,
                class,
                flow_label,
                timeout: timers::probe_qp_timeout(timers),
                retry_cnt: PROBE_QP_RETRY_CNT,
            },
        };
        let connect = move |qp: &mut Option<AuxQp>| {
            let qp = qp.as_ref()?;
            if let Some(error) = nics.routes.lock().failure_while_waiting(route, queued_at) {
                return Some(Err(error));
            }
            let interface = qp.info.address.ip().and_then(|ip| Interface::with(ip).ok()?);
            if let Some((interface, remote)) = interface.zip(remote.address.ip()) {
                interface.resolve(remote);
            }
            let connected = qp.connect(&factory, &remote, attrs);
            nics.routes.lock().note_connect(route, host, connected.as_ref().copied(), Instant::now());
            Some(connected.map(|()| (qp.info.clone(), qp.block())))
        };
        probe.route = Some((route, queued_at));
        probe.call(session, shares, connect, move |session, answer| report_connect(session, number, answer));
    }

    /// Posts one packet of every MTU up to `mtu`, smallest first. The result comes here or from [`Self::poll`].
    pub fn write(&mut self, number: u32, target: RemoteBlock, mtu: u32, now: Instant) -> Option<Event> {
        let probe = self.probes.iter_mut().find(|probe| probe.number == number)?;
        let mut sizes = packet_sizes().take_while(|&size| size <= mtu.max(MIN_MTU));
        // Only a peer that breaks the protocol asks for this during a call.
        let mut guard = probe.shared.qp.try_lock()?;
        let qp = guard.as_mut().filter(|qp| qp.is_idle() && qp.completed() == 0)?;
        if let Err(fault) = sizes.try_for_each(|size| qp.post(Verb::Write, target, size)) {
            return Some(Event::ProbeWritten {
                number,
                mtu: Err(fault.into_error().to_string()),
                took: Duration::ZERO,
            });
        }
        drop(guard);
        (probe.posted_at, probe.is_late) = (Some(now), false);
        probe.poll(now)
    }

    /// Has a job write for up to `time`, and report the rate.
    pub fn load(&mut self, session: &Session, number: u32, target: RemoteBlock, time: Duration) {
        let Some(probe) = self.probes.iter_mut().find(|probe| probe.number == number) else { return };
        let shared = probe.shared.clone();
        let measure = move |qp: &mut Option<AuxQp>| {
            Some(Ok(load::measure(qp.as_mut()?, target, time, || shared.is_cancelled.load(SeqCst))))
        };
        probe.call(
            session,
            Shares::from_slice(&[Share::ProbesOnNic(probe.nic)]),
            measure,
            move |session, rate| session.post(Event::ProbeLoaded { number, bytes_per_s: rate.unwrap_or(0) }),
        );
        // Its call is meant to last.
        (probe.route, probe.last_call) = (None, None);
    }

    /// The results of the writes that have ended, and the probes that have become late. A call is so after `call_due`.
    pub fn poll(&mut self, session: &Arc<Session>, call_due: Duration, now: Instant) -> Vec<Event> {
        let Nics { workers, routes, .. } = &*self.nics;
        let poll = |probe: &mut Probe| {
            if let Some(result) = probe.poll(now) {
                return Some(result);
            }
            // Another probe may show its result before its own call returns.
            if let Some((route, since)) = probe.route.filter(|_| probe.awaited_call().is_some())
                && let Some(error) = { routes.lock().failure_while_waiting(route, since) }
                && probe.shared.has_call.swap(false, SeqCst)
            {
                report_connect(session, probe.number, Err(error));
            }
            let due = timers::probe_writes_due(probe.params.timers);
            let lateness = if probe.posted_at.is_some_and(|posted_at| now >= posted_at + due) {
                Lateness::UnacknowledgedWrites
            } else {
                probe.awaited_call().filter(|&call| workers.is_blocked(call, call_due))?;
                Lateness::BlockedCall
            };
            (!std::mem::replace(&mut probe.is_late, true))
                .then_some(Event::ProbeLate { number: probe.number, lateness })
        };
        self.probes.iter_mut().filter_map(poll).collect()
    }

    pub fn next_poll(&self, now: Instant) -> Option<Instant> {
        let interval = |probe: &Probe| match probe.posted_at {
            Some(posted_at) => Some(timers::probe_poll_interval(now.saturating_duration_since(posted_at))),
            None => probe.awaited_call().map(|_| PROBE_CALL_POLL_INTERVAL),
        };
        Some(now + self.probes.iter().filter_map(interval).min()?)
    }

    /// Only a QP whose writes were all acknowledged is destroyed here, since that can take seconds on a dead link.
    pub fn destroy(&mut self, number: u32) {
        self.doomed.retain(|shared| Arc::strong_count(shared) > 1);
        for Probe { nic, shared, .. } in self.probes.extract_if(.., |probe| probe.number == number) {
            shared.is_cancelled.store(true, SeqCst);
            // Otherwise the job that has the lock destroys it.
            if let Some(mut qp) = shared.qp.try_lock() {
                qp.take_if(|qp| qp.is_idle() && qp.completed() > 0);
                if qp.is_some() {
                    let shared = shared.clone();
                    self.nics.workers.clean_up(nic, move || *shared.qp.lock() = None);
                }
            }
            self.doomed.extend((Arc::strong_count(&shared) > 1).then_some(shared));
        }
        if self.probes.is_empty() {
            self.probes = Vec::new();
        }
    }

    /// Waits for the calls that are under way.
    pub fn destroy_all(&mut self) {
        self.doomed.extend(self.probes.drain(..).map(|probe| probe.shared));
        // All first, or each call that only queues would be started and waited for in turn.
        self.doomed.iter().for_each(|shared| shared.is_cancelled.store(true, SeqCst));
        for shared in self.doomed.drain(..) {
            *shared.qp.lock() = None;
        }
    }
}

impl Probe {
    /// Has a job make a call on the QP, and then `report` its result, unless the probe is destroyed first.
    fn call<T>(
        &mut self,
        session: &Session,
        shares: Shares,
        call: impl FnOnce(&mut Option<AuxQp>) -> Option<Result<T>> + Send + 'static,
        report: impl FnOnce(&Arc<Session>, Result<T>) + Send + 'static,
    ) {
        let (me, shared) = (session.me.clone(), self.shared.clone());
        let rank = Rank { priority: self.params.priority, stage: Stage::Probe, since: Instant::now() };
        self.is_late = false;
        shared.has_call.store(true, SeqCst);
        self.last_call = Some(session.workers.call(rank, shares, move || {
            let Some(session) = me.upgrade() else { return };
            let result = session.count_incidents(|| {
                let mut qp = shared.qp.lock();
                if shared.is_cancelled.load(SeqCst) { None } else { call(&mut qp) }
            });
            let is_awaited = shared.has_call.swap(false, SeqCst);
            if shared.is_cancelled.load(SeqCst) {
                session.count_incidents(|| *shared.qp.lock() = None);
            } else if let Some(result) = result.filter(|_| is_awaited) {
                report(&session, result);
            }
        }));
    }

    fn awaited_call(&self) -> Option<JobId> {
        self.last_call.filter(|_| self.shared.has_call.load(SeqCst))
    }

    fn poll(&mut self, now: Instant) -> Option<Event> {
        let age = now.saturating_duration_since(self.posted_at?);
        let mut guard = self.shared.qp.lock();
        let qp = guard.as_mut()?;
        let polled = qp.poll();
        if polled.is_ok() && !qp.is_idle() && age < timers::probe_writes_timeout(self.params.timers) {
            // Only writes that were seen to be late count: this thread may have been held up instead.
            self.took = age;
            return None;
        }
        self.posted_at = None;
        let mtu = match (packet_sizes().take(qp.completed() as usize).last(), polled) {
            (_, Err(Fault::Fatal(error))) => Err(error.to_string()),
            (Some(largest), _) => Ok(largest),
            (None, _) => Err(NO_ACKNOWLEDGEMENT.to_owned()),
        };
        Some(Event::ProbeWritten { number: self.number, mtu, took: self.took })
    }
}

/// Tells the session and the peer, which need not wait for the session's task.
fn report_connect(session: &Arc<Session>, number: u32, answer: Result<(QpInfo, RemoteBlock)>) {
    let answer = answer.map_err(|error| error.to_string());
    // The event first, so that it is in the inbox before the peer's reply.
    session.post(Event::ProbeQpConnected { number, answer: answer.clone() });
    session.send(SessionMsg::ProbeReady { number, answer });
}

fn packet_sizes() -> impl Iterator<Item = u32> {
    (0..DEPTH).map(|step| MIN_MTU << step)
}
