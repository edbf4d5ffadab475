//! The C functions that NCCL and RCCL call. Each returns 0 for success. Device pointers are `usize`.
#![allow(non_snake_case)]

/// Exports functions whose body may use `?` on a [`Status`], and otherwise succeeds.
macro_rules! export {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)+) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub(super) extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::api::code(|| {
                $body;
                Ok(())
            })
        }
    )+};
}

/// Exports functions that have no effect here, whatever their arguments.
macro_rules! no_effect {
    ($($name:ident),+ $(,)?) => {
        export! { $(fn $name() {})+ }
    };
}

mod cuda;
mod driver;
mod hip;
mod nvml;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use libloading::Library;

use crate::settings::SETTINGS;

/// CUDA's runtime and driver, and HIP, number these alike.
#[derive(Clone, Copy)]
struct Status(c_int);
const INVALID_VALUE: Status = Status(1);
const OUT_OF_MEMORY: Status = Status(2);
const NOT_READY: Status = Status(600);
const NOT_SUPPORTED: Status = Status(801);

const ERROR_TEXT: &CStr = c"an error of the stand-in";

/// A parameter that takes a result.
type Out<'a, T> = &'a mut MaybeUninit<T>;

thread_local! {
    pub static CURRENT_GPU: Cell<c_int> = const { Cell::new(0) };
}

impl From<io::Error> for Status {
    fn from(error: io::Error) -> Self {
        eprintln!("stand-in: {error}");
        OUT_OF_MEMORY
    }
}

fn code(body: impl FnOnce() -> Result<(), Status>) -> c_int {
    body().err().map_or(0, |status| status.0)
}

fn require(holds: bool, otherwise: Status) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// The address of this library's function of a name.
pub fn function(name: &CStr) -> Option<usize> {
    static OWN: LazyLock<Library> = LazyLock::new(|| {
        // SAFETY: `keel-job` makes this name a link to this library, which is loaded already.
        unsafe { Library::new("libnvidia-ml.so.1") }.expect("cannot find the stand-in by NVML's name")
    });
    // SAFETY: the symbol is only taken as an address.
    unsafe { OWN.get::<usize>(name.to_bytes_with_nul()) }.ok().map(|symbol| *symbol)
}

/// A C string parameter.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn as_c_str(&self) -> &CStr {
        // SAFETY: a `Text` comes only from C, as a string.
        unsafe { CStr::from_ptr(self.0) }
    }

    fn as_gpu(&self) -> Option<c_int> {
        SETTINGS.gpu_at(self.as_c_str().to_str().ok()?).map(|gpu| gpu as c_int)
    }
}

/// Zeroes a C struct, and then sets some of its fields, each given by its offset.
fn write_struct<const SIZE: usize>(out: Out<[u8; SIZE]>, fields: &[(usize, &[u8])]) {
    let bytes = out.write([0; SIZE]);
    for (offset, value) in fields {
        bytes[*offset..][..value.len()].copy_from_slice(value);
    }
}
