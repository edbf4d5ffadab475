//! NCCL's lists of names, as in `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.

use super::grammar::{Grammar, Int, trim_value};

const MAX_ENTRIES: usize = 32;
/// The next bit marks the plane id of a fused device.
const MAX_PLANE: i64 = (1 << 14) - 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameFilter {
    excludes: bool,
    exact: bool,
    entries: Vec<Entry>,
}

/// `name[:port[:rail[:plane]]]`, with -1 for a field that was left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub port: i16,
    pub rail: i16,
    pub plane: i16,
}

impl NameFilter {
    /// Whether the list allows this name, whatever the port.
    pub fn matches(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| self.covers(entry, name, None)) != self.excludes
    }

    pub fn matches_port(&self, name: &str, port: u8) -> bool {
        self.entry(name, port).is_some() != self.excludes
    }

    /// The first entry that names this port.
    pub fn entry(&self, name: &str, port: u8) -> Option<&Entry> {
        self.entries.iter().find(|entry| self.covers(entry, name, Some(port)))
    }

    /// One warning for each entry that probably does not do what was meant, given the host's ports.
    pub fn review(&self, ports: &[(&str, u8)]) -> Vec<String> {
        self.entries.iter().filter_map(|entry| self.review_entry(entry, ports)).collect()
    }

    fn review_entry(&self, entry: &Entry, ports: &[(&str, u8)]) -> Option<String> {
        let name = entry.name.as_str();
        if name.starts_with(['^', '=']) {
            return Some(format!(
                "entry {name:?} matches nothing: write ^ and = once, in that order, in front of the whole list"
            ));
        }
        let covered = ports.iter().filter(|(device, port)| self.covers(entry, device, Some(*port)));
        let mut covered: Vec<_> = covered.map(|(device, _)| *device).collect();
        if covered.is_empty() {
            let port = if entry.port < 0 { String::new() } else { format!(" (port {})", entry.port) };
            let present: Vec<_> = ports.iter().map(|(device, port)| format!("{device}:{port}")).collect();
            return Some(format!(
                "entry {name:?}{port} matches nothing: this host has {}",
                present.join(", ")
            ));
        }
        // `mlx5` is meant as a prefix. `mlx5_1`, where that is a device, is not.
        let names_a_device = covered.contains(&name);
        covered.retain(|device| !self.entries.iter().any(|listed| listed.name == *device));
        covered.dedup();
        (names_a_device && !covered.is_empty()).then(|| {
            let marks = if self.excludes { "^=" } else { "=" };
            format!(
                "entry {name:?} also matches {}: start the list with {marks} for exact names",
                covered.join(", ")
            )
        })
    }

    fn covers(&self, entry: &Entry, name: &str, port: Option<u8>) -> bool {
        let named = if self.exact { name == entry.name } else { name.starts_with(&entry.name) };
        named && port.is_none_or(|port| entry.port < 0 || entry.port == i16::from(port))
    }

    fn parse(text: &str) -> Option<Self> {
        let (excludes, text) = strip_mark(text, '^');
        let (exact, text) = strip_mark(text, '=');
        let entries = text.split(',').map(trim_value).filter(|entry| !entry.is_empty()).map(Entry::parse);
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        (1..=MAX_ENTRIES).contains(&entries.len()).then_some(Self { excludes, exact, entries })
    }

    /// The list as NCCL reads it: letter for letter, with `atoi` for the numbers, and no further than it has room.
    pub(super) fn verbatim(text: &str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entries = text.split(',').filter_map(Entry::verbatim).take(MAX_ENTRIES).collect();
        Self { excludes, exact, entries }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The entries that count for NCCL, as text that `parse` takes. If none can match and the list is not an
    /// exclusion, NCCL would find nothing, and the names that were evidently meant are taken.
    fn substitute(text: &str, has_ports: bool) -> Option<String> {
        let is_port = |port| matches!(port, -1 | 1..=255);
        let usable = |mut filter: Self| {
            filter.entries.retain(|entry| is_name(&entry.name) && (!has_ports || is_port(entry.port)));
            filter
        };
        // The entry in which a comment begins matches nothing, and what follows is no entry.
        let comment = [" #", "\t#"].iter().filter_map(|mark| text.find(mark)).min();
        let mut filter = usable(Self::verbatim(comment.map_or(text, |at| &text[..at + 2])));
        if filter.is_empty() && !filter.excludes {
            let words = text[..comment.unwrap_or(text.len())].split(is_separator).map(trim_value);
            let mut meant = Self::verbatim(&words.collect::<Vec<_>>().join(","));
            for entry in meant.entries.iter_mut().filter(|entry| !is_port(entry.port)) {
                entry.port = -1;
            }
            filter = usable(meant);
        }
        let entry = |Entry { name, port, rail, plane }: &Entry| {
            let fields = [(port, 255), (rail, i16::MAX.into()), (plane, MAX_PLANE)].map(|(&number, max)| {
                if has_ports && (0..=max).contains(&number.into()) {
                    number.to_string()
                } else {
                    String::new()
                }
            });
            format!("{name}:{}", fields.join(":")).trim_end_matches(':').to_owned()
        };
        let entries: Vec<_> = filter.entries.iter().map(entry).collect();
        let marks = [(filter.excludes, "^"), (filter.exact, "=")]
            .map(|(is_set, mark)| if is_set { mark } else { "" });
        Some(marks.concat() + &entries.join(","))
    }
}

/// What people put between names, where NCCL knows only the comma.
fn is_separator(c: char) -> bool {
    c.is_whitespace() || c == ';' || c == ','
}

/// Whether a device or an interface could be called so.
fn is_name(name: &str) -> bool {
    trim_value(name) == name && !name.contains(is_separator) && !name.starts_with(['^', '='])
}

/// As in C, but a number that is too large becomes one that no field takes.
fn atoi(text: &str) -> i16 {
    let text = text.trim_start();
    let rest = text.strip_prefix(['+', '-']).unwrap_or(text).trim_start_matches(|c: char| c.is_ascii_digit());
    let number = &text[..text.len() - rest.len()];
    number.parse().unwrap_or(if number.ends_with(|c: char| c.is_ascii_digit()) { i16::MIN } else { 0 })
}

fn strip_mark(text: &str, mark: char) -> (bool, &str) {
    text.strip_prefix(mark).map_or((false, text), |rest| (true, trim_value(rest)))
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(trim_value);
        let name = fields.next().filter(|name| !name.is_empty() && !name.contains(is_separator))?.to_owned();
        let mut number = |max| match fields.next() {
            None | Some("") => Some(-1),
            Some(field) => Int(-1, max).parse(field),
        };
        let entry =
            Self { name, port: number(255)?, rail: number(i16::MAX.into())?, plane: number(MAX_PLANE)? };
        fields.next().is_none().then_some(entry)
    }

    fn verbatim(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let name = fields.next().filter(|name| !name.is_empty())?.to_owned();
        let mut number = || fields.next().filter(|field| !field.is_empty()).map_or(-1, atoi);
        Some(Self { name, port: number(), rail: number(), plane: number() })
    }
}

pub(super) struct Ports;

impl Grammar<NameFilter> for Ports {
    fn parse(&self, text: &str) -> Option<NameFilter> {
        NameFilter::parse(text)
    }

    fn accepts(&self) -> String {
        format!(
            "`[^][=]name[:port[:rail[:plane]]],...` with 1 to {MAX_ENTRIES} entries and planes up to {MAX_PLANE}"
        )
    }

    fn substitute(&self, text: &str) -> Option<String> {
        NameFilter::substitute(text, true)
    }
}

pub(super) struct Interfaces;

impl Grammar<NameFilter> for Interfaces {
    fn parse(&self, text: &str) -> Option<NameFilter> {
        NameFilter::parse(text)
    }

    fn accepts(&self) -> String {
        format!("`[^][=]name,...` with 1 to {MAX_ENTRIES} entries")
    }

    fn substitute(&self, text: &str) -> Option<String> {
        NameFilter::substitute(text, false)
    }
}
