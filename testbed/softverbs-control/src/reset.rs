//! A driver's reset of a device, step by step as Linux does it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use crate::fabric::{EVENT_PORT_ERR, Link};
use crate::topology::Device;

pub const EVENT_QP_FATAL: u16 = 1;
/// From the first `EIO` to the fatal event, in [`Reset::run`].
const TEARDOWN_TIME: Duration = Duration::from_millis(20);

/// How drivers differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResetStyle {
    pub first_event: FirstEvent,
    /// Destroying an object gives `EIO` too.
    pub refuses_destroys: bool,
    /// The device returns with `_r1`, and so on, after its name. Tests go on using the first name.
    pub renames: bool,
}

/// What comes before the first `EIO`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FirstEvent {
    #[default]
    None,
    /// As from irdma.
    PortError,
    /// As from bnxt_re: every QP goes to the error state, with an event.
    QpFatal,
}

/// A device's part of the shared state.
#[repr(C)]
pub struct ResetState {
    /// How many resets have begun. A context that was opened at a lower count is dead.
    pub count: AtomicU32,
    pub renames: AtomicU32,
    pub is_absent: AtomicBool,
    pub refuses_destroys: AtomicBool,
}

impl ResetState {
    /// The name under which verbs and sysfs list the device.
    pub fn name(&self, device: &Device) -> String {
        match self.renames.load(SeqCst) {
            0 => device.name.clone(),
            renames => format!("{}_r{renames}", device.name),
        }
    }
}

/// The resets of one device.
#[derive(Clone, Copy)]
pub struct Reset<'a> {
    pub(crate) link: Link<'a>,
    pub(crate) style: ResetStyle,
}

impl Reset<'_> {
    /// The device leaves the list, and its contexts give `EIO` from now on. Its QPs still run.
    pub fn begin(self) {
        match self.style.first_event {
            FirstEvent::None => {}
            FirstEvent::PortError => self.link.raise_event(EVENT_PORT_ERR),
            FirstEvent::QpFatal => self.link.raise_event(EVENT_QP_FATAL),
        }
        let state = self.link.reset_state();
        state.is_absent.store(true, SeqCst);
        state.refuses_destroys.store(self.style.refuses_destroys, SeqCst);
        state.count.fetch_add(1, SeqCst);
    }

    /// Its QPs stop, with no completions, and then the fatal event comes.
    pub fn tear_down(self) {
        self.link.kill_device();
    }

    /// [`Self::begin`], and 20 ms later [`Self::tear_down`].
    pub fn run(self) {
        self.begin();
        std::thread::sleep(TEARDOWN_TIME);
        self.tear_down();
    }

    /// The device returns, with the same GUID and addresses. It also ends [`Link::kill_device`].
    pub fn finish(self) {
        let (state, device) = (self.link.reset_state(), self.link.device());
        if self.style.renames {
            let before = state.name(device);
            state.renames.fetch_add(1, SeqCst);
            let class = self.link.fabric().sysfs().join("class/infiniband");
            std::fs::rename(class.join(before), class.join(state.name(device))).expect("cannot update sysfs");
        }
        self.link.set_fatal(false);
        state.is_absent.store(false, SeqCst);
    }
}
