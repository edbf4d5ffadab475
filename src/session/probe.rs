//! The QPs of a session's probes. A probing thread connects each, since that blocks on an address that is not there.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::Session;
use super::nics::Nics;
use super::pool::Share;
use crate::control::message::{QpInfo, RemoteBlock, SessionMsg, TrafficClass};
use crate::path::MIN_MTU;
use crate::rdma::aux_qp::AuxQp;
use crate::rdma::factory::{QpAttrs, QpFactory};
use crate::rdma::fault::Fault;
use crate::recovery::Event;
use crate::recovery::timers::{
    self, PROBE_QP_RETRY_CNT, PROBE_QP_TIMEOUT, PROBE_SLOW_AFTER, PROBE_WRITES_TIMEOUT,
};
use crate::sys::interface::Interface;
use crate::verbs::{Access, Address, Verb};

/// One write for each MTU.
const DEPTH: u32 = 5;
const NO_ACKNOWLEDGEMENT: &str = "RDMA writes get no acknowledgement, although the address resolves; check that \
    both NICs are on one fabric, and that nothing drops RoCE (UDP 4791)";

/// Locked for as long as it is being connected, and empty once it has been destroyed.
type SharedQp = Arc<Mutex<Option<AuxQp>>>;

pub struct ProbeQps {
    factory: QpFactory,
    nics: Arc<Nics>,
    probes: Vec<Probe>,
    /// Destroyed while a thread was connecting them. That thread wakes the session when it is done.
    doomed: Vec<SharedQp>,
}

struct Probe {
    number: u32,
    nic: u8,
    qp: SharedQp,
    /// When its writes were posted, until they have a result.
    posted_at: Option<Instant>,
    is_slow: bool,
}

impl ProbeQps {
    pub fn new(factory: QpFactory, nics: &Arc<Nics>) -> Self {
        Self { factory, nics: nics.clone(), probes: Vec::new(), doomed: Vec::new() }
    }

    pub fn create(&mut self, number: u32, nic: u8, address: &Address) -> Event {
        let qp =
            AuxQp::new(&self.factory, self.nics.get(nic), address, DEPTH, Access::REMOTE_WRITE).map(|qp| {
                let (info, qp) = (qp.info.clone(), Arc::new(Mutex::new(Some(qp))));
                self.probes.push(Probe { number, nic, qp, posted_at: None, is_slow: false });
                info
            });
        Event::ProbeQpCreated { number, qp }
    }

    /// Connects in the background, and tells the session and the peer, which need not wait for a worker.
    pub fn connect(&self, session: &Session, number: u32, remote: QpInfo, mtu: u32, class: TrafficClass) {
        let Some(probe) = self.probes.iter().find(|probe| probe.number == number) else { return };
        let (qp, route) = (probe.qp.clone(), (probe.nic, remote.address.gid));
        let (me, factory, nics) = (session.me.clone(), self.factory.clone(), self.nics.clone());
        let share = if nics.has_never_resolved(route) {
            Share::UnresolvedProbes
        } else {
            Share::Peer(session.peer.key)
        };
        self.nics.probers.submit(share, move || {
            let Some(session) = me.upgrade() else { return };
            let answer = qp.lock().as_ref().map(|qp| {
                let interface = qp.info.address.ip().and_then(|ip| Interface::with(ip).ok()?);
                if let Some((interface, remote)) = interface.zip(remote.address.ip()) {
                    interface.resolve(remote);
                }
                let attrs = QpAttrs { mtu, class, timeout: PROBE_QP_TIMEOUT, retry_cnt: PROBE_QP_RETRY_CNT };
                let connected = qp.connect(&factory, &remote, attrs);
                nics.note_resolution(route, connected.is_ok());
                connected.map(|()| (qp.info.clone(), qp.block())).map_err(|error| error.to_string())
            });
            if let Some(answer) = answer {
                // The event first, so that it is in the inbox before the peer's reply.
                session.post(Event::ProbeQpConnected { number, answer: answer.clone() });
                session.send(SessionMsg::ProbeReady { number, answer });
            }
        });
    }

    /// Posts one packet of every MTU up to `mtu`, smallest first. The result comes here or from [`Self::poll`].
    pub fn write(&mut self, number: u32, target: RemoteBlock, mtu: u32, now: Instant) -> Option<Event> {
        let probe = self.probes.iter_mut().find(|probe| probe.number == number)?;
        let mut sizes = packet_sizes().take_while(|&size| size <= mtu.max(MIN_MTU));
        let mut guard = probe.qp.lock();
        let qp = guard.as_mut().filter(|qp| qp.is_idle() && qp.completed() == 0)?;
        if let Err(fault) = sizes.try_for_each(|size| qp.post(Verb::Write, target, size)) {
            return Some(Event::ProbeWritten {
                number,
                mtu: Err(fault.into_error().to_string()),
                was_slow: false,
            });
        }
        drop(guard);
        probe.posted_at = Some(now);
        probe.poll(now)
    }

    /// The results of the writes that have ended.
    pub fn poll(&mut self, now: Instant) -> Vec<Event> {
        self.doomed.retain(|qp| !try_destroy(qp));
        self.probes.iter_mut().filter_map(|probe| probe.poll(now)).collect()
    }

    pub fn next_poll(&self, now: Instant) -> Option<Instant> {
        let newest = self.probes.iter().filter_map(|probe| probe.posted_at).max()?;
        Some(now + timers::probe_poll_interval(now.saturating_duration_since(newest)))
    }

    pub fn destroy(&mut self, number: u32) {
        let probes = self.probes.extract_if(.., |probe| probe.number == number);
        self.doomed.extend(probes.map(|probe| probe.qp).filter(|qp| !try_destroy(qp)));
    }

    /// Waits for any that a thread is connecting.
    pub fn destroy_all(&mut self) {
        self.doomed.extend(self.probes.drain(..).map(|probe| probe.qp));
        // Those that only queue go first, or each would be started and waited for in turn.
        self.doomed.retain(|qp| !try_destroy(qp));
        for qp in self.doomed.drain(..) {
            *qp.lock() = None;
        }
    }
}

impl Probe {
    fn poll(&mut self, now: Instant) -> Option<Event> {
        let age = now.saturating_duration_since(self.posted_at?);
        let mut guard = self.qp.lock();
        let qp = guard.as_mut()?;
        let polled = qp.poll();
        if polled.is_ok() && !qp.is_idle() && age < PROBE_WRITES_TIMEOUT {
            // Only writes that were seen to be late count: this thread may have been held up instead.
            self.is_slow = age > PROBE_SLOW_AFTER;
            return None;
        }
        self.posted_at = None;
        let mtu = match (packet_sizes().take(qp.completed() as usize).last(), polled) {
            (_, Err(Fault::Fatal(error))) => Err(error.to_string()),
            (Some(largest), _) => Ok(largest),
            (None, _) => Err(NO_ACKNOWLEDGEMENT.to_owned()),
        };
        Some(Event::ProbeWritten { number: self.number, mtu, was_slow: self.is_slow })
    }
}

fn packet_sizes() -> impl Iterator<Item = u32> {
    (0..DEPTH).map(|step| MIN_MTU << step)
}

/// False if that would have to wait.
fn try_destroy(qp: &SharedQp) -> bool {
    qp.try_lock().map(|mut qp| qp.take()).is_some()
}
