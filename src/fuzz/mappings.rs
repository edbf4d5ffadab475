//! A line of `/proc/self/maps`, which a forked child reads.

use crate::sys::mappings::parse;

pub fn mappings(line: &[u8]) {
    if let Some((start, end, path)) = parse(line) {
        assert!(start < end && path.starts_with(b"/"));
    }
}
