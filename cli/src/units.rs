//! Numbers as people read and write them.

use std::time::Duration;

/// Three significant digits, in the largest unit that keeps the number under 1000.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

/// Three significant digits, or more before the point.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
}

/// A rate in bit/s, as links are rated.
pub fn rate(bytes_per_s: f64) -> String {
    scaled(bytes_per_s * 8.0, 1000.0, &[" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"])
}

pub fn count(count: u64) -> String {
    scaled(count as f64, 1000.0, &["", "k", "M", "G", "T", "P", "E"])
}

pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 if time.is_zero() => "0 s".into(),
        0..60 => scaled(time.as_nanos() as f64, 1000.0, &[" ns", " µs", " ms", " s"]),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86400, s / 3600 % 24),
    }
}

pub fn millis(millis: u64) -> String {
    duration(Duration::from_millis(millis))
}

pub fn plural(count: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}

/// Parses an argument that is a number of seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| (0.001..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give seconds, from 0.001 to 86400".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!(
            [0, 999, 1024, 15 << 20, u64::MAX].map(bytes),
            ["0 B", "999 B", "1.00 KiB", "15.0 MiB", "16.0 EiB"]
        );
        assert_eq!([rate(50e9), count(999_999)], ["400 Gbit/s", "1.00M"]);
        assert_eq!(
            [0, 250, 1500, 61_000, 7_260_000].map(millis),
            ["0 s", "250 ms", "1.50 s", "1m01s", "2h01m"]
        );
        assert_eq!(
            [plural(1, "process"), plural(2, "process"), plural(0, "peer")],
            ["1 process", "2 processes", "0 peers"]
        );
        assert!(["0", "-1", "nan", "1e99", "x"].iter().all(|text| seconds(text).is_err()));
    }
}
