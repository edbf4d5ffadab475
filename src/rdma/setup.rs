//! Creating an epoch's QPs and CQs, connecting them, and taking them down. All of this can block.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completion::{Traffic, WrId};
use super::cq_cache::CqCache;
use super::data_qp::DataQp;
use super::factory::{ControlMem, Depths, QpAttrs, QpFactory};
use super::fault::{Fault, QpLabel};
use super::one_or_many::OneOrMany;
use crate::control::message::{EpochParams, QpSetInfo, RemoteBlock};
use crate::device::{Exposure, Nic};
use crate::error::{Error, Result, error};
use crate::transfer::{MAX_GROUP, MAX_WRITE, Role, WINDOW};
use crate::verbs::{Access, Address, CqPoller, PinnedPages, Wc, status};

/// One under a power of two, since drivers add a spare entry and then round up.
const SEND_DEPTH: u32 = WINDOW as u32 - 1;
/// A receiver posts credits on its first QP, and only keepalives on the others.
const CREDIT_DEPTH: u32 = 31;
const KEEPALIVE_DEPTH: u32 = 3;
const DRAIN_TIMEOUT: Duration = Duration::from_millis(20);

/// This end of a rail.
pub(super) struct Rail {
    /// Shared by the rail's QPs.
    pub cq: CqPoller,
    /// Counted only beside other rails.
    pub traffic: Traffic,
    pub nic: Arc<Nic>,
    /// Where the peer's empty writes go.
    empty_target: Arc<PinnedPages>,
}

/// The verbs objects of one epoch.
#[repr(C)]
pub(super) struct Queues {
    /// QP `n` runs on rail `n % rails`.
    pub qps: OneOrMany<DataQp>,
    pub rails: Box<[Rail]>,
    /// The page with the credit ring.
    pub memory: Arc<ControlMem>,
    /// The send queue of QP 0, and each of a receiver's receive queues.
    pub depths: Depths,
}

impl Queues {
    pub fn create(
        factory: &QpFactory,
        cqs: &mut CqCache,
        role: Role,
        nics: &[(Arc<Nic>, Address)],
        params: EpochParams,
    ) -> Result<(Self, QpSetInfo)> {
        let layout = params.layout;
        let qps_per_rail = u32::from(layout.qps_per_rail);
        // A CQ has room for all that its QPs can have posted.
        let queues = if role == Role::Sender { qps_per_rail } else { 2 * qps_per_rail };
        let caps = nics.iter().map(|(nic, _)| nic.caps.max_qp_wr.min(nic.caps.max_cqe / queues));
        let depth = caps.fold(WINDOW as u32, u32::min);
        if depth < MAX_GROUP as u32 {
            return Err(error!(
                System,
                "the NIC's queues hold only {depth} requests for each of {qps_per_rail} queue pairs, and Keel needs \
                 {MAX_GROUP}; lower NCCL_IB_QPS_PER_CONNECTION"
            ));
        }
        let depths = |index| match role {
            Role::Sender => Depths { sends: depth.min(SEND_DEPTH), receives: 1 },
            Role::Receiver if index == 0 => Depths { sends: depth.min(CREDIT_DEPTH), receives: depth },
            Role::Receiver => Depths { sends: KEEPALIVE_DEPTH, receives: depth },
        };
        let cq_entries = qps_per_rail * (depths(0).sends + if role == Role::Sender { 0 } else { depth });

        // Only on a single QP are credits coalesced, so that the sender may have to fetch them.
        let (exposure, access) = match role {
            Role::Sender => (Exposure::PeerWrites, Access::REMOTE_WRITE),
            Role::Receiver if layout.qps() == 1 => {
                (Exposure::PeerReads, Access::REMOTE_WRITE | Access::REMOTE_READ)
            }
            Role::Receiver => (Exposure::Private, Access::REMOTE_WRITE),
        };
        let memory = Arc::new(factory.control_mem(&nics[0].0, layout.qps(), exposure)?);
        let rail = |(nic, _): &(Arc<Nic>, Address)| {
            Ok(Rail {
                cq: CqPoller::new(cqs.get(nic, cq_entries)?),
                traffic: Traffic::default(),
                nic: nic.clone(),
                empty_target: nic.empty_write_target()?,
            })
        };
        let rails = nics.iter().map(rail).collect::<Result<Vec<_>>>()?;
        let (mut qps, mut infos) = (Vec::new(), Vec::new());
        for index in 0..layout.qps() {
            let rail = index % nics.len();
            let (nic, address) = &nics[rail];
            let (qp, mut info) =
                factory.queue_pair((nic, address), rails[rail].cq.cq(), &memory, depths(index), access)?;
            info.ece = factory.config.ece_enable.then(|| qp.query_ece()).flatten();
            qps.push(DataQp::new(qp, QpLabel::new(nic, rail as u8, &info), index, role, depths(index)));
            infos.push(info);
        }
        let ring =
            if matches!(exposure, Exposure::Private) { Default::default() } else { memory.remote_block() };
        let remote = |page: &PinnedPages| RemoteBlock { address: page.addr() as u64, key: page.mr().rkey() };
        let empty_targets = rails.iter().map(|rail| remote(&rail.empty_target)).collect();
        let max_write = nics.iter().map(|(nic, _)| nic.max_message).fold(MAX_WRITE, u32::min);
        let queues = Self { rails: rails.into(), qps: OneOrMany::new(qps), memory, depths: depths(0) };
        Ok((queues, QpSetInfo { params, qps: infos, ring, empty_targets, max_write }))
    }

    /// Takes the QPs to RTS, and fills a receiver's with receives. An error comes with its rail.
    pub fn connect(
        &mut self,
        factory: &QpFactory,
        role: Role,
        ours: &mut QpSetInfo,
        theirs: &QpSetInfo,
    ) -> Result<(), (u8, Error)> {
        let EpochParams { rails, class, flow_labels, .. } = &ours.params;
        let class = if role == Role::Sender { *class } else { class.for_credits(&factory.config) };
        let is_adaptive = self.rails.iter().any(|rail| rail.nic.adaptive_routing);
        let ends = ours.qps.iter_mut().zip(&theirs.qps);
        for ((qp, &flow_label), (own, other)) in self.qps.iter_mut().zip(flow_labels).zip(ends) {
            let rail = qp.label.rail;
            let on_rail = |error| (rail, error);
            let agreed = own.ece.and(other.ece);
            agreed.map_or(Ok(()), |ece| qp.qp.set_ece(&ece)).map_err(on_rail)?;
            let flow_label = qp.label.nic.flow_label(flow_label);
            let attrs = QpAttrs { flow_label, ..factory.attrs(rails[usize::from(rail)].mtu, class) };
            factory.connect(&qp.qp, own, other, attrs).map_err(on_rail)?;
            own.ece = agreed.and_then(|_| qp.qp.query_ece());
            qp.label.set_remote(other);
            qp.empty_target = theirs.empty_targets[usize::from(rail)];
            if is_adaptive {
                qp.use_adaptive_routing(u32::try_from(factory.config.ar_threshold).unwrap_or(u32::MAX));
            }
            qp.replenish_recvs().map_err(|fault| on_rail(fault.into_error()))?;
        }
        Ok(())
    }

    /// Moves the QPs to the error state, and drains the CQs. Returns the successful completions that it found.
    pub fn stop(mut self) -> (Vec<Wc>, RetiredQps) {
        let stopped: Vec<_> = self.qps.iter().map(|qp| qp.qp.set_error()).collect();
        let all_stopped = stopped.iter().all(Result::is_ok);
        let (mut successes, mut fatal, deadline) = (Vec::new(), None, Instant::now() + DRAIN_TIMEOUT);
        let is_drained = loop {
            for rail in self.rails.iter() {
                while let Ok(batch @ [_, ..]) = rail.cq.poll(&mut [MaybeUninit::uninit(); 16]) {
                    for completion in batch {
                        let qp = &mut self.qps[WrId::of(completion).qp()];
                        qp.track_drain(completion);
                        if completion.is_success() {
                            successes.push(*completion);
                        } else if completion.status() != status::FLUSHED
                            && let Fault::Fatal(error) = qp.label.failure(completion)
                        {
                            fatal.get_or_insert(error);
                        }
                    }
                }
            }
            let is_drained = self.qps.iter().all(DataQp::is_drained);
            if is_drained || !all_stopped || Instant::now() > deadline {
                break is_drained && all_stopped;
            }
            std::thread::yield_now();
        };
        (successes, RetiredQps { queues: self, stopped, is_drained, fatal })
    }
}

/// QPs that only remain to be destroyed.
pub struct RetiredQps {
    queues: Queues,
    /// For each QP, how its move to the error state went.
    stopped: Vec<Result<()>>,
    /// Their completions prove that the NIC is done with them. Otherwise only destroying them does.
    pub is_drained: bool,
    /// The first completion that the drain found to be no link fault.
    pub fatal: Option<Error>,
}

impl RetiredQps {
    /// Destroys them. An error means that one may still be running.
    pub fn destroy(self) -> Result<()> {
        let mut outcome = Ok(());
        for (DataQp { qp, .. }, stopped) in self.queues.qps.into_items().zip(self.stopped) {
            let fenced = qp.destroy().or(stopped);
            if fenced.is_err() {
                outcome = fenced;
            }
        }
        outcome
    }
}
