//! The files of Keel that order memory by hand. `tests/` has their models.

#[path = "../../../src/sys/fork.rs"]
pub mod fork;
#[path = "../../../src/sys/lock.rs"]
pub mod lock;
// `fork` needs it.
#[path = "../../../src/sys/mappings.rs"]
pub mod mappings;
