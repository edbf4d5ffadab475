//! NCCL's lists of names, as in `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.

use super::grammar::{Grammar, Int, tidy};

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
        let entries = text.split(',').map(tidy).filter(|entry| !entry.is_empty()).map(Entry::parse);
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        (1..=MAX_ENTRIES).contains(&entries.len()).then_some(Self { excludes, exact, entries })
    }
}

fn strip_mark(text: &str, mark: char) -> (bool, &str) {
    text.strip_prefix(mark).map_or((false, text), |rest| (true, tidy(rest)))
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(tidy);
        let name = fields
            .next()
            .filter(|name| !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c == ';'))?
            .to_owned();
        let mut number = |max| match fields.next() {
            None | Some("") => Some(-1),
            Some(field) => Int(-1, max).parse(field),
        };
        let entry =
            Self { name, port: number(255)?, rail: number(i16::MAX.into())?, plane: number(MAX_PLANE)? };
        fields.next().is_none().then_some(entry)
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
}

pub(super) struct Interfaces;

impl Grammar<NameFilter> for Interfaces {
    fn parse(&self, text: &str) -> Option<NameFilter> {
        NameFilter::parse(text)
    }

    fn accepts(&self) -> String {
        format!("`[^][=]name,...` with 1 to {MAX_ENTRIES} entries")
    }
}
