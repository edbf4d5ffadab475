//! Finds rails that are nearly always busy, yet carry much less than similar ones.

use std::collections::{BTreeMap, HashMap};

use super::ports::{BadLinks, FaultSite, Link};
use super::process_index::{ProcessIndex, State};
use crate::describe::is_sender;

/// The share of time for which a rail must be busy to hold anyone up.
const BUSY_SHARE: f32 = 0.75;
/// The share below which a rail has been idle for some seconds. It decays, and never reaches zero.
const IDLE_SHARE: f32 = 0.01;
const BYTES_PER_MEGABIT: f64 = 125_000.0;

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub link: Link<'a>,
    pub busy_share: f32,
    /// The rate, multiplied by the number of connections that share its ports.
    pub bytes_per_s: f64,
    class: Class,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    speed_mbps: u64,
    /// The mean message's size. Small messages are slow on any rail.
    size_log2: u32,
}

pub struct SlowRail<'a> {
    pub sample: Sample<'a>,
    pub usual_bytes_per_s: f64,
}

/// The rails that are `factor` times slower than the median of similar ones, by the port or link that they share.
pub fn find<'a>(
    index: &ProcessIndex<'a>,
    stall_ms: u64,
    factor: f64,
) -> BTreeMap<FaultSite<'a>, Vec<SlowRail<'a>>> {
    let samples = samples(index, stall_ms);
    let mut rates = HashMap::<_, Vec<_>>::new();
    samples.iter().for_each(|sample| rates.entry(sample.class).or_default().push(sample.bytes_per_s));
    let median = |class: Class| {
        let sizes = class.size_log2.saturating_sub(2)..=class.size_log2 + 1;
        let classes = sizes.filter_map(|size_log2| rates.get(&Class { size_log2, ..class }));
        let mut similar: Vec<_> = classes.flatten().copied().collect();
        let middle = similar.len() / 2;
        *similar.select_nth_unstable_by(middle, f64::total_cmp).1
    };
    let usual: HashMap<_, _> = rates.keys().map(|&class| (class, median(class))).collect();
    let slow: Vec<_> = samples
        .into_iter()
        .map(|sample| SlowRail { sample, usual_bytes_per_s: usual[&sample.class] })
        .filter(|rail| rail.sample.busy_share >= BUSY_SHARE)
        .filter(|rail| rail.sample.bytes_per_s * factor < rail.usual_bytes_per_s)
        .collect();
    let (bad_links, mut sites) =
        (BadLinks::new(slow.iter().map(|rail| rail.sample.link)), BTreeMap::<_, Vec<_>>::new());
    slow.into_iter().for_each(|rail| sites.entry(bad_links.site(rail.sample.link)).or_default().push(rail));
    sites
}

fn samples<'a>(index: &ProcessIndex<'a>, stall_ms: u64) -> Vec<Sample<'a>> {
    let mut samples = Vec::new();
    for (waiter, entry) in
        index.entries.iter().enumerate().filter(|(_, entry)| entry.state == State::Responding)
    {
        let senders = entry.status.iter().flat_map(|process| &process.sessions).filter(|it| is_sender(it));
        for session in senders.filter(|session| session.ended_ns.is_none() && session.waiting_ms < stall_ms) {
            let Some(peer) = index.peer_of(session) else { continue };
            let Some(size) = session.counters.bytes.checked_div(session.counters.messages) else { continue };
            // A slow member leaves the others of a fused device nearly idle, and they are its best measure.
            if session.rails.iter().all(|rail| rail.busy_share < IDLE_SHARE) {
                continue;
            }
            for rail in &session.rails {
                let link = Link::of_rail(index, [waiter, peer], rail);
                // What a NIC sends to itself crosses no wire.
                let (Some(rate), true) = (rail.busy_bytes_per_s, link.ports[0] != link.ports[1]) else {
                    continue;
                };
                let nics = [entry.nic(&rail.nic), index[peer].nic(&rail.peer_nic)];
                let speed_mbps = nics.into_iter().flatten().map(|nic| nic.speed_mbps).min().unwrap_or(0);
                let class = Class { speed_mbps, size_log2: size.max(1).ilog2() };
                samples.push(Sample { link, busy_share: rail.busy_share, bytes_per_s: rate as f64, class });
            }
        }
    }
    let mut sharers = HashMap::<_, f64>::new();
    let directions = |sample: &Sample<'a>| [0, 1].map(|end| (end, sample.link.ports[end]));
    samples.iter().flat_map(directions).for_each(|direction| *sharers.entry(direction).or_default() += 1.0);
    for sample in &mut samples {
        let [out, into] = directions(sample).map(|direction| sharers[&direction]);
        // Connections that take turns each see the whole port, so the product may pass its speed.
        let max = (sample.class.speed_mbps as f64 * BYTES_PER_MEGABIT).max(sample.bytes_per_s);
        sample.bytes_per_s = (sample.bytes_per_s * out.max(into)).min(max);
    }
    samples
}
