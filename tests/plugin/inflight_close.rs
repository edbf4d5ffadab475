//! Both ends deregister and close with their requests open, and neither waits for the other.

use std::thread;

use keel_driver::{Registration, poll_until};

use keel_driver::profiler;

use crate::rig::*;

/// As many as NCCL lets a comm have open.
const REQUESTS: usize = 32;
const SIZE: usize = 1 << 20;

/// Registers a buffer and posts a request on it, again and again.
fn post(
    comm: &keel_driver::Comm,
    post_one: impl Fn(&Registration) -> Result<Request>,
) -> Result<(Vec<Registration>, Vec<Request>)> {
    let one = |_| comm.allocate(SIZE).and_then(|buffer| post_one(&buffer).map(|request| (buffer, request)));
    (0..REQUESTS).map(one).collect()
}

fn receive_and_leave(comm: keel_driver::RecvComm) -> Result<()> {
    let (buffers, _open) = post(&comm, |buffer| comm.recv(buffer.all(), 1))?;
    buffers.into_iter().try_for_each(Registration::deregister)?;
    comm.close()
}

fn await_the_senders_failure() {
    eventually("the receiver's word", || sessions().iter().all(|session| session["state"] == "failed"));
}

#[test]
fn sends_after_the_peer_deregistered_are_accepted_and_fail_in_test() {
    for version in [6, 12] {
        case().version(version).run(|rig, net| {
            let Pair { send, recv } = net.pair(0, 1)?;
            receive_and_leave(recv)?;
            await_the_senders_failure();

            let mut posted = None;
            let work =
                rig.work_of(|| post(&send, |buffer| send.send(buffer.all(), 1)).map(|it| posted = Some(it)))?;
            let (buffers, requests) = posted.unwrap();
            assert_eq!((work.len(), count_warnings(&[])), (0, 0));
            refused(requests[0].test(), Code::REMOTE_ERROR, &["the peer failed", "deregistered"]);
            for request in &requests {
                assert_eq!(request.test().unwrap_err().code(), Some(Code::REMOTE_ERROR));
            }
            assert!(send.isend(buffers[0].all(), 1).is_err(), "an error that has been reported is sticky");
            buffers.into_iter().try_for_each(Registration::deregister)?;
            send.close()
        });
    }
}

#[test]
fn such_sends_are_limited_like_any_others_and_start_no_profiler_event() {
    profiler::offer();
    case().run(|_, net| {
        let Pair { send, recv } = net.pair(0, 1)?;
        receive_and_leave(recv)?;
        await_the_senders_failure();
        let buffer = send.allocate(64)?;
        profiler::record(true);
        (0..256).try_for_each(|_| send.send(buffer.all(), 1).map(drop))?;
        assert!(profiler::events().is_empty());
        refused(send.isend(buffer.all(), 1), Code::REMOTE_ERROR, &["deregistered"]);
        Ok(())
    });
}

#[test]
fn no_call_fails_whichever_end_is_ahead() {
    case().run(|rig, net| {
        let peer = rig.open_peer()?;
        for _ in 0..10 {
            let (Pair { send, recv }, way_back) = (net.pair_with(0, &peer, 1)?, peer.pair_with(1, net, 0)?);
            let receiver = thread::spawn(|| receive_and_leave(recv).and(way_back.send.close()));
            let (buffers, _open) =
                post(&send, |buffer| poll_until("isend", TIMEOUT, || send.isend(buffer.all(), 1)))?;
            buffers.into_iter().try_for_each(Registration::deregister)?;
            send.close().and(way_back.recv.close()).and(receiver.join().unwrap())?;
        }
        assert_eq!(count_warnings(&[]), 0);
        Ok(())
    });
}
