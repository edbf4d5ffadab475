//! What the tool and a process say on the query socket: one line of JSON each way.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const VERSION: u32 = 1;
pub const MAX_REQUEST_LEN: usize = 16 * 1024;
#[deprecated(note = "use `MAX_REQUEST_LEN`")]
pub const LONGEST_REQUEST: usize = MAX_REQUEST_LEN;

/// A request from the tool. They are only ever added, and a process refuses one that it does not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Process`](super::status::Process).
    Status,
    /// Answered with a [`Progress`](super::trace::Progress). The client chooses `id`.
    Trace { id: u64, action: super::trace::Action },
}

/// A request of `keel drain`, `undrain` or `drill`. Answered with a [`NicUse`] for each NIC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "ask", rename = "nic")]
#[non_exhaustive]
pub struct NicRequest {
    pub nic: Option<String>,
    pub action: NicAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NicAction {
    #[default]
    Look,
    Drain,
    Undrain,
    /// Begins a drill, or renews its [lease](super::trace::LEASE).
    Drill,
    EndDrill,
}

/// How a process uses one NIC.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NicUse {
    pub name: String,
    pub is_up: bool,
    pub is_drained: bool,
    /// Another NIC of its link layer is up, and not drained.
    pub has_standby: bool,
    /// `NCCL_KEEL_RECOVERY` allows a move.
    pub may_move: bool,
    /// Those that are on it, how many of them have found no way off it, and why one has not.
    pub connections: usize,
    pub staying: usize,
    pub why_staying: Option<String>,
    /// Those for which NCCL chose it, and that are elsewhere. The next three are of these.
    pub away: usize,
    pub recovering: usize,
    /// All that they have ever carried.
    pub bytes_away: u64,
    /// Of their last moves, since a NIC was last marked.
    pub longest_pause_ns: u64,
    /// Those that have failed, and are not yet closed.
    pub failed: usize,
}

/// Either kind of request. [`Request`] is released, and so can gain no variant.
#[derive(Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum AnyRequest {
    Query(Request),
    Nic(NicRequest),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// A process's reply, which has either an answer or an error.
#[derive(Serialize, Deserialize)]
pub struct Reply<T> {
    pub version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The error is that the asker is neither the process's user nor root.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forbidden: bool,
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(line: &[u8]) -> Result<Self, String> {
        parse(body_of(line)?)
    }
}

impl NicRequest {
    pub fn new(nic: &str, action: NicAction) -> Self {
        Self { nic: Some(nic.into()), action }
    }
}

impl AnyRequest {
    pub fn decode(line: &[u8]) -> Result<Self, String> {
        let body = body_of(line)?;
        if body["ask"] == "nic" { parse(body).map(Self::Nic) } else { parse(body).map(Self::Query) }
    }
}

/// A request of either kind, as it is sent.
pub fn encode(request: &impl Serialize) -> Vec<u8> {
    line(&Versioned { version: VERSION, body: request })
}

fn body_of(line: &[u8]) -> Result<Value, String> {
    match serde_json::from_slice(line).map_err(not_understood)? {
        Versioned { version: VERSION, body } => Ok(body),
        Versioned { version, .. } => {
            Err(format!("the request has version {version}, and this process speaks version {VERSION}"))
        }
    }
}

fn parse<T: DeserializeOwned>(body: Value) -> Result<T, String> {
    serde_json::from_value(body).map_err(not_understood)
}

fn not_understood(cause: serde_json::Error) -> String {
    format!("the request is not understood: {cause}")
}

pub fn answer(answer: impl Serialize) -> Vec<u8> {
    line(&Reply { version: VERSION, answer: Some(answer), error: None, forbidden: false })
}

pub fn refusal(why: impl ToString) -> Vec<u8> {
    line(&Reply::<()> { version: VERSION, answer: None, error: Some(why.to_string()), forbidden: false })
}

pub fn forbidden() -> Vec<u8> {
    let error = Some("only the process's own user and root may ask".into());
    line(&Reply::<()> { version: VERSION, answer: None, error, forbidden: true })
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("only maps with string keys are serialised");
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_needs_this_version_and_a_known_question_and_may_have_more_fields() {
        assert_eq!(Request::Status.encode(), b"{\"version\":1,\"ask\":\"status\"}\n");
        assert_eq!(Request::decode(br#"{"ask":"status","version":1,"more":0}"#), Ok(Request::Status));
        assert!(Request::decode(br#"{"version":2,"ask":"new"}"#).unwrap_err().contains("version 2"));
        for bad in [&br#"{"version":1,"ask":"new"}"#[..], br#"{"ask":"status"}"#, b"\xff", b""] {
            assert!(Request::decode(bad).unwrap_err().contains("not understood"));
        }
    }
}
