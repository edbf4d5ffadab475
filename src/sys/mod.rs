//! What it takes to live inside another program's process: forks, exits, threads, locks, interfaces and randomness.

pub mod alias;
pub mod barrier;
pub mod clock;
pub mod descriptors;
pub mod exit;
pub mod fork;
pub mod hint;
pub mod interface;
pub mod libraries;
pub mod lock;
pub mod mappings;
pub mod pages;
pub mod random;
pub mod thread;
