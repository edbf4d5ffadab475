//! What this process holds and has used.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use keel_rig::census::{self, VerbsObjects};

use crate::options::name_and_port;

pub fn processor_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// QPs, CQs, MRs and sockets.
pub fn objects() -> Result<[usize; 4]> {
    let verbs = VerbsObjects::now()?;
    Ok([verbs.qps, verbs.cqs, verbs.mrs, census::sockets()])
}

/// All that the port has sent, acknowledgements included.
pub fn packets(device: &str) -> Result<u64> {
    // The last acknowledgements may be under way, and the kernel caches a count for 10 ms.
    thread::sleep(Duration::from_millis(50));
    let (name, port) = name_and_port(device);
    let port = format!("/sys/class/infiniband/{name}/ports/{port}");
    let count = fs::read_to_string(format!("{port}/hw_counters/sent_pkts"))
        .or_else(|_| fs::read_to_string(format!("{port}/counters/port_xmit_packets")))
        .with_context(|| format!("{port} has no count of packets"))?;
    Ok(count.trim().parse()?)
}
