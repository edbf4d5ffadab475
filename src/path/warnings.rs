//! What is amiss with a path that works.

use super::Rail;
use super::planner::Planner;
use super::table::PathTable;

pub struct Warning {
    /// Equal for warnings that say the same.
    pub topic: String,
    pub text: String,
}

/// The primary pairs that a new connection could not use.
pub fn detours(planner: &Planner, table: &PathTable) -> Vec<Warning> {
    let unused = planner.primary_pairs().into_iter().filter(|&pair| !planner.is_current(pair));
    unused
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

/// MTUs that differ along the rails, and rails that join unlike NICs if the user wants to hear of those.
pub fn of_rails(planner: &Planner, rails: &[Rail], warn_rail_local: bool) -> Vec<Warning> {
    let mut texts = Vec::new();
    for &Rail { pair, mtu } in rails {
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
    texts.into_iter().map(|text| Warning { topic: text.clone(), text }).collect()
}
