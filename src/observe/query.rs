//! What the tool and a process say on the query socket: one line of JSON each way.

use serde::{Deserialize, Serialize};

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
        line(&Versioned { version: VERSION, body: self })
    }

    pub fn decode(line: &[u8]) -> Result<Self, String> {
        let unknown = |cause| format!("the request is not understood: {cause}");
        match serde_json::from_slice::<Versioned<serde_json::Value>>(line).map_err(unknown)? {
            Versioned { version: VERSION, body } => serde_json::from_value(body).map_err(unknown),
            Versioned { version, .. } => {
                Err(format!("the request has version {version}, and this process speaks version {VERSION}"))
            }
        }
    }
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
