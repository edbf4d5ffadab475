//! Checked collectives under real NCCL on H100-class hosts, where every standby is far from the GPU.

use keel_rig::fabric::Fault::Cable;
use keel_rig::fabric::LinkLayer::{Ethernet, InfiniBand};
use keel_rig::fabric::{A0, B0, Layout, Side, Wiring};

use super::Case;
use crate::collectives::{Collectives, Setup};
use crate::job::Job;

/// With their tables.
const RELEASES: [(u32, &str); 5] =
    [(8, "2.23.4"), (9, "2.25.1"), (10, "2.27.3"), (11, "2.29.7"), (12, "2.32.3")];
/// NCCL's own choice is LL at these sizes. Sends and receives are LL and Simple whatever this says.
const PROTOCOLS: [&str; 4] = ["default", "LL128", "Simple", "LL"];
/// Every table, protocol and link layer once. `--all` runs the rest.
const IN_CI: [&str; 5] = ["v8_LL128_roce", "v9_default_ib", "v10_Simple_roce", "v11_LL_ib", "v12_LL128_ib"];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (table, release) in RELEASES {
        for protocol in PROTOCOLS {
            for (link_layer, link) in [(InfiniBand, "ib"), (Ethernet, "roce")] {
                let setup = Setup {
                    layout: Layout::hgx(link_layer, Wiring::Flat),
                    sides: &[Side::A, Side::B],
                    release: (table, release),
                    settings: Vec::from_iter((protocol != "default").then_some(("NCCL_PROTO", protocol))),
                };
                let name = format!("v{table}_{protocol}_{link}");
                let is_in_ci = IN_CI.contains(&name.as_str());
                cases.push(Case { is_slow: !is_in_ci, ..Case::collectives(name, setup, dead_cables) });
            }
        }
    }
    cases
}

/// A host's cable carries a sender and a receiver. With both hosts' gone, every connection has lost both of its ends.
fn dead_cables(job: &mut Collectives) {
    job.await_traffic();
    for nic in [A0, B0] {
        job.inject(&[(nic, Cable)]);
        job.await_traffic();
    }
    job.repair(&[(A0, Cable), (B0, Cable)]);
    job.await_failback(A0, B0);
    job.await_traffic();
}
