//! Streams and events. A stream has a thread only while it has tasks, so that a job's threads can be counted.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::thread;

use parking_lot::{Condvar, Mutex};

/// `cudaStreamPerThread`, the highest of the handles that stand for a default stream.
const MAX_DEFAULT_HANDLE: usize = 2;

static DEFAULT: LazyLock<Arc<Stream>> = LazyLock::new(Arc::default);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Stream {
    queue: Mutex<Queue>,
    progress: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Task>,
    queued: u64,
    done: u64,
}

/// A `cudaStream_t` or `hipStream_t`. Functions take it on trust, as CUDA's do.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct StreamHandle(usize);

/// The point that a stream reaches when its first `tasks` are done.
#[derive(Clone)]
pub struct Position {
    stream: Arc<Stream>,
    tasks: u64,
}

/// What a `cudaEvent_t` or `hipEvent_t` points to. One that was never recorded has passed.
#[derive(Default)]
pub struct Event(Mutex<Option<Position>>);

impl StreamHandle {
    pub const DEFAULT: Self = Self(0);

    pub fn create() -> Self {
        Self(Arc::into_raw(Arc::<Stream>::default()) as usize)
    }

    /// Tasks that are queued still run.
    pub fn destroy(self) {
        // SAFETY: the handle is from `create`, and is destroyed once.
        drop(unsafe { Arc::from_raw(self.0 as *const Stream) });
    }

    pub fn id(self) -> u64 {
        Arc::as_ptr(&self.stream()) as u64
    }

    pub fn enqueue(self, task: impl FnOnce() + Send + 'static) {
        let stream = self.stream();
        let mut queue = stream.queue.lock();
        if queue.done == queue.queued {
            let stream = stream.clone();
            thread::Builder::new().name("stand-in".into()).spawn(move || stream.run()).expect("no thread");
        }
        queue.waiting.push_back(Box::new(task));
        queue.queued += 1;
    }

    pub fn end(self) -> Position {
        let stream = self.stream();
        let tasks = stream.queue.lock().queued;
        Position { stream, tasks }
    }

    fn stream(self) -> Arc<Stream> {
        if self.0 <= MAX_DEFAULT_HANDLE {
            return DEFAULT.clone();
        }
        // SAFETY: the handle is from `create`, and not yet destroyed.
        unsafe {
            Arc::increment_strong_count(self.0 as *const Stream);
            Arc::from_raw(self.0 as *const Stream)
        }
    }
}

impl Stream {
    /// It has the C ABI so that a task's panic ends the process, instead of leaving the stream stuck.
    extern "C" fn run(&self) {
        let mut queue = self.queue.lock();
        while let Some(task) = queue.waiting.pop_front() {
            parking_lot::MutexGuard::unlocked(&mut queue, task);
            queue.done += 1;
            self.progress.notify_all();
        }
    }
}

impl Position {
    pub fn has_passed(&self) -> bool {
        self.stream.queue.lock().done >= self.tasks
    }

    pub fn wait(&self) {
        self.stream.progress.wait_while(&mut self.stream.queue.lock(), |queue| queue.done < self.tasks);
    }
}

impl Event {
    pub fn record(&self, stream: StreamHandle) {
        *self.0.lock() = Some(stream.end());
    }

    /// Where it was recorded, unless its stream has passed that.
    pub fn pending(&self) -> Option<Position> {
        self.0.lock().clone().filter(|position| !position.has_passed())
    }
}
