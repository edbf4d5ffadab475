//! Stands in for CUDA or HIP, and for the GPU, so that an unmodified NCCL or RCCL runs its whole host side.
//!
//! `api` has the functions that they call, over `memory` and `stream`. `kernel` plays their device code on the CPU.
//! `attach` points a loaded library at all this. What is not implemented aborts the process with its name.

mod api;
mod attach;
mod kernel;
mod memory;
mod settings;
mod stream;
mod sysfs;
