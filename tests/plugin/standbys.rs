//! Which NICs stand in for those that NCCL chose, and when, on hosts with one NIC under each PCIe switch.

use std::time::Duration;
use std::{fs, thread};

use softverbs_control::{CallFault, Gid, GidType, LinkLayer, Speed};

use crate::rig::*;

fn hgx_roce() -> Topology {
    Topology::hgx(LinkLayer::Ethernet)
}

/// A connection with GPU memory must run on the NICs that NCCL chose.
fn expect_no_detour(rig: &Rig, net: &Net) -> Result<()> {
    let pair = net.pair(0, 1)?;
    let newest = sessions().into_iter().max_by_key(|session| session["id"].as_u64()).unwrap();
    assert_eq!(newest["path"], "soft0 -> soft1 (MTU 4096)");
    let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
    deliver(&pair, &source, &target, 4096, 1)
}

#[test]
fn one_address_that_times_out_at_connect_causes_no_detour() {
    // A QP is modified three times, and the second takes it to RTR. The probe's comes first.
    for (device, nth) in [("soft0", 2), ("soft1", 2), ("soft1", 5)] {
        case_on(hgx_roce()).set("NCCL_IB_MQP_RETRY_CNT", 0).run(|rig, net| {
            let timeout = CallFault { nth, errno: Some(libc::ETIMEDOUT), ..CallFault::next(Verb::ModifyQp) };
            rig.verbs.inject_call(CallFault { device: Some(device.into()), ..timeout });
            expect_no_detour(rig, net)?;
            assert_eq!(rig.verbs.clear_faults(), 0);
            Ok(())
        });
    }
}

#[test]
fn a_flap_at_connect_causes_no_detour() {
    case_on(hgx_roce()).run(|rig, net| {
        rig.fabric.link("soft1").down();
        thread::scope(|scope| {
            let fabric = &rig.fabric;
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(500));
                fabric.link("soft1").up();
            });
            expect_no_detour(rig, net)
        })
    });
}

#[test]
fn a_silent_fault_that_was_repaired_a_while_ago_causes_no_detour() {
    case_on(hgx_roce()).run(|rig, net| {
        rig.fabric.link("soft1").set_arp(false);
        let _detoured = net.pair(0, 1)?;
        warned(&["which NCCL chose, does not work"]);
        rig.fabric.heal();
        thread::sleep(Duration::from_millis(3100));
        expect_no_detour(rig, net)
    });
}

/// Each NIC has a subnet of its own, so the slow one with itself is on one subnet, and no two fast ones are.
#[test]
fn a_slow_nic_on_the_peers_subnet_is_the_last_resort_and_is_left_for_a_fast_one() {
    let topology = Topology::roce(3).each_device(|index, device| {
        device.ports[0].gids = vec![Some(Gid::ipv4([10, 0, index as u8, 1], GidType::RoceV2))];
    });
    let topology = topology.port(2, |port| (port.speed, port.lanes) = (Speed::Edr, 1));
    case_on(topology).set("NCCL_KEEL_FAILBACK_MSEC", 50).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let path_after = |change: &dyn Fn(), path| {
            change();
            pair.transfer(4096, 1).map(|()| await_path(path))
        };
        let link = |name| rig.fabric.link(name);
        path_after(&|| link("soft1").down(), "soft0 -> soft0")?;
        assert_eq!(count_warnings(&["slower"]), 0);
        path_after(&|| link("soft0").down(), "soft2 -> soft2")?;
        eventually("the warning", || count_warnings(&["16 times slower", "25 Gbit/s, not 400"]) == 1);
        path_after(&|| link("soft0").up(), "soft0 -> soft0")
    });
}

#[test]
fn a_port_that_was_down_at_init_is_striped_over_like_the_rest() {
    case_on(hgx_roce().port(7, |port| port.active = false)).run(|rig, net| {
        let pair = net.pair(0, 0)?;
        rig.fabric.link("soft7").up();
        eventually("the port", || snapshot()["nics"][8]["is_up"] == true);
        rig.fabric.link("soft0").down();
        pair.transfer(4096, 1).map(|()| await_path("soft7 -> soft7"))
    });
}

#[test]
fn a_stripe_that_finds_no_room_for_its_qps_at_either_end_gives_way_to_one_standby() {
    case_on(hgx_roce()).set("NCCL_IB_HCA", "soft0,soft1,soft2").run(|rig, net| {
        let first = net.pair(0, 0)?;
        rig.fabric.link("soft0").down();
        first.transfer(4096, 1)?;
        await_path("soft2 -> soft2");
        // Both standbys have passed their probes, so the next QPs are for data.
        for nth in [1, 2] {
            let no_room = CallFault { nth, errno: Some(libc::ENOMEM), ..CallFault::next(Verb::CreateQp) };
            rig.verbs.inject_call(CallFault { device: Some("soft2".into()), ..no_room });
            let pair = net.pair(0, 0)?;
            let rails: Vec<_> = sessions().iter().map(|end| end["rails"].as_array().unwrap().len()).collect();
            assert_eq!((rails.iter().sum::<usize>(), rig.verbs.clear_faults()), (2 * 2 + 2, 0), "{rails:?}");
            pair.transfer(100_000, 1)?;
        }
        Ok(())
    });
}

#[test]
fn a_low_limit_on_qps_rules_stripes_out() {
    case_on(hgx_roce()).set("NCCL_KEEL_MAX_QPS", 100).run(|rig, net| {
        let pair = net.pair(0, 0)?;
        rig.fabric.link("soft0").down();
        pair.transfer(100_000, 1)?;
        assert_eq!(sessions()[0]["rails"].as_array().unwrap().len(), 1);
        Ok(())
    });
}

#[test]
fn nccls_topology_file_shows_a_hidden_switch_and_a_bad_one_is_one_warning() {
    let hidden = || {
        Topology::infiniband(4).each_device(|index, device| {
            device.pci_path = Some(format!("pci010{index}:00/010{index}:00:00.0"));
        })
    };
    let nics = r#"<pci busid="0100:00:00.0"/><pci busid="0103:00:00.0"/>"#;
    let good = format!(r#"<system version="1"><cpu><pci busid="ffff:ff:01.0">{nics}</pci></cpu></system>"#);
    for (text, rails, warnings) in [(&good[..], 1, 0), (&good[..40], 3, 1)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        case_on(hidden()).set("NCCL_TOPO_FILE", file.path().display()).run(|rig, net| {
            rig.open()?.finalize()?;
            assert_eq!(count_warnings(&["NCCL_TOPO_FILE"]), warnings);
            let pair = net.pair(1, 0)?;
            rig.fabric.link("soft0").down();
            pair.transfer(4096, 1)?;
            await_path("soft1 -> soft3");
            assert_eq!(sessions()[0]["rails"].as_array().unwrap().len(), rails);
            Ok(())
        });
    }
}
