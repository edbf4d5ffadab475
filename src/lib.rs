//! Keel: an NCCL and RCCL network plugin over RDMA verbs.
//!
//! Each module depends only on those below it. `docs/dev/architecture.md` describes them.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

mod abi;

mod plugin;

mod monitor;

mod runtime;

mod session;

mod recovery;

mod comm;

mod rdma;

mod control;

mod transfer;

mod path;

mod handle;

pub mod device;

pub mod verbs;

pub mod observe;

mod sys;

pub mod config;

pub mod error;

pub use control::interfaces::allowed_addresses;
pub use path::standbys::{Standby, standbys};
