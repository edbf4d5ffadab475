//! What a command prints: a table or JSON, and why it failed.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::LazyLock;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::fstat;
use ratatui::text::Span;
use serde::Serialize;
use serde_json::json;

pub struct Report {
    /// For standard output.
    pub text: String,
    /// For standard error. It makes the exit status 1.
    pub failure: Option<String>,
}

impl Report {
    pub fn success(text: String) -> Self {
        Self { text, failure: None }
    }

    pub fn failure(cause: impl Display) -> Self {
        Self { text: String::new(), failure: Some(format!("{cause:#}")) }
    }

    pub fn of(outcome: anyhow::Result<Self>, as_json: bool) -> Self {
        let json = |error: &anyhow::Error| pretty(json!({ "version": 1, "error": format!("{error:#}") }));
        outcome.unwrap_or_else(|error| Self {
            text: if as_json { json(&error) } else { String::new() },
            ..Self::failure(error)
        })
    }

    pub fn print(self) -> ExitCode {
        self.print_with_status(ExitCode::SUCCESS)
    }

    /// Prints, and returns `status` unless there is a failure.
    pub fn print_with_status(self, status: ExitCode) -> ExitCode {
        let failure = emit(&self.text).err().and_then(|unwritten| unwritten.failure).or(self.failure);
        failure.map_or(status, |failure| {
            remark(&failure);
            ExitCode::FAILURE
        })
    }
}

/// Prints at once. The error is the report to end with, which for a closed pipe is a success.
pub fn emit(text: &str) -> Result<(), Report> {
    let mut out = io::stdout().lock();
    // The kernel keeps only short writes to a pipe whole, so processes that share one take turns with long ones.
    let takes_turns = text.len() > libc::PIPE_BUF
        && fstat(&out)
            .is_ok_and(|file| matches!(file.st_mode & libc::S_IFMT, libc::S_IFIFO | libc::S_IFSOCK));
    let lock = |kind: i32| {
        let all = libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        _ = takes_turns.then(|| fcntl(io::stdout(), FcntlArg::F_SETLKW(&all)));
    };
    lock(libc::F_WRLCK);
    let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    lock(libc::F_UNLCK);
    written.map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Report::success(String::new()),
        _ => Report::failure(format!("cannot write the output: {cause}")),
    })
}

/// Prints a line on standard error, and ignores a closed one.
pub fn remark(text: &str) {
    let lines: Vec<_> = text.lines().map(printable).collect();
    // In one write, since other processes may share the stream.
    let _ = io::stderr().write_all(format!("keel: {}\n", lines.join("\n")).as_bytes());
}

/// A JSON document: indented for a terminal, and otherwise one line, so that many hosts' output can be merged.
pub fn pretty(value: impl Serialize) -> String {
    if io::stdout().is_terminal() {
        finish_json(serde_json::to_string_pretty(&value))
    } else {
        json_line(value)
    }
}

pub fn json_line(value: impl Serialize) -> String {
    finish_json(serde_json::to_string(&value))
}

/// Escapes the characters that JSON allows and a terminal would act on.
fn finish_json(json: serde_json::Result<String>) -> String {
    let json = json.expect("only maps with string keys are serialised");
    let mut safe = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if c != '\n' && is_active(c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe + "\n"
}

/// Whether it would move the cursor, change the terminal, hide, or reorder the text around it.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// Text from outside, as one line that is safe on a terminal.
pub fn printable(text: impl AsRef<str>) -> String {
    let mut safe = String::new();
    for c in text.as_ref().chars() {
        if is_active(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// The first `max` lines, and then one that counts the rest and ends with `hint`.
pub fn abridged(lines: impl IntoIterator<Item = String>, max: usize, hint: &str) -> Vec<String> {
    let mut lines = lines.into_iter();
    let mut kept: Vec<_> = lines.by_ref().take(max).collect();
    let rest = lines.count();
    kept.extend((rest > 0).then(|| format!("and {rest} more{hint}")));
    kept
}

/// How text is shown. Each number is the terminal's SGR code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain = 0,
    Good = 32,
    Warning = 33,
    Bad = 31,
    Strong = 1,
    Faint = 2,
}

pub fn has_colour() -> bool {
    static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        // Unit tests inherit the terminal, and compare plain text.
        !cfg!(any(test, fuzzing))
            && io::stdout().is_terminal()
            && variable("NO_COLOR").is_empty()
            && variable("TERM") != "dumb"
    });
    *HAS_COLOUR
}

/// Makes `text` printable, and colours it if standard output is a terminal.
pub fn paint(text: impl AsRef<str>, tone: Tone) -> String {
    let text = printable(text);
    if tone == Tone::Plain || !has_colour() { text } else { format!("\x1b[{}m{text}\x1b[0m", tone as u8) }
}

/// Aligns the columns. Cells are made printable, since they may hold text from outside.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| (row, Tone::Plain));
    aligned(header, rows).into_iter().map(|(line, tone)| paint(line, tone) + "\n").collect()
}

/// A table's printable lines, the header first.
pub fn aligned<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = ([String; N], Tone)>,
) -> Vec<(String, Tone)> {
    let rows = [(header.map(String::from), Tone::Strong)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|(row, tone)| (row.map(printable), tone)).collect();
    let width_of = |cell: &str| Span::raw(cell).width();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|(row, _)| width_of(&row[at])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - width_of(cell));
        row.iter().zip(widths).map(padded).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(|(row, tone)| (line(row), *tone)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\n\u{9b}\u{202e}é";

    #[test]
    fn outside_text_cannot_act_on_a_terminal() {
        assert_eq!(printable(HOSTILE), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
        let json = json_line(HOSTILE);
        assert!(!json.trim_end().contains(is_active), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }

    #[test]
    fn columns_line_up_under_wide_characters() {
        let rows = [["日本", "x"], ["a", "y"]].map(|row| (row.map(String::from), Tone::Plain));
        let lines: Vec<_> = aligned(["A", "B"], rows.into_iter()).into_iter().map(|(line, _)| line).collect();
        assert_eq!(lines, ["A     B", "日本  x", "a     y"]);
    }
}
