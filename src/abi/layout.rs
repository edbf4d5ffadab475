//! The sizes and offsets that NCCL's binaries have on 64-bit Linux. A slip in the header fails the build.

use std::mem::offset_of;

use super::nccl::*;

macro_rules! pin {
    ($($type:ty: $size:literal { $($field:ident @ $offset:literal),* })+) => {
        $(const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(offset_of!($type, $field) == $offset);)*
        };)+
    };
}

pin! {
    ncclResult_t: 4 {}
    ncclNetCommConfig_t: 4 {}
    ncclNetVDeviceProps_v9_t: 20 { devs @ 4 }
    ncclNetVDeviceProps_v12_t: 36 { devs @ 4 }

    ncclNetProperties_v6_t: 48 {
        pciPath @ 8, guid @ 16, ptrSupport @ 24, speed @ 28, port @ 32, latency @ 36, maxComms @ 40, maxRecvs @ 44
    }
    ncclNetProperties_v7_t: 56 { speed @ 28, maxRecvs @ 44, netDeviceType @ 48, netDeviceVersion @ 52 }
    ncclNetProperties_v8_t: 64 {
        regIsGlobal @ 28, speed @ 32, port @ 36, latency @ 40, maxComms @ 44, maxRecvs @ 48, netDeviceType @ 52,
        netDeviceVersion @ 56
    }
    ncclNetProperties_v9_t: 104 {
        regIsGlobal @ 28, forceFlush @ 32, speed @ 36, port @ 40, latency @ 44, maxComms @ 48, maxRecvs @ 52,
        netDeviceType @ 56, netDeviceVersion @ 60, vProps @ 64, maxP2pBytes @ 88, maxCollBytes @ 96
    }
    ncclNetProperties_v11_t: 112 { vProps @ 64, maxP2pBytes @ 88, maxCollBytes @ 96, maxMultiRequestSize @ 104 }
    ncclNetProperties_v12_t: 128 {
        vProps @ 64, maxP2pBytes @ 104, maxCollBytes @ 112, maxMultiRequestSize @ 120, railId @ 124, planeId @ 126
    }

    ncclNet_v6_t: 136 {
        init @ 8, devices @ 16, getProperties @ 24, listen @ 32, connect @ 40, accept @ 48, regMr @ 56,
        regMrDmaBuf @ 64, deregMr @ 72, isend @ 80, irecv @ 88, iflush @ 96, test @ 104, closeSend @ 112,
        closeRecv @ 120, closeListen @ 128
    }
    ncclNet_v7_t: 152 { connect @ 40, isend @ 80, closeListen @ 128, getDeviceMr @ 136, irecvConsumed @ 144 }
    ncclNet_v8_t: 152 { connect @ 40, isend @ 80, closeListen @ 128, getDeviceMr @ 136, irecvConsumed @ 144 }
    ncclNet_v9_t: 160 { connect @ 40, isend @ 80, closeListen @ 128, makeVDevice @ 152 }
    ncclNet_v10_t: 160 { connect @ 40, isend @ 80, closeListen @ 128, makeVDevice @ 152 }
    ncclNet_v11_t: 176 { connect @ 40, isend @ 80, makeVDevice @ 152, finalize @ 160, setNetAttr @ 168 }
    ncclNet_v12_t: 176 { connect @ 40, isend @ 80, makeVDevice @ 152, finalize @ 160, setNetAttr @ 168 }
}

const _: () = assert!(NCCL_NET_HANDLE_MAXSIZE as usize == crate::plugin::HANDLE_LEN);
