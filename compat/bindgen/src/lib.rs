//! rdma-sys 0.3 asks for bindgen 0.59, which fails with libclang 16 and later.
pub use current::*;
