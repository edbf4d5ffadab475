//! Puts a root into words: what it is, what shows it, and what to do.

use std::collections::{BTreeSet, HashSet};

use super::degraded::Trouble;
use super::flows::Flows;
use super::ports::{FaultSite, Link};
use super::process_index::{NS_PER_MS, ProcessIndex, Who};
use super::root::{HeldUp, Kind, PortName, Root};
use super::slow::SlowRail;
use super::wait_edges::{Reason, WaitEdge};
use super::wait_graph::{EndingKind, Node, WaitGraph};
use crate::output::abridged;
use crate::units::{millis, plural, rate};

const MAX_EVIDENCE: usize = 6;
const MAX_NAMES: usize = 8;

pub struct Explainer<'a> {
    pub index: &'a ProcessIndex<'a>,
    pub waits: &'a WaitGraph<'a>,
    pub flows: &'a Flows<'a>,
    /// The hosts that have a document.
    pub hosts: HashSet<&'a str>,
}

impl Explainer<'_> {
    /// Explains a root. `behind` has each process that is held up, with the node that it waits for.
    pub fn root(&self, kind: Kind, nodes: &[usize], behind: &[(usize, usize)]) -> Root {
        let (node, incoming) = (nodes[0], &self.waits.incoming[nodes[0]]);
        let mut root = match self.waits.nodes[node] {
            Node::Fabric(site) => self.path_down(site, incoming),
            Node::Unseen { .. } | Node::Unreachable { .. } => self.host(kind, incoming),
            Node::Process if kind == Kind::Deadlock => self.deadlock(nodes),
            Node::Process if kind == Kind::NeverPosted => self.never_posted(nodes),
            Node::Process => self.process(kind, node),
        };
        let (mut listed, cycle) = (HashSet::new(), nodes.iter().collect::<HashSet<_>>());
        let with_mates = if kind == Kind::NeverPosted { self.with_mates(nodes) } else { nodes.to_vec() };
        let edges = with_mates
            .iter()
            .flat_map(|&node| &self.waits.incoming[node])
            .filter(|it| kind != Kind::Deadlock || cycle.contains(&it.waiter))
            .filter(|it| listed.insert((it.waiter, it.peer, it.reason)));
        root.evidence.extend(abridged(edges.map(|edge| self.evidence(edge)), MAX_EVIDENCE, ""));
        let knock_ons = behind.iter().filter_map(|&(waiter, _)| self.knock_on(waiter, node));
        root.evidence.extend(abridged(knock_ons, MAX_EVIDENCE, ""));
        root.held_up = behind.iter().map(|&pair| self.held_up(pair)).collect();
        root
    }

    pub fn slow_root(&self, site: FaultSite, rails: &[SlowRail]) -> Root {
        let links: Vec<_> = rails.iter().map(|rail| rail.sample.link).collect();
        let mut root = self.root_at(Kind::SlowRail, site, &links);
        let times = |rail: &SlowRail| rail.usual_bytes_per_s / rail.sample.bytes_per_s.max(1.0);
        let times = rails.iter().map(times).fold(0.0, f64::max);
        root.summary += &format!(" is {times:.0} times slower than similar rails");
        let evidence = |rail: &SlowRail| {
            let Link { processes, ports, .. } = rail.sample.link;
            let ([from, to], [nic, peer_nic]) =
                (processes.map(|node| self.who(node)), ports.map(|port| port.nic));
            let [own, usual] = [rail.sample.bytes_per_s, rail.usual_bytes_per_s].map(rate);
            let busy = format!("busy {:.0}% of the time and carries {own}", rail.sample.busy_share * 100.0);
            format!(
                "{from} sends to {to} on {nic} -> {peer_nic}, which is {busy}. Similar rails carry {usual}"
            )
        };
        root.evidence = abridged(rails.iter().map(evidence), MAX_EVIDENCE, "");
        root.remedy =
            "Check the PCIe link's width and speed (`lspci -vv`), the port's error and pause counters, and \
                       other traffic through its switch. `keel bench` measures it once the job has ended."
                .to_owned();
        let users = self.sorted_by_rank(links.iter().flat_map(|link| link.processes));
        let held_up = |who| HeldUp { who, behind: None, reason: Reason::Slow, for_ms: None };
        Root { held_up: users.into_iter().map(held_up).collect(), ..root }
    }

    pub fn degraded_root(&self, site: FaultSite, trouble: &Trouble) -> Root {
        let mut root = self.root_at(Kind::Degraded, site, &[&trouble.reported[..], &trouble.left].concat());
        root.reason = trouble.reasons.first().map(|&(_, reason)| reason);
        root.summary.extend(root.reason.map(|reason| format!(": {reason}")));
        root.evidence.push(match trouble.connections.len() {
            0 => "No connection has had to leave it".to_owned(),
            count => {
                format!("It has displaced {}, which may be slower meanwhile", plural(count, "connection"))
            }
        });
        root.remedy = match site {
            FaultSite::Between(..) => {
                "Neither NIC is known to be at fault. Check the switches and cables on the route between them."
            }
            _ => "The trouble is this NIC's own. Unless it was drained on purpose, check its cable and its switch port.",
        }
        .to_owned();
        root.remedy += " Connections return by themselves once it is well.";
        let users = self.sorted_by_rank(trouble.left.iter().flat_map(|link| link.processes));
        let held_up = |who| HeldUp { who, behind: None, reason: Reason::Displaced, for_ms: None };
        Root { held_up: users.into_iter().map(held_up).collect(), ..root }
    }

    fn process(&self, kind: Kind, node: usize) -> Root {
        let entry = &self.index[node];
        let (who, mut root) = (&entry.who, Root::new(kind, vec![entry.who.clone()]));
        let (host, look) = (who.host(), format!("Look in the log of {}", who.name));
        let (state, remedy) = match kind {
            Kind::Dead => (
                "has exited or was killed, with connections open".to_owned(),
                format!(
                    "{look}, and in `dmesg` there for an out-of-memory kill. If it only reports another rank's error, \
                     follow that. Then restart the job, or shrink it."
                ),
            ),
            Kind::Failed => {
                ("had an error of its own".to_owned(), format!("Do as the error says. {look} for more."))
            }
            Kind::ClosedEarly => (
                "closed a connection that its peer was still using".to_owned(),
                format!(
                    "{look}: it ran out of work before the others, or aborted after an error or a timeout."
                ),
            ),
            Kind::Stopped => {
                let of_peers = "Its host takes connections, but its peers get no answer from the process";
                root.evidence
                    .push(entry.silent.map_or(of_peers.into(), |it| format!("Its host says: {}", it.detail)));
                let pid =
                    entry.silent.and_then(|it| it.origin.host_pid).map_or("PID".into(), |it| it.to_string());
                if entry.silent.is_some_and(|it| it.state == "silent" && it.origin.host_pid.is_some()) {
                    let remedy = format!(
                        "On {host}, check its share of the processors, its open descriptors, and \
                         /proc/{pid}/task/*/stack."
                    );
                    ("runs, but does not answer".to_owned(), remedy)
                } else {
                    let remedy = format!(
                        "On {host}, resume it with `kill -CONT {pid}`, or detach its debugger, or thaw its container. \
                         The job then carries on."
                    );
                    ("is stopped".to_owned(), remedy)
                }
            }
            _ => (
                "is waited for, but its status was taken too early to say why".to_owned(),
                format!(
                    "Run `keel status --json` on {host} again. If its file is new, check that host's clock."
                ),
            ),
        };
        Root { summary: format!("{who:#} {state}"), remedy, ..root }
    }

    fn never_posted(&self, nodes: &[usize]) -> Root {
        let mut root = Root::new(Kind::NeverPosted, self.sorted_by_rank(nodes.iter().copied()));
        let incoming = || nodes.iter().flat_map(|&node| &self.waits.incoming[node]);
        let lacks = |reason| incoming().any(|edge| edge.reason == reason);
        root.unposted.extend(lacks(Reason::Credit).then_some("receive"));
        root.unposted.extend((lacks(Reason::Data) || root.unposted.is_empty()).then_some("send"));
        let unposted = root.unposted.join(" or a ");
        let own_wait = |&node: &usize| {
            let edges =
                self.waits.successors[node].iter().filter_map(|&to| self.waits.longest_edge.get(&(node, to)));
            edges.max_by_key(|edge| edge.ms)
        };
        let (who, whose) = match &root.processes[..] {
            [who] => (format!("{who:#}"), who.name.clone()),
            several => {
                root.evidence.push("The network shows no difference between these ranks, which may wait for each other over NVLink".into());
                (format!("at least one of {}", names(several)), "each".into())
            }
        };
        root.summary = format!("{who} has not posted a {unposted}");
        root.remedy = format!(
            "Look at the stack and log of {whose} (`py-spy dump`, `gdb -p`), and at its GPU (`nvidia-smi`, `dmesg`). "
        );
        if let Some(edge) = nodes.iter().find_map(own_wait) {
            let (waiter, peer) = (self.who(edge.waiter), self.who(edge.peer));
            root.evidence.push(format!(
                "{waiter} seems to wait for {peer}, but NCCL posts receives before the kernel runs, and this GPU is the furthest behind"
            ));
            root.remedy += &format!(
                "Its GPU hangs or is slow, or it waits for a rank on its own host. If it is in another NCCL call than \
                 {peer}, the two disagree on the order of their calls."
            );
        } else {
            root.evidence.extend((nodes.len() == 1).then(|| {
                format!("{} answers, and waits for no other rank on the network", root.processes[0])
            }));
            root.remedy += "It is late for the collective or has skipped it, its GPU hangs, or it waits for a rank on its own \
                            host, which Keel cannot see.";
        }
        root.evidence.extend(nodes.iter().find_map(|&node| self.steps(node)));
        root
    }

    /// These processes, and then the others of their hosts if a ring or a tree passes through them all.
    fn with_mates(&self, nodes: &[usize]) -> Vec<usize> {
        let mates = nodes.iter().flat_map(|&node| {
            self.waits.successors[node].iter().filter(move |&&to| self.are_mates(node, to))
        });
        let mut seen = HashSet::new();
        nodes.iter().chain(mates).copied().filter(|&node| seen.insert(node)).collect()
    }

    fn are_mates(&self, one: usize, other: usize) -> bool {
        self.flows.host_of.get(one).is_some_and(|host| self.flows.host_of.get(other) == Some(host))
    }

    fn steps(&self, node: usize) -> Option<String> {
        let step = |node: usize| self.index[node].status?.step;
        let (own, theirs) =
            (step(node)?, self.waits.incoming[node].iter().filter_map(|it| step(it.waiter)).max()?);
        (own != theirs).then(|| format!("It is at step {own}, and those that wait for it at step {theirs}"))
    }

    fn deadlock(&self, nodes: &[usize]) -> Root {
        let root = Root::new(Kind::Deadlock, self.sorted_by_rank(nodes.iter().copied()));
        let remedy = "If another root is listed, fix that first. Otherwise they disagree on the order, kind or size of \
                      their calls: compare their stacks, or their last collectives under NCCL_DEBUG=INFO \
                      NCCL_DEBUG_SUBSYS=COLL. If those agree, a GPU hangs with a later receive already queued.";
        let summary = format!("{} wait for each other", names(&root.processes));
        Root { summary, remedy: remedy.to_owned(), ..root }
    }

    fn host(&self, kind: Kind, incoming: &[&WaitEdge]) -> Root {
        let mut root = Root::new(kind, self.sorted_by_rank(incoming.iter().map(|edge| edge.peer)));
        let (host, names) = (root.processes[0].host().to_owned(), names(&root.processes));
        if kind == Kind::Unreachable {
            root.summary = format!("{host}, the host of {names}, answers no peer, not even over TCP");
            root.remedy =
                format!("See whether {host} has lost power or crashed, or its whole network is cut.");
            return root;
        }
        root.summary = format!("the waits lead to {names} on {host}, and there is no status from there");
        root.evidence.push(
            "No peer has found it dead or unreachable; it may be late, stopped or waiting itself".to_owned(),
        );
        let silent = self.index[incoming[0].peer].silent;
        root.evidence
            .extend(silent.map(|silent| format!("Its answer was {}: {}", silent.state, silent.detail)));
        root.remedy = format!("Run `keel status --json` on {host}, and add that file.");
        if self.hosts.contains(host.as_str()) {
            root.remedy +=
                " A host of that name was asked: look as the job's user, with the job's NCCL_KEEL_QUERY_DIR.";
        }
        root
    }

    fn path_down(&self, site: FaultSite, incoming: &[&WaitEdge]) -> Root {
        let links: Vec<_> = incoming.iter().map(|edge| Link::of_edge(self.index, edge)).collect();
        let mut root = self.root_at(Kind::PathDown, site, &links);
        let (state, check) = match site {
            FaultSite::Down(_) => {
                (" is down", "Check its cable, its switch port and its interface's address.")
            }
            FaultSite::Common(_) => (
                " is up, but reaches none of the ports that wait for it",
                "Check its switch port's drop counters, ACLs and PFC.",
            ),
            FaultSite::Between(..) => (
                " carries nothing",
                "Check both ports, and the drop counters, ACLs and PFC of the switches between them.",
            ),
        };
        let outlook = match incoming.iter().any(|edge| edge.reason == Reason::PathLost) {
            true => "Connections have failed, so restart the job afterwards.",
            false => "The job carries on once a path is back, until NCCL_KEEL_HOLD_MSEC runs out.",
        };
        root.summary += state;
        Root { remedy: format!("{check} {outlook}"), ..root }
    }

    /// A root at a port or a link, whose name begins the summary.
    fn root_at(&self, kind: Kind, site: FaultSite, links: &[Link]) -> Root {
        let users = |port| {
            let ends = links.iter().flat_map(|link| link.ports.into_iter().zip(link.processes));
            self.sorted_by_rank(ends.filter(|&(used, _)| used == port).map(|(_, node)| node))
        };
        let (mut root, mut places) = (Root::new(kind, Vec::new()), Vec::new());
        for port in site.ports() {
            let users = users(port);
            places.push(format!("{} on {} ({})", port.nic, users[0].host(), names(&users)));
            root.ports.push(PortName { host: users[0].host().to_owned(), nic: port.nic.to_owned() });
            root.processes.extend(users);
        }
        root.summary = match &places[..] {
            [one, other] => format!("the link between {one} and {other}"),
            _ => places.concat(),
        };
        root
    }

    fn evidence(&self, edge: &WaitEdge) -> String {
        let &WaitEdge { waiter, peer, session, other_end, reason, ms, .. } = edge;
        let (waiter, peer, time, number) = (self.who(waiter), self.who(peer), millis(ms), session.id);
        let waits = |what: String| {
            let done = session.counters.messages;
            format!("{waiter} has waited {time} {what} (connection {number}, after {done} messages)")
        };
        match reason {
            Reason::Credit => waits(format!("for {peer} to post a receive")),
            Reason::Data => waits(format!("for {peer} to send")),
            Reason::Connect => format!("{waiter} has tried for {time} to connect with {peer}"),
            Reason::Path => {
                let trouble =
                    [Some(session), other_end].into_iter().flatten().find_map(|end| end.trouble.as_deref());
                let default_text = match session.state.as_str() {
                    "connecting" => "the connection is still being made",
                    _ => "what is sent is not acknowledged",
                };
                format!("{waiter} has had no path to {peer} for {time}: {}", trouble.unwrap_or(default_text))
            }
            Reason::PeerClosed if session.error.is_none() => {
                format!("{waiter} had a call fail, as {peer} closed connection {number} {time} ago")
            }
            _ => format!("{waiter}, {time} ago: {}", session.error.as_deref().unwrap_or_default()),
        }
    }

    fn knock_on(&self, node: usize, root: usize) -> Option<String> {
        let (ending, cause) = (self.waits.endings[node]?, self.waits.endings[root]?);
        let what = match ending.kind {
            EndingKind::Died => "died",
            EndingKind::Closed => "closed its connections",
            EndingKind::Failed | EndingKind::PathLost => "failed",
        };
        let later = millis(ending.time_ns.saturating_sub(cause.time_ns) / NS_PER_MS);
        Some(format!("{:#} {what} {later} later, probably as a result", self.who(node)))
    }

    fn held_up(&self, pair: (usize, usize)) -> HeldUp {
        let edge = self.waits.longest_edge.get(&pair);
        let unseen = if self.waits.endings[pair.0].is_some() { Reason::KnockOn } else { Reason::SameHost };
        HeldUp {
            who: self.who(pair.0).clone(),
            behind: edge.map(|edge| self.who(edge.peer).clone()),
            reason: edge.map_or(unseen, |edge| edge.reason),
            for_ms: edge.map(|edge| edge.ms),
        }
    }

    fn who(&self, node: usize) -> &Who {
        &self.index[node].who
    }

    fn sorted_by_rank(&self, nodes: impl Iterator<Item = usize>) -> Vec<Who> {
        let sorted: BTreeSet<_> = nodes.map(|node| (self.who(node).rank, node)).collect();
        sorted.into_iter().map(|(_, node)| self.who(node).clone()).collect()
    }
}

fn names(processes: &[Who]) -> String {
    abridged(processes.iter().map(Who::to_string), MAX_NAMES, "").join(", ")
}
