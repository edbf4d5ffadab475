//! What is counted for each session, peer and NIC.

use std::time::Duration;

use keel_driver::poll_until;
use serde_json::{Value, json};

use crate::rig::*;

fn named(list: &str, name: &str) -> Value {
    snapshot()[list].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap().clone()
}

fn end(role: &str) -> Value {
    sessions().into_iter().find(|session| session["role"] == role).unwrap()
}

fn traffic(counters: &Value) -> [u64; 4] {
    ["messages", "bytes", "messages_sent", "bytes_sent"].map(|field| counters[field].as_u64().unwrap())
}

#[test]
fn traffic_is_counted_at_every_level_and_outlives_its_session() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 100)?;
        (0..1000).try_for_each(|seed| deliver(&pair, &source, &target, 100, seed))?;
        let (sent, received) = ([1000, 100_000, 1000, 100_000], [1000, 100_000, 0, 0]);
        assert_eq!((traffic(&end("sender")), traffic(&end("receiver"))), (sent, received));
        assert_eq!(end("sender")["objects"], json!({ "qps": 1, "cqs": 1, "mrs": 1 }));
        assert_eq!(end("sender")["rails"][0]["peer_nic"], "soft1");
        assert_eq!(end("receiver")["number"], end("sender")["id"]);
        assert_eq!(end("receiver")["peer_id"], snapshot()["id"]);
        let LiveObjects { qps, cqs, mrs, .. } = rig.verbs.live();
        assert_eq!(snapshot()["objects"], json!({ "qps": qps, "cqs": cqs, "mrs": mrs }));
        assert_eq!(named("nics", "soft0")["objects"]["qps"], 1);

        let latency = &end("sender")["latency"];
        let samples: u64 = latency["buckets"].as_array().unwrap().iter().filter_map(Value::as_u64).sum();
        assert!((4..40).contains(&samples) && latency["sum_ns"].as_u64() > Some(0), "{latency}");

        deliver(&pair, &source, &target, 1, 0)?;
        drop((source, target));
        pair.close()?;
        let (after, both) = (snapshot(), [2002, 200_002, 1001, 100_001]);
        assert_eq!((traffic(&after["counters"]), traffic(&after["peers"][0]["counters"])), (both, both));
        assert_eq!(traffic(&named("nics", "soft0")["counters"]), [1001, 100_001, 1001, 100_001]);
        assert_eq!(traffic(&named("nics", "soft1")["counters"]), [1001, 100_001, 0, 0]);
        assert_eq!(after["objects"], json!({ "qps": 0, "cqs": 0, "mrs": 0 }));
        Ok(())
    });
}

#[test]
fn each_member_of_a_fused_device_counts_what_it_carried() {
    case().run(|rig, net| {
        let pair = net.pair(net.fuse(&[0, 1])?, net.fuse(&[2, 3])?)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 3 << 20)?;
        for size in [8, 100_000, 3 << 20, 1, 70_001] {
            deliver(&pair, &source, &target, size, 1)?;
        }
        let bytes =
            ["soft0", "soft1", "soft2", "soft3"].map(|nic| traffic(&named("nics", nic)["counters"])[1]);
        assert!(bytes.iter().all(|&bytes| bytes > 1 << 20), "{bytes:?}");
        assert_eq!([bytes[0] + bytes[1], bytes[2] + bytes[3]], [traffic(&end("sender"))[1]; 2]);
        Ok(())
    });
}

#[test]
fn a_session_says_what_it_waits_for_and_the_time_is_counted() {
    let waits = |role, what: &str| {
        eventually("a wait", || {
            let session = end(role);
            let has_lasted = |field: &str| session[field].as_u64() >= Some(200);
            session["waiting_for"] == what
                && has_lasted("waiting_ms")
                && has_lasted(&format!("{what}_wait_ms"))
        })
    };
    case().set("NCCL_KEEL_STALL_MSEC", 60_000).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 8)?;
        assert!(pair.send.isend(source.all(), 0)?.is_none());
        waits("sender", "credit");
        assert_eq!(
            (&end("receiver")["waiting_for"], &end("sender")["wire_wait_ms"]),
            (&Value::Null, &json!(0))
        );

        let receive = pair.recv.recv(target.all(), 0)?;
        waits("receiver", "data");
        assert_eq!(end("sender")["waiting_for"], Value::Null);

        rig.fabric.link("soft0").set_delay(Duration::from_secs(2));
        let send = poll_until("a credit", TIMEOUT, || pair.send.isend(source.all(), 0))?;
        waits("sender", "wire");
        assert!(end("sender")["rails"][0]["busy_share"].as_f64() > Some(0.1));
        rig.fabric.heal();
        finish(&[send, receive])?;
        assert!(sessions().iter().all(|session| session["waiting_for"].is_null()));
        Ok(())
    });
}

#[test]
fn a_move_is_counted_and_each_nic_keeps_its_own_traffic() {
    case().run(|rig, net| {
        let pair = net.pair(0, 2)?;
        pair.transfer(1000, 1)?;
        rig.fabric.link("soft0").down();
        await_path("soft1");
        pair.transfer(30, 2)?;
        let counters = |nic| named("nics", nic)["counters"].clone();
        assert_eq!(["soft0", "soft1"].map(|nic| traffic(&counters(nic))[3]), [1000, 30]);
        assert_eq!(
            (&end("sender")["recoveries"], &snapshot()["counters"]["recoveries"]),
            (&json!(1), &json!(2))
        );
        assert_eq!(
            (&counters("soft0")["recoveries"], &counters("soft1")["recoveries"]),
            (&json!(1), &json!(0))
        );
        assert_eq!(named("nics", "soft0")["is_up"], false);
        Ok(())
    });
}

#[test]
fn the_notification_of_an_end_counts_the_refusal_that_caused_it() {
    case().set("NCCL_KEEL_MAX_QPS", 4).run(|_, net| {
        let _pairs = [net.pair(0, 1)?, net.pair(0, 1)?];
        let ends = Keel::load().watch_ends();
        assert!(net.pair(0, 1).is_err());
        eventually("a refusal in a notification", || {
            ends.lock().unwrap().iter().any(|end| end["refusals"] == 1)
        });
        Keel::load().stop_watching_ends();
        Ok(())
    });
}

#[test]
fn refusals_and_leaks_are_charged_to_the_session_that_met_them() {
    case().set("NCCL_KEEL_MAX_REGISTERED_BYTES", 1 << 20).run_bare(|rig| {
        let net = rig.open()?;
        let pair = net.pair(0, 1)?;
        assert!(pair.recv.allocate(2 << 20).is_err());
        let memory = pair.recv.allocate(4096)?;
        rig.verbs.fail_call(Verb::DeregMr, 1, libc::EBUSY);
        memory.deregister()?;
        let incidents =
            |counters: &Value| ["refusals", "leaked_objects"].map(|field| counters[field].clone());
        let (all, nic) = (snapshot(), named("nics", "soft1"));
        for counters in [&end("receiver"), &all["counters"], &all["peers"][0]["counters"], &nic["counters"]] {
            assert_eq!(incidents(counters), [1, 1], "{counters}");
        }
        assert_eq!(incidents(&end("sender")), [0, 0]);
        pair.close()?;
        net.finalize()?;
        rig.allow_leaks();
        Ok(())
    });
}
