//! Turns successive documents into rates.

use std::collections::{BTreeMap, HashMap};

use keel::observe::counters::Counters;
use keel::observe::status::Status;
use serde::Serialize;

use crate::document::Document;

/// A line of `keel top --json`, which is also a status document.
#[derive(Serialize)]
pub struct Sample {
    #[serde(flatten)]
    pub document: Document,
    /// The rates of each process, in order. `None` for one that is seen for the first time.
    pub rates: Vec<Option<ProcessRates>>,
}

#[derive(Serialize)]
pub struct ProcessRates {
    #[serde(flatten)]
    pub total: Rates,
    pub sessions: BTreeMap<u64, Rates>,
    pub nics: BTreeMap<String, Rates>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Rates {
    pub sent_bytes_per_s: f64,
    pub received_bytes_per_s: f64,
    pub messages_per_s: f64,
}

impl Rates {
    pub fn plus(self, other: Self) -> Self {
        Self {
            sent_bytes_per_s: self.sent_bytes_per_s + other.sent_bytes_per_s,
            received_bytes_per_s: self.received_bytes_per_s + other.received_bytes_per_s,
            messages_per_s: self.messages_per_s + other.messages_per_s,
        }
    }

    /// The rates between two samples. A counter that is new since the last began at zero.
    fn between(before: Option<&Counters>, now: &Counters, seconds: f64) -> Self {
        let rate =
            |count: fn(&Counters) -> u64| count(now).saturating_sub(before.map_or(0, count)) as f64 / seconds;
        Self {
            sent_bytes_per_s: rate(|counters| counters.bytes_sent),
            received_bytes_per_s: rate(|counters| counters.bytes.saturating_sub(counters.bytes_sent)),
            messages_per_s: rate(|counters| counters.messages),
        }
    }
}

impl ProcessRates {
    fn between(before: &Status, now: &Status) -> Option<Self> {
        let seconds = now.time_ns.checked_sub(before.time_ns).filter(|&nanos| nanos > 0)? as f64 / 1e9;
        let sessions: HashMap<_, _> =
            before.sessions.iter().map(|session| (session.id, &session.counters)).collect();
        let nics: HashMap<_, _> = before.nics.iter().map(|nic| (&nic.name, &nic.counters)).collect();
        let rates = |before: Option<&&Counters>, now| Rates::between(before.copied(), now, seconds);
        let sessions = now.sessions.iter().map(|it| (it.id, rates(sessions.get(&it.id), &it.counters)));
        let nics = now.nics.iter().map(|nic| (nic.name.clone(), rates(nics.get(&nic.name), &nic.counters)));
        let total = Rates::between(Some(&before.counters), &now.counters, seconds);
        Some(Self { total, sessions: sessions.collect(), nics: nics.collect() })
    }
}

/// Keeps each process's last status, by its socket.
#[derive(Default)]
pub struct Sampler(HashMap<String, Status>);

impl Sampler {
    pub fn sample(&mut self, document: Document) -> Sample {
        let processes = || document.processes.iter();
        let rates =
            processes().map(|now| ProcessRates::between(self.0.get(&now.origin.socket)?, now)).collect();
        self.0 = processes().map(|now| (now.origin.socket.clone(), now.status.clone())).collect();
        Sample { document, rates }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_the_process_s_own_clock() {
        let mut sampler = Sampler::default();
        let mut at = |millis: u64, bytes, bytes_sent, messages| {
            let counters = Counters { bytes, bytes_sent, messages, ..Counters::default() };
            let status = Status { time_ns: millis * 1_000_000, counters, ..Status::default() };
            sampler.sample(Document::of(status)).rates.remove(0).map(|rates| rates.total)
        };
        assert_eq!(at(1000, 100, 60, 1), None);
        let rates = Rates { sent_bytes_per_s: 200.0, received_bytes_per_s: 400.0, messages_per_s: 8.0 };
        assert_eq!(at(1500, 400, 160, 5), Some(rates));
        assert_eq!(at(1500, 400, 160, 5), None);
    }
}
