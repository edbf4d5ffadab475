//! The last steps of a session: its final status, and the release of all that it holds.

use std::sync::Arc;

use super::epoch::EpochResources;
use super::limits::Reservation;
use super::table::SessionTable;
use super::{Handover, Notification, Session, SessionObserver, flush};
use crate::error::Error;
use crate::observe::clock;
use crate::recovery::Outcome;

pub struct Reaper {
    /// `None` once the session has been reaped.
    reservation: Option<Reservation>,
    sessions: Arc<SessionTable>,
    observer: Arc<dyn SessionObserver>,
}

impl Reaper {
    pub fn new(
        reservation: Reservation,
        sessions: &Arc<SessionTable>,
        observer: &Arc<dyn SessionObserver>,
    ) -> Self {
        Self { reservation: Some(reservation), sessions: sessions.clone(), observer: observer.clone() }
    }

    /// Publishes how a fenced session ended. One that NCCL does not have is reaped at once, since no close will come.
    pub fn finish(
        &mut self,
        session: &Session,
        outcome: Outcome,
        error: Error,
        epoch: &mut EpochResources,
    ) -> Notification {
        let notification = self.observer.on_end(session, outcome, &error);
        let mut status = session.status.lock();
        let is_held = status.handover == Handover::Done;
        if !is_held {
            // It must not be handed over now. Its error shows only afterwards, when it holds nothing.
            status.handover = Handover::NotYet;
            drop(status);
            self.reap(session, epoch);
            status = session.status.lock();
        }
        (status.end, status.outage) = (Some((outcome, error)), None);
        status.ended_ns = (outcome.is_failure() || outcome == Outcome::PeerClosed).then(clock::now_ns);
        drop(status);
        if !is_held {
            self.observer.on_remove(session);
        }
        notification
    }

    /// Releases QPs and their CQs, then registrations, then memory.
    pub fn reap(&mut self, session: &Session, epoch: &mut EpochResources) {
        let Some(reservation) = self.reservation.take() else { return };
        epoch.destroy_retired_qps();
        if session.status.lock().end.is_some() {
            self.observer.on_remove(session);
        }
        epoch.release_staging(session);
        flush::stop(session);
        self.observer.on_reap(session);
        session.collect_counters();
        let mut registrations = session.memory.registrations.lock();
        registrations.clear();
        let slot = session.lease.slot.lock().take();
        drop(registrations);
        drop((slot, session.memory.reach.release(), self.sessions.remove(session), reservation));
        session.status.lock().handover = Handover::Reaped;
    }
}
