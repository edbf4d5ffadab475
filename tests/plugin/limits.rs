//! Limits in total and per peer.

use std::time::Duration;

use keel_driver::{Error, poll_until};
use softverbs_control::CallFault;

use crate::rig::*;

/// Runs `check` under the limit in total, and then per peer. It is given the setting, and two peers.
fn under_each(
    settings: [&'static str; 2],
    limit: u64,
    check: impl Fn(&Rig, &Net, [&Net; 2], &str) -> Result<()>,
) {
    for setting in settings {
        case()
            .set(setting, limit)
            .run(|rig, net| check(rig, net, [&rig.open_peer()?, &rig.open_peer()?], setting));
    }
}

/// Both ends have the same settings, so either may refuse, and the other may be the first to return.
fn assert_names(outcome: Result<impl Sized>, setting: &str) {
    let code = outcome.err().as_ref().and_then(Error::code);
    assert!(matches!(code, Some(Code::SYSTEM_ERROR | Code::REMOTE_ERROR)), "{code:?}");
    let warnings = keel_driver::log::warnings();
    assert!(warnings.iter().any(|warning| warning.ends_with(&format!("raise {setting}"))), "{setting}");
    keel_driver::log::take();
}

#[test]
fn sessions_are_limited() {
    under_each(
        ["NCCL_KEEL_MAX_SESSIONS", "NCCL_KEEL_MAX_SESSIONS_PER_PEER"],
        2,
        |_, net, [peer, other], setting| {
            let (first, second) = (net.pair_with(0, peer, 1)?, peer.pair_with(0, net, 1)?);
            assert_names(net.pair_with(0, peer, 1), setting);
            assert_eq!(snapshot()["limits"]["sessions"]["refusals"], 1);
            match other.pair_with(0, net, 1) {
                outcome if setting.ends_with("PEER") => outcome?.transfer(64, 1)?,
                outcome => assert_names(outcome, setting),
            }
            first.close()?;
            net.pair_with(0, peer, 1)?.transfer(64, 2)?;
            second.transfer(64, 3)
        },
    );
}

#[test]
fn queue_pairs_are_limited() {
    under_each(["NCCL_KEEL_MAX_QPS", "NCCL_KEEL_MAX_QPS_PER_PEER"], 3, |_, net, [peer, other], setting| {
        let mut pairs = (0..3).map(|_| net.pair_with(0, peer, 1)).collect::<Result<Vec<_>>>()?;
        assert_names(net.pair_with(0, peer, 1), setting);
        match net.pair_with(0, other, 1) {
            outcome if setting.ends_with("PEER") => outcome?.transfer(64, 1)?,
            outcome => assert_names(outcome, setting),
        }
        pairs[0] = pairs.pop().unwrap();
        net.pair_with(0, peer, 1)?.transfer(64, 2)?;
        pairs[0].transfer(64, 3)
    });
}

#[test]
fn registered_bytes_are_limited_and_a_shared_range_counts_once() {
    let settings = ["NCCL_KEEL_MAX_REGISTERED_BYTES", "NCCL_KEEL_MAX_REGISTERED_BYTES_PER_PEER"];
    under_each(settings, 10_000, |rig, net, [peer, other], setting| {
        let (pair, elsewhere) = (net.pair_with(0, peer, 1)?, net.pair_with(0, other, 1)?);
        let pool = Buffer::new(10_000);
        let holders = [pair.send.register(&pool)?, pair.send.register(&pool)?];
        assert_eq!(snapshot()["limits"]["registered_bytes"]["used"], 10_000);
        let calls = rig.verbs.calls(Verb::RegMr);
        assert_names(pair.send.allocate(1), setting);
        assert_eq!(rig.verbs.calls(Verb::RegMr), calls, "the limit is taken before anything is made");
        match elsewhere.send.allocate(1) {
            outcome if setting.ends_with("PEER") => drop(outcome?),
            outcome => assert_names(outcome, setting),
        }
        drop(holders);
        pair.transfer(10_000, 1)
    });
}

#[test]
fn handshakes_beyond_the_bound_queue_and_then_finish() {
    case().set("NCCL_KEEL_MAX_HANDSHAKES", 2).run(|rig, net| {
        let delay = Duration::from_millis(500);
        rig.verbs.inject_call(CallFault { times: u64::MAX, delay, ..CallFault::next(Verb::CreateCq) });
        let listeners = (0..10).map(|_| net.listen(1)).collect::<Result<Vec<_>>>()?;
        for listener in &listeners {
            assert!(net.try_connect(0, &mut listener.handle())?.is_none());
        }
        assert_eq!(snapshot()["handshakes_waiting"], 8);
        rig.verbs.clear_faults();
        for listener in listeners.iter().rev() {
            let send = poll_until("connect", TIMEOUT, || net.try_connect(0, &mut listener.handle()))?;
            Pair { send, recv: listener.accept()? }.transfer(64, 1)?;
        }
        assert_eq!(snapshot()["handshakes_waiting"], 0);
        Ok(())
    });
}

#[test]
fn the_defaults_exceed_what_ten_thousand_gpus_need() {
    case().run(|_, net| {
        let _listener = net.listen(0)?;
        // Every peer, in both directions, on 8 channels; and 8 queue pairs for each of those.
        let sessions = 10_000 * 2 * 8;
        let limit = |name: &str| snapshot()["limits"][name]["limit"].as_u64().unwrap();
        assert!(limit("sessions") > sessions && limit("queue_pairs") > 8 * sessions);
        assert!(limit("registered_bytes") > 1 << 40);
        Ok(())
    });
}
