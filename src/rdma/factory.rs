//! Making and connecting QPs, the same way for data, probes and flushes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::control::ProcessKey;
use crate::control::message::{QpInfo, RemoteBlock, TrafficClass};
use crate::device::{ControlBlock, Exposure, Nic};
use crate::error::Result;
use crate::sys::random::nonce;
use crate::verbs::{Access, Address, Cq, PinnedPages, Qp, QpSpec, RetryPolicy, Route};

/// The bytes that may go inline: a credit on several rails. More would make every send queue entry larger.
const MAX_INLINE: u32 = 64;
/// How long `ibv_modify_qp` is retried. Longer is for the path search, which also tries other NICs meanwhile.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(900);

/// Counts QPs against the process's limits.
pub trait QpQuota: Send + Sync {
    /// They count until the result is dropped.
    fn reserve(self: Arc<Self>, owner: ProcessKey, qps: u64) -> Result<Box<dyn Send + Sync>>;
}

#[derive(Clone)]
pub struct QpFactory {
    pub config: Arc<Config>,
    pub quota: Arc<dyn QpQuota>,
    pub owner: ProcessKey,
}

/// The control block of a set of QPs, and their share of the QP limit. Both are held until the last of them is gone.
pub struct ControlMem {
    pub block: ControlBlock,
    /// A load probe's source or target.
    pub load: Option<PinnedPages>,
    _claim: Box<dyn Send + Sync>,
}

impl ControlMem {
    pub fn remote_block(&self) -> RemoteBlock {
        match &self.load {
            Some(pages) => RemoteBlock { address: pages.addr() as u64, key: pages.mr().rkey() },
            None => RemoteBlock { address: self.block.addr(), key: self.block.rkey() },
        }
    }
}

/// The sizes of a QP's two queues.
pub struct Depths {
    pub sends: u32,
    pub receives: u32,
}

/// The attributes of a connected QP, apart from its peer.
#[derive(Clone, Copy)]
pub struct QpAttrs {
    pub mtu: u32,
    pub class: TrafficClass,
    /// On RoCE it picks the UDP source port, and so the route. With 0 the driver does.
    pub flow_label: u16,
    pub timeout: u8,
    pub retry_cnt: u8,
}

impl QpFactory {
    pub fn control_mem(&self, nic: &Nic, queue_pairs: usize, exposure: Exposure) -> Result<ControlMem> {
        let _claim = self.quota.clone().reserve(self.owner, queue_pairs as u64)?;
        Ok(ControlMem { block: nic.control_block(exposure)?, load: None, _claim })
    }

    pub fn queue_pair(
        &self,
        (nic, address): (&Nic, &Address),
        cq: &Arc<Cq>,
        memory: &Arc<ControlMem>,
        depths: Depths,
        access: Access,
    ) -> Result<(Qp, QpInfo)> {
        let spec = QpSpec {
            port: nic.port,
            pkey_index: nic.pkey_index(),
            send_depth: depths.sends,
            recv_depth: depths.receives,
            inline: if self.config.use_inline { MAX_INLINE } else { 0 },
            access,
        };
        let qp = Qp::new(&nic.pd()?, cq, spec)?.anchored_to(memory.clone());
        let info = QpInfo { address: address.clone(), qpn: qp.number(), psn: nonce() as u32, ece: None };
        Ok((qp, info))
    }

    pub fn attrs(&self, mtu: u32, class: TrafficClass) -> QpAttrs {
        QpAttrs { mtu, class, flow_label: 0, timeout: self.config.timeout, retry_cnt: self.config.retry_cnt }
    }

    /// Takes a QP to RTS. It may block for a second or two while the peer's MAC address is resolved.
    pub fn connect(&self, qp: &Qp, ours: &QpInfo, theirs: &QpInfo, attrs: QpAttrs) -> Result<()> {
        let route = Route {
            local: &ours.address,
            remote: &theirs.address,
            remote_qpn: theirs.qpn,
            local_psn: ours.psn,
            remote_psn: theirs.psn,
            mtu: attrs.mtu,
            sl: attrs.class.sl,
            traffic_class: attrs.class.tc,
            timeout: attrs.timeout,
            retry_cnt: attrs.retry_cnt,
        };
        let retry = RetryPolicy {
            count: self.config.mqp_retry_cnt,
            sleep: self.config.mqp_retry_sleep,
            all_errors: self.config.mqp_retry_all,
            deadline: Instant::now() + CONNECT_TIMEOUT,
        };
        qp.connect_with_flow_label(&route, attrs.flow_label, &retry)
    }
}
