//! `isend`, `irecv`, `iflush` and `test` allocate nothing. This program stands in front of glibc's allocator to see that.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use keel_driver::End;
use keel_driver::stream::{self, Stream};

use crate::rig::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

macro_rules! counted {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),+);)+) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),+) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),+) -> *mut c_void {
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: it is the same function under glibc's own name.
            unsafe { $real($($argument),+) }
        }
    )+};
}

counted! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(old: *mut c_void, size: usize);
    memalign = __libc_memalign(alignment: usize, size: usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: &mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: the two have the same rules.
    *out = unsafe { memalign(alignment, size) };
    if out.is_null() { libc::ENOMEM } else { 0 }
}

/// This thread's, softverbs' included.
fn allocations_in(action: impl FnOnce() -> Result<()>) -> Result<u64> {
    let before = ALLOCATIONS.get();
    action().map(|()| ALLOCATIONS.get() - before)
}

#[test]
fn the_data_path_allocates_nothing() {
    for (members, max_size, depth) in
        [(&[0][..], 4096, 8), (&[0], 100_000, 8), (&[0, 1], 100_000, 8), (&[0, 1], 40_000, 256)]
    {
        case().run(|_, net| {
            let device = net.fuse(members)?;
            let pair = net.pair(device, device)?;
            let keel = Keel::load();
            let mut buffer = [0; 16];
            let snapshot = || Ok(_ = keel.snapshot_into(&mut buffer));
            assert!(allocations_in(snapshot)? > 0, "the plugin's allocations are not being counted");

            let plan = Plan { depth, ..Plan::mixed(2000, max_size) };
            let (mut sender, mut receiver) =
                (Stream::new(End::Send(pair.send), plan)?, Stream::new(End::Recv(pair.recv), plan)?);
            assert_eq!(allocations_in(|| stream::run(&mut [&mut receiver, &mut sender], TIMEOUT))?, 0);
            Ok(())
        });
    }
}

#[test]
fn flushes_allocate_nothing_after_the_one_that_has_their_qps_made() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        deliver(&pair, &source, &target, 4096, 1)?;
        let mut flushes = Vec::with_capacity(32);
        let flush = || {
            for _ in 0..32 {
                flushes.push(pair.recv.iflush(&[target.all()])?.expect("GPU memory is flushed"));
            }
            flushes.iter().try_for_each(|flush| flush.wait().map(drop))
        };
        assert_eq!(allocations_in(flush)?, 0);
        Ok(())
    });
}
