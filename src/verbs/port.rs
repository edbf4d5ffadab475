//! A port's state and GIDs, as verbs reports them.

use std::ffi::c_int;

use rdma_sys::ibv_port_state;

use super::LinkLayer;

const GRH_REQUIRED: u8 = 1;
const GID_TYPE_ROCE_V2: u32 = 2;

/// The result of `ibv_query_port`.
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
    pub(super) gid_table_len: usize,
    pub(super) pkey_table_len: u16,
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
    pub gid: [u8; 16],
    index: u32,
    port: u32,
    kind: u32,
    _ifindex: u32,
}

impl From<RawPort> for Port {
    fn from(raw: RawPort) -> Self {
        let lane = if raw.active_speed_ex != 0 { raw.active_speed_ex } else { raw.active_speed.into() };
        let states = ["down", "down", "initialising", "armed", "active"];
        Self {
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
        }
    }
}

impl RawGid {
    /// An entry from `ibv_query_gid_table`, if it is a configured one of `port`.
    pub fn on_port(&self, port: u8) -> Option<Gid> {
        let gid =
            Gid { index: self.index.try_into().ok()?, raw: self.gid, roce_v2: self.kind == GID_TYPE_ROCE_V2 };
        (self.port == u32::from(port) && is_configured(&self.gid)).then_some(gid)
    }
}

/// Whether a GID entry is in use. A hole reads as zeros, or as the bare link-local prefix.
pub(super) fn is_configured(gid: &[u8; 16]) -> bool {
    !matches!(u128::from_be_bytes(*gid), 0 | 0xfe80_0000_0000_0000_0000_0000_0000_0000)
}

/// A link's speed in Mbit/s. Both arguments are one-hot, and a lane speed newer than the table counts as its fastest.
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
