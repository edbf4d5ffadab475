//! When a running session looks for a path anew because of a mark on a NIC, at either end: to leave that NIC, and to
//! return once the mark has gone. The search is a failover's, and the move a failback's.

use std::time::Instant;

use super::interface::{Action, Report};
use super::state::Machine;
use super::timers::{FAILBACK_POLL_INTERVAL, MAX_LEAVE_PAUSE, MIN_LEAVE_PAUSE, SHARED_PASS_LIFETIME};
use crate::control::message::SessionMsg;
use crate::error::{End, Error, error};
use crate::path::NicSet;
use crate::path::planner::{MarkedNics, Planner};
use crate::path::table::PathTable;

#[derive(Default)]
pub struct Avoidance {
    /// The sender's and the receiver's marked NICs, and the sum of all NICs' revisions, at the last poll.
    marked: [NicSet; 2],
    revisions: u32,
    /// The marks that are an operator's, since one may replace a penalty.
    operator_marks: usize,
    pair_penalties: usize,
    /// The reason to return, if a NIC that NCCL chose has lost its mark since the last search.
    restored: Option<Error>,
    /// When the search that is under way began, and in which epoch.
    search: Option<(Instant, u32)>,
    /// The searches since the marks last changed, and when the next may begin.
    searches: u32,
    not_before: Option<Instant>,
}

impl Avoidance {
    /// The reason for a search, and its planner, if one is due or under way.
    pub fn poll(
        &mut self,
        machine: &mut Machine,
        planner: &Planner,
        paths: &PathTable,
    ) -> Option<(Error, Planner)> {
        let now = machine.now;
        self.note_changes(machine, planner);
        if self.search.is_some_and(|(_, epoch)| epoch != machine.epoch()) {
            self.end_search(machine, planner, paths);
        }
        let reason = reason_to_leave(planner).or_else(|| self.restored.clone())?;
        if let Some(time) = self.not_before.filter(|&time| now < time) {
            machine.act(Action::PollAt(time));
            return None;
        }
        // Another session may be making the probes.
        machine.act(Action::PollAt(now + FAILBACK_POLL_INTERVAL));
        let (began, _) = *self.search.get_or_insert((now, machine.epoch()));
        // The QPs work, so only a fresh pass is worth giving them up for.
        let ignore_probes_before = began.checked_sub(SHARED_PASS_LIFETIME);
        let mut marks = planner.current.iter().filter_map(|rail| planner.mark(rail.pair));
        let marked_nics =
            if marks.any(|mark| !mark.is_penalty()) { MarkedNics::OnlyPenalised } else { MarkedNics::Barred };
        Some((
            reason,
            Planner { ignore_probes_before, marked_nics, retries_failures: false, ..planner.clone() },
        ))
    }

    pub fn is_first_search(&self) -> bool {
        self.searches == 0
    }

    /// The search's passes will be old by the time that it can act on them.
    pub fn restart_search(&mut self) {
        self.search = None;
    }

    /// If the session is still on a marked NIC, both ends report why, and it searches again later.
    pub fn end_search(&mut self, machine: &mut Machine, planner: &Planner, paths: &PathTable) {
        let pause = MAX_LEAVE_PAUSE.min(MIN_LEAVE_PAUSE * (1 << self.searches.min(16)));
        (self.search, self.restored) = (None, None);
        (self.searches, self.not_before) = (self.searches.saturating_add(1), Some(machine.now + pause));
        if let Some(mark) = reason_to_leave(planner) {
            let text = format!("{mark}, but no other path works. Tried: {}", planner.explain(paths));
            let reason = Error::caused_by(mark.cause(), text).at(mark.end());
            machine.send(SessionMsg::Stays((&reason).into()));
            machine.report(Report::Stays(reason));
            machine.act(Action::PollAt(machine.now + pause));
        }
    }

    fn note_changes(&mut self, machine: &Machine, planner: &Planner) {
        let sides = [&planner.sender, &planner.receiver];
        let marked = sides.map(|side| side.inventory.marked());
        let pair_penalties = planner.pair_penalties.len();
        let marks =
            sides.iter().flat_map(|side| side.inventory.indices().filter_map(|nic| side.inventory.mark(nic)));
        let operator_marks = marks.filter(|mark| !mark.is_penalty()).count();
        if (marked, pair_penalties, operator_marks) != (self.marked, self.pair_penalties, self.operator_marks)
        {
            let unmarked = (0..2).find_map(|end| {
                let gone = self.marked[end].without(marked[end]);
                let nic = sides[end].primary.iter().find(|&&nic| gone.contains(nic))?;
                Some(error!(Failback, "{} is back in use", sides[end].inventory.name_at_host(*nic)))
            });
            let is_away = planner.primary_pairs().into_iter().any(|pair| !planner.is_current(pair));
            let restored = unmarked.or(self.restored.take()).filter(|_| is_away);
            *self = Self { marked, pair_penalties, operator_marks, restored, ..Self::default() };
        }
        let revisions =
            sides.iter().flat_map(|side| side.inventory.indices().map(|nic| side.inventory.revision(nic)));
        let revisions = revisions.fold(0, u32::wrapping_add);
        if std::mem::replace(&mut self.revisions, revisions) != revisions {
            // A port may have come up.
            self.not_before = self.not_before.min(Some(machine.now + machine.config.failback));
        }
    }
}

/// The first mark on a NIC in use, or else on a pair.
fn reason_to_leave(planner: &Planner) -> Option<Error> {
    let mut nics = planner.current.iter().flat_map(|rail| {
        [(&planner.sender, rail.pair.sender, End::Local), (&planner.receiver, rail.pair.receiver, End::Peer)]
    });
    let of_nic = nics.find_map(|(side, nic, end)| {
        let (mark, name) = (side.inventory.mark(nic)?, || side.inventory.name_at_host(nic));
        Some(Error::caused_by(mark.cause(), format!("{} is {}", name(), mark.adjective())).at(end))
    });
    of_nic.or_else(|| {
        let rail = planner.current.iter().find(|rail| planner.pair_penalty(rail.pair).is_some())?;
        Some(error!(Penalised, "{} is penalised", planner.name(rail.pair)).at(End::Path))
    })
}
