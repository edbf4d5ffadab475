//! The reaper, and what `keel.h` shows of sessions.

use std::collections::HashSet;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use softverbs_control::{CallFault, Loss};

use crate::rig::*;

/// Waits for `count` notifications, checks that each is of another session, and gives `role outcome`, sorted.
fn outcomes(ends: &Mutex<Vec<Value>>, count: usize) -> Vec<String> {
    eventually("the notifications", || ends.lock().unwrap().len() >= count);
    let ends = ends.lock().unwrap();
    assert_eq!(ends.iter().map(|end| end["id"].as_u64().unwrap()).collect::<HashSet<_>>().len(), ends.len());
    let describe = |end: &Value| format!("{} {}", text(&end["role"]), text(&end["outcome"])).to_lowercase();
    let mut outcomes: Vec<_> = ends.iter().map(describe).collect();
    outcomes.sort();
    outcomes
}

#[test]
fn an_abandoned_connect_is_reaped_and_its_listener_lives_on() {
    case().set("NCCL_KEEL_CONNECT_IDLE_MSEC", 500).run(|rig, net| {
        let (ends, listener) = (Keel::load().watch_ends(), net.listen(1)?);
        assert!(net.try_connect(0, &mut listener.handle())?.is_none());
        assert_eq!(outcomes(ends, 2), ["receiver peer_closed", "sender expired"]);
        eventually("the reaper", || sessions().is_empty() && rig.verbs.live().pds == 0);
        assert!(listener.try_accept()?.is_none());
        Pair { send: net.connect(0, listener.handle())?, recv: listener.accept()? }.transfer(64, 1)
    });
}

#[test]
fn a_straggler_may_accept_and_send_after_every_deadline() {
    let deadlines = [
        ("NCCL_KEEL_CONNECT_IDLE_MSEC", "500"),
        ("NCCL_KEEL_LINK_DEADLINE_MSEC", "500"),
        ("NCCL_KEEL_PROBE_DEADLINE_MSEC", "500"),
        ("NCCL_KEEL_STALL_MSEC", "300"),
        ("NCCL_KEEL_HOLD_MSEC", "100"),
    ];
    case().set_all(&deadlines).run(|rig, net| {
        let (unaccepted, undialled, waiting) = (net.listen(1)?, net.listen(1)?, net.pair(0, 1)?);
        let send = net.connect(0, unaccepted.handle())?;
        let (source, target) = rig.allocate_both(&waiting, Memory::Host, 64)?;
        let receive = waiting.recv.recv(target.all(), 0)?;
        thread::sleep(Duration::from_millis(1500));
        Pair { send, recv: unaccepted.accept()? }.transfer(64, 1)?;
        Pair { send: net.connect(0, undialled.handle())?, recv: undialled.accept()? }.transfer(64, 2)?;
        finish([&waiting.send.send(source.all(), 0)?, &receive])?;
        assert_eq!(count_warnings(&[]), 0);
        Ok(())
    });
}

#[test]
fn finalize_reaps_what_its_context_left_and_nothing_else() {
    case().run(|rig, net| {
        let (kept, doomed) = (net.pair(0, 1)?, rig.open()?);
        let (before, ends) = (rig.verbs.live(), Keel::load().watch_ends());
        let (pair, listener) = (doomed.pair(2, 3)?, doomed.listen(2)?);
        let (_source, target) = rig.allocate_both(&pair, Memory::DmaBuf, 4096).inspect(|(_, target)| {
            pair.recv.recv(target.all(), 0).unwrap();
        })?;
        assert!(pair.recv.iflush(&[target.all()])?.is_some());
        // Or the workers could finish the handshake within the first call.
        let (device, delay) = (Some("soft2".into()), Duration::from_millis(300));
        rig.verbs.inject_call(CallFault { device, delay, ..CallFault::next(Verb::CreateQp) });
        assert!(doomed.try_connect(3, &mut listener.handle())?.is_none());
        eventually("the pending connect", || sessions().len() == 6);
        let (send, _, _) = (pair.send.abandon(), pair.recv.abandon(), listener.into_raw());
        doomed.finalize()?;

        assert_eq!((rig.verbs.live(), sessions().len()), (before, 2));
        assert_eq!(snapshot()["listeners"], 0);
        assert!(outcomes(ends, 4).iter().any(|outcome| outcome.ends_with("finalized")));
        // SAFETY: Keel's handles carry a generation.
        refused(
            unsafe { net.table().close_send(send) }.check("closeSend"),
            Code::INVALID_ARGUMENT,
            &["stale"],
        );
        kept.transfer(4096, 1)
    });
}

#[test]
fn a_listener_closed_without_accept_fails_its_sender() {
    case().run(|_, net| {
        let listener = net.listen(1)?;
        let send = net.connect(0, listener.handle())?;
        let source = send.allocate(64)?;
        listener.close()?;
        refused(send.send(source.all(), 0), Code::REMOTE_ERROR, &["closed without accepting"]);
        Ok(())
    });
}

#[test]
fn a_snapshot_describes_each_session() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 1000)?;
        (0..3).try_for_each(|seed| deliver(&pair, &source, &target, 1000, seed))?;
        let _open = pair.recv.recv(target.all(), 0)?;
        let snapshot = snapshot();
        assert_eq!((&snapshot["version"], &snapshot["pid"]), (&json!(1), &json!(std::process::id())));
        let used =
            ["sessions", "queue_pairs", "registered_bytes"].map(|name| &snapshot["limits"][name]["used"]);
        assert_eq!(json!(used), json!([2, 2, 2000]));
        for (session, device, open) in
            [(&snapshot["sessions"][0], "soft0", 0), (&snapshot["sessions"][1], "soft1", 1)]
        {
            let fields =
                ["device", "state", "messages", "bytes", "open_requests", "registrations", "recoveries"];
            assert_eq!(
                json!(fields.map(|name| &session[name])),
                json!([device, "running", 3, 3000, open, 1, 0])
            );
            assert!(text(&session["path"]).contains("soft0 -> soft1"), "{session}");
            assert!(text(&session["peer"]).contains(&std::process::id().to_string()), "{session}");
        }
        Ok(())
    });
}

#[test]
fn a_snapshot_is_cut_as_snprintf_cuts_and_needs_no_init() {
    case().run_bare(|_| {
        let (keel, mut buffer) = (Keel::load(), [b'x'; 8]);
        let len = keel.snapshot_into(&mut []);
        assert_eq!((keel.snapshot_into(&mut buffer[..6]), &buffer), (len, b"{\"ver\0xx"));
        assert_eq!((keel.snapshot()["version"].as_u64(), keel.cancel_all()), (Some(1), 0));
        Ok(())
    });
}

#[test]
fn each_session_ends_with_one_notification() {
    case().run(|rig, net| {
        let ends = Keel::load().watch_ends();
        let Pair { send, recv } = net.pair(0, 1).and_then(|pair| pair.transfer(100, 1).map(|()| pair))?;
        send.close()?;
        assert_eq!(outcomes(ends, 2), ["receiver peer_closed", "sender closed"]);
        recv.close()?;
        assert!(ends.lock().unwrap().drain(..).map(|end| end["bytes"].as_u64()).eq([Some(100); 2]));

        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 64)?;
        // Deregistering under an open receive fails the connection.
        pair.recv.recv(target.all(), 0).map(|_| drop(target))?;
        assert_eq!(outcomes(ends, 2), ["receiver failed", "sender failed"]);
        drop((source, pair));
        Keel::load().stop_watching_ends();
        net.pair(0, 1)?.close()?;
        assert!(
            ends.lock().unwrap().iter().map(|end| text(&end["error"]).contains("deregistered")).eq([true; 2])
        );
        Ok(())
    });
}

#[test]
fn cancel_all_fails_both_ends_and_stops_their_writes() {
    case().run(|rig, net| {
        let (peer, keel) = (rig.open_peer()?, Keel::load());
        let (ends, outgoing, incoming) =
            (keel.watch_ends(), net.pair_with(0, &peer, 1)?, peer.pair_with(0, net, 1)?);
        let (sent, received) = (
            rig.allocate_both(&outgoing, Memory::Host, 64)?,
            rig.allocate_both(&incoming, Memory::Host, 64)?,
        );
        rig.fabric.link("soft0").lose_sent(Loss::Data);
        [&sent.0, &received.0].iter().for_each(|source| source.fill(0..64, 1));
        let [our_send, their_receive] = begin(&outgoing, &sent.0, &sent.1, 64)?;
        let [their_send, our_receive] = begin(&incoming, &received.0, &received.1, 64)?;

        assert_eq!((keel.cancel_all(), keel.cancel_all()), (2, 0));
        rig.fabric.heal();
        assert_eq!(outcomes(ends, 2), ["receiver cancelled", "sender cancelled"]);
        for (request, code) in [
            (our_send, Code::INVALID_USAGE),
            (our_receive, Code::INVALID_USAGE),
            (their_send, Code::REMOTE_ERROR),
            (their_receive, Code::REMOTE_ERROR),
        ] {
            refused(request.wait_for(TIMEOUT), code, &["keel_cancel_all"]);
            assert_eq!(request.test().unwrap_err().code(), Some(code), "errors are sticky");
        }
        net.pair_with(0, &peer, 1)?.transfer(64, 2)?;
        assert!(is_blank(&sent.1, 0..64) && is_blank(&received.1, 0..64));
        Ok(())
    });
}
