//! The library under test, and the functions of `keel.h`.

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, ptr};

use keel_driver::{Library, Table, build_dir};
use serde_json::Value;

type Callback = unsafe extern "C" fn(*const c_char, *mut c_void);

pub fn library_path() -> PathBuf {
    build_dir().join("libnccl-net-keel.so")
}

pub struct Keel(Library);

impl Keel {
    pub fn load() -> Self {
        Self(Library::keel().expect("run `make build` first"))
    }

    /// Another file has other statics.
    pub fn load_copy() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let copy = folder.path().join("peer.so");
        fs::copy(library_path(), &copy).unwrap();
        Self(Library::open(copy).unwrap())
    }

    pub fn table(&self, version: u32) -> Table {
        self.0.table(version).unwrap()
    }

    pub fn snapshot_into(&self, buffer: &mut [u8]) -> usize {
        let start = if buffer.is_empty() { ptr::null_mut() } else { buffer.as_mut_ptr() };
        // SAFETY: this is the signature in keel.h, and the buffer has this size.
        unsafe {
            let snapshot = self.0.function::<unsafe extern "C" fn(*mut u8, usize) -> usize>("keel_snapshot");
            snapshot.unwrap()(start, buffer.len())
        }
    }

    pub fn snapshot(&self) -> Value {
        let mut buffer = Vec::new();
        loop {
            let len = self.snapshot_into(&mut buffer);
            if len < buffer.len() {
                return serde_json::from_slice(&buffer[..len]).unwrap();
            }
            buffer.resize(2 * len, 0);
        }
    }

    pub fn cancel_all(&self) -> usize {
        // SAFETY: this is the signature in keel.h.
        unsafe { self.0.function::<extern "C" fn() -> usize>("keel_cancel_all") }.unwrap()()
    }

    /// Collects the terminal notifications from now on.
    pub fn watch_ends(&self) -> &'static Mutex<Vec<Value>> {
        unsafe extern "C" fn note(json: *const c_char, ends: *mut c_void) {
            // SAFETY: Keel passes a string, and the pointer that it was given below.
            let (json, ends) = unsafe { (CStr::from_ptr(json), &*ends.cast::<Mutex<Vec<Value>>>()) };
            // It would hang if Keel held a lock.
            Keel::load().snapshot();
            ends.lock().unwrap().push(serde_json::from_slice(json.to_bytes()).unwrap());
        }
        static ENDS: Mutex<Vec<Value>> = Mutex::new(Vec::new());
        self.on_session_end(Some(note), ptr::from_ref(&ENDS).cast_mut().cast());
        &ENDS
    }

    pub fn stop_watching_ends(&self) {
        self.on_session_end(None, ptr::null_mut());
    }

    fn on_session_end(&self, callback: Option<Callback>, user: *mut c_void) {
        // SAFETY: this is the signature in keel.h.
        let set = unsafe { self.0.function::<extern "C" fn(_, _)>("keel_on_session_end") };
        set.unwrap()(callback, user)
    }
}
