//! Devices, their contexts, and what they report.

use std::ffi::c_char;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use libc::{EACCES, EBUSY, EINVAL, EIO, ENOMEM, EPERM};
use rdma_sys::{ibv_context, ibv_device, ibv_device_attr, ibv_port_attr, ibv_port_state, verbs_context};
use softverbs_control::shared::{Costs, GID_TABLE_LEN};
use softverbs_control::{Device, Gid, LinkLayer, Port, Presence, ResetState, Speed, Verb};

use crate::events::Events;
use crate::node::Node;
use crate::node::process::Process;
use crate::node::reset::Association;
use crate::{CStruct, Result, Zeroed, lock, require};

pub const MAX_SGE: usize = 4;
pub const MAX_READS_IN_FLIGHT: u8 = 16;
/// A locally administered identifier.
pub const VENDOR_ID: u32 = 0x02_005e;

#[repr(C)]
pub struct Nic {
    pub raw: CStruct<ibv_device>,
    pub node: &'static Node,
    pub spec: &'static Device,
    pub port_ids: Range<usize>,
    costs: &'static Costs,
    /// The name in `raw`.
    listed_name: Mutex<String>,
    pub pds: Users,
    pub mrs: Users,
    pub cqs: Users,
    pub qps: Users,
    pub bytes_written: AtomicU64,
}

#[repr(C)]
pub struct Context {
    raw: CStruct<verbs_context>,
    pub nic: &'static Nic,
    pub association: Association,
    pub events: Events,
    pub events_before_open: u32,
    pub users: Users,
}

/// A count of the objects that hang on another.
#[derive(Default)]
pub struct Users(AtomicU32);

impl Users {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn remove(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }

    pub fn require_below(&self, limit: u32) -> Result<()> {
        require(self.count() < limit, ENOMEM)
    }

    pub fn require_none(&self) -> Result<()> {
        require(self.count() == 0, EBUSY)
    }
}

impl Nic {
    pub fn new(node: &'static Node, index: usize) -> Self {
        let devices = &node.dir.topology.devices;
        let spec = &devices[index];
        let first_port: usize = devices[..index].iter().map(|device| device.ports.len()).sum();
        let sysfs = node.dir.sysfs().display().to_string();
        let mut raw = ibv_device { node_type: rdma_sys::ibv_node_type::IBV_NODE_CA, ..Zeroed::zeroed() };
        fill(&mut raw.dev_name, &format!("uverbs{index}"));
        fill(&mut raw.dev_path, &format!("{sysfs}/class/infiniband_verbs/uverbs{index}"));
        Self {
            raw: CStruct::new(raw),
            node,
            spec,
            port_ids: first_port..first_port + spec.ports.len(),
            costs: &node.shared().ports[first_port].costs,
            listed_name: Mutex::default(),
            pds: Users::default(),
            mrs: Users::default(),
            cqs: Users::default(),
            qps: Users::default(),
            bytes_written: AtomicU64::new(0),
        }
    }

    /// Its entry in a list of devices, under its present name. `None` if it is not listed.
    pub fn list(&self) -> Option<*mut ibv_device> {
        if self.spec.presence == Presence::Unlisted || self.reset_state().is_absent.load(Relaxed) {
            return None;
        }
        let (name, mut listed) = (self.reset_state().name(self.spec), lock(&self.listed_name));
        if *listed != name {
            // SAFETY: these fields are written only under the lock. A name only grows, so they stay terminated.
            let raw = unsafe { &mut *self.raw.get() };
            fill(&mut raw.name, &name);
            fill(
                &mut raw.ibdev_path,
                &format!("{}/class/infiniband/{name}", self.node.dir.sysfs().display()),
            );
            *listed = name;
        }
        Some(self.raw.get())
    }

    fn reset_state(&self) -> &'static ResetState {
        &self.node.shared().ports[self.port_ids.start].reset
    }

    /// Begins a verb: counts it, applies its cost and faults, and keeps a forked child off its parent's objects.
    #[inline]
    pub fn call(&self, verb: Verb) -> Result<()> {
        self.call_pinning(verb, 0)
    }

    /// As [`Self::call_alive`], with the cost of registering `len` bytes.
    pub fn call_to_register(&self, verb: Verb, len: u64) -> Result<()> {
        self.call_pinning(verb, len)?;
        self.require_alive()
    }

    #[inline]
    fn call_pinning(&self, verb: Verb, len: u64) -> Result<()> {
        let process = Process::get();
        process.faults.call(verb, &self.spec.name, || self.costs.of(verb, len))?;
        require(std::ptr::eq(process, self.node.process), EPERM)
    }

    /// As [`Self::call`], for the verbs that a dead device refuses.
    pub fn call_alive(&self, verb: Verb) -> Result<()> {
        self.call(verb)?;
        self.require_alive()
    }

    pub fn require_alive(&self) -> Result<()> {
        require(!self.node.shared().ports[self.port_ids.start].fatal.load(Relaxed), EIO)
    }

    pub fn port_id(&self, number: u32) -> Result<usize> {
        self.port_ids.clone().nth((number as usize).wrapping_sub(1)).ok_or(EINVAL)
    }

    pub fn port(&self, number: u32) -> Result<&'static Port> {
        Ok(self.node.ports[self.port_id(number)?])
    }

    /// `None` is a hole.
    pub fn gid(&self, port: u32, index: u32) -> Result<Option<Gid>> {
        require((index as usize) < GID_TABLE_LEN, EINVAL)?;
        Ok(self.node.shared().ports[self.port_id(port)?].gid(index as usize))
    }

    pub fn attributes(&self) -> ibv_device_attr {
        let spec = self.spec;
        let guid = (u64::from(VENDOR_ID) << 40 | (self.port_ids.start as u64 + 1)).to_be();
        let mut attributes = ibv_device_attr {
            node_guid: guid,
            sys_image_guid: spec.sys_image_guid.map_or(guid, u64::to_be),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: VENDOR_ID,
            max_qp: spec.max_qp as i32,
            max_qp_wr: spec.max_qp_wr as i32,
            max_sge: MAX_SGE as i32,
            max_sge_rd: MAX_SGE as i32,
            max_cq: spec.max_cq as i32,
            max_cqe: spec.max_cqe as i32,
            max_mr: spec.max_mr as i32,
            max_pd: i32::MAX,
            max_qp_rd_atom: MAX_READS_IN_FLIGHT.into(),
            max_qp_init_rd_atom: MAX_READS_IN_FLIGHT.into(),
            max_pkeys: spec.ports[0].pkeys.len() as u16,
            phys_port_cnt: spec.ports.len() as u8,
            ..Zeroed::zeroed()
        };
        fill(&mut attributes.fw_ver, "softverbs");
        attributes
    }

    /// The attributes, and `active_speed_ex`.
    pub fn port_attributes(&self, number: u8) -> Result<(ibv_port_attr, u32)> {
        const POLLING: u8 = 2;
        const LINK_UP: u8 = 5;
        const GRH_REQUIRED: u8 = 1;
        let id = self.port_id(number.into())?;
        let port = self.node.ports[id];
        let active = self.node.shared().ports[id].is_active();
        let infiniband = port.link_layer == LinkLayer::InfiniBand;
        let attributes = ibv_port_attr {
            state: if active { ibv_port_state::IBV_PORT_ACTIVE } else { ibv_port_state::IBV_PORT_DOWN },
            phys_state: if active { LINK_UP } else { POLLING },
            max_mtu: rdma_sys::ibv_mtu::IBV_MTU_4096,
            active_mtu: port.mtu.ilog2() - 7,
            gid_tbl_len: GID_TABLE_LEN as i32,
            max_msg_sz: self.spec.max_msg_sz,
            pkey_tbl_len: port.pkeys.len() as u16,
            lid: if infiniband { id as u16 + 1 } else { 0 },
            active_width: 1
                << [1, 4, 8, 12, 2].iter().position(|&lanes| lanes == port.lanes).ok_or(EINVAL)?,
            // The old field has no room for XDR.
            active_speed: (port.speed as u32).min(Speed::Ndr as u32) as u8,
            link_layer: port.link_layer as u8,
            flags: if infiniband { 0 } else { GRH_REQUIRED },
            ..Zeroed::zeroed()
        };
        Ok((attributes, if port.speed == Speed::Xdr { Speed::Xdr as u32 } else { 0 }))
    }
}

impl Context {
    /// `install_operations` fills in the context's table of functions, with or without the extended ones.
    pub fn open(
        nic: &'static Nic,
        install_operations: fn(&mut verbs_context, bool),
    ) -> Result<*mut ibv_context> {
        nic.call_alive(Verb::OpenDevice)?;
        require(nic.spec.presence == Presence::Usable, EACCES)?;
        let association = Association::new(nic.reset_state())?;
        let events = Events::new()?;
        let mut raw = verbs_context { sz: size_of::<verbs_context>(), ..Zeroed::zeroed() };
        raw.context.device = nic.raw.get();
        raw.context.cmd_fd = -1;
        raw.context.async_fd = events.fd();
        raw.context.num_comp_vectors = 1;
        install_operations(&mut raw, nic.spec.extended_context);
        let events_before_open = nic.node.shared().event_count();
        let context = Arc::new(Self {
            raw: CStruct::new(raw),
            nic,
            association,
            events,
            events_before_open,
            users: Users::default(),
        });
        lock(&nic.node.objects).contexts.push(context.clone());
        Ok(context.pointer())
    }

    pub fn close(self: Arc<Self>) -> Result<()> {
        self.nic.call(Verb::CloseDevice)?;
        if self.association.is_lost() {
            self.association.close();
        }
        self.users.require_none()?;
        lock(&self.nic.node.objects).contexts.retain(|context| !Arc::ptr_eq(context, &self));
        Ok(())
    }

    pub fn pointer(&self) -> *mut ibv_context {
        self.raw.get().wrapping_byte_add(std::mem::offset_of!(verbs_context, context)).cast()
    }
}

/// Copies text into a zeroed C string.
fn fill(field: &mut [c_char], text: &str) {
    let room = field.len() - 1;
    field[..room].iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
}
