//! Hints to the compiler.

/// Marks a branch as rarely taken, so that the other gets the registers and the straight line.
#[cold]
#[inline(always)]
pub fn unlikely() {}
