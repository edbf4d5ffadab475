//! Compares a pair of NICs with a standby by load probes, one at a time, and says where any trouble is.
//!
//! A slow connection proves nothing by itself: its NIC may be full of other traffic, or the whole fabric may be slow.
//! So a NIC is blamed only if it carries little in all, on every route, before and after a standby has carried much.

use super::Pair;
use super::penalty::Flaw;
use crate::error::End;
use crate::observe::status::Degradation;

/// A path is far better than another if it carries this many times as much.
pub const MIN_ADVANTAGE: u64 = 4;
/// A penalised pair has recovered once it is within this factor of a standby, and well above its old rate.
const RECOVERY_FACTOR: u64 = 2;

/// A load probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Standby,
    /// The pair, with the flow label that is in use.
    Own,
    /// The pair, with a new flow label. Two may be needed, since one may take the same route.
    OtherRoute(u8),
    /// The pair, with that end's NIC replaced by the standby's.
    OtherSender,
    OtherReceiver,
    OwnAgain,
    StandbyAgain,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Probe(Step),
    /// Find out what the pair's two NICs have carried since the comparison began.
    ReadNics,
    Done(Verdict),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The standby is no better, or a NIC of the pair is full.
    NoWorse,
    Unclear,
    /// The latest new flow label is far better than the one in use.
    BadRoute,
    /// [`End::Local`] is the sender's NIC.
    Flawed {
        end: End,
        rate: u64,
        standby_rate: u64,
        has_link_errors: bool,
    },
    Recovered,
    NotRecovered,
}

#[derive(Clone, Copy)]
pub enum Question {
    /// Why do the connections on this pair carry only this much?
    WhySlow { rate: u64 },
    /// Has this end of it recovered?
    HasRecovered { end: End, flaw: Flaw },
}

/// What this process's connections have carried on one NIC, just before and during the comparison.
#[derive(Clone, Copy)]
pub struct NicUse {
    pub rate: u64,
    pub has_link_errors: bool,
}

/// Rates are in bytes a second.
pub struct Comparison {
    pub pair: Pair,
    /// The pair itself, if it has none.
    standby: Pair,
    question: Question,
    has_flow_labels: bool,
    /// Its QPs have lately lost packets.
    pub is_lossy: bool,
    /// What its connections carry on a standby, if they have left it. A probe that shares that standby gets less.
    pub rate_away: u64,
    rates: Vec<(Step, u64)>,
    /// The sender's and the receiver's: after the first probe, and after the last.
    uses: Vec<[NicUse; 2]>,
}

impl Comparison {
    pub fn new(pair: Pair, standby: Pair, question: Question, has_flow_labels: bool) -> Self {
        Self {
            pair,
            standby,
            question,
            has_flow_labels,
            is_lossy: false,
            rate_away: 0,
            rates: Vec::new(),
            uses: Vec::new(),
        }
    }

    pub fn pair_of(&self, step: Step) -> Pair {
        match step {
            Step::Standby | Step::StandbyAgain => self.standby,
            Step::Own | Step::OwnAgain | Step::OtherRoute(_) => self.pair,
            Step::OtherSender => Pair { sender: self.standby.sender, ..self.pair },
            Step::OtherReceiver => Pair { receiver: self.standby.receiver, ..self.pair },
        }
    }

    /// A probe that failed has a rate of 0.
    pub fn record(&mut self, step: Step, rate: u64) {
        self.rates.push((step, rate));
    }

    pub fn record_use(&mut self, uses: [NicUse; 2]) {
        self.uses.push(uses);
    }

    pub fn next(&self) -> Next {
        let verdict = match self.question {
            Question::WhySlow { rate } => self.explain(rate),
            Question::HasRecovered { end, flaw } => self.retest(end, flaw),
        };
        verdict.map_or_else(|next| next, Next::Done)
    }

    fn rate(&self, step: Step) -> Result<u64, Next> {
        self.nth_rate(step, 0)
    }

    /// Whether the step's rate meets `bar`. On a lossy link one probe may be lucky, so there it must twice.
    fn meets(
        &self,
        step: Step,
        is_lossy: bool,
        bar: impl Fn(u64) -> Result<bool, Next>,
    ) -> Result<bool, Next> {
        Ok(bar(self.rate(step)?)? && (!is_lossy || bar(self.nth_rate(step, 1)?)?))
    }

    fn nth_rate(&self, step: Step, n: usize) -> Result<u64, Next> {
        // A standby may share a NIC with the pair.
        let step = match step {
            Step::OtherSender | Step::OtherReceiver if self.pair_of(step) == self.pair => Step::Own,
            Step::OtherSender | Step::OtherReceiver if self.pair_of(step) == self.standby => Step::Standby,
            step => step,
        };
        self.rates
            .iter()
            .filter(|(known, _)| *known == step)
            .nth(n)
            .map(|&(_, rate)| rate)
            .ok_or(Next::Probe(step))
    }

    fn uses(&self, reading: usize) -> Result<[NicUse; 2], Next> {
        self.uses.get(reading).copied().ok_or(Next::ReadNics)
    }

    fn explain(&self, rate: u64) -> Result<Verdict, Next> {
        let standby = self.rate(Step::Standby)?.max(self.rate_away);
        let is_low = |rate: u64| rate.saturating_mul(MIN_ADVANTAGE) < standby;
        if !is_low(rate) {
            // A probe of a standby may have met a dead or crowded route.
            let is_alike = (rate / RECOVERY_FACTOR..rate.saturating_mul(RECOVERY_FACTOR)).contains(&standby);
            return Ok(if is_alike { Verdict::NoWorse } else { Verdict::Unclear });
        }
        // Loss costs a short probe less than it costs the job, whose messages end in timeouts.
        let is_worse = |probe: u64, than: u64| match self.is_lossy {
            true => probe.saturating_mul(3) < than.saturating_mul(2),
            false => probe.saturating_mul(MIN_ADVANTAGE) < than,
        };
        let is_good = |step| self.meets(step, self.is_lossy, |rate| Ok(!is_worse(rate, standby)));
        // Beside a NIC that carries much, only the other can be at fault. That is asked first, as it adds nothing to the load.
        match self.uses(0)?.map(|nic| is_low(nic.rate)) {
            [false, false] => return Ok(Verdict::NoWorse),
            [true, false] if is_good(Step::OtherReceiver)? => return Ok(Verdict::NoWorse),
            [false, true] if is_good(Step::OtherSender)? => return Ok(Verdict::NoWorse),
            _ => {}
        }
        let own = self.rate(Step::Own)?;
        if is_good(Step::Own)? {
            return Ok(Verdict::Unclear);
        }
        for route in (0..2).filter(|_| self.has_flow_labels) {
            if is_good(Step::OtherRoute(route))? {
                // The first probe may have met a burst of other traffic.
                let other = self.rate(Step::OtherRoute(route))?;
                let is_better = is_worse(own, other) && is_worse(self.rate(Step::OwnAgain)?, other);
                return Ok(if is_better { Verdict::BadRoute } else { Verdict::Unclear });
            }
        }
        if self.standby == self.pair {
            return Ok(Verdict::Unclear);
        }
        let cures = [is_good(Step::OtherSender)?, is_good(Step::OtherReceiver)?];
        // What has stopped the whole fabric for a while would stop the standby too.
        let again = self.rate(Step::OwnAgain)?;
        let own = if self.is_lossy { own.midpoint(again) } else { own.max(again) };
        if !is_worse(own, standby) || !is_worse(own, self.rate(Step::StandbyAgain)?.max(self.rate_away)) {
            return Ok(Verdict::Unclear);
        }
        let uses = self.uses(1)?;
        let at_fault = match (cures, uses.map(|nic| nic.has_link_errors)) {
            ([false, false], errors @ ([true, false] | [false, true])) => errors,
            ([true, false] | [false, true], _) => cures,
            _ => self.break_tie(standby, uses.map(|nic| is_low(nic.rate)))?,
        };
        let (end, suspects) = match at_fault {
            [true, false] => (End::Local, &uses[..1]),
            [false, true] => (End::Peer, &uses[1..]),
            _ => (End::Path, &uses[..]),
        };
        let carried = suspects.iter().map(|nic| nic.rate).fold(0, u64::max);
        let has_link_errors = suspects.iter().any(|nic| nic.has_link_errors);
        Ok(match is_low(carried) {
            true => Verdict::Flawed { end, rate: own.max(carried), standby_rate: standby, has_link_errors },
            false => Verdict::NoWorse,
        })
    }

    /// Whether the sender and the receiver are at fault, where the job may have shared the sound NIC with its probes.
    /// A probe that carried nothing may have crossed rails that do not meet, and tells nothing.
    fn break_tie(&self, standby: u64, carries_little: [bool; 2]) -> Result<[bool; 2], Next> {
        let steps = [Step::OtherSender, Step::OtherReceiver];
        let first = [self.rate(steps[0])?, self.rate(steps[1])?];
        if first.contains(&0) {
            return Ok([false; 2]);
        }
        if self.rate_away > 0 && carries_little[0] != carries_little[1] {
            return Ok(carries_little);
        }
        if !self.is_lossy {
            return Ok([false; 2]);
        }
        let second = [self.nth_rate(steps[0], 1)?, self.nth_rate(steps[1], 1)?];
        let mean = [0, 1].map(|end| first[end].midpoint(second[end]));
        let cures = |end: usize| mean[end] > standby / 2 && mean[end] / 2 > mean[1 - end];
        Ok([0, 1].map(|end| !second.contains(&0) && cures(end)))
    }

    /// The job's traffic may fill the healthy end, and the standby. So the penalised NIC is first tried with another
    /// partner, and must also beat its own old rate.
    fn retest(&self, end: End, flaw: Flaw) -> Result<Verdict, Next> {
        // Halfway, on a logarithmic scale. A lossy link's rate varies too much for a lower bar.
        let old_rate = flaw.rate.max(flaw.standby_rate / MIN_ADVANTAGE.pow(2));
        let least = (u128::from(old_rate) * u128::from(flaw.standby_rate)).isqrt() as u64;
        let first = match end {
            End::Local => Step::OtherReceiver,
            End::Peer => Step::OtherSender,
            End::Path => Step::Own,
        };
        let bar =
            |rate: u64| Ok(rate > least && rate.saturating_mul(RECOVERY_FACTOR) >= self.rate(Step::Standby)?);
        for step in [first, Step::Own] {
            if self.meets(step, flaw.reason == Degradation::Lossy, bar)? {
                return Ok(Verdict::Recovered);
            }
        }
        Ok(Verdict::NotRecovered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The end that is blamed for a lossy pair, given the rates with another sender and with another receiver.
    fn blamed(other_sender: [u64; 2], other_receiver: [u64; 2]) -> End {
        let [pair, standby] = [0, 1].map(|nic| Pair { sender: nic, receiver: nic });
        let mut comparison = Comparison::new(pair, standby, Question::WhySlow { rate: 2 }, true);
        comparison.is_lossy = true;
        let (mut senders, mut receivers) = (other_sender.into_iter(), other_receiver.into_iter());
        loop {
            match comparison.next() {
                Next::Probe(step @ (Step::Standby | Step::StandbyAgain)) => comparison.record(step, 100),
                Next::Probe(step @ Step::OtherSender) => comparison.record(step, senders.next().unwrap()),
                Next::Probe(step @ Step::OtherReceiver) => comparison.record(step, receivers.next().unwrap()),
                Next::Probe(step) => comparison.record(step, 15),
                Next::ReadNics => comparison.record_use([NicUse { rate: 2, has_link_errors: false }; 2]),
                Next::Done(Verdict::Flawed { end, .. }) => return end,
                Next::Done(verdict) => panic!("{verdict:?}"),
            }
        }
    }

    #[test]
    fn a_lossy_end_is_told_although_the_job_slows_a_probe_of_the_sound_one() {
        assert_eq!(blamed([100, 40], [10, 25]), End::Local);
        assert_eq!(blamed([10, 25], [40, 100]), End::Peer);
        for [one, other] in
            [[[10, 25], [3, 5]], [[100, 40], [0, 0]], [[55, 60], [45, 0]], [[100, 90], [95, 100]]]
        {
            assert_eq!(blamed(one, other), End::Path);
        }
    }
}
