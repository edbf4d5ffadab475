//! The functions of NCCL and of CUDA that a job calls. The stand-in answers to CUDA's names under RCCL too.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use keel_driver::Library;

pub const LIBRARY_VARIABLE: &str = "STANDIN_LIBRARY";
/// One of the stand-in's names.
pub const STANDIN: &str = "libnvidia-ml.so.1";

pub const INT8: c_int = 0;
pub const INT32: c_int = 2;
pub const SUM: c_int = 0;
pub const IN_PROGRESS: c_int = 7;

/// A communicator, a stream, a registration or an address on the GPU.
pub type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.14, which later releases still take.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

pub const NONBLOCKING: Config =
    Config { size: size_of::<Config>(), magic: 0xcafe_beef, version: 21400, blocking: 0 };

static CUDA: LazyLock<Library> = LazyLock::new(|| Library::open(STANDIN).expect("no stand-in"));
static NCCL: LazyLock<Library> = LazyLock::new(|| {
    let nccl = Library::open(env::var_os(LIBRARY_VARIABLE).expect("the launcher names it")).expect("no NCCL");
    // SAFETY: this is the function's signature.
    let attach: extern "C" fn(*mut c_void) =
        unsafe { CUDA.function("keel_standin_attach") }.expect("no stand-in");
    attach(nccl.address("ncclGetVersion").expect("not NCCL").0);
    nccl
});

/// Declares C functions that return 0 for success. Handles and addresses are taken on trust, as in C.
macro_rules! functions {
    ($library:ident, $describe:expr; $(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[allow(non_snake_case)]
        pub fn $name($($argument: $type),*) -> Result<()> {
            // SAFETY: this is the function's signature.
            let function: extern "C" fn($($type),*) -> c_int = unsafe { $library.function(stringify!($name)) }?;
            let code = function($($argument),*);
            ensure!(code == 0 || code == IN_PROGRESS, "{}: {}", stringify!($name), $describe(code));
            Ok(())
        }
    )+};
}

functions! {
    NCCL, describe;
    fn ncclGetUniqueId(id: &mut UniqueId);
    fn ncclCommInitRank(comm: &mut Handle, ranks: c_int, id: UniqueId, rank: c_int);
    fn ncclCommInitRankConfig(comm: &mut Handle, ranks: c_int, id: UniqueId, rank: c_int, config: &Config);
    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, new: &mut Handle, config: Option<&Config>);
    fn ncclCommShrink(comm: Handle, excluded: &c_int, count: c_int, new: &mut Handle, config: Option<&Config>, flags: c_int);
    fn ncclCommDestroy(comm: Handle);
    fn ncclCommAbort(comm: Handle);
    fn ncclCommCount(comm: Handle, ranks: &mut c_int);
    fn ncclCommUserRank(comm: Handle, rank: &mut c_int);
    fn ncclCommGetAsyncError(comm: Handle, error: &mut c_int);
    fn ncclCommRegister(comm: Handle, buffer: Handle, size: usize, registration: &mut Handle);
    fn ncclCommDeregister(comm: Handle, registration: Handle);
    fn ncclGroupStart();
    fn ncclGroupEnd();
    fn ncclAllReduce(input: Handle, output: Handle, count: usize, kind: c_int, op: c_int, comm: Handle, stream: Handle);
    fn ncclReduceScatter(input: Handle, output: Handle, count: usize, kind: c_int, op: c_int, comm: Handle, stream: Handle);
    fn ncclAllGather(input: Handle, output: Handle, count: usize, kind: c_int, comm: Handle, stream: Handle);
    fn ncclSend(buffer: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
    fn ncclRecv(buffer: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
}

functions! {
    CUDA, |code| format!("error {code}");
    fn cudaSetDevice(gpu: c_int);
    fn cudaMalloc(address: &mut Handle, size: usize);
    fn cudaFree(address: Handle);
    fn cudaMemcpy(to: Handle, from: Handle, len: usize);
    fn cudaStreamCreateWithFlags(stream: &mut Handle);
    fn cudaStreamDestroy(stream: Handle);
    fn cudaStreamQuery(stream: Handle);
    fn cudaStreamSynchronize(stream: Handle);
    fn cudaEventCreate(event: &mut Handle);
    fn cudaEventRecord(event: Handle, stream: Handle);
    fn cudaStreamWaitEvent(stream: Handle, event: Handle);
    fn cudaEventDestroy(event: Handle);
    fn keel_standin_stall(ms: u64, after_rounds: u32);
}

/// NCCL's name for an error and its last warning, which is all that PyTorch shows.
pub fn describe(code: c_int) -> String {
    let text = |function, argument: usize| {
        // SAFETY: both functions take one word, and return a C string that lasts.
        unsafe {
            let function: extern "C" fn(usize) -> *const c_char = NCCL.function(function).expect("not NCCL");
            CStr::from_ptr(function(argument)).to_string_lossy()
        }
    };
    format!("{}; last error: {}", text("ncclGetErrorString", code as usize), text("ncclGetLastError", 0))
}
