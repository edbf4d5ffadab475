//! An open device: its limits, events and ports.

use std::ffi::{c_char, c_int};
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::RwLock;
use rdma_sys::{ibv_context, ibv_transport_type};
use serde::Serialize;

use super::event::Event;
use super::port::{Gid, Port, RawGid, RawPort, is_configured};
use super::{Association, Handle, Library, check, memlock_limit};
use crate::error::{Error, error};
use crate::observe::status::Objects;

/// The bit of a partition key that tells a full member from a limited one.
const FULL_MEMBER: u16 = 0x8000;

type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut RawPort, usize) -> c_int;

/// A device that verbs lists, and what came of opening it.
pub struct Listed {
    pub name: String,
    /// `ROOT/class/infiniband/NAME`.
    pub sysfs: PathBuf,
    /// iWARP connects only through the connection manager, which Keel does not use.
    pub iwarp: bool,
    pub context: io::Result<Arc<Context>>,
}

impl Library {
    /// Opens every device.
    pub fn devices(self: &Arc<Self>) -> io::Result<Vec<Listed>> {
        self.devices_where(|_| true)
    }

    /// Opens the devices whose directory in sysfs `is_wanted`.
    fn devices_where(self: &Arc<Self>, is_wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<Listed>> {
        let mut count = 0;
        // SAFETY: the list holds `count` valid devices until it is freed, and open contexts outlive it.
        unsafe {
            let list = Handle::new((self.ibv_get_device_list)(&mut count))?;
            let devices = std::slice::from_raw_parts(list.as_ptr(), count.try_into().unwrap_or(0));
            let listed = devices.iter().filter_map(|&device| {
                let (name, sysfs) = (text(&(*device).name), PathBuf::from(text(&(*device).ibdev_path)));
                is_wanted(&sysfs).then(|| Listed {
                    iwarp: (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP,
                    context: Handle::new((self.ibv_open_device)(device))
                        .and_then(|raw| Association::new(self.clone(), raw, name.clone(), sysfs.clone()))
                        .and_then(Context::new),
                    sysfs,
                    name,
                })
            });
            let listed = listed.collect();
            (self.ibv_free_device_list)(list.as_ptr());
            Ok(listed)
        }
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The objects that exist on a device, with those that verbs refused to destroy.
#[derive(Default)]
pub(super) struct ObjectCounts {
    pub qps: AtomicU64,
    pub cqs: AtomicU64,
    pub mrs: AtomicU64,
}

/// The limits from `ibv_query_device`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Caps {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
}

/// An open device. It outlives a reset, after which it has another `ibv_context`.
pub struct Context {
    pub(super) library: Arc<Library>,
    association: RwLock<Arc<Association>>,
    /// The name under which it was first opened.
    pub name: String,
    /// The system image GUID, in network byte order as NCCL reports it.
    pub guid: u64,
    pub(crate) node_guid: u64,
    pub ports: u8,
    pub caps: Caps,
    /// The reads that a QP can have under way, both as requester and as responder.
    pub(super) max_reads: u8,
    pub(super) held: ObjectCounts,
}

impl Context {
    fn new(association: Association) -> io::Result<Arc<Self>> {
        let device = association.query_device()?;
        let cap = |value: i32| value.try_into().unwrap_or(0);
        Ok(Arc::new(Self {
            library: association.library.clone(),
            name: association.name.clone(),
            association: RwLock::new(Arc::new(association)),
            guid: if device.sys_image_guid != 0 { device.sys_image_guid } else { device.node_guid },
            node_guid: device.node_guid,
            ports: device.phys_port_cnt,
            caps: Caps {
                max_qp: cap(device.max_qp),
                max_qp_wr: cap(device.max_qp_wr),
                max_cq: cap(device.max_cq),
                max_cqe: cap(device.max_cqe),
            },
            max_reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(0, 255) as u8,
            held: ObjectCounts::default(),
        }))
    }

    /// The `ibv_context` on which new objects are made.
    pub(crate) fn association(&self) -> Arc<Association> {
        self.association.read().clone()
    }

    /// Goes over to the device with its node GUID, among those whose directory in sysfs `is_in_place`. It can block.
    pub(crate) fn reopen(&self, is_in_place: impl Fn(&Path) -> bool) -> Option<Arc<Association>> {
        let listed = self.library.devices_where(is_in_place).ok()?;
        let mut opened = listed.into_iter().filter_map(|device| device.context.ok());
        let association = opened.find(|found| found.node_guid == self.node_guid)?.association();
        // The old one may close here, and so not under the lock.
        let lost = std::mem::replace(&mut *self.association.write(), association.clone());
        drop(lost);
        Some(association)
    }

    /// A non-blocking descriptor that becomes readable when [`Context::next_event`] has something. A reset changes it.
    pub fn async_fd(&self) -> RawFd {
        self.association().async_fd()
    }

    pub fn objects(&self) -> Objects {
        let ObjectCounts { qps, cqs, mrs } = &self.held;
        Objects { qps: qps.load(Relaxed), cqs: cqs.load(Relaxed), mrs: mrs.load(Relaxed) }
    }

    /// The next asynchronous event, without blocking. It is already acknowledged, so it cannot hold up a destroy.
    pub fn next_event(&self) -> Option<Event> {
        self.association().next_event()
    }

    pub fn query_port(&self, port: u8) -> io::Result<Port> {
        let (association, mut raw) = (self.association(), RawPort::default());
        // SAFETY: the context is open, and `raw` is no smaller than what either call writes.
        check(unsafe {
            match Self::extended_query_port(&association) {
                Some(query) => query(association.as_ptr(), port, &mut raw, size_of::<RawPort>()),
                None => (self.library.ibv_query_port)(association.as_ptr(), port, &mut raw),
            }
        })
        .inspect_err(|_| association.check_for_loss())?;
        Ok(raw.into())
    }

    /// The provider's own `query_port`, which knows the newer fields. An extended context is the last field of a
    /// `verbs_context`, right after that struct's size. The struct grows towards lower addresses, so each function
    /// keeps its distance from the context.
    fn extended_query_port(association: &Association) -> Option<QueryPort> {
        use rdma_sys::verbs_context;
        use std::mem::offset_of;
        let context = association.as_ptr();
        let back = |offset| context.wrapping_byte_sub(offset_of!(verbs_context, context) - offset);
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, query_port);
        // SAFETY: `abi_compat` proves that the size is there, and the size proves that the function is.
        unsafe {
            if (*context).abi_compat.addr() != usize::MAX
                || back(offset_of!(verbs_context, sz)).cast::<usize>().read() < needed
            {
                return None;
            }
            back(offset_of!(verbs_context, query_port)).cast::<Option<QueryPort>>().read()
        }
    }

    /// The port's speed in Mbit/s from `ibv_query_port_speed`, if there is one. It covers all the members of a bond.
    pub fn effective_speed(&self, port: u8) -> Option<u32> {
        let query = self.library.ibv_query_port_speed?;
        let mut hundreds = 0;
        // SAFETY: the context is open.
        check(unsafe { query(self.association().as_ptr(), port.into(), &mut hundreds) }).ok()?;
        hundreds.checked_mul(100)?.try_into().ok().filter(|speed| *speed > 0)
    }

    /// The entries that a QP can name, without the holes. An old libibverbs does not tell the RoCE version of an
    /// index, so `is_roce_v2` is asked instead.
    pub fn gids(&self, port: u8, state: &Port, is_roce_v2: impl Fn(u8) -> bool) -> Vec<Gid> {
        let one_by_one = (0..=u8::MAX).take(state.gid_table_len).filter_map(|index| {
            let mut entry = RawGid::default();
            // SAFETY: the context is open, and the entry begins with room for a GID.
            let code = unsafe {
                (self.library.ibv_query_gid)(self.association().as_ptr(), port, index.into(), &mut entry)
            };
            (code == 0 && is_configured(&entry.gid)).then(|| Gid {
                index,
                raw: entry.gid,
                roce_v2: is_roce_v2(index),
            })
        });
        self.gid_table(port, state).unwrap_or_else(|| one_by_one.collect())
    }

    /// The first entry of the port's partition table that is in `pkey`'s partition, as a full or a limited member.
    pub fn pkey_index(&self, port: u8, state: &Port, pkey: u16) -> io::Result<Option<u16>> {
        for index in 0..state.pkey_table_len {
            if (self.pkey(port, index)? ^ pkey) & !FULL_MEMBER == 0 {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Whether the partition table has a used entry at `index`.
    pub(crate) fn has_pkey_at(&self, port: u8, index: u16) -> bool {
        self.pkey(port, index).is_ok_and(|pkey| pkey & !FULL_MEMBER != 0)
    }

    fn pkey(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut entry = 0;
        // SAFETY: the context is open, and the call writes one key.
        check(unsafe {
            (self.library.ibv_query_pkey)(self.association().as_ptr(), port, index.into(), &mut entry)
        })?;
        Ok(u16::from_be(entry))
    }

    /// Whether [`Context::gids`] opens a file in sysfs for each entry, as an old libibverbs or kernel does.
    pub fn reads_gids_from_files(&self, port: u8, state: &Port) -> bool {
        self.gid_table(port, state).is_none()
    }

    fn gid_table(&self, port: u8, state: &Port) -> Option<Vec<Gid>> {
        let query = self.library._ibv_query_gid_table?;
        // The kernel's interface gives a buffer's length in 16 bits.
        let capacity =
            (state.gid_table_len * usize::from(self.ports)).min(usize::from(u16::MAX) / size_of::<RawGid>());
        let mut table = vec![RawGid::default(); capacity];
        // SAFETY: the context is open, and the table has `capacity` entries of the size given.
        let count = unsafe {
            query(self.association().as_ptr(), table.as_mut_ptr(), capacity, 0, size_of::<RawGid>())
        };
        table.truncate(count.try_into().ok()?);
        Some(table.iter().filter_map(|entry| entry.on_port(port)).collect())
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
            memlock_limit(),
        )
    }
}
