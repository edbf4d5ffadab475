//! GPU memory, dma-buf and flushes.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::panic::catch_unwind;

use libc::{EBADF, EFAULT, EINVAL, EOPNOTSUPP};
use rdma_sys::ibv_mr;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use softverbs_control::{PeerMemory, Topology};

use crate::rig::*;

fn register_dma_buf(end: End, fd: c_int, offset: u64, len: u64, iova: u64) -> Result<*mut ibv_mr, i32> {
    let mr = verb!(ibv_reg_dmabuf_mr(end.pd, offset, len, iova, fd, ALL_ACCESS) -> *mut ibv_mr);
    if mr.is_null() { Err(errno()) } else { Ok(mr) }
}

#[test]
fn the_nic_reaches_what_the_cpu_cannot() {
    let rig = Rig::infiniband();
    let ((a, b), gpu) = (pair(LONG_RETRIES), rig.softverbs.gpu_buffer(100));
    // SAFETY: the kernel checks the path's address, and reports a fault as an error.
    assert_eq!((unsafe { libc::access(gpu.as_ptr().cast(), 0) }, errno()), (-1, EFAULT));
    let b = End { mr: b.register(gpu.as_ptr(), 100, ALL_ACCESS), ..b };
    assert_eq!((a.run(a.write(b.endpoint(), 2)), gpu.read(0, 3)), (IBV_WC_SUCCESS, vec![1, 1, 0]));
    gpu.write(0, &[7; 100]);
    assert_eq!((b.run(b.write(a.endpoint(), 100)), a.count_of(7)), (IBV_WC_SUCCESS, 100));
}

#[test]
fn dma_buf_works_at_an_offset_without_peer_memory() {
    let rig =
        Rig::new(Topology::infiniband(2).peer_memory(PeerMemory::None).device(0, |d| d.dma_buf = false));
    let ((a, b), gpu) = (pair(LONG_RETRIES), rig.softverbs.gpu_buffer(8192));
    let (fd, address) = (gpu.export_dma_buf(), gpu.as_ptr() as u64 + 4096);
    assert_eq!((b.register(gpu.as_ptr(), 8, ALL_ACCESS).is_null(), errno()), (true, EFAULT));
    assert_eq!([a, b].map(|end| register_dma_buf(end, -1, 0, 0, 0)), [Err(EOPNOTSUPP), Err(EBADF)]);
    assert_eq!(register_dma_buf(b, fd.as_raw_fd(), 4096, 4097, address), Err(EINVAL));
    let rkey = peek(register_dma_buf(b, fd.as_raw_fd(), 4096, 4096, address).unwrap()).rkey;
    a.run(Request { address, rkey, ..a.write(b.endpoint(), 1) });
    assert_eq!(gpu.read(4095, 3), [0, 1, 0]);
    assert_eq!(rig.softverbs.mrs().pop().unwrap().dma_buf_offset, Some(4096));
}

#[test]
fn a_dma_buf_of_a_part_starts_there_and_ends_there() {
    let rig = Rig::infiniband();
    let ((a, b), gpu) = (pair(LONG_RETRIES), rig.softverbs.gpu_buffer(4 * 4096));
    // The original is closed at once, so only a duplicate is ever registered.
    let fd = gpu.export_dma_buf_range(4096, 8192).try_clone().unwrap();
    let address = gpu.as_ptr() as u64 + 8192;
    assert_eq!(register_dma_buf(b, fd.as_raw_fd(), 4096, 4097, address), Err(EINVAL));
    assert_eq!(register_dma_buf(b, fd.as_raw_fd(), u64::MAX - 4095, 8192, address), Err(EINVAL));
    let rkey = peek(register_dma_buf(b, fd.as_raw_fd(), 4096, 4096, address).unwrap()).rkey;
    a.run(Request { address, rkey, ..a.write(b.endpoint(), 1) });
    assert_eq!(gpu.read(8191, 3), [0, 1, 0]);
    drop(gpu);
    assert_eq!(register_dma_buf(b, fd.as_raw_fd(), 4096, 4096, address), Err(EINVAL));
}

#[test]
fn only_gpu_memory_gives_a_dma_buf() {
    let rig = Rig::infiniband();
    let (end, gpu) = (End::open(0, 8), rig.softverbs.gpu_buffer(8192));
    let program = File::open(std::env::current_exe().unwrap()).unwrap();
    assert_eq!(register_dma_buf(end, program.as_raw_fd(), 0, 8, 0), Err(EINVAL));
    assert!(catch_unwind(|| gpu.export_dma_buf_range(4096, 4097)).is_err());
    let fd = gpu.export_dma_buf_range(4096, 4096);
    // SAFETY: the descriptor is open.
    assert_eq!(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETFD) }, libc::FD_CLOEXEC);
}

#[test]
fn only_a_read_through_the_nic_that_wrote_flushes() {
    let rig = Rig::infiniband();
    let ((a, b), gpu) = (pair(LONG_RETRIES), rig.softverbs.gpu_buffer_needing_flush(8192));
    let on_gpu = |end: End| End { mr: end.register(gpu.as_ptr(), 8192, ALL_ACCESS), ..end }.endpoint();
    let flush = |end: End| {
        let end = end.with_new_qp();
        end.connect(end.endpoint(), LONG_RETRIES);
        assert_eq!(end.run(end.read(on_gpu(end), 1)), IBV_WC_SUCCESS);
        gpu.read(4999, 2)
    };
    a.run(a.write(on_gpu(b), 5000));
    assert_eq!((flush(a), flush(b)), (vec![0, 0], vec![1, 0]));
}
