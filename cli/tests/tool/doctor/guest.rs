//! Real faults: the kernel's Soft-RoCE, rdma-core, and a private mount namespace.

use std::process::Command;

use keel_rig::in_guest;

use super::{Diagnosis, Host};
use crate::harness::Run;

/// The release to name. That, like naming the plugin's file, spares a slow machine some child processes.
const RELEASE: [&str; 2] = ["--nccl", "2.30.7"];

/// Devices `scratch0` and so on that no other case uses, on links `scratchnicN` with cables to `scratchswN`.
struct RxeHost {
    host: Host,
    nics: usize,
}

fn shell(script: &str) -> bool {
    assert!(in_guest(), "this changes the network, so it runs only in the guest");
    Command::new("bash").args(["-ec", script]).status().unwrap().success()
}

impl RxeHost {
    fn new(nics: usize) -> Self {
        let mut host = Host::with_real_verbs();
        host.set("NCCL_IB_HCA", "scratch").set("NCCL_NET_PLUGIN", super::PLUGIN);
        let rxe = Self { host, nics };
        for n in 0..nics {
            rxe.run_script(&format!(
                "ip -batch - <<<'link add scratchnic{n} mtu 4200 type veth peer name scratchsw{n} mtu 4200
                    address add 10.78.{n}.1/24 dev scratchnic{n}
                    link set scratchsw{n} up
                    link set scratchnic{n} up'
                rdma link add scratch{n} type rxe netdev scratchnic{n}"
            ));
            rxe.await_port(n, "ACTIVE");
        }
        rxe
    }

    fn run_script(&self, script: &str) {
        assert!(shell(script), "{script}");
    }

    fn await_file(&self, nic: usize, file: &str, text: &str) {
        let path = format!("/sys/class/infiniband/scratch{nic}/ports/1/{file}");
        keel_rig::wait_until("the port to change", || {
            std::fs::read_to_string(&path).is_ok_and(|now| now.contains(text))
        });
    }

    fn await_port(&self, nic: usize, state: &str) {
        self.await_file(nic, "state", state);
    }

    fn doctor(&self) -> Diagnosis {
        self.host.doctor(&RELEASE)
    }

    fn doctor_in_namespace(&self, script: &str) -> Diagnosis {
        self.host.doctor_after(&["unshare", "--mount"], script, &RELEASE)
    }
}

impl Drop for RxeHost {
    fn drop(&mut self) {
        for n in 0..self.nics {
            shell(&format!("rdma link delete scratch{n}; ip link delete scratchnic{n}"));
        }
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_healthy_host_passes_for_a_user_through_the_loaders_cache_and_both_files() {
    let mut rxe = RxeHost::new(1);
    rxe.host.unset("LD_LIBRARY_PATH").unset("NCCL_NET_PLUGIN");
    rxe.host.write("host.conf", "NCCL_NET_PLUGIN=keel\nNCCL_IB_TC=4\n");
    rxe.host.write(".nccl.conf", "NCCL_IB_TC=8\n");
    // The cache is made for a small root of its own, whose /mnt is then the real one too.
    let report = rxe.doctor_in_namespace(
        r#"mkdir -p ~/root/{etc,mnt}; touch ~/root/mnt/{keel,libnccl-net-keel.so} /etc/nccl.conf; chmod -R a+rX ~
        mount --bind "$1" ~/root/mnt/keel; mount --bind ~/lib/libnccl-net-keel.so ~/root/mnt/libnccl-net-keel.so
        ldconfig -X -r ~/root /mnt; mount --bind ~/root/etc/ld.so.cache /etc/ld.so.cache
        mount --rbind ~/root/mnt /mnt; mount --bind ~/host.conf /etc/nccl.conf
        exec setpriv --reuid 65534 --regid 65534 --clear-groups /mnt/keel "${@:2}""#,
    );
    report.is_healthy().has("ok", "plugin", &["from /mnt/libnccl-net-keel.so"]).has(
        "ok",
        "memlock",
        &["unlimited"],
    );
    report.has("ok", "settings", &["NCCL_IB_TC=8", "over /etc/nccl.conf:2"]).has(
        "ok",
        "verbs",
        &["/libibverbs.so.1"],
    );
    report.has("ok", "ports", &["scratch0", "MTU 4096, 10.78.0.1"]).has(
        "ok",
        "loopback",
        &["scratch0", "plugin's file"],
    );
}

#[test]
#[ignore = "needs the guest"]
fn each_piece_of_verbs_hidden_in_turn() {
    let rxe = RxeHost::new(1);
    let without = |script: &str| rxe.doctor_in_namespace(&format!(r#"{script} "$@""#));
    without("mount --bind /dev/null /usr/lib/*/libibverbs.so.1; exec")
        .fails("verbs", &["cannot load libibverbs", "-> install rdma-core"]);
    without("mount -t tmpfs none /etc/libibverbs.d; exec")
        .fails("devices", &["scratch0", "no provider", "-> ibverbs-providers"]);
    without("mount -t tmpfs none /dev/infiniband; exec")
        .fails("devices", &["scratch0", "no device node", "-> --device"]);
    without(
        "mount -t tmpfs none /mnt; cp -a /dev/infiniband/. /mnt; chmod 0 /mnt/uverbs*
        mount --bind /mnt /dev/infiniband; exec setpriv --bounding-set -dac_override",
    )
    .fails("devices", &["scratch0", "no permission", "-> read and write access"]);
}

#[test]
#[ignore = "needs the guest"]
fn a_low_memlock_limit_binds_only_without_the_capability() {
    let rxe = RxeHost::new(1);
    let with = |kib, dropped| {
        rxe.doctor_in_namespace(&format!(r#"ulimit -l {kib}; exec setpriv --bounding-set -{dropped} "$@""#))
    };
    with(8192, "ipc_lock")
        .fails("memlock", &["limit is 8388608 bytes", "-> ulimit -l unlimited", "-> CAP_IPC_LOCK"]);
    with(1 << 20, "ipc_lock").warns("memlock", &["1.00 GiB", "-> ulimit -l unlimited"]);
    with(64, "mknod").is_healthy().has("ok", "memlock", &["CAP_IPC_LOCK"]);
}

#[test]
#[ignore = "needs the guest"]
fn gid_tables_with_holes_and_pinned_indices() {
    let mut rxe = RxeHost::new(1);
    rxe.run_script("ip address add 10.79.0.1/24 dev scratchnic0");
    rxe.await_file(0, "gids/2", "0a4f:0001");
    rxe.run_script("ip address delete 10.78.0.1/24 dev scratchnic0");
    rxe.await_file(0, "gids/1", "0000:0000:0000:0000:0000:0000");
    rxe.doctor().is_healthy().has("ok", "ports", &["10.79.0.1 (RoCE v2, GID 2)"]);
    rxe.host.set("NCCL_IB_GID_INDEX", "1");
    rxe.doctor().fails("ports", &["NCCL_IB_GID_INDEX=1 is an empty entry", "-> index 2 (10.79.0.1"]);
    rxe.host.set("NCCL_IB_GID_INDEX", "0");
    rxe.doctor().has("warning", "ports", &["index 0 (fe80:", "no router forwards", "-> index 2"]);
}

#[test]
#[ignore = "needs the guest"]
fn differing_mtus_and_ports_that_are_down() {
    let mut rxe = RxeHost::new(2);
    rxe.run_script("ip link set scratchnic1 mtu 1500");
    rxe.doctor().warns("ports", &["MTUs differ: 1024 on scratch1; 4096 on scratch0", "-> the same MTU"]);
    rxe.run_script("ip link set scratchsw1 down");
    rxe.await_port(1, "DOWN");
    rxe.doctor().warns("ports", &["scratch1", "its port is down", "-> check the cable"]).has(
        "ok",
        "loopback",
        &[],
    );
    rxe.host.set("NCCL_IB_HCA", "scratch1,mlx5_0");
    let report = rxe.doctor();
    report.fails("devices", &["scratch1:1: no active port", "-> check the cable"]);
    report.has("warning", "devices", &["\"mlx5_0\" matches nothing"]);
}

#[test]
#[ignore = "needs the guest"]
fn a_vlan_a_bond_an_interface_that_answers_for_another_and_a_pod() {
    let mut rxe = RxeHost::new(1);
    rxe.nics = 2;
    rxe.run_script(
        "ip -batch - <<<'link add scratchnic0.7 link scratchnic0 up type vlan id 7
            address add 10.79.0.1/24 dev scratchnic0.7
            link add scratchnic1 mtu 4200 type bond mode balance-xor
            link add scratchleg0 mtu 4200 type veth peer name scratchleg1 mtu 4200
            link set scratchleg0 master scratchnic1
            link set scratchleg1 master scratchnic1
            address add 10.78.0.2/24 dev scratchnic1
            link set scratchnic1 up'
        echo 0 >/proc/sys/net/ipv4/conf/scratchnic1/arp_ignore
        rdma link add scratch1 type rxe netdev scratchnic1",
    );
    rxe.await_port(1, "ACTIVE");
    let report = rxe.doctor();
    shell("ip link delete scratchleg0");
    report.warns("ports", &["scratch0 has", "10.78.0.1 on scratchnic0, 10.79.0.1 on scratchnic0.7"]);
    report.warns("ports", &["scratch0 may lose", "scratchnic1 shares 10.78.0.0/24", "-> arp_ignore=1"]);
    report.count(0, "warning", "ports", &["scratch1 may lose"]);
    report.has("ok", "ports", &["scratch1", "20 Gbit/s over a bond of 2 links"]).count(
        2,
        "ok",
        "loopback",
        &[],
    );

    // Soft-RoCE carries no traffic for a macvlan, so only the choice of its GID shows.
    let in_pod = r#"nsenter --net=/proc/$PPID/ns/net ip link add net1 link scratchnic0 netns $$ type macvlan
        ip -batch - <<<'address add 10.80.0.9/24 dev net1
            link set net1 up'
        for _ in {1..500}; do grep -qs 0a50:0009 /sys/class/infiniband/scratch0/ports/1/gids/? && break; sleep 0.02; done
        exec "$1" devices"#;
    let mut pod = rxe.host.command_after(&["unshare", "--net"], in_pod, &[]);
    let listed = Run::of(pod.env("NCCL_IB_HCA", "scratch0"));
    assert!(listed.out.contains("10.80.0.9 (RoCE v2"), "{listed:?}");
}
