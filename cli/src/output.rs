//! What a command prints: a table or JSON, and why it failed.

use serde_json::{Value, json};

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

    pub fn failure(cause: impl ToString, as_json: bool) -> Self {
        let cause = cause.to_string();
        Self {
            text: if as_json { pretty(json!({ "error": cause })) } else { String::new() },
            failure: Some(cause),
        }
    }
}

pub fn pretty(value: Value) -> String {
    format!("{value:#}\n")
}

/// Aligns the columns. Control characters are escaped, since cells may hold text from outside.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> =
        [header.map(String::from)].into_iter().chain(rows).map(|row| row.map(printable)).collect();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn printable(text: String) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}
