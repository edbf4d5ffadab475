//! A stand-in for the data-direct part of libmlx5. `libmlx5.so.1` is a link to this library.

use std::ffi::{c_char, c_int};

use libc::{EINVAL, ENODEV, ENOSPC};
use rdma_sys::{ibv_context, ibv_device, ibv_mr, ibv_pd};

use super::{code, context_of, pointer, share};
use crate::node::device::Nic;
use crate::node::memory::{Function, Pd};
use crate::require;

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: a device is the C struct of a `Nic`, which is never freed.
    unsafe { &*device.cast::<Nic>() }.spec.data_direct.is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_get_data_direct_sysfs_path(
    context: *mut ibv_context,
    out: *mut c_char,
    room: usize,
) -> c_int {
    // SAFETY: the context is live, and the output's length is checked.
    code(|| unsafe {
        let path = format!("/devices/{}\0", context_of(context).nic.spec.data_direct.as_ref().ok_or(ENODEV)?);
        require(path.len() <= room, ENOSPC)?;
        out.copy_from(path.as_ptr().cast(), path.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: u64,
    iova: u64,
    fd: c_int,
    access: u32,
    mlx5_access: c_int,
) -> *mut ibv_mr {
    pointer(|| {
        let function = *[Function::Ordinary, Function::DataDirect].get(mlx5_access as usize).ok_or(EINVAL)?;
        // SAFETY: the PD is live.
        unsafe { share::<Pd, _>(pd) }.register_dma_buf(fd, offset, len, iova, access, function)
    })
}
