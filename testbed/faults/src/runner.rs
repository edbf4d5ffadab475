//! Runs cases side by side, each on a cluster of its own.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use keel_driver::abi::VERSIONS;
use keel_rig::Cluster;
use keel_rig::fabric::Backend;

use crate::bulk::Bulk;
use crate::cases::{Body, Case, Steps};
use crate::collectives::Collectives;
use crate::figures::Figure;
use crate::full_hosts::FullHosts;
use crate::job::Job;
use crate::scenario::Scenario;
use crate::star::Star;

/// The first version that can fuse devices.
const FUSION_SINCE: u32 = 9;

#[derive(clap::Args)]
pub struct Runner {
    #[arg(skip = Backend::at_hand())]
    pub backend: Backend,
    /// Cases that run side by side. In the guest each needs two rails of its own.
    #[arg(long, global = true, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    pub jobs: u8,
    /// Print the ranks' logs for cases that pass, too.
    #[arg(long, global = true)]
    verbose: bool,
}

impl Runner {
    /// Returns what the cases measured, if all that can run here pass.
    pub fn run(&self, cases: &[Case]) -> Result<Vec<Figure>> {
        let (cases, others): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.runs_on(self.backend));
        ensure!(!cases.is_empty(), "no such case runs on {:?}", self.backend);
        // A failed check is reported with its case.
        panic::set_hook(Box::new(|_| {}));
        let (alone, cases): (Vec<_>, Vec<&Case>) = cases.into_iter().partition(|case| case.runs_alone);
        let next = AtomicUsize::new(0);
        let work = |job| {
            let queue = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            queue.map_while(|index| Some((index, self.run_one(job, cases.get(index)?)))).collect::<Vec<_>>()
        };
        let mut numbered: Vec<_> = thread::scope(|scope| {
            let jobs: Vec<_> = (0..self.jobs.into()).map(|job| scope.spawn(move || work(job))).collect();
            jobs.into_iter().flat_map(|job| job.join().unwrap_or(vec![(0, None)])).collect()
        });
        // The table's rows keep the order of the cases.
        numbered.sort_by_key(|(index, _)| *index);
        let mut outcomes: Vec<_> = numbered.into_iter().map(|(_, figures)| figures).collect();
        outcomes.extend(alone.into_iter().map(|case| self.run_one(0, case)));
        drop(panic::take_hook());
        let failed = outcomes.iter().filter(|figures| figures.is_none()).count();
        if !others.is_empty() {
            println!("{} not run: they need the other back end", others.len());
        }
        println!("{} passed, {failed} failed, on {:?}", outcomes.len() - failed, self.backend);
        ensure!(failed == 0, "{failed} of {} cases failed", outcomes.len());
        Ok(outcomes.into_iter().flatten().flatten().collect())
    }

    fn run_one(&self, slot: usize, case: &Case) -> Option<Vec<Figure>> {
        let (table, cluster) = (table_for(case), |layout| Cluster::with_layout(layout, slot));
        match &case.body {
            Body::Pair(setup, steps) => {
                self.report(case, || Scenario::new(cluster(setup.layout), setup.clone(), table), steps)
            }
            Body::Collectives(setup, steps) => {
                self.report(case, || Collectives::new(cluster(setup.layout), setup), steps)
            }
            Body::FullHosts(setup, steps) => {
                self.report(case, || FullHosts::new(cluster(setup.layout), setup.clone(), table), steps)
            }
            Body::Bulk(setup, steps) => {
                self.report(case, || Bulk::new(cluster(setup.layout), setup.clone(), table), steps)
            }
            Body::Star(setup, steps) => {
                self.report(case, || Star::new(cluster(setup.layout), setup.clone(), table), steps)
            }
        }
    }

    fn report<J: Job>(
        &self,
        case: &Case,
        start_job: impl FnOnce() -> J,
        steps: &Steps<J>,
    ) -> Option<Vec<Figure>> {
        let (start, mut job) = (Instant::now(), None);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let job = job.insert(start_job());
            steps(job);
            job.finish()
        }));
        let shown = job.filter(|_| outcome.is_err() || self.verbose);
        let transcript = shown.map(J::transcript).unwrap_or_default();
        let title = format!("{} (v{}, {:.1} s)", case.name, table_for(case), start.elapsed().as_secs_f32());
        match &outcome {
            Ok(figures) => {
                let shown = figures.iter().filter(|_| !case.is_test || self.verbose);
                let figures: String = shown.map(|figure| format!("        {figure}\n")).collect();
                print!("ok      {title}\n{transcript}{figures}");
            }
            Err(panic) => {
                let cause = panic.downcast_ref().map(String::as_str).or(panic.downcast_ref().copied());
                print!("FAILED  {title}: {}\n{transcript}", cause.unwrap_or("it panicked"));
            }
        }
        outcome.ok()
    }
}

/// Spreads the cases over the table versions. A case keeps its version whatever runs with it.
fn table_for(case: &Case) -> u32 {
    let oldest = match &case.body {
        Body::Pair(setup, _) if setup.chosen.len() > 2 => FUSION_SINCE,
        Body::Pair(..) | Body::Star(..) | Body::FullHosts(..) | Body::Bulk(..) => *VERSIONS.start(),
        // NCCL chooses it.
        Body::Collectives(setup, _) => return setup.release.0,
    };
    oldest + case.name.bytes().map(u32::from).sum::<u32>() % (VERSIONS.end() - oldest + 1)
}
