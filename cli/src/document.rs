//! What `keel status --json` writes: a host's processes at one moment. `docs/observability.md` lists the fields.

use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, bail};
use keel::observe::saved_status::Saved;
pub use keel::observe::saved_status::{FORMAT, FORMAT_VERSION as VERSION};
pub use keel::observe::status::Connection;
use keel::observe::status::Status;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Document {
    pub format: String,
    pub version: u32,
    /// The host on which the tool ran. A process in a container may know it by another name.
    pub host: String,
    /// Nanoseconds since 1970.
    pub time_ns: u64,
    pub processes: Vec<Answered>,
    /// The processes that exist and gave no answer.
    pub stopped: Vec<Silent>,
    pub forbidden: Vec<Forbidden>,
    /// Only if a process wrote this itself, during a long wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<Saved>,
}

/// A process as the tool sees it, from outside any container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The pid in the tool's namespace, or `None` if the process is outside it.
    pub host_pid: Option<u32>,
    pub uid: u32,
    pub socket: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answered {
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(flatten)]
    pub status: Status,
}

impl Deref for Answered {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.status
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Silent {
    #[serde(flatten)]
    pub origin: Origin,
    /// `stopped` (the kernel says so), `silent` (no answer in time) or `unreadable` (a refusal, or a damaged or
    /// newer answer).
    pub state: String,
    pub detail: String,
    /// This and the following fields are as in the process's own status.
    pub host: String,
    pub pid: u32,
    pub name: String,
    pub id: String,
    pub rank: Option<u32>,
    pub job: Option<String>,
    pub keel_version: String,
    pub command: String,
}

/// Another user's directory or socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Forbidden {
    pub uid: u32,
    pub path: String,
}

impl Document {
    pub fn of(status: Status) -> Self {
        Self { processes: vec![Answered { status, ..Answered::default() }], ..Self::default() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        parse_versioned(&bytes, FORMAT, VERSION).with_context(|| path.display().to_string())
    }
}

/// Reads JSON that names its `format` and `version`, and says whether a bad one is damaged, foreign or newer.
pub fn parse_versioned<T: DeserializeOwned>(bytes: &[u8], format: &str, newest: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: Option<String>,
        version: Option<u64>,
    }
    let damaged = || format!("it is damaged, or not a {format} file");
    let header: Header = serde_json::from_slice(bytes).with_context(damaged)?;
    match header.version {
        _ if header.format.as_deref() != Some(format) => bail!("it is not a {format} file"),
        None | Some(0) => bail!("it is damaged: it has no version"),
        Some(version) if version > newest.into() => {
            bail!("it is newer than this tool: it has version {version}, and this keel reads up to {newest}")
        }
        Some(_) => serde_json::from_slice(bytes).context("it is damaged"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Document, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Document::read(file.path()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_may_lack_fields_and_have_more() {
        let text = r#"{"format":"keel-status","version":1,"more":1,"processes":[{"pid":7,"host_pid":9}]}"#;
        let process = &read(text).unwrap().processes[0];
        assert_eq!((process.pid, process.origin.host_pid), (7, Some(9)));
    }

    #[test]
    fn a_damaged_foreign_or_newer_file_is_called_so() {
        for (text, message) in [
            (r#"{"format":"keel-status","version":1,"proc"#, "damaged"),
            (r#"{"format":"keel-status","version":1,"processes":3}"#, "damaged"),
            (r#"{"format":"keel-status"}"#, "damaged"),
            ("", "damaged"),
            (r#"{"version":1}"#, "not a keel-status file"),
            (r#"{"format":"keel-status","version":2,"processes":3}"#, "newer"),
        ] {
            assert!(read(text).unwrap_err().contains(message), "{text}");
        }
    }
}
