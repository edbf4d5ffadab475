//! Both ends' NICs as the sender sees them at one moment, and what it concludes from the book about them.

use std::sync::Arc;
use std::time::Instant;

use crate::control::message::{EpochParams, TrafficClass, printable};
use crate::path::inventory::Inventory;
use crate::path::planner::{Planner, Side, TOO_FAR_FOR_GPU};
use crate::path::{NicSet, Rail};
use crate::rdma::fault::LinkFault;
use crate::recovery::outage::OutageKind;
use crate::recovery::state::RecoveryState;
use crate::session::Session;
use crate::sys::random::nonce;
use crate::transfer::{MAX_QPS, QpLayout};

pub struct View {
    sender: End,
    receiver: End,
    subnet_prefix: Option<u8>,
}

struct End {
    inventory: Arc<Inventory>,
    primary: Vec<u8>,
    allowed: NicSet,
}

impl End {
    fn side(&self) -> Side<'_> {
        Side { inventory: &self.inventory, primary: &self.primary, allowed: self.allowed }
    }
}

impl View {
    /// `None` until the peer has sent its inventory.
    pub fn of(session: &Session, remote_home: &[u8], remote_reach: NicSet) -> Option<Self> {
        let (config, inventory) = (&session.service.config, session.peer.inventory.lock().clone()?);
        let primary = session.device.members.iter().map(|nic| nic.index as u8).collect();
        Some(Self {
            sender: End { inventory: session.service.nics.inventory(), primary, allowed: session.reach() },
            receiver: End { inventory, primary: remote_home.to_vec(), allowed: remote_reach },
            subnet_prefix: config.subnet_aware_routing.then_some(config.subnet_prefix_len),
        })
    }

    pub fn planner<'a>(&'a self, course: &'a RecoveryState) -> Planner<'a> {
        let trust_from = course.trouble.as_ref().and_then(|trouble| trouble.trust_from);
        Planner { current: course.works.rails(), trust_from, ..self.bare_planner() }
    }

    fn bare_planner(&self) -> Planner<'_> {
        let (sender, receiver) = (self.sender.side(), self.receiver.side());
        Planner { sender, receiver, current: &[], trust_from: None, subnet_prefix: self.subnet_prefix }
    }

    pub fn params(&self, session: &Session, rails: Vec<Rail>, class: TrafficClass) -> EpochParams {
        let config = &session.service.config;
        // A bond hashes each queue pair onto one member.
        let members =
            |end: &End, nic| end.inventory.get(nic).map_or(1, |state| usize::from(state.bond_members));
        let bonds = rails.iter().map(|Rail { pair, .. }| {
            members(&self.sender, pair.sender).max(members(&self.receiver, pair.receiver))
        });
        let layout = QpLayout {
            rails: rails.len() as u8,
            qps_per_rail: bonds.fold(config.qps_per_connection, usize::max).min(MAX_QPS / rails.len()) as u8,
            split_on_every_qp: config.split_data_on_qps,
            seed: nonce(),
        };
        EpochParams { path: self.describe(&rails), rails, layout, class }
    }

    fn describe(&self, rails: &[Rail]) -> String {
        let planner = self.bare_planner();
        let names = rails.iter().map(|rail| format!("{} (MTU {})", planner.name(rail.pair), rail.mtu));
        printable(&names.collect::<Vec<_>>().join(" and "))
    }

    /// Why the path that the session is on does not work, if that is known.
    pub fn objection_to(&self, session: &Session, course: &RecoveryState) -> Option<String> {
        let (planner, book) = (self.planner(course), session.peer.paths.lock());
        planner.current.iter().find_map(|rail| planner.failure_reason(&book, rail.pair))
    }

    /// When the last of the present rails passed its probe. `None` if one passed only after a wait.
    pub fn passed_promptly_at(&self, session: &Session, course: &RecoveryState) -> Option<Instant> {
        let (planner, book) = (self.planner(course), session.peer.paths.lock());
        let passed =
            |rail: &Rail| Some(planner.result(&book, rail.pair).filter(|_| !book.is_sluggish(rail.pair))?.at);
        planner.current.iter().map(passed).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    pub fn is_proven(&self, session: &Session, course: &RecoveryState) -> bool {
        let (planner, book) = (self.planner(course), session.peer.paths.lock());
        planner
            .current
            .iter()
            .all(|rail| planner.result(&book, rail.pair).is_some_and(|result| result.outcome.is_ok()))
    }

    pub fn has_lost_the_best(&self, session: &Session, course: &RecoveryState) -> bool {
        let (planner, book) = (self.planner(course), session.peer.paths.lock());
        planner.best_pairs().into_iter().all(|pair| planner.failure_reason(&book, pair).is_some())
    }

    /// Says once for a trouble that the NICs near the GPU have failed, and that others are out of bounds.
    pub fn mention_gpu_limit(&self, session: &Session, course: &mut RecoveryState) {
        let bars_a_nic = |end: &End| {
            let is_usable = |nic| end.inventory.get(nic).is_some_and(|state| state.address.is_ok());
            end.inventory.indices().any(|nic| is_usable(nic) && !end.allowed.contains(nic))
        };
        let is_news =
            course.trouble.as_ref().is_some_and(|trouble| trouble.announced && !trouble.told_of_gpu);
        if is_news
            && [&self.sender, &self.receiver].into_iter().any(bars_a_nic)
            && self.has_lost_the_best(session, course)
        {
            course.trouble.iter_mut().for_each(|trouble| trouble.told_of_gpu = true);
            let level = session.level_of(TOO_FAR_FOR_GPU);
            log::log!(level, "{session}: holding, although other NICs are up: {TOO_FAR_FOR_GPU}");
        }
    }

    pub fn tried(&self, session: &Session, course: &RecoveryState) -> String {
        format!(" Tried: {}", printable(&self.planner(course).explain(&session.peer.paths.lock())))
    }

    /// Holds a fault against the rail of the last attempt that it names, or against all.
    pub fn blame(&self, session: &Session, course: &RecoveryState, fault: &LinkFault) {
        let (rails, now) = (&course.works.attempted, Instant::now());
        let began = course.trouble.as_ref().map_or(now, |trouble| trouble.began);
        let (planner, mut book) = (self.bare_planner(), session.peer.paths.lock());
        for (_, rail) in rails
            .iter()
            .enumerate()
            .filter(|&(index, _)| fault.rail.is_none_or(|rail| index == usize::from(rail)))
        {
            book.record(rail.pair, planner.revisions(rail.pair), Err(fault.error.to_string()), now);
            book.note_fault(rail.pair, began, now);
        }
    }

    /// An epoch has begun on `rails`. Notes which were left, and says once for each peer what is amiss.
    pub fn review(
        &self,
        session: &Session,
        before: &[Rail],
        rails: &[Rail],
        nature: OutageKind,
        began: Instant,
    ) {
        let (planner, peer) = (self.bare_planner(), &session.peer);
        let is_used = |pair| rails.iter().any(|rail| rail.pair == pair);
        let mut remarks = Vec::new();
        let mut book = peer.paths.lock();
        for rail in before.iter().filter(|rail| nature == OutageKind::Fault && !is_used(rail.pair)) {
            book.note_fault(rail.pair, began, Instant::now());
        }
        for pair in planner
            .primary_pairs()
            .into_iter()
            .filter(|&pair| nature == OutageKind::Connecting && !is_used(pair))
        {
            let (name, reason) =
                (planner.name(pair), planner.failure_reason(&book, pair).unwrap_or_default());
            let text =
                format!("{name}, which NCCL chose, does not work ({reason}). Using {}", self.describe(rails));
            remarks.push((name, text));
        }
        drop(book);
        for Rail { pair, mtu } in rails {
            let Ok((ours, theirs)) = planner.addresses(*pair) else { continue };
            let name = planner.name(*pair);
            if *mtu < ours.mtu.max(theirs.mtu) {
                let culprit = if *mtu < ours.mtu.min(theirs.mtu) {
                    "a switch between them drops larger packets"
                } else {
                    "they differ"
                };
                let text = format!(
                    "{name} runs with an MTU of {mtu}: the ports have {} and {}, and {culprit}. Give every port on the \
                     way the same MTU",
                    ours.mtu, theirs.mtu
                );
                remarks.push((text.clone(), text));
            }
            if session.service.config.warn_rail_local && pair.sender != pair.receiver {
                let text = format!("{name} is not rail-local (NCCL_IB_WARN_RAIL_LOCAL)");
                remarks.push((text.clone(), text));
            }
        }
        for (_, text) in
            remarks.iter().filter(|(topic, _)| session.service.mentions.is_first(peer.key, topic))
        {
            log::warn!("connections to {}: {}", peer.name, printable(text));
        }
    }
}
