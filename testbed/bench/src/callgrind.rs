//! Counts a transport's own events with callgrind: those of its library, and of whatever it calls but verbs.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use keel_rig::process::Process;
use keel_rig::{Cluster, Side};

use crate::bench::{Bench, start_worker};
use crate::contender::Transport;
use crate::orders::{Load, Order};
use crate::worker::COUNTED_FUNCTION;

const CALLGRIND: &str =
    "valgrind --quiet --tool=callgrind --fair-sched=yes --compress-strings=no --compress-pos=no";

#[derive(Clone, Copy)]
pub enum Event {
    Instructions,
    /// Reads and writes that miss a simulated cache of the 256 lines last used.
    DataMisses,
}

impl Event {
    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Instructions => &[],
            Self::DataMisses => &["--cache-sim=yes", "--D1=16384,256,64", "--LL=1048576,2,64"],
        }
    }

    /// The columns of a profile that add up to it.
    fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Instructions => &["Ir"],
            Self::DataMisses => &["D1mr", "D1mw"],
        }
    }
}

/// A worker under callgrind, which starts with one connection.
pub struct Counter {
    pub worker: Process,
    event: Event,
    library: PathBuf,
    /// How the paths of its profiles begin.
    stem: String,
    profiles: usize,
}

impl Counter {
    /// Each of `settings` is `NAME=value`.
    pub fn start(
        bench: &Bench,
        cluster: &Cluster,
        transport: &Transport,
        event: Event,
        settings: &[&str],
    ) -> Result<Self> {
        let stem = bench.options.folder().join(format!("callgrind.{}", transport.name.replace('/', "_")));
        let stem = stem.display().to_string();
        let [collect, dump] =
            ["toggle-collect", "dump-after"].map(|option| format!("--{option}={COUNTED_FUNCTION}"));
        let file = format!("--callgrind-out-file={stem}");
        let valgrind: Vec<_> = CALLGRIND.split(' ').chain([&*collect, &dump, &file]).collect();
        let wrapper = [&["env"], settings, &valgrind, event.options()].concat();
        let mut worker = start_worker(cluster, Side::A, transport, &wrapper)?;
        worker.ask::<f64>(&Order::Grow { total: 1, threads: 1 })?;
        Ok(Self { worker, event, library: transport.library.clone(), stem, profiles: 0 })
    }

    /// Runs a load on the first connection, and gives the events of one repeat.
    pub fn count(&mut self, name: &str, load: Load, repeats: usize) -> Result<f64> {
        self.count_order(name, &Order::Count { load, repeats }, repeats)
    }

    /// Gives the events of an order, divided by `repeats`. It keeps the profile under `name`, and in `name.txt` the
    /// share of each function.
    pub fn count_order(&mut self, name: &str, order: &Order, repeats: usize) -> Result<f64> {
        self.worker.ask::<()>(order)?;
        self.profiles += 1;
        let kept = format!("{}.{name}", self.stem);
        fs::rename(format!("{}.{}", self.stem, self.profiles), &kept).context("callgrind left no profile")?;
        let profile = fs::read_to_string(&kept)?;
        let costs = own_costs(&profile, &self.library, self.event)?;
        let each = |count: u64| count as f64 / repeats as f64;
        let lines = costs.iter().map(|&(function, count)| format!("{:9.1}  {function}\n", each(count)));
        fs::write(kept + ".txt", lines.collect::<String>())?;
        Ok(each(costs.iter().map(|(_, count)| count).sum()))
    }
}

/// From a profile with no compression: the library's functions, and the outside ones that they call with all
/// that those call in turn. The costliest comes first.
fn own_costs<'a>(profile: &'a str, library: &Path, event: Event) -> Result<Vec<(&'a str, u64)>> {
    let heading = profile.lines().find_map(|line| line.strip_prefix("events: "));
    let columns = heading.context("the profile names no events")?.split(' ');
    let mut costs = HashMap::new();
    let (mut object, mut function, mut callee_object, mut callee) = ("", "", None, None);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("ob", name)) => object = name,
            Some(("fn", name)) => function = name,
            Some(("cob", name)) => callee_object = Some(name),
            Some(("cfn", name)) => callee = Some(name),
            None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                let cells = columns.clone().zip(line.split(' ').skip(1));
                let wanted = cells.filter(|(column, _)| event.columns().contains(column));
                let count: u64 = wanted.map(|(_, cell)| cell.parse::<u64>()).sum::<Result<_, _>>()?;
                let payer = match (callee.take(), callee_object.take().unwrap_or(object)) {
                    _ if Path::new(object) != library => continue,
                    // Waiting for a comm's lock is an artefact of valgrind, which runs one thread at a time.
                    _ if function.ends_with("SpinLock::wait") => continue,
                    (None, _) => function,
                    (Some(_), to) if to == object || to.contains("/libibverbs.so") => continue,
                    (Some(callee), _) if callee.starts_with("keel_driver::profiler") => continue,
                    (Some(callee), _) => callee,
                };
                *costs.entry(payer).or_default() += count;
            }
            _ => {}
        }
    }
    ensure!(!costs.is_empty(), "the profile has nothing from {}", library.display());
    let mut costs: Vec<_> = costs.into_iter().collect();
    costs.sort_by_key(|&(function, count)| (std::cmp::Reverse(count), function));
    Ok(costs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libc_counts_only_when_the_plugin_calls_it() {
        let profile = "events: Ir\nob=/driver\nfn=main\n1 1000\ncob=/plugin\ncfn=isend\ncalls=1 5\n1 547\n\
            ob=/plugin\nfn=isend\n5 30\ncfn=post\ncalls=1 9\n6 510\ncob=/libc\ncfn=memset\ncalls=1 0\n7 7\n\
            fn=post\n9 10\ncob=/lib/libibverbs.so.1\ncfn=post_send\ncalls=1 0\n9 500\n\
            fn=RawSpinLock::wait\n3 9000\n\
            ob=/libc\nfn=memset\n0 207\n";
        let costs = own_costs(profile, Path::new("/plugin"), Event::Instructions).unwrap();
        assert_eq!(costs, [("isend", 30), ("post", 10), ("memset", 7)]);
    }

    #[test]
    fn misses_add_up_reads_and_writes_and_a_line_may_leave_out_its_zeros() {
        let profile =
            "events: Ir Dr Dw I1mr D1mr D1mw ILmr\nob=/plugin\nfn=isend\n5 900 80 70 60 3 2 50\n6 10 1\n";
        assert_eq!(own_costs(profile, Path::new("/plugin"), Event::DataMisses).unwrap(), [("isend", 5)]);
    }
}
