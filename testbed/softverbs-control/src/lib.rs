//! Steers softverbs, the stand-in libibverbs, from a test.
//!
//! A [`Topology`] describes devices. Starting it gives a [`Fabric`], whose link faults reach every
//! process on it. [`Softverbs`] is the library loaded in this process: failing calls, inspection and
//! [`GpuBuffer`]s. Misuse panics, since the caller is a test.

#[doc(hidden)]
pub mod dir;
mod fabric;
mod gpu;
mod instance;
#[doc(hidden)]
pub mod links;
mod machines;
mod protocol;
mod reset;
#[doc(hidden)]
pub mod shared;
mod spine;
mod sysfs;
mod topology;

pub use fabric::{EVENT_DEVICE_FATAL, Fabric, GidFault, Link, Loss, Placement};
pub use gpu::GpuBuffer;
pub use instance::{Softverbs, library_dir, library_path};
pub use protocol::{CallFault, LiveObjects, MrInfo, Opcode, QpInfo, SlowCalls, Verb, WorkFault, WorkRecord};
#[doc(hidden)]
pub use protocol::{Command, GpuAllocation};
#[doc(hidden)]
pub use reset::{EVENT_QP_FATAL, ResetState};
pub use reset::{FirstEvent, Reset, ResetStyle};
pub use spine::Spine;
pub use sysfs::ErrorCounter;
pub use topology::{
    Device, FABRIC_VARIABLE, Gid, GidType, Gpu, LinkLayer, PeerMemory, Port, Presence, Speed, Topology,
};
