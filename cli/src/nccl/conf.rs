//! One `nccl.conf`: what NCCL takes from it, and where that is not what its author meant.

use super::{Nccl, Release};

/// NCCL cuts names and values to this many bytes.
const MAX_FIELD: usize = 1023;
/// Newer releases take what follows this many bytes for another line.
const MAX_LINE: usize = 4095;
const EXPORT: &str = "set it in the job's environment";
const BYTE_ORDER_MARK: char = '\u{feff}';
const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];

pub struct Assignment {
    pub line: usize,
    pub name: String,
    pub value: String,
}

pub struct Misreading {
    /// The line's number, or `None` if it concerns the whole file.
    pub line: Option<usize>,
    pub text: String,
    pub remedy: String,
}

/// Parses a file as NCCL does, with no trimming or quoting: the name is all before the first `=`, the value all after.
pub fn assignments(bytes: &[u8], release: Release) -> Vec<Assignment> {
    let is_portable = release >= Release::PORTABLE;
    let lines = (1..).zip(bytes.split(|&byte| byte == b'\n'));
    let pieces = lines.flat_map(|(number, line)| {
        line.chunks(if is_portable { MAX_LINE } else { usize::MAX }).map(move |piece| (number, piece))
    });
    let field = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD)]).into_owned();
    let assignments = pieces.filter_map(|(line, piece)| {
        let piece = piece.split(|&byte| byte == 0).next()?;
        let piece = piece.strip_suffix(b"\r").filter(|_| is_portable).unwrap_or(piece);
        // Before 2.26 a comment made a variable whose name begins with #, which comes to the same.
        let equals = piece.iter().position(|&byte| byte == b'=').filter(|&at| at > 0 && piece[0] != b'#')?;
        Some(Assignment { line, name: field(&piece[..equals]), value: field(&piece[equals + 1..]) })
    });
    assignments.collect()
}

pub fn misreadings(bytes: &[u8], nccl: &Nccl) -> Vec<Misreading> {
    let (text, who) = (String::from_utf8_lossy(bytes), nccl.flavor);
    let of_file = |text: String, remedy: &str| Misreading { line: None, text, remedy: remedy.into() };
    if bytes.contains(&0) {
        let text =
            format!("it has NUL bytes, as UTF-16 does, and {who} stops reading each line at the first");
        return vec![of_file(text, "save it as plain ASCII, or UTF-8 without a byte order mark")];
    }
    if text.trim_end().contains('\r') && !text.trim_end().contains('\n') {
        let text = format!("its lines end in bare carriage returns, so {who} takes it for one line");
        return vec![of_file(text, "end each line with a line feed (`mac2unix`)")];
    }
    let mut found = Vec::new();
    let has_crlf =
        text.split('\n').any(|line| line.ends_with('\r') && line.contains('=') && !line.starts_with('#'));
    if has_crlf && nccl.release.is_none_or(|release| release < Release::PORTABLE) {
        let text =
            format!("its lines end in CRLF, and before 2.30 {who} keeps the carriage return in each value");
        found.push(of_file(text, "convert it with `dos2unix`"));
    }
    let mut earlier: Vec<(usize, &str, &str)> = Vec::new();
    for (number, line) in (1..).zip(text.split('\n').map(|line| line.trim_end_matches('\r'))) {
        let bare = line.trim_start_matches(BYTE_ORDER_MARK).trim();
        if bare.is_empty() || bare.starts_with('#') {
            continue;
        }
        let mut add =
            |text, remedy: &str| found.push(Misreading { line: Some(number), text, remedy: remedy.into() });
        let Some((name, value)) = line.split_once('=') else {
            add(format!("{who} ignores the line, which has no ="), "write NAME=value, or start it with #");
            continue;
        };
        let rewrite = &format!("write {}={}", meant_name(name), meant_value(value));
        if let Some(flaw) = flaw_of_name(name) {
            add(format!("{who} takes {name:?} for the name, {flaw}, so the line has no effect"), rewrite);
        } else if name.starts_with("LD_") {
            add(format!("{name} has no effect here, since the dynamic loader has read it before"), EXPORT);
        } else if let Some((first, ..)) = earlier.iter().find(|line| line.1 == name && line.2 != value) {
            add(format!("line {first} has set {name}, and the first value wins"), "delete one of the two");
        } else if value.len() > MAX_FIELD {
            add(format!("{who} cuts {name} to {MAX_FIELD} bytes"), EXPORT);
        } else if value.contains(['$', '`']) || value.starts_with("~/") {
            add(format!("{who} expands nothing, so {name} is {value:?}"), "write the value out");
        } else if let Some(flaw) = flaw_of_value(value) {
            add(format!("{who} keeps {flaw}, so {name} is {value:?}"), rewrite);
        }
        earlier.push((number, name, value));
    }
    found
}

pub fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn flaw_of_name(name: &str) -> Option<&'static str> {
    if name.starts_with(BYTE_ORDER_MARK) {
        Some("with the file's byte order mark")
    } else if name.trim_start().starts_with("export") && !is_name(name) {
        Some("with the word export")
    } else if is_name(name.trim()) && name.trim() != name {
        Some("with the space")
    } else if !is_name(name) {
        Some("with every character")
    } else {
        let meant = meant_name(name);
        (meant != name && ["NCCL_", "RCCL_"].iter().any(|prefix| meant.starts_with(prefix)))
            .then_some("in that case")
    }
}

fn meant_name(name: &str) -> String {
    let last_word =
        name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').rfind(|word| !word.is_empty());
    last_word.unwrap_or("NAME").to_uppercase()
}

fn flaw_of_value(value: &str) -> Option<&'static str> {
    if without_comment(value) != value {
        Some("the comment")
    } else if value.trim().starts_with(QUOTES) || value.trim().ends_with(QUOTES) {
        Some("the quotes")
    } else if value.trim() != value || value.contains(", ") {
        Some("the space")
    } else {
        value.ends_with(';').then_some("the semicolon")
    }
}

fn without_comment(value: &str) -> &str {
    [" #", "\t#"].iter().filter_map(|mark| value.find(mark)).min().map_or(value, |at| &value[..at])
}

fn meant_value(value: &str) -> String {
    let is_stray = |c: char| c.is_whitespace() || QUOTES.contains(&c) || c == ';';
    without_comment(value).trim_matches(is_stray).replace(", ", ",")
}
