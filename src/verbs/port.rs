//! Queries of a port: its state, speed, GID table and partition table.

use std::ffi::c_int;
use std::io;

use rdma_sys::{ibv_context, ibv_port_state};

use super::{Context, LinkLayer, check};

const GRH_REQUIRED: u8 = 1;
/// The bit of a partition key that tells a full member from a limited one.
const FULL_MEMBER: u16 = 0x8000;
const GID_TYPE_ROCE_V2: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub active: bool,
    pub state: &'static str,
    /// `None` for fabrics without reliable connections, such as EFA.
    pub link_layer: Option<LinkLayer>,
    /// The active MTU in bytes.
    pub mtu: u32,
    pub lid: u16,
    pub needs_grh: bool,
    pub max_message: u32,
    /// Mbit/s, from the link's width and lane speed.
    pub speed: u32,
    gid_table_len: usize,
    pkey_table_len: u16,
}

/// A configured entry of the GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub raw: [u8; 16],
    pub roce_v2: bool,
}

/// `ibv_port_attr` as of rdma-core 49, whatever headers the build machine has.
#[repr(C)]
#[derive(Default)]
pub(super) struct RawPort {
    state: u32,
    _max_mtu: u32,
    active_mtu: u32,
    gid_tbl_len: c_int,
    _port_cap_flags: u32,
    max_msg_sz: u32,
    _violation_counters: [u32; 2],
    pkey_tbl_len: u16,
    lid: u16,
    _sm_lid_to_init_type_reply: [u8; 7],
    active_width: u8,
    active_speed: u8,
    _phys_state: u8,
    link_layer: u8,
    flags: u8,
    _port_cap_flags2: u16,
    active_speed_ex: u32,
}

const _: () = {
    use std::mem::offset_of;
    assert!(offset_of!(RawPort, lid) == offset_of!(rdma_sys::ibv_port_attr, lid));
    assert!(offset_of!(RawPort, active_width) == offset_of!(rdma_sys::ibv_port_attr, active_width));
    assert!(offset_of!(RawPort, active_speed_ex) == 52);
};

/// `ibv_gid_entry`, which begins with an `ibv_gid`.
#[repr(C, align(8))]
#[derive(Clone, Default)]
pub(super) struct RawGid {
    gid: [u8; 16],
    index: u32,
    port: u32,
    kind: u32,
    _ifindex: u32,
}

type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut RawPort, usize) -> c_int;

impl Context {
    pub fn query_port(&self, port: u8) -> io::Result<Port> {
        let mut raw = RawPort::default();
        // SAFETY: the context is open, and `raw` is no smaller than what either call writes.
        check(unsafe {
            match self.extended_query_port() {
                Some(query) => query(self.raw.as_ptr(), port, &mut raw, size_of::<RawPort>()),
                None => (self.library.ibv_query_port)(self.raw.as_ptr(), port, &mut raw),
            }
        })?;
        let lane = if raw.active_speed_ex != 0 { raw.active_speed_ex } else { raw.active_speed.into() };
        let states = ["down", "down", "initialising", "armed", "active"];
        Ok(Port {
            active: raw.state == ibv_port_state::IBV_PORT_ACTIVE,
            state: states.get(raw.state as usize).unwrap_or(&"deferred"),
            link_layer: match raw.link_layer {
                1 => Some(LinkLayer::InfiniBand),
                2 => Some(LinkLayer::Ethernet),
                _ => None,
            },
            mtu: 128 << raw.active_mtu.clamp(1, 5),
            lid: raw.lid,
            needs_grh: raw.flags & GRH_REQUIRED != 0,
            max_message: raw.max_msg_sz,
            speed: link_speed(raw.active_width, lane),
            gid_table_len: raw.gid_tbl_len.try_into().unwrap_or(0),
            pkey_table_len: raw.pkey_tbl_len,
        })
    }

    /// An extended context is the last field of a `verbs_context`, right after that struct's size. The struct grows
    /// towards lower addresses, so each function keeps its distance from the context.
    fn extended_query_port(&self) -> Option<QueryPort> {
        use rdma_sys::verbs_context;
        use std::mem::offset_of;
        let context = self.raw.as_ptr();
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

    /// The driver's figure in Mbit/s, where it gives one. It covers all the members of a bond.
    pub fn effective_speed(&self, port: u8) -> Option<u32> {
        let query = self.library.ibv_query_port_speed?;
        let mut hundreds = 0;
        // SAFETY: the context is open.
        check(unsafe { query(self.raw.as_ptr(), port.into(), &mut hundreds) }).ok()?;
        hundreds.checked_mul(100)?.try_into().ok().filter(|speed| *speed > 0)
    }

    /// The entries that a QP can name, without the holes. An old libibverbs does not tell the RoCE version of an
    /// index, so `is_roce_v2` is asked instead.
    pub fn gids(&self, port: u8, state: &Port, is_roce_v2: impl Fn(u8) -> bool) -> Vec<Gid> {
        let one_by_one = (0..=u8::MAX).take(state.gid_table_len).filter_map(|index| {
            let mut entry = RawGid::default();
            // SAFETY: the context is open, and the entry begins with room for a GID.
            let code =
                unsafe { (self.library.ibv_query_gid)(self.raw.as_ptr(), port, index.into(), &mut entry) };
            (code == 0 && is_configured(&entry.gid)).then(|| Gid {
                index,
                raw: entry.gid,
                roce_v2: is_roce_v2(index),
            })
        });
        self.gids_at_once(port, state).unwrap_or_else(|| one_by_one.collect())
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

    /// False past the end of the partition table, and for an unused entry.
    pub(crate) fn has_pkey_at(&self, port: u8, index: u16) -> bool {
        self.pkey(port, index).is_ok_and(|pkey| pkey & !FULL_MEMBER != 0)
    }

    fn pkey(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut entry = 0;
        // SAFETY: the context is open, and the call writes one key.
        check(unsafe { (self.library.ibv_query_pkey)(self.raw.as_ptr(), port, index.into(), &mut entry) })?;
        Ok(u16::from_be(entry))
    }

    /// An old libibverbs or kernel opens a file in sysfs for each entry.
    pub fn reads_gids_from_files(&self, port: u8, state: &Port) -> bool {
        self.gids_at_once(port, state).is_none()
    }

    fn gids_at_once(&self, port: u8, state: &Port) -> Option<Vec<Gid>> {
        let query = self.library._ibv_query_gid_table?;
        // The kernel's interface gives a buffer's length in 16 bits.
        let room =
            (state.gid_table_len * usize::from(self.ports)).min(usize::from(u16::MAX) / size_of::<RawGid>());
        let mut table = vec![RawGid::default(); room];
        // SAFETY: the context is open, and the table has `room` entries of the size given.
        let count = unsafe { query(self.raw.as_ptr(), table.as_mut_ptr(), room, 0, size_of::<RawGid>()) };
        table.truncate(count.try_into().ok()?);
        let entries = table.iter().filter(|entry| entry.port == u32::from(port) && is_configured(&entry.gid));
        let gids = entries.filter_map(|entry| {
            Some(Gid {
                index: entry.index.try_into().ok()?,
                raw: entry.gid,
                roce_v2: entry.kind == GID_TYPE_ROCE_V2,
            })
        });
        Some(gids.collect())
    }
}

/// A hole reads as zeros, or as the bare link-local prefix.
fn is_configured(gid: &[u8; 16]) -> bool {
    !matches!(u128::from_be_bytes(*gid), 0 | 0xfe80_0000_0000_0000_0000_0000_0000_0000)
}

/// Both arguments are one-hot. A lane speed newer than the table counts as its fastest.
fn link_speed(width: u8, lane: u32) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const MBITS: [u32; 9] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    if width == 0 || lane == 0 {
        return 0;
    }
    let pick = |table: &[u32], bits: u32| table[(bits.trailing_zeros() as usize).min(table.len() - 1)];
    pick(&LANES, width.into()) * pick(&MBITS, lane)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_of_known_links() {
        let (x1, x4, x2) = (1, 2, 16);
        assert_eq!(link_speed(x1, 1), 2500, "SDR");
        assert_eq!(link_speed(x4, 16), 56_000, "FDR");
        assert_eq!(link_speed(x2, 64), 100_000, "HDR100");
        assert_eq!(link_speed(x4, 128), 400_000, "NDR");
        assert_eq!(link_speed(x4, 256), 800_000, "XDR");
        assert_eq!(link_speed(x4, 0), 0, "unknown");
    }
}
