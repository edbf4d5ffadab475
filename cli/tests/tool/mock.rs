//! A stand-in for a process, for answers that no real one gives.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use keel::observe::sockets::{Name, Published};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

/// A name that would clear the screen, forge a line, close a label and reverse the text.
pub const HOSTILE: &str = "evil\x1b[2J\nforged 1\"} \\\u{9b}\u{202e}<b>";

pub struct Mock {
    _files: Published,
    listener: Socket,
}

impl Mock {
    /// Publishes a socket, with a pid that the tool cannot look up. With no reply it accepts nobody.
    pub fn raw(dir: &Path, pid: u32, reply: Option<String>) -> Self {
        let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        let _files = Published::new(dir, Name { namespace: 1, pid, nonce: 0 }, &listener, 8, b"{").unwrap();
        if let Some(reply) = reply {
            let listener = listener.try_clone().unwrap();
            thread::spawn(move || {
                while let Ok((client, _)) = listener.accept() {
                    let mut client = UnixStream::from(client);
                    let _ = BufReader::new(&client).read_line(&mut String::new());
                    let _ = client.write_all(reply.as_bytes());
                }
            });
        }
        Self { _files, listener }
    }

    pub fn answering(dir: &Path, status: Value) -> Self {
        Self::raw(dir, 7, Some(format!("{}\n", json!({ "version": 1, "answer": status }))))
    }

    pub fn hostile(dir: &Path) -> Self {
        let status = json!({
            "pid": 7, "id": HOSTILE, "host": HOSTILE, "command": HOSTILE,
            "sessions": [{
                "peer": HOSTILE, "role": HOSTILE, "state": HOSTILE, "path": HOSTILE, "error": HOSTILE,
                "waiting_for": HOSTILE, "bytes": u64::MAX, "age_ms": u64::MAX,
            }],
            "peers": [{ "name": HOSTILE, "id": HOSTILE, "standing": HOSTILE }],
            "nics": [{ "name": HOSTILE, "speed_mbps": u64::MAX }],
            "recent_faults": [{ "kind": HOSTILE, "text": HOSTILE, "time_ns": u64::MAX }],
        });
        Self::answering(dir, status)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

#[track_caller]
pub fn assert_harmless(text: &str) {
    assert!(text.contains("evil") && !text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
    assert!(!text.lines().any(|line| line.trim_start().starts_with("forged")), "{text}");
}
