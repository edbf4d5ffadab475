//! Own instructions, by callgrind: those of the transport's library, and of whatever it calls but verbs.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use keel_rig::process::Process;
use keel_rig::{Cluster, Side};

use crate::bench::{self, Bench, start_worker};
use crate::contender::Transport;
use crate::orders::{Load, Order};
use crate::results::{Bound, Figure, Measurement};
use crate::worker::COUNTED_FUNCTION;

const CALLGRIND: &str =
    "valgrind --quiet --tool=callgrind --fair-sched=yes --compress-strings=no --compress-pos=no";
const REPEATS: usize = 4096;

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let loads = [
        (
            "lone",
            Load::Single,
            Figure::new("Own instructions, one message", "").versus_baseline(Bound::AtMost(0.5)),
        ),
        ("window", Load::Window, Figure::new("Own instructions, 8 receives posted", "")),
        ("empty-test", Load::EmptyTest, Figure::new("Own instructions, empty test", "")),
    ];
    for transport in &bench.transports {
        let cluster = bench::softverbs();
        let mut counter = Counter::start(bench, &cluster, transport, &[])?;
        let mut summary = String::new();
        for (name, load, figure) in &loads {
            let profile = counter.profile(name, *load, REPEATS)?;
            let costs = own_costs(&profile, &transport.library)?;
            let each = |count: u64| count as f64 / REPEATS as f64;
            out.record(figure.clone(), &transport.name, each(costs.iter().map(|(_, count)| count).sum()));
            summary += &format!("{}\n", figure.name);
            summary
                .extend(costs.iter().map(|&(function, count)| format!("{:9.1}  {function}\n", each(count))));
        }
        fs::write(format!("{}.txt", counter.stem), summary)?;
    }
    Ok(())
}

/// A worker under callgrind, with one connection.
pub struct Counter {
    pub worker: Process,
    /// How the paths of its profiles begin.
    stem: String,
    profiles: usize,
}

impl Counter {
    /// Each of `settings` is `NAME=value`.
    pub fn start(bench: &Bench, cluster: &Cluster, transport: &Transport, settings: &[&str]) -> Result<Self> {
        let stem = bench.options.folder().join(format!("callgrind.{}", transport.name.replace('/', "_")));
        let stem = stem.display().to_string();
        let [collect, dump] =
            ["toggle-collect", "dump-after"].map(|option| format!("--{option}={COUNTED_FUNCTION}"));
        let file = format!("--callgrind-out-file={stem}");
        let valgrind: Vec<_> = CALLGRIND.split(' ').chain([&*collect, &dump, &file]).collect();
        let mut worker =
            start_worker(cluster, Side::A, transport, &[&["env"], settings, &valgrind].concat())?;
        worker.ask::<f64>(&Order::Grow { total: 1, threads: 1 })?;
        Ok(Self { worker, stem, profiles: 0 })
    }

    /// Runs a load, and returns its profile, which it also keeps under `name`.
    pub fn profile(&mut self, name: &str, load: Load, repeats: usize) -> Result<String> {
        self.worker.ask::<()>(&Order::Count { load, repeats })?;
        self.profiles += 1;
        let kept = format!("{}.{name}", self.stem);
        fs::rename(format!("{}.{}", self.stem, self.profiles), &kept).context("callgrind left no profile")?;
        Ok(fs::read_to_string(kept)?)
    }
}

/// From a profile with no compression: the library's functions, and the outside ones that they call with all
/// that those call in turn. The costliest comes first.
pub fn own_costs<'a>(profile: &'a str, library: &Path) -> Result<Vec<(&'a str, u64)>> {
    let mut costs = HashMap::new();
    let (mut object, mut function, mut callee_object, mut callee) = ("", "", None, None);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("ob", name)) => object = name,
            Some(("fn", name)) => function = name,
            Some(("cob", name)) => callee_object = Some(name),
            Some(("cfn", name)) => callee = Some(name),
            None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                let count: u64 = line.split(' ').nth(1).unwrap_or("0").parse()?;
                let payer = match (callee.take(), callee_object.take().unwrap_or(object)) {
                    _ if Path::new(object) != library => continue,
                    // Waiting for a comm's lock is an artefact of valgrind, which runs one thread at a time.
                    _ if function.ends_with("SpinLock::wait") => continue,
                    (None, _) => function,
                    (Some(_), to) if to == object || to.contains("/libibverbs.so") => continue,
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
        let profile = "ob=/driver\nfn=main\n1 1000\ncob=/plugin\ncfn=isend\ncalls=1 5\n1 547\n\
            ob=/plugin\nfn=isend\n5 30\ncfn=post\ncalls=1 9\n6 510\ncob=/libc\ncfn=memset\ncalls=1 0\n7 7\n\
            fn=post\n9 10\ncob=/lib/libibverbs.so.1\ncfn=post_send\ncalls=1 0\n9 500\n\
            fn=RawSpinLock::wait\n3 9000\n\
            ob=/libc\nfn=memset\n0 207\n";
        let costs = own_costs(profile, Path::new("/plugin")).unwrap();
        assert_eq!(costs, [("isend", 30), ("post", 10), ("memset", 7)]);
    }
}
