//! A connection between two ranks.

use std::ops::Deref;

use anyhow::{Context, Result};
use keel_driver::abi::HANDLE_SIZE;
use keel_driver::stream::Stream;
use keel_driver::{Comm, End, Listener, Net, Plan, Request, Slice};

use crate::ranks::Ranks;

/// This rank's end of a connection to another rank. It derefs to the comm.
pub struct Link {
    pub end: End,
    /// Kept until the link closes, unless the owner takes it sooner.
    pub listener: Option<Listener>,
}

impl Link {
    /// Connects rank `from` to rank `to`, each on the device that it names. Every rank must call this, and
    /// those two get a link.
    pub fn open(ranks: &Ranks, net: &Net, device: i32, from: usize, to: usize) -> Result<Option<Self>> {
        let listener = (ranks.rank() == to).then(|| net.listen(device)).transpose()?;
        let handles = ranks.gather_handles(listener.as_ref().map_or([0; HANDLE_SIZE], Listener::handle))?;
        let end = match &listener {
            Some(listener) => End::Recv(listener.accept()?),
            None if ranks.rank() == from => End::Send(net.connect(device, handles[to])?),
            None => return Ok(None),
        };
        Ok(Some(Self { end, listener }))
    }

    /// For a job of two: connects the other rank to rank `to`.
    pub fn towards(ranks: &Ranks, net: &Net, device: i32, to: usize) -> Result<Self> {
        Self::open(ranks, net, device, 1 - to, to)?.context("this takes exactly two ranks")
    }

    pub fn receives(&self) -> bool {
        matches!(self.end, End::Recv(_))
    }

    /// Posts a receive, which may not be declined, or repeats a send until it is accepted.
    pub fn post(&self, slice: Slice<'_>, tag: i32) -> keel_driver::Result<Request> {
        match &self.end {
            End::Send(comm) => comm.send(slice, tag),
            End::Recv(comm) => comm.recv(slice, tag),
        }
    }

    pub fn stream(&self, plan: Plan) -> keel_driver::Result<Stream> {
        Stream::new(self.end.clone(), plan)
    }

    pub fn close_listener(&mut self) -> Result<()> {
        Ok(self.listener.take().map_or(Ok(()), Listener::close)?)
    }

    pub fn close(self) -> Result<()> {
        self.end.close()?;
        Ok(self.listener.map_or(Ok(()), Listener::close)?)
    }
}

impl Deref for Link {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.end
    }
}
