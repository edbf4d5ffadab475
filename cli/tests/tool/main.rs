//! The `keel` tool, run as a user runs it, against live ranks: on softverbs, and in the guest on Soft-RoCE.
//!
//! The guest leaves out the cases with `offline` or `on_softverbs` in their names, and adds the ignored ones.

mod bench;
mod degraded;
mod doctor;
mod drain;
mod harness;
mod history;
mod metrics;
mod mock;
mod monitoring;
mod offline;
mod released;
mod socket;
mod status;
mod top;
mod trace;
mod why;
mod why_afterwards;

keel_rig::entry_point!();
