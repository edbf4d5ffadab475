//! A process that holds one contender's table, and carries out orders.

mod cache;
mod census;
mod local;
mod remote;
mod sampler;

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::path::Path;

use anyhow::Result;
use keel_driver::{Library, Nccl, Net, log, profiler};
use keel_rig::process::{next_order, reply};
use serde_json::{Value, json};

use crate::contender::NCCL_FILE;
use crate::machine;
use crate::orders::Order;

pub const COUNTED_FUNCTION: &str = "keel_bench_counted";

struct Device {
    net: Net,
    index: c_int,
}

pub fn serve(library: &Path) -> Result<()> {
    take_orders(library)
        .inspect_err(|_| log::warnings().iter().for_each(|warning| eprintln!("WARN {warning}")))
}

fn take_orders(library: &Path) -> Result<()> {
    let state =
        (Device::open(library)?, local::Loops::default(), remote::Ends::new(0), cache::Regions::default());
    // Exiting frees thousands of connections faster than closing them does.
    let (device, local, remote, cache) = &mut *ManuallyDrop::new(state);
    while let Some(order) = next_order() {
        reply(&match order {
            Order::Grow { total, threads } => json!(local.grow(device, total, threads)?),
            Order::Reshape(shape) => json!(local.reshape(shape)?),
            Order::Count { load, repeats } => json!(local.count(load, repeats)?),
            Order::CountVisits { rounds } => json!(local.count_visits(rounds)?),
            Order::CountWork => json!(local.count_work()?),
            Order::Profile(on) => {
                profiler::record(on);
                json!(profiler::events().len())
            }
            Order::BeginStep => {
                // SAFETY: that is its signature in keel.h.
                unsafe { Library::open(library)?.function::<extern "C" fn()>("minibatch_begin_hook") }?();
                Value::Null
            }
            Order::Time { load, repeats, threads, span } => {
                sampler::watch(library)?;
                json!(local.time(load, repeats, threads, span)?)
            }
            Order::HitCache { regions, span } => json!(cache.time_hits(device, regions, span)?),
            Order::Reserve { bytes } => {
                *remote = remote::Ends::new(bytes);
                Value::Null
            }
            Order::Listen { count } => json!(remote.listen(device, count)?),
            Order::Connect { handles, width } => json!(remote.connect(device, &handles, width)?),
            Order::Accept { width } => json!(remote.accept(width)?),
            Order::RunTraffic { traffic, messages, is_sender } => {
                json!(remote.run_traffic(traffic, messages, is_sender)?)
            }
            Order::ProcessorTime => json!(census::processor_time()),
            Order::Resident => json!(machine::kibibytes("/proc/self/smaps_rollup", "Rss")?),
            Order::Objects => json!(census::objects()?),
            Order::Packets => json!(census::packets(std::env::var("NCCL_IB_HCA")?.trim_start_matches('='))?),
        });
    }
    Ok(())
}

impl Device {
    /// The one that `NCCL_IB_HCA` leaves, or the fusion of several.
    fn open(library: &Path) -> Result<Self> {
        let table = match library.ends_with(NCCL_FILE) {
            true => Nccl::open(library)?.verbs_table()?,
            false => Library::open(library)?.table(12)?,
        };
        profiler::offer();
        let net = table.open()?;
        let members: Vec<_> = (0..net.devices()?).collect();
        anyhow::ensure!(!members.is_empty(), "{} found no device", library.display());
        let index = if members.len() == 1 { 0 } else { net.fuse(&members)? };
        Ok(Self { net, index })
    }
}
