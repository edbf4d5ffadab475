//! Reliable-connection queue pairs.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{
    ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_type, ibv_recv_wr,
    ibv_send_wr,
};

use super::{
    Access, Context, Cq, Ece, Handle, Operation, Pd, ReceiveBatch, RetryPolicy, Route, SendChain,
    SendRequest, WriteList, check,
};
use crate::error::{Error, Result, error};
use crate::observe::leaks::{self, Kind};
use crate::observe::origin::at_this_host;

const PSN_MASK: u32 = (1 << 24) - 1;
/// 0.64 ms.
const MIN_RNR_TIMER: u8 = 12;
const RNR_RETRY_FOR_EVER: u8 = 7;
const MAX_CONCURRENT_READS: u8 = 16;

/// What a new QP is to be like.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    pub port: u8,
    pub pkey_index: u16,
    pub send_depth: u32,
    pub recv_depth: u32,
    /// Bytes of inline data wished for. [`Qp::inline_limit`] tells what was granted.
    pub inline: u32,
    pub access: Access,
}

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// What a post needs comes first, to share a cache line.
#[repr(C)]
pub struct Qp {
    raw: Handle<ibv_qp>,
    post_send: Post<ibv_send_wr>,
    inline_limit: u32,
    number: u32,
    post_recv: Post<ibv_recv_wr>,
    port: u8,
    /// How many reads may be under way in each direction.
    reads: u8,
    released: bool,
    cq: Arc<Cq>,
    pd: Arc<Pd>,
    /// Memory that the NIC may touch through it.
    memory: Option<Arc<dyn Send + Sync>>,
}

impl Qp {
    /// Leaves the QP in INIT, where it already takes receives. A work request has one SGE at most.
    pub fn new(pd: &Arc<Pd>, cq: &Arc<Cq>, spec: QpSpec) -> Result<Self> {
        let QpSpec { port, pkey_index, send_depth, recv_depth, .. } = spec;
        // Also if the device has returned since, when the two may be of different contexts.
        if let Some(lost) = [&pd.association, &cq.association].into_iter().find(|parent| parent.is_lost()) {
            return Err(lost.loss());
        }
        let created = match Self::create(pd, cq, spec) {
            Err(cause)
                if spec.inline > 0
                    && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) =>
            {
                Self::create(pd, cq, QpSpec { inline: 0, ..spec })
            }
            created => created,
        };
        let qp =
            created.map_err(|cause| {
                pd.association.explain(pd.context.cannot_create(
                    format_args!("a QP of {send_depth} sends and {recv_depth} receives"),
                    cause,
                ))
            })?;
        let init = ibv_qp_attr {
            port_num: port,
            pkey_index,
            qp_access_flags: spec.access.0,
            ..in_state(IBV_QPS_INIT)
        };
        qp.modify(init, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS).map_err(|cause| {
            pd.association.explain(error!(
                System,
                "cannot initialise a QP on {} port {port}: {cause}. Check that the port's partition table has an \
                 entry at NCCL_IB_PKEY={pkey_index}",
                at_this_host(&pd.context.name)
            ))
        })?;
        Ok(qp)
    }

    fn create(pd: &Arc<Pd>, cq: &Arc<Cq>, spec: QpSpec) -> io::Result<Self> {
        let mut attributes = ibv_qp_init_attr {
            qp_context: std::ptr::null_mut(),
            send_cq: cq.raw.as_ptr(),
            recv_cq: cq.raw.as_ptr(),
            srq: std::ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: spec.send_depth,
                max_recv_wr: spec.recv_depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: spec.inline,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the context, the domain and the queue are alive, and so is the new QP once it is not null.
        let (raw, number, (post_send, post_recv)) = unsafe {
            let ops = &(*pd.association.as_ptr()).ops;
            let posts = ops.post_send.zip(ops.post_recv).ok_or(io::ErrorKind::Unsupported)?;
            let raw = Handle::new((pd.context.library.ibv_create_qp)(pd.raw.as_ptr(), &mut attributes))?;
            let number = (*raw.as_ptr()).qp_num;
            (raw, number, posts)
        };
        pd.context.held.qps.fetch_add(1, Relaxed);
        let inline_limit = attributes.cap.max_inline_data.min(spec.inline);
        let (cq, pd) = (cq.clone(), pd.clone());
        Ok(Self {
            raw,
            post_send,
            post_recv,
            number,
            inline_limit,
            port: spec.port,
            reads: 1,
            released: false,
            cq,
            pd,
            memory: None,
        })
    }

    /// Keeps memory that the NIC may touch through this QP until the QP is gone: for ever, if it cannot be destroyed.
    pub fn anchored_to(mut self, memory: Arc<dyn Send + Sync>) -> Self {
        self.memory = Some(memory);
        self
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Never more than was asked for.
    #[inline]
    pub fn inline_limit(&self) -> u32 {
        self.inline_limit
    }

    /// Lets several reads be under way at once. Both ends must do so, before [`Qp::connect`].
    pub(crate) fn allow_concurrent_reads(&mut self) {
        self.reads = self.context().max_reads.clamp(1, MAX_CONCURRENT_READS);
    }

    /// Goes through RTR to RTS. On RoCE this resolves the peer's MAC address, which can block for seconds.
    pub fn connect(&self, route: &Route, retry: &RetryPolicy) -> Result<()> {
        self.connect_with_flow_label(route, 0, retry)
    }

    pub(crate) fn connect_with_flow_label(
        &self,
        route: &Route,
        flow_label: u16,
        retry: &RetryPolicy,
    ) -> Result<()> {
        let receiving = ibv_qp_attr {
            ah_attr: route.address_vector(self.port, flow_label),
            path_mtu: route.path_mtu(),
            dest_qp_num: route.remote_qpn,
            rq_psn: route.remote_psn & PSN_MASK,
            max_dest_rd_atomic: self.reads,
            min_rnr_timer: MIN_RNR_TIMER,
            ..in_state(IBV_QPS_RTR)
        };
        let receiving_mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let sending = ibv_qp_attr {
            sq_psn: route.local_psn & PSN_MASK,
            timeout: route.timeout,
            retry_cnt: route.retry_cnt,
            rnr_retry: RNR_RETRY_FOR_EVER,
            max_rd_atomic: self.reads,
            ..in_state(IBV_QPS_RTS)
        };
        let sending_mask = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, attributes, mask) in
            [("RTR", &receiving, receiving_mask), ("RTS", &sending, sending_mask)]
        {
            let attempt = || self.modify(ibv_qp_attr { ..*attributes }, mask);
            retry.run(attempt).map_err(|cause| self.cannot_connect(route, state, cause))?;
        }
        Ok(())
    }

    fn cannot_connect(&self, Route { local, remote, .. }: &Route, state: &str, cause: io::Error) -> Error {
        let name = at_this_host(&self.context().name);
        let failure =
            format!("cannot connect {name} at {local} to {remote} (ibv_modify_qp to {state}): {cause}");
        match cause.raw_os_error() {
            Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
                error!(
                    AddressUnresolved,
                    "{failure}. That address does not answer on this NIC: check cables, VLANs and routes"
                )
            }
            Some(libc::ENODEV) if local.ip().is_some() => error!(
                System,
                "{failure}. Check that this GID is not another network namespace's: a pod needs an address of its own \
                 on the NIC"
            ),
            _ => self.pd.association.explain(error!(
                System,
                "{failure}. Check that the GID still exists, and that both ends use one address family"
            )),
        }
    }

    /// `None` if the device has no such options.
    pub fn query_ece(&self) -> Option<Ece> {
        let query = self.context().library.ibv_query_ece?;
        let mut ece = Ece::default();
        // SAFETY: the QP is alive, and `Ece` has the layout of `ibv_ece`.
        check(unsafe { query(self.raw.as_ptr(), &mut ece) }).ok().map(|()| ece)
    }

    /// Call it before [`Qp::connect`]. A device without ECE, or from another vendor, ignores it.
    pub fn set_ece(&self, ece: &Ece) -> Result<()> {
        let Some(set) = self.context().library.ibv_set_ece else { return Ok(()) };
        if self.query_ece().is_none_or(|own| own.vendor_id != ece.vendor_id) {
            return Ok(());
        }
        // SAFETY: the QP is alive, and the call may write to this copy, which has the layout of `ibv_ece`.
        match check(unsafe { set(self.raw.as_ptr(), &mut { *ece }) }) {
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT)) => {
                Err(self.pd.association.explain(error!(
                    System,
                    "{} refused the peer's ECE options {:#x}: {cause}. Set NCCL_IB_ECE_ENABLE=0",
                    at_this_host(&self.context().name),
                    ece.options
                )))
            }
            _ => Ok(()),
        }
    }

    /// Stops all traffic. Work that is still posted completes as flushed.
    pub fn set_error(&self) -> Result<()> {
        self.modify(in_state(IBV_QPS_ERR), Mask(0)).map_err(|cause| {
            let name = at_this_host(&self.context().name);
            self.pd.association.explain(error!(
                System,
                "cannot stop QP {} on {name}: {cause}. Look in dmesg for a driver fault", self.number
            ))
        })
    }

    /// Drops the QP, and tells whether it is really gone. After an error the NIC may still touch its buffers.
    pub fn destroy(mut self) -> Result<()> {
        self.release()
    }

    /// Posts one send work request. Returns 0 or an error number.
    ///
    /// # Safety
    /// The memory that `operation` names stays valid until the work has completed or the QP is gone.
    #[inline(always)]
    pub unsafe fn post(&self, scratch: &mut SendRequest, operation: &Operation) -> c_int {
        let mut bad = MaybeUninit::uninit();
        // SAFETY: the QP is alive, the request is filled in, and the caller answers for the memory.
        unsafe {
            (self.post_send)(self.raw.as_ptr(), SendRequest::fill(scratch, operation), bad.as_mut_ptr())
        }
    }

    /// Posts a chain with one doorbell. Returns 0 or an error number, after which a part of it may be posted.
    ///
    /// # Safety
    /// As for [`Self::post`], for each of its requests.
    #[inline(always)]
    pub(crate) unsafe fn post_chain(&self, mut chain: SendChain) -> c_int {
        let mut bad = MaybeUninit::uninit();
        // SAFETY: the QP is alive, the requests are filled in and linked, and the caller answers for the memory.
        unsafe { (self.post_send)(self.raw.as_ptr(), chain.head(), bad.as_mut_ptr()) }
    }

    /// [`Self::post_chain`], after the first `count` writes of `list`, which get this id.
    ///
    /// # Safety
    /// As for [`Self::post`], for each of the requests.
    #[inline(always)]
    pub(crate) unsafe fn post_list(
        &self,
        list: &mut WriteList,
        count: usize,
        id: u64,
        mut chain: SendChain,
    ) -> c_int {
        let mut bad = MaybeUninit::uninit();
        // SAFETY: the QP is alive, the requests are filled in and linked, and the caller answers for the memory.
        list.with_tail(count, id, chain.head(), |head| unsafe {
            (self.post_send)(self.raw.as_ptr(), head, bad.as_mut_ptr())
        })
    }

    /// Posts `count` receives that take only an immediate. Returns 0 or an error number.
    #[inline]
    pub fn post_receives(&self, batch: &mut ReceiveBatch, mut count: usize) -> c_int {
        let (mut bad, mut code) = (MaybeUninit::uninit(), 0);
        while count > 0 && code == 0 {
            let (first, taken) = batch.chain(count);
            // SAFETY: the QP is alive, and the requests name no memory.
            code = unsafe { (self.post_recv)(self.raw.as_ptr(), first, bad.as_mut_ptr()) };
            count -= taken;
        }
        code
    }

    fn context(&self) -> &Context {
        &self.pd.context
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = mask | Mask::IBV_QP_STATE;
        // SAFETY: the QP is alive.
        check(unsafe { (self.context().library.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask.0) })
    }

    fn release(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.released, true) {
            return Ok(());
        }
        // SAFETY: this runs once, and only as the QP is dropped.
        let code = unsafe { (self.context().library.ibv_destroy_qp)(self.raw.as_ptr()) };
        let parents = (self.pd.clone(), self.cq.clone(), self.memory.clone());
        self.pd.association.destroyed(code, Kind::Qp, parents).inspect_err(|_| {
            if self.memory.is_some() {
                leaks::record(Kind::Memory);
            }
        })?;
        self.context().held.qps.fetch_sub(1, Relaxed);
        Ok(())
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

fn in_state(qp_state: u32) -> ibv_qp_attr {
    // SAFETY: the attributes are plain integers.
    ibv_qp_attr { qp_state, ..unsafe { std::mem::zeroed() } }
}
