//! The fifteen mistakes that work on a CPU and fail under NCCL.

mod data;
mod lifecycle;
