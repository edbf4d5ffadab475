//! Hosts and containers that are set up badly, with the real libibverbs and kernel.

use keel_driver::Code;
use keel_rig::Order;
use keel_rig::fabric::{A0, Backend, Side};

use super::Case;
use crate::job::Job;
use crate::scenario::{Scenario, Setup};

const NO_NODES: &str = r#"mount -t tmpfs none /dev/infiniband; exec "$@""#;
const NO_PROVIDER: &str = r#"mount -t tmpfs none /etc/libibverbs.d; exec "$@""#;
const NO_PERMISSION: &str = r#"mount -t tmpfs none /mnt; cp -a /dev/infiniband/. /mnt; chmod 0 /mnt/uverbs*
    mount --bind /mnt /dev/infiniband; exec setpriv --bounding-set -dac_override "$@""#;
const LOW_MEMLOCK: &str = r#"ulimit -l 4096; exec setpriv --bounding-set -ipc_lock "$@""#;

pub fn cases() -> Vec<Case> {
    let cases = [
        hidden("no_device_nodes", NO_NODES, ["no device node in /dev/infiniband", "--device"]),
        hidden("no_provider", NO_PROVIDER, ["no provider", "ibverbs-providers"]),
        hidden("no_permission", NO_PERMISSION, ["no permission", "read and write access"]),
        Case::new("low_memlock_limit", confined(LOW_MEMLOCK), low_memlock),
    ];
    cases.into_iter().map(|case| case.only_on(Backend::SoftRoce)).collect()
}

fn confined(line: &'static str) -> Setup {
    Setup { confinement: Some(line), ..Setup::one_nic() }
}

fn hidden(name: &str, line: &'static str, [cause, remedy]: [&'static str; 2]) -> Case {
    Case::new(name, confined(line), move |job| {
        let device = job.name(A0);
        let _any_code = job.expect_refusal(Side::A, job.init_order());
        job.end(Side::A).expect_warnings(&[&[&device, cause, remedy]])
    })
}

/// The registration fails with the figures and the remedy, and the stream goes on.
fn low_memlock(job: &mut Scenario) {
    job.start();
    assert_eq!(job.expect_refusal(Side::A, Order::Register(0, 8 << 20)), Code::SYSTEM_ERROR);
    let words = [
        "register 8388608 bytes",
        "limit is 4194304 bytes",
        "has pinned",
        "ulimit -l unlimited",
        "CAP_IPC_LOCK",
    ];
    job.end(Side::A).expect_warnings(&[&words]);
    job.await_traffic()
}
