//! The environment while it is being read: what was taken, and what nobody asked for.

use std::collections::BTreeMap;

use serde::Serialize;

use super::grammar::{Grammar, trim_value};
use crate::error::{Result, error};

pub(super) const KEEL_PREFIX: &str = "NCCL_KEEL_";
/// How the variables of RCCL's own verbs and AINIC transports begin. Its core reads the others, whatever the plugin.
const RCCL_TRANSPORT_PREFIXES: [&str; 5] =
    ["RCCL_IB_", "RCCL_AINIC_", "RCCL_CTS_", "RCCL_GDR_FLUSH_", "RCCL_FORCE_ENABLE_GDRDMA"];

/// A variable's text in force.
#[derive(Clone, Debug, Serialize)]
pub struct Value {
    pub variable: &'static str,
    pub text: String,
    /// False if the variable is unset or empty.
    pub set: bool,
}

pub(super) struct Variables {
    /// The text of those that no setting has taken yet, as given.
    unread: BTreeMap<String, String>,
    /// The text of those that were taken, as given.
    pub given: BTreeMap<&'static str, String>,
    pub values: Vec<Value>,
    /// A warning for each variable that has one.
    pub warnings: BTreeMap<String, String>,
}

impl Variables {
    pub fn new(vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Self {
        let unread = vars
            .into_iter()
            .map(|(name, text)| (name.as_ref().to_owned(), text.as_ref().to_owned()))
            .filter(|(_, text)| !text.is_empty())
            .collect();
        Self { unread, given: BTreeMap::new(), values: Vec::new(), warnings: BTreeMap::new() }
    }

    /// Reads one variable. Fails only for Keel's own: a job may have run for years with a bad value in any other.
    pub fn take<T>(&mut self, variable: &'static str, default: &str, grammar: impl Grammar<T>) -> Result<T> {
        let given = self.unread.remove(variable);
        let trimmed = given.as_deref().map(trim_value).filter(|text| !text.is_empty());
        let (text, set) = (trimmed.unwrap_or(default), trimmed.is_some());
        let read = |text: &str| Some((grammar.parse(text)?, text.to_owned()));
        let (value, text) = match read(text) {
            Some(reading) => reading,
            None if variable.starts_with(KEEL_PREFIX) => {
                let accepts = grammar.accepts();
                return Err(error!(
                    InvalidUsage,
                    "{variable}={text:?} is not valid: unset it, or give {accepts}"
                ));
            }
            None => {
                let substitute = grammar.substitute(text).filter(|_| variable.starts_with("NCCL_"));
                let (value, taken) = (substitute.as_deref().and_then(read))
                    .or_else(|| read(default))
                    .expect("each default fits its own grammar");
                let shown = if taken.is_empty() { "unset".into() } else { taken.escape_debug().to_string() };
                let warning = format!("{variable}={text:?} is read as {shown}; give {}", grammar.accepts());
                self.warnings.insert(variable.into(), warning);
                (value, taken)
            }
        };
        self.values.push(Value { variable, text, set });
        self.given.extend(given.map(|given| (variable, given)));
        Ok(value)
    }

    /// Warns of variables that have no effect. Call it after the last [`Variables::take`].
    pub fn note_unread(&mut self) {
        for (name, _) in self.unread.iter().filter(|(_, text)| !trim_value(text).is_empty()) {
            if let Some(warning) = self.unread_warning(name) {
                self.warnings.insert(name.clone(), warning);
            }
        }
    }

    fn unread_warning(&self, name: &str) -> Option<String> {
        // nccl.conf is not trimmed, so `NAME = value` there yields a name that ends in a space.
        let meant = name.trim().trim_start_matches('\u{feff}').to_ascii_uppercase();
        let is_keels = meant.starts_with(KEEL_PREFIX);
        let is_nccls = meant.starts_with("NCCL_IB_") && meant != "NCCL_IB_DISABLE";
        let is_rccls = RCCL_TRANSPORT_PREFIXES.iter().any(|prefix| meant.starts_with(prefix));
        if !(is_keels || is_nccls || is_rccls) {
            return None;
        }
        let known = self.values.iter().map(|value| value.variable);
        let (edits, nearest) = known.map(|known| (strsim::levenshtein(&meant, known), known)).min()?;
        if is_keels {
            return Some(format!(
                "{name:?} is not a Keel setting and has no effect; the nearest is {nearest}"
            ));
        }
        let more = if edits <= 2 {
            format!("; did you mean {nearest}?")
        } else if is_rccls {
            ", which replaces RCCL's verbs and AINIC transports".into()
        } else if meant.starts_with("NCCL_IB_RESILIENCY_") {
            ", whose own failover is on unless NCCL_KEEL_RECOVERY=0".into()
        } else {
            "; `keel settings` lists the variables that do".into()
        };
        Some(format!("{name:?} has no effect on Keel{more}"))
    }
}
