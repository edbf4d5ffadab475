//! The CUDA runtime.

use std::ffi::{c_char, c_int};

use super::*;
use crate::kernel::{self, Launch};
use crate::memory::{self, Allocation, IpcHandle};
use crate::stream::{Event, StreamHandle};

const CUDA_VERSION: c_int = 12040;
const MULTIPROCESSORS: c_int = 108;
pub(super) const MEMORY_BYTES: usize = 80 << 30;

/// The value of a `cudaDeviceAttr`, which the driver numbers alike.
pub(super) fn attribute(which: c_int) -> c_int {
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const MAX_SHARED_MEMORY: c_int = 97;
    const VIRTUAL_MEMORY: c_int = 102;
    const RDMA_INTO_VIRTUAL_MEMORY: c_int = 110;
    const GPU_DIRECT_RDMA: c_int = 116;
    const DMA_BUF: c_int = 124;
    match which {
        MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
        CAPABILITY_MAJOR => SETTINGS.compute_capability / 10,
        CAPABILITY_MINOR => SETTINGS.compute_capability % 10,
        MAX_SHARED_MEMORY => 227 << 10,
        VIRTUAL_MEMORY | RDMA_INTO_VIRTUAL_MEMORY => 1,
        GPU_DIRECT_RDMA => SETTINGS.gpu_direct.into(),
        DMA_BUF => SETTINGS.dma_buf.into(),
        _ => 0,
    }
}
pub(super) const CAPABILITY_MAJOR: c_int = 75;
pub(super) const CAPABILITY_MINOR: c_int = 76;

/// A `cudaMemoryType`, which the driver numbers alike.
pub(super) fn memory_type(address: usize) -> c_int {
    const HOST: c_int = 1;
    const DEVICE: c_int = 2;
    if memory::find(address).is_some_and(|allocation| allocation.file().is_some()) { DEVICE } else { HOST }
}

/// `cudaPointerAttributes`, and the start of `hipPointerAttribute_t`.
#[repr(C)]
pub(super) struct PointerAttributes {
    pub kind: c_int,
    pub device: c_int,
    pub on_device: usize,
    pub on_host: usize,
}

/// The start of `cudaLaunchConfig_t`.
#[repr(C)]
pub(super) struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: usize,
    stream: StreamHandle,
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cudaGetErrorString() -> *const c_char {
    ERROR_TEXT.as_ptr()
}

// Devices.
no_effect!(cudaGetLastError, cudaDeviceSetLimit, cudaDeviceEnablePeerAccess);
export! {
    fn cudaDriverGetVersion(out: Out<c_int>) { out.write(CUDA_VERSION) }
    fn cudaRuntimeGetVersion(out: Out<c_int>) { out.write(CUDA_VERSION) }
    fn cudaGetDeviceCount(out: Out<c_int>) { out.write(SETTINGS.gpus.len() as c_int) }
    fn cudaGetDevice(out: Out<c_int>) { out.write(CURRENT_GPU.get()) }
    fn cudaDeviceCanAccessPeer(out: Out<c_int>) { out.write(1) }
    fn cudaDeviceGetAttribute(out: Out<c_int>, which: c_int) { out.write(attribute(which)) }
    fn cudaDeviceGetByPCIBusId(out: Out<c_int>, bus_id: Text) { out.write(bus_id.as_gpu().ok_or(INVALID_VALUE)?) }

    fn cudaSetDevice(gpu: c_int) {
        require((gpu as usize) < SETTINGS.gpus.len(), INVALID_VALUE)?;
        CURRENT_GPU.set(gpu)
    }

    fn cudaDeviceGetPCIBusId(out: Out<[u8; 13]>, room: c_int, gpu: c_int) {
        require(room >= 13, INVALID_VALUE)?;
        write_struct(out, &[(0, SETTINGS.gpus.get(gpu as usize).ok_or(INVALID_VALUE)?.as_bytes())])
    }

    /// Sets the name, the memory, the compute capability and the number of multiprocessors.
    fn cudaGetDeviceProperties_v2(out: Out<[u8; 1032]>) {
        write_struct(out, &[
            (0, b"stand-in"),
            (288, &MEMORY_BYTES.to_ne_bytes()),
            (360, &attribute(CAPABILITY_MAJOR).to_ne_bytes()),
            (364, &attribute(CAPABILITY_MINOR).to_ne_bytes()),
            (388, &MULTIPROCESSORS.to_ne_bytes()),
        ])
    }

    /// NCCL asks for many functions that it never calls, and can do without others.
    fn cudaGetDriverEntryPoint(name: Text, out: Out<usize>, _: u64, status: Option<Out<c_int>>) {
        extern "C" fn not_supported() -> c_int {
            NOT_SUPPORTED.0
        }
        out.write(function(name.as_c_str()).unwrap_or(not_supported as *const () as usize));
        if let Some(status) = status {
            status.write(0);
        }
    }

    fn cudaGetDriverEntryPointByVersion(name: Text, out: Out<usize>, _: c_int, flags: u64, status: Option<Out<c_int>>) {
        cudaGetDriverEntryPoint(name, out, flags, status)
    }
}

// Memory. Copies ignore their stream: NCCL copies only to memory that no queued kernel reads.
no_effect!(cudaHostRegister, cudaHostUnregister, cudaMemPoolSetAttribute, cudaMemPoolDestroy);
export! {
    fn cudaMalloc(out: Out<usize>, size: usize) { out.write(memory::map(Allocation::device(size)?)) }
    fn cudaMallocAsync(out: Out<usize>, size: usize) { out.write(memory::map(Allocation::device(size)?)) }
    fn cudaMallocFromPoolAsync(out: Out<usize>, size: usize) { out.write(memory::map(Allocation::device(size)?)) }
    fn cudaHostAlloc(out: Out<usize>, size: usize) { out.write(memory::map(Allocation::host(size)?)) }
    fn cudaHostGetDevicePointer(out: Out<usize>, address: usize) { out.write(address) }
    fn cudaMemPoolCreate(out: Out<usize>) { out.write(1) }
    fn cudaFree(address: usize) { memory::unmap(address) }
    fn cudaFreeHost(address: usize) { memory::unmap(address) }
    fn cudaFreeAsync(address: usize, stream: StreamHandle) { stream.enqueue(move || drop(memory::unmap(address))) }
    fn cudaIpcOpenMemHandle(out: Out<usize>, handle: IpcHandle) { out.write(memory::map(Allocation::open(handle)?)) }
    fn cudaIpcCloseMemHandle(address: usize) { memory::unmap(address) }
    fn cudaMemcpyAsync(to: usize, from: usize, len: usize) { cudaMemcpy(to, from, len) }
    fn cudaMemsetAsync(to: usize, byte: c_int, len: usize) { cudaMemset(to, byte, len) }

    fn cudaMemcpy(to: usize, from: usize, len: usize) {
        // SAFETY: CUDA asks the caller for valid ranges.
        unsafe { memory::copy(to, from, len) }
    }

    fn cudaMemset(to: usize, byte: c_int, len: usize) {
        // SAFETY: CUDA asks the caller for a valid range.
        unsafe { memory::fill(to, byte as u8, len) }
    }

    fn cudaIpcGetMemHandle(out: Out<IpcHandle>, address: usize) {
        out.write(memory::find(address).and_then(|allocation| allocation.ipc_handle()).ok_or(INVALID_VALUE)?)
    }

    fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: usize) {
        let kind = memory_type(address);
        out.write(PointerAttributes { kind, device: CURRENT_GPU.get(), on_device: address, on_host: 0 })
    }
}

// Streams and events. Nothing is ever captured into a graph.
no_effect!(cudaThreadExchangeStreamCaptureMode);
export! {
    fn cudaStreamCreateWithFlags(out: Out<StreamHandle>) { out.write(StreamHandle::create()) }
    fn cudaStreamDestroy(stream: StreamHandle) { stream.destroy() }
    fn cudaStreamGetId(stream: StreamHandle, out: Out<u64>) { out.write(stream.id()) }
    fn cudaStreamQuery(stream: StreamHandle) { require(stream.end().has_passed(), NOT_READY)? }
    fn cudaStreamSynchronize(stream: StreamHandle) { stream.end().wait() }
    fn cudaDeviceSynchronize() { StreamHandle::DEFAULT.end().wait() }
    fn cudaStreamIsCapturing(_: StreamHandle, status: Out<c_int>) { status.write(0) }
    fn cudaStreamGetCaptureInfo_v2(_: StreamHandle, status: Out<c_int>) { status.write(0) }
    fn cudaStreamGetCaptureInfo_v3(_: StreamHandle, status: Out<c_int>) { status.write(0) }
    fn cudaEventCreate(out: Out<Box<Event>>) { out.write(Box::default()) }
    fn cudaEventCreateWithFlags(out: Out<Box<Event>>) { out.write(Box::default()) }
    fn cudaEventDestroy(event: Option<Box<Event>>) { drop(event) }
    fn cudaEventRecord(event: &Event, stream: StreamHandle) { event.record(stream) }
    fn cudaEventQuery(event: &Event) { require(event.pending().is_none(), NOT_READY)? }

    fn cudaEventSynchronize(event: &Event) {
        if let Some(position) = event.pending() {
            position.wait();
        }
    }

    fn cudaStreamWaitEvent(stream: StreamHandle, event: &Event) {
        if let Some(position) = event.pending() {
            stream.enqueue(move || position.wait());
        }
    }

    fn cudaLaunchHostFunc(stream: StreamHandle, function: extern "C" fn(usize), argument: usize) {
        stream.enqueue(move || function(argument))
    }
}

// Launches. Which kernel it is does not matter: the work names its function.
no_effect!(cudaFuncGetAttributes, cudaFuncSetAttribute);
export! {
    fn cudaGetFuncBySymbol(out: Out<usize>, symbol: usize) { out.write(symbol) }
    fn cudaLaunchKernelExC(config: &LaunchConfig, _: usize, arguments: &[&usize; 3]) { launch(config.stream, arguments) }
}

/// Launches a kernel of NCCL 2.21 or RCCL, which takes the communicator, the mask of channels and the first work.
pub(super) fn launch(stream: StreamHandle, arguments: &[&usize; 3]) {
    launch_packed(stream, &arguments.map(|argument| argument.to_ne_bytes()).concat());
}

pub(super) fn launch_packed(stream: StreamHandle, arguments: &[u8]) {
    // SAFETY: the only kernels that NCCL launches are its own, and it keeps their memory until they end.
    let launch = unsafe { Launch::new(arguments) };
    stream.enqueue(move || kernel::run(launch));
}
