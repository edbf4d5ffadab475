//! Runs cases side by side, each on a fabric and two processes of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use keel_driver::abi::VERSIONS;

use crate::cases::Case;
use crate::fabric::Backend;
use crate::rig::{Figure, Rig};

/// The first version that can fuse devices.
const FUSION_SINCE: u32 = 9;

pub struct Runner {
    pub backend: Backend,
    pub jobs: usize,
    pub verbose: bool,
}

impl Runner {
    /// Returns what the cases measured, if all pass.
    pub fn run(&self, cases: &[Case]) -> Result<Vec<Figure>> {
        let next = AtomicUsize::new(0);
        let work = |job| {
            let queue = std::iter::from_fn(|| cases.get(next.fetch_add(1, Ordering::Relaxed)));
            queue.map(|case| self.report(job, case)).collect::<Vec<_>>()
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let jobs: Vec<_> = (0..self.jobs).map(|job| scope.spawn(move || work(job))).collect();
            jobs.into_iter().flat_map(|job| job.join().expect("a job panicked")).collect()
        });
        let failed = outcomes.iter().filter(|figures| figures.is_none()).count();
        println!("{} passed, {failed} failed, on {:?}", outcomes.len() - failed, self.backend);
        ensure!(failed == 0, "{failed} of {} cases failed", outcomes.len());
        Ok(outcomes.into_iter().flatten().flatten().collect())
    }

    fn report(&self, job: usize, case: &Case) -> Option<Vec<Figure>> {
        let (start, table, mut transcript) = (Instant::now(), table_for(case), String::new());
        let outcome = self.backend.fabric(job, case.setup.layout).and_then(|fabric| {
            let mut rig = Rig::new(fabric, case.setup.clone(), table)?;
            let outcome = (case.run)(&mut rig).and_then(|()| rig.finish());
            if outcome.is_err() || self.verbose {
                transcript = rig.transcript();
            }
            outcome.map(|()| rig.figures)
        });
        let title = format!("{} (v{table}, {:.1} s)", case.name, start.elapsed().as_secs_f32());
        match &outcome {
            Ok(_) => print!("ok      {title}\n{transcript}"),
            Err(error) => print!("FAILED  {title}: {error:#}\n{transcript}"),
        }
        outcome.ok()
    }
}

/// Spreads the cases over the table versions. A case keeps its version whatever runs with it.
fn table_for(case: &Case) -> u32 {
    let oldest = if case.setup.chosen.len() > 2 { FUSION_SINCE } else { *VERSIONS.start() };
    oldest + case.name.bytes().map(u32::from).sum::<u32>() % (VERSIONS.end() - oldest + 1)
}
