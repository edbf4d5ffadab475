//! The kinds of value that a setting can take.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

/// How a setting's text is parsed and described.
pub(super) trait Grammar<T> {
    fn parse(&self, text: &str) -> Option<T>;
    /// Completes "give ...", in errors and in the manual.
    fn accepts(&self) -> String;

    /// The text to use in place of one of NCCL's values that `parse` refuses. If there is none, or it is refused too,
    /// the default applies. Most settings are numbers, which NCCL reads with `strtoll`.
    fn substitute(&self, text: &str) -> Option<String> {
        nccl_integer(text).map(|number| number.to_string())
    }
}

/// Drops the spaces, quotes and carriage returns that launchers and `nccl.conf` leave around a value.
pub(super) fn trim_value(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'“”‘’".contains(c))
}

/// Reads an integer as `strtoll` does with base 0, and gives the rest too. `None` without digits, or on overflow.
fn leading_integer(text: &str) -> Option<(i64, &str)> {
    let signed = text.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', digit, ..] if digit.is_ascii_hexdigit() => (16, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        [b'1'..=b'9', ..] => (10, unsigned),
        _ => return None,
    };
    let rest = digits.trim_start_matches(|c: char| c.is_digit(radix));
    let magnitude = i128::from_str_radix(&digits[..digits.len() - rest.len()], radix).ok()?;
    let number = if signed.starts_with('-') { -magnitude } else { magnitude };
    Some((number.try_into().ok()?, rest))
}

/// An integer that is all of the text.
fn integer(text: &str) -> Option<i64> {
    leading_integer(text).filter(|(_, rest)| rest.is_empty()).map(|(number, _)| number)
}

/// A number as NCCL reads its own: what follows the digits is ignored. `None` where NCCL takes its default: on
/// overflow, and without digits, for which releases up to 2.30 took 0.
pub fn nccl_integer(text: &str) -> Option<i64> {
    leading_integer(text).map(|(number, _)| number)
}

/// One of NCCL's numbers, with what becomes there of one that is out of range.
pub(super) struct Converted<G>(pub G, pub fn(i64) -> i64);

impl<T, G: Grammar<T>> Grammar<T> for Converted<G> {
    fn parse(&self, text: &str) -> Option<T> {
        self.0.parse(text)
    }

    fn accepts(&self) -> String {
        self.0.accepts()
    }

    fn substitute(&self, text: &str) -> Option<String> {
        nccl_integer(text).map(|number| self.1(number).to_string())
    }
}

/// The exponent of a QP's acknowledgement timeout.
pub(super) struct AckTimeout;

impl Grammar<u8> for AckTimeout {
    fn parse(&self, text: &str) -> Option<u8> {
        Int(0, 31).parse(text)
    }

    fn accepts(&self) -> String {
        "an integer from 0 to 31, where 0 means no timeout".into()
    }

    /// NCCL gives verbs the low byte, and documents 32 and more as no timeout.
    fn substitute(&self, text: &str) -> Option<String> {
        let exponent = nccl_integer(text)? as u8;
        Some(if exponent < 32 { exponent } else { 0 }.to_string())
    }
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

    fn substitute(&self, text: &str) -> Option<String> {
        nccl_integer(text).map(|number| u8::from(number != 0).to_string())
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

    /// NCCL ignores any other word.
    fn substitute(&self, _: &str) -> Option<String> {
        None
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

    /// NCCL stops reading after the first prefix length, and ignores an address without one.
    fn substitute(&self, text: &str) -> Option<String> {
        let (address, rest) = text.split_once('/')?;
        let length: u8 = rest.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        Some(format!("{address}/{length}"))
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

/// A value that is `None` when unset.
pub(super) struct Optional<G>(pub G);

impl<T, G: Grammar<T>> Grammar<Option<T>> for Optional<G> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text.is_empty() { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn substitute(&self, text: &str) -> Option<String> {
        self.0.substitute(text)
    }

    fn accepts(&self) -> String {
        self.0.accepts()
    }
}

/// A value that is `None` for -1 and -2, which are NCCL's words for "automatic".
pub(super) struct OrAuto<G>(pub G);

impl<T, G: Grammar<T>> Grammar<Option<T>> for OrAuto<G> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if matches!(integer(text), Some(-1 | -2)) { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn accepts(&self) -> String {
        format!("{}; -1 or -2 for automatic", self.0.accepts())
    }

    fn substitute(&self, text: &str) -> Option<String> {
        let is_auto = matches!(nccl_integer(text), Some(-1 | -2));
        self.0.substitute(text).filter(|_| !is_auto)
    }
}
