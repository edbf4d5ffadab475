//! What the suite and the demo share: the choice of table, ranks that act in step, and connections between them.

mod link;
mod ranks;
mod subject;

pub use link::Link;
pub use ranks::{PeerLeft, Ranks};
pub use subject::Subject;
