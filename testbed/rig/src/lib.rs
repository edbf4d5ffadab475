//! Ranks for tests. Each is a child that runs the test program again, drives the built library through its C tables,
//! and takes orders from a [`Cluster`].

mod cluster;
mod orders;
mod rank;

pub use cluster::*;
pub use orders::*;
pub use rank::serve;

/// Declares `rank::serve`, where the children start. It belongs at the top level of the test program.
#[macro_export]
macro_rules! entry_point {
    () => {
        mod rank {
            #[test]
            #[ignore = "the entry point of the ranks that the other cases start"]
            fn serve() {
                $crate::serve()
            }
        }
    };
}
