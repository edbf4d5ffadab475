//! Which release of NCCL is calling, where releases that share a table want different devices.
//!
//! Keel calls `ncclGetVersion` in the library that holds the logger.
//! A statically linked NCCL does not answer, and counts as the oldest release
//! that has its table. If that file is the executable, it may as well be a program that calls the tables itself.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use libloading::os::unix::{Library, RTLD_NOW};

use super::nccl::{self, ncclDebugLogger_t, ncclResult_t};
use crate::device::{AcrossNuma, Conventions, DataDirect, LineSize, MixedCards};

/// The caller's release, as `ncclGetVersion` gives it: 2.27.3 is 22703.
static RELEASE: AtomicI32 = AtomicI32::new(0);
/// Whether the caller is certainly NCCL, and not a program that calls the tables itself.
static IS_NCCL: AtomicBool = AtomicBool::new(false);
/// Whether the caller has told its release, and links AMD's runtime or does not.
static IS_RCCL: AtomicBool = AtomicBool::new(false);
static IS_NVIDIAS: AtomicBool = AtomicBool::new(false);

/// A library that has `ncclGetVersion`.
struct Caller {
    release: c_int,
    links_hip: bool,
}

pub fn detect(logger: ncclDebugLogger_t, table: u32) {
    let file = logger.and_then(|logger| object_at(logger as *const c_void));
    let caller = file.as_ref().and_then(identify);
    RELEASE.store(caller.as_ref().map_or(assumed_release(table), |caller| caller.release), Ordering::Relaxed);
    IS_RCCL.store(caller.as_ref().is_some_and(|caller| caller.links_hip), Ordering::Relaxed);
    IS_NVIDIAS.store(caller.is_some_and(|caller| !caller.links_hip), Ordering::Relaxed);
    IS_NCCL.store(file.is_some_and(|file| !is_executable(&file)), Ordering::Relaxed);
}

fn assumed_release(table: u32) -> c_int {
    match table {
        ..=6 => 21304,
        7 => 21900,
        8 => 22000,
        9 => 22400,
        // 2.26 has it too, but survives a declined fusion, whereas 2.27 may not survive a granted one.
        10 => 22700,
        11 => 22803,
        12.. => 23003,
    }
}

pub fn conventions() -> Conventions {
    Conventions {
        keeps_verbs_order: nccl_release().is_some_and(|release| release < 22907),
        reads_pkey_value: release() >= 23200,
        ll128_lines: ll128_lines(),
        data_direct: match release() {
            ..22703 => DataDirect::Never,
            22703..22706 => DataDirect::AlwaysTwice,
            22706.. => DataDirect::AsSet,
        },
    }
}

/// RCCL's lines had 64 bytes on every GPU until it gained gfx1250, some time after 2.26.
fn ll128_lines() -> LineSize {
    if IS_NVIDIAS.load(Ordering::Relaxed) {
        LineSize::Of128
    } else if IS_RCCL.load(Ordering::Relaxed) && release() < 22700 {
        LineSize::Of64
    } else {
        LineSize::Either
    }
}

/// From 2.22, NCCL's own transport merges the ports of no card unless it can merge those of all.
pub fn mixed_cards() -> MixedCards {
    if release() >= 22200 { MixedCards::KeepPortsApart } else { MixedCards::Merge }
}

/// In 2.24 to 2.26, NCCL's own transport reports each PCI function's path, and otherwise the card's.
pub fn wants_function_paths() -> bool {
    (22400..22700).contains(&release())
}

/// Whether a data-direct NIC must ask for flushes. In 2.32, NCCL's own transport leaves that to the topology.
pub fn forces_data_direct_flush() -> bool {
    release() < 23200
}

/// From 2.27, NCCL loses a fused device that it cannot place in the PCI tree, and its members with it.
pub fn fuses_only_on_pci() -> bool {
    nccl_release().is_some_and(|release| release >= 22700)
}

/// NCCL's own transport fuses across NUMA nodes. Its core then finds no path to the fused device, or from 2.30.7 ends
/// the job, unless `NCCL_TOPO_FILE` puts the members on one node. Keel declines only where that would be the end, and
/// NCCL goes on unfused instead, as it does from 2.26.2 unless the fusion was forced.
pub fn across_numa() -> AcrossNuma {
    match nccl_release() {
        None => AcrossNuma::Never,
        Some(..22602) => AcrossNuma::Always,
        Some(22602..23007) => AcrossNuma::IfForcedOrNicsRemain,
        Some(23007..) => AcrossNuma::IfForced,
    }
}

fn release() -> c_int {
    RELEASE.load(Ordering::Relaxed)
}

/// The release if the caller is certainly NCCL, for behaviour that would break any other.
fn nccl_release() -> Option<c_int> {
    IS_NCCL.load(Ordering::Relaxed).then(release)
}

fn is_executable(object: &libc::Dl_info) -> bool {
    // SAFETY: it only reads the auxiliary vector.
    let headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    object_at(headers as *const c_void).is_some_and(|executable| executable.dli_fbase == object.dli_fbase)
}

fn identify(object: &libc::Dl_info) -> Option<Caller> {
    // SAFETY: the name lasts as long as the library, which is calling. Nothing new is loaded, so no initialiser runs.
    let library = unsafe {
        let file = OsStr::from_bytes(CStr::from_ptr(object.dli_fname).to_bytes());
        Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD).ok()?
    };
    // SAFETY: this is its signature in every release of NCCL and RCCL.
    let get = unsafe { *library.get::<extern "C" fn(&mut c_int) -> ncclResult_t>(b"ncclGetVersion").ok()? };
    // The search also covers the library's dependencies: a test program may link NCCL without being it.
    let is_its_own = object_at(get as *const c_void)?.dli_fbase == object.dli_fbase;
    // SAFETY: the symbol is not used.
    let (mut release, links_hip) = (0, unsafe { library.get::<*const c_void>(b"hipGetDevice") }.is_ok());
    (is_its_own && get(&mut release) == nccl::ncclSuccess).then_some(Caller { release, links_hip })
}

/// The loaded file that holds an address, if it has a name.
fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and fills `info` if it succeeds.
    let info = unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) };
    info.filter(|info| !info.dli_fname.is_null())
}
