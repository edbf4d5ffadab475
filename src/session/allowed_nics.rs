//! The NICs that a session with GPU memory may use. NCCL chose LL128, and whether to flush, for the one it gave.

use std::sync::atomic::Ordering;

use super::Session;
use super::registrations::Registrations;
use crate::control::message::SessionMsg;
use crate::device::Nic;
use crate::path::NicSet;
use crate::transfer::Role;

impl Session {
    /// Whether a GPU reaches `nic` as it reaches the NICs that NCCL chose.
    pub(crate) fn is_near(&self, nic: &Nic) -> bool {
        self.device.members.iter().any(|member| member.index == nic.index || member.shares_pcie_switch(nic))
    }

    pub(crate) fn may_hold_gpu_memory_on(&self, nic: &Nic) -> bool {
        let config = &self.service.config;
        config.far_gpu_moves || config.proto_excludes_ll128 || self.is_near(nic)
    }

    /// The NICs to which this end may move.
    pub(crate) fn reach(&self) -> NicSet {
        if !self.has_gpu_memory.load(Ordering::Acquire) {
            return NicSet::ALL;
        }
        self.service
            .devices
            .nics()
            .iter()
            .filter(|nic| self.may_hold_gpu_memory_on(nic))
            .map(|nic| nic.index)
            .collect()
    }

    pub(crate) fn note_gpu_memory(&self, registry: &Registrations) {
        let has_some = registry.has_gpu_memory();
        if self.has_gpu_memory.load(Ordering::Acquire) != has_some {
            self.has_gpu_memory.store(has_some, Ordering::Release);
            if self.role == Role::Receiver {
                self.send(SessionMsg::AllowedNics(self.reach()));
            }
        }
    }
}
