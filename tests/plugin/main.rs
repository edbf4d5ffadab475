//! The built library, driven through its C tables on softverbs. Run `make build` first.

// It replaces `malloc`, as a sanitizer does.
#[cfg(not(sanitized))]
mod addresses;
mod allocation;
mod bad_input;
mod blocked_verbs;
mod causes;
mod counters;
mod credits;
mod data_direct;
mod devices;
mod diagnoses;
mod exhaustion;
mod failing_verbs;
mod faults;
mod flushes;
mod inflight_close;
mod last_error;
mod library;
mod limits;
mod move_costs;
mod moves;
// A sanitizer would report what NVIDIA's library leaks.
#[cfg(not(sanitized))]
mod nccl_values;
mod paths;
mod profiler;
mod proxy;
mod queue_pairs;
mod registration;
mod released;
mod resets;
mod rig;
mod sessions;
mod staging;
mod standbys;
mod transfers;
mod traps;
mod unmapped;
mod verbs_calls;
