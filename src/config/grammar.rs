//! The kinds of value that a setting can take.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

pub(super) trait Grammar<T> {
    fn parse(&self, text: &str) -> Option<T>;
    /// Completes "give ...", in errors and in the manual.
    fn accepts(&self) -> String;
}

/// Drops the spaces, quotes and carriage returns that launchers and `nccl.conf` leave around a value.
pub(super) fn tidy(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'“”‘’".contains(c))
}

/// As `strtoll` with base 0, but all of the text must be the number.
pub(super) fn integer(text: &str) -> Option<i64> {
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let (radix, digits) = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => (16, digits),
        None if text.starts_with('0') => (8, text),
        None => (10, text),
    };
    if digits.starts_with(['+', '-']) {
        return None;
    }
    i64::from_str_radix(digits, radix).ok().map(|magnitude| sign * magnitude)
}

/// An integer between two inclusive bounds.
pub(super) struct Int(pub i64, pub i64);

impl<T: TryFrom<i64>> Grammar<T> for Int {
    fn parse(&self, text: &str) -> Option<T> {
        integer(text).filter(|n| (self.0..=self.1).contains(n))?.try_into().ok()
    }

    fn accepts(&self) -> String {
        match *self {
            Self(min, i64::MAX) => format!("an integer, {min} or more"),
            Self(min, max) => format!("an integer from {min} to {max}"),
        }
    }
}

/// A count that job scripts often set above what the hardware's field holds, which NCCL lets pass.
pub(super) struct Clamped(pub u8);

impl Grammar<u8> for Clamped {
    fn parse(&self, text: &str) -> Option<u8> {
        Int(0, 255).parse(text).map(|count: u8| count.min(self.0))
    }

    fn accepts(&self) -> String {
        format!("an integer from 0 to 255 (more than {0} counts as {0})", self.0)
    }
}

pub(super) struct Switch;

impl Grammar<bool> for Switch {
    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "true" | "yes" => Some(true),
            "off" | "false" | "no" => Some(false),
            _ => integer(text).filter(|n| *n >= 0).map(|n| n != 0),
        }
    }

    fn accepts(&self) -> String {
        "0 (off) or 1 (on)".into()
    }
}

/// A size with a lower bound.
pub(super) struct Bytes(pub i64);

impl<T: TryFrom<i64>> Grammar<T> for Bytes {
    fn parse(&self, text: &str) -> Option<T> {
        let with_unit = || {
            let text = text.to_ascii_uppercase();
            let text = text.strip_suffix("IB").or_else(|| text.strip_suffix('B')).unwrap_or(&text);
            let units = [("K", 10), ("M", 20), ("G", 30), ("T", 40), ("", 0)];
            let (count, shift) =
                units.iter().find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))?;
            integer(count.trim_end())?.checked_mul(1 << shift)
        };
        integer(text).or_else(with_unit).filter(|bytes| *bytes >= self.0)?.try_into().ok()
    }

    fn accepts(&self) -> String {
        format!("whole bytes, {} or more, with an optional K, M, G or T", self.0)
    }
}

/// A time with a lower bound. The upper bound keeps sums with an `Instant` from overflowing.
pub(super) struct Millis(pub i64);

impl Grammar<Duration> for Millis {
    fn parse(&self, text: &str) -> Option<Duration> {
        Int(self.0, i32::MAX.into()).parse(text).map(Duration::from_millis)
    }

    fn accepts(&self) -> String {
        format!("whole milliseconds from {} to {}", self.0, i32::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

pub(super) struct Families;

impl Grammar<Family> for Families {
    fn parse(&self, text: &str) -> Option<Family> {
        match text.to_ascii_uppercase().as_str() {
            "AF_INET" => Some(Family::Ipv4),
            "AF_INET6" => Some(Family::Ipv6),
            _ => None,
        }
    }

    fn accepts(&self) -> String {
        "`AF_INET` or `AF_INET6`".into()
    }
}

pub(super) struct Cidr;

impl Grammar<IpNet> for Cidr {
    fn parse(&self, text: &str) -> Option<IpNet> {
        text.parse().ok()
    }

    fn accepts(&self) -> String {
        "a range such as `10.1.0.0/16` or `fd00::/64`".into()
    }
}

/// Any text, with a description of what it should be.
pub(super) struct Text(pub &'static str);

impl<T: From<String>> Grammar<T> for Text {
    fn parse(&self, text: &str) -> Option<T> {
        Some(text.to_owned().into())
    }

    fn accepts(&self) -> String {
        self.0.into()
    }
}

/// `None` when unset.
pub(super) struct Optional<G>(pub G);

impl<T, G: Grammar<T>> Grammar<Option<T>> for Optional<G> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text.is_empty() { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn accepts(&self) -> String {
        self.0.accepts()
    }
}

/// `None` for -1 and -2, which are NCCL's words for "automatic".
pub(super) struct OrAuto<G>(pub G);

impl<T, G: Grammar<T>> Grammar<Option<T>> for OrAuto<G> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if matches!(integer(text), Some(-1 | -2)) { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn accepts(&self) -> String {
        format!("{}; -1 or -2 for automatic", self.0.accepts())
    }
}
