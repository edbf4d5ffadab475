//! Stands in for NCCL's profiler callback, which tables get from v10 on.

use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::abi::{Code, Raw};

pub const PARENT: Raw = Raw(without_provenance_mut(0x9a7e));
const START: c_int = 0;

pub(crate) type Callback = unsafe extern "C" fn(&mut usize, c_int, Raw, i64, *const c_void) -> Code;

static IS_OFFERED: AtomicBool = AtomicBool::new(false);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// What a verbs transport says about a request.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Details {
    pub kind: u8,
    _padding: [std::mem::MaybeUninit<u8>; 7],
    pub device: c_int,
    pub request: u64,
    pub opcode: c_int,
    pub qp: c_int,
    pub length: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub parent: Raw,
    pub plugin: i64,
    pub details: Details,
    /// The type of the last call about it, and how many there were after its start.
    pub last_call: (c_int, u32),
}

/// From now on tables get the callback and a parent event, as from NCCL, and not NULL, as from RCCL's tests.
pub fn offer() {
    IS_OFFERED.store(true, Relaxed);
}

/// Until this is called, the callback is that of an NCCL which has loaded no profiler.
pub fn record(on: bool) {
    IS_RECORDING.store(on, Relaxed);
}

pub fn events() -> MutexGuard<'static, Vec<Event>> {
    EVENTS.lock().unwrap()
}

pub(crate) fn callback() -> Option<Callback> {
    IS_OFFERED.load(Relaxed).then_some(call)
}

#[inline]
pub(crate) fn parent() -> Raw {
    if IS_OFFERED.load(Relaxed) { PARENT } else { Raw::NULL }
}

unsafe extern "C" fn call(
    event: &mut usize,
    kind: c_int,
    parent: Raw,
    plugin: i64,
    data: *const c_void,
) -> Code {
    if kind != START {
        let last_call = &mut events()[*event - 1].last_call;
        *last_call = (kind, last_call.1 + 1);
    } else if IS_RECORDING.load(Relaxed) {
        // SAFETY: a start comes with its details.
        let (details, mut events) = (unsafe { data.cast::<Details>().read() }, events());
        events.push(Event { parent, plugin, details, last_call: (START, 0) });
        *event = events.len();
    }
    Code::SUCCESS
}
