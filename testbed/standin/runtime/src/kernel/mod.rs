//! Plays NCCL's kernels on one CPU thread: send, receive, all-gather, and all-reduce and reduce-scatter of int32 sums.
//!
//! `work` decodes a launch, and `channel` turns each operation into thread groups. A `group` moves a list of slices
//! over its `connection`s, in the formats of `protocol`. All groups are polled in turn.

mod channel;
mod connection;
mod group;
mod layout;
mod protocol;
mod view;
mod work;

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use self::channel::Channel;
pub use self::layout::Release;
use self::view::View;

/// Rounds without progress after which the thread sleeps: the proxies and the emulated NICs need the cores.
const IDLE_YIELDS: u32 = 20;
const IDLE_SLEEP: Duration = Duration::from_micros(50);

static RELEASE: OnceLock<Release> = OnceLock::new();

/// For the next kernel: after how many rounds of progress it stops, and for how long.
static STALL: Mutex<Option<(u32, Duration)>> = Mutex::new(None);

/// Has the next kernel stall, as on a GPU that is slow or hangs. NCCL's proxy carries on.
#[unsafe(no_mangle)]
extern "C" fn keel_standin_stall(ms: u64, after_rounds: u32) -> c_int {
    *STALL.lock() = Some((after_rounds, Duration::from_millis(ms)));
    0
}

pub fn set_release(release: Release) {
    assert!(RELEASE.set(release).is_ok(), "the stand-in is attached already");
}

/// A copy of a kernel's arguments. They begin with the communicator and the mask of channels.
pub struct Launch(Vec<u64>);

impl Launch {
    /// # Safety
    /// These must be the arguments of a kernel of the attached library, whose memory lasts until it has run.
    pub unsafe fn new(arguments: &[u8]) -> Self {
        let words = arguments.chunks_exact(8).map(|word| u64::from_ne_bytes(word.try_into().unwrap()));
        Self(words.collect())
    }
}

pub fn run(launch: Launch) {
    let release = RELEASE.get().expect("the stand-in is not attached");
    let layout = release.layout();
    // SAFETY: by `Launch::new`, and the layout is that of the attached library.
    let arguments = unsafe { View::new(launch.0.as_ptr() as usize) };
    let (comm, mask) = (arguments.follow(0), arguments.get::<u64>(8));
    let mut channels = Vec::new();
    for (block, id) in (0..u64::BITS as usize).filter(|id| mask >> id & 1 == 1).enumerate() {
        let mut channel = Channel::new(layout, comm, id);
        work::decode(release, arguments, block, &mut channel);
        channels.push(channel);
    }

    let abort_flag: &AtomicU32 = comm.follow(layout.comm.abort_flag).atomic(0);
    let (mut stall, mut busy_rounds, mut idle_rounds) = (STALL.lock().take(), 0, 0);
    while !channels.is_empty() && abort_flag.load(Acquire) == 0 {
        if let Some((_, time)) = stall.take_if(|(after, _)| *after == busy_rounds) {
            thread::sleep(time);
        }
        let moved = channels.iter_mut().fold(false, |moved, channel| channel.progress() | moved);
        channels.retain(|channel| !channel.is_done());
        (busy_rounds, idle_rounds) =
            if moved { (busy_rounds + 1, 0) } else { (busy_rounds, idle_rounds + 1) };
        match idle_rounds {
            0 => {}
            1..IDLE_YIELDS => thread::yield_now(),
            _ => thread::sleep(IDLE_SLEEP),
        }
    }
    channels.iter_mut().for_each(Channel::run_aborted);
}
