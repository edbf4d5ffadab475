//! The policy that takes a session from one epoch to the next.
#![forbid(unsafe_code)]

pub mod budget;
pub mod handshake;
pub mod initiator;
pub mod outage;
pub mod probes;
pub mod responder;
pub mod state;
