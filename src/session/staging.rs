//! A session's part in its comm's staging: the memory, and all else that can block.
//!
//! A copier is stopped under the lock of the registrations, so that no `deregMr` returns while it may still write.

use std::sync::Arc;
use std::time::Instant;

use super::Session;
use super::nics::Nics;
use super::staging_budget::Claim;
use crate::comm::Comm;
use crate::config::warn_once;
use crate::error::{Error, Result, error};
use crate::rdma::copier::Copier;
use crate::rdma::factory::QpFactory;
use crate::rdma::fault::{Fault, PathFault};
use crate::recovery::timers::{STAGING_IDLE, STAGING_TURN};
use crate::sys::pages::Pages;
use crate::transfer::receiver::staging::{Layout, Need};

/// What a session holds for staging. The pages go before the claim.
pub(super) struct StagingMemory {
    pages: Option<(Arc<Pages>, Layout)>,
    claim: Arc<Claim>,
    /// The comm's count of uses when it was last seen to change.
    last_use: (u64, Instant),
    /// Since when others have waited for its memory.
    wanted_since: Option<Instant>,
}

/// What a session is to do next for staging.
pub(super) enum Step {
    /// It can block.
    Serve(Need),
    /// Only a fence can take back the credits that name its memory.
    Rebuild(Error),
    WaitUntil(Option<Instant>),
}

/// Gives the memory up if it is idle or wanted by others, and says what is left to do. `may_post` unless the session is
/// between epochs.
pub(super) fn next_step(
    session: &Session,
    held: &mut Option<Box<StagingMemory>>,
    nics: &Nics,
    may_post: bool,
) -> Step {
    let Ok(Some(status)) = session.with_comm(Comm::staging_status) else {
        *held = None;
        return Step::WaitUntil(None);
    };
    match (status.need, held.as_mut().filter(|held| held.pages.is_some())) {
        (Some(need), _) if may_post || need == Need::Release => Step::Serve(need),
        (_, None) => {
            *held = None;
            Step::WaitUntil(None)
        }
        (_, Some(memory)) => {
            let now = Instant::now();
            if memory.last_use.0 != status.uses || !status.is_empty {
                memory.last_use = (status.uses, now);
            }
            let (is_wanted, idle_at) = (nics.staging.is_contended(), memory.last_use.1 + STAGING_IDLE);
            memory.wanted_since = is_wanted.then(|| memory.wanted_since.unwrap_or(now));
            if !is_wanted && now < idle_at {
                return Step::WaitUntil(Some(idle_at));
            }
            if session.with_comm(Comm::retire_staging).unwrap_or(false) {
                return Step::Serve(Need::Release);
            }
            match memory.wanted_since.map(|since| since + STAGING_TURN) {
                Some(due) if now >= due && may_post && status.awaits_message => {
                    memory.wanted_since = None;
                    Step::Rebuild(error!(StagingLimit, "other connections wait for its staging memory"))
                }
                _ => Step::WaitUntil(Some(now + STAGING_TURN)),
            }
        }
    }
}

/// Returns false if it must wait for its turn.
pub(super) fn serve(
    session: &Session,
    held: &mut Option<Box<StagingMemory>>,
    need: Need,
    nics: &Nics,
    factory: &QpFactory,
) -> Result<bool> {
    if need == Need::Release {
        drop(session.with_comm(Comm::release_staging)?);
        *held = None;
        return Ok(true);
    }
    // The rails change only on this task, so they are the same afterwards.
    let rails = session.memory.registrations.lock().rails().to_vec();
    let open = |(pages, layout): &(Arc<Pages>, Layout)| {
        Copier::new(factory, &rails, pages).map(|(copier, keys)| (copier, *layout, keys))
    };
    let memory = held.get_or_insert_with(|| StagingMemory::new(session, nics));
    let opened = match (need, &memory.pages) {
        (_, Some(pages)) => open(pages),
        (Need::Memory(slot_len), None) => {
            let Some(slots) = memory.claim.take(slot_len as u64)? else {
                let warning = "staging memory is used up, so connections take turns with it, which is slow; raise NCCL_KEEL_MAX_STAGING_BYTES";
                warn_once("NCCL_KEEL_MAX_STAGING_BYTES", warning);
                return Ok(false);
            };
            let mut attempt = |slots: usize| {
                let pages = Pages::new(slots * slot_len).map_err(|error| PathFault { rail: None, error })?;
                let layout = Layout { address: pages.address() as u64, slot_len, slots };
                let pages = (Arc::new(pages), layout);
                open(&pages).inspect(|_| memory.pages = Some(pages))
            };
            // The memlock limit may have room for less.
            attempt(slots).or_else(|fault| if slots > 1 { attempt(1) } else { Err(fault) })
        }
        (_, None) => return Err(error!(Internal, "staging has lost its memory")),
    };
    // Even a shortage is a path fault: the NIC that NCCL chose may come back, and needs no staging.
    held.take_if(|held| held.pages.is_none());
    let _registrations = session.memory.registrations.lock();
    drop(session.with_comm(|comm| comm.install_copier(opened.map_err(Fault::Path)))?);
    Ok(true)
}

/// Once this succeeds, no NIC copies for the session until its next epoch. Its data QPs must be fenced.
///
/// Returns a copier that was idle, and only remains to be destroyed.
pub(super) fn stop(session: &Session) -> Result<Option<Copier>> {
    let _registrations = session.memory.registrations.lock();
    match session.with_comm(Comm::take_copier)? {
        Some(copier) if !copier.is_idle() => {
            copier.fence().inspect_err(|error| session.status.lock().failed_fence = Some(error.clone()))?;
            Ok(None)
        }
        idle => Ok(idle),
    }
}

impl StagingMemory {
    /// Keeps the memory counted for as long as a retired copier holds it.
    pub fn claim(&self) -> Arc<Claim> {
        self.claim.clone()
    }

    fn new(session: &Session, nics: &Nics) -> Box<Self> {
        let me = session.me.clone();
        let wake = move || {
            if let Some(session) = me.upgrade() {
                session.wake();
            }
        };
        let claim = Arc::new(nics.staging.claim(wake));
        Box::new(Self { pages: None, claim, last_use: (0, Instant::now()), wanted_since: None })
    }
}
