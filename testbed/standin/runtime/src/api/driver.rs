//! The CUDA driver, which NCCL reaches through `cudaGetDriverEntryPoint`.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;
use std::{env, slice};

use parking_lot::Mutex;

use super::*;
use crate::memory::{self, Allocation};
use crate::stream::StreamHandle;

const GRANULARITY: usize = 2 << 20;

/// The allocations of the virtual memory API. A handle is its allocation's address.
static HANDLES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());

struct Handle {
    allocation: Arc<Allocation>,
    references: usize,
}

thread_local! {
    /// softverbs chooses the address of GPU memory. NCCL reserves a range right after it makes, imports or
    /// asks about the memory for it, so the reservation can give that address.
    static NEWEST_HANDLE: Cell<usize> = const { Cell::new(0) };
    /// The handle of that reservation, and what `cuMemMap` will map there.
    static RESERVED: Cell<Option<(usize, Arc<Allocation>)>> = const { Cell::new(None) };
}

fn retain(allocation: Arc<Allocation>) -> usize {
    let handle = allocation.address();
    HANDLES.lock().entry(handle).or_insert(Handle { allocation, references: 0 }).references += 1;
    NEWEST_HANDLE.set(handle);
    handle
}

fn allocation_of(handle: usize) -> Result<Arc<Allocation>, Status> {
    HANDLES.lock().get(&handle).map(|handle| handle.allocation.clone()).ok_or(INVALID_VALUE)
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: StreamHandle,
}

/// The `extra` list of a launch, in the order in which NCCL writes it.
#[repr(C)]
pub(super) struct PackedArguments<'a> {
    bytes_key: usize,
    bytes: *const u8,
    len_key: usize,
    len: &'a usize,
}

no_effect!(cuCtxSetCurrent, cuMemSetAccess, cuMemAddressFree);
export! {
    fn cuGetErrorString(_: c_int, out: Out<*const c_char>) { out.write(ERROR_TEXT.as_ptr()) }
    fn cuGetErrorName(_: c_int, out: Out<*const c_char>) { out.write(ERROR_TEXT.as_ptr()) }
    fn cuDeviceGet(out: Out<c_int>, gpu: c_int) { out.write(gpu) }
    fn cuDeviceGetAttribute(out: Out<c_int>, which: c_int) { out.write(cuda::attribute(which)) }
    fn cuCtxGetDevice(out: Out<c_int>) { out.write(CURRENT_GPU.get()) }
    fn cuCtxGetCurrent(out: Out<usize>) { out.write(CURRENT_GPU.get() as usize + 1) }

    fn cuDeviceGetUuid(out: Out<[u8; 16]>, gpu: c_int) {
        let host = BuildHasherDefault::<DefaultHasher>::default().hash_one(env::var_os("NCCL_HOSTID"));
        write_struct(out, &[(0, &host.to_ne_bytes()), (8, &gpu.to_ne_bytes())])
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, _: usize, _: usize, extra: &PackedArguments) {
        // SAFETY: the list gives a buffer and its length.
        cuda::launch_packed(config.stream, unsafe { slice::from_raw_parts(extra.bytes, *extra.len) })
    }

    fn cuMemGetAddressRange(start: Option<Out<usize>>, size: Option<Out<usize>>, address: usize) {
        let allocation = memory::find(address).ok_or(INVALID_VALUE)?;
        if let Some(start) = start {
            start.write(allocation.address());
        }
        if let Some(size) = size {
            size.write(allocation.size());
        }
    }

    fn cuPointerGetAttribute(out: Out<c_int>, which: c_int, address: usize) {
        const MEMORY_TYPE: c_int = 2;
        const IS_LEGACY_IPC_CAPABLE: c_int = 10;
        out.write(match which {
            MEMORY_TYPE => cuda::memory_type(address),
            IS_LEGACY_IPC_CAPABLE => (!HANDLES.lock().contains_key(&address)).into(),
            _ => return Err(NOT_SUPPORTED),
        })
    }

    fn cuMemGetHandleForAddressRange(out: Out<c_int>, address: usize, len: usize) {
        let allocation = memory::find(address).ok_or(INVALID_VALUE)?;
        out.write(allocation.export_dma_buf(address, len).ok_or(NOT_SUPPORTED)?.into_raw_fd())
    }
}

// The virtual memory API. With it NCCL connects at the first use, as it does on real machines.
export! {
    fn cuMemGetAllocationGranularity(out: Out<usize>) { out.write(GRANULARITY) }
    fn cuMemCreate(out: Out<usize>, size: usize) { out.write(retain(Allocation::device(size)?.into())) }
    fn cuMemUnmap(address: usize) { memory::unmap(address).ok_or(INVALID_VALUE)? }

    fn cuMemAddressReserve(out: Out<usize>) {
        let handle = NEWEST_HANDLE.take();
        let mut allocation = allocation_of(handle)?;
        // A second GPU of this process maps the memory again.
        if memory::find(handle).is_some() {
            let file = allocation.file().ok_or(INVALID_VALUE)?.try_clone()?;
            allocation = Allocation::import(file, allocation.size())?.into();
        }
        out.write(allocation.address());
        RESERVED.set(Some((handle, allocation)))
    }

    fn cuMemMap(address: usize, _: usize, offset: usize, handle: usize) {
        let (reserved_for, allocation) = RESERVED.take().ok_or(NOT_SUPPORTED)?;
        require((reserved_for, allocation.address(), 0) == (handle, address, offset), NOT_SUPPORTED)?;
        memory::map(allocation)
    }

    /// Memory from `cudaMalloc` has no handle, which is how NCCL tells the two apart.
    fn cuMemRetainAllocationHandle(out: Out<usize>, address: usize) {
        let handle = memory::find(address).ok_or(INVALID_VALUE)?.address();
        HANDLES.lock().get_mut(&handle).ok_or(INVALID_VALUE)?.references += 1;
        out.write(handle)
    }

    fn cuMemRelease(handle: usize) {
        let mut handles = HANDLES.lock();
        let references = &mut handles.get_mut(&handle).ok_or(INVALID_VALUE)?.references;
        *references -= 1;
        if *references == 0 {
            handles.remove(&handle);
        }
    }

    /// Pinned memory of the current GPU, to be shared by descriptor.
    fn cuMemGetAllocationPropertiesFromHandle(out: Out<[c_int; 8]>, handle: usize) {
        NEWEST_HANDLE.set(handle);
        out.write([1, 1, 1, CURRENT_GPU.get(), 0, 0, 0, 0])
    }

    fn cuMemExportToShareableHandle(out: Out<c_int>, handle: usize) {
        out.write(allocation_of(handle)?.file().ok_or(INVALID_VALUE)?.try_clone()?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(out: Out<usize>, fd: usize) {
        // SAFETY: the caller keeps the descriptor open during the call.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(fd as c_int) }.try_clone_to_owned()?);
        let size = file.metadata()?.len() as usize;
        out.write(retain(Allocation::import(file, size)?.into()))
    }
}
