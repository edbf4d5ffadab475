//! Finds the share of a thread's time that is the transport's own, by sampling its stack.
//!
//! Clock readings around the verbs calls would cost as much as the code to be timed. A sample belongs to the
//! innermost of the transport, the verbs library and this program, so time in libc goes to whoever called it.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs, io, mem, ptr};

use anyhow::{Result, ensure};

const INTERVAL: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };

/// Where each party's code lies, and whether it is the transport's.
static CODE: OnceLock<Vec<(Range<usize>, bool)>> = OnceLock::new();

thread_local! {
    /// The others' samples, and the transport's.
    static SAMPLES: [AtomicU32; 2] = const { [AtomicU32::new(0), AtomicU32::new(0)] };
}

pub fn watch(library: &Path) -> Result<()> {
    let (program, mut code) = (env::current_exe()?, Vec::new());
    for mapping in fs::read_to_string("/proc/self/maps")?.lines().filter(|line| line.contains(" r-xp ")) {
        let (Some(at), Some((start, rest))) = (mapping.find('/'), mapping.split_once('-')) else { continue };
        // A rebuild may have replaced the file since it was loaded.
        let file = Path::new(mapping[at..].trim_end_matches(" (deleted)"));
        if file == library || file == program || mapping.contains("/libibverbs.so") {
            let address = |text: &str| usize::from_str_radix(text.split(' ').next().unwrap_or(text), 16);
            code.push((address(start)?..address(rest)?, file == library));
        }
    }
    ensure!(code.iter().any(|&(_, is_own)| is_own), "{} is not mapped", library.display());
    CODE.get_or_init(|| code);
    // The first backtrace loads the unwinder, which a signal handler must not do.
    sample(0);
    // SAFETY: the handler only reads its stack and `CODE`, and adds to a counter.
    unsafe { libc::signal(libc::SIGPROF, sample as extern "C" fn(c_int) as libc::sighandler_t) };
    Ok(())
}

extern "C" fn sample(_signal: c_int) {
    let mut frames = [ptr::null_mut::<c_void>(); 10];
    // SAFETY: the array has that many entries.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    let code = CODE.get().map_or(&[][..], |code| code);
    let party = |frame: &*mut c_void| code.iter().find(|(range, _)| range.contains(&frame.addr()));
    // The first frame is this function's.
    let innermost = frames[..depth as usize].iter().skip(1).find_map(party);
    SAMPLES
        .with(|samples| samples[usize::from(innermost.is_some_and(|party| party.1))].fetch_add(1, Relaxed));
}

/// The share of `work` that is the transport's. Call [`watch`] first.
pub fn own_share(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let take = || SAMPLES.with(|samples| samples.each_ref().map(|count| f64::from(count.swap(0, Relaxed))));
    take();
    let mut timer = ptr::null_mut();
    // SAFETY: zeros are a valid event, and the pointers are to live values.
    let is_running = unsafe {
        let mut event: libc::sigevent = mem::zeroed();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = libc::SIGPROF;
        event.sigev_notify_thread_id = libc::gettid();
        let period = libc::itimerspec { it_interval: INTERVAL, it_value: INTERVAL };
        libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0
            && libc::timer_settime(timer, 0, &period, ptr::null_mut()) == 0
    };
    ensure!(is_running, "cannot start the sampling timer: {}", io::Error::last_os_error());
    let outcome = work();
    // SAFETY: the timer was made above.
    unsafe { libc::timer_delete(timer) };
    let [others, own] = take();
    outcome.map(|()| own / (own + others).max(1.0))
}
