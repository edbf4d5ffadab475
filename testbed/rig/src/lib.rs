//! The multi-process rig of the tests, the fault suite and the benchmark.
//!
//! - A [`Cluster`] is a [`fabric`] in which faults can be injected, and the processes on it.
//! - A [`process::Process`] is a child that takes orders and answers them, as lines of JSON.
//! - A [`Rank`] is such a child that drives the built plugin through its C tables, and moves verified [`Stream`]s.
//! - [`census`] counts what a process holds, and finds leaks.
//!
//! Clusters and ranks panic when something goes wrong, since their caller is a test.

pub mod census;
mod cluster;
pub mod fabric;
mod keel;
mod memory;
mod orders;
pub mod process;
mod rank;
pub mod sanitizer;
mod server;
mod wait;

pub use cluster::{Cluster, RemoteHost, Settings};
pub use fabric::Side;
pub use keel::Keel;
pub use memory::{Memory, gpu_buffer};
pub use orders::{DEPTH, ENDLESS, LogLine, Order, Progress, Reduction, Status, TAG, Traffic};
pub use rank::{Flow, Rank, Stream};
pub use server::serve_if_rank;
pub use wait::{print_time, wait_for, wait_until};

/// Whether this is the Soft-RoCE guest, whose network a test may rewire.
pub fn in_guest() -> bool {
    std::path::Path::new("/run/keel-guest").exists()
}

/// Declares `rank::serve`, where a test program's ranks start. It belongs at the program's top level.
#[macro_export]
macro_rules! entry_point {
    () => {
        mod rank {
            #[test]
            #[ignore = "the entry point of the ranks that the other cases start"]
            fn serve() {
                $crate::serve_if_rank();
                panic!("only the other cases can run this");
            }
        }
    };
}
