//! Queue pairs: their life, states and receive queue.

mod send_queue;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use libc::{EINVAL, ENOMEM, EOPNOTSUPP, ETIMEDOUT};
use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{ibv_ece, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_type, ibv_recv_wr};
use softverbs_control::{QpInfo, Verb};

use self::send_queue::SendQueue;
use crate::arena::{COUNT_MASK, QpSlot};
use crate::events::AsyncEvent;
use crate::node::cq::Cq;
use crate::node::device::{MAX_SGE, Nic, VENDOR_ID};
use crate::node::memory::Pd;
use crate::node::route::{Address, destination_gid};
use crate::node::transition::{self, mtu_bytes};
use crate::{CStruct, Result, Zeroed, lock, require};

/// The ECE options that every device offers.
const ECE_OPTIONS: u32 = 0x3000_0002;

#[repr(C)]
pub struct Qp {
    raw: CStruct<ibv_qp>,
    pub this: Weak<Qp>,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub qpn: u32,
    pub capacity: ibv_qp_cap,
    pub signals_all: bool,
    handle: u32,
    pub state: Mutex<State>,
}

pub struct State {
    pub attributes: ibv_qp_attr,
    pub address: Address,
    pub sends: SendQueue,
    /// Whether the engine has this QP on its list.
    pub listed: bool,
    ece: Option<u32>,
}

impl Qp {
    pub fn create(
        pd: Arc<Pd>,
        send_cq: Arc<Cq>,
        recv_cq: Arc<Cq>,
        init: &ibv_qp_init_attr,
    ) -> Result<*mut ibv_qp> {
        let (nic, capacity) = (pd.context.nic, init.cap);
        let node = nic.node;
        nic.call_alive(Verb::CreateQp)?;
        pd.context.association.require()?;
        require(init.qp_type == ibv_qp_type::IBV_QPT_RC && init.srq.is_null(), EOPNOTSUPP)?;
        let fits = capacity.max_send_wr.max(capacity.max_recv_wr) <= nic.spec.max_qp_wr
            && capacity.max_send_sge.max(capacity.max_recv_sge) as usize <= MAX_SGE
            && capacity.max_inline_data <= nic.spec.max_inline;
        require(fits && [&send_cq, &recv_cq].iter().all(|cq| Arc::ptr_eq(&cq.context, &pd.context)), EINVAL)?;

        let mut objects = lock(&node.objects);
        nic.qps.require_below(nic.spec.max_qp)?;
        let ring_len = capacity.max_recv_wr.next_power_of_two();
        let index = objects.qp_indices.take()?;
        let ring_start = objects.rings.take(ring_len).inspect_err(|_| objects.qp_indices.release(index))?;
        let (qpn, handle) = (node.qp_number(index), node.new_handle());
        let slot = node.arena().qp(qpn);
        slot.ring_start.store(ring_start, Relaxed);
        slot.ring_mask.store(ring_len - 1, Relaxed);
        slot.doorbell.store(recv_cq.index, Relaxed);
        slot.pd.store(pd.handle, Relaxed);

        let raw = CStruct::new(ibv_qp {
            context: pd.context.pointer(),
            qp_context: init.qp_context,
            pd: pd.pointer(),
            send_cq: send_cq.pointer(),
            recv_cq: recv_cq.pointer(),
            handle,
            qp_num: qpn,
            qp_type: init.qp_type,
            ..Zeroed::zeroed()
        });
        let state = Mutex::new(State::new(capacity, false));
        let signals_all = init.sq_sig_all != 0;
        let qp = Arc::new_cyclic(|this| Self {
            raw,
            this: this.clone(),
            pd,
            send_cq,
            recv_cq,
            qpn,
            capacity,
            signals_all,
            handle,
            state,
        });
        qp.counted_in().into_iter().for_each(|users| users.add());
        objects.qps.insert(handle, qp.clone());
        Ok(Arc::into_raw(qp) as *mut _)
    }

    pub fn release(&self) -> Result<()> {
        self.nic().call(Verb::DestroyQp)?;
        let leaves_completions = self.nic().spec.flushes_late;
        let reusable = self.reset(&mut lock(&self.state), leaves_completions) && !leaves_completions;
        self.pd.context.events.retire(self.raw.get() as usize);
        let mut objects = lock(&self.nic().node.objects);
        objects.qps.remove(&self.handle);
        if reusable {
            objects
                .rings
                .release(self.slot().ring_start.load(Relaxed), self.slot().ring_mask.load(Relaxed) + 1);
            objects.qp_indices.release(self.nic().node.qp_index(self.qpn));
        }
        self.counted_in().into_iter().for_each(|users| users.remove());
        Ok(())
    }

    fn counted_in(&self) -> [&crate::node::device::Users; 4] {
        [&self.nic().qps, &self.pd.users, &self.send_cq.users, &self.recv_cq.users]
    }

    pub fn nic(&self) -> &'static Nic {
        self.pd.context.nic
    }

    pub fn slot(&self) -> &'static QpSlot {
        self.nic().node.arena().qp(self.qpn)
    }

    pub fn modify(&self, change: &ibv_qp_attr, mask: u32) -> Result<()> {
        let nic = self.nic();
        nic.call(Verb::ModifyQp)?;
        // The QP is not locked between attempts, so an address that does not resolve holds up only this call.
        let attempt = || Some(self.try_modify(change, mask)).filter(|outcome| *outcome != Err(ETIMEDOUT));
        let timeout = || nic.node.shared().resolve_timeout.load();
        let blocking = || nic.node.process.faults.block(Verb::ModifyQp, timeout, attempt);
        attempt().or_else(blocking).unwrap_or(Err(ETIMEDOUT))
    }

    fn try_modify(&self, change: &ibv_qp_attr, mask: u32) -> Result<()> {
        let nic = self.nic();
        let state = &mut *lock(&self.state);
        self.pd.context.association.require()?;
        let new = transition::apply(nic, &state.attributes, change, mask)?;
        match new.qp_state {
            IBV_QPS_RESET => drop(self.reset(state, false)),
            IBV_QPS_ERR => self.enter_error(state),
            _ => {
                nic.require_alive()?;
                self.step_up(state, new)?
            }
        }
        // SAFETY: libibverbs updates this field in the same call; the QP's lock is held.
        unsafe { (*self.raw.get()).state = state.attributes.qp_state };
        Ok(())
    }

    fn step_up(&self, state: &mut State, new: ibv_qp_attr) -> Result<()> {
        let (node, slot) = (self.nic().node, self.slot());
        slot.access.store(new.qp_access_flags, Relaxed);
        slot.rnr_timer.store(new.min_rnr_timer, Relaxed);
        match (state.attributes.qp_state, new.qp_state) {
            (IBV_QPS_RESET, IBV_QPS_INIT) => self.recv_cq.watch(self.qpn),
            (IBV_QPS_INIT, IBV_QPS_RTR) => {
                let address = Address::new(self.nic(), &new.ah_attr, self.qpn, new.dest_qp_num)?;
                slot.port.store(address.port as u16, Relaxed);
                slot.peer_port.store(address.addressed_port(node).map_or(u16::MAX, |id| id as u16), Relaxed);
                slot.peer_qpn.store(new.dest_qp_num, Relaxed);
                slot.udp_port.store(address.udp_port, Relaxed);
                slot.mtu.store(mtu_bytes(&new), Relaxed);
                slot.pkey.store(node.ports[address.port].pkeys[usize::from(new.pkey_index)], Relaxed);
                slot.open(new.rq_psn);
                if let Some(users) = address.source_users(node) {
                    users.fetch_add(1, Relaxed);
                }
                state.address = address;
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) => state.sends.start(self, new.sq_psn & COUNT_MASK),
            _ => {}
        }
        state.attributes = new;
        Ok(())
    }

    /// Returns false if a stopped requester may yet touch the slot.
    fn fence(&self) -> bool {
        self.slot().close();
        self.nic().node.arena().copy_slots.fence_qp(self.qpn)
    }

    fn reset(&self, state: &mut State, leaves_completions: bool) -> bool {
        let reusable = self.fence();
        if leaves_completions && state.attributes.qp_state == IBV_QPS_ERR {
            self.recv_cq.flush_receives(self.qpn, u32::MAX);
        }
        self.recv_cq.unwatch(self.qpn);
        if !leaves_completions {
            self.send_cq.forget(self.qpn);
            self.recv_cq.forget(self.qpn);
        }
        self.slot().clear();
        if let Some(users) = state.address.source_users(self.nic().node) {
            users.fetch_sub(1, Relaxed);
        }
        *state = State::new(self.capacity, state.listed);
        reusable
    }

    pub fn enter_error(&self, state: &mut State) {
        self.fence();
        if state.attributes.qp_state == IBV_QPS_RESET {
            self.recv_cq.watch(self.qpn);
        }
        (state.attributes.qp_state, state.attributes.cur_qp_state) = (IBV_QPS_ERR, IBV_QPS_ERR);
        state.sends.flush(self);
        self.flush_receives();
    }

    fn flush_receives(&self) {
        self.recv_cq.flush_receives(self.qpn, if self.nic().spec.flushes_late { 1 } else { u32::MAX });
    }

    /// The device has died.
    pub fn fail(&self) {
        let state = &mut *lock(&self.state);
        if state.attributes.qp_state != IBV_QPS_RESET {
            self.enter_error(state);
        }
    }

    /// Goes to error, with an event.
    pub fn fail_with_event(&self, kind: u16) {
        let state = &mut *lock(&self.state);
        if state.attributes.qp_state != IBV_QPS_RESET {
            self.enter_error(state);
            self.pd.context.events.push(AsyncEvent { element: self.raw.get() as usize, kind: kind.into() });
        }
    }

    /// Goes to error, with an event, if a requester has broken this QP's rules.
    pub fn notice_violation(&self) {
        let state = &mut *lock(&self.state);
        if matches!(state.attributes.qp_state, IBV_QPS_RTR | IBV_QPS_RTS)
            && let kind @ 1.. = self.slot().violation.swap(0, SeqCst)
        {
            self.enter_error(state);
            self.pd.context.events.push(AsyncEvent { element: self.raw.get() as usize, kind: kind.into() });
        }
    }

    pub fn post_receive(&self, state: &State, request: &ibv_recv_wr) -> Result<()> {
        let slot = self.slot();
        let posted = slot.receives_posted.load(Relaxed);
        require(state.attributes.qp_state != IBV_QPS_RESET, EINVAL)?;
        require(request.num_sge as u32 <= self.capacity.max_recv_sge, EINVAL)?;
        let in_use = posted.wrapping_sub(slot.receives_freed.load(Acquire)) & COUNT_MASK;
        require(in_use < self.capacity.max_recv_wr, ENOMEM)?;
        self.nic().node.arena().receive(slot, posted).wr_id.store(request.wr_id, Relaxed);
        slot.receives_posted.store((posted + 1) & COUNT_MASK, Release);
        if state.attributes.qp_state == IBV_QPS_ERR {
            self.flush_receives();
        }
        Ok(())
    }

    pub fn query(&self) -> Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        self.nic().call(Verb::QueryQp)?;
        let state = lock(&self.state);
        // SAFETY: the attributes are plain data, and the C struct is written only under the lock held here.
        let (attributes, qp_context) =
            unsafe { (std::ptr::read(&state.attributes), (*self.raw.get()).qp_context) };
        let init = ibv_qp_init_attr {
            qp_context,
            send_cq: self.send_cq.pointer(),
            recv_cq: self.recv_cq.pointer(),
            srq: std::ptr::null_mut(),
            cap: self.capacity,
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: self.signals_all.into(),
        };
        Ok((attributes, init))
    }

    pub fn query_ece(&self) -> Result<ibv_ece> {
        self.nic().call(Verb::QueryEce)?;
        require(self.nic().spec.ece, EOPNOTSUPP)?;
        let options = lock(&self.state).ece.unwrap_or(ECE_OPTIONS) & ECE_OPTIONS;
        Ok(ibv_ece { vendor_id: VENDOR_ID, options, comp_mask: 0 })
    }

    pub fn set_ece(&self, ece: &mut ibv_ece) -> Result<()> {
        self.nic().call(Verb::SetEce)?;
        require(self.nic().spec.ece, EOPNOTSUPP)?;
        require(ece.vendor_id == VENDOR_ID && ece.comp_mask == 0, EINVAL)?;
        lock(&self.state).ece = Some(ece.options);
        ece.options &= ECE_OPTIONS;
        Ok(())
    }

    pub fn info(&self) -> QpInfo {
        let state = lock(&self.state);
        let (attributes, vector) = (&state.attributes, &state.attributes.ah_attr);
        let node = self.nic().node;
        let ack_port =
            node.owner_of(attributes.dest_qp_num).map_or(0, |peer| peer.udp_port(attributes.dest_qp_num));
        let [spine, ack_spine] = state.address.spines(node, ack_port);
        QpInfo {
            device: self.nic().spec.name.clone(),
            port: attributes.port_num,
            qp_num: self.qpn,
            dest_qp_num: attributes.dest_qp_num,
            state: attributes.qp_state,
            access: attributes.qp_access_flags,
            mtu: mtu_bytes(attributes),
            service_level: vector.sl,
            dlid: vector.dlid,
            is_global: vector.is_global != 0,
            dgid: destination_gid(vector),
            gid_index: vector.grh.sgid_index,
            traffic_class: vector.grh.traffic_class,
            flow_label: vector.grh.flow_label,
            udp_port: state.address.udp_port,
            spine,
            ack_spine,
            bond_member: state.address.bond_member,
            pkey_index: attributes.pkey_index,
            timeout: attributes.timeout,
            retry_count: attributes.retry_cnt,
            rnr_retry: attributes.rnr_retry,
            sq_psn: attributes.sq_psn,
            rq_psn: attributes.rq_psn,
            ece: state.ece,
            max_send_wr: self.capacity.max_send_wr,
            max_recv_wr: self.capacity.max_recv_wr,
            max_inline: self.capacity.max_inline_data,
        }
    }
}

impl State {
    fn new(cap: ibv_qp_cap, listed: bool) -> Self {
        let attributes = ibv_qp_attr { cap, ..Zeroed::zeroed() };
        Self { attributes, address: Address::default(), sends: SendQueue::new(), listed, ece: None }
    }
}
