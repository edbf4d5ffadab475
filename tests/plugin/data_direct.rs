//! mlx5 data-direct, against softverbs' stand-in for libmlx5.

use std::os::fd::AsRawFd;

use keel_rig::gpu_buffer;
use softverbs_control::{CallFault, LinkLayer};

use crate::rig::*;

const SIZE: usize = 20_000;

fn on(topology: Topology) -> Case {
    case_on(topology).set("LD_LIBRARY_PATH", softverbs_control::library_dir().display())
}

/// Each GPU has a data-direct function under its switch, and the NICs' ordinary functions are elsewhere.
fn host() -> Topology {
    let mut host = Topology::hgx(LinkLayer::InfiniBand);
    host.devices.truncate(3);
    host.with_data_direct()
}

/// The devices that have an MR of GPU memory, and whether it is for data-direct.
fn gpu_mrs(rig: &Rig) -> Vec<(String, bool)> {
    let mrs = rig.verbs.mrs().into_iter().filter(|mr| mr.gpu);
    let mrs: std::collections::BTreeSet<_> = mrs.map(|mr| (mr.device, mr.data_direct)).collect();
    mrs.into_iter().collect()
}

#[test]
fn the_setting_and_the_release_choose_the_devices() {
    let (plain, direct, both) = (&["soft0"][..], &["soft0_dma"][..], &["soft0", "soft0_dma"][..]);
    for (value, release, names) in [
        ("", 23007, direct),
        ("0", 23007, plain),
        ("-1", 23007, plain),
        ("2", 23007, both),
        ("3", 23007, direct),
        ("", 23203, direct),
        ("", 22703, both),
        ("2", 22606, plain),
    ] {
        let case = on(host()).set("NCCL_IB_HCA", "=soft0").set("NCCL_IB_DATA_DIRECT", value);
        case.called_by(Caller::Nccl(release)).run(|rig, net| {
            assert_eq!(net.devices()? as usize, names.len());
            let spec = &rig.fabric.topology().devices[0];
            for (dev, name) in (0..).zip(names) {
                let (found, is_direct) = (net.properties(dev)?, name.ends_with("_dma"));
                let function = if is_direct { &spec.data_direct } else { &spec.pci_path };
                assert!(found.name == *name && found.port == 1, "{found:?}");
                assert!(found.pci_path.as_ref().unwrap().ends_with(function.as_ref().unwrap()), "{found:?}");
                assert_eq!(found.force_flush, Some((is_direct && release < 23200).into()), "{found:?}");
            }
            Ok(())
        });
    }
}

#[test]
fn only_a_dma_buf_goes_that_way_and_it_need_not_begin_a_page() {
    on(host()).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        for memory in [Memory::Gpu, Memory::DmaBuf] {
            let (source, target) = rig.allocate_both(&pair, memory, SIZE)?;
            deliver(&pair, &source, &target, SIZE, 1)?;
            assert_eq!(gpu_mrs(rig), ["soft0", "soft1"].map(|nic| (nic.into(), memory == Memory::DmaBuf)));
        }
        let gpu = rig.verbs.gpu_buffer(3 * SIZE);
        let (fd, source) = (gpu.export_dma_buf(), pair.send.allocate(SIZE)?);
        let target =
            pair.recv.register_dma_buf(&gpu_buffer(gpu).part(5000..5000 + SIZE), 5000, fd.as_raw_fd())?;
        deliver(&pair, &source, &target, SIZE, 2)
    });
}

#[test]
fn a_registration_moves_to_a_standby_whichever_way_that_takes_it() {
    for (has_data_direct, refuses) in [(true, false), (true, true), (false, false)] {
        let topology = host().device(2, |standby| {
            standby.data_direct = standby.data_direct.take().filter(|_| has_data_direct)
        });
        on(topology).set("NCCL_IB_HCA", "=soft0,soft2").run(|rig, net| {
            rig.verbs.use_gpu(0);
            let pair = net.pair(0, 0)?;
            let (source, target) =
                (pair.send.allocate(SIZE)?, Memory::DmaBuf.allocate(&pair.recv, SIZE, false)?);
            if refuses {
                let errno = Some(libc::EINVAL);
                rig.verbs.inject_call(CallFault { errno, ..CallFault::next(Verb::RegDmabufMr) });
            }
            rig.fabric.link("soft0").down();
            await_path("soft2");
            assert_eq!(gpu_mrs(rig), [("soft0".into(), true), ("soft2".into(), has_data_direct && !refuses)]);
            // The standby is far, although the ordinary functions share a switch. So Keel flushes by itself.
            source.fill(0..SIZE, 1);
            finish(&begin(&pair, &source, &target, SIZE)?)?;
            target.verify(0..SIZE, 1)
        });
    }
}

#[test]
fn the_nic_that_nccl_chose_takes_no_other_way() {
    on(host()).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        rig.verbs.fail_call(Verb::RegDmabufMr, 1, libc::EINVAL);
        refused(
            Memory::DmaBuf.allocate(&pair.recv, SIZE, false),
            Code::SYSTEM_ERROR,
            &["NCCL_IB_DATA_DIRECT=0"],
        );
        Ok(())
    });
}
