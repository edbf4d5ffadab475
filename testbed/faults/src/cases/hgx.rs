//! Checked collectives under real NCCL on H100-class hosts, where every standby is far from the GPU.

use keel_rig::fabric::Fault::{self, Cable, Reset};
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
                cases.push(Case {
                    is_slow: !is_in_ci,
                    ..Case::collectives(name, setup, |job| lose_nics(job, Cable))
                });
            }
        }
    }
    let layout = Layout::hgx(Ethernet, Wiring::Flat);
    let settings = vec![("NCCL_PROTO", "LL128")];
    let setup = Setup { layout, sides: &[Side::A, Side::B], release: RELEASES[4], settings };
    cases.push(Case::collectives("resets".into(), setup, |job| lose_nics(job, Reset)));
    cases
}

/// A host's NIC carries a sender and a receiver. With both hosts' gone, every connection has lost both of its ends.
fn lose_nics(job: &mut Collectives, fault: Fault) {
    job.await_traffic();
    for nic in [A0, B0] {
        job.inject(&[(nic, fault)]);
        job.await_traffic();
    }
    job.repair(&[(A0, fault), (B0, fault)]);
    job.await_failback(A0, B0);
    job.await_traffic();
}
