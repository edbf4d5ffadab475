//! The event loop, and what it watches: ports, and peers that may have died.
#![forbid(unsafe_code)]

pub mod dead_peers;
pub mod event_loop;
mod keepalives;
pub mod on_demand;
mod penalties;
pub mod port_monitor;
pub mod silent_hosts;
