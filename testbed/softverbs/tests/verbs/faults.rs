//! Faults of calls, work requests and links.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, Ordering::Acquire};
use std::time::{Duration, Instant};

use rdma_sys::ibv_wc_status::*;
use rdma_sys::{ibv_mtu, ibv_port_state};
use softverbs_control::{Loss, Opcode, Placement, Topology, Verb};

use crate::rig::*;

#[test]
fn the_nth_call_fails_or_waits() {
    let rig = Rig::infiniband();
    let end = End::open(0, 8);
    let before = rig.softverbs.calls(Verb::CreateCq);
    rig.softverbs.fail_call(Verb::CreateCq, 2, libc::ENOSPC);
    let errors = [(); 3].map(|()| end.create_cq(1).is_null().then(errno));
    assert_eq!((errors, rig.softverbs.calls(Verb::CreateCq) - before), ([None, Some(libc::ENOSPC), None], 3));
    let (started, delay) = (Instant::now(), Duration::from_millis(20));
    rig.softverbs.delay_call(Verb::ModifyQp, 1, delay);
    assert_eq!(end.connect(end.endpoint(), LONG_RETRIES), 0);
    assert!(started.elapsed() >= delay && rig.softverbs.clear_faults() == 0);
}

#[test]
fn a_status_is_forced_and_work_is_logged() {
    let rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    rig.softverbs.log_work(true);
    rig.softverbs.fail_work(2, IBV_WC_LOC_PROT_ERR);
    a.post(&[a.write(b.endpoint(), 10), a.write(b.endpoint(), 20), a.read(b.endpoint(), 30)]).unwrap();
    rig.softverbs.log_work(false);
    assert_eq!([(); 3].map(|()| a.wait().status), [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]);
    let log: Vec<_> = rig.softverbs.take_work_log().iter().map(|work| (work.opcode, work.len)).collect();
    assert_eq!(log, [(Opcode::Write, 10), (Opcode::Write, 20), (Opcode::Read, 30)]);
    assert_eq!((rig.softverbs.bytes_written("soft0"), b.count_of(1)), (10, 10));
}

#[test]
fn work_outlasts_a_short_outage_by_itself() {
    let rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    rig.fabric.link("soft1").down();
    assert_eq!((b.event(), b.port().state), ((1, 10), ibv_port_state::IBV_PORT_DOWN));
    a.post(&[a.write(b.endpoint(), 8)]).unwrap();
    assert!(a.stays_quiet() && b.count_of(1) == 0);
    rig.fabric.heal();
    eventually(|| (b.count_of(1) == 8).then_some(()));
    assert_eq!((a.wait().status, b.event()), (IBV_WC_SUCCESS, (1, 9)));
}

#[test]
fn loss_in_one_direction_uses_up_the_retry_budget() {
    let rig = Rig::infiniband();
    for (loss, landed) in [(Loss::Data, 0), (Loss::Acks, 8)] {
        let (a, b) = pair(SHORT_RETRIES);
        rig.fabric.link("soft0").lose_sent(loss);
        assert_eq!(b.run(b.write(a.endpoint(), 0)), IBV_WC_SUCCESS);
        let started = Instant::now();
        assert_eq!((a.run(a.write(b.endpoint(), 8)), b.count_of(1)), (IBV_WC_RETRY_EXC_ERR, landed));
        assert!(started.elapsed() >= 8 * Duration::from_nanos(4096 << SHORT_RETRIES.timeout));
    }
}

#[test]
fn late_acknowledgements_deliver_nothing_twice() {
    let rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    assert!((0..3).all(|id| b.post_receive(id) == 0));
    rig.fabric.link("soft1").lose_received(Loss::Acks);
    a.post(&[a.notify(b.endpoint(), 8); 2]).unwrap();
    assert_eq!((b.wait().wr_id, b.wait().wr_id, a.stays_quiet()), (0, 1, true));
    b.fill(0);
    rig.fabric.heal();
    assert_eq!([a.wait().status, a.wait().status], [IBV_WC_SUCCESS; 2]);
    assert!(b.stays_quiet() && b.count_of(1) == 0);
}

#[test]
fn delay_and_rate_hold_work() {
    let rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    rig.fabric.link("soft1").set_delay(Duration::from_secs(3600));
    a.post(&[a.write(b.endpoint(), 8)]).unwrap();
    assert!(a.stays_quiet() && b.count_of(1) == 0);
    rig.fabric.heal();
    a.wait();
    rig.fabric.link("soft0").set_rate(Some(1_000_000));
    let started = Instant::now();
    a.post(&[a.write(b.endpoint(), 8000); 4]).unwrap();
    assert_eq!([(); 4].map(|()| a.wait().wr_id), [0, 1, 2, 3]);
    assert!(started.elapsed() >= Duration::from_millis(32));
}

#[test]
fn a_small_switch_mtu_drops_only_large_packets() {
    let rig = Rig::infiniband();
    rig.fabric.link("soft1").set_switch_mtu(1024);
    let (a, b) = pair(SHORT_RETRIES);
    assert_eq!(
        [1024, 1025].map(|len| a.run(a.write(b.endpoint(), len))),
        [IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR]
    );
    let small = Tuning { mtu: ibv_mtu::IBV_MTU_1024, ..SHORT_RETRIES };
    let (a, b) = (a.with_new_qp(), b.with_new_qp());
    assert_eq!((a.connect(b.endpoint(), small), b.connect(a.endpoint(), small)), (0, 0));
    assert_eq!(a.run(a.write(b.endpoint(), 8192)), IBV_WC_SUCCESS);
    let (a, b) = pair(small);
    assert_eq!(a.run(a.write(b.endpoint(), 8192)), IBV_WC_REM_INV_REQ_ERR, "the ends disagree on the MTU");
}

#[test]
fn a_moved_gid_silences_its_qps() {
    let rig = Rig::new(Topology::roce(2));
    let ((a, b), link) = (pair(SHORT_RETRIES), rig.fabric.link("soft0"));
    link.set_gid(7, link.gid(3));
    link.set_gid(3, None);
    assert_eq!((a.event(), a.run(a.write(b.endpoint(), 8))), ((1, 18), IBV_WC_RETRY_EXC_ERR));
    assert_eq!(a.with_new_qp().connect(b.endpoint(), SHORT_RETRIES), libc::ENODATA);
    assert_eq!(a.with_new_qp().connect(b.endpoint(), Tuning { gid_index: 7, ..SHORT_RETRIES }), 0);
}

#[test]
fn unknown_and_fatal_events_arrive() {
    let rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    a.post_receive(0);
    rig.fabric.link("soft0").raise_event(20);
    rig.fabric.link("soft0").kill_device();
    assert_eq!((a.event().1, a.event().1, a.wait().status), (20, 8, IBV_WC_WR_FLUSH_ERR));
    assert_eq!((a.create_cq(1).is_null(), errno()), (true, libc::EIO));
    // SAFETY: the descriptor is open.
    unsafe { libc::fcntl(peek(b.context).async_fd, libc::F_SETFL, libc::O_NONBLOCK) };
    let mut event = [0usize; 2];
    assert_eq!((verb!(ibv_get_async_event(b.context, &raw mut event) -> c_int), errno()), (-1, libc::EAGAIN));
}

#[test]
fn a_polling_thread_sees_the_end_of_a_write_before_its_start() {
    let rig = Rig::infiniband();
    for (placement, len) in [(Placement::Torn, 16), (Placement::Lines, 1024)] {
        rig.fabric.set_placement(placement, 1);
        eventually(|| {
            let (a, b) = pair(LONG_RETRIES);
            let address = b.endpoint().address;
            // SAFETY: the buffer is leaked.
            let byte =
                move |offset| unsafe { AtomicU8::from_ptr((address + offset) as *mut u8) }.load(Acquire);
            let watcher = std::thread::spawn(move || {
                // Values only rise and the end is read first, so writes in order cannot satisfy this.
                eventually(|| {
                    if byte(len - 1) > byte(0) { Some(true) } else { (byte(0) == u8::MAX).then_some(false) }
                })
            });
            for round in 1..=u8::MAX {
                a.fill(round);
                assert_eq!(a.run(a.write(b.endpoint(), len as u32)), IBV_WC_SUCCESS);
                assert!(b.bytes()[..len as usize].iter().all(|&byte| byte == round));
            }
            watcher.join().unwrap().then_some(())
        });
    }
}

#[test]
fn with_flags_last_all_data_lands_before_the_first_flag() {
    let rig = Rig::infiniband();
    rig.fabric.set_placement(Placement::FlagsLast, 0);
    eventually(|| {
        let (a, b) = pair(LONG_RETRIES);
        let address = b.endpoint().address;
        let first_flag = address | 127;
        // SAFETY: the buffer is leaked.
        let byte = |address: u64| unsafe { AtomicU8::from_ptr(address as *mut u8) }.load(Acquire);
        let watcher = std::thread::spawn(move || {
            let mut saw_the_pause = false;
            eventually(|| {
                let (flag, later_data) = (byte(first_flag), byte(first_flag + 768 + 1));
                assert!(flag <= later_data);
                saw_the_pause |= later_data > byte(first_flag);
                (flag == u8::MAX).then_some(saw_the_pause)
            })
        });
        for round in 1..=u8::MAX {
            a.fill(round);
            assert_eq!(a.run(a.write(b.endpoint(), 1024)), IBV_WC_SUCCESS);
            assert!(b.bytes()[..1024].iter().all(|&byte| byte == round));
        }
        watcher.join().unwrap().then_some(())
    });
}
