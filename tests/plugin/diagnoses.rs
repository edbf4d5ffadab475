//! What `init` says when NCCL is about to fall back, or a setting does not do what was meant.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::{env, fs};

use softverbs_control::Presence;

use crate::rig::*;

/// The system's libibverbs is softverbs here, since the process has loaded that under the same name.
#[test]
fn a_libibverbs_that_cannot_be_loaded_gives_way_to_the_systems() {
    for library in ["/nonexistent/libibverbs.so", "/dev/null", "libc.so.6"] {
        case().set("NCCL_IBVERBS_LIB", library).run(|_, net| {
            net.pair(0, 1)?.transfer(64, 1)?;
            warned(&["cannot load libibverbs", library, "NCCL_IBVERBS_LIB", "the system's is taken"]);
            assert_eq!(count_warnings(&[]), 1);
            Ok(())
        });
    }
}

#[test]
fn values_need_not_be_utf_8() {
    case().run_bare(|rig| {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join(OsStr::from_bytes(b"caf\xe9.so"));
        symlink(softverbs_control::library_path(), &library).unwrap();
        // SAFETY: no other thread of this case's process reads the environment.
        unsafe {
            env::set_var("NCCL_IBVERBS_LIB", library);
            env::set_var("NCCL_IB_TIMEOUT", OsStr::from_bytes(b"22\xa0"));
        }
        let net = rig.open()?;
        let pair = net.pair(0, 1)?;
        assert!(rig.verbs.qps().iter().all(|qp| qp.timeout == 22));
        assert_eq!((count_warnings(&["NCCL_IB_TIMEOUT", "read as 22"]), count_warnings(&[])), (1, 1));
        pair.transfer(64, 1)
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
            assert_eq!((net.devices()?, count_warnings(&[])), (count, warning.iter().count()));
            warning.iter().for_each(|parts| warned(parts));
            Ok(())
        });
    }
}

#[test]
fn a_bad_value_of_keels_fails_init_and_says_what_is_accepted() {
    for (variable, value, accepted) in [
        ("NCCL_KEEL_HOLD_MSEC", "22 # note", "milliseconds"),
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
        assert_eq!(count_warnings(&[]), 2);
        Ok(())
    });
}

#[test]
fn each_variable_is_warned_of_once_although_the_plugin_starts_anew() {
    let settings = [
        ("NCCL_IB_TIMEOUT", "50"),
        ("NCCL_IB_GID_INDEX", "0"),
        ("NCCL_IB_HCA", "soft,mlx4,mlx5"),
        ("NCCL_IBVERBS_LIB", "/nonexistent"),
        ("NCCL_IB_OOO_RQ", "1"),
        ("RCCL_AINIC_ROCE", "1"),
    ];
    case_on(Topology::roce(2)).set_all(&settings).run_bare(|rig| {
        for _ in 0..3 {
            rig.open()?.finalize()?;
        }
        assert_eq!(settings.map(|(variable, _)| count_warnings(&[variable])), [1; 6]);
        assert_eq!(count_warnings(&[]), settings.len());
        Ok(())
    });
}

#[test]
fn too_many_planes_are_left_unreported() {
    for (planes, expected) in [(12, 11), (13, -1)] {
        let list: Vec<_> = (0..planes).map(|nic| format!("soft{nic}:1:0:{nic}")).collect();
        case_on(Topology::infiniband(planes)).set("NCCL_IB_HCA", format!("={}", list.join(","))).run(
            |_, net| {
                assert_eq!(net.properties(net.device_named("soft11")?)?.plane_id, Some(expected));
                assert_eq!(count_warnings(&["too many planes"]), usize::from(expected < 0));
                net.pair(0, 1)?.transfer(64, 1)
            },
        );
    }
}

#[test]
fn a_port_outside_the_partition_is_named_and_left_out() {
    let topology = Topology::infiniband(3).each_device(|index, device| {
        device.ports[0].pkeys.extend((index > 0).then_some(0x8005));
    });
    case_on(topology).called_by(Caller::Nccl(23203)).set("NCCL_IB_PKEY_VALUE", "0x8005").run(|rig, net| {
        warned(&["soft0 is not usable", "NCCL_IB_PKEY_VALUE=0x8005 is not in its partition table"]);
        let pair = net.pair(0, 2)?;
        assert!(rig.verbs.qps().iter().all(|qp| qp.device != "soft0" && qp.pkey_index == 1));
        pair.transfer(64, 1)
    });
    let case = case().called_by(Caller::Nccl(23203));
    case.set("NCCL_IB_PKEY_VALUE", "5").set("NCCL_KEEL_PROBE_DEADLINE_MSEC", 200).run(|_, net| {
        keel_driver::log::take();
        refused(
            net.pair(0, 1),
            Code::REMOTE_ERROR,
            &["NCCL_IB_PKEY_VALUE=0x0005 is not in its partition table"],
        );
        Ok(())
    });
}

#[test]
fn before_2_32_a_partition_key_gives_way_if_it_is_missing_or_an_index_is_set() {
    for caller in [Caller::Nccl(23007), Caller::StaticNccl, Caller::Program] {
        for (key, index, expected, warnings) in
            [("0x8005", "", 2, 0), ("0x8009", "", 0, 1), ("0x8005", "1", 1, 1)]
        {
            let topology = Topology::infiniband(2)
                .each_device(|_, device| device.ports[0].pkeys.extend([0x8002, 0x8005]));
            let case = case_on(topology).called_by(caller);
            case.set("NCCL_IB_PKEY_VALUE", key).set("NCCL_IB_PKEY", index).run(|rig, net| {
                let pair = net.pair(0, 1)?;
                assert!(rig.verbs.qps().iter().map(|qp| qp.pkey_index).eq([expected; 2]));
                assert_eq!(
                    (count_warnings(&["NCCL_IB_PKEY_VALUE"]), count_warnings(&[])),
                    (warnings, warnings)
                );
                pair.transfer(64, 1)
            });
        }
    }
}
