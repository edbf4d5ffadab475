//! The calls that NCCL's proxy threads make at the same time. Real NCCL makes them in `testbed/standin`, where
//! the sanitizers do not run and they seldom collide.

use std::thread;

use keel_driver::Registration;
use serial_test::serial;

use crate::rig::*;

/// One thread moves data, while this one makes other connections and registers on the comms that are in use.
fn communicator(net: Net) -> Result<()> {
    let device = if net.table().version() >= 9 { net.fuse(&[0, 1])? } else { 0 };
    let (pair, pool) = (net.pair(device, device)?, Buffer::new(1 << 16));
    thread::scope(|scope| {
        let progress = scope.spawn(|| pair.stream(Plan::mixed(5000, 20_000)));
        while !progress.is_finished() {
            let other = net.pair(2, device)?;
            for comm in [&*pair.send, &*pair.recv, &*other.send, &*other.recv].repeat(20) {
                comm.register(&pool).and_then(Registration::deregister)?;
            }
            other.close()?;
        }
        progress.join().unwrap()
    })?;
    pair.close()?;
    net.finalize()
}

#[test]
#[serial(cores)]
fn two_communicators_connect_and_register_under_traffic() {
    for version in [8, 12] {
        case().version(version).run_bare(|rig| {
            let (first, second) = (rig.open()?, rig.open()?);
            thread::scope(|scope| {
                let other = scope.spawn(|| communicator(first));
                communicator(second).and(other.join().unwrap())
            })?;
            assert_eq!(count_warnings(&[]), 0, "a healthy run warns of nothing");
            Ok(())
        });
    }
}
