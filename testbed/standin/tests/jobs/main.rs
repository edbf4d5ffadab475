//! Jobs under real NCCL and RCCL, on softverbs. `make test-programs` builds what they load.
#![cfg(target_arch = "x86_64")]

mod collectives;
mod communicators;
mod errors;
mod faults;
mod job;
mod memory;
mod rccl;
mod releases;
mod settings;
mod topology;
mod why;
