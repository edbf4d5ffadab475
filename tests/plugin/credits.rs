//! When credits share a write, and when they must not wait.

use std::collections::VecDeque;

use keel_driver::poll_until;
use softverbs_control::WorkFault;

use crate::rig::*;

const STEPS: usize = 8;
const CREDIT: u64 = 32;

/// How many credits each write carried. The messages here go with immediate data, and a ping is empty.
fn batches(work: &[WorkRecord]) -> Vec<u64> {
    let credits = work.iter().filter(|record| record.opcode == Opcode::Write && record.len > 0);
    credits.map(|record| record.len / CREDIT).collect()
}

/// Keeps 8 receives open over `messages` messages, and ends just after posting one.
fn stream(
    pair: &Pair,
    (source, target): &(Registration, Registration),
    size: usize,
    messages: usize,
) -> Result<VecDeque<Request>> {
    let post = || pair.recv.recv(target.slice(0..size), 0);
    let mut open = (0..STEPS).map(|_| post()).collect::<Result<VecDeque<_>>>()?;
    for _ in 0..messages {
        finish(&[pair.send.send(source.slice(0..size), 0)?])?;
        finish(&open.pop_front())?;
        open.push_back(post()?);
    }
    Ok(open)
}

fn send_for(pair: &Pair, source: &Registration, size: usize, receives: usize) -> Result<()> {
    let send = || poll_until("a credit", TIMEOUT, || pair.send.isend(source.slice(0..size), 0));
    (0..receives).try_for_each(|_| finish(&[send()?]).map(drop))
}

/// The receiver makes no call until every send is done.
fn drain(pair: &Pair, source: &Registration, size: usize, open: VecDeque<Request>) -> Result<()> {
    send_for(pair, source, size, open.len())?;
    finish(&open).map(|sizes| assert_eq!(sizes, vec![[size]; open.len()]))
}

#[test]
fn only_a_stream_of_small_messages_has_its_credits_batched() {
    for (size, is_batched) in [(8, true), (8192, false)] {
        case().run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let buffers = rig.allocate_both(&pair, Memory::Host, size)?;
            let work =
                rig.work_of(|| drain(&pair, &buffers.0, size, stream(&pair, &buffers, size, 1000)?))?;
            let batches = batches(&work);
            // The last few may have been fetched instead.
            assert!((1000..=1000 + STEPS as u64).contains(&batches.iter().sum()));
            assert!(if is_batched {
                batches.len() < 500
            } else {
                batches.iter().all(|&credits| credits == 1)
            });
            Ok(())
        });
    }
}

#[test]
fn a_sender_fetches_the_credits_of_a_receiver_that_goes_quiet_at_any_point_of_a_stream() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let buffers = rig.allocate_both(&pair, Memory::Host, 8)?;
        let mut without_help = 0;
        for messages in 100..100 + 8 * STEPS {
            let open = stream(&pair, &buffers, 8, messages)?;
            let work = rig.work_of(|| send_for(&pair, &buffers.0, 8, open.len()))?;
            // Only the receiver's tick would write credits now.
            without_help +=
                usize::from(batches(&work).is_empty() && work.iter().any(|work| work.opcode == Opcode::Read));
            assert_eq!(finish(&open)?, [[8]; STEPS]);
        }
        assert!(without_help > 0);
        Ok(())
    });
}

#[test]
fn a_lone_receive_or_a_burst_is_advertised_before_irecv_returns() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let buffers = rig.allocate_both(&pair, Memory::Host, 8)?;
        drain(&pair, &buffers.0, 8, stream(&pair, &buffers, 8, 200)?)?;
        for burst in 1..=STEPS {
            let mut open = VecDeque::new();
            let work = rig.work_of(|| {
                (0..burst)
                    .try_for_each(|_| pair.recv.recv(buffers.1.slice(0..8), 0).map(|new| open.push_back(new)))
            })?;
            assert_eq!(batches(&work), vec![1; burst]);
            drain(&pair, &buffers.0, 8, open)?;
        }
        Ok(())
    });
}

#[test]
fn a_fetch_that_is_lost_or_overtaken_by_a_close_costs_nothing() {
    const RETRY_EXCEEDED: u32 = 12;
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let buffers = rig.allocate_both(&pair, Memory::Host, 8)?;
        drain(&pair, &buffers.0, 8, stream(&pair, &buffers, 8, 100)?)?;
        let starve = || pair.send.isend(buffers.0.all(), 0).map(|send| assert!(send.is_none())).unwrap();
        rig.verbs.inject_work(WorkFault {
            nth: 1,
            status: RETRY_EXCEEDED,
            device: None,
            opcode: Some(Opcode::Read),
        });
        eventually("a recovery", || {
            starve();
            sessions().iter().all(|session| session["recoveries"] == 1)
        });
        drain(&pair, &buffers.0, 8, stream(&pair, &buffers, 8, 100)?)?;

        rig.fabric.link("soft0").set_delay(TIMEOUT);
        rig.verbs.log_work(true);
        eventually("a fetch", || {
            starve();
            rig.verbs.take_work_log().iter().any(|work| work.opcode == Opcode::Read)
        });
        Ok(())
    });
}
