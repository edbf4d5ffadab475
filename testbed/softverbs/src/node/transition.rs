//! The rules of `ibv_modify_qp` for reliable connections.

use libc::EINVAL;
use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{ibv_qp_attr, ibv_qp_attr_mask as Mask};

use crate::arena::COUNT_MASK;
use crate::node::device::{MAX_READS_IN_FLIGHT, Nic};
use crate::{Result, require};

const STATE: u32 = Mask::IBV_QP_STATE.0;
const CURRENT_STATE: u32 = Mask::IBV_QP_CUR_STATE.0;
const ACCESS: u32 = Mask::IBV_QP_ACCESS_FLAGS.0;
const PKEY: u32 = Mask::IBV_QP_PKEY_INDEX.0;
const PORT: u32 = Mask::IBV_QP_PORT.0;
const VECTOR: u32 = Mask::IBV_QP_AV.0;
const MTU: u32 = Mask::IBV_QP_PATH_MTU.0;
const DESTINATION: u32 = Mask::IBV_QP_DEST_QPN.0;
const RQ_PSN: u32 = Mask::IBV_QP_RQ_PSN.0;
const READS_IN: u32 = Mask::IBV_QP_MAX_DEST_RD_ATOMIC.0;
const RNR_TIMER: u32 = Mask::IBV_QP_MIN_RNR_TIMER.0;
const SQ_PSN: u32 = Mask::IBV_QP_SQ_PSN.0;
const TIMEOUT: u32 = Mask::IBV_QP_TIMEOUT.0;
const RETRIES: u32 = Mask::IBV_QP_RETRY_CNT.0;
const RNR_RETRIES: u32 = Mask::IBV_QP_RNR_RETRY.0;
const READS_OUT: u32 = Mask::IBV_QP_MAX_QP_RD_ATOMIC.0;

/// The attributes that a QP would have after a change, if the change is legal.
pub fn apply(nic: &Nic, old: &ibv_qp_attr, change: &ibv_qp_attr, mask: u32) -> Result<ibv_qp_attr> {
    let state = if mask & STATE != 0 { change.qp_state } else { old.qp_state };
    let (required, optional) = match (old.qp_state, state) {
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (PKEY | PORT | ACCESS, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, PKEY | PORT | ACCESS),
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            (VECTOR | MTU | DESTINATION | RQ_PSN | READS_IN | RNR_TIMER, ACCESS | PKEY)
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            (SQ_PSN | TIMEOUT | RETRIES | RNR_RETRIES | READS_OUT, CURRENT_STATE | ACCESS | RNR_TIMER)
        }
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, CURRENT_STATE | ACCESS | RNR_TIMER),
        _ => return Err(EINVAL),
    };
    require(mask & required == required && mask & !(required | optional | STATE) == 0, EINVAL)?;

    // SAFETY: the structure is plain data.
    let mut new = unsafe { std::ptr::read(old) };
    macro_rules! take {
        ($($bit:ident: $field:ident),*) => { $(if mask & $bit != 0 { new.$field = change.$field; })* };
    }
    take!(ACCESS: qp_access_flags, PKEY: pkey_index, PORT: port_num, VECTOR: ah_attr, MTU: path_mtu);
    take!(DESTINATION: dest_qp_num, RQ_PSN: rq_psn, READS_IN: max_dest_rd_atomic, RNR_TIMER: min_rnr_timer);
    take!(SQ_PSN: sq_psn, TIMEOUT: timeout, RETRIES: retry_cnt, RNR_RETRIES: rnr_retry, READS_OUT: max_rd_atomic);
    (new.qp_state, new.cur_qp_state) = (state, state);

    if mask & (PORT | PKEY) != 0 {
        require(usize::from(new.pkey_index) < nic.port(new.port_num.into())?.pkeys.len(), EINVAL)?;
    }
    let in_range = (mask & MTU == 0 || (1..=5).contains(&new.path_mtu))
        && (mask & VECTOR == 0 || new.ah_attr.port_num == new.port_num)
        && new.dest_qp_num <= COUNT_MASK
        && new.timeout.max(new.min_rnr_timer) < 32
        && new.retry_cnt.max(new.rnr_retry) < 8
        && new.max_rd_atomic.max(new.max_dest_rd_atomic) <= MAX_READS_IN_FLIGHT;
    require(in_range, EINVAL).map(|()| new)
}

pub fn mtu_bytes(attributes: &ibv_qp_attr) -> u32 {
    if attributes.path_mtu == 0 { 0 } else { 128 << attributes.path_mtu }
}
