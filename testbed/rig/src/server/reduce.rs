//! A ring all-reduce of 32-bit integers: a reduce-scatter, then an all-gather.

use keel_driver::{DEFAULT_TIMEOUT, RecvComm, Result, SendComm, poll_until};
use nix::sys::signal::{Signal, raise};

use crate::orders::{Reduction, TAG};

pub fn all_reduce(left: &RecvComm, right: &SendComm, part: Reduction) -> Result<Vec<u32>> {
    let Reduction { mut values, position, ranks, dies_at, .. } = part;
    let len = values.len() / ranks;
    let (inbox, outbox) = (left.allocate(len * 4)?, right.allocate(len * 4)?);
    for exchange in 0..2 * (ranks - 1) {
        if dies_at == Some(exchange) {
            raise(Signal::SIGKILL).unwrap();
        }
        let chunk = |behind: usize| (position + 2 * ranks - exchange - behind) % ranks * len;
        let outgoing: Vec<u8> =
            values[chunk(0)..][..len].iter().flat_map(|value| value.to_le_bytes()).collect();
        outbox.write(0, &outgoing);

        let receive = left.recv(inbox.all(), TAG)?;
        let (mut send, mut sent, mut received) = (None, None, None);
        poll_until("an exchange", DEFAULT_TIMEOUT, || {
            match &send {
                None => send = right.isend(outbox.all(), TAG)?,
                Some(request) if sent.is_none() => sent = request.test()?,
                Some(_) => {}
            }
            if received.is_none() {
                received = receive.test()?;
            }
            Ok(sent.and(received).map(|sizes| assert_eq!(sizes[0], len * 4)))
        })?;

        let incoming = inbox.read(0..len * 4);
        for (value, bytes) in values[chunk(1)..][..len].iter_mut().zip(incoming.as_chunks().0) {
            let own = if exchange < ranks - 1 { *value } else { 0 };
            *value = own.wrapping_add(u32::from_le_bytes(*bytes));
        }
    }
    Ok(values)
}
