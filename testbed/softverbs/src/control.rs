//! Answers `softverbs-control`.

use std::ffi::{CStr, CString, c_char};
use std::os::fd::IntoRawFd;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde_json::Value;
use softverbs_control::{Command, LiveObjects};

use crate::lock;
use crate::node::Node;
use crate::node::process::Process;

/// Takes a command as JSON, and returns the answer as JSON for the caller to `free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_control(command: *const c_char) -> *mut c_char {
    // SAFETY: the caller passes a C string.
    let command = serde_json::from_slice(unsafe { CStr::from_ptr(command) }.to_bytes());
    let answer = command.map_err(|error| error.to_string()).and_then(execute);
    let answer = CString::new(serde_json::to_vec(&answer).unwrap_or_default()).unwrap_or_default();
    // SAFETY: the answer is a C string.
    unsafe { libc::strdup(answer.as_ptr()) }
}

fn execute(command: Command) -> Result<Value, String> {
    let process = Process::get();
    let faults = &process.faults;
    let nodes = lock(&process.nodes).clone();
    match command {
        Command::Enter(topology) => {
            *lock(&process.entered) = Some(topology);
            Ok(Value::Null)
        }
        Command::InjectCall(fault) => {
            faults.edit(|plan| plan.calls.push(fault));
            Ok(Value::Null)
        }
        Command::InjectWork(fault) => {
            faults.edit(|plan| plan.work.push(fault));
            Ok(Value::Null)
        }
        Command::ClearFaults => {
            faults.edit(|plan| plan.calls.drain(..).len() + plan.work.drain(..).len()).answer()
        }
        Command::Calls(verb) => faults.calls(verb).answer(),
        Command::SlowCalls => faults.slow_calls().answer(),
        Command::Live => live(&nodes).answer(),
        Command::Mrs => {
            let of =
                |node: &Node| lock(&node.objects).mrs.values().map(|mr| mr.info.clone()).collect::<Vec<_>>();
            nodes.into_iter().flat_map(of).collect::<Vec<_>>().answer()
        }
        Command::Qps => {
            nodes.into_iter().flat_map(Node::qps).map(|qp| qp.info()).collect::<Vec<_>>().answer()
        }
        Command::LogWork(on) => {
            faults.edit(|plan| plan.logging = on);
            Ok(Value::Null)
        }
        Command::TakeWorkLog => faults.edit(|plan| std::mem::take(&mut plan.log)).answer(),
        Command::BytesWritten(device) => {
            let node = process.node().map_err(|errno| format!("no fabric: errno {errno}"))?;
            let nic = node.nics().iter().find(|nic| nic.spec.name == device);
            nic.ok_or(format!("no device {device}"))?.bytes_written.load(Relaxed).answer()
        }
        Command::AllocateGpu { len, needs_flush } => {
            process.gpu.allocate(len, needs_flush).map_err(|error| error.to_string())?.answer()
        }
        Command::ExportDmaBuf { address, len } => {
            let dma_buf = process.gpu.export_dma_buf(address as u64, len as u64);
            dma_buf.map_err(|error| error.to_string())?.into_raw_fd().answer()
        }
        Command::FreeGpu(address) => {
            process.gpu.free(address as u64);
            Ok(Value::Null)
        }
    }
}

trait Answer: Serialize {
    fn answer(&self) -> Result<Value, String> {
        serde_json::to_value(self).map_err(|error| error.to_string())
    }
}

impl<T: Serialize> Answer for T {}

fn live(nodes: &[&Node]) -> LiveObjects {
    let mut live = LiveObjects::default();
    for node in nodes {
        live.contexts += lock(&node.objects).contexts.len() as u32;
        for nic in node.nics() {
            live.pds += nic.pds.count();
            live.mrs += nic.mrs.count();
            live.cqs += nic.cqs.count();
            live.qps += nic.qps.count();
        }
    }
    live
}
