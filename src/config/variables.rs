//! The environment while it is being read: what was taken, and what nobody asked for.

use std::collections::BTreeMap;

use serde::Serialize;

use super::grammar::{Grammar, tidy};
use crate::error::{Result, error};

pub(super) const KEEL_PREFIX: &str = "NCCL_KEEL_";

/// A variable's text in force.
#[derive(Clone, Debug, Serialize)]
pub struct Value {
    pub variable: &'static str,
    pub text: String,
    /// False if the text is the default.
    pub set: bool,
}

pub(super) struct Variables {
    unread: BTreeMap<String, String>,
    values: Vec<Value>,
}

impl Variables {
    pub fn new(vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Self {
        let unread = vars
            .into_iter()
            .map(|(name, text)| (name.as_ref().to_owned(), tidy(text.as_ref()).to_owned()))
            .filter(|(_, text)| !text.is_empty())
            .collect();
        Self { unread, values: Vec::new() }
    }

    pub fn take<T>(&mut self, variable: &'static str, default: &str, grammar: impl Grammar<T>) -> Result<T> {
        let given = self.unread.remove(variable);
        let set = given.is_some();
        let text = given.unwrap_or_else(|| default.to_owned());
        let value = grammar.parse(&text).ok_or_else(|| {
            error!(InvalidUsage, "{variable}={text:?} is not valid: unset it, or give {}", grammar.accepts())
        })?;
        self.values.push(Value { variable, text, set });
        Ok(value)
    }

    pub fn unread_warnings(&self) -> Vec<String> {
        self.unread.keys().filter_map(|name| self.warning(name)).collect()
    }

    pub fn into_values(self) -> Vec<Value> {
        self.values
    }

    fn warning(&self, name: &str) -> Option<String> {
        // nccl.conf is not trimmed, so `NAME = value` there yields a name that ends in a space.
        let meant = name.trim().trim_start_matches('\u{feff}').to_ascii_uppercase();
        let ours = meant.starts_with(KEEL_PREFIX);
        if !ours && (!meant.starts_with("NCCL_IB_") || meant == "NCCL_IB_DISABLE") {
            return None;
        }
        let known = self.values.iter().map(|value| value.variable);
        let (edits, nearest) = known.map(|known| (strsim::levenshtein(&meant, known), known)).min()?;
        Some(if ours {
            format!("{name:?} is not a Keel setting and has no effect; the nearest is {nearest}")
        } else if edits <= 2 {
            format!("{name:?} has no effect on Keel; did you mean {nearest}?")
        } else {
            format!("{name:?} has no effect on Keel; `keel settings` lists the variables that do")
        })
    }
}
