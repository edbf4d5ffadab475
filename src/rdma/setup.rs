//! Building a wire's lanes, connecting them, and taking them down.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::factory::{Depths, QpFactory};
use super::fault::Fault;
use super::qp_set::{DataQp, QpSet};
use crate::control::message::{EpochParams, QpSetInfo};
use crate::device::{Exposure, Nic};
use crate::error::{Error, Result, error};
use crate::transfer::Role;
use crate::transfer::sender::ChunkLimits;
use crate::transfer::{LINE, MAX_GROUP, WINDOW};
use crate::verbs::{Access, Address, Completion, Cq, status};

/// A longer message goes as several writes, whose completions show that a slow rail is still moving.
const LONGEST_WRITE: u32 = 1 << 20;
/// One under a power of two, since drivers add a spare entry and then round up.
const SEND_DEPTH: u32 = WINDOW as u32 - 1;
/// A receiver posts credits on its first lane, and only pings on the others.
const CREDIT_DEPTH: u32 = 31;
const PING_DEPTH: u32 = 3;
const DRAIN_LIMIT: Duration = Duration::from_millis(20);

impl QpSet {
    /// `rails` has this end's NIC and address for each rail of `params`.
    pub fn build(
        factory: &QpFactory,
        role: Role,
        rails: &[(Arc<Nic>, Address)],
        params: EpochParams,
    ) -> Result<(Self, QpSetInfo)> {
        let layout = params.layout;
        let qps_per_rail = u32::from(layout.qps_per_rail);
        // A completion queue has room for all that its lanes can have posted.
        let queues = if role == Role::Sender { qps_per_rail } else { 2 * qps_per_rail };
        let caps = rails.iter().map(|(nic, _)| nic.caps.max_qp_wr.min(nic.caps.max_cqe / queues));
        let depth = caps.fold(WINDOW as u32, u32::min);
        if depth < MAX_GROUP as u32 {
            return Err(error!(
                System,
                "the NIC's queues hold only {depth} requests for each of {qps_per_rail} queue pairs, and Keel needs \
                 {MAX_GROUP}; lower NCCL_IB_QPS_PER_CONNECTION"
            ));
        }
        let depths = |lane| match role {
            Role::Sender => Depths { sends: depth.min(SEND_DEPTH), receives: 1 },
            Role::Receiver if lane == 0 => Depths { sends: depth.min(CREDIT_DEPTH), receives: depth },
            Role::Receiver => Depths { sends: PING_DEPTH, receives: depth },
        };

        let entries = qps_per_rail * (depths(0).sends + if role == Role::Sender { 0 } else { depth });
        // Only on a lone lane do credits wait, so that the sender may have to fetch them.
        let is_fetched_from = role == Role::Receiver && layout.qps() == 1;
        let exposure = match role {
            Role::Sender => Exposure::PeerWrites,
            Role::Receiver if is_fetched_from => Exposure::PeerReads,
            Role::Receiver => Exposure::Private,
        };
        let anchor = factory.anchor(&rails[0].0, layout.qps(), exposure)?;
        let cqs = rails.iter().map(|(nic, _)| Cq::new(&nic.context, entries)).collect::<Result<Vec<_>>>()?;
        let access =
            if is_fetched_from { Access::REMOTE_WRITE | Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        let (mut lanes, mut contacts) = (Vec::new(), Vec::new());
        for lane in 0..layout.qps() {
            let (cq, (nic, address)) = (&cqs[lane % rails.len()], &rails[lane % rails.len()]);
            let (qp, mut contact) = factory.queue_pair((nic, address), cq, &anchor, depths(lane), access)?;
            contact.ece = factory.config.ece_enable.then(|| qp.query_ece()).flatten();
            lanes.push(DataQp::new(qp, lane, depths(lane).sends, role));
            contacts.push(contact);
        }
        let ring =
            if role == Role::Sender || is_fetched_from { anchor.remote_block() } else { Default::default() };
        let longest_write = rails.iter().map(|(nic, _)| nic.max_message).fold(LONGEST_WRITE, u32::min);
        let nics = rails.iter().map(|(nic, _)| nic.clone()).collect();
        let wire = Self::new(lanes, cqs, nics, anchor, depth as usize);
        Ok((wire, QpSetInfo { params, qps: contacts, ring, longest_write }))
    }

    /// An error comes with its rail. The receiver's `ours` is left with the ECE options that it agreed to.
    pub fn connect(
        &mut self,
        factory: &QpFactory,
        role: Role,
        ours: &mut QpSetInfo,
        theirs: &QpSetInfo,
    ) -> Result<(), (u8, Error)> {
        let EpochParams { rails, class, .. } = &ours.params;
        let class = if role == Role::Sender { *class } else { class.for_credits(&factory.config) };
        for (index, (own, other)) in ours.qps.iter_mut().zip(&theirs.qps).enumerate() {
            let (qp, rail) = (&self.lanes[index].qp, index % rails.len());
            let on_rail = |error| (rail as u8, error);
            let agreed = own.ece.and(other.ece);
            agreed.map_or(Ok(()), |ece| qp.set_ece(&ece)).map_err(on_rail)?;
            factory.connect(qp, own, other, factory.attrs(rails[rail].mtu, class)).map_err(on_rail)?;
            own.ece = agreed.and_then(|_| qp.query_ece());
        }
        let longest_write = (ours.longest_write.min(theirs.longest_write) / LINE).max(1) * LINE;
        let threshold = u32::try_from(factory.config.ar_threshold).unwrap_or(u32::MAX);
        let spreads = self.nics.iter().any(|nic| nic.adaptive_routing);
        self.cuts = ChunkLimits {
            longest_write,
            longest_with_notice: if spreads { threshold } else { longest_write },
        };
        self.remote_ring = theirs.ring;
        if role == Role::Receiver {
            self.stock().map_err(|fault| (0, fault.into_error()))?;
        }
        Ok(())
    }

    /// Moves the lanes to the error state, and drains them.
    pub fn stop(mut self) -> (Vec<Completion>, RetiredQps) {
        let in_error: Vec<_> = self.lanes.iter().map(|lane| lane.qp.set_error()).collect();
        let (mut unseen, deadline) = (Vec::new(), Instant::now() + DRAIN_LIMIT);
        let mut fatal = None;
        let is_drained = loop {
            for rail in 0..self.cqs.count() {
                while let Ok(batch @ [_, ..]) = self.cqs[rail].poll(&mut [MaybeUninit::uninit(); 16]) {
                    for completion in batch {
                        self.note_last_words(completion);
                        if completion.status == status::SUCCESS {
                            unseen.push(*completion);
                        } else if completion.status != status::FLUSHED
                            && let Fault::Fatal(error) =
                                Fault::of_completion(completion, rail as u8, &self.nics[rail].name)
                        {
                            fatal.get_or_insert(error);
                        }
                    }
                }
            }
            let is_drained = self.lanes.iter().all(|lane| lane.is_drained());
            if is_drained || in_error.iter().any(Result::is_err) || Instant::now() > deadline {
                break is_drained && in_error.iter().all(Result::is_ok);
            }
            std::thread::yield_now();
        };
        (unseen, RetiredQps { wire: self, in_error, is_drained, fatal })
    }
}

/// Lanes that only remain to be destroyed.
pub struct RetiredQps {
    wire: QpSet,
    in_error: Vec<Result<()>>,
    /// Their completions prove that the NIC is done with them. Otherwise only destroying them does.
    pub is_drained: bool,
    /// The first completion that the drain found to be no link fault.
    pub fatal: Option<Error>,
}

impl RetiredQps {
    /// An error means that a lane may still be running.
    pub fn destroy(self, is_lost: impl Fn(&Nic) -> bool) -> Result<()> {
        let (nics, mut outcome) = (self.wire.nics, Ok(()));
        for (index, (lane, in_error)) in self.wire.lanes.into_items().zip(self.in_error).enumerate() {
            // After a reset or an unplug, verbs refuses everything, but the kernel has destroyed it all.
            let fenced = lane.qp.destroy().or(in_error);
            if fenced.is_err() && !is_lost(&nics[index % nics.len()]) {
                outcome = fenced;
            }
        }
        outcome
    }
}
