//! Loads any `ncclNet` table, v6 to v12, and drives it as NCCL would. Tests, benchmarks and the tool share it.
//!
//! - [`Library`] and [`Nccl`] find a [`Table`]: a plugin's, NVIDIA's own, or the one NVIDIA's loader picks.
//! - [`Table`] is the raw layer: result codes and bare pointers, for bad input.
//! - [`Net`] and its comms are the owned layer: errors, limits on waiting, and clean-up on drop.
//! - [`stream`] moves verified data, and [`log`] keeps what the table logged.
//!
//! ```text
//! let net = Library::keel()?.table(12)?.open()?;
//! let pair = net.pair(0, 1)?;
//! pair.transfer(4096, 7)?;
//! pair.stream(Plan::mixed(1000, 1 << 16))?;
//! ```
//!
//! The ABI is stated here a second time on purpose: a driver built from the plugin's definitions would
//! repeat the plugin's mistakes. Everything is `Send` and `Sync`, and no data call allocates.

pub mod abi;
mod comm;
mod error;
mod load;
pub mod log;
mod memory;
mod nccl;
mod net;
pub mod pattern;
pub mod profiler;
mod properties;
pub mod stream;
mod table;
mod wait;

pub use abi::{Code, Handle, Raw};
pub use comm::{Comm, End, Listener, RecvComm, Registration, Request, SendComm, Sizes, Slice};
pub use error::{Error, Result};
pub use load::{Library, build_dir};
pub use memory::Buffer;
pub use nccl::{Nccl, newest_table_of};
pub use net::{Net, Pair};
pub use properties::Properties;
pub use stream::Plan;
pub use table::Table;
pub use wait::{DEFAULT_TIMEOUT, poll_until};
