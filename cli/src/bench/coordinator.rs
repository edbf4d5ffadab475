//! The coordinator, on rank 0: it takes the ranks through the rounds, and judges the results.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::control::{ControlSocket, Writer};
use super::launch::Launch;
use super::link::{Link, State};
use super::protocol::{Instruction, LinkFailure, Reply, Task, TaskResult};
use super::rank_info::RankInfo;
use super::results::{FORMAT_VERSION, Load, Results};
use super::standard::{Standard, Tolerances};
use super::text::ranks_in_words;
use super::{Arguments, blame, plan, progress};
use crate::output::printable;

/// How often a link must measure slow, each time for twice as long, to be called so.
const ATTEMPTS: u32 = 3;
/// With this many slow links or fewer, each has its last attempt alone, with no other traffic.
const MAX_MEASURED_ALONE: usize = 16;
/// The timeout for a rank that hangs in a driver. Ranks bound their other waits themselves.
const TASK_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_WARNINGS: usize = 1000;

type RankReply = (usize, Result<Reply>);

struct Rank {
    info: RankInfo,
    writer: Writer,
}

pub struct Coordinator {
    size: usize,
    keepalive_timeout: Duration,
    ranks: BTreeMap<usize, Rank>,
    reply_sender: Sender<RankReply>,
    replies: Receiver<RankReply>,
    warnings: BTreeSet<String>,
    next_seed: u64,
}

impl Coordinator {
    pub fn new(size: usize, keepalive_timeout: Duration) -> Self {
        let ((reply_sender, replies), (ranks, warnings, next_seed)) = (mpsc::channel(), Default::default());
        Self { size, keepalive_timeout, ranks, reply_sender, replies, warnings, next_seed }
    }

    pub fn is_missing(&self, rank: usize) -> bool {
        rank < self.size && !self.ranks.contains_key(&rank)
    }

    pub fn add(&mut self, rank: usize, info: RankInfo, control: ControlSocket) {
        self.ranks.insert(rank, Rank { info, writer: control.writer().clone() });
        let replies = self.reply_sender.clone();
        control.spawn_reader(self.keepalive_timeout, move |reply| replies.send((rank, reply)).is_ok());
    }

    /// Fails if a rank was lost while nothing was asked of it.
    pub fn check(&self) -> Result<()> {
        self.replies.try_recv().map_or(Ok(()), |(rank, reply)| Err(self.lost_rank(rank, reply.err())))
    }

    fn lost_rank(&self, rank: usize, cause: Option<anyhow::Error>) -> anyhow::Error {
        let cause = cause.unwrap_or_else(|| anyhow!("sent an unexpected message"));
        anyhow!("rank {rank} on {} {cause}", printable(&self.ranks[&rank].info.host))
    }

    pub fn broadcast(&self, instruction: &Instruction) {
        self.ranks.values().for_each(|rank| rank.writer.send(instruction));
    }

    pub fn measure(&mut self, args: &Arguments, launch: &Launch) -> Result<Results> {
        let ranks: Vec<_> = self.ranks.values().map(|rank| rank.info.clone()).collect();
        if let (Some(problem), true) = (&ranks[0].problem, ranks.iter().all(|rank| rank.problem.is_some())) {
            bail!("no rank can use Keel. At rank 0: {}", printable(problem));
        }
        let nics = ranks.iter().flat_map(|rank| &rank.nics);
        let emulated_by =
            Vec::from_iter(nics.filter_map(|nic| nic.emulated_by.clone()).collect::<BTreeSet<_>>());
        let tolerances = Tolerances::new(!emulated_by.is_empty(), args.tolerance, args.min_gbps);

        let mut links = plan::links(&ranks, args.coverage);
        let bar = progress::bar(args, launch);
        let (mut standards, mut rounds) = ([None; 2], 0);
        for attempt in 0..ATTEMPTS {
            let due = if attempt == 0 { State::Ok } else { State::Slow };
            let chosen: Vec<_> = (0..links.len()).filter(|&index| links[index].state == due).collect();
            if chosen.is_empty() {
                break;
            }
            bar.inc_length(chosen.len() as u64);
            bar.set_message(if attempt == 0 { "measuring" } else { "measuring the slow ones again" });
            let load = Load { time_ms: args.time << attempt, ..args.load() };
            let schedule = if attempt == ATTEMPTS - 1 && chosen.len() <= MAX_MEASURED_ALONE {
                chosen.iter().map(|&index| vec![index]).collect()
            } else {
                plan::rounds(&links, chosen.clone())
            };
            for round in schedule {
                self.run_round(&mut links, &round, load)?;
                bar.inc(round.len() as u64);
                rounds += 1;
            }
            // Later attempts have less competing traffic, and must not raise the standard for the others.
            if attempt == 0 {
                let kind = |loopback| links.iter().filter(move |link| link.loopback == loopback);
                standards = [false, true].map(|loopback| Standard::of(kind(loopback), tolerances));
            }
            for index in chosen {
                let link = &mut links[index];
                if let Some(standard) = standards[usize::from(link.loopback)].filter(|_| link.gbps.is_some())
                {
                    link.detail = standard.slow_reason(link);
                    link.state = if link.detail.is_some() { State::Slow } else { State::Ok };
                }
            }
        }
        bar.finish_and_clear();

        let outliers = blame::outliers(&links);
        Ok(Results {
            version: FORMAT_VERSION,
            healthy: outliers.is_empty(),
            emulated_by,
            all_pairs: args.coverage.all_pairs,
            all_rails: args.coverage.all_rails,
            load: args.load(),
            rounds,
            standard: standards[usize::from(links.iter().all(|link| link.loopback))],
            outliers,
            warnings: std::mem::take(&mut self.warnings).into_iter().collect(),
            ranks,
            links,
        })
    }

    /// Measures these links. They do each task together, so that no probe or registration disturbs a measurement.
    fn run_round(&mut self, links: &mut [Link], round: &[usize], load: Load) -> Result<()> {
        let mut active = round.to_vec();
        let handles = self.run_task(links, &mut active, load, |link, end| Task::Listen {
            device: link.ends[end].device.unwrap_or(-1),
        })?;
        self.run_task(links, &mut active, load, |link, end| {
            let handle = match handles.get(&link.ends[1 - end].rank) {
                Some(TaskResult::Listening { handle }) => handle.clone(),
                _ => Vec::new(),
            };
            let nics = [end, 1 - end].map(|end| link.ends[end].nic.clone().unwrap_or_default());
            Task::Connect { handle, nics }
        })?;
        let seed = self.next_seed;
        self.next_seed += 1;
        let measure = |_: &Link, end| Task::Measure { goes_first: end == 0, load, seed };
        let figures = self.run_task(links, &mut active, load, measure)?;
        for index in active {
            let link = &mut links[index];
            let [
                TaskResult::Measured { gbps: forth, latency_us: Some(latency) },
                TaskResult::Measured { gbps: back, .. },
            ] = link.ends.each_ref().map(|end| &figures[&end.rank])
            else {
                return Err(self.lost_rank(link.ends[0].rank, None));
            };
            // Noise only ever makes a link look worse, so the best attempt is the truest.
            let [best_forth, best_back] = link.gbps.unwrap_or_default();
            link.gbps = Some([best_forth.max(*forth), best_back.max(*back)]);
            link.latency_us = Some(link.latency_us.map_or(*latency, |best| best.min(*latency)));
        }
        round.iter().for_each(|&index| links[index].attempts += 1);
        self.run_task(links, &mut round.to_vec(), load, |_, _| Task::Close).map(drop)
    }

    /// Gives both ends of each link a task, and returns the results by rank. A link that fails leaves `active`.
    fn run_task(
        &mut self,
        links: &mut [Link],
        active: &mut Vec<usize>,
        load: Load,
        task: impl Fn(&Link, usize) -> Task,
    ) -> Result<BTreeMap<usize, TaskResult>> {
        let mut awaited = BTreeMap::new();
        for &index in active.iter() {
            for (position, end) in links[index].ends.iter().enumerate() {
                self.ranks[&end.rank].writer.send(&Instruction::Work(task(&links[index], position)));
                awaited.insert(end.rank, index);
            }
        }
        let (start, limit, mut done) = (Instant::now(), TASK_TIMEOUT + 3 * load.time(), BTreeMap::new());
        while !awaited.is_empty() {
            let Ok((rank, reply)) = self.replies.recv_timeout(limit.saturating_sub(start.elapsed())) else {
                let stuck = ranks_in_words(awaited.into_keys());
                bail!("{stuck} did not finish a task in {} s. Look in `dmesg` there", limit.as_secs());
            };
            let (index, Reply { outcome, warnings }) = match (awaited.remove(&rank), reply) {
                (Some(index), Ok(reply)) => (index, reply),
                (_, reply) => return Err(self.lost_rank(rank, reply.err())),
            };
            let room = MAX_WARNINGS.saturating_sub(self.warnings.len());
            self.warnings.extend(warnings.iter().take(room).map(|warning| format!("rank {rank}: {warning}")));
            match (outcome, &mut links[index]) {
                (Ok(outcome), _) => drop(done.insert(rank, outcome)),
                (Err(LinkFailure { state, detail }), link) => {
                    active.retain(|&other| other != index);
                    let state = state.max(State::Failed);
                    if state > link.state {
                        (link.state, link.detail, link.gbps, link.latency_us) =
                            (state, Some(detail), None, None);
                    }
                }
            }
        }
        Ok(done)
    }
}
