//! The constants and small types of NCCL's network ABI on 64-bit Linux.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ops::RangeInclusive;
use std::ptr;

pub use crate::error::Code;

pub const VERSIONS: RangeInclusive<u32> = 6..=12;
pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
pub const PTR_DMABUF: c_int = 4;
/// The widest grouped receive that any table offers.
pub const MAX_RECVS: usize = 8;
pub const HANDLE_SIZE: usize = 128;
/// What an `int` output holds before the call, so that one left unwritten shows.
pub const JUNK_INT: c_int = 0x5a5a_5a5a;

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// A `void*` that only the plugin may look behind: a context, comm, memory handle or request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Raw(pub *mut c_void);

// SAFETY: the driver never dereferences it, and NCCL too passes these between threads.
unsafe impl Send for Raw {}
// SAFETY: as for `Send`.
unsafe impl Sync for Raw {}

impl Raw {
    pub const NULL: Self = Self(ptr::null_mut());
    /// What a pointer output holds before the call, so that one left unwritten shows.
    pub const JUNK: Self = Self(ptr::without_provenance_mut(0x5a5a_5a5a_5a5a_5a5a));
    /// In the request slot of `irecv`: the receive needs no completion.
    pub const OPTIONAL_COMPLETION: Self = Self(ptr::without_provenance_mut(1));

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }
}

/// What `listen` writes and `connect` reads. `connect` may keep state in it between retries.
pub type Handle = [u8; HANDLE_SIZE];

/// Positions in the table; each is 8 bytes wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Name,
    Init,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    RegMrDmaBuf,
    DeregMr,
    Isend,
    Irecv,
    Iflush,
    Test,
    CloseSend,
    CloseRecv,
    CloseListen,
    GetDeviceMr,
    IrecvConsumed,
    MakeVDevice,
    Finalize,
    SetNetAttr,
}

/// The size of `ncclNet_vN_t` in bytes.
pub const fn table_size(version: u32) -> usize {
    let last = match version {
        ..=6 => Slot::CloseListen,
        7 | 8 => Slot::IrecvConsumed,
        9 | 10 => Slot::MakeVDevice,
        _ => Slot::SetNetAttr,
    };
    (last as usize + 1) * size_of::<Raw>()
}

/// `ncclNetVDeviceProps`: 4 members up to v11, 8 in v12.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Members<const N: usize> {
    pub count: c_int,
    pub devices: [c_int; N],
}

impl<const N: usize> Members<N> {
    pub fn new(count: c_int, members: &[c_int]) -> Self {
        let mut devices = [JUNK_INT; N];
        devices[..members.len()].copy_from_slice(members);
        Self { count, devices }
    }
}

/// `ncclNetCommConfig`; -1 is an unset traffic class.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

impl Default for CommConfig {
    fn default() -> Self {
        Self { traffic_class: -1 }
    }
}

/// `ncclNetAttr`: four hints for sending, four for receiving, then operation, algorithm and protocol.
pub type NetAttr = [i32; 11];

const _: () = {
    assert!(table_size(6) == 136 && table_size(7) == 152 && table_size(8) == 152);
    assert!(table_size(9) == 160 && table_size(10) == 160);
    assert!(table_size(11) == 176 && table_size(12) == 176);
    assert!(Slot::Isend as usize == 10 && Slot::MakeVDevice as usize == 19);
    assert!(size_of::<Members<4>>() == 20 && size_of::<Members<8>>() == 36);
    assert!(size_of::<Code>() == 4 && size_of::<CommConfig>() == 4 && size_of::<NetAttr>() == 44);
};
