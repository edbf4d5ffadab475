//! How a line that goes to NCCL's logger is marked, so that a program which loads the plugin need not read its words.

use std::ffi::c_ulong;

/// The start of every line.
pub const PREFIX: &str = "NET/Keel: ";
/// What follows the prefix in a [`LineKind::Continuation`].
pub const CONTINUED: &str = "(continued)";
/// The log target of a [`LineKind::Repeat`].
pub const REPEAT_TARGET: &str = "keel::repeat";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineKind {
    /// A message, or the start of one that is too long for a line.
    First,
    /// More of the previous line's message.
    Continuation,
    /// An error that has been logged in full, once more as one line for `ncclGetLastError`.
    Repeat,
}

impl LineKind {
    /// The `flags` of a warning of this kind: `NCCL_ALL`, less a high bit that is no subsystem's.
    pub fn warning_flags(self) -> c_ulong {
        match self {
            Self::First => !0,
            Self::Continuation => !(1 << 63),
            Self::Repeat => !(1 << 62),
        }
    }

    pub fn of_warning(flags: c_ulong) -> Self {
        let mut marked = [Self::Continuation, Self::Repeat].into_iter();
        marked.find(|kind| kind.warning_flags() == flags).unwrap_or(Self::First)
    }
}
