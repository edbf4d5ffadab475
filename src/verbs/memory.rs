//! Protection domains and memory regions.

use std::ffi::c_void;
use std::io;
use std::ops::BitOr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rdma_sys::{ibv_access_flags as Flags, ibv_mr, ibv_pd};

use super::{Association, Context, Handle, memlock_limit, mlx5};
use crate::error::{Cause, Error, Result, error};
use crate::observe::leaks::{self, Kind};
use crate::sys::pages::Pages;

static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// `ibv_access_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(super) u32);

impl Access {
    /// The NIC may always read on behalf of this process.
    pub const LOCAL_READ: Self = Self(0);
    pub const LOCAL_WRITE: Self = Self(Flags::IBV_ACCESS_LOCAL_WRITE.0);
    pub const REMOTE_WRITE: Self = Self(Flags::IBV_ACCESS_REMOTE_WRITE.0);
    pub const REMOTE_READ: Self = Self(Flags::IBV_ACCESS_REMOTE_READ.0);
    /// For regions only, and dropped where libibverbs is too old for it.
    pub const RELAXED_ORDERING: Self = Self(1 << 20);
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Our own descriptor of a dma-buf, and where it is mapped.
pub struct DmaBuf {
    fd: OwnedFd,
    /// The address that offset 0 has. It may wrap.
    origin: u64,
}

impl DmaBuf {
    /// Duplicates `fd`. `offset` is that of `addr` if the two agree within a page, and otherwise that of `addr`'s page.
    pub fn duplicate(fd: RawFd, offset: u64, addr: usize) -> Result<Self> {
        // SAFETY: the call touches no memory, and a new descriptor has no other owner.
        let fd = unsafe {
            let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
            if copy < 0 {
                let cause = io::Error::last_os_error();
                return Err(match cause.raw_os_error() {
                    Some(libc::EBADF) => error!(InvalidArgument, "dma-buf descriptor {fd} is not open"),
                    _ => {
                        error!(System, "cannot duplicate dma-buf descriptor {fd}: {cause}. Raise `ulimit -n`")
                    }
                });
            }
            OwnedFd::from_raw_fd(copy)
        };
        Ok(Self { fd, origin: origin(addr as u64, offset, page_size() as u64) })
    }
}

fn origin(addr: u64, offset: u64, page: u64) -> u64 {
    let at_offset = if offset % page == addr % page { addr } else { addr - addr % page };
    at_offset.wrapping_sub(offset)
}

fn page_size() -> usize {
    // SAFETY: the call touches no memory.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether part of a range is not mapped.
fn has_gap(addr: usize, len: usize) -> bool {
    let in_page = addr % page_size();
    // SAFETY: with this flag the call only checks the range.
    let code =
        unsafe { libc::msync((addr - in_page) as *mut c_void, len.saturating_add(in_page), libc::MS_ASYNC) };
    code != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}

/// A memory region, addressed by virtual addresses. Whoever hands out its keys must keep the memory valid.
pub struct Mr {
    /// `None` for an empty range, and after deregistration.
    raw: Option<Handle<ibv_mr>>,
    lkey: u32,
    rkey: u32,
    len: usize,
    pd: Arc<Pd>,
}

impl Mr {
    #[deprecated(note = "it lets a NIC write to any address, and so is not safe: use `Mr::register`")]
    pub fn new(pd: &Arc<Pd>, addr: usize, len: usize, access: Access) -> Result<Self> {
        // SAFETY: nothing proves it. The signature is released, and so it stays.
        unsafe { Self::register(pd, addr, len, access) }
    }

    /// Registers host memory, or GPU memory through a peer-memory module. An empty range gets keys of 0 and no
    /// verbs object, as verbs checks no key for a transfer without data.
    ///
    /// # Safety
    /// A NIC that has the keys can read the range, and write it if `access` allows, until the region is dropped.
    /// Nothing that Rust takes for its own may be there while work on the range is open.
    pub unsafe fn register(pd: &Arc<Pd>, addr: usize, len: usize, access: Access) -> Result<Self> {
        if len == 0 {
            return Ok(Self { raw: None, lkey: 0, rkey: 0, len, pd: pd.clone() });
        }
        let library = &pd.context.library;
        let start = addr as *mut c_void;
        let strict = access.0 & !Access::RELAXED_ORDERING.0;
        // SAFETY: the domain is alive, and the kernel checks the range.
        let raw = Handle::new(unsafe {
            match library.ibv_reg_mr_iova2.filter(|_| strict != access.0) {
                Some(register) => register(pd.raw.as_ptr(), start, len, addr as u64, access.0),
                None => (library.ibv_reg_mr)(pd.raw.as_ptr(), start, len, strict),
            }
        });
        raw.map(|raw| Self::adopt(pd, raw, len)).map_err(|cause| {
            // Fork protection meets a gap first, and gives `ENOMEM`.
            let (reason, remedy) = if cause.raw_os_error() == Some(libc::EFAULT) || has_gap(addr, len) {
                (
                    Cause::BadAddress,
                    "Check that the whole range is mapped, and writable if it receives. GPU memory also needs a \
                     working peer-memory module",
                )
            } else {
                (
                    Cause::System,
                    "Raise the limit with `ulimit -l unlimited` where the ranks start (Docker: --ulimit memlock=-1; \
                     systemd: LimitMEMLOCK=infinity), or grant CAP_IPC_LOCK",
                )
            };
            let text = format!(
                "cannot register {len} bytes at {addr:#x} on {}: {cause}. The memlock limit is {}, and Keel has \
                 pinned {} bytes so far. {remedy}",
                pd.context.name,
                memlock_limit(),
                PINNED_BYTES.load(Relaxed)
            );
            pd.association.explain(Error::caused_by(reason, text))
        })
    }

    pub fn from_dma_buf(
        pd: &Arc<Pd>,
        buffer: &DmaBuf,
        addr: usize,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let offset = (addr as u64).wrapping_sub(buffer.origin);
        let raw = pd.register_dma_buf(buffer.fd.as_raw_fd(), offset, addr, len, access).map_err(|cause| {
            pd.association.explain(error!(
                System,
                "cannot register {len} bytes at {addr:#x} (dma-buf offset {offset:#x}) on {}: {cause}. Check that \
                 the range lies inside the dma-buf and that the NIC's driver supports it, or set NCCL_DMABUF_ENABLE=0",
                pd.context.name
            ))
        })?;
        Ok(Self::adopt(pd, raw, len))
    }

    /// As [`Mr::from_dma_buf`], through the device's data-direct function. The region begins with the page of `addr`.
    pub(crate) fn through_data_direct(
        pd: &Arc<Pd>,
        buffer: &DmaBuf,
        addr: usize,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let (addr, len) = (addr - addr % page_size(), len + addr % page_size());
        let offset = (addr as u64).wrapping_sub(buffer.origin);
        let raw = mlx5::register_dma_buf(pd, buffer.fd.as_raw_fd(), offset, addr, len, access).map_err(|cause| {
            pd.association.explain(error!(
                System,
                "cannot register {len} bytes at {addr:#x} (dma-buf offset {offset:#x}) for data-direct on {}: {cause}. \
                 Look in dmesg, or set NCCL_IB_DATA_DIRECT=0",
                pd.context.name
            ))
        })?;
        Ok(Self::adopt(pd, raw, len))
    }

    fn adopt(pd: &Arc<Pd>, raw: Handle<ibv_mr>, len: usize) -> Self {
        // SAFETY: the region has just been made.
        let &ibv_mr { lkey, rkey, .. } = unsafe { raw.0.as_ref() };
        PINNED_BYTES.fetch_add(len, Relaxed);
        pd.context.held.mrs.fetch_add(1, Relaxed);
        Self { raw: Some(raw), lkey, rkey, len, pd: pd.clone() }
    }

    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// Whether its device has been reset or removed under it.
    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.pd.is_lost()
    }

    fn deregister(&mut self) -> Result<()> {
        let Some(raw) = self.raw.take() else { return Ok(()) };
        // SAFETY: the handle was taken, so this runs once.
        let code = unsafe { (self.pd.context.library.ibv_dereg_mr)(raw.as_ptr()) };
        self.pd.association.destroyed(code, Kind::Mr, self.pd.clone())?;
        PINNED_BYTES.fetch_sub(self.len, Relaxed);
        self.pd.context.held.mrs.fetch_sub(1, Relaxed);
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let _ = self.deregister();
    }
}

/// A protection domain.
pub struct Pd {
    pub(super) context: Arc<Context>,
    pub(super) association: Arc<Association>,
    pub(super) raw: Handle<ibv_pd>,
}

impl Pd {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let association = context.association();
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (context.library.ibv_alloc_pd)(association.as_ptr()) });
        let raw = raw.map_err(|cause| {
            association.explain(error!(
                System,
                "cannot allocate a protection domain on {}: {cause}. See what holds the device with \
                 `rdma resource show`, and look in dmesg",
                context.name
            ))
        })?;
        Ok(Arc::new(Self { context: context.clone(), association, raw }))
    }

    /// Whether its device has been reset or removed under it.
    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.association.is_lost()
    }

    /// Whether `ibv_reg_dmabuf_mr` works.
    pub fn supports_dma_buf(self: &Arc<Self>) -> bool {
        self.knows_call(self.register_dma_buf(-1, 0, 0, 0, Access::LOCAL_READ))
    }

    /// Whether `mlx5dv_reg_dmabuf_mr` works.
    pub(crate) fn supports_data_direct(self: &Arc<Self>) -> bool {
        self.knows_call(mlx5::register_dma_buf(self, -1, 0, 0, 0, Access::LOCAL_READ))
    }

    /// Judges a registration of a bad descriptor. A driver that has the call rejects that; any other, the call itself.
    fn knows_call(self: &Arc<Self>, attempt: io::Result<Handle<ibv_mr>>) -> bool {
        match attempt {
            Ok(raw) => Mr::adopt(self, raw, 0).deregister().is_ok(),
            Err(cause) => {
                !matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS))
            }
        }
    }

    fn register_dma_buf(
        &self,
        fd: RawFd,
        offset: u64,
        addr: usize,
        len: usize,
        access: Access,
    ) -> io::Result<Handle<ibv_mr>> {
        let register =
            self.context.library.ibv_reg_dmabuf_mr.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
        // SAFETY: the domain is alive, and the kernel checks the rest.
        Handle::new(unsafe { register(self.raw.as_ptr(), offset, len, addr as u64, fd, access.0) })
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: every child holds the domain, so none is left.
        let code = unsafe { (self.context.library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        let _ = self.association.destroyed(code, Kind::Pd, self.association.clone());
    }
}

/// Registered pages of our own.
pub struct PinnedPages {
    /// `None` only as it is dropped.
    pages: Option<Pages>,
    mr: Mr,
}

impl PinnedPages {
    pub fn new(pd: &Arc<Pd>, len: usize, access: Access) -> Result<Self> {
        let pages = Pages::new(len)?;
        // SAFETY: the pages are reached only by address, and are unmapped only after the region has gone.
        let mr = unsafe { Mr::register(pd, pages.address(), len, access) }?;
        Ok(Self { pages: Some(pages), mr })
    }

    #[inline]
    pub fn addr(&self) -> usize {
        self.pages.as_ref().map_or(0, Pages::address)
    }

    #[inline]
    pub fn mr(&self) -> &Mr {
        &self.mr
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        if self.mr.deregister().is_err() {
            std::mem::forget(self.pages.take());
            leaks::record(Kind::Memory);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::origin;

    #[test]
    fn a_dma_buf_offset_names_the_data_or_its_page() {
        let offset_of_data = |addr: u64, offset| addr.wrapping_sub(origin(addr, offset, 0x1000));
        assert_eq!(offset_of_data(0x7000, 0), 0);
        assert_eq!(offset_of_data(0x7040, 0), 0x40);
        assert_eq!(offset_of_data(0x7040, 0x9000), 0x9040);
        assert_eq!(offset_of_data(0x7040, 0x3040), 0x3040);
    }
}
