//! What a NIC does with good requests, and what it refuses.

use std::ffi::c_int;

use libc::{EBUSY, EFAULT, EINVAL, ENOMEM};
use rdma_sys::ibv_qp_state::*;
use rdma_sys::ibv_wc_status::*;
use rdma_sys::{ibv_sge, ibv_wc_opcode};
use softverbs_control::{LinkLayer, LiveObjects, Topology};

use crate::rig::*;

#[test]
fn a_chain_writes_notifies_and_reads_on_both_link_layers() {
    for topology in [Topology::infiniband(2), Topology::roce(2)] {
        let _rig = Rig::new(topology);
        let (a, b) = pair(LONG_RETRIES);
        b.post_receive(77);
        let quiet = Request { flags: 0, address: b.endpoint().address + 8000, ..a.write(b.endpoint(), 100) };
        a.post(&[quiet, a.notify(b.endpoint(), 5000)]).unwrap();
        assert_eq!(a.wait().wr_id, 1);
        let received = b.wait();
        // SAFETY: both members of the union are integers.
        let immediate = unsafe { received.imm_data_invalidated_rkey_union.imm_data };
        assert_eq!((received.wr_id, received.byte_len, immediate), (77, 5000, 1));
        assert_eq!((received.opcode, b.count_of(1)), (ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM, 5100));
        b.fill(9);
        assert_eq!((a.run(a.read(b.endpoint(), 300)), a.count_of(9)), (IBV_WC_SUCCESS, 300));
    }
}

#[test]
fn empty_requests_need_no_key() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    let local = ibv_sge { addr: 0, length: 0, lkey: 0 };
    assert_eq!(a.run(Request { local, rkey: 0, address: 0, ..a.write(b.endpoint(), 0) }), IBV_WC_SUCCESS);
}

#[test]
fn remote_keys_bounds_rights_and_domains_are_checked() {
    let _rig = Rig::infiniband();
    let spoilers: [fn(End, Request) -> Request; 6] = [
        |b, good| Request { rkey: peek(b.mr).lkey, ..good },
        |_, good| Request { address: good.address - 1, ..good },
        |_, good| Request { address: good.address + 8192 - 7, ..good },
        |b, good| Request { rkey: peek(b.register(good.address as _, 8, 5)).rkey, ..good },
        |_, good| Request { rkey: peek(End::open(1, 1).register(good.address as _, 8, 7)).rkey, ..good },
        |b, good| {
            let mr = b.register(good.address as _, 8, 7);
            let rkey = peek(mr).rkey;
            verb!(ibv_dereg_mr(mr) -> c_int);
            Request { rkey, ..good }
        },
    ];
    for spoil in spoilers {
        let (a, b) = pair(LONG_RETRIES);
        b.post_receive(0);
        assert_eq!(a.run(spoil(b, a.write(b.endpoint(), 8))), IBV_WC_REM_ACCESS_ERR);
        assert_eq!((b.event(), b.wait().status, b.count_of(1)), ((b.qp as usize, 3), IBV_WC_WR_FLUSH_ERR, 0));
        assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_WR_FLUSH_ERR);
    }
}

#[test]
fn local_keys_bounds_and_the_largest_message_are_checked() {
    let _rig = Rig::new(Topology::infiniband(2).device(0, |device| device.max_msg_sz = 100));
    for (shift, length, key_error, status) in
        [(0, 8, 1, IBV_WC_LOC_PROT_ERR), (8190, 8, 0, IBV_WC_LOC_PROT_ERR), (0, 101, 0, IBV_WC_LOC_LEN_ERR)]
    {
        let (a, b) = pair(LONG_RETRIES);
        let mut request = Request { flags: 0, ..a.write(b.endpoint(), length) };
        request.local.addr += shift;
        request.local.lkey += key_error;
        assert_eq!((a.run(request), b.count_of(1)), (status, 0));
    }
}

#[test]
fn bad_registrations_are_refused() {
    let _rig = Rig::infiniband();
    let end = End::open(0, 8);
    assert_eq!((end.register(end.endpoint().address as _, 8, 2).is_null(), errno()), (true, EINVAL));
    assert_eq!((end.register(4096 as _, 8, ALL_ACCESS).is_null(), errno()), (true, EFAULT));
}

#[test]
fn slots_are_freed_only_by_polling() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    let signalled = a.write(b.endpoint(), 1);
    let quiet = Request { flags: 0, ..signalled };
    a.post(&[quiet, quiet, signalled]).unwrap();
    assert_eq!(a.post(&[quiet; 8]), Err((ENOMEM, 5)));
    a.wait();
    assert_eq!(a.post(&[quiet; 8]), Err((ENOMEM, 3)));
    assert!((0..DEPTH).all(|_| b.post_receive(0) == 0));
    assert_eq!(b.post_receive(0), ENOMEM);
}

#[test]
fn a_full_cq_overruns() {
    let _rig = Rig::infiniband();
    let end = End::open(0, 8);
    let end = End { cq: end.create_cq(2), ..end }.with_new_qp();
    end.connect(end.endpoint(), LONG_RETRIES);
    end.post(&[end.write(end.endpoint(), 0); 3]).unwrap();
    assert!(end.try_poll().is_err());
    assert_eq!(end.event(), (end.cq as usize, 0));
}

#[test]
fn inline_data_is_limited_and_taken_at_the_post() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    let inline = |len| Request { flags: INLINE | SIGNALLED, ..a.notify(b.endpoint(), len) };
    assert_eq!(a.post(&[inline(65)]), Err((ENOMEM, 0)));
    a.post(&[inline(64)]).unwrap();
    a.fill(2);
    assert!(a.stays_quiet(), "no receive is posted");
    b.post_receive(0);
    assert_eq!((b.wait().byte_len, b.count_of(1), a.wait().status), (64, 64, IBV_WC_SUCCESS));
}

#[test]
fn rnr_retries_run_out() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(SHORT_RETRIES);
    assert_eq!((a.run(a.notify(b.endpoint(), 8)), b.count_of(1)), (IBV_WC_RNR_RETRY_EXC_ERR, 0));
}

#[test]
fn states_and_masks_are_checked() {
    let _rig = Rig::infiniband();
    let end = End::open(0, 8);
    assert_eq!((end.post(&[end.write(end.endpoint(), 0)]), end.post_receive(0)), (Err((EINVAL, 0)), EINVAL));
    assert_eq!([IBV_QPS_INIT, IBV_QPS_RTS].map(|state| end.set_state(state)), [EINVAL; 2]);
    for _ in 0..2 {
        assert_eq!(end.connect(end.endpoint(), LONG_RETRIES), 0);
        let surplus = rdma_sys::ibv_qp_attr { qp_state: IBV_QPS_RTS, ..zeroed() };
        assert_eq!(end.modify(&surplus, rdma_sys::ibv_qp_attr_mask::IBV_QP_SQ_PSN), EINVAL);
        assert_eq!((end.run(end.read(end.endpoint(), 1)), end.set_state(IBV_QPS_RESET)), (IBV_WC_SUCCESS, 0));
    }
}

#[test]
fn the_error_state_keeps_what_arrived_and_flushes_the_rest() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(SHORT_RETRIES);
    assert_eq!(
        (b.post_receive(1), b.post_receive(2), a.run(a.notify(b.endpoint(), 1))),
        (0, 0, IBV_WC_SUCCESS)
    );
    b.post(&[b.notify(a.endpoint(), 0)]).unwrap();
    b.set_state(IBV_QPS_ERR);
    b.post_receive(3);
    let mut ended = [(); 4].map(|()| b.wait()).map(|completion| (completion.wr_id, completion.status));
    ended.sort();
    let flushed = IBV_WC_WR_FLUSH_ERR;
    assert_eq!(ended, [(0, flushed), (1, IBV_WC_SUCCESS), (2, flushed), (3, flushed)]);
    assert_eq!((a.run(a.write(b.endpoint(), 8)), b.count_of(1)), (IBV_WC_RETRY_EXC_ERR, 1));
}

#[test]
fn wrong_addressing_is_silence() {
    let mixed = Topology::infiniband(2).port(1, |port| port.link_layer = LinkLayer::Ethernet);
    let keyed = Topology::infiniband(2).port(1, |port| port.pkeys = vec![0x8001]);
    for (topology, lid, sq_psn) in [
        (Topology::infiniband(2), 2, 5),
        (Topology::infiniband(2), 1, SHORT_RETRIES.sq_psn),
        (Topology::infiniband(2).rails(2), 2, SHORT_RETRIES.sq_psn),
        (mixed, 2, SHORT_RETRIES.sq_psn),
        (keyed, 2, SHORT_RETRIES.sq_psn),
    ] {
        let _rig = Rig::new(topology);
        let (a, b) = (End::open(0, 8), End::open(1, 8));
        a.connect(Endpoint { lid, ..b.endpoint() }, Tuning { sq_psn, ..SHORT_RETRIES });
        b.connect(a.endpoint(), LONG_RETRIES);
        assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_RETRY_EXC_ERR);
    }
    let _rig = Rig::new(Topology::roce(2).rails(2));
    assert_eq!(End::open(0, 8).connect(End::open(1, 8).endpoint(), SHORT_RETRIES), libc::ETIMEDOUT);
}

#[test]
fn parents_in_use_are_busy_and_counts_return() {
    let rig = Rig::infiniband();
    let before = rig.softverbs.live();
    let end = End::open(0, 8);
    let LiveObjects { contexts, pds, mrs, cqs, qps } = before;
    let one_more =
        LiveObjects { contexts: contexts + 1, pds: pds + 1, mrs: mrs + 1, cqs: cqs + 1, qps: qps + 1 };
    assert_eq!(rig.softverbs.live(), one_more);
    let parents = || {
        let cq_and_pd = (verb!(ibv_destroy_cq(end.cq) -> c_int), verb!(ibv_dealloc_pd(end.pd) -> c_int));
        (cq_and_pd, verb!(ibv_close_device(end.context) -> c_int))
    };
    assert_eq!(parents(), ((EBUSY, EBUSY), -1));
    assert_eq!((verb!(ibv_destroy_qp(end.qp) -> c_int), verb!(ibv_dereg_mr(end.mr) -> c_int)), (0, 0));
    assert_eq!((parents(), rig.softverbs.live()), (((0, 0), 0), before));
}

#[test]
fn ten_thousand_connections_share_a_cq() {
    let _rig = Rig::infiniband();
    let (a, b) = (End::open(0, 8), End::open(1, 8));
    let fresh =
        |end: End| End { mr: end.register(end.endpoint().address as _, 8, ALL_ACCESS), ..end.with_new_qp() };
    let pairs: Vec<_> = (0..10_000).map(|_| (fresh(a), fresh(b))).collect();
    for (id, &(a, b)) in (0..).zip(&pairs) {
        assert_eq!(
            (
                a.connect(b.endpoint(), LONG_RETRIES),
                b.connect(a.endpoint(), LONG_RETRIES),
                b.post_receive(id)
            ),
            (0, 0, 0)
        );
        assert_eq!((a.run(a.notify(b.endpoint(), 8)), b.wait().wr_id), (IBV_WC_SUCCESS, id));
    }
    for end in pairs.into_iter().flat_map(|(a, b)| [a, b]) {
        assert_eq!((verb!(ibv_destroy_qp(end.qp) -> c_int), verb!(ibv_dereg_mr(end.mr) -> c_int)), (0, 0));
    }
}
