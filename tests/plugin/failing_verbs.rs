//! Each verbs call in the life of a connection fails in turn.

use keel_driver::log;
use softverbs_control::CallFault;

use crate::rig::*;

const ERRNO: i32 = libc::EIO;
const CAUSE: &str = "Input/output error";
/// A busy wait polls without end.
const MAX_POLLS: u64 = 30;

/// Connects, registers each kind of memory, sends, flushes, deregisters and closes.
fn lifecycle(rig: &Rig, net: &Net) -> Result<()> {
    let pair = net.pair(0, 1)?;
    for (memory, seed) in Memory::ALL.into_iter().zip(1..) {
        let (source, target) = rig.allocate_both(&pair, memory, 20_000)?;
        deliver(&pair, &source, &target, 20_000, seed)?;
    }
    pair.close()
}

/// Fails the first call of `verb`, then the second, until a life has no more. `check` follows each finalize.
fn in_turn(rig: &Rig, verb: Verb, mut check: impl FnMut(Result<()>)) -> Result<()> {
    for nth in (1..).take_while(|&nth| verb != Verb::PollCq || nth <= MAX_POLLS) {
        let net = rig.open()?;
        eprintln!("call {nth} of {verb:?} fails");
        log::take();
        rig.verbs.fail_call(verb, nth, ERRNO);
        let outcome = lifecycle(rig, &net);
        if rig.verbs.clear_faults() > 0 {
            assert!(nth > 1, "{verb:?} is never called");
            return outcome;
        }
        lifecycle(rig, &net).expect("the failure has harmed a later connection");
        net.finalize()?;
        check(outcome);
    }
    Ok(())
}

#[test]
fn a_failure_to_make_something_is_overcome_or_explained() {
    use Verb::*;
    for verb in [AllocPd, CreateCq, CreateQp, ModifyQp, SetEce, RegMr, RegDmabufMr] {
        case().run_bare(|rig| {
            in_turn(rig, verb, |outcome| {
                if let Err(error) = outcome {
                    assert!(matches!(error.code(), Some(Code::SYSTEM_ERROR | Code::REMOTE_ERROR)), "{error}");
                    warned(&[CAUSE, "soft"]);
                }
                assert_eq!(rig.verbs.live(), LiveObjects::default());
            })
        });
    }
}

#[test]
fn a_failure_to_post_poll_or_query_is_overcome() {
    for verb in [Verb::PostSend, Verb::PostRecv, Verb::PollCq, Verb::QueryEce] {
        case().run_bare(|rig| {
            in_turn(rig, verb, |outcome| {
                outcome.unwrap();
                assert_eq!(rig.verbs.live(), LiveObjects::default());
            })
        });
    }
}

#[test]
fn a_refusal_to_destroy_leaks_that_object_and_what_it_needs_and_is_counted() {
    // Contexts, PDs, MRs, CQs and QPs.
    for (verb, counter, kept) in [
        (Verb::DestroyQp, "qps", [1, 1, 1, 1, 1]),
        (Verb::DestroyCq, "cqs", [1, 0, 0, 1, 0]),
        (Verb::DeregMr, "mrs", [1, 1, 1, 0, 0]),
        (Verb::DeallocPd, "pds", [1, 1, 0, 0, 0]),
    ] {
        case().run_bare(|rig| {
            let mut refusals = 0;
            in_turn(rig, verb, |outcome| {
                outcome.unwrap();
                refusals += 1;
                assert_eq!(count_warnings(&["refused to destroy", CAUSE]), 1);
                assert_eq!(snapshot()["leaked"][counter], refusals);
                let LiveObjects { contexts, pds, mrs, cqs, qps } = rig.verbs.live();
                assert_eq!([contexts, pds, mrs, cqs, qps], kept.map(|count| count * refusals));
                rig.allow_leaks();
            })
        });
    }
}

#[test]
fn a_buffer_that_a_running_qp_may_write_is_not_reported_deregistered() {
    case().run_bare(|rig| {
        let net = rig.open()?;
        let pair = net.pair(0, 1)?;
        let (target, unused) = (pair.recv.allocate(4096)?, pair.recv.allocate(4096)?);
        let _receive = pair.recv.recv(target.all(), 0)?;
        for verb in [Verb::ModifyQp, Verb::DestroyQp] {
            let (device, errno) = (Some("soft1".into()), Some(ERRNO));
            rig.verbs.inject_call(CallFault { device, errno, ..CallFault::next(verb) });
        }
        refused(
            target.deregister(),
            Code::SYSTEM_ERROR,
            &["may still use the buffer", "cannot stop QP", CAUSE],
        );
        unused.deregister()?;
        pair.close()?;
        net.finalize()?;
        rig.allow_leaks();
        Ok(())
    });
}

#[test]
fn a_device_that_fails_during_init_is_left_out() {
    for verb in [Verb::OpenDevice, Verb::QueryDevice, Verb::QueryPort] {
        case().run_bare(|rig| {
            rig.verbs.fail_call(verb, 1, ERRNO);
            let net = rig.open()?;
            warned(&["not usable", "soft0", CAUSE]);
            assert_eq!(net.devices()?, 3);
            lifecycle(rig, &net)
        });
    }
}

#[test]
fn a_device_that_will_not_close_is_counted() {
    case().run_bare(|rig| {
        let net = rig.open()?;
        rig.verbs.fail_call(Verb::CloseDevice, 1, ERRNO);
        net.finalize()?;
        assert_eq!(snapshot()["leaked"]["contexts"], 1);
        assert_eq!(rig.verbs.live(), LiveObjects { contexts: 1, ..LiveObjects::default() });
        rig.allow_leaks();
        Ok(())
    });
}
