//! NCCL's profiler callback.

use keel_driver::profiler::{self, PARENT};

use crate::rig::*;

const STARTED: (i32, u32) = (0, 0);
const STOPPED_ONCE: (i32, u32) = (1, 1);

fn profiled(version: u32, body: impl FnOnce(&Rig, &Pair, &(Registration, Registration)) -> Result<()>) {
    profiler::offer();
    case().version(version).run(|rig, net| {
        let pair = net.pair(2, 3)?;
        body(rig, &pair, &rig.allocate_both(&pair, Memory::Host, 4096)?)
    });
}

fn exchange(pair: &Pair, (source, target): &(Registration, Registration), messages: u64) -> Result<()> {
    (0..messages).try_for_each(|seed| deliver(pair, source, target, 100, seed))
}

#[test]
fn each_request_starts_when_it_is_posted_and_stops_when_it_is_reported() {
    for version in 10..=12 {
        profiled(version, |rig, pair, buffers| {
            profiler::record(true);
            let requests = begin(pair, &buffers.0, &buffers.1, 100)?;
            let qp_on = |device| rig.verbs.qps().iter().find(|qp| qp.device == device).unwrap().qp_num as i32;
            let events = profiler::events().clone();
            assert_eq!(events.len(), 2);
            for (event, expected) in events.iter().zip([(3, qp_on("soft3"), 4096), (2, qp_on("soft2"), 100)])
            {
                assert_eq!((event.parent, event.plugin, event.details.kind), (PARENT, 1 << 16 | 1, 1));
                assert_eq!((event.details.device, event.details.qp, event.details.length), expected);
                assert_eq!(event.last_call, STARTED);
            }
            finish(&requests)?;
            exchange(pair, buffers, 1000)?;
            let events = profiler::events().clone();
            assert_eq!(events.len(), 2002);
            assert!(events.iter().all(|event| event.last_call == STOPPED_ONCE));
            Ok(())
        });
    }
}

#[test]
fn a_grouped_receive_has_an_event_for_each_buffer_and_a_declined_send_has_none() {
    profiled(12, |_, pair, (source, target)| {
        profiler::record(true);
        assert!(pair.send.isend(source.slice(0..8), 1)?.is_none());
        let receive = pair.recv.recv_group(&[(target.slice(0..128), 1), (target.slice(128..384), 2)])?;
        finish(&[pair.send.send(source.slice(0..8), 1)?, pair.send.send(source.slice(0..9), 2)?, receive])?;
        let seen: Vec<_> =
            profiler::events().iter().map(|event| (event.details.length, event.last_call)).collect();
        assert_eq!(seen, [128, 256, 8, 9].map(|length| (length, STOPPED_ONCE)));
        Ok(())
    });
}

#[test]
fn a_profiler_that_starts_late_is_noticed_and_one_that_stops_leaves_no_event_open() {
    profiled(12, |_, pair, buffers| {
        exchange(pair, buffers, 1000)?;
        profiler::record(true);
        exchange(pair, buffers, 251)?;
        let noticed = profiler::events().len();
        exchange(pair, buffers, 100)?;
        let requests = begin(pair, &buffers.0, &buffers.1, 100)?;
        profiler::record(false);
        finish(&requests)?;
        exchange(pair, buffers, 2000)?;
        let events = profiler::events().clone();
        assert_eq!(events.len(), noticed + 202);
        assert!(events.iter().all(|event| event.last_call == STOPPED_ONCE));
        Ok(())
    });
}
