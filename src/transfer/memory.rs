//! What the data path knows about a comm's registrations.

use std::collections::BTreeMap;

use super::MAX_RAILS;
use crate::error::{Error, Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};

/// A registration's keys, by rail: local keys at the sender, remote keys at the receiver.
pub type Keys = [u32; MAX_RAILS];

/// The memory behind one memory handle.
#[derive(Clone, Copy, Default)]
pub struct Region {
    pub address: u64,
    pub len: u64,
    pub on_gpu: bool,
    pub keys: Keys,
}

/// A buffer that lies inside its registration.
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub region: u32,
}

impl Buffer {
    /// Whether any of its bytes lie in the region with this index.
    pub fn uses(&self, region: usize) -> bool {
        self.len > 0 && self.region as usize == region
    }
}

/// A comm's regions, by memory handle.
#[repr(C)]
pub struct Regions {
    slab: Slab<Region>,
    /// By index, those that have no keys for the NICs in use. In `slab` they are empty, so that no buffer is found there.
    suspended: BTreeMap<usize, Suspended>,
}

struct Suspended {
    len: u64,
    reason: Error,
}

impl Regions {
    pub fn new(slot: usize) -> Self {
        let mut slab = Slab::growing(Handle::first(Kind::Memory, slot));
        // Entry 0 stands for no memory, so that empty buffers need no case of their own.
        slab.claim();
        Self { slab, suspended: BTreeMap::new() }
    }

    pub fn insert(&mut self, region: Region) -> Result<Handle> {
        let full = || error!(System, "a connection holds at most a million memory handles");
        let (handle, entry) = self.slab.claim().ok_or_else(full)?;
        *entry = region;
        Ok(handle)
    }

    pub fn remove(&mut self, handle: Handle) {
        if let Some(region) = self.slab.get_mut(handle) {
            *region = Region::default();
            self.slab.release(handle);
            self.suspended.remove(&handle.index());
        }
    }

    pub fn count(&self) -> usize {
        self.slab.in_use() - 1
    }

    pub fn contains(&self, handle: Handle) -> bool {
        handle.index() != 0 && self.slab.get(handle).is_some()
    }

    pub fn get(&self, handle: Handle) -> Option<&Region> {
        self.slab.get(handle)
    }

    /// It also ends a suspension.
    pub fn set_keys(&mut self, handle: Handle, keys: Keys) {
        if let Some(region) = self.slab.get_mut(handle) {
            region.keys = keys;
            if let Some(Suspended { len, .. }) = self.suspended.remove(&handle.index()) {
                region.len = len;
            }
        }
    }

    /// Refuses its buffers with `reason`, until it has keys again.
    pub fn suspend(&mut self, handle: Handle, reason: Error) {
        if let Some(region) = self.slab.get_mut(handle) {
            let earlier = self.suspended.get(&handle.index()).map(|earlier| earlier.len);
            let len = earlier.unwrap_or(std::mem::take(&mut region.len));
            self.suspended.insert(handle.index(), Suspended { len, reason });
        }
    }

    #[inline(always)]
    pub fn of(&self, buffer: &Buffer) -> &Region {
        &self.slab[buffer.region as usize]
    }

    /// A buffer that lies inside its registration, with that registration.
    #[inline(always)]
    pub fn find(&self, handle: Handle, address: u64, len: u32) -> Option<(Buffer, &Region)> {
        let region = self.slab.get(handle)?;
        let end = address.wrapping_sub(region.address).checked_add(len.into())?;
        (end <= region.len).then_some((Buffer { address, len, region: handle.index() as u32 }, region))
    }

    /// Like [`Self::find`], but an empty buffer needs no memory, and a refusal says why.
    #[inline(always)]
    pub fn check(&self, handle: Handle, address: u64, len: u32) -> Result<(Buffer, &Region)> {
        match self.find(handle, address, len) {
            Some(found) => Ok(found),
            None => Ok((Buffer::default(), self.check_outside(handle, address, len)?)),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_outside(&self, handle: Handle, address: u64, len: u32) -> Result<&Region> {
        let region = self.slab.get(handle);
        Err(match region {
            _ if len == 0 && (handle.is_null() || region.is_some()) => return Ok(&self.slab[0]),
            _ if address == 0 => error!(InvalidArgument, "the buffer is NULL but its size is {len} bytes"),
            None => unknown_handle(handle),
            Some(_) if self.suspended.contains_key(&handle.index()) => {
                self.suspended[&handle.index()].reason.clone()
            }
            Some(region) => error!(
                InvalidArgument,
                "the buffer of {len} bytes at {address:#x} lies outside its registration of {} bytes at {:#x}",
                region.len,
                region.address
            ),
        })
    }

    /// Whether the buffer is GPU memory that is still registered.
    pub fn is_on_gpu(&self, buffer: &Buffer) -> bool {
        let region = self.of(buffer);
        region.on_gpu && buffer.address.wrapping_sub(region.address) < region.len
    }

    /// Whether the second and the third lie end to end. So do the buffers of LL128 and Simple, which NCCL registers
    /// after LL's on the connections of rings and trees. Those of `ncclSend` and `ncclRecv` have no LL128.
    pub fn are_protocol_buffers(&self) -> bool {
        let mut regions = self.slab.iter().skip(2).map(|(_, region)| region);
        regions
            .next()
            .zip(regions.next())
            .is_some_and(|(one, next)| one.address.wrapping_add(one.len) == next.address)
    }

    pub fn on_gpu(&self) -> impl Iterator<Item = &Region> {
        self.slab.iter().map(|(_, region)| region).filter(|region| region.on_gpu && region.len > 0)
    }
}

pub fn unknown_handle(handle: Handle) -> Error {
    error!(
        InvalidArgument,
        "memory handle {handle} is not registered on this connection, or was already released"
    )
}
