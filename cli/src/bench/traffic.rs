//! The traffic on one link. The sender decides when the time is up, and says so with empty messages.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use keel_driver::{Buffer, Error, RecvComm, Registration, Request, Result, SendComm, poll_until};

use super::protocol::TaskResult;
use super::results::Load;

/// Messages in flight, as in NCCL's proxy.
const DEPTH: usize = 8;
const PING_BYTES: usize = 8;
const STAMP_BYTES: usize = 8;
const ROUND_TRIPS: Range<usize> = 5..100_000;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(15);
/// Polls before the first yield, which would add to a real NIC's latency but gives an emulated one the core.
const SPINS: usize = 200;

pub fn measure(
    send: &SendComm,
    recv: &RecvComm,
    goes_first: bool,
    load: Load,
    seed: u64,
) -> Result<TaskResult> {
    if !(2 * STAMP_BYTES..=Load::MAX_KIB as usize * 1024).contains(&load.message_bytes) {
        return Err(Error::Contract("rank 0 asked for a size that is out of range"));
    }
    let bytes = DEPTH * load.message_bytes;
    let (source, target) = (send.allocate(bytes)?, recv.allocate(bytes)?);
    let traffic = Traffic { send, recv, source, target, payload: Payload { load, seed } };
    if goes_first {
        let latency = traffic.ping()?;
        let gbps = traffic.send_stream()?;
        traffic.receive_stream()?;
        Ok(TaskResult::Measured { gbps, latency_us: Some(latency.as_nanos() as f64 / 1e3) })
    } else {
        traffic.answer_pings()?;
        traffic.receive_stream()?;
        Ok(TaskResult::Measured { gbps: traffic.send_stream()?, latency_us: None })
    }
}

struct Traffic<'a> {
    send: &'a SendComm,
    recv: &'a RecvComm,
    source: Registration,
    target: Registration,
    payload: Payload,
}

impl Traffic<'_> {
    /// Measures latency, as half the median round trip. Each receive is posted before the send that causes its message.
    fn ping(&self) -> Result<Duration> {
        let (began, mut trips) = (Instant::now(), Vec::with_capacity(ROUND_TRIPS.end));
        while trips.len() < ROUND_TRIPS.start
            || trips.len() < ROUND_TRIPS.end && began.elapsed() < self.payload.load.time()
        {
            let number = trips.len() as u64;
            self.source.fill(0..PING_BYTES, number);
            let start = Instant::now();
            let answer = self.post_receive(0..PING_BYTES)?;
            let sent = self.post_send(0..PING_BYTES)?;
            let size = wait_done(&answer)?;
            trips.push(start.elapsed());
            wait_done(&sent)?;
            self.check_ping(size, !number)?;
        }
        wait_done(&self.post_send(0..0)?)?;
        trips.sort_unstable();
        Ok(trips[trips.len() / 2] / 2)
    }

    fn answer_pings(&self) -> Result<()> {
        let mut ping = self.post_receive(0..PING_BYTES)?;
        for number in 0u64.. {
            let size @ 1.. = wait_done(&ping)? else { break };
            self.check_ping(size, number)?;
            ping = self.post_receive(0..PING_BYTES)?;
            self.source.fill(0..PING_BYTES, !number);
            wait_done(&self.post_send(0..PING_BYTES)?)?;
        }
        Ok(())
    }

    fn check_ping(&self, size: usize, seed: u64) -> Result<()> {
        if size != PING_BYTES {
            return Err(Error::WrongSize { seed, found: size, expected: PING_BYTES });
        }
        self.target.verify(0..PING_BYTES, seed)
    }

    /// Measures bandwidth in Gbit/s, from the first send that is accepted to the last that completes.
    fn send_stream(&self) -> Result<f64> {
        self.payload.prepare(&self.source);
        let (mut open, mut sent, mut began) = (VecDeque::with_capacity(DEPTH), 0, None::<Instant>);
        while began.is_none_or(|began| began.elapsed() < self.payload.load.time()) {
            if open.len() == DEPTH
                && let Some(oldest) = open.pop_front()
            {
                wait_done(&oldest)?;
            }
            self.payload.stamp(&self.source, sent);
            let slice = self.source.slice(self.payload.slot(sent));
            let (offered, request) = wait(|| {
                let offered = Instant::now();
                Ok(self.send.isend(slice, 0)?.map(|request| (offered, request)))
            })?;
            began.get_or_insert(offered);
            open.push_back(request);
            sent += 1;
        }
        open.iter().try_for_each(|request| wait_done(request).map(drop))?;
        let nanos = began.map_or(1, |began| began.elapsed().as_nanos());
        // One for each receive that the other end has open.
        let ends = (0..DEPTH).map(|_| self.post_send(0..0)).collect::<Result<Vec<_>>>()?;
        ends.iter().try_for_each(|request| wait_done(request).map(drop))?;
        Ok((8 * sent * self.payload.load.message_bytes) as f64 / nanos as f64)
    }

    fn receive_stream(&self) -> Result<()> {
        let open = (0..DEPTH).map(|number| self.post_receive(self.payload.slot(number)));
        let (mut open, mut received) = (open.collect::<Result<VecDeque<_>>>()?, 0);
        while let Some(oldest) = open.pop_front() {
            let size @ 1.. = wait_done(&oldest)? else { continue };
            self.payload.check(&self.target, received, size)?;
            open.push_back(self.post_receive(self.payload.slot(received))?);
            received += 1;
        }
        self.payload.check_last(&self.target, received)
    }

    fn post_send(&self, range: Range<usize>) -> Result<Request> {
        wait(|| self.send.isend(self.source.slice(range.clone()), 0))
    }

    fn post_receive(&self, range: Range<usize>) -> Result<Request> {
        self.recv.recv(self.target.slice(range), 0)
    }
}

/// Waits for a request, and returns the message's size.
fn wait_done(request: &Request) -> Result<usize> {
    wait(|| request.test()).map(|sizes| sizes[0])
}

fn wait<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    for _ in 0..SPINS {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
    }
    poll_until("a message", MESSAGE_TIMEOUT, attempt)
}

/// The contents of a stream's messages. No core can write or read at a NIC's speed, so by default only the first and
/// last bytes of each message change, and the bodies are checked once the clock has stopped.
struct Payload {
    load: Load,
    seed: u64,
}

impl Payload {
    fn slot(&self, number: usize) -> Range<usize> {
        let start = number % DEPTH * self.load.message_bytes;
        start..start + self.load.message_bytes
    }

    /// The part of a message that is written only once for its slot.
    fn body(&self, number: usize) -> Range<usize> {
        let Range { start, end } = self.slot(number);
        if self.load.verify_all { end..end } else { start + STAMP_BYTES..end - STAMP_BYTES }
    }

    fn stamps(&self, number: usize) -> [Range<usize>; 2] {
        let (slot, body) = (self.slot(number), self.body(number));
        [slot.start..body.start, body.end..slot.end]
    }

    fn seed_of(&self, number: usize) -> u64 {
        (self.seed << 40) | number as u64
    }

    fn prepare(&self, buffer: &Buffer) {
        (0..DEPTH).for_each(|number| buffer.fill(self.body(number), self.seed_of(number)));
    }

    fn stamp(&self, buffer: &Buffer, number: usize) {
        self.stamps(number).into_iter().for_each(|range| buffer.fill(range, self.seed_of(number)));
    }

    fn check(&self, buffer: &Buffer, number: usize, size: usize) -> Result<()> {
        let (seed, expected) = (self.seed_of(number), self.load.message_bytes);
        if size != expected {
            return Err(Error::WrongSize { seed, found: size, expected });
        }
        self.stamps(number).into_iter().try_for_each(|range| buffer.verify(range, seed))
    }

    fn check_last(&self, buffer: &Buffer, received: usize) -> Result<()> {
        (0..DEPTH.min(received)).try_for_each(|number| buffer.verify(self.body(number), self.seed_of(number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_anywhere_a_wrong_size_and_a_stale_message_are_found() {
        for verify_all in [false, true] {
            let payload = Payload { load: Load { message_bytes: 64, time_ms: 1, verify_all }, seed: 3 };
            let buffer = Buffer::new(DEPTH * 64);
            payload.prepare(&buffer);
            payload.stamp(&buffer, DEPTH + 1);
            let check = |number, size| {
                payload.check(&buffer, number, size).and(payload.check_last(&buffer, number + 1))
            };
            assert!(check(DEPTH + 1, 64).is_ok() && check(DEPTH + 1, 63).is_err() && check(1, 64).is_err());
            for offset in payload.slot(1) {
                let byte = buffer.read(offset..offset + 1)[0];
                buffer.write(offset, &[!byte]);
                assert!(check(DEPTH + 1, 64).is_err(), "{offset}");
                buffer.write(offset, &[byte]);
            }
        }
    }
}
