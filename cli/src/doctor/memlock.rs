//! Whether a job may pin its buffers.

use std::fs;

use keel::device::Nic;
use keel::verbs::{Access, PinnedPages};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::finding::{Check, Finding, Level};
use crate::live::procfs::field;
use crate::units::bytes;

/// What the smallest job registers: NCCL has about 9 MiB of buffers for each of a ring's four connections.
pub const MIN_JOB_BYTES: u64 = 32 << 20;
const CAP_IPC_LOCK: u32 = 14;
const RAISE: &str = "use `ulimit -l unlimited` where the ranks start (Docker: --ulimit memlock=-1; systemd: \
                     LimitMEMLOCK=infinity), or grant CAP_IPC_LOCK";

/// Checks RLIMIT_MEMLOCK. Only the driver knows whether it is enforced, so a low one is tried on a NIC.
pub fn check(nic: Option<&Nic>) -> Finding {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or((0, 0));
    if limit == RLIM_INFINITY {
        return Check::Memlock.ok("unlimited");
    }
    let stated = format!("the limit is {}", bytes(limit));
    if may_exceed_limit() {
        return Check::Memlock.ok(format!("{stated}, which CAP_IPC_LOCK lifts"));
    }
    let Some(nic) = nic.filter(|_| limit < MIN_JOB_BYTES) else {
        return Check::Memlock.warn(format!("{stated}, and a job that registers more would fail"), RAISE);
    };
    let wanted = bytes(MIN_JOB_BYTES);
    match nic.pd().and_then(|pd| PinnedPages::new(&pd, MIN_JOB_BYTES as usize, Access::LOCAL_WRITE)) {
        Ok(_) => Check::Memlock.ok(format!("{stated}, but {nic} registered {wanted}, so it does not bind")),
        Err(error) => Check::Memlock.split_message(
            Level::Failure,
            format!("a small job pins {wanted}, but Keel {error}"),
            RAISE,
        ),
    }
}

/// Whether the process has CAP_IPC_LOCK in the initial user namespace, the only one that maps every id.
fn may_exceed_limit() -> bool {
    let effective = field("self", "CapEff:").and_then(|set| u64::from_str_radix(&set, 16).ok());
    let uid_map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    effective.is_some_and(|set| set & (1 << CAP_IPC_LOCK) != 0)
        && uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}
