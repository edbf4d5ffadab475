//! What a check found, and what to do about it.

use serde::{Deserialize, Serialize};

/// What is checked, in the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Nccl,
    Settings,
    Plugin,
    Verbs,
    Devices,
    Ports,
    Standbys,
    Memlock,
    GpuDirect,
    Features,
    Sockets,
    Loopback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Note,
    /// A job would run on Keel, but slower, or not as was meant.
    Warning,
    /// A job would fail or fall back.
    Failure,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub level: Level,
    pub text: String,
    /// What to do. Every warning and failure has one.
    pub remedy: Option<String>,
}

/// The words with which the library's messages begin their advice.
const IMPERATIVES: [&str; 17] = [
    "check", "correct", "did", "free", "give", "install", "load", "look", "lower", "pass", "raise", "run",
    "see", "start", "try", "unset", "write",
];

impl Check {
    pub fn ok(self, text: impl Into<String>) -> Finding {
        Finding { check: self, level: Level::Ok, text: text.into(), remedy: None }
    }

    pub fn note(self, text: impl Into<String>) -> Finding {
        Finding { level: Level::Note, ..self.ok(text) }
    }

    pub fn advise(self, level: Level, text: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { level, remedy: Some(remedy.into()), ..self.ok(text) }
    }

    pub fn warn(self, text: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.advise(Level::Warning, text, remedy)
    }

    pub fn fail(self, text: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.advise(Level::Failure, text, remedy)
    }

    /// Splits a message of the library's into text and remedy. `otherwise` is the remedy for one that has none.
    pub fn split_message(self, level: Level, message: impl ToString, otherwise: &str) -> Finding {
        let message = &*message.to_string();
        let parts = message.match_indices([';', '.', ':']).find_map(|(at, _)| {
            let advice = message[at + 1..].strip_prefix(' ')?;
            let verb = advice.split([' ', ',']).next()?.to_lowercase();
            IMPERATIVES.contains(&&*verb).then(|| (&message[..at], verb.clone() + &advice[verb.len()..]))
        });
        let (text, remedy) = parts.unwrap_or((message, otherwise.into()));
        self.advise(level, text, remedy)
    }
}
