//! What can go wrong in driving a table.

use std::time::Duration;

use crate::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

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

    pub(crate) fn setup(what: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::Setup(format!("{what}: {cause}"))
    }
}
