//! What becomes of RoCE addresses: their indices, faults and namespaces.

use libc::{ENODEV, ETIMEDOUT};
use rdma_sys::ibv_qp_state::IBV_QPS_RESET;
use rdma_sys::ibv_wc_status::{IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS};
use softverbs_control::{GidFault, Topology};

use crate::rig::*;

#[test]
fn a_deleted_gids_index_stays_taken_while_a_qp_refers_to_it() {
    let rig = Rig::new(Topology::roce(2));
    let ((a, _), link) = (pair(SHORT_RETRIES), rig.fabric.link("soft0"));
    let gid = link.gid(3).unwrap();
    link.set_gid(3, None);
    assert_eq!(link.add_gid(gid), 4);
    link.set_gid(4, None);
    assert_eq!((a.set_state(IBV_QPS_RESET), link.add_gid(gid)), (0, 3));
}

#[test]
fn each_fault_of_a_gid_shows_where_it_would_on_a_nic() {
    let rig = Rig::new(Topology::roce(2));
    let in_sysfs = rig.fabric.sysfs().join("class/infiniband/soft0/ports/1/gid_attrs/types/3");
    for (fault, [from_it, to_it], status, is_shown) in [
        (GidFault::Unresolved, [ETIMEDOUT; 2], None, true),
        (GidFault::Dropped, [0; 2], Some(IBV_WC_RETRY_EXC_ERR), true),
        (GidFault::Foreign, [0; 2], Some(IBV_WC_SUCCESS), false),
        (GidFault::ForeignAndRefused, [ENODEV, 0], None, false),
    ] {
        rig.fabric.link("soft0").set_gid_fault(3, fault);
        let [a, b] = [0, 1].map(|device| End::open(device, 8));
        let results = [a.connect(b.endpoint(), SHORT_RETRIES), b.connect(a.endpoint(), SHORT_RETRIES)];
        assert_eq!((results, in_sysfs.exists()), ([from_it, to_it], is_shown), "{fault:?}");
        assert_eq!(status.map(|_| b.run(b.write(a.endpoint(), 8))), status, "{fault:?}");
        let looped = a.with_new_qp();
        assert_eq!(looped.connect(looped.endpoint(), SHORT_RETRIES) == 0, from_it != ENODEV);
    }
}

#[test]
fn a_port_that_another_answers_for_gets_neither_requests_nor_acknowledgements() {
    let rig = Rig::new(Topology::roce(3));
    rig.fabric.link("soft2").answer_arp_for(rig.fabric.link("soft0"), true);
    let (a, b) = pair(SHORT_RETRIES);
    assert_eq!((a.run(a.write(b.endpoint(), 8)), b.count_of(1)), (IBV_WC_RETRY_EXC_ERR, 8));
    let (a, b) = pair(SHORT_RETRIES);
    b.post(&[b.write(a.endpoint(), 8)]).unwrap();
    assert!(b.stays_quiet() && a.count_of(0) == 0);
}
