//! Answers `softverbs-control`.

use std::error::Error;
use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};
use softverbs_control::{Command, LiveObjects};

use crate::lock;
use crate::node::Node;
use crate::node::process::Process;

/// Takes a command as JSON, and returns the answer as JSON for the caller to `free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_control(command: *const c_char) -> *mut c_char {
    // SAFETY: the caller passes a C string.
    let command = serde_json::from_slice(unsafe { CStr::from_ptr(command) }.to_bytes());
    let answer = command.map_err(Box::from).and_then(execute).map_err(|error| error.to_string());
    let answer = CString::new(serde_json::to_vec(&answer).unwrap_or_default()).unwrap_or_default();
    // SAFETY: the answer is a C string.
    unsafe { libc::strdup(answer.as_ptr()) }
}

fn execute(command: Command) -> Result<Value, Box<dyn Error>> {
    let process = Process::get();
    let faults = &process.faults;
    let nodes = lock(&process.nodes).clone();
    Ok(match command {
        Command::Enter(topology) => {
            *lock(&process.entered) = Some(topology);
            Value::Null
        }
        Command::InjectCall(fault) => json!(faults.edit(|plan| plan.calls.push(fault))),
        Command::InjectWork(fault) => json!(faults.edit(|plan| plan.work.push(fault))),
        Command::ClearFaults => {
            json!(faults.edit(|plan| plan.calls.drain(..).len() + plan.work.drain(..).len()))
        }
        Command::Calls(verb) => json!(faults.calls(verb)),
        Command::SlowCalls => json!(faults.slow_calls()),
        Command::Live => json!(live(&nodes)),
        Command::Mrs => {
            let of =
                |node: &Node| lock(&node.objects).mrs.values().map(|mr| json!(mr.info)).collect::<Vec<_>>();
            nodes.into_iter().flat_map(of).collect()
        }
        Command::Qps => nodes.into_iter().flat_map(Node::qps).map(|qp| json!(qp.info())).collect(),
        Command::LogWork(on) => json!(faults.edit(|plan| plan.logging = on)),
        Command::TakeWorkLog => json!(faults.edit(|plan| std::mem::take(&mut plan.log))),
        Command::BytesWritten(device) => {
            let node = process.node().map_err(io::Error::from_raw_os_error)?;
            let nic = node.nics().iter().find(|nic| nic.spec.name == device);
            json!(nic.ok_or(format!("no device {device}"))?.bytes_written.load(Relaxed))
        }
        Command::UseGpu(gpu) => json!(process.gpu.select(gpu)),
        Command::AllocateGpu { len, needs_flush } => json!(process.gpu.allocate(len, needs_flush)?),
        Command::ExportDmaBuf { address, len } => {
            json!(process.gpu.export_dma_buf(address as u64, len as u64)?.into_raw_fd())
        }
        Command::FreeGpu(address) => json!(process.gpu.free(address as u64)),
    })
}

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
