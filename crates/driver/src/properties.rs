//! `ncclNetProperties_vN_t`: each version's layout, and one form for all of them.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;

use crate::abi::{Code, Members, Raw};

/// A device's properties. A field that the table's version lacks is `None`, and so is a NULL string.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties {
    /// Empty if the table gave NULL.
    pub name: String,
    pub pci_path: Option<String>,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub device_type: Option<c_int>,
    pub device_version: Option<c_int>,
    pub reg_is_global: Option<c_int>,
    pub force_flush: Option<c_int>,
    pub members: Option<Vec<c_int>>,
    pub max_p2p_bytes: Option<usize>,
    pub max_coll_bytes: Option<usize>,
    pub max_multi_request_size: Option<c_int>,
    pub rail_id: Option<i16>,
    pub plane_id: Option<i16>,
}

/// `FLAGS` counts the `int`s that later versions put after `ptrSupport`; `Tail` is what they appended.
#[repr(C)]
struct Layout<const FLAGS: usize, Tail> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    /// `regIsGlobal`, then `forceFlush`.
    flags: [c_int; FLAGS],
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    tail: Tail,
}

#[repr(C)]
struct Offload {
    device_type: c_int,
    device_version: c_int,
}

#[repr(C)]
struct Fusion<const N: usize, const REQUESTS: usize, const IDS: usize> {
    offload: Offload,
    members: Members<N>,
    max_p2p_bytes: usize,
    max_coll_bytes: usize,
    max_multi_request_size: [c_int; REQUESTS],
    /// `railId`, then `planeId`.
    ids: [i16; IDS],
}

type V6 = Layout<0, ()>;
type V7 = Layout<0, Offload>;
type V8 = Layout<1, Offload>;
type V9 = Layout<2, Fusion<4, 0, 0>>;
type V11 = Layout<2, Fusion<4, 1, 0>>;
type V12 = Layout<2, Fusion<8, 1, 2>>;

macro_rules! assert_layout {
    ($layout:ty, $size:expr, $($($field:ident).+ = $offset:expr),+) => {
        const _: () = {
            assert!(size_of::<$layout>() == $size);
            $(assert!(offset_of!($layout, $($field).+) == $offset);)+
        };
    };
}

assert_layout! { V6, 48, pci_path = 8, guid = 16, ptr_support = 24, speed = 28, latency = 36, max_recvs = 44 }
assert_layout! { V7, 56, speed = 28, max_recvs = 44, tail.device_type = 48, tail.device_version = 52 }
assert_layout! { V8, 64, flags = 28, speed = 32, latency = 40, max_recvs = 48, tail.device_type = 52 }
assert_layout! { V9, 104, speed = 36, max_recvs = 52, tail = 56, tail.members = 64, tail.max_p2p_bytes = 88 }
assert_layout! { V11, 112, tail.members = 64, tail.max_coll_bytes = 96, tail.max_multi_request_size = 104 }
assert_layout! { V12, 128, tail.max_p2p_bytes = 104, tail.max_multi_request_size = 120, tail.ids = 124 }

trait Tail {
    fn add_to(&self, _: &mut Properties) {}
}

impl Tail for () {}

impl Tail for Offload {
    fn add_to(&self, properties: &mut Properties) {
        properties.device_type = Some(self.device_type);
        properties.device_version = Some(self.device_version);
    }
}

impl<const N: usize, const REQUESTS: usize, const IDS: usize> Tail for Fusion<N, REQUESTS, IDS> {
    fn add_to(&self, properties: &mut Properties) {
        self.offload.add_to(properties);
        let members = self.members.devices.iter().take(self.members.count as usize);
        properties.members = Some(members.copied().collect());
        properties.max_p2p_bytes = Some(self.max_p2p_bytes);
        properties.max_coll_bytes = Some(self.max_coll_bytes);
        properties.max_multi_request_size = self.max_multi_request_size.first().copied();
        properties.rail_id = self.ids.first().copied();
        properties.plane_id = self.ids.get(1).copied();
    }
}

/// Lets `fill` write the struct of `version`, which starts as junk, and decodes it.
///
/// # Safety
/// On success, `fill` must have left the two strings NULL, untouched or valid.
pub(crate) unsafe fn read(version: u32, fill: impl FnOnce(Raw) -> Code) -> Result<Properties, Code> {
    // SAFETY: passed on from the caller.
    unsafe {
        match version {
            6 => V6::read(fill),
            7 => V7::read(fill),
            8 => V8::read(fill),
            9 | 10 => V9::read(fill),
            11 => V11::read(fill),
            _ => V12::read(fill),
        }
    }
}

impl<const FLAGS: usize, T: Tail> Layout<FLAGS, T> {
    unsafe fn read(fill: impl FnOnce(Raw) -> Code) -> Result<Properties, Code> {
        let mut memory = [Raw::JUNK; 32];
        let code = fill(Raw(memory.as_mut_ptr().cast()));
        let beyond = &memory[size_of::<Self>() / size_of::<Raw>()..];
        assert!(beyond.iter().all(|&word| word == Raw::JUNK), "getProperties wrote beyond its struct");
        if code != Code::SUCCESS {
            return Err(code);
        }
        // SAFETY: the memory is large and aligned enough, and every bit pattern suits every field.
        let layout = unsafe { &*memory.as_ptr().cast::<Self>() };
        let text = |pointer: *const c_char| {
            assert_ne!(pointer.addr(), Raw::JUNK.0.addr(), "getProperties left a string unwritten");
            // SAFETY: the caller vouches for a string that is written and not NULL.
            (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
        };
        let mut properties = Properties {
            name: text(layout.name).unwrap_or_default(),
            pci_path: text(layout.pci_path),
            guid: layout.guid,
            ptr_support: layout.ptr_support,
            reg_is_global: layout.flags.first().copied(),
            force_flush: layout.flags.get(1).copied(),
            speed: layout.speed,
            port: layout.port,
            latency: layout.latency,
            max_comms: layout.max_comms,
            max_recvs: layout.max_recvs,
            ..Properties::default()
        };
        layout.tail.add_to(&mut properties);
        Ok(properties)
    }
}
