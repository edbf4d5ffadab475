//! What both ends keep about a session's way from epoch to epoch, and what they tell the log about it.

use std::time::{Duration, Instant};

use super::handshake::{EpochHandshake, EpochMsg, Phase};
use super::outage::{Outage, OutageKind};
use crate::comm::Comm;
use crate::control::message::{EpochParams, QpSetInfo, printable};
use crate::control::peer::Liveness;
use crate::error::{Error, Result, error};
use crate::observe::counters::Counters;
use crate::observe::event::Event;
use crate::rdma::fault::LinkFault;
use crate::session::Session;
use crate::session::Stage;
use crate::session::epoch::EpochResources;
use crate::transfer::Role;

/// A fault this soon after a recovery that moved nothing continues the same trouble, and its budget.
const RELAPSE_WITHIN: Duration = Duration::from_secs(60);
const NUDGE_AFTER: Duration = Duration::from_millis(500);
/// Some drivers send no event for some changes, so sessions in trouble also look at the NICs, this often.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// Sessions that fail together need only one of them to look.
const LOOK_IS_FRESH_FOR: Duration = Duration::from_millis(20);

pub struct RecoveryState {
    pub agreement: EpochHandshake,
    pub works: EpochResources,
    pub trouble: Option<Outage>,
    /// The last one, and when it seemed over.
    past_trouble: Option<(Outage, Instant)>,
    /// The present trouble began with a change of one of this end's own NICs.
    began_here: bool,
}

impl RecoveryState {
    pub fn new(role: Role) -> Self {
        Self {
            agreement: EpochHandshake::new(role),
            works: EpochResources::default(),
            trouble: None,
            past_trouble: None,
            began_here: false,
        }
    }

    pub fn is_running(&self) -> bool {
        self.agreement.phase == Phase::Running
    }

    pub fn has_run(&self) -> bool {
        self.works.params.is_some()
    }

    /// Something that rules out going on in this epoch.
    pub fn certain_fault(&mut self, session: &Session) -> Result<Option<LinkFault>> {
        if !self.is_running() {
            return Ok(self.works.setback.take());
        }
        let failed_work = session.with_comm(|comm| comm.link_fault())?;
        // Work can fail before the port's event is read, and the port's state makes the better cause.
        if failed_work.is_some() && session.service.nics.is_time_to_look(Instant::now(), LOOK_IS_FRESH_FOR) {
            session.service.refresh_nics(|_| true);
        }
        let change = self.works.changed_nic(session);
        self.began_here = change.is_some() && self.trouble.is_none();
        Ok(change.or(failed_work))
    }

    /// Nothing says that the network has failed the peer, which cannot help with a recovery until it runs again.
    pub fn only_waits_for_stopped_peer(&self, liveness: Liveness) -> bool {
        self.began_here && liveness == Liveness::Stopped
    }

    pub fn stall(&self, session: &Session) -> Result<Option<LinkFault>> {
        let stalled = session.with_comm(|comm: &mut Comm| comm.stalled_rail())?;
        Ok(stalled.map(|rail| {
            let nic = session.registry.lock().rails().get(usize::from(rail)).map(|nic| nic.name.clone());
            let (nic, stall) = (nic.unwrap_or_default(), session.service.config.stall.as_millis());
            LinkFault {
                rail: Some(rail),
                error: error!(Stall, "nothing sent on {nic} was acknowledged for {stall} ms"),
            }
        }))
    }

    /// Begins a trouble, or makes the present one graver.
    pub fn enter(&mut self, session: &Session, nature: OutageKind, cause: &str, now: Instant) -> &mut Outage {
        let trouble = self.trouble.get_or_insert_with(|| Outage::new(nature, now));
        if trouble.nature != OutageKind::Connecting {
            trouble.nature = if trouble.nature == OutageKind::Fault { OutageKind::Fault } else { nature };
            session.status.lock().trouble = Some((cause.to_owned(), trouble.began));
        }
        trouble.note(cause, now);
        trouble
    }

    /// Fences this end. True if the epoch was a relapse: it began a moment ago and moved nothing.
    pub fn abandon(&mut self, session: &Session, now: Instant) -> Result<bool> {
        let was_running = self.is_running();
        self.agreement.abandon(&mut self.works.at(session))?;
        let began = self.trouble.as_ref().map_or(now, |trouble| trouble.began);
        let past = self.past_trouble.take().filter(|(_, ended)| began < *ended + RELAPSE_WITHIN);
        let (true, Some((past, _)), Some(trouble)) =
            (was_running && !self.works.had_progress, past, &mut self.trouble)
        else {
            return Ok(false);
        };
        trouble.budget = past.budget;
        Ok(true)
    }

    /// One line for a fault, however many steps its repair takes.
    pub fn announce(&mut self, session: &Session, cause: &str) -> Result<()> {
        let Some(trouble) = self.trouble.as_mut().filter(|trouble| trouble.nature != OutageKind::Connecting)
        else {
            return Ok(());
        };
        // The peer is probably dead, which fails work too. `liveness` gives the verdict.
        if session.peer.refusal().is_some() {
            return Ok(());
        }
        let config = &session.service.config;
        if !config.recovery && trouble.nature != OutageKind::Planned {
            return Err(error!(
                RecoveryDisabled,
                "{cause}. NCCL_KEEL_RECOVERY=0 forbids a recovery: unset it"
            ));
        }
        if trouble.nature != OutageKind::Planned && !std::mem::replace(&mut trouble.announced, true) {
            let (hold, path) = (config.hold.as_secs_f32(), session.status.lock().path.clone());
            session.label(Event::fault("trouble", cause)).text("path", &path).record();
            // Sessions on one path may meet the same fault under different names.
            let topic = format!("fault on {path}");
            let level = session.level_of(&topic);
            log::log!(
                level,
                "{session}: fault: {cause}. No data is lost; looking for a path for up to {hold} s. Meanwhile \
                 check the cables, switch ports and addresses of {path}"
            );
        }
        Ok(())
    }

    /// The stall has ended by itself.
    pub fn calm(&mut self, session: &Session, now: Instant) {
        let Some(trouble) = self.trouble.take() else { return };
        session.status.lock().trouble = None;
        if trouble.announced {
            session
                .label(Event::fault("recovered", "the path works again"))
                .lasted(trouble.age(now))
                .record();
            let level = session.level_of("calm");
            log::log!(
                level,
                "{session}: recovered after {} ms: the path works again",
                trouble.age(now).as_millis()
            );
        }
    }

    pub fn prepare(&mut self, session: &Session, epoch: u32, params: EpochParams) -> Result<()> {
        if (epoch, Phase::Agreed) == (self.agreement.epoch, self.agreement.phase) {
            self.works.at(session).build(params)?;
        }
        Ok(())
    }

    /// Returns the trouble that the step has ended, if it has.
    pub fn take_step(&mut self, session: &Session, step: EpochMsg<QpSetInfo>) -> Result<Option<&Outage>> {
        let was_running = self.is_running();
        let nics_before = self.has_run().then(|| session.nics());
        self.agreement.handle(step, &mut self.works.at(session))?;
        let (Some(params), true) = (&self.works.params, self.is_running() && !was_running) else {
            return Ok(None);
        };
        let (now, path) = (Instant::now(), printable(&params.path));
        let trouble = self.trouble.take().unwrap_or_else(|| Outage::new(OutageKind::Planned, now));
        let peer_nics = peer_nics(session, params);
        if let Some(left) = nics_before.filter(|_| trouble.nature != OutageKind::Connecting) {
            session.count_on(left, &Counters { recoveries: 1, ..Counters::default() });
        }
        let mut status = session.status.lock();
        (status.epoch, status.path, status.peer_nics) = (self.agreement.epoch, path.clone(), peer_nics);
        let cause = status.trouble.take().map(|(cause, _)| cause).unwrap_or_default();
        status.recoveries += u32::from(trouble.nature != OutageKind::Connecting);
        if status.stage == Stage::Connecting && session.role == Role::Sender {
            status.stage = Stage::Ready;
        }
        drop(status);

        let event = match trouble.nature {
            OutageKind::Connecting => Event::lifecycle("session_running"),
            OutageKind::Planned => Event::lifecycle("path_changed").text("text", &cause),
            _ => Event::fault("recovered", format_args!("now on {path}")),
        };
        session
            .label(event)
            .text("path", &path)
            .count("epoch", self.agreement.epoch)
            .lasted(trouble.age(now))
            .record();
        let level = || session.level_of(&path);
        let took = trouble.age(now).as_millis();
        match trouble.nature {
            OutageKind::Connecting => log::debug!("{session}: connected on {path}"),
            OutageKind::Planned => log::log!(level(), "{session}: moved to {path} in {took} ms: {cause}"),
            _ => log::log!(level(), "{session}: recovered after {took} ms, now on {path}"),
        }
        Ok(Some(&self.past_trouble.insert((trouble, now)).0))
    }

    /// Keeps what a session in trouble knows up to date, and returns how the peer stands.
    pub fn look_around(&self, session: &Session, now: Instant) -> Liveness {
        if self.trouble.as_ref().is_some_and(|trouble| trouble.age(now) > NUDGE_AFTER) {
            session.peer.ping();
            if session.service.nics.is_time_to_look(now, LOOK_AGAIN_AFTER) {
                session.service.refresh_nics(|_| true);
            }
        }
        session.peer.liveness(now)
    }

    /// The error that ends a hold.
    pub fn held_in_vain(&self, session: &Session, liveness: Liveness, tried: &str) -> Error {
        let peer = match liveness {
            Liveness::Responsive => String::new(),
            Liveness::Stopped => {
                " The peer's host takes connections, but its process does not answer.".to_owned()
            }
            Liveness::Unreachable => match session.peer.refusal() {
                Some(refusal) => {
                    format!(" A failover needs TCP to the peer, but {refusal}: check any firewall.")
                }
                None => format!(" The peer's host seems gone: {}.", session.peer.why_unreachable()),
            },
        };
        let history = self.trouble.as_ref().map(Outage::history).unwrap_or_default();
        let hold = session.service.config.hold.as_secs_f32();
        error!(
            HoldExpired,
            "no path came back within {hold} s (NCCL_KEEL_HOLD_MSEC); check the cables, switch ports and the peer's \
             host.{peer} History: {history}.{tried}"
        )
    }
}

fn peer_nics(session: &Session, params: &EpochParams) -> Vec<String> {
    let inventory = session.peer.inventory.lock().clone();
    let nics = params.rails.iter().map(|rail| match session.role {
        Role::Sender => rail.pair.receiver,
        Role::Receiver => rail.pair.sender,
    });
    nics.map(|nic| inventory.as_ref().map(|known| printable(known.name(nic))).unwrap_or_default()).collect()
}
