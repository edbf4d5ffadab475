//! Which NICs reach a session's GPU memory. PCIe ACS or an IOMMU can keep a NIC beyond the GPU's switch from it, so a
//! loopback read of each registration comes before any transfer.

use parking_lot::Mutex;

use super::Session;
use crate::config::warn_once;
use crate::control::message::SessionMsg;
use crate::error::error;
use crate::handle::Handle;
use crate::observe::origin::at_this_host;
use crate::path::NicSet;
use crate::path::planner::CANNOT_REACH_GPU;
use crate::rdma::fault::{Fault, PathFault};
use crate::rdma::loopback::Loopback;
use crate::transfer::Role;
use crate::transfer::memory::Keys;

/// It changes only under the lock of the registrations. Its own lock is for those who must not wait for a slow `regMr`.
#[derive(Default)]
pub(super) struct Reach(Mutex<State>);

#[derive(Default)]
struct State {
    /// The far NICs among those on which the memory is registered.
    far: Option<Loopback>,
    /// Why one of the NICs must not be used, as `regMr` has found.
    fault: Option<Box<PathFault>>,
    /// The indices of the NICs that have refused a read.
    barred: Vec<usize>,
}

impl Reach {
    pub fn allowed_nics(&self) -> NicSet {
        NicSet::ALL.without(self.0.lock().barred.iter().copied().collect())
    }

    /// What keeps the NICs of the last move from being used.
    pub fn fault(&self) -> Option<PathFault> {
        self.0.lock().fault.as_deref().cloned()
    }

    /// Checks the NICs of a move, and swaps their loopback for the last one.
    pub fn check_all(&self, session: &Session, far: &mut Option<Loopback>) -> Result<(), PathFault> {
        let mut state = self.0.lock();
        std::mem::swap(&mut state.far, far);
        state.fault = None;
        drop(state);
        self.check(session, || {
            let samples =
                session.with_comm(|comm| comm.regions.on_gpu().map(|it| (it.address, it.keys)).collect());
            samples.unwrap_or_default()
        })
    }

    /// Checks a new registration.
    pub fn check_new(&self, session: &Session, memory: Handle) {
        let sample = || {
            let found = session.with_comm(|comm| {
                comm.regions.get(memory).filter(|it| it.len > 0).map(|it| (it.address, it.keys))
            });
            found.into_iter().flatten().collect()
        };
        // The keys of a session that is leaving may be missing.
        if self.fault().is_none()
            && let Err(fault) = self.check(session, sample)
        {
            self.leave(session, fault);
        }
    }

    /// Has the session give up its NICs, or those that it is moving to, before it posts anything more.
    pub fn leave(&self, session: &Session, fault: PathFault) {
        self.0.lock().fault = Some(Box::new(fault.clone()));
        drop(session.with_comm(|comm| comm.halt(fault)));
        if let Some(session) = session.me.upgrade() {
            session.wake();
        }
    }

    /// When the session has no GPU memory left.
    pub fn allow_all(&self, session: &Session) {
        if !std::mem::take(&mut self.0.lock().barred).is_empty() {
            self.tell_sender(session);
        }
    }

    /// Returns the loopback, whose drop can block.
    pub fn release(&self) -> Option<Loopback> {
        self.0.lock().far.take()
    }

    fn check(&self, session: &Session, samples: impl FnOnce() -> Vec<(u64, Keys)>) -> Result<(), PathFault> {
        let Some(far) = self.0.lock().far.clone() else { return Ok(()) };
        let Err((rail, nic, fault)) = far.check_reach(session.role, &samples()) else { return Ok(()) };
        let name = at_this_host(&nic.name);
        let error = match fault {
            Fault::Path(fault) => fault.error.context(format_args!("{name} could not read GPU memory")),
            Fault::Fatal(refusal) => {
                log::info!("{session}: {refusal}");
                self.0.lock().barred.push(nic.index);
                self.tell_sender(session);
                let error = error!(GpuTooFar, "{name} is skipped: {CANNOT_REACH_GPU}");
                warn_once(&format!("the reach of {name}"), &error);
                error
            }
        };
        Err(PathFault { rail: Some(rail), error })
    }

    /// The sender chooses the path.
    fn tell_sender(&self, session: &Session) {
        if session.role == Role::Receiver {
            session.send(SessionMsg::AllowedNics(self.allowed_nics()));
        }
    }
}
