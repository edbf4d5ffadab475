//! The verdict for a terminal.

use super::root::{HeldUp, Kind, Root};
use super::verdict::Verdict;
use super::wait_edges::Reason;
use crate::output::{Tone, paint, printable, table};
use crate::units::{millis, plural};

/// How many roots are listed without `--all`, and how many ranks behind each.
pub const MAX_ROWS: usize = 10;

pub fn text(verdict: &Verdict, max: usize) -> String {
    let seen =
        format!("{} with {}", plural(verdict.processes, "process"), plural(verdict.sessions, "connection"));
    let mut parts: Vec<_> = verdict.roots.iter().take(max).map(|it| root(it, max)).collect();
    parts.extend(left_out(verdict.roots.len(), max, ""));
    let longest = millis(verdict.longest_wait_ms);
    parts.push(match verdict.roots.len() {
        0 => format!(
            "{} among {seen}. The longest wait is {longest}.\n",
            paint("Nothing is stuck", Tone::Good)
        ),
        roots => format!("{} among {seen}.\n", plural(roots, "root")),
    });
    parts.join("\n") + &verdict.notes.iter().map(|note| printable(note) + "\n").collect::<String>()
}

fn root(root: &Root, max: usize) -> String {
    let tone = if root.kind >= Kind::SlowRail { Tone::Warning } else { Tone::Bad };
    let mut text = format!("{}: {}\n", paint(title(root.kind), tone), paint(&root.summary, Tone::Strong));
    text.extend(root.evidence.iter().map(|line| format!("  - {}\n", printable(line))));
    text += &format!("  Remedy: {}\n", printable(&root.remedy));
    if !root.held_up.is_empty() {
        let rows = table(["HELD UP", "PROCESS", "HOW", "FOR"], root.held_up.iter().take(max).map(row));
        text.extend(rows.lines().map(|line| format!("  {line}\n")));
        text.extend(left_out(root.held_up.len(), max, "  "));
    }
    text
}

fn left_out(count: usize, max: usize, indent: &str) -> Option<String> {
    (count > max).then(|| format!("{indent}and {} more, which --all lists\n", count - max))
}

fn title(kind: Kind) -> &'static str {
    match kind {
        Kind::Dead => "Dead",
        Kind::Unreachable => "Unreachable",
        Kind::Stopped => "Stopped",
        Kind::PathDown => "Path down",
        Kind::Failed => "Failed",
        Kind::ClosedEarly => "Closed early",
        Kind::Deadlock => "Deadlock",
        Kind::NeverPosted => "Never posted",
        Kind::NotSeen => "Not seen",
        Kind::Outdated => "Outdated",
        Kind::SlowRail => "Slow rail",
        Kind::Degraded => "Degraded",
    }
}

fn row(held: &HeldUp) -> [String; 4] {
    let peer = held.behind.as_ref().map(ToString::to_string).unwrap_or_default();
    let how = match held.reason {
        Reason::Credit => format!("waits to send to {peer}"),
        Reason::Data => format!("waits to receive from {peer}"),
        Reason::Connect => format!("waits to connect with {peer}"),
        Reason::Path => format!("waits for a path to {peer}"),
        Reason::PathLost => format!("gave up on a path to {peer}"),
        Reason::PeerDied => format!("saw {peer} die"),
        Reason::PeerFailed => format!("saw {peer} fail"),
        Reason::PeerClosed => format!("saw {peer} close"),
        Reason::OwnFailure => format!("failed with {peer}"),
        Reason::KnockOn => "ended after it".to_owned(),
        Reason::Slow => "uses it".to_owned(),
        Reason::SameHost => "waits within its host".to_owned(),
        Reason::Displaced => "has left it".to_owned(),
    };
    let rank = held.who.rank.map_or("-".to_owned(), |rank| format!("rank {rank}"));
    [rank, held.who.name.clone(), how, held.for_ms.map_or("-".to_owned(), millis)]
}
