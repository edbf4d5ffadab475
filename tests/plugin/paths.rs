//! Finding a path at connect.

use softverbs_control::{LinkLayer, Loss};

use crate::rig::*;

#[test]
fn a_probe_is_full_size_and_is_remembered_for_each_peer() {
    case().run(|rig, net| {
        let peers = [rig.open_peer()?, rig.open_peer()?];
        for (peer, is_new) in [(&peers[0], true), (&peers[0], false), (&peers[1], true), (&peers[0], false)] {
            let created = rig.verbs.calls(Verb::CreateQp);
            let work = rig.work_of(|| net.pair_with(0, peer, 1)?.close())?;
            assert_eq!(work.iter().any(|work| work.len == 4096), is_new);
            assert_eq!(rig.verbs.calls(Verb::CreateQp) - created, if is_new { 4 } else { 2 });
            rig.assert_all_closed();
        }
        Ok(())
    });
}

#[test]
fn nics_that_cannot_talk_give_way_to_the_nearest_pair_that_can() {
    for topology in [Topology::infiniband(4), Topology::roce(4)] {
        case_on(topology.rails(2)).run(|rig, net| {
            let first = net.pair(0, 3)?;
            let created = rig.verbs.calls(Verb::CreateQp);
            let second = net.pair(0, 3)?;
            assert_eq!(rig.verbs.calls(Verb::CreateQp) - created, 2, "the search was repeated");
            let path = text(&sessions()[0]["path"]).to_owned();
            assert!(path.starts_with("soft0 -> soft2") || path.starts_with("soft1 -> soft3"), "{path}");
            let chosen = format!("{}, which NCCL chose", with_hosts("soft0 -> soft3"));
            assert_eq!(
                (
                    count_warnings(&[&chosen, &with_hosts(path.split(" (").next().unwrap())]),
                    count_warnings(&[])
                ),
                (1, 1)
            );
            first.transfer(10_000, 1).and(second.transfer(10_000, 2))
        });
    }
}

#[test]
fn with_no_path_a_connect_fails_with_what_was_tried() {
    case().set("NCCL_IB_HCA", "soft0,soft1").set("NCCL_KEEL_PROBE_DEADLINE_MSEC", 1500).run(|rig, net| {
        rig.fabric.links().for_each(|link| link.lose_sent(Loss::Data));
        let listener = net.listen(1)?;
        let tried = ["no pair of NICs", "soft0 -> soft1", "soft1 -> soft0", "no acknowledgement"];
        refused(net.connect(0, listener.handle()), Code::REMOTE_ERROR, &tried);
        refused(listener.accept(), Code::REMOTE_ERROR, &tried);
        Ok(())
    });
}

#[test]
fn infiniband_pairs_with_infiniband_and_ethernet_with_ethernet() {
    let topology = Topology::infiniband(4).each_device(|index, device| {
        device.ports[0].link_layer = [LinkLayer::InfiniBand, LinkLayer::Ethernet][index % 2];
    });
    case_on(topology).run(|rig, net| {
        net.pair(0, 2)?.transfer(4096, 1).and(net.pair(1, 3)?.transfer(4096, 2))?;
        assert_eq!(count_warnings(&[]), 0);
        let mixed = net.pair(0, 3)?;
        let in_use = rig.devices_in_use();
        assert!(in_use == ["soft0", "soft2"] || in_use == ["soft1", "soft3"], "{in_use:?}");
        warned(&[&with_hosts("soft0 -> soft3"), "one is InfiniBand and the other Ethernet"]);
        mixed.transfer(4096, 3)
    });
}

#[test]
fn a_bond_at_either_end_gets_a_queue_pair_for_each_member() {
    let topology = Topology::roce(2).port(1, |port| port.bond_members = vec!["eth0".into(), "eth1".into()]);
    case_on(topology).run(|rig, net| {
        assert_eq!(net.properties(1)?.speed, 800_000);
        for (sender, receiver) in [(0, 1), (1, 0)] {
            let pair = net.pair(sender, receiver)?;
            let work = rig.work_of(|| pair.stream(Plan::fixed(8, 10_000)).map(drop))?;
            let data = work.iter().filter(|work| work.len == 10_000);
            let used: std::collections::HashSet<_> = data.map(|work| work.qp_num).collect();
            assert_eq!((used.len(), rig.verbs.live().qps), (2, 4));
        }
        Ok(())
    });
}

#[test]
fn a_path_takes_the_largest_mtu_that_passes() {
    case_on(Topology::roce(4).port(1, |port| port.mtu = 2048)).run(|rig, net| {
        rig.fabric.link("soft2").set_switch_mtu(1024);
        for (receiver, mtu, warning) in [(1, 2048, "they differ"), (2, 1024, "a switch"), (3, 4096, "")] {
            let pair = net.pair(0, receiver)?;
            pair.transfer(100_000, 1)?;
            assert!(rig.verbs.qps().iter().map(|qp| qp.mtu).eq([mtu; 2]));
            assert_eq!(count_warnings(&[&format!("MTU of {mtu}"), warning]), usize::from(mtu < 4096));
        }
        Ok(())
    });
}
