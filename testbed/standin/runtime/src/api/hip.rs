//! HIP 5, ROCm SMI and the HSA runtime, for MI200 GPUs that are all joined by XGMI.

use std::ffi::{c_char, c_int};

use super::cuda::{self, PointerAttributes};
use super::*;
use crate::memory::IpcHandle;
use crate::stream::{Event, StreamHandle};

const ARCHITECTURE: c_int = 910;
const WAVEFRONT: c_int = 64;

/// Exports the HIP functions that do as one of CUDA's does.
macro_rules! as_in_cuda {
    ($($hip:ident = $cuda:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $hip($($argument: $type),*) -> c_int {
            cuda::$cuda($($argument),*)
        }
    )+};
}

as_in_cuda! {
    hipGetDevice = cudaGetDevice(out: Out<c_int>);
    hipSetDevice = cudaSetDevice(gpu: c_int);
    hipGetDeviceCount = cudaGetDeviceCount(out: Out<c_int>);
    hipDeviceCanAccessPeer = cudaDeviceCanAccessPeer(out: Out<c_int>);
    hipDeviceGetByPCIBusId = cudaDeviceGetByPCIBusId(out: Out<c_int>, bus_id: Text);
    hipDeviceGetPCIBusId = cudaDeviceGetPCIBusId(out: Out<[u8; 13]>, room: c_int, gpu: c_int);
    hipMalloc = cudaMalloc(out: Out<usize>, size: usize);
    hipExtMallocWithFlags = cudaMalloc(out: Out<usize>, size: usize);
    hipHostMalloc = cudaHostAlloc(out: Out<usize>, size: usize);
    hipHostGetDevicePointer = cudaHostGetDevicePointer(out: Out<usize>, address: usize);
    hipFree = cudaFree(address: usize);
    hipMemcpy = cudaMemcpy(to: usize, from: usize, len: usize);
    hipMemcpyAsync = cudaMemcpy(to: usize, from: usize, len: usize);
    hipMemsetAsync = cudaMemset(to: usize, byte: c_int, len: usize);
    hipIpcGetMemHandle = cudaIpcGetMemHandle(out: Out<IpcHandle>, address: usize);
    hipIpcOpenMemHandle = cudaIpcOpenMemHandle(out: Out<usize>, handle: IpcHandle);
    hipIpcCloseMemHandle = cudaIpcCloseMemHandle(address: usize);
    hipStreamCreateWithFlags = cudaStreamCreateWithFlags(out: Out<StreamHandle>);
    hipStreamDestroy = cudaStreamDestroy(stream: StreamHandle);
    hipStreamSynchronize = cudaStreamSynchronize(stream: StreamHandle);
    hipStreamWaitEvent = cudaStreamWaitEvent(stream: StreamHandle, event: &Event);
    hipEventCreate = cudaEventCreate(out: Out<Box<Event>>);
    hipEventCreateWithFlags = cudaEventCreate(out: Out<Box<Event>>);
    hipEventDestroy = cudaEventDestroy(event: Option<Box<Event>>);
    hipEventQuery = cudaEventQuery(event: &Event);
    hipEventRecord = cudaEventRecord(event: &Event, stream: StreamHandle);
}

#[repr(C)]
pub(super) struct Dim3([u32; 3]);

/// `rsmi_version_t`.
#[repr(C)]
pub(super) struct SmiVersion {
    numbers: [u32; 3],
    build: *const c_char,
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString() -> *const c_char {
    ERROR_TEXT.as_ptr()
}

no_effect!(
    __hipRegisterFatBinary,
    __hipRegisterFunction,
    __hipUnregisterFatBinary,
    __hipPopCallConfiguration
);
no_effect!(hipGetLastError, hipDeviceEnablePeerAccess, hipFuncGetAttributes, hipFuncSetAttribute);
// RCCL frees its abort flag while its proxy still polls it, so the pages must stay.
no_effect!(hipHostFree);
no_effect!(hipHostRegister, hipHostUnregister, hipThreadExchangeStreamCaptureMode);
export! {
    fn hipDeviceGetAttribute(out: Out<c_int>, which: c_int) {
        const CAPABILITY_MAJOR: c_int = 23;
        const CAPABILITY_MINOR: c_int = 61;
        const WARP_SIZE: c_int = 87;
        out.write(match which {
            CAPABILITY_MAJOR => 9,
            CAPABILITY_MINOR => 0,
            WARP_SIZE => WAVEFRONT,
            _ => return Err(NOT_SUPPORTED),
        })
    }

    /// Sets the name, the memory, the wavefront, the major version and the architecture.
    fn hipGetDeviceProperties(out: Out<[u8; 792]>) {
        write_struct(out, &[
            (0, b"stand-in"),
            (256, &cuda::MEMORY_BYTES.to_ne_bytes()),
            (276, &WAVEFRONT.to_ne_bytes()),
            (328, &9_i32.to_ne_bytes()),
            (392, &ARCHITECTURE.to_ne_bytes()),
        ])
    }

    fn hipPointerGetAttributes(out: Out<PointerAttributes>, address: usize) {
        const DEVICE: c_int = 1;
        out.write(PointerAttributes { kind: DEVICE, device: CURRENT_GPU.get(), on_device: address, on_host: 0 })
    }

    fn hipStreamAddCallback(stream: StreamHandle, function: extern "C" fn(StreamHandle, c_int, usize), argument: usize) {
        stream.enqueue(move || function(stream, 0, argument))
    }

    fn hipLaunchKernel(_: usize, _: Dim3, _: Dim3, arguments: &[&usize; 3], _: usize, stream: StreamHandle) {
        cuda::launch(stream, arguments)
    }

    fn hipExtLaunchKernel(
        _: usize, _: Dim3, _: Dim3, arguments: &[&usize; 3], _: usize,
        stream: StreamHandle, _: usize, ended: Option<&Event>,
    ) {
        cuda::launch(stream, arguments);
        if let Some(event) = ended {
            event.record(stream);
        }
    }
}

no_effect!(rsmi_init, hsa_init);
export! {
    fn rsmi_version_get(out: Out<SmiVersion>) { out.write(SmiVersion { numbers: [5, 0, 0], build: c"stand-in".as_ptr() }) }
    fn rsmi_status_string(_: c_int, out: Out<*const c_char>) { out.write(ERROR_TEXT.as_ptr()) }
    fn rsmi_num_monitor_devices(out: Out<c_int>) { cuda::cudaGetDeviceCount(out) }

    /// Packs the domain, bus, device and function.
    fn rsmi_dev_pci_id_get(gpu: u32, out: Out<u64>) {
        let parts = SETTINGS.gpus.get(gpu as usize).ok_or(INVALID_VALUE)?.split([':', '.']);
        let numbers = parts.map(|part| u64::from_str_radix(part, 16).expect("a bus id is hexadecimal"));
        out.write(numbers.zip([32, 8, 3, 0]).map(|(number, shift)| number << shift).sum())
    }

    fn rsmi_topo_get_link_type(_: u32, _: u32, hops: Out<u64>, kind: Out<c_int>) {
        const XGMI: c_int = 2;
        hops.write(1);
        kind.write(XGMI)
    }

    /// The weight of one hop of XGMI.
    fn rsmi_topo_get_link_weight(_: u32, _: u32, out: Out<u64>) { out.write(15) }

    /// In MB/s. Their ratio is the number of links.
    fn rsmi_minmax_bandwidth_get(_: u32, _: u32, min: Out<u64>, max: Out<u64>) {
        min.write(50_000);
        max.write(50_000)
    }

    fn hsa_system_get_info(_: c_int, version: Out<u16>) { version.write(1) }
    fn hsa_status_string(_: c_int, out: Out<*const c_char>) { out.write(ERROR_TEXT.as_ptr()) }
    fn hsa_amd_portable_export_dmabuf() { require(false, NOT_SUPPORTED)? }
}
