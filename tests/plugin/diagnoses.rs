//! What `init` says when NCCL is about to fall back, or a setting does not do what was meant.

use std::fs;

use softverbs_control::Presence;

use crate::rig::*;

#[test]
fn a_missing_libibverbs_is_named() {
    case().set("NCCL_IBVERBS_LIB", "/nonexistent/libibverbs.so").run_bare(|rig| {
        refused(
            rig.open(),
            Code::SYSTEM_ERROR,
            &["cannot load libibverbs", "/nonexistent", "NCCL_IBVERBS_LIB"],
        );
        assert_eq!(Keel::load().table(rig.version).devices().1, 0);
        Ok(())
    });
}

#[test]
fn each_reason_for_having_no_device_comes_with_its_remedy() {
    let both = |edit: fn(&mut softverbs_control::Device)| {
        Topology::infiniband(2).each_device(|_, device| edit(device))
    };
    for (topology, list, cause) in [
        (
            both(|device| device.presence = Presence::Forbidden),
            "",
            ["soft0, soft1: no permission", "/dev/infiniband"],
        ),
        (both(|device| device.ports[0].active = false), "", ["no active port", "subnet manager"]),
        (both(|_| ()), "^soft", ["soft0:1, soft1:1", "excluded by NCCL_IB_HCA"]),
    ] {
        case_on(topology).set("NCCL_IB_HCA", list).run_bare(|rig| {
            refused(rig.open(), Code::SYSTEM_ERROR, &[&["no usable RDMA device"], &cause[..]].concat());
            Ok(())
        });
    }
}

#[test]
fn a_device_that_only_sysfs_has_is_explained() {
    case_on(Topology::infiniband(2).device(1, |device| device.presence = Presence::Unlisted)).run_bare(
        |rig| {
            assert_eq!(rig.open()?.devices()?, 1);
            warned(&["soft1", "modprobe ib_uverbs"]);
            // No host has a node of this number.
            let node = rig.fabric.sysfs().join("class/infiniband_verbs/uverbs99999");
            fs::create_dir_all(&node).and_then(|()| fs::write(node.join("ibdev"), "soft1\n")).unwrap();
            rig.open()?;
            warned(&["soft1", "no device node", "--device"]);
            Ok(())
        },
    );
}

#[test]
fn a_failure_to_list_devices_is_named() {
    case().run_bare(|rig| {
        rig.verbs.fail_call(Verb::GetDeviceList, 1, libc::EPERM);
        refused(rig.open(), Code::SYSTEM_ERROR, &["cannot list devices", "Operation not permitted"]);
        Ok(())
    });
}

#[test]
fn nccl_ib_hca_keeps_nccls_grammar_and_warns_of_its_pitfalls() {
    let names = ["mlx5_0", "mlx5_1", "mlx5_10"];
    for (list, count, warning) in [
        ("mlx5_1", 2, Some(["also matches mlx5_10", "="])),
        ("^=mlx5_0,^=mlx5_1", 2, Some(["\"^=mlx5_1\" matches nothing", "once"])),
        ("mlx5_0,mlx4_0", 1, Some(["\"mlx4_0\" matches nothing", "this host has mlx5_0:1"])),
        ("=mlx5_1", 1, None),
        ("mlx5", 3, None),
    ] {
        let topology = Topology::infiniband(3).each_device(|index, device| device.name = names[index].into());
        case_on(topology).set("NCCL_IB_HCA", list).run(|_, net| {
            assert_eq!((net.devices()?, mentions(&[])), (count, warning.iter().count()));
            warning.iter().for_each(|parts| warned(parts));
            Ok(())
        });
    }
}

#[test]
fn a_bad_value_fails_init_and_says_what_is_accepted() {
    for (variable, value, accepted) in [
        ("NCCL_IB_TIMEOUT", "32", "0 to 31"),
        ("NCCL_IB_ADDR_FAMILY", "ipv4", "AF_INET6"),
        ("NCCL_KEEL_MAX_REGISTERED_BYTES", "lots", "K, M, G or T"),
    ] {
        case().set(variable, value).run_bare(|rig| {
            refused(rig.open(), Code::INVALID_USAGE, &[variable, value, accepted]);
            Ok(())
        });
    }
}

#[test]
fn a_variable_without_effect_gets_one_warning() {
    let settings = [("NCCL_KEEL_RECOVER", "0"), ("NCCL_IB_OOO_RQ", "1"), ("NCCL_IB_DISABLE", "1")];
    case().set_all(&settings).run(|rig, _| {
        rig.open()?.pair(0, 1)?.transfer(64, 1)?;
        warned(&["\"NCCL_KEEL_RECOVER\"", "nearest is NCCL_KEEL_RECOVERY"]);
        warned(&["NCCL_IB_OOO_RQ", "no effect"]);
        assert_eq!(mentions(&[]), 2);
        Ok(())
    });
}
