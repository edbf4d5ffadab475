//! The library under test, and the functions of `keel.h`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{env, fs, ptr};

use keel_driver::{Library, Table, build_dir};
use serde_json::Value;

type Callback = unsafe extern "C" fn(*const c_char, *mut c_void);

pub struct Keel(Library);

impl Keel {
    /// Names another build of the plugin to test.
    pub const PATH_VARIABLE: &str = "KEEL_TEST_PLUGIN";

    /// By default, the file that `make build` left.
    pub fn path() -> PathBuf {
        env::var_os(Self::PATH_VARIABLE)
            .map_or_else(|| build_dir().join("libnccl-net-keel.so"), PathBuf::from)
    }

    pub fn load() -> Self {
        Self(Library::open(Self::path()).expect("run `make build` first"))
    }

    /// A second instance, from a copy of the file, which shares no state with the first.
    pub fn load_copy() -> Self {
        let folder = tempfile::tempdir_in(build_dir()).unwrap();
        let copy = folder.path().join("peer.so");
        fs::copy(Self::path(), &copy).unwrap();
        Self(Library::open(copy).unwrap())
    }

    pub fn table(&self, version: u32) -> Table {
        self.0.table(version).unwrap()
    }

    pub fn snapshot_into(&self, buffer: &mut [u8]) -> usize {
        let start = if buffer.is_empty() { ptr::null_mut() } else { buffer.as_mut_ptr() };
        self.function::<extern "C" fn(*mut u8, usize) -> usize>("keel_snapshot")(start, buffer.len())
    }

    pub fn snapshot(&self) -> Value {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let len = self.snapshot_into(&mut buffer);
            if len < buffer.len() {
                return serde_json::from_slice(&buffer[..len]).unwrap();
            }
            buffer.resize(2 * len, 0);
        }
    }

    pub fn cancel_all(&self) -> usize {
        self.function::<extern "C" fn() -> usize>("keel_cancel_all")()
    }

    pub fn begin_step(&self) {
        self.function::<extern "C" fn()>("minibatch_begin_hook")()
    }

    pub fn record_event(&self, kind: &str) {
        let record =
            self.function::<extern "C" fn(*const c_char, usize, usize, usize) -> i32>("keel_record_event");
        assert_eq!(record(CString::new(kind).unwrap().as_ptr(), 0, 0, 0), 0);
    }

    pub fn drain_events(&self) -> String {
        let mut text = vec![0; 1 << 20];
        let drain = self.function::<extern "C" fn(*mut u8, usize) -> usize>("keel_drain_events");
        let len = drain(text.as_mut_ptr(), text.len());
        String::from_utf8_lossy(&text[..len]).into()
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
        self.function::<extern "C" fn(_, _)>("keel_on_session_end")(callback, user)
    }

    fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller states the signature that keel.h gives.
        unsafe { self.0.function(name) }.unwrap()
    }
}
