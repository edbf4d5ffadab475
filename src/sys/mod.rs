//! What it takes to live inside another program's process: forks, threads and randomness.

pub mod fork;
pub mod random;
pub mod thread;
