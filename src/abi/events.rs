//! The functions of `keel.h` with which an application records and drains events.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use super::streams;
use crate::observe::event::{Class, Event, Value};
use crate::observe::recorder::{self, Drained};
use crate::observe::stream_timestamps::MAX_WAITING;
use crate::sys::thread::contain;

const MAX_FIELDS: usize = 64;
/// The most bytes in all the strings of an event together.
const MAX_STRING_BYTES: usize = 4096;

const KEEL_CUDA: c_int = 1;
const KEEL_HIP: c_int = 2;

#[derive(Clone, Copy)]
enum Code {
    Invalid = 1,
    NoDriver,
    DriverFailed,
    Full,
}

struct Failure {
    code: Code,
    text: String,
}

type Outcome<T = ()> = Result<T, Failure>;

#[repr(C)]
pub struct Field {
    name: *const c_char,
    text: *const c_char,
    integer: i64,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// # Safety
/// Each string is null or ends in a NUL, and `fields` points to `count` fields.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn keel_record_event(
    kind: *const c_char,
    session: *const c_char,
    fields: *const Field,
    count: usize,
) -> c_int {
    // SAFETY: the function's contract.
    report(|| unsafe { copy_event(kind, session, fields, count) }.map(Event::record))
}

/// # Safety
/// As for [`keel_record_event`], and `stream` is null or a stream of that platform.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn keel_record_event_on_stream(
    platform: c_int,
    stream: *mut c_void,
    kind: *const c_char,
    session: *const c_char,
    fields: *const Field,
    count: usize,
) -> c_int {
    report(|| {
        let platform = match platform {
            KEEL_CUDA => &streams::CUDA,
            KEEL_HIP => &streams::HIP,
            _ => return Err(invalid(format!("platform {platform} is neither KEEL_CUDA nor KEEL_HIP"))),
        };
        // SAFETY: the function's contract.
        let event = unsafe { copy_event(kind, session, fields, count) }?;
        let driver = platform.driver().map_err(|text| Failure { code: Code::NoDriver, text })?;
        let full = || Failure {
            code: Code::Full,
            text: format!("{MAX_WAITING} events wait for their streams; this one is dropped"),
        };
        let ticket = recorder::get().reserve(event).ok_or_else(full)?;
        // SAFETY: the function's contract.
        unsafe { driver.stamp_on(stream, ticket) }.map_err(|text| {
            recorder::get().cancel(ticket);
            Failure { code: Code::DriverFailed, text }
        })
    })
}

/// # Safety
/// `buffer` is null, or has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn keel_drain_events(buffer: *mut c_char, size: usize) -> usize {
    let room = if buffer.is_null() { 0 } else { size.saturating_sub(1) };
    let (text, len) = match contain(|| Ok(recorder::get().drain(room))) {
        Ok(Drained::Text(text)) => (text, None),
        Ok(Drained::NeedsRoom(len)) => (Vec::new(), Some(len)),
        Ok(Drained::Nothing) | Err(_) => (Vec::new(), None),
    };
    // SAFETY: the function's contract.
    unsafe { super::exports::copy_out(&text, buffer, size) };
    len.unwrap_or(text.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn keel_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs `body`, and keeps its error for `keel_last_error`. Logging it would replace NCCL's last error, which is about
/// the network.
fn report(body: impl FnOnce() -> Outcome) -> c_int {
    let outcome = contain(|| Ok(body())).unwrap_or_else(|panic| Err(invalid(panic.to_string())));
    let Err(Failure { code, text }) = outcome else { return 0 };
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(text).unwrap_or_default()));
    code as c_int
}

fn invalid(text: impl Into<String>) -> Failure {
    Failure { code: Code::Invalid, text: text.into() }
}

/// # Safety
/// As for [`keel_record_event`].
unsafe fn copy_event(
    kind: *const c_char,
    session: *const c_char,
    fields: *const Field,
    count: usize,
) -> Outcome<Event> {
    let mut room = MAX_STRING_BYTES;
    let mut copy = |text: *const c_char| -> Outcome<Option<String>> {
        // SAFETY: the function's contract.
        let Some(text) = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }) else { return Ok(None) };
        let too_long =
            || invalid(format!("the event's strings have more than {MAX_STRING_BYTES} bytes in all"));
        room = room.checked_sub(text.count_bytes()).ok_or_else(too_long)?;
        Ok(Some(text.to_string_lossy().into_owned()))
    };
    let named = |name: Option<String>, what: &str| {
        name.filter(|name| !name.is_empty()).ok_or_else(|| invalid(format!("{what} is NULL or empty")))
    };
    let fields = match count {
        0 => &[],
        _ if fields.is_null() => return Err(invalid(format!("`fields` is NULL, but `count` is {count}"))),
        // SAFETY: the function's contract.
        1..=MAX_FIELDS => unsafe { std::slice::from_raw_parts(fields, count) },
        _ => return Err(invalid(format!("an event has at most {MAX_FIELDS} fields, not {count}"))),
    };
    let mut event = Event::new(Class::Application, &named(copy(kind)?, "the event's type")?);
    event.session = copy(session)?.map(Value::Text);
    for field in fields {
        let value = copy(field.text)?.map_or(Value::Integer(field.integer), Value::Text);
        event.fields.insert(named(copy(field.name)?, "a field's name")?, value);
    }
    Ok(event)
}
