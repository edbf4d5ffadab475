//! Has a CUDA or HIP stream stamp an event. The driver is opened when it is first needed.

use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::observe::stream_timestamps::Ticket;
use crate::sys::fork::PerProcess;

type HostFunction = extern "C" fn(*mut c_void);
/// Both drivers take the stream, the function and its argument, and return 0 for success.
type Launch = unsafe extern "C" fn(*mut c_void, HostFunction, *mut c_void) -> c_int;

pub struct Platform {
    name: &'static str,
    files: &'static [&'static str],
    function: &'static str,
    launch: PerProcess<Launch>,
}

pub static CUDA: Platform = Platform {
    name: "CUDA",
    files: &["libcuda.so.1"],
    function: "cuLaunchHostFunc",
    launch: PerProcess::empty(),
};
pub static HIP: Platform = Platform {
    name: "HIP",
    files: &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
    function: "hipLaunchHostFunc",
    launch: PerProcess::empty(),
};

pub struct GpuDriver(&'static Platform, Launch);

impl Platform {
    pub fn driver(&'static self) -> Result<GpuDriver, String> {
        if let Some(&launch) = self.launch.get() {
            return Ok(GpuDriver(self, launch));
        }
        let launch = self.find().map_err(|cause| {
            format!(
                "no {} driver: {cause}. Install it, or use keel_record_event, which needs none",
                self.name
            )
        })?;
        Ok(GpuDriver(self, *self.launch.get_or_init(|| launch)))
    }

    fn find(&self) -> Result<Launch, libloading::Error> {
        // SAFETY: these are the vendors' drivers, whose initialisers are meant to run in any process.
        let open = |file: &str, flags| unsafe { Library::open(Some(file), RTLD_NOW | flags) };
        // The stream belongs to the copy that the program has loaded, so that comes before any other on the path.
        let mut attempts = [libc::RTLD_NOLOAD, 0]
            .into_iter()
            .flat_map(|flags| self.files.iter().map(move |file| (file, flags)));
        let found = attempts.find_map(|(file, flags)| open(file, flags).ok());
        let library = found.map_or_else(|| open(self.files[0], 0), Ok)?;
        // SAFETY: this is the function's signature, and the library is never closed.
        let launch = *unsafe { library.get::<Launch>(self.function.as_bytes()) }?;
        std::mem::forget(library);
        Ok(launch)
    }
}

impl GpuDriver {
    /// # Safety
    /// `stream` is a stream of this platform, or null for its default one.
    pub unsafe fn stamp_on(&self, stream: *mut c_void, ticket: Ticket) -> Result<(), String> {
        /// Runs on a thread of the driver, which must neither be called back nor held up.
        extern "C" fn stamp(ticket: *mut c_void) {
            Ticket(ticket.addr() as u64).stamp();
        }
        let Self(platform, launch) = self;
        // SAFETY: the function's contract. `stamp` stays mapped, as the library is linked with nodelete.
        match unsafe { launch(stream, stamp, without_provenance_mut(ticket.0 as usize)) } {
            0 => Ok(()),
            code => Err(format!(
                "{} failed with {} error {code}; check the stream, and that this thread has a device",
                platform.function, platform.name
            )),
        }
    }
}
