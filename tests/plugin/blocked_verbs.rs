//! Verbs calls that block, as with sick firmware. Each is held until the test lets it go.

use std::thread;
use std::time::Duration;

use keel_rig::census;

use crate::rig::*;

/// Longer than a case may take.
const FOR_EVER: Duration = Duration::from_secs(600);

fn is_up(nic: usize) -> bool {
    snapshot()["nics"][nic]["is_up"] == true
}

/// The names of the threads that have met a held call, each with the number of its calls.
fn held(rig: &Rig, verb: Verb) -> Vec<(String, u64)> {
    let calls = rig.verbs.slow_calls().into_iter().filter(|calls| calls.verb == verb);
    calls.map(|calls| (calls.thread, calls.delayed)).collect()
}

#[test]
fn connections_begin_and_fail_over_while_every_port_query_blocks() {
    case().run(|rig, net| {
        rig.fabric.set_cost(Verb::QueryPort, FOR_EVER);
        let pair = net.pair(0, 2)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        deliver(&pair, &source, &target, 4096, 1)?;
        assert_eq!(held(rig, Verb::QueryPort), []);

        ["soft0", "soft2"].iter().for_each(|device| rig.fabric.link(device).down());
        await_path("soft1 -> soft3");
        deliver(&pair, &source, &target, 4096, 2)?;
        warned(&["fault:", "its port is down"]);
        net.pair(1, 3)?.transfer(4096, 3)?;
        assert!(held(rig, Verb::QueryPort).iter().all(|(thread, _)| thread == "keel-port"));
        rig.fabric.set_cost(Verb::QueryPort, Duration::ZERO);
        Ok(())
    });
}

#[test]
fn one_devices_blocked_query_delays_no_others_and_stands_for_many_events() {
    case().run(|rig, net| {
        let _starts_the_plugin = net.pair(0, 0)?;
        let (sick, healthy) = (rig.fabric.link("soft3"), rig.fabric.link("soft2"));
        sick.set_cost(Verb::QueryPort, FOR_EVER);
        sick.down();
        eventually("the query", || !held(rig, Verb::QueryPort).is_empty());
        for _ in 0..3 {
            sick.up();
            healthy.down();
            eventually("the loss of the healthy NIC", || !is_up(2));
            sick.down();
            healthy.up();
            eventually("its return", || is_up(2));
        }
        assert_eq!((held(rig, Verb::QueryPort), is_up(3)), (vec![("keel-port".into(), 1)], false));
        sick.up();
        sick.set_cost(Verb::QueryPort, Duration::ZERO);
        eventually("the return of the sick NIC", || is_up(3));
        Ok(())
    });
}

#[test]
fn an_answer_does_not_overwrite_a_later_event() {
    const GID_CHANGE: u16 = 18;
    case().run(|rig, net| {
        let _starts_the_plugin = net.pair(0, 0)?;
        let link = rig.fabric.link("soft3");
        // The query has found the port active, and waits for the GIDs.
        link.set_cost(Verb::QueryGidTable, FOR_EVER);
        link.raise_event(GID_CHANGE);
        eventually("the first query", || !held(rig, Verb::QueryGidTable).is_empty());
        link.set_cost(Verb::QueryPort, FOR_EVER);
        link.down();
        eventually("the loss of the NIC", || !is_up(3));
        link.set_cost(Verb::QueryGidTable, Duration::ZERO);
        eventually("the second query", || !held(rig, Verb::QueryPort).is_empty());
        assert!(!is_up(3));
        link.set_cost(Verb::QueryPort, Duration::ZERO);
        Ok(())
    });
}

#[test]
fn finalize_leaves_a_blocked_query_behind_which_then_cleans_up() {
    case().run_bare(|rig| {
        let (before, net) = (rig.verbs.live(), rig.open()?);
        net.pair(0, 0)?.close()?;
        let link = rig.fabric.link("soft3");
        link.set_cost(Verb::QueryPort, FOR_EVER);
        link.down();
        eventually("the query", || !held(rig, Verb::QueryPort).is_empty());
        let threads = census::threads();
        net.finalize()?;
        eventually("the end of the other threads", || census::threads() < threads);
        link.set_cost(Verb::QueryPort, Duration::ZERO);
        eventually("the closing of the devices", || rig.verbs.live() == before);
        Ok(())
    });
}

#[test]
fn a_registration_that_blocks_on_one_nic_does_not_hold_up_the_same_buffer_on_another() {
    case().run(|rig, net| {
        let (sick, healthy) = (net.pair(0, 2)?, net.pair(0, 1)?);
        let (link, buffer) = (rig.fabric.link("soft2"), Buffer::new(4096));
        link.set_cost(Verb::RegMr, FOR_EVER);
        thread::scope(|scope| {
            let blocked = [(); 2].map(|()| scope.spawn(|| sick.recv.register(&buffer)));
            eventually("the registration", || !held(rig, Verb::RegMr).is_empty());
            let other = scope.spawn(|| healthy.recv.register(&buffer));
            eventually("the one on the healthy NIC", || other.is_finished());
            link.set_cost(Verb::RegMr, Duration::ZERO);
            let _all = blocked
                .into_iter()
                .chain([other])
                .map(|thread| thread.join().unwrap())
                .collect::<Result<Vec<_>>>()?;
            let mrs = rig.verbs.mrs();
            assert_eq!(
                mrs.iter().filter(|mr| mr.address == buffer.as_ptr() as u64).count(),
                2,
                "one for each NIC"
            );
            Ok(())
        })
    });
}
