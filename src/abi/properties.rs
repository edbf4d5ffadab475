//! A device, as each table version describes it.

use std::ffi::c_int;

use super::nccl::*;
use super::release;
use crate::device::Device;
use crate::plugin::{MAX_GROUP, MAX_MESSAGE};

/// `maxCollBytes`, as NCCL's own transport reports it. NCCL reads it only for CollNet, which Keel does not offer.
const MAX_COLLECTIVE: usize = 512 << 20;

pub trait Properties {
    fn of(device: &Device) -> Self;
}

/// The devices to fuse, in the width of a table version.
pub trait Members {
    fn parts(&self) -> (c_int, &[c_int]);
}

impl Members for ncclNetVDeviceProps_v9_t {
    fn parts(&self) -> (c_int, &[c_int]) {
        (self.ndevs, &self.devs)
    }
}

impl Members for ncclNetVDeviceProps_v12_t {
    fn parts(&self) -> (c_int, &[c_int]) {
        (self.ndevs, &self.devs)
    }
}

impl Properties for ncclNetProperties_v12_t {
    fn of(device: &Device) -> Self {
        let bit = |supported, kind: u32| if supported { kind as c_int } else { 0 };
        let devs = std::array::from_fn(|at| device.members.get(at).map_or(0, |nic| nic.index as c_int));
        let pci_path = if release::wants_function_paths() { device.function_path } else { device.pci_path };
        let has_data_direct = device.members.iter().any(|nic| nic.data_direct);
        Self {
            name: device.name.as_ptr().cast_mut(),
            pciPath: pci_path.as_ptr().cast_mut(),
            guid: device.guid,
            ptrSupport: bit(true, NCCL_PTR_HOST)
                | bit(device.gpu_direct, NCCL_PTR_CUDA)
                | bit(device.dma_buf, NCCL_PTR_DMABUF),
            regIsGlobal: 1,
            forceFlush: (has_data_direct && release::forces_data_direct_flush()).into(),
            speed: device.speed,
            port: device.port,
            latency: 0.0,
            maxComms: device.max_comms,
            maxRecvs: MAX_GROUP as c_int,
            netDeviceType: 0,
            netDeviceVersion: 0,
            vProps: ncclNetVDeviceProps_v12_t { ndevs: device.members.len() as c_int, devs },
            maxP2pBytes: MAX_MESSAGE,
            maxCollBytes: MAX_COLLECTIVE,
            maxMultiRequestSize: 1,
            railId: device.rail_id,
            planeId: device.plane_id,
        }
    }
}

/// Each older version has some of the newest one's fields.
macro_rules! subset {
    ($type:ty: $($field:ident)* $(; $members:ident)?) => {
        impl Properties for $type {
            fn of(device: &Device) -> Self {
                let ncclNetProperties_v12_t {
                    name, pciPath, guid, ptrSupport, speed, port, latency, maxComms, maxRecvs, $($field,)* $($members,)? ..
                } = Properties::of(device);
                Self {
                    name, pciPath, guid, ptrSupport, speed, port, latency, maxComms, maxRecvs, $($field,)*
                    $($members: narrow($members),)?
                }
            }
        }
    };
}

subset!(ncclNetProperties_v6_t:);
subset!(ncclNetProperties_v7_t: netDeviceType netDeviceVersion);
subset!(ncclNetProperties_v8_t: netDeviceType netDeviceVersion regIsGlobal);
subset!(ncclNetProperties_v9_t: netDeviceType netDeviceVersion regIsGlobal forceFlush maxP2pBytes maxCollBytes; vProps);
subset!(ncclNetProperties_v11_t:
    netDeviceType netDeviceVersion regIsGlobal forceFlush maxP2pBytes maxCollBytes maxMultiRequestSize; vProps);

fn narrow(wide: ncclNetVDeviceProps_v12_t) -> ncclNetVDeviceProps_v9_t {
    let devs = std::array::from_fn(|at| wide.devs[at]);
    ncclNetVDeviceProps_v9_t { ndevs: wide.ndevs.min(devs.len() as c_int), devs }
}
