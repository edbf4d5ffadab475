//! One thing that happened. `docs/tracing.md` lists Keel's own types.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;

pub const DURATION_FIELD: &str = "duration_ns";
/// The bytes to which Keel's own texts are cut.
const MAX_TEXT: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Fault,
    Lifecycle,
    Step,
    Application,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Value {
    Integer(i64),
    Text(String),
}

impl Value {
    fn count(count: u64) -> Self {
        Self::Integer(count.try_into().unwrap_or(i64::MAX))
    }
}

impl Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Integer(integer) => integer.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

/// An event. Events are ordered by time.
#[must_use]
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event {
    /// Nanoseconds since 1970, set when it is recorded.
    pub time_ns: u64,
    pub class: Class,
    #[serde(rename = "type")]
    pub kind: String,
    /// The connection's id, or the name of the application's track.
    pub session: Option<Value>,
    pub fields: BTreeMap<String, Value>,
}

impl Event {
    pub fn new(class: Class, kind: &str) -> Self {
        Self { time_ns: 0, class, kind: kind.to_owned(), session: None, fields: BTreeMap::new() }
    }

    pub fn lifecycle(kind: &str) -> Self {
        Self::new(Class::Lifecycle, kind)
    }

    pub fn fault(kind: &str, text: impl Display) -> Self {
        Self::new(Class::Fault, kind).text("text", text)
    }

    /// A fault with the text, the cause and the end of `error`.
    pub fn error(kind: &str, error: &Error) -> Self {
        Self::fault(kind, error).caused_by(error)
    }

    /// Adds the fields `cause` and `end`.
    pub(crate) fn caused_by(self, error: &Error) -> Self {
        self.variant("cause", error.cause()).variant("end", error.end())
    }

    /// Adds a variant of an enum, by the name that it has in JSON.
    pub(crate) fn variant(self, name: &str, variant: impl Serialize) -> Self {
        let json = serde_json::to_value(variant).unwrap_or_default();
        self.text(name, json.as_str().unwrap_or_default())
    }

    /// Reads a field such as `cause` or `end` as its enum.
    pub fn variant_in<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_value(self.fields.get(name)?.to_string().into()).ok()
    }

    pub fn step(step: u64) -> Self {
        Self::new(Class::Step, "step").count("step", step)
    }

    /// Adds the duration of something that ends now.
    pub fn lasted(self, duration: Duration) -> Self {
        self.count(DURATION_FIELD, duration.as_nanos() as u64)
    }

    pub fn session(self, id: u64) -> Self {
        Self { session: Some(Value::count(id)), ..self }
    }

    pub fn text(mut self, name: &str, text: impl Display) -> Self {
        let mut text = text.to_string();
        let end = (0..=MAX_TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end));
        text.truncate(end.unwrap_or(0));
        self.fields.insert(name.to_owned(), Value::Text(text));
        self
    }

    pub fn count(mut self, name: &str, count: impl Into<u64>) -> Self {
        self.fields.insert(name.to_owned(), Value::count(count.into()));
        self
    }

    /// The id of the connection that it belongs to.
    pub fn session_id(&self) -> Option<u64> {
        match self.session {
            Some(Value::Integer(id)) => id.try_into().ok(),
            _ => None,
        }
    }
}
