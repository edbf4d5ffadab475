//! The results in words and a table.

use std::collections::{BTreeMap, BTreeSet};

use super::link::{Link, State};
use super::rank_info::Nic;
use super::results::{Kind, Outlier, Results};
use crate::output::{Tone, abridged, aligned, printable};
use crate::units::{bytes, figure, plural};

/// With more links than this, the table has a row for each rail instead.
const MAX_ROWS: usize = 32;
const MAX_OUTLIERS: usize = 20;
const MAX_WARNINGS: usize = 5;
const MAX_RANGES: usize = 16;
const SEE_JSON: &str = ", which --json lists";

pub fn render(results: &Results) -> String {
    let lines = |lines: Vec<String>| lines.into_iter().map(|line| printable(line) + "\n").collect::<String>();
    let table = if results.links.len() <= MAX_ROWS { by_link(results) } else { by_rail(results) };
    let mut ending = vec![verdict(results)];
    let findings = abridged(results.outliers.iter().map(finding), MAX_OUTLIERS, SEE_JSON);
    ending.extend(findings.iter().map(|line| format!("  {line}")));
    let mut notes = notes(results);
    notes.extend(abridged(warnings(results), MAX_WARNINGS, SEE_JSON));
    [lines(heading(results)), table, lines(notes), lines(ending)].join("\n").replace("\n\n\n", "\n\n")
}

/// A table without colour: mpirun gives a rank a terminal, even if its own output goes to a file.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    aligned(header, rows.map(|row| (row, Tone::Plain))).into_iter().map(|(line, _)| line + "\n").collect()
}

/// What was measured, and on what.
pub fn heading(results: &Results) -> Vec<String> {
    let hosts: BTreeSet<_> = results.ranks.iter().map(|rank| &rank.host).collect();
    let (pairs, one_rail) = match (results.ranks.len(), results.all_pairs) {
        (2, _) => ("one pair", "one rail"),
        (_, true) => ("all pairs", "one rail each"),
        (_, false) => ("neighbours in a ring", "one rail each"),
    };
    let rails = if results.all_rails { "all rails" } else { one_rail };
    let mut lines = vec![format!(
        "{} on {}: {pairs} on {rails}, {} in {}, with messages of {}.",
        plural(results.ranks.len(), "rank"),
        plural(hosts.len(), "host"),
        plural(results.links.len(), "link"),
        plural(results.rounds, "round"),
        bytes(results.load.message_bytes as u64),
    )];
    if !results.emulated_by.is_empty() {
        let emulators = results.emulated_by.join(" and ");
        lines.push(format!(
            "EMULATED: these figures come from {emulators}, and say nothing about a real NIC."
        ));
    }
    lines
}

/// What the verdict does not cover.
pub fn notes(results: &Results) -> Vec<String> {
    let mut notes = Vec::new();
    let loopback = results.links.iter().filter(|link| link.loopback).count();
    if loopback > 0 {
        let all = results.links.len();
        notes.push(format!("Loopback ({loopback} of {all}): both ranks use one NIC, so no cable is tested."));
    }
    let ends = results.links.iter().flat_map(|link| &link.ends);
    let measured: BTreeSet<_> = ends.filter_map(|end| Some((&end.host, end.nic.as_ref()?))).collect();
    let nics = results.ranks.iter().flat_map(|rank| rank.nics.iter().map(move |nic| (&rank.host, nic)));
    let unmeasured = |keep: fn(&Nic) -> bool| {
        &BTreeSet::from_iter(nics.clone().filter(|(_, nic)| keep(nic)).map(|(host, nic)| (host, &nic.name)))
            - &measured
    };
    let left_out = unmeasured(|nic| nic.device.is_some()).len();
    if left_out > 0 {
        notes.push(format!("Not measured: {}. --all-rails covers every one.", plural(left_out, "NIC")));
    }
    let down = unmeasured(|nic| nic.device.is_none());
    if !down.is_empty() {
        let names = down.iter().map(|(host, nic)| printable(format!("{host} {nic}")));
        notes.push(format!("Down, and in no link: {}.", abridged(names, MAX_RANGES, SEE_JSON).join(", ")));
    }
    if results.links.len() == 1 && results.healthy {
        notes.push("One link has no other to be compared with. --min-gbps sets what it must carry.".into());
    }
    notes
}

pub fn warnings(results: &Results) -> Vec<String> {
    results.warnings.iter().map(|warning| format!("Keel at {warning}")).collect()
}

pub fn verdict(results: &Results) -> String {
    let (all, bad) =
        (results.links.len(), results.links.iter().filter(|link| link.state != State::Ok).count());
    let typical = results.standard.map(|standard| {
        let (gbps, latency) = (figure(standard.typical_gbps), figure(standard.typical_latency_us));
        format!(" Typical: {gbps} Gbit/s and {latency} us.")
    });
    let typical = typical.unwrap_or_default();
    match bad {
        0 => format!("Healthy: no link is slow or broken, and the data checked was intact.{typical}"),
        _ => format!("NOT HEALTHY: {bad} of {}.{typical}", plural(all, "link")),
    }
}

pub fn finding(outlier: &Outlier) -> String {
    let kind = match outlier.kind {
        Kind::Link => "link ",
        Kind::Nic => "NIC ",
        Kind::Host => "host ",
        Kind::Rank | Kind::Rail => "",
    };
    format!("{kind}{}: {}", outlier.name, outlier.detail)
}

fn by_link(results: &Results) -> String {
    let row = |link: &Link| {
        let ([a, b], cell) = (&link.ends, |value: Option<f64>| value.map_or("-".into(), figure));
        [
            format!("{} {}", a.rank, a.place()),
            format!("{} {}", b.rank, b.place()),
            link.rail.to_string(),
            cell(link.latency_us),
            cell(link.gbps.map(|both| both[0])),
            cell(link.gbps.map(|both| both[1])),
            format!("{}{}", link.state.word(), if link.loopback { ", loopback" } else { "" }),
        ]
    };
    let header = ["RANK A", "RANK B", "RAIL", "LATENCY US", "GBIT/S A>B", "GBIT/S B>A", "STATE"];
    table(header, results.links.iter().map(row))
}

fn by_rail(results: &Results) -> String {
    let mut rails: BTreeMap<_, Vec<&Link>> = BTreeMap::new();
    results.links.iter().for_each(|link| rails.entry((link.loopback, link.rail)).or_default().push(link));
    let row = |((loopback, rail), links): ((bool, usize), Vec<&Link>)| {
        [
            format!("{rail}{}", if loopback { ", loopback" } else { "" }),
            links.len().to_string(),
            links.iter().filter(|link| link.state != State::Ok).count().to_string(),
            spread(links.iter().filter_map(|link| link.latency_us).collect()),
            spread(links.iter().filter_map(|link| link.gbps).flatten().collect()),
        ]
    };
    let header = ["RAIL", "LINKS", "BAD", "LATENCY US MIN/MEDIAN/MAX", "GBIT/S MIN/MEDIAN/MAX"];
    table(header, rails.into_iter().map(row))
}

fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return "-".into() };
    [0, last / 2, last].map(|index| figure(values[index])).join(" / ")
}

/// `rank 3`, or `ranks 1-4, 7`. The ranks come in rising order.
pub fn ranks_in_words(ranks: impl Iterator<Item = usize>) -> String {
    let mut ranges: Vec<(usize, usize)> = Vec::new();
    for rank in ranks {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == rank => *last = rank,
            _ => ranges.push((rank, rank)),
        }
    }
    let word = |&(first, last): &(usize, usize)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let words: Vec<_> = ranges.iter().take(MAX_RANGES).map(word).collect();
    let is_one = matches!(ranges[..], [(first, last)] if first == last);
    let more = if ranges.len() > MAX_RANGES { " and more" } else { "" };
    format!("{} {}{more}", if is_one { "rank" } else { "ranks" }, words.join(", "))
}
