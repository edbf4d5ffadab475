//! Starts a trace in live processes, polls them to renew its lease, and fetches it piece by piece.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use keel::observe::clock::now_ns;
use keel::observe::query::Request;
use keel::observe::trace::{Action, LEASE, Progress};

use crate::document::Origin;
use crate::live::{Replies, Selection};
use crate::output::printable;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const UNWRITABLE: &str = "cannot keep the recording in a temporary file; set TMPDIR";

struct Recording {
    name: String,
    last_reply: Instant,
}

/// Records, and returns a temporary file of the dumps. Each process that is missing from them gets a line in `notes`.
pub fn record(
    selection: &Selection,
    start: Action,
    limit: Duration,
    notes: &mut Vec<String>,
) -> Result<File> {
    let mut dumps = tempfile::tempfile().context(UNWRITABLE)?;
    let id = now_ns();
    let mut replies = selection.ask_all::<Progress>(&Request::Trace { id, action: start })?;
    let deadline = Instant::now() + limit;
    notes.extend(replies.stopped.iter().map(|silent| {
        format!("{} is not recorded: it is {} ({})", name(&silent.origin), silent.state, silent.detail)
    }));
    notes.extend(replies.forbidden.iter().map(|other| format!("only root may record user {}", other.uid)));
    let begin = |origin: &Origin| {
        (origin.socket.clone(), Recording { name: name(origin), last_reply: Instant::now() })
    };
    let mut open: BTreeMap<_, _> = replies.answers.iter().map(|(origin, _)| begin(origin)).collect();

    loop {
        let is_fetching = take(replies, &mut open, &mut dumps, notes)?;
        if open.is_empty() {
            break;
        }
        if !is_fetching {
            thread::sleep(
                POLL_INTERVAL.min(deadline.saturating_duration_since(Instant::now()).max(POLL_INTERVAL / 10)),
            );
        }
        let action = if Instant::now() < deadline { Action::Poll } else { Action::Stop };
        // A silent process that is not recorded would hold up every piece.
        replies = selection
            .ask_those(&Request::Trace { id, action }, |origin| open.contains_key(&origin.socket))?;
    }
    match (dumps.stream_position()? == 0, notes.is_empty()) {
        (true, true) => bail!("{}", selection.nothing_found()),
        (true, false) => bail!("nothing was recorded: {}", printable(notes.join("; "))),
        (false, _) => Ok(dumps),
    }
}

/// Stores the pieces in these replies, and returns whether a process has more.
fn take(
    replies: Replies<Progress>,
    open: &mut BTreeMap<String, Recording>,
    dumps: &mut File,
    notes: &mut Vec<String>,
) -> Result<bool> {
    let mut before = std::mem::take(open);
    let mut is_fetching = false;
    for (origin, progress) in replies.answers {
        let Some(Recording { name, .. }) = before.remove(&origin.socket) else { continue };
        match progress {
            Progress::Waiting | Progress::Running => {}
            Progress::Piece { dump, is_last } => {
                dumps.write_all(dump.as_bytes()).context(UNWRITABLE)?;
                if is_last {
                    continue;
                }
                is_fetching = true;
            }
            Progress::Refused(why) => {
                notes.push(format!("{name} is not recorded: {why}"));
                continue;
            }
        }
        open.insert(origin.socket, Recording { name, last_reply: Instant::now() });
    }
    for (socket, recording) in before {
        match replies.stopped.iter().find(|silent| silent.origin.socket == socket) {
            Some(_) if recording.last_reply.elapsed() < LEASE => drop(open.insert(socket, recording)),
            Some(silent) => {
                notes.push(format!("{} is {}, and its trace is lost", recording.name, silent.state))
            }
            None => notes.push(format!("{} has ended, and its trace is lost", recording.name)),
        }
    }
    Ok(is_fetching)
}

fn name(origin: &Origin) -> String {
    origin.host_pid.map_or_else(|| format!("the process at {}", origin.socket), |pid| format!("pid {pid}"))
}
