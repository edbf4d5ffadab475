//! The tables' functions outside the data path. A suffix names the first version with that signature.
//!
//! # Safety
//! As NCCL calls them: each pointer that is not a handle is null, or valid for what its slot says it holds.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::guard::{Size, guard, handle, produce, required};
use super::nccl::{self, ncclDebugLogger_t, ncclNetCommConfig_t, ncclProfilerCallback_t, ncclResult_t};
use super::properties::{Members, Properties};
use super::{logger, profiler, release};
use crate::device::MemoryKind;
use crate::error::{Result, error};
use crate::plugin::{HANDLE_LEN, RegMrArgs, connections, lifecycle, report};
use crate::transfer::Role;

type Out = *mut *mut c_void;
/// The argument for device offload. Keel offloads nothing, and RCCL may pass something else here, so it is never
/// touched.
type DeviceHandleOut = *mut *mut nccl::ncclNetDeviceHandle_t;

pub extern "C" fn init_v6<const TABLE: u32>(logger: ncclDebugLogger_t) -> ncclResult_t {
    guard(|| {
        begin_init(logger, TABLE);
        lifecycle::init(release::conventions())
    })
}

pub extern "C" fn init_v10(logger: ncclDebugLogger_t, profiler: ncclProfilerCallback_t) -> ncclResult_t {
    profiler::install(profiler);
    guard(|| {
        begin_init(logger, 10);
        report::note_errors_are_dropped();
        lifecycle::init(release::conventions())
    })
}

pub unsafe extern "C" fn init_v11<const TABLE: u32>(
    context: Out,
    _communicator: u64,
    config: *mut ncclNetCommConfig_t,
    logger: ncclDebugLogger_t,
    profiler: ncclProfilerCallback_t,
) -> ncclResult_t {
    profiler::install(profiler);
    // SAFETY: the module's contract.
    unsafe {
        produce(context, "ctx", || {
            begin_init(logger, TABLE);
            lifecycle::init_context(traffic_class(config), release::conventions())
        })
    }
}

/// `init` for v11, whose releases are exactly those that forget their plugin's name.
pub unsafe extern "C" fn init_v11_with_alias(
    context: Out,
    communicator: u64,
    config: *mut ncclNetCommConfig_t,
    logger: ncclDebugLogger_t,
    profiler: ncclProfilerCallback_t,
) -> ncclResult_t {
    // SAFETY: the same contract.
    let result = unsafe { init_v11::<11>(context, communicator, config, logger, profiler) };
    if result == nccl::ncclSuccess {
        guard(|| {
            crate::sys::alias::answer_to_default_name();
            Ok(())
        });
    }
    result
}

/// What every `init` begins with. The logger also tells which release is calling.
fn begin_init(logger: ncclDebugLogger_t, table: u32) {
    logger::install(logger);
    release::detect(logger, table);
}

/// The communicator's traffic class: its low byte, as NCCL's own transport takes it.
unsafe fn traffic_class(config: *const ncclNetCommConfig_t) -> Option<u8> {
    // SAFETY: the module's contract.
    let class = unsafe { config.as_ref() }?.trafficClass;
    (class >= 0).then_some(class as u8)
}

pub extern "C" fn finalize(context: *mut c_void) -> ncclResult_t {
    guard(|| lifecycle::finalize(handle(context)))
}

/// Ignores the hints, since Keel sizes nothing by them.
pub extern "C" fn set_net_attr(_context: *mut c_void, _hints: *mut nccl::ncclNetAttr_t) -> ncclResult_t {
    nccl::ncclSuccess
}

/// What a table's device numbers stand for.
pub trait Numbering {
    fn count() -> Result<usize>;
    fn device(number: c_int) -> Result<c_int>;
}

/// Each port, and then the fusions that NCCL has asked for.
pub struct Ports;

/// A dual-port card is one device. NCCL's own transport listed them so in the releases of v8, which cannot ask for a
/// fusion.
pub struct Cards;

impl Numbering for Ports {
    fn count() -> Result<usize> {
        lifecycle::device_count()
    }

    fn device(number: c_int) -> Result<c_int> {
        Ok(number)
    }
}

impl Numbering for Cards {
    fn count() -> Result<usize> {
        lifecycle::card_count(release::mixed_cards())
    }

    fn device(number: c_int) -> Result<c_int> {
        lifecycle::device_of_card(number, release::mixed_cards())
    }
}

pub unsafe extern "C" fn devices<N: Numbering>(count: *mut c_int) -> ncclResult_t {
    guard(|| {
        let (out, count) = (required(count, "ndev")?, N::count());
        // SAFETY: the module's contract.
        unsafe { out.write(*count.as_ref().unwrap_or(&0) as c_int) };
        count.map(drop)
    })
}

pub unsafe extern "C" fn get_properties<N: Numbering, P: Properties>(
    dev: c_int,
    properties: *mut P,
) -> ncclResult_t {
    guard(|| {
        let (out, device) = (required(properties, "props")?, lifecycle::device(N::device(dev)?)?);
        // SAFETY: the module's contract.
        unsafe { out.write(P::of(&device)) };
        Ok(())
    })
}

pub unsafe extern "C" fn make_v_device<M: Members>(dev: *mut c_int, members: *mut M) -> ncclResult_t {
    guard(|| {
        let (out, members) = (required(dev, "d")?, required(members, "props")?);
        // SAFETY: the module's contract.
        let (count, slots) = unsafe { members.as_ref() }.parts();
        let bad_count =
            || error!(InvalidUsage, "cannot fuse {count} devices: this table takes 1 to {}", slots.len());
        let members = slots.get(..count.widen()).ok_or_else(bad_count)?;
        if release::fuses_only_on_pci() {
            lifecycle::check_fusion_on_pci(members)?;
        }
        let fused = lifecycle::fuse(members, release::across_numa())?;
        // SAFETY: the module's contract.
        unsafe { out.write(fused as c_int) };
        Ok(())
    })
}

pub unsafe extern "C" fn listen_v6<N: Numbering>(
    dev: c_int,
    bytes: *mut c_void,
    listener: Out,
) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { listen_v11::<N>(null_mut(), dev, bytes, listener) }
}

pub unsafe extern "C" fn listen_v11<N: Numbering>(
    context: *mut c_void,
    dev: c_int,
    bytes: *mut c_void,
    listener: Out,
) -> ncclResult_t {
    // SAFETY: the module's contract. An array of bytes needs no alignment.
    unsafe {
        produce(listener, "listenComm", || {
            let out = required(bytes.cast::<[u8; HANDLE_LEN]>(), "handle")?;
            let (listener, connect_handle) = connections::listen(handle(context), N::device(dev)?)?;
            out.write(connect_handle);
            Ok(listener)
        })
    }
}

unsafe fn connect<N: Numbering>(
    context: *mut c_void,
    dev: c_int,
    config: *const ncclNetCommConfig_t,
    bytes: *mut c_void,
    comm: Out,
) -> ncclResult_t {
    // SAFETY: the module's contract. An array of bytes needs no alignment.
    unsafe {
        produce(comm, "sendComm", || {
            let connect_handle = required(bytes.cast::<[u8; HANDLE_LEN]>(), "handle")?.read();
            connections::connect(handle(context), N::device(dev)?, traffic_class(config), &connect_handle)
        })
    }
}

pub unsafe extern "C" fn connect_v6<N: Numbering>(dev: c_int, bytes: *mut c_void, comm: Out) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { connect::<N>(null_mut(), dev, null_mut(), bytes, comm) }
}

pub unsafe extern "C" fn connect_v7<N: Numbering>(
    dev: c_int,
    bytes: *mut c_void,
    comm: Out,
    _: DeviceHandleOut,
) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { connect_v6::<N>(dev, bytes, comm) }
}

pub unsafe extern "C" fn connect_v10(
    dev: c_int,
    config: *mut ncclNetCommConfig_t,
    bytes: *mut c_void,
    comm: Out,
    _: DeviceHandleOut,
) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { connect::<Ports>(null_mut(), dev, config, bytes, comm) }
}

pub unsafe extern "C" fn connect_v11(
    context: *mut c_void,
    dev: c_int,
    bytes: *mut c_void,
    comm: Out,
    _: DeviceHandleOut,
) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { connect::<Ports>(context, dev, null_mut(), bytes, comm) }
}

pub unsafe extern "C" fn accept_v6(listener: *mut c_void, comm: Out) -> ncclResult_t {
    // SAFETY: the module's contract.
    unsafe { produce(comm, "recvComm", || connections::accept(handle(listener))) }
}

pub unsafe extern "C" fn accept_v7(listener: *mut c_void, comm: Out, _: DeviceHandleOut) -> ncclResult_t {
    // SAFETY: the same contract.
    unsafe { accept_v6(listener, comm) }
}

pub unsafe extern "C" fn reg_mr<S: Size>(
    comm: *mut c_void,
    data: *mut c_void,
    size: S,
    kind: c_int,
    memory: Out,
) -> ncclResult_t {
    // SAFETY: the same contract. NCCL's own transport also reads a descriptor of -1 as none.
    unsafe { reg_mr_dma_buf(comm, data, size.widen(), kind, 0, -1, memory) }
}

pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: *mut c_void,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    memory: Out,
) -> ncclResult_t {
    let register = || {
        let kind = match kind as u32 {
            nccl::NCCL_PTR_HOST => MemoryKind::Host,
            nccl::NCCL_PTR_CUDA | nccl::NCCL_PTR_DMABUF => MemoryKind::Gpu,
            _ => return Err(error!(InvalidArgument, "memory type {kind} is neither host (1) nor GPU (2)")),
        };
        let dma_buf = (fd != -1).then_some((fd, offset));
        connections::register(
            handle(comm),
            RegMrArgs { address: data.expose_provenance(), len, kind, dma_buf },
        )
    };
    // SAFETY: the module's contract.
    unsafe { produce(memory, "mhandle", register) }
}

pub extern "C" fn dereg_mr(comm: *mut c_void, memory: *mut c_void) -> ncclResult_t {
    guard(|| connections::deregister(handle(comm), handle(memory)))
}

pub extern "C" fn close_send(comm: *mut c_void) -> ncclResult_t {
    guard(|| connections::close(handle(comm), Role::Sender))
}

pub extern "C" fn close_recv(comm: *mut c_void) -> ncclResult_t {
    guard(|| connections::close(handle(comm), Role::Receiver))
}

pub extern "C" fn close_listen(listener: *mut c_void) -> ncclResult_t {
    guard(|| connections::close_listener(handle(listener)))
}
