//! The part of the fault suite that other tests share.

pub mod fabric;
