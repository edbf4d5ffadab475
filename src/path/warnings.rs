//! What is amiss with a path that works.

use super::gids::Candidate;
use super::inventory::Inventory;
use super::planner::Planner;
use super::table::PathTable;
use super::{Pair, Rail};
use crate::device::ArpFlux;

pub struct Warning {
    /// Equal for warnings that say the same.
    pub topic: String,
    pub text: String,
}

/// The primary pairs that a new connection could not use. A mark has been reported where it was set.
pub fn detours(planner: &Planner, table: &PathTable) -> Vec<Warning> {
    let unused = planner.primary_pairs().into_iter().filter(|&pair| !planner.is_current(pair));
    unused
        .filter(|&pair| planner.mark(pair).is_none())
        .map(|pair| {
            let (name, reason) =
                (planner.name(pair), planner.failure_reason(table, pair).unwrap_or_default());
            let path = super::describe(&planner.current, |pair| planner.name(pair));
            Warning {
                text: format!("{name}, which NCCL chose, does not work ({reason}). Using {path}"),
                topic: name,
            }
        })
        .collect()
}

/// Standbys that are slower than the NICs that NCCL chose.
fn slower(planner: &Planner, rails: &[Rail]) -> Option<Warning> {
    let speed = planner.speed(rails.iter().map(|rail| rail.pair));
    let chosen = planner.speed(planner.primary_pairs());
    if !(1..chosen).contains(&speed) || !rails.iter().any(|rail| planner.is_standby(rail.pair)) {
        return None;
    }
    let factor = (10.0 * f64::from(chosen) / f64::from(speed)).round() / 10.0;
    let [speed, chosen] = [speed, chosen].map(|speed| f64::from(speed) / 1000.0);
    let path = super::describe(rails, |pair| planner.name(pair));
    Some(Warning {
        topic: format!("{speed} for {chosen} Gbit/s"),
        text: format!(
            "{path} is {factor} times slower than the NICs that NCCL chose: {speed} Gbit/s, not {chosen}. No faster \
             pair works; Keel keeps probing them, and moves when one does"
        ),
    })
}

/// A slower path, MTUs that differ along the rails, and rails that join unlike NICs if the user wants to hear of those.
pub fn of_rails(planner: &Planner, rails: &[Rail], warn_rail_local: bool) -> Vec<Warning> {
    let mut texts = Vec::new();
    for &Rail { pair, mtu, .. } in rails {
        let Ok((ours, theirs)) = planner.addresses(pair) else { continue };
        let (name, ours, theirs) = (planner.name(pair), ours.mtu, theirs.mtu);
        if mtu < ours.max(theirs) {
            let why = if mtu < ours.min(theirs) {
                "a switch between them drops larger packets"
            } else {
                "they differ"
            };
            texts.push(format!(
                "{name} runs with an MTU of {mtu}: the ports have {ours} and {theirs}, and {why}. Give every port on \
                 the way the same MTU"
            ));
        }
        if warn_rail_local && pair.sender != pair.receiver {
            texts.push(format!("{name} is not rail-local (NCCL_IB_WARN_RAIL_LOCAL)"));
        }
    }
    let others = texts.into_iter().map(|text| Warning { topic: text.clone(), text });
    slower(planner, rails).into_iter().chain(others).collect()
}

/// A pair of NICs runs on other addresses than those that were tried `first`, which failed or else were late.
pub fn other_gids(
    [sender, receiver]: [&Inventory; 2],
    pair: Pair,
    first: &Candidate,
    failure: Option<&str>,
    chosen: &Candidate,
) -> Warning {
    let (verdict, reason) = failure.map_or(("is late", String::new()), |reason| {
        ("does not carry RoCE", format!(". The first failed thus: {reason}"))
    });
    let name = pair.name_with_hosts(sender, receiver);
    Warning {
        text: format!(
            "on {name}, {first} {verdict}, so it uses {chosen}. Set NCCL_IB_ADDR_RANGE to spare this search{reason}"
        ),
        topic: format!("addresses of {}", sender.name(pair.sender)),
    }
}

/// That ARP may send a pair's packets to another NIC, at either end, and the remedy.
pub fn arp_flux(sender: &Inventory, receiver: &Inventory, pair: Pair) -> Option<String> {
    let at =
        |(end, nic): (&Inventory, u8)| Some(format!("on {}, {}", end.host, end.get(nic)?.arp_flux.as_ref()?));
    let mut ends: Vec<_> =
        [(receiver, pair.receiver), (sender, pair.sender)].into_iter().filter_map(at).collect();
    ends.dedup();
    (!ends.is_empty()).then(|| {
        format!("ARP probably sends RoCE to the wrong NIC: {}; {}", ends.join(", and "), ArpFlux::REMEDY)
    })
}
