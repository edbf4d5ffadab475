//! NVML, for GPUs that are all on one NVSwitch. The handle of GPU n is n + 1.
//!
//! NCCL calls some of these without checking that it found them, so a missing one is a jump to address 0.

use std::ffi::{c_char, c_int};
use std::slice;

use super::cuda::{CAPABILITY_MAJOR, CAPABILITY_MINOR, attribute};
use super::*;

const NVML_NOT_SUPPORTED: Status = Status(3);
const NVML_NOT_FOUND: Status = Status(6);
const DEVICE_TYPE_SWITCH: c_int = 2;
const FIELD_NVLINK_STATE: u32 = 165;
/// The bus id of an NVSwitch that this host cannot see, as in a virtual machine.
const NVSWITCH: &[u8] = b"FFFFFFF:FFFF:FF";

/// `nvmlFieldValue_t`.
#[repr(C)]
pub(super) struct FieldValue {
    field: u32,
    scope: u32,
    times: [i64; 2],
    value_type: c_int,
    status: c_int,
    value: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString() -> *const c_char {
    ERROR_TEXT.as_ptr()
}

no_effect!(nvmlInit, nvmlInit_v2, nvmlShutdown);
export! {
    fn nvmlDeviceGetCount(out: Out<c_int>) { cuda::cudaGetDeviceCount(out) }
    fn nvmlDeviceGetCount_v2(out: Out<c_int>) { cuda::cudaGetDeviceCount(out) }
    fn nvmlDeviceGetHandleByIndex(gpu: c_int, out: Out<usize>) { out.write(gpu as usize + 1) }
    fn nvmlDeviceGetIndex(handle: usize, out: Out<c_int>) { out.write(handle as c_int - 1) }
    fn nvmlDeviceGetHandleByPciBusId(bus_id: Text, out: Out<usize>) { out.write(bus_id.as_gpu().ok_or(NVML_NOT_FOUND)? as usize + 1) }
    fn nvmlDeviceGetP2PStatus(_: usize, _: usize, _: c_int, out: Out<c_int>) { out.write(0) }
    fn nvmlDeviceGetCurrPcieLinkGeneration(_: usize, out: Out<c_int>) { out.write(5) }
    fn nvmlDeviceGetCurrPcieLinkWidth(_: usize, out: Out<c_int>) { out.write(16) }
    fn nvmlDeviceGetPciInfo_v3(_: usize, out: Out<[u8; 68]>) { write_struct(out, &[]) }
    fn nvmlDeviceGetNvLinkCapability(_: usize, _: c_int, _: c_int, out: Out<c_int>) { out.write(1) }
    fn nvmlDeviceGetNvLinkState(_: usize, _: c_int, out: Out<c_int>) { out.write(1) }
    fn nvmlDeviceGetNvLinkRemoteDeviceType(_: usize, _: c_int, out: Out<c_int>) { out.write(DEVICE_TYPE_SWITCH) }
    fn nvmlDeviceGetNvLinkRemotePciInfo(_: usize, _: c_int, out: Out<[u8; 68]>) { write_struct(out, &[(0, NVSWITCH)]) }

    fn nvmlDeviceGetCudaComputeCapability(_: usize, major: Out<c_int>, minor: Out<c_int>) {
        major.write(attribute(CAPABILITY_MAJOR));
        minor.write(attribute(CAPABILITY_MINOR))
    }

    fn nvmlDeviceGetFieldValues(_: usize, count: c_int, values: *mut FieldValue) {
        // SAFETY: the caller passes that many.
        for value in unsafe { slice::from_raw_parts_mut(values, count as usize) } {
            value.status = if value.field == FIELD_NVLINK_STATE { 0 } else { NVML_NOT_SUPPORTED.0 };
            value.value = 1;
        }
    }
}
