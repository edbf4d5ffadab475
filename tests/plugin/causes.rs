//! The `cause` and the `end` that the status, the events and the notifications give.

use serde_json::Value;

use crate::rig::*;

/// The cause and the end of each item, in order.
fn causes<'a>(items: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap_or("none").to_owned();
    items.into_iter().map(|item| format!("{} {}", word(&item["cause"]), word(&item["end"]))).collect()
}

#[test]
fn both_ends_give_a_fault_one_cause_and_each_its_own_view_of_where_it_is() {
    case().run(|rig, net| {
        let _pair = net.pair(0, 2)?;
        assert_eq!(causes(&sessions()), ["none none"; 2]);
        // No other pair is to work.
        ["soft0", "soft1"]
            .iter()
            .for_each(|nic| rig.fabric.link(nic).lose_sent(softverbs_control::Loss::Data));
        ["soft3", "soft2"].iter().for_each(|nic| rig.fabric.link(nic).down());
        eventually("the fault", || causes(&sessions()) == ["port_down peer", "port_down local"]);

        let ends = Keel::load().watch_ends();
        Keel::load().cancel_all();
        Keel::load().stop_watching_ends();
        // The other end may hear of it first, from this one.
        assert!(causes(ends.lock().unwrap().iter()).contains(&"cancelled local".into()));

        let status = snapshot();
        let faults = status["recent_faults"].as_array().unwrap();
        let of_kind = |kind: &str| causes(faults.iter().filter(|fault| fault["kind"] == kind));
        assert_eq!(of_kind("nic_down"), ["port_down local"; 2]);
        // Each end sees the port go down for itself, so either may be first.
        let mut troubles = of_kind("trouble");
        troubles.sort();
        assert_eq!(troubles, ["port_down local", "port_down peer"]);
        assert!(!causes(faults).iter().any(|cause| cause.contains("none")), "{status}");
        Ok(())
    });
}

#[test]
fn a_refusal_at_one_end_keeps_its_cause_at_the_other() {
    case().set("NCCL_KEEL_MAX_QPS", 5).run(|_, net| {
        let _pairs = [net.pair(0, 1)?, net.pair(0, 1)?];
        let ends = Keel::load().watch_ends();
        assert!(net.pair(0, 1).is_err());
        eventually("both notifications", || ends.lock().unwrap().len() == 2);
        Keel::load().stop_watching_ends();
        let mut told = causes(ends.lock().unwrap().iter());
        told.sort();
        assert_eq!(told, ["limit_reached local", "limit_reached peer"]);
        Ok(())
    });
}
