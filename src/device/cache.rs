//! The registration cache: buffers share a region, and a region is registered once on each NIC that needs it.
//!
//! Ranges are exact. With page rounding, a neighbour that was freed and mapped anew would hit stale pages. For the
//! same reason a region can be found only while somebody holds all of it: after that, part of it may be freed.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::gpu::GpuOrdering;
use super::nic::Nic;
use super::ranges::RangeMap;
use crate::error::{Cause, Result, error};
use crate::sys::thread::contain;
use crate::verbs::{Access, DmaBuf, Mr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Host,
    Gpu,
}

/// What the NIC must be able to do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// The NIC only reads, so read-only memory will do.
    Send,
    /// The peer may write. GPU memory may also be read, for the flush. These rights serve a sender too.
    Receive,
}

/// A buffer to register.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub addr: usize,
    pub len: usize,
    pub kind: MemoryKind,
    /// The descriptor, which the caller may close at once, and the offset of `addr` or of its page.
    pub dma_buf: Option<(RawFd, u64)>,
    pub rights: Rights,
}

pub(super) struct Cache {
    index: Mutex<Index>,
    peer_memory: bool,
    dma_buf: bool,
    gpu_ordering: GpuOrdering,
}

#[derive(Default)]
struct Index {
    /// The regions that can be found, by kind and then by rights.
    regions: [[RangeMap<Arc<Region>>; 2]; 2],
    last_id: u64,
}

/// The PCI function through which an MR reaches its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Function {
    Ordinary,
    DataDirect,
}

/// A region's MRs, each with its NIC's index and function, and `None` while it is being registered. The first is stored inline, which
/// saves a look-up a cache miss.
type MrsByNic = SmallVec<[((u8, Function), Option<Weak<Mr>>); 1]>;

/// A range of memory that one or more registrations share.
struct Region {
    id: u64,
    range: Range<usize>,
    kind: MemoryKind,
    rights: Rights,
    dma_buf: Option<DmaBuf>,
    /// The holders of the whole range. It changes only under the index's lock.
    whole_holders: AtomicUsize,
    mrs: Mutex<MrsByNic>,
    registered: Condvar,
    cache: Arc<Cache>,
}

/// One holder's share of a region.
pub struct Registration {
    region: Arc<Region>,
    range: Range<usize>,
}

impl Cache {
    pub fn new(peer_memory: bool, dma_buf: bool, gpu_ordering: GpuOrdering) -> Arc<Self> {
        Arc::new(Self { index: Mutex::default(), peer_memory, dma_buf, gpu_ordering })
    }

    pub fn register(self: &Arc<Self>, request: Request) -> Result<Registration> {
        let Request { addr, len, kind, rights, .. } = request;
        let Some(end) = addr.checked_add(len) else {
            return Err(error!(
                InvalidArgument,
                "cannot register {len} bytes at {addr:#x}: they pass the end of memory"
            ));
        };
        let range = addr..end;
        let mut index = self.index.lock();
        let [sending, receiving] = &index.regions[kind as usize];
        let found = match rights {
            Rights::Send => sending.containing(&range).or_else(|| receiving.containing(&range)),
            Rights::Receive => receiving.containing(&range),
        };
        let region = match found {
            Some(region) => region.clone(),
            None => self.add_region(&mut index, request)?,
        };
        if region.range == range {
            region.whole_holders.store(region.whole_holders.load(Relaxed) + 1, Relaxed);
        }
        Ok(Registration { region, range })
    }

    #[inline(never)]
    fn add_region(self: &Arc<Self>, index: &mut Index, request: Request) -> Result<Arc<Region>> {
        let Request { addr, len, kind, rights, .. } = request;
        let dma_buf = match request.dma_buf {
            _ if len == 0 => None,
            Some((fd, offset)) if self.dma_buf => Some(DmaBuf::duplicate(fd, offset, addr)?),
            Some(_) => return Err(no_dma_buf("this host's RDMA stack")),
            None if kind == MemoryKind::Gpu && !self.peer_memory => {
                return Err(error!(
                    System,
                    "cannot register GPU memory: no peer-memory module is loaded. Run `modprobe nvidia_peermem` \
                     (AMD: install the ROCm kernel driver), or use dma-buf"
                ));
            }
            None => None,
        };
        index.last_id += 1;
        let region = Arc::new(Region {
            id: index.last_id,
            range: addr..addr + len,
            kind,
            rights,
            dma_buf,
            whole_holders: 0.into(),
            mrs: Mutex::default(),
            registered: Condvar::new(),
            cache: self.clone(),
        });
        index.regions[kind as usize][rights as usize].insert(region.range.clone(), region.clone());
        Ok(region)
    }
}

fn no_dma_buf(what: &str) -> crate::error::Error {
    error!(
        System,
        "cannot register a dma-buf: {what} does not support it. It needs Linux 5.12, rdma-core 34 and support in \
         the NIC's driver; or set NCCL_DMABUF_ENABLE=0"
    )
}

impl Region {
    fn register(&self, nic: &Nic, function: Function, range: &Range<usize>) -> Result<Arc<Mr>> {
        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let access = match (self.rights, self.kind, self.cache.gpu_ordering) {
            (Rights::Send, ..) => Access::LOCAL_READ | nic.ordering,
            (Rights::Receive, MemoryKind::Host, _) => writable | nic.ordering,
            (Rights::Receive, MemoryKind::Gpu, GpuOrdering::AsForHost) => {
                writable | Access::REMOTE_READ | nic.ordering
            }
            (Rights::Receive, MemoryKind::Gpu, GpuOrdering::Strict) => writable | Access::REMOTE_READ,
        };
        let mr = match &self.dma_buf {
            Some(_) if !nic.dma_buf => Err(no_dma_buf(&nic.name)),
            Some(buffer) if function == Function::DataDirect => {
                Mr::through_data_direct(&nic.pd()?, buffer, range.start, range.len(), access)
            }
            Some(buffer) => Mr::from_dma_buf(&nic.pd()?, buffer, range.start, range.len(), access),
            // SAFETY: the caller of `regMr` gave the range to the NIC, until its `deregMr`.
            None => unsafe { Mr::register(&nic.pd()?, range.start, range.len(), access) },
        };
        mr.map(Arc::new)
    }
}

impl Registration {
    /// The region's id: the same for all who share it, and never used again.
    #[inline]
    pub fn region_id(&self) -> u64 {
        self.region.id
    }

    #[inline]
    pub fn region_len(&self) -> usize {
        self.region.range.len()
    }

    /// The region's MR on this NIC, which lasts while anybody keeps it. Drop it before the registration.
    ///
    /// If the region can no longer be registered, because part of it was freed, the MR covers only this holder's
    /// range. So each holder asks for its own.
    pub fn on(&self, nic: &Arc<Nic>) -> Result<Arc<Mr>> {
        self.through(nic, self.usual_function(nic))
    }

    /// As [`Self::on`], for a NIC that is far from the GPU in any case. Its data-direct function is beside another GPU,
    /// and if that refuses the memory, the ordinary one may still reach it.
    pub(crate) fn on_far(&self, nic: &Arc<Nic>) -> Result<Arc<Mr>> {
        self.on(nic).or_else(|error| match self.usual_function(nic) {
            Function::DataDirect => self.through(nic, Function::Ordinary),
            Function::Ordinary => Err(error),
        })
    }

    fn usual_function(&self, nic: &Nic) -> Function {
        if nic.data_direct && self.region.dma_buf.is_some() {
            Function::DataDirect
        } else {
            Function::Ordinary
        }
    }

    #[inline]
    fn through(&self, nic: &Nic, function: Function) -> Result<Arc<Mr>> {
        let (region, place) = (&self.region, (nic.index as u8, function));
        let mut mrs = region.mrs.lock();
        while let Some(at) = mrs.iter().position(|(known, _)| *known == place) {
            match mrs[at].1.as_ref().map(Weak::upgrade) {
                Some(Some(mr)) if !mr.is_lost() => return Ok(mr),
                Some(_) => drop(mrs.swap_remove(at)),
                None => region.registered.wait(&mut mrs),
            }
        }
        // Registering can block, and only those who want this NIC too may wait for it.
        mrs.push((place, None));
        let result =
            MutexGuard::unlocked(&mut mrs, || contain(|| region.register(nic, function, &region.range)));
        mrs.retain(|(known, _)| *known != place);
        mrs.extend(result.iter().map(|mr| (place, Some(Arc::downgrade(mr)))));
        drop(mrs);
        region.registered.notify_all();
        match result {
            Err(error)
                if self.range != region.range
                    && (error.cause() == Cause::BadAddress || region.whole_holders.load(Relaxed) == 0) =>
            {
                region.register(nic, function, &self.range)
            }
            result => result,
        }
    }

    /// Whether the NIC on which it has this MR would no longer find the memory. It can block.
    pub(crate) fn is_unmapped_for(&self, mr: &Mr) -> bool {
        // SAFETY: nobody gets the keys.
        let again = unsafe { Mr::register(mr.pd(), self.range.start, self.range.len(), Access::LOCAL_READ) };
        again.is_err_and(|error| error.cause() == Cause::BadAddress)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let region = &self.region;
        if self.range != region.range {
            return;
        }
        let mut index = region.cache.index.lock();
        let whole_holders = region.whole_holders.load(Relaxed) - 1;
        region.whole_holders.store(whole_holders, Relaxed);
        if whole_holders == 0 {
            index.regions[region.kind as usize][region.rights as usize].remove(&region.range);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    fn request(range: Range<usize>) -> Request {
        Request {
            addr: range.start,
            len: range.len(),
            kind: MemoryKind::Host,
            dma_buf: None,
            rights: Rights::Receive,
        }
    }

    #[test]
    fn only_contained_ranges_of_the_same_kind_and_enough_rights_hit() {
        let cache = Cache::new(true, true, GpuOrdering::AsForHost);
        let id = |request| cache.register(request).unwrap().region_id();
        let whole = cache.register(request(100..200)).unwrap();
        assert_eq!(id(request(100..200)), whole.region_id());
        assert_eq!(id(Request { rights: Rights::Send, ..request(150..160) }), whole.region_id());
        assert_ne!(id(request(150..201)), whole.region_id());
        assert_ne!(id(Request { kind: MemoryKind::Gpu, ..request(100..200) }), whole.region_id());
        let source = cache.register(Request { rights: Rights::Send, ..request(300..400) }).unwrap();
        assert_ne!(id(request(300..400)), source.region_id());
    }

    #[test]
    fn a_region_is_findable_only_while_all_of_it_is_held() {
        let cache = Cache::new(false, false, GpuOrdering::AsForHost);
        let hold = |range| cache.register(request(range)).unwrap();
        let narrow = hold(120..130);
        let (wide, twin, part) = (hold(100..200), hold(100..200), hold(150..160));
        drop(wide);
        assert_eq!(hold(150..160).region_id(), part.region_id());
        drop(twin);
        assert_ne!(hold(150..160).region_id(), part.region_id());
        assert_eq!(hold(121..122).region_id(), narrow.region_id());
        drop((narrow, part));
        assert_eq!(Arc::strong_count(&cache), 1, "a region outlived its holders");
    }

    #[test]
    fn what_the_host_cannot_do_is_refused() {
        let refusal = |request| {
            Cache::new(false, false, GpuOrdering::AsForHost)
                .register(request)
                .err()
                .map(|error| error.to_string())
        };
        let gpu = Request { kind: MemoryKind::Gpu, ..request(100..200) };
        assert!(refusal(gpu).unwrap().contains("nvidia_peermem"));
        assert!(refusal(Request { dma_buf: Some((0, 0)), ..gpu }).unwrap().contains("dma-buf"));
        assert!(refusal(Request { len: usize::MAX, ..gpu }).unwrap().contains("end of memory"));
        assert_eq!(refusal(Request { len: 0, ..gpu }), None);
    }

    #[test]
    fn a_dma_buf_stays_open_as_long_as_its_region() {
        let (reader, writer) = std::io::pipe().unwrap();
        nix::fcntl::fcntl(&reader, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
        let is_closed = || std::io::Read::read(&mut &reader, &mut [0]).is_ok();
        let dma_buf = Some((writer.as_raw_fd(), 0));
        let held = Cache::new(false, true, GpuOrdering::AsForHost)
            .register(Request { dma_buf, ..request(100..200) })
            .unwrap();
        drop(writer);
        assert!(!is_closed());
        drop(held);
        assert!(is_closed());
    }
}
