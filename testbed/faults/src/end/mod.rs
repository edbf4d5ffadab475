//! The process at one end: it keeps its streams moving, and obeys the controller between polls.

pub mod protocol;
mod ring;
mod stream;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use keel_driver::census::{self, RdmaObjects};
use keel_driver::{Handle, Library, Listener, Net, log, poll_until};
use softverbs_control::{FABRIC_VARIABLE, Softverbs, Verb};

use self::protocol::{Answer, Failure, Order, Status, Traffic};
pub use self::stream::DEPTH;
use self::stream::{Direction, Stream};

/// The rest between polls, which leaves the cores to the emulated NICs and to other cases.
const PACE: Duration = Duration::from_millis(5);
/// A file that a background thread has open for a moment is no leak.
const SETTLING_TIME: Duration = Duration::from_secs(10);

enum Pending {
    Accept(Listener),
    Connect(Box<Handle>),
}

#[derive(Default)]
struct End {
    streams: Vec<Stream>,
    listener: Option<Listener>,
    pending: Option<(Pending, Traffic)>,
    net: Option<(Net, i32)>,
    failure: Option<Failure>,
    /// The descriptors and threads with which the first connection began, before any registration or fault.
    baseline: Option<(usize, usize)>,
}

pub fn serve() -> Result<()> {
    let (post, orders) = channel();
    thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| post.send(line)));
    let mut end = End::default();
    loop {
        match orders.recv_timeout(PACE) {
            Ok(line) => {
                let result = end.obey(serde_json::from_str(&line)?).map_err(failure);
                let log = log::take().into_iter().map(|line| (line.level == log::WARN, line.text)).collect();
                println!("{}", serde_json::to_string(&Answer { result, status: end.status(), log })?);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if end.failure.is_none() {
            end.failure = end.poll().err().map(failure);
        }
    }
}

impl End {
    fn obey(&mut self, order: Order) -> Result<Vec<u8>> {
        match order {
            Order::Open { table, devices } => {
                let net = Library::keel()?.table(table)?.open()?;
                let members =
                    devices.iter().map(|name| net.device_named(name)).collect::<Result<Vec<_>, _>>()?;
                let device = if let [only] = members[..] { only } else { net.fuse(&members)? };
                self.net = Some((net, device));
            }
            Order::Listen => {
                let (net, device) = self.net.as_ref().context("not open")?;
                return Ok(self.listener.insert(net.listen(*device)?).handle().to_vec());
            }
            Order::Accept(traffic) => {
                self.pending =
                    Some((Pending::Accept(self.listener.take().context("not listening")?), traffic));
            }
            Order::Connect(traffic, handle) => {
                self.pending = Some((Pending::Connect(Box::new(handle[..].try_into()?)), traffic));
            }
            Order::Register(size) => {
                self.streams.first().context("no stream")?.comm().allocate(size)?.deregister()?
            }
            Order::Look => {}
            Order::ForgetPauses => {
                self.streams.iter_mut().for_each(|stream| stream.progress.longest_pause = None)
            }
            Order::Halt => self.streams.iter_mut().for_each(|stream| stream.limit = 0),
            Order::EndAt(limits) => {
                self.streams.iter_mut().zip(limits).for_each(|(stream, limit)| stream.limit = limit)
            }
            Order::Close => self.close()?,
        }
        Ok(Vec::new())
    }

    fn poll(&mut self) -> Result<()> {
        if let (Some((pending, traffic)), Some((net, device))) = (&mut self.pending, &self.net) {
            let made = match pending {
                Pending::Accept(listener) => listener.try_accept()?.map(Direction::Receive),
                Pending::Connect(handle) => net.try_connect(*device, handle)?.map(Direction::Send),
            };
            if let Some(direction) = made {
                self.baseline.get_or_insert_with(descriptors_and_threads);
                self.streams.push(Stream::new(direction, *traffic)?);
                self.pending = None;
            }
        }
        self.streams.iter_mut().try_for_each(Stream::poll)
    }

    fn status(&self) -> Status {
        Status {
            streams: self.streams.iter().map(|stream| stream.progress).collect(),
            failure: self.failure.clone(),
            queue_pairs_made: softverbs().map(|softverbs| softverbs.calls(Verb::CreateQp)),
        }
    }

    fn close(&mut self) -> Result<()> {
        self.pending = None;
        self.streams.drain(..).try_for_each(Stream::close)?;
        let held = verbs_objects()?;
        ensure!(held == RdmaObjects::default(), "leaked: {held:?}");
        if let Some(before) = self.baseline {
            let is_restored = |now: &(usize, usize)| now.0 <= before.0 && now.1 <= before.1;
            poll_until("settling", SETTLING_TIME, || Ok(Some(descriptors_and_threads()).filter(is_restored)))
                .with_context(|| {
                    format!("leaked: (fds, threads) {before:?} -> {:?}", descriptors_and_threads())
                })?;
        }
        Ok(self.net.take().map_or(Ok(()), |(net, _)| net.finalize())?)
    }
}

fn failure(error: anyhow::Error) -> Failure {
    let code = error.downcast_ref().and_then(keel_driver::Error::code).map(|code| code.0);
    Failure { code, text: format!("{error:#}") }
}

fn softverbs() -> Option<Softverbs> {
    env::var_os(FABRIC_VARIABLE).map(|_| Softverbs::load())
}

fn descriptors_and_threads() -> (usize, usize) {
    (census::fds(), census::threads())
}

fn verbs_objects() -> Result<RdmaObjects> {
    Ok(softverbs().map_or_else(census::rdma_objects, |softverbs| Ok(softverbs.live().counts().into()))?)
}
