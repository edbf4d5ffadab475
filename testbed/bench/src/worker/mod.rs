//! A process that holds one contender's table, and carries out orders.

mod local;

use std::ffi::c_int;
use std::io;
use std::path::Path;

use anyhow::Result;
use keel_driver::{Library, Nccl, Net, log};
use serde_json::{Value, json};

use crate::contender::NCCL_FILE;
use crate::protocol::Order;

pub const COUNTED_FUNCTION: &str = "keel_bench_counted";

struct State {
    net: Net,
    device: c_int,
}

/// `devices` names one device, or several to fuse.
pub fn serve(library: &Path, devices: &str) -> Result<()> {
    let outcome = State::open(library, devices).and_then(|mut state| {
        for line in io::stdin().lines() {
            println!("{}", state.carry_out(serde_json::from_str(&line?)?)?);
        }
        Ok(())
    });
    outcome.inspect_err(|_| log::warnings().iter().for_each(|warning| eprintln!("WARN {warning}")))
}

impl State {
    fn open(library: &Path, devices: &str) -> Result<Self> {
        let table = match library.ends_with(NCCL_FILE) {
            true => Nccl::open(library)?.verbs_table()?,
            false => Library::open(library)?.table(12)?,
        };
        let net = table.open()?;
        let members = devices.split(',').map(|name| net.device_named(name)).collect::<Result<Vec<_>, _>>()?;
        let device = if let [only] = members[..] { only } else { net.fuse(&members)? };
        Ok(Self { net, device })
    }

    fn carry_out(&mut self, order: Order) -> Result<Value> {
        Ok(match order {
            Order::Count { load, repeats } => {
                json!(local::Loop::new(&self.net, self.device)?.count(load, repeats)?)
            }
        })
    }
}
