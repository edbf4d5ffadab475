//! What can go wrong in driving a table.

use std::ffi::c_int;
use std::fmt;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An `ncclResult_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(pub c_int);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);

    /// Turns anything but success into an error that names `call`.
    #[inline]
    pub fn check(self, call: &'static str) -> Result<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(Error::Call { call, code: self }) }
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 9] = [
            "Success",
            "UnhandledCudaError",
            "SystemError",
            "InternalError",
            "InvalidArgument",
            "InvalidUsage",
            "RemoteError",
            "InProgress",
            "Timeout",
        ];
        match NAMES.get(self.0 as usize) {
            Some(name) => write!(f, "nccl{name}"),
            None => write!(f, "result {}", self.0),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{call} returned {code:?}")]
    Call { call: &'static str, code: Code },
    #[error("{what} did not finish in {limit:?}")]
    Timeout { what: &'static str, limit: Duration },
    /// The table reported success and broke NCCL's contract.
    #[error("{0}")]
    Contract(&'static str),
    #[error("message {seed}: byte {offset} is {found:#04x}, not {expected:#04x}")]
    WrongByte { seed: u64, offset: usize, found: u8, expected: u8 },
    #[error("message {seed}: the size is {found}, not {expected}")]
    WrongSize { seed: u64, found: usize, expected: usize },
    /// A library, a symbol or a device is missing.
    #[error("{0}")]
    Setup(String),
}

impl Error {
    /// The table's result, if this is a call that failed.
    pub fn code(&self) -> Option<Code> {
        if let Self::Call { code, .. } = self { Some(*code) } else { None }
    }

    pub(crate) fn setup(what: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::Setup(format!("{what}: {cause}"))
    }
}
