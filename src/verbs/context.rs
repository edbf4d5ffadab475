//! An open device, and its protection domains.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rdma_sys::{ibv_context, ibv_device_attr, ibv_pd};
use serde::Serialize;

use super::{Handle, Library, check, destroyed};
use crate::error::{Error, Result, error};
use crate::observe::leaks::Kind;
use crate::observe::status::Objects;
use crate::sys::fork::ParentOnlyDevice;

/// What exists on a device. An object that verbs refused to destroy still does.
#[derive(Default)]
pub(super) struct Held {
    pub qps: AtomicU64,
    pub cqs: AtomicU64,
    pub mrs: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Caps {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
}

pub struct Context {
    pub(super) library: Arc<Library>,
    pub(super) raw: Handle<ibv_context>,
    pub name: String,
    /// The system image GUID, in network byte order as NCCL reports it.
    pub guid: u64,
    pub ports: u8,
    pub caps: Caps,
    pub(super) held: Held,
    /// `None` if the library has no device file, as softverbs has not.
    parent_only: Option<ParentOnlyDevice>,
}

impl Context {
    pub(super) fn adopt(
        library: Arc<Library>,
        raw: Handle<ibv_context>,
        name: String,
    ) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let (file, events) = unsafe { ((*raw.as_ptr()).cmd_fd, (*raw.as_ptr()).async_fd) };
        let parent_only = (file >= 0).then(|| ParentOnlyDevice::new(file, events));
        let (caps, held) = Default::default();
        let mut context = Self { library, raw, name, guid: 0, ports: 0, caps, held, parent_only };
        // SAFETY: the attributes are plain integers, and the context is open and owns the descriptor.
        let device = unsafe {
            let mut device: ibv_device_attr = std::mem::zeroed();
            check((context.library.ibv_query_device)(context.raw.as_ptr(), &mut device))?;
            check(libc::fcntl(context.async_fd(), libc::F_SETFL, libc::O_NONBLOCK))?;
            check(libc::fcntl(context.async_fd(), libc::F_SETFD, libc::FD_CLOEXEC))?;
            device
        };
        let cap = |value: i32| value.try_into().unwrap_or(0);
        context.guid = if device.sys_image_guid != 0 { device.sys_image_guid } else { device.node_guid };
        context.ports = device.phys_port_cnt;
        context.caps = Caps {
            max_qp: cap(device.max_qp),
            max_qp_wr: cap(device.max_qp_wr),
            max_cq: cap(device.max_cq),
            max_cqe: cap(device.max_cqe),
        };
        Ok(Arc::new(context))
    }

    /// Readable while [`Context::next_event`] has something. Non-blocking, and open as long as the context.
    pub fn async_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.raw.as_ptr()).async_fd }
    }

    pub fn objects(&self) -> Objects {
        let Held { qps, cqs, mrs } = &self.held;
        Objects { qps: qps.load(Relaxed), cqs: cqs.load(Relaxed), mrs: mrs.load(Relaxed) }
    }

    pub(super) fn cannot_create(&self, what: std::fmt::Arguments, cause: io::Error) -> Error {
        let Caps { max_qp, max_qp_wr, max_cq, max_cqe } = self.caps;
        error!(
            System,
            "cannot create {what} on {}: {cause}. Keel holds {} QPs and {} CQs there in this process; the device \
             allows {max_qp} QPs of {max_qp_wr} requests and {max_cq} CQs of {max_cqe} entries, for all processes together. \
             Lower NCCL_IB_QPS_PER_CONNECTION or NCCL_MAX_NCHANNELS, or raise `ulimit -l` (now {})",
            self.name,
            self.objects().qps,
            self.objects().cqs,
            super::memory::memlock_limit(),
        )
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        drop(self.parent_only.take());
        // SAFETY: every child holds the context, so none is left.
        let code = unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) };
        let _ = destroyed(code, Kind::Context, &self.name, ());
    }
}

pub struct Pd {
    pub(super) context: Arc<Context>,
    pub(super) raw: Handle<ibv_pd>,
}

impl Pd {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (context.library.ibv_alloc_pd)(context.raw.as_ptr()) }).map_err(
            |cause| {
                error!(
                    System,
                    "cannot allocate a protection domain on {}: {cause}. See what holds the device with \
                 `rdma resource show`, and look in dmesg",
                    context.name
                )
            },
        )?;
        Ok(Arc::new(Self { context: context.clone(), raw }))
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: every child holds the domain, so none is left.
        let code = unsafe { (self.context.library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        let _ = destroyed(code, Kind::Pd, &self.context.name, self.context.clone());
    }
}
