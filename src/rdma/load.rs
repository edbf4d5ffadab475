//! A load probe's writes: as many as the path takes, for a while.

use std::time::{Duration, Instant};

use super::aux_qp::AuxQp;
use crate::control::message::RemoteBlock;

/// Every write moves the same buffer of zeros.
pub const WRITE_LEN: u32 = 64 << 10;
/// Enough for 400 Gb/s at a round trip of 80 µs.
pub const DEPTH: u32 = 63;
/// Each completion adds one to the window, so a slow link is not left with a long queue.
const FIRST_WINDOW: u64 = 4;
/// A fast path has shown its rate by then, in a few milliseconds.
const MAX_WRITES: u64 = 2048;
/// It polls without a pause until nothing has completed for this long.
const MAX_SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(500);

/// Returns the bytes a second that were acknowledged. It blocks for up to `time`, and leaves writes in flight.
pub fn measure(qp: &mut AuxQp, target: RemoteBlock, time: Duration, is_cancelled: impl Fn() -> bool) -> u64 {
    let began = Instant::now();
    let mut moved_at = began;
    while qp.completed() < MAX_WRITES && began.elapsed() < time && !is_cancelled() {
        let before = qp.completed();
        let room = (FIRST_WINDOW + 2 * before).min(MAX_WRITES).saturating_sub(qp.posted()).min(qp.room());
        if (0..room).try_for_each(|_| qp.post_load(target)).and_then(|()| qp.poll()).is_err() {
            return rate(qp, time);
        }
        if qp.completed() > before {
            moved_at = Instant::now();
        } else if moved_at.elapsed() > MAX_SPIN {
            std::thread::sleep(NAP);
        }
    }
    rate(qp, began.elapsed())
}

fn rate(qp: &AuxQp, time: Duration) -> u64 {
    ((qp.completed() * u64::from(WRITE_LEN)) as f64 / time.as_secs_f64()) as u64
}
