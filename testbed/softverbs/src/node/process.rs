//! The library's global state, which a forked child replaces with its own.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, Once};

use softverbs_control::Topology;

use crate::faults::Faults;
use crate::gpu::GpuHeap;
use crate::node::Node;
use crate::{Result, errno_of, fence, lock};

#[derive(Default)]
pub struct Process {
    /// Overrides the environment.
    pub entered: Mutex<Option<Topology>>,
    pub nodes: Mutex<Vec<&'static Node>>,
    pub gpu: GpuHeap,
    pub faults: Faults,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

impl Process {
    #[inline]
    pub fn get() -> &'static Self {
        // SAFETY: the pointer is null or a box that is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }.unwrap_or_else(Self::start)
    }

    #[cold]
    fn start() -> &'static Self {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            CURRENT.store(Box::into_raw(Box::default()), Release);
            // SAFETY: the library is never unloaded, so the handlers stay valid.
            unsafe {
                libc::pthread_atfork(None, None, Some(restart_in_child));
                libc::atexit(leave_fabrics);
            }
        });
        Self::get()
    }

    /// This process's place on the fabric that is selected now.
    pub fn node(&'static self) -> Result<&'static Node> {
        let entered = lock(&self.entered).clone();
        let joined = entered
            .map_or_else(Topology::from_environment, Ok)
            .map_err(std::io::Error::other)
            .and_then(|topology| {
                let (mut nodes, wanted) = (lock(&self.nodes), topology.encode());
                if let Some(node) = nodes.iter().find(|node| node.dir.topology.encode() == wanted) {
                    return Ok(*node);
                }
                Node::join(self, topology).inspect(|node| nodes.push(node))
            });
        joined.inspect_err(|error| eprintln!("softverbs: cannot join the fabric: {error}")).map_err(errno_of)
    }
}

/// The parent's locks may be held by threads that the child lacks, so its state is abandoned.
extern "C" fn restart_in_child() {
    fence::forget_thread_id();
    let entered = Process::get().entered.try_lock().ok().and_then(|entered| entered.clone());
    CURRENT.swap(Box::into_raw(Box::new(Process { entered: entered.into(), ..Process::default() })), AcqRel);
}

extern "C" fn leave_fabrics() {
    if let Ok(nodes) = Process::get().nodes.try_lock() {
        nodes.iter().for_each(|node| node.dir.leave());
    }
}
