//! Keel: an NCCL and RCCL network plugin over RDMA verbs.

pub mod config;
pub mod device;
pub mod error;
pub mod verbs;
pub mod observe {
    pub mod leaks;
}
