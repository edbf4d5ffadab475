//! The C boundary: NCCL's tables and `keel.h`. Pointers end here, and so do panics.

mod calls;
mod data;
mod events;
mod exports;
mod guard;
mod layout;
mod logger;
mod profiler;
mod properties;
mod release;
mod streams;
mod tables;

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]
mod nccl {
    include!(concat!(env!("OUT_DIR"), "/nccl_net.rs"));
}
