//! The one thread of a node. It retries held work and delivers events, and otherwise sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use softverbs_control::shared::{Event, SharedState};
use softverbs_control::{EVENT_DEVICE_FATAL, EVENT_QP_FATAL};

use crate::events::AsyncEvent;
use crate::lock;
use crate::node::{Node, memory};

const TICK: Duration = Duration::from_micros(200);
const SLOWEST_TICK: Duration = Duration::from_millis(20);

/// Starts the thread, which first runs `join`, since membership lasts as long as the claiming thread.
pub fn start(
    shared: &SharedState,
    join: impl FnOnce() -> Option<&'static Node> + Send + 'static,
) -> io::Result<&'static Node> {
    let (sender, receiver) = mpsc::channel();
    let first_event = shared.event_count();
    thread::Builder::new().name("softverbs".into()).spawn(move || {
        block_signals();
        if let Some(node) = join() {
            sender.send(node).ok();
            run(node, first_event);
        }
    })?;
    receiver.recv().map_err(|_| io::Error::other("too many processes are on it"))
}

fn block_signals() {
    // SAFETY: the set is filled before it is used.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
    }
}

fn run(node: &'static Node, mut event_cursor: u32) -> ! {
    let member = node.local.member;
    loop {
        let wakeups = member.wakeups();
        while let Some(event) = node.shared().next_event(&mut event_cursor) {
            deliver(node, event, event_cursor);
        }
        if node.arena().violated.swap(false, SeqCst) {
            node.qps().iter().for_each(|qp| qp.notice_violation());
        }
        member.sleep(wakeups, retry_held_work(node));
    }
}

/// Returns when to try again, if any work is still held.
fn retry_held_work(node: &Node) -> Option<Duration> {
    let started = Instant::now();
    let mut qps = mem::take(&mut *lock(&node.held));
    let mut soonest = Duration::MAX;
    qps.retain(|qp| {
        qp.upgrade().and_then(|qp| qp.retry()).inspect(|&pause| soonest = soonest.min(pause)).is_some()
    });
    let mut held = lock(&node.held);
    held.append(&mut qps);
    // Thousands of held QPs must not take a whole core.
    let pause = started.elapsed().min(TICK * held.len() as u32);
    let pause = pause.max(soonest).clamp(TICK, SLOWEST_TICK);
    (!held.is_empty()).then_some(pause)
}

fn deliver(node: &Node, event: Event, events_so_far: u32) {
    let Some(nic) = node.nics().iter().find(|nic| nic.port_ids.contains(&event.port)) else { return };
    let mut contexts = lock(&node.objects).contexts.clone();
    contexts.retain(|context| ptr::eq(context.nic, nic) && context.events_before_open < events_so_far);
    for context in contexts.iter().filter(|context| !context.association.is_torn_down()) {
        let qps = || node.qps().into_iter().filter(|qp| Arc::ptr_eq(&qp.pd.context, context));
        if event.kind == EVENT_QP_FATAL {
            qps().for_each(|qp| qp.fail_with_event(event.kind));
            continue;
        }
        if event.kind == EVENT_DEVICE_FATAL && context.association.is_lost() {
            context.association.tear_down();
            qps().for_each(|qp| qp.fail());
            memory::flush_writes_of(nic);
        } else if event.kind == EVENT_DEVICE_FATAL && node.shared().ports[event.port].fatal.load(Relaxed) {
            qps().for_each(|qp| qp.fail());
        }
        context
            .events
            .push(AsyncEvent { element: event.port - nic.port_ids.start + 1, kind: event.kind.into() });
    }
}
