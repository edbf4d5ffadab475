//! The registrations behind a comm's memory handles. It has a lock of its own, so that a slow `regMr` stalls no traffic.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::limits::Reservation;
use crate::device::{Device, Nic, Registration};
use crate::error::{Cause, Error, Result};
use crate::handle::Handle;
use crate::rdma::fault::PathFault;
use crate::transfer::memory::Keys;
use crate::verbs::Mr;

pub struct Registrations {
    /// This end's NIC on each rail.
    rails: Vec<Arc<Nic>>,
    /// Those of a move that is being prepared.
    next_rails: Vec<Arc<Nic>>,
    owner: Owner,
    entries: FxHashMap<Handle, Entry>,
    on_gpu: usize,
}

/// What an entry needs to know of its session.
struct Owner {
    key: fn(&Mr) -> u32,
    /// The one that NCCL chose.
    device: Arc<Device>,
}

/// Fields drop in this order, as they must.
pub struct Entry {
    /// With the index of each one's NIC.
    mrs: SmallVec<[(usize, Arc<Mr>); 1]>,
    registration: Registration,
    on_gpu: bool,
    _reservation: Reservation,
}

/// What a move has made of one registration.
pub enum Moved {
    Keys(Keys),
    /// Its memory was unmapped. Only the MRs that it has already still hold the pages.
    Unmapped(Error),
}

impl Entry {
    pub fn new(registration: Registration, on_gpu: bool, reservation: Reservation) -> Self {
        Self { mrs: SmallVec::new(), registration, on_gpu, _reservation: reservation }
    }

    /// Its key on a NIC. It registers there if it has no MR, or only one from before a reset.
    fn key(&mut self, nic: &Arc<Nic>, owner: &Owner) -> Result<u32> {
        let register = || match nic.data_direct && !owner.device.is_near(nic) {
            true => self.registration.on_far(nic),
            false => self.registration.on(nic),
        };
        let known = self.mrs.iter().position(|(index, _)| *index == nic.index);
        match known {
            Some(at) if self.mrs[at].1.is_lost() => self.mrs[at].1 = register()?,
            Some(_) => {}
            None => self.mrs.push((nic.index, register()?)),
        }
        Ok((owner.key)(&self.mrs[known.unwrap_or(self.mrs.len() - 1)].1))
    }

    /// Registers on the NICs of a move.
    fn keys(&mut self, rails: &[Arc<Nic>], owner: &Owner) -> Result<Moved, PathFault> {
        let mut keys = Keys::default();
        for (rail, nic) in rails.iter().enumerate() {
            match self.key(nic, owner) {
                Ok(key) => keys[rail] = key,
                Err(error) if error.cause() == Cause::BadAddress && self.is_unmapped(nic) => {
                    return Ok(Moved::Unmapped(error));
                }
                Err(error) => return Err(PathFault { rail: Some(rail as u8), error }),
            }
        }
        Ok(Moved::Keys(keys))
    }

    /// Whether the buffer is to blame that `nic` finds no memory. A NIC whose driver has no peer-memory interface says
    /// the same of all GPU memory, so there it takes the word of one that has registered this buffer before.
    fn is_unmapped(&self, nic: &Nic) -> bool {
        let confirms =
            |(index, mr): &(usize, Arc<Mr>)| *index == nic.index || self.registration.is_unmapped_for(mr);
        !self.on_gpu || self.mrs.iter().any(confirms)
    }

    /// Registers on the NICs in use. One that has been reset gets no key: its QPs are gone, and the move will register.
    ///
    /// Neither does a standby that refuses a buffer which the NIC that NCCL chose would take. The session must leave it.
    fn first_keys(&mut self, rails: &[Arc<Nic>], owner: &Owner) -> Result<(Keys, Option<PathFault>)> {
        let (mut keys, mut refusal, chosen) = (Keys::default(), None, &owner.device.members);
        let unless_reset = |error: Error| if error.cause() == Cause::PortDown { Ok(0) } else { Err(error) };
        for (rail, nic) in rails.iter().enumerate() {
            match self.key(nic, owner).or_else(unless_reset) {
                Ok(key) => keys[rail] = key,
                Err(error) if chosen.iter().any(|member| member.index == nic.index) => return Err(error),
                Err(error) => {
                    self.key(&chosen[0], owner).or_else(unless_reset)?;
                    refusal.get_or_insert(PathFault { rail: Some(rail as u8), error });
                }
            }
        }
        Ok((keys, refusal))
    }
}

impl Registrations {
    /// `key` picks the key that this end's data path needs.
    pub fn new(key: fn(&Mr) -> u32, device: &Arc<Device>) -> Self {
        let owner = Owner { key, device: device.clone() };
        Self { rails: Vec::new(), next_rails: Vec::new(), owner, entries: FxHashMap::default(), on_gpu: 0 }
    }

    pub fn rails(&self) -> &[Arc<Nic>] {
        &self.rails
    }

    pub fn has_gpu_memory(&self) -> bool {
        self.on_gpu > 0
    }

    /// `publish` makes the keys known to the data path, and gets the refusal of a standby.
    pub fn add(
        &mut self,
        mut entry: Entry,
        publish: impl FnOnce(Keys, Option<PathFault>) -> Result<Handle>,
    ) -> Result<Handle> {
        let (keys, refusal) = entry.first_keys(&self.rails, &self.owner)?;
        let handle = publish(keys, refusal)?;
        self.on_gpu += usize::from(entry.on_gpu);
        self.entries.insert(handle, entry);
        Ok(handle)
    }

    pub fn remove(&mut self, handle: Handle) -> Option<Entry> {
        self.entries.remove(&handle).inspect(|entry| self.on_gpu -= usize::from(entry.on_gpu))
    }

    pub fn clear(&mut self) {
        (self.entries, self.on_gpu) = (FxHashMap::default(), 0);
    }

    /// Registers everything on the rails of a move too, or with none gives that move up.
    pub fn prepare(&mut self, rails: Vec<Arc<Nic>>) -> Result<(), PathFault> {
        self.next_rails = rails;
        self.entries.values_mut().try_for_each(|entry| entry.keys(&self.next_rails, &self.owner).map(drop))
    }

    /// Registers everything on new rails, and returns the new keys.
    pub fn move_to(&mut self, rails: Vec<Arc<Nic>>) -> Result<Vec<(Handle, Moved)>, PathFault> {
        self.next_rails = Vec::new();
        let rekey = |(&handle, entry): (&Handle, &mut Entry)| Ok((handle, entry.keys(&rails, &self.owner)?));
        let keys = self.entries.iter_mut().map(rekey).collect::<Result<_, _>>()?;
        self.rails = rails;
        Ok(keys)
    }

    /// The index of a NIC on which something is registered for no reason. `primary` keeps all, so that going back is quick.
    pub fn unused_nic(&self, primary: &[Arc<Nic>]) -> Option<usize> {
        let is_used =
            |index| self.rails.iter().chain(&self.next_rails).chain(primary).any(|nic| nic.index == index);
        self.entries
            .values()
            .flat_map(|entry| &entry.mrs)
            .map(|(index, _)| *index)
            .find(|&index| !is_used(index))
    }

    /// Deregisters all from such NICs.
    pub fn trim(&mut self, primary: &[Arc<Nic>]) {
        while let Some(unused) = self.unused_nic(primary) {
            self.entries.values_mut().for_each(|entry| entry.mrs.retain(|(index, _)| *index != unused));
        }
    }
}
