//! `NCCL_PROTO`, read for one fact: whether LL128 is certainly off.

use super::grammar::{Grammar, trim_value};

const FUNCTIONS: [&str; 5] = ["broadcast", "reduce", "allgather", "reducescatter", "allreduce"];
const PROTOCOLS: [&str; 3] = ["ll", "ll128", "simple"];

/// True if LL128 is certainly off. NCCL judges the variable itself, so text that is not understood here is only false.
pub(super) struct ExcludesLl128;

impl Grammar<bool> for ExcludesLl128 {
    fn parse(&self, text: &str) -> Option<bool> {
        Some(ll128_by_function(&text.to_ascii_lowercase()).is_some_and(|allowed| !allowed.contains(&true)))
    }

    fn accepts(&self) -> String {
        "`[^]protocol,...[;collective:[^]protocol,...]...`".into()
    }
}

fn ll128_by_function(text: &str) -> Option<[bool; FUNCTIONS.len()]> {
    let mut allowed = [true; FUNCTIONS.len()];
    for (position, clause) in text.split(';').map(trim_value).filter(|clause| !clause.is_empty()).enumerate()
    {
        match clause.split_once(':') {
            Some((function, list)) => {
                let function = FUNCTIONS.iter().position(|name| *name == trim_value(function))?;
                allowed[function] = allows_ll128(trim_value(list))?;
            }
            None if position == 0 => allowed.fill(allows_ll128(clause)?),
            None => return None,
        }
    }
    Some(allowed)
}

fn allows_ll128(list: &str) -> Option<bool> {
    let excluding = list.starts_with('^');
    let names: Vec<_> =
        list[excluding.into()..].split(',').map(trim_value).filter(|name| !name.is_empty()).collect();
    let understood = !names.is_empty() && names.iter().all(|name| PROTOCOLS.contains(name));
    understood.then(|| names.contains(&"ll128") != excluding)
}
