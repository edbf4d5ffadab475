//! A connection's QPs and CQs: their set-up, completions and faults.

pub mod aux_qp;
pub mod completion;
pub mod copier;
pub mod cq_cache;
mod data_qp;
pub mod factory;
pub mod fault;
pub mod load;
pub mod loopback;
mod loopback_qp;
mod loopback_reader;
mod one_or_many;
pub mod qp_set;
pub mod setup;
