//! The last warning after an error, which is all that `ncclGetLastError` shows.

use keel::observe::log_marks::LineKind;
use keel_driver::log;
use softverbs_control::Loss;

use crate::rig::*;

const LOCAL_PROTECTION: u32 = 4;
/// NCCL's buffer, less its NUL.
const KEPT_BY_NCCL: usize = 1023;
const EXIT_SETTING: &str = "NCCL_KEEL_EXIT_ON_ERROR=1";

/// It must name this process, which is at both ends here, and have all of `parts`.
#[track_caller]
fn last_warning(parts: &[&str]) -> String {
    let last = log::warnings().pop().unwrap_or_default();
    let me = format!("pid {}", std::process::id());
    assert!(last.len() <= KEPT_BY_NCCL && !last.contains("(continued)"), "{last}");
    assert!(
        last.contains(&me) && parts.iter().all(|part| last.contains(part)),
        "{last:?} lacks one of {parts:?}"
    );
    last
}

fn fail_a_send(rig: &Rig, pair: &Pair) -> Result<()> {
    let (source, target) = rig.allocate_both(pair, Memory::Host, 64)?;
    let requests = [pair.recv.recv(target.all(), 0)?];
    rig.verbs.inject_work(softverbs_control::WorkFault {
        nth: 1,
        status: LOCAL_PROTECTION,
        device: None,
        opcode: Some(Opcode::WriteWithImmediate),
    });
    let send = pair.send.send(source.all(), 0)?;
    assert!(send.wait_for(TIMEOUT).is_err() && requests[0].wait_for(TIMEOUT).is_err());
    Ok(())
}

#[test]
fn a_long_error_comes_in_full_and_then_in_one_line() {
    case_on(Topology::roce(8)).set("NCCL_KEEL_HOLD_MSEC", 300).version(10).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 64)?;
        rig.fabric.links().for_each(|link| link.down());
        let receive = pair.recv.recv(target.all(), 0)?;
        let send = keel_driver::poll_until("isend", TIMEOUT, || pair.send.isend(source.all(), 0));
        let line =
            ["no path came back", "check the cables", "its port is down", EXIT_SETTING, "(in full above)"];
        assert!(send.is_err());
        last_warning(&line);
        warned(&["no path came back", "Tried:", "soft7"]);
        let lines = log::lines().into_iter().filter(|line| line.level == log::WARN);
        let mut kinds: Vec<_> = lines.map(|line| LineKind::of_warning(line.flags)).collect();
        kinds.dedup();
        assert!(kinds.ends_with(&[LineKind::First, LineKind::Continuation, LineKind::Repeat]), "{kinds:?}");

        log::take();
        assert!(receive.wait_for(TIMEOUT).is_err());
        last_warning(&line[..3]);
        Ok(())
    });
}

#[test]
fn a_connect_and_an_accept_with_no_path_end_in_the_cause() {
    for accepts in [false, true] {
        case_on(Topology::roce(8)).set("NCCL_KEEL_PROBE_DEADLINE_MSEC", 500).run(|rig, net| {
            rig.fabric.links().for_each(|link| link.lose_sent(Loss::Data));
            rig.fabric.links().skip(4).for_each(|link| link.down());
            let listener = net.listen(1)?;
            assert!(net.connect(0, listener.handle()).is_err() && (!accepts || listener.accept().is_err()));
            last_warning(&["no pair of NICs", "Check the cabling", "soft0 -> soft1", "UDP 4791"]);
            warned(&["no pair of NICs", &format!("{} is not usable", with_hosts("soft7"))]);
            Ok(())
        });
    }
}

#[test]
fn later_warnings_and_the_errors_that_follow_from_it_leave_the_cause_last() {
    case().run(|rig, net| {
        let (pair, moved, aborted) = (net.pair(0, 1)?, net.pair(2, 2)?, net.pair(0, 1)?);
        fail_a_send(rig, &pair)?;
        let cause = last_warning(&["status 4", "ACS"]);
        assert!(!cause.contains("the peer failed") && !cause.contains(EXIT_SETTING), "{cause}");
        let cause = cause.trim_end_matches(" (repeated)");

        rig.fabric.link("soft2").down();
        moved.transfer(4096, 1)?;
        eventually("both ends' lines", || count_warnings(&["recovered after"]) > 0);
        eventually("the repeat", || log::warnings().pop().unwrap().starts_with(cause));

        let target = aborted.recv.allocate(64)?;
        let receive = aborted.recv.recv(target.all(), 0)?;
        aborted.send.close()?;
        assert!(receive.wait_for(TIMEOUT).is_err());
        warned(&["the peer has closed its end"]);
        last_warning(&[cause]);

        // A new connection shows that the job has gone on.
        let later = net.pair(3, 3)?;
        log::take();
        rig.fabric.link("soft3").down();
        later.transfer(4096, 2)?;
        eventually("the recovery", || count_warnings(&["recovered after"]) > 0);
        assert_eq!(count_warnings(&["status 4"]), 0);
        Ok(())
    });
}

#[test]
fn refused_calls_say_where_they_were_made() {
    case().run(|_, net| {
        let pair = net.pair(0, 1)?;
        let foreign = pair.recv.allocate(64)?;
        assert!(pair.send.isend(foreign.all(), 0).is_err());
        last_warning(&["connection 1 on soft0", "not registered"]);
        assert!(net.try_connect(0, &mut [7; 128]).is_err());
        last_warning(&["connect failed", "not Keel's", "NCCL_NET=keel"]);
        assert!(net.listen(99).is_err());
        last_warning(&["listen failed", "99"]);
        Ok(())
    });
}

#[test]
fn only_the_releases_that_drop_errors_are_told_of_the_exit_setting() {
    for version in [9, 10, 11] {
        case().version(version).run(|rig, net| {
            fail_a_send(rig, &net.pair(0, 1)?)?;
            assert_eq!(last_warning(&["status 4"]).contains(EXIT_SETTING), version == 10);
            Ok(())
        });
    }
}
