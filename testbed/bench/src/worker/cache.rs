//! Registrations that hit the cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use keel_driver::{Buffer, Pair, Raw, Registration};

use super::Device;

const REGION: usize = 4096;
/// Leaves a gap between regions at any page size, so that none can be merged.
const PITCH: usize = 128 << 10;
const BATCH: usize = 256;
/// A prime, so that the hits jump about and reach every region.
const STRIDE: usize = 7919;

#[derive(Default)]
pub struct Regions(Option<(Pair, Vec<Registration>)>);

impl Regions {
    pub fn time_hits(&mut self, device: &Device, count: usize, span: Duration) -> Result<f64> {
        if self.0.is_none() {
            let (pair, memory) = (device.net.pair(device.index, device.index)?, Buffer::new(count * PITCH));
            let register = |at| pair.send.register(&memory.part(at * PITCH..at * PITCH + REGION));
            let held = (0..count).map(register).collect::<Result<_, _>>()?;
            self.0 = Some((pair, held));
        }
        let (pair, held) = self.0.as_ref().expect("it was just made");
        let (table, comm, kind) = (pair.send.table(), pair.send.raw(), held[0].kind());
        let (begin, mut spent, mut hits) = (Instant::now(), Duration::ZERO, 0);
        while begin.elapsed() < span {
            let regions: [_; BATCH] =
                std::array::from_fn(|at| held[(hits + at) * STRIDE % held.len()].as_ptr());
            let start = Instant::now();
            // SAFETY: the comm is open, and `held` keeps the memory.
            let outcomes = regions.map(|region| unsafe { table.reg_mr(comm, region, REGION, kind) });
            spent += start.elapsed();
            hits += BATCH;
            for (code, handle) in outcomes {
                code.check("regMr")?;
                anyhow::ensure!(![Raw::NULL, Raw::JUNK].contains(&handle), "regMr gave no handle");
                // SAFETY: this is the handle's only use.
                unsafe { table.dereg_mr(comm, handle) }.check("deregMr")?;
            }
        }
        Ok(spent.as_secs_f64() / hits as f64)
    }
}
