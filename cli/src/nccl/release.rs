//! NCCL's releases, and those at which its rules changed. RCCL reports the NCCL release that it follows.

use std::ffi::c_int;
use std::fmt;
use std::ops::Range;

use serde::{Serialize, Serializer};

/// A release, as the number that `ncclGetVersion` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(c_int);

/// Stands for the last release of a series.
const LAST_PATCH: c_int = 99;

impl Release {
    /// The first that knows one of Keel's tables.
    pub const TABLE_V6: Self = Self::new(13, 4);
    /// `NCCL_NET_PLUGIN` may be a file's name or path.
    pub const PLUGIN_FILES: Self = Self::new(21, 0);
    pub const STATIC_PLUGIN: Self = Self::new(22, 0);
    pub const CONF_FILE: Self = Self::new(23, 0);
    /// The proxy drops every error of a transport.
    pub const DROPPING_ERRORS: Range<Self> = Self::new(26, 0)..Self::new(28, 0);
    /// The built-in transport uses mlx5 data-direct.
    pub const DATA_DIRECT: Self = Self::new(27, 0);
    /// RCCL may have a transport of its own for AMD's AINIC.
    pub const AINIC: Self = Self::new(27, 7);
    /// GPU-initiated networking, at first only from the network plugin.
    pub const GIN: Self = Self::new(28, 7);
    pub const RMA: Self = Self::new(29, 0);
    /// The built-in GIN and RMA run beside any network plugin.
    pub const GIN_BESIDE_PLUGIN: Self = Self::new(29, 7);
    /// `NCCL_NET_PLUGIN` is a list. For two releases, an entry that is not `lib*.so` could only be a suffix.
    pub const PLUGIN_LISTS: Self = Self::new(27, 0);
    pub const PLUGIN_PATHS_AGAIN: Self = Self::new(27, 5);
    /// `none` is a keyword, and unloading a plugin erases its name.
    pub const UNLOADING: Self = Self::new(28, 0);
    /// The name stays. The home directory is `$HOME`, and lines of a file lose their carriage return.
    pub const PORTABLE: Self = Self::new(30, 0);
    pub const NEWEST: Self = Self::new(99, LAST_PATCH);

    /// The first and last release of each older span in which the loader's rules are the same.
    pub const RULE_SPANS: [(Self, Self); 6] = [
        (Self::series(18), Self::series(20)),
        (Self::series(21), Self::series(22)),
        (Self::series(23), Self::series(26)),
        (Self::new(27, 3), Self::new(27, 3)),
        (Self::new(27, 5), Self::new(27, 7)),
        (Self::series(28), Self::series(29)),
    ];

    const fn new(minor: c_int, patch: c_int) -> Self {
        Self(20_000 + minor * 100 + patch)
    }

    const fn series(minor: c_int) -> Self {
        Self::new(minor, LAST_PATCH)
    }

    /// Converts `ncclGetVersion`'s number, in which up to 2.8 the major version counted thousands.
    pub fn from_code(code: c_int) -> Self {
        Self(if code < 10_000 { code / 1000 * 10_000 + code % 1000 } else { code })
    }

    /// Takes `2.27`, `2.27.5`, and a package's or tag's `v2.27.5-1+cuda12.9`.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers = text.trim_start_matches('v').split(['-', '+']).next()?.split('.');
        let numbers = numbers.map(|number| number.parse().ok().filter(|number| (0..100).contains(number)));
        match numbers.collect::<Option<Vec<c_int>>>()?[..] {
            [2, minor] => Some(Self::series(minor)),
            [2, minor, patch] => Some(Self::new(minor, patch)),
            _ => None,
        }
    }

    pub fn newest_table(self) -> u32 {
        keel_driver::newest_table_of(self.0)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10_000, self.0 / 100 % 100)?;
        if self.0 % 100 == LAST_PATCH { Ok(()) } else { write!(f, ".{}", self.0 % 100) }
    }
}

impl Serialize for Release {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
