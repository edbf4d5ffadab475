//! The raw layer: one method per slot, the same for every version.
//!
//! A method returns the result code and whatever its outputs then hold. Outputs start as [`Raw::JUNK`] or
//! [`JUNK_INT`], except a comm, which NCCL keeps NULL until it is made.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use crate::abi::{
    Code, CommConfig, Handle, JUNK_INT, Logger, MAX_RECVS, Members, NetAttr, Raw, Slot, VERSIONS, table_size,
};
use crate::profiler::{self, Callback};
use crate::{Properties, properties};

/// Calls a slot as the C function that takes exactly these arguments.
macro_rules! call {
    ($table:expr, $slot:ident $(, $argument:expr => $type:ty)*) => {{
        let slot = $table.slot(Slot::$slot).expect(concat!("the table has no ", stringify!($slot)));
        // SAFETY: each use states the slot's signature in the table's version. A method that lets its
        // caller choose a pointer is unsafe itself.
        unsafe {
            std::mem::transmute::<Raw, unsafe extern "C" fn($($type),*) -> Code>(slot)($($argument),*)
        }
    }};
}

/// An `ncclNet_vN_t` in a library that is never unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    slots: &'static [Raw],
    version: u32,
}

/// Whether a table can go without reading or writing bad memory depends on the table: Keel checks what it is
/// given, NVIDIA's trusts it. So each unsafe method asks for pointers that are valid, or that this table rejects.
#[expect(clippy::missing_safety_doc, reason = "one contract covers all the methods")]
impl Table {
    /// `address` must be a table of `version` that stays for the life of the process.
    pub unsafe fn at(address: Raw, version: u32) -> Self {
        assert!(VERSIONS.contains(&version), "there is no ncclNet v{version}");
        let count = table_size(version) / size_of::<Raw>();
        // SAFETY: the caller vouches for the table, whose size follows from its version.
        Self { slots: unsafe { std::slice::from_raw_parts(address.0.cast(), count) }, version }
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn address(&self) -> Raw {
        Raw(self.slots.as_ptr().cast_mut().cast())
    }

    /// What a slot holds; `None` if it is NULL or the version lacks it.
    #[inline]
    pub fn slot(&self, slot: Slot) -> Option<Raw> {
        self.slots.get(slot as usize).copied().filter(|entry| !entry.is_null())
    }

    pub fn name(&self) -> &'static str {
        let name = self.slot(Slot::Name).expect("the table has no name");
        // SAFETY: the first slot is a static C string.
        unsafe { CStr::from_ptr(name.0.cast::<c_char>()) }.to_str().expect("the name is not UTF-8")
    }

    /// Gives the context, which is NULL before v11. Only v11 and later take `comm_id` and `config`.
    pub fn init(&self, comm_id: u64, mut config: Option<CommConfig>, logger: Option<Logger>) -> (Code, Raw) {
        let mut context = Raw::NULL;
        let code = match self.version {
            ..=9 => call!(self, Init, logger => Option<Logger>),
            10 => call!(self, Init, logger => Option<Logger>,
                profiler::callback() => Option<Callback>),
            _ => call!(self, Init, &mut context => &mut Raw, comm_id => u64,
                config.as_mut() => Option<&mut CommConfig>, logger => Option<Logger>,
                profiler::callback() => Option<Callback>),
        };
        (code, context)
    }

    pub fn devices(&self) -> (Code, c_int) {
        let mut count = JUNK_INT;
        (call!(self, Devices, &mut count => &mut c_int), count)
    }

    /// Panics if the table writes beyond the struct of its version.
    pub fn properties(&self, device: c_int) -> Result<Properties, Code> {
        let fill = |memory| call!(self, GetProperties, device => c_int, memory => Raw);
        // SAFETY: `getProperties` writes static strings.
        unsafe { properties::read(self.version, fill) }
    }

    pub unsafe fn listen(&self, context: Raw, device: c_int, handle: *mut Handle) -> (Code, Raw) {
        let mut comm = Raw::NULL;
        let code = match self.version {
            ..=10 => call!(self, Listen, device => c_int, handle => *mut Handle, &mut comm => &mut Raw),
            _ => call!(self, Listen, context => Raw, device => c_int, handle => *mut Handle,
                &mut comm => &mut Raw),
        };
        (code, comm)
    }

    /// Only v10 takes `config`. Panics if the table writes a device handle.
    pub unsafe fn connect(
        &self,
        context: Raw,
        device: c_int,
        mut config: Option<CommConfig>,
        handle: *mut Handle,
    ) -> (Code, Raw) {
        let (mut comm, mut offload) = (Raw::NULL, Raw::NULL);
        let code = match self.version {
            6 => call!(self, Connect, device => c_int, handle => *mut Handle, &mut comm => &mut Raw),
            7..=9 => call!(self, Connect, device => c_int, handle => *mut Handle, &mut comm => &mut Raw,
                &mut offload => &mut Raw),
            10 => call!(self, Connect, device => c_int, config.as_mut() => Option<&mut CommConfig>,
                handle => *mut Handle, &mut comm => &mut Raw, &mut offload => &mut Raw),
            _ => call!(self, Connect, context => Raw, device => c_int, handle => *mut Handle,
                &mut comm => &mut Raw, &mut offload => &mut Raw),
        };
        assert!(offload.is_null(), "connect wrote a device handle");
        (code, comm)
    }

    /// Passes NULL for the device handle, as NCCL's loopback paths do.
    pub unsafe fn accept(&self, listener: Raw) -> (Code, Raw) {
        let mut comm = Raw::NULL;
        let code = match self.version {
            6 => call!(self, Accept, listener => Raw, &mut comm => &mut Raw),
            _ => call!(self, Accept, listener => Raw, &mut comm => &mut Raw, Raw::NULL => Raw),
        };
        (code, comm)
    }

    pub unsafe fn reg_mr(&self, comm: Raw, data: *mut u8, size: usize, kind: c_int) -> (Code, Raw) {
        let mut handle = Raw::JUNK;
        let code = match self.version {
            ..=7 => call!(self, RegMr, comm => Raw, data => *mut u8, size as c_int => c_int, kind => c_int,
                &mut handle => &mut Raw),
            _ => call!(self, RegMr, comm => Raw, data => *mut u8, size => usize, kind => c_int,
                &mut handle => &mut Raw),
        };
        (code, handle)
    }

    pub unsafe fn reg_mr_dma_buf(
        &self,
        comm: Raw,
        data: *mut u8,
        size: usize,
        kind: c_int,
        offset: u64,
        fd: c_int,
    ) -> (Code, Raw) {
        let mut handle = Raw::JUNK;
        let code = call!(self, RegMrDmaBuf, comm => Raw, data => *mut u8, size => usize, kind => c_int,
            offset => u64, fd => c_int, &mut handle => &mut Raw);
        (code, handle)
    }

    pub unsafe fn dereg_mr(&self, comm: Raw, handle: Raw) -> Code {
        call!(self, DeregMr, comm => Raw, handle => Raw)
    }

    #[inline]
    pub unsafe fn isend(
        &self,
        comm: Raw,
        data: *mut u8,
        size: usize,
        tag: c_int,
        handle: Raw,
    ) -> (Code, Raw) {
        let mut request = Raw::JUNK;
        let code = match self.version {
            ..=8 => call!(self, Isend, comm => Raw, data => *mut u8, size as c_int => c_int, tag => c_int,
                handle => Raw, &mut request => &mut Raw),
            9 => call!(self, Isend, comm => Raw, data => *mut u8, size => usize, tag => c_int, handle => Raw,
                &mut request => &mut Raw),
            _ => call!(self, Isend, comm => Raw, data => *mut u8, size => usize, tag => c_int, handle => Raw,
                profiler::parent() => Raw, &mut request => &mut Raw),
        };
        (code, request)
    }

    /// Posts `count` buffers, which need not be the length of the arrays. `request` is what the request slot
    /// holds on entry: [`Raw::JUNK`] or [`Raw::OPTIONAL_COMPLETION`].
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "they are the C function's")]
    pub unsafe fn irecv(
        &self,
        comm: Raw,
        count: c_int,
        data: &[*mut u8],
        sizes: &[usize],
        tags: &[c_int],
        handles: &[Raw],
        mut request: Raw,
    ) -> (Code, Raw) {
        let (data, tags, handles) = (data.as_ptr(), tags.as_ptr(), handles.as_ptr());
        let code = match self.version {
            ..=8 => call!(self, Irecv, comm => Raw, count => c_int, data => *const *mut u8,
                narrow(sizes).as_ptr() => *const c_int, tags => *const c_int, handles => *const Raw,
                &mut request => &mut Raw),
            9 => call!(self, Irecv, comm => Raw, count => c_int, data => *const *mut u8,
                sizes.as_ptr() => *const usize, tags => *const c_int, handles => *const Raw,
                &mut request => &mut Raw),
            _ => call!(self, Irecv, comm => Raw, count => c_int, data => *const *mut u8,
                sizes.as_ptr() => *const usize, tags => *const c_int, handles => *const Raw,
                [profiler::parent(); 2 * MAX_RECVS].as_ptr() => *const Raw, &mut request => &mut Raw),
        };
        (code, request)
    }

    pub unsafe fn iflush(
        &self,
        comm: Raw,
        count: c_int,
        data: &[*mut u8],
        sizes: &[usize],
        handles: &[Raw],
    ) -> (Code, Raw) {
        let mut request = Raw::JUNK;
        let code = call!(self, Iflush, comm => Raw, count => c_int, data.as_ptr() => *const *mut u8,
            narrow(sizes).as_ptr() => *const c_int, handles.as_ptr() => *const Raw, &mut request => &mut Raw);
        (code, request)
    }

    /// Gives `done`. Without `sizes` the table is passed NULL.
    #[inline]
    pub unsafe fn test(&self, request: Raw, sizes: Option<&mut [c_int; MAX_RECVS]>) -> (Code, c_int) {
        let mut done = JUNK_INT;
        let sizes = sizes.map_or(ptr::null_mut(), |sizes| sizes.as_mut_ptr());
        (call!(self, Test, request => Raw, &mut done => &mut c_int, sizes => *mut c_int), done)
    }

    pub unsafe fn close_send(&self, comm: Raw) -> Code {
        call!(self, CloseSend, comm => Raw)
    }

    pub unsafe fn close_recv(&self, comm: Raw) -> Code {
        call!(self, CloseRecv, comm => Raw)
    }

    pub unsafe fn close_listen(&self, comm: Raw) -> Code {
        call!(self, CloseListen, comm => Raw)
    }

    /// Gives the new device. `count` need not be the length of `members`.
    pub unsafe fn make_vdevice(&self, count: c_int, members: &[c_int]) -> (Code, c_int) {
        let mut device = JUNK_INT;
        let code = match self.version {
            ..=11 => call!(self, MakeVDevice, &mut device => &mut c_int,
                &mut Members::new(count, members) => &mut Members<4>),
            _ => call!(self, MakeVDevice, &mut device => &mut c_int,
                &mut Members::new(count, members) => &mut Members<8>),
        };
        (code, device)
    }

    /// Before v11 there is nothing to call, and this succeeds.
    pub unsafe fn finalize(&self, context: Raw) -> Code {
        if self.version < 11 { Code::SUCCESS } else { call!(self, Finalize, context => Raw) }
    }

    pub unsafe fn set_net_attr(&self, context: Raw, mut attributes: NetAttr) -> Code {
        call!(self, SetNetAttr, context => Raw, &mut attributes => &mut NetAttr)
    }
}

/// Sizes as `int`s, with room for a group that is too wide.
#[inline]
fn narrow(sizes: &[usize]) -> [c_int; 2 * MAX_RECVS] {
    let mut narrowed = [JUNK_INT; 2 * MAX_RECVS];
    narrowed.iter_mut().zip(sizes).for_each(|(to, &from)| *to = from as c_int);
    narrowed
}
