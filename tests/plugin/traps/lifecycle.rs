//! Traps in loading, connecting and shutting down.

use std::collections::HashSet;
use std::time::Duration;
use std::{fs, thread};

use keel_driver::abi::{HANDLE_SIZE, Slot};
use keel_driver::{Table, log};
use softverbs_control::{LinkLayer, Loss, PeerMemory, Port};

use crate::rig::*;

/// Opens the library as NCCL does, and closes it after `action`.
fn while_loaded<T>(version: u32, action: impl FnOnce(Table) -> Result<T>) -> Result<T> {
    // SAFETY: the symbol is a table of this version. That it stays mapped is what is being tested.
    let (library, table) = unsafe {
        let library = libloading::Library::new(Keel::path()).unwrap();
        let table =
            Table::at(Raw(*library.get(format!("ncclNetPlugin_v{version}").as_bytes()).unwrap()), version);
        (library, table)
    };
    let outcome = action(table);
    library.close().unwrap();
    outcome
}

#[test]
fn trap_06_threads_outlive_dlclose_and_a_reload_needs_no_init() {
    case().version(8).run_bare(|_| {
        let net = while_loaded(8, |table| {
            let net = table.open()?;
            net.pair(0, 1)?.transfer(4096, 1).map(|()| net)
        })?;
        // Long enough for the service thread to wake.
        thread::sleep(Duration::from_millis(250));
        assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("libnccl-net-keel.so"));
        while_loaded(8, |table| {
            assert_eq!(table.devices(), (Code::SUCCESS, 4));
            net.pair(0, 1)?.transfer(4096, 2)
        })
    });
}

#[test]
fn trap_06_finalize_takes_null_and_init_may_follow_it() {
    case().run_bare(|_| {
        (0..3).try_for_each(|seed| {
            while_loaded(12, |table| {
                // SAFETY: NCCL makes this call after a failed `init`.
                unsafe { table.finalize(Raw::NULL) }.check("finalize")?;
                let net = table.open()?;
                net.pair(0, 1)?.transfer(4096, seed)?;
                net.finalize()
            })
        })
    });
}

#[test]
fn trap_07_a_fall_back_is_never_silent_and_a_later_communicator_finds_keel() {
    for version in VERSIONS {
        case().version(version).run_bare(|rig| {
            assert_eq!(Keel::load().table(version).name(), "keel", "NCCL_NET is compared before init");
            rig.fabric.links().for_each(|link| link.down());
            refused(rig.open(), Code::SYSTEM_ERROR, &["Keel cannot be used", "no active port"]);
            rig.fabric.heal();
            (0..2).try_for_each(|seed| rig.open()?.pair(0, 1)?.transfer(64, seed))
        });
    }
}

#[test]
fn trap_09_a_handshake_needs_no_poll_from_the_other_side_and_outlives_its_listener() {
    for version in VERSIONS {
        case().version(version).run(|_, net| {
            let (surplus, listener) = (net.listen(0)?, net.listen(0)?);
            let send = net.connect(0, listener.handle())?;
            let source = send.allocate(64)?;
            assert!(send.isend(source.all(), 0)?.is_none());
            let recv = listener.accept()?;
            listener.close()?;
            surplus.close()?;
            Pair { send, recv }.transfer(4096, 1)
        });
    }
}

#[test]
fn trap_09_a_handle_may_be_unaligned_and_uninitialised() {
    case().run(|_, net| {
        let (table, mut stack) = (net.table(), [0xa5u8; HANDLE_SIZE + 2]);
        // SAFETY: the handle has its full size, and each comm is closed once.
        unsafe {
            let handle = stack.as_mut_ptr().add(1).cast();
            let (code, listener) = table.listen(net.context(), 0, handle);
            code.check("listen")?;
            let (mut send, mut recv) = (Raw::NULL, Raw::NULL);
            eventually("the connection", || {
                send = if send.is_null() { table.connect(net.context(), 0, None, handle).1 } else { send };
                recv = if recv.is_null() { table.accept(listener).1 } else { recv };
                !send.is_null() && !recv.is_null()
            });
            let closes = [table.close_listen(listener), table.close_send(send), table.close_recv(recv)];
            assert_eq!(closes, [Code::SUCCESS; 3]);
        }
        assert_eq!((stack[0], stack[HANDLE_SIZE + 1]), (0xa5, 0xa5));
        Ok(())
    });
}

#[test]
fn trap_12_topology_data_is_true() {
    let topology = Topology::infiniband(3)
        .device(0, |device| device.ports.push(Port::new(LinkLayer::InfiniBand)))
        .device(2, |device| device.pci_path = None);
    case_on(topology.peer_memory(PeerMemory::None)).run(|_, net| {
        let devices = (0..net.devices()?).map(|device| net.properties(device)).collect::<Result<Vec<_>>>()?;
        assert_eq!(devices.iter().map(|device| &device.name).collect::<HashSet<_>>().len(), 4);
        assert_eq!(devices.iter().map(|device| (device.guid, device.port)).collect::<HashSet<_>>().len(), 4);
        for device in &devices {
            let path = device.pci_path.as_deref().unwrap();
            assert_eq!(fs::canonicalize(path).unwrap().to_str(), Some(path));
            assert_eq!(
                (device.rail_id, device.plane_id, device.ptr_support & PTR_CUDA),
                (Some(-1), Some(-1), 0)
            );
        }
        let last_part = |at: usize| devices[at].pci_path.as_ref().unwrap().rsplit('/').next().unwrap();
        assert_eq!([0, 1, 2, 3].map(last_part), ["0000:12:00.0", "0000:12:00.0", "0000:13:00.0", "soft2"]);
        Ok(())
    });
}

#[test]
fn trap_13_one_member_fuses_and_device_counts_suit_each_release() {
    for version in 9..=12 {
        case().version(version).run_bare(|rig| {
            let (net, other) = (rig.open()?, rig.open()?);
            assert_eq!((net.fuse(&[2])?, net.fuse(&[0, 1])?), (4, 5));
            assert_eq!(net.properties(4)?.name, "soft2");
            refused(net.fuse(&[5, 2]), Code::INVALID_USAGE, &["cannot fuse device 5"]);
            net.finalize()?;
            other.pair(4, 5)?.transfer(1 << 16, 1)?;
            other.finalize()?;
            assert_eq!(rig.open()?.devices()?, if version < 11 { 6 } else { 4 });
            Ok(())
        });
    }
}

#[test]
fn trap_14_nothing_touches_buffers_that_are_freed_with_requests_open() {
    for sender_first in [true, false] {
        case().run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
            rig.fabric.link("soft0").lose_sent(Loss::Data);
            source.fill(0..4096, 1);
            let (_untested, landing) = (begin(&pair, &source, &target, 4096)?, Buffer::clone(&target));
            drop(if sender_first { [source, target] } else { [target, source] });
            rig.fabric.heal();
            net.pair(0, 1)?.transfer(4096, 2)?;
            assert_eq!(landing.read(0..4096), [0; 4096]);
            pair.close()
        });
    }
}

#[test]
fn trap_14_null_comms_and_handles_are_taken_in_silence() {
    for version in VERSIONS {
        case().version(version).run(|_, net| {
            let (table, pair, null) = (net.table(), net.pair(0, 1)?, Raw::NULL);
            // SAFETY: NCCL makes these calls after a failed set-up.
            let codes = unsafe {
                let closes = [table.close_send(null), table.close_recv(null), table.close_listen(null)];
                [closes, [null, pair.send.raw(), pair.recv.raw()].map(|comm| table.dereg_mr(comm, null))]
            };
            assert_eq!(codes, [[Code::SUCCESS; 3]; 2]);
            assert!(log::warnings().is_empty());
            pair.transfer(64, 1)
        });
    }
}

#[test]
fn trap_15_each_version_has_its_own_slots_and_member_count() {
    for version in VERSIONS {
        case_on(Topology::infiniband(8).each_device(|_, device| device.numa_node = 0)).version(version).run(
            |_, net| {
                let has = |slot| net.table().slot(slot).is_some();
                assert!(has(Slot::RegMrDmaBuf) && !has(Slot::IrecvConsumed));
                assert_eq!((has(Slot::MakeVDevice), has(Slot::Finalize)), (version >= 9, version >= 11));
                if version >= 11 {
                    // SAFETY: the context is open.
                    assert_eq!(unsafe { net.table().set_net_attr(net.context(), [-1; 11]) }, Code::SUCCESS);
                }
                if version < 9 {
                    return Ok(());
                }
                let members: Vec<_> = (0..if version < 12 { 4 } else { 8 }).rev().collect();
                let fused = net.fuse(&members)?;
                assert_eq!(net.properties(fused)?.members.as_ref(), Some(&members));
                // SAFETY: Keel checks the count.
                let (code, _) = unsafe { net.table().make_vdevice(members.len() as i32 + 1, &members) };
                refused(code.check("makeVDevice"), Code::INVALID_USAGE, &["cannot fuse"]);
                net.pair(fused, fused)?.transfer(1 << 20, 1)
            },
        );
    }
}
