//! What a case is given, and the steps that most cases are made of. In a job of two, rank 1 sends to rank 0.

use std::fmt::Debug;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use keel_driver::abi::Slot;
use keel_driver::{Buffer, Net, Registration, Request, Sizes, Table};
use keel_mpi_tests::{Link, Ranks};

pub const SMALL: usize = 4096;
pub const MIB: usize = 1 << 20;

/// The error of a case that cannot run here.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub struct Job<'a> {
    pub ranks: &'a Ranks,
    pub table: Table,
    pub is_nvidia: bool,
    pub plant_leak: bool,
}

impl Job<'_> {
    pub fn receives(&self) -> bool {
        self.ranks.rank() == 0
    }

    pub fn barrier(&self) -> Result<()> {
        self.ranks.barrier()
    }

    /// Runs `body` between `init` and `finalize`.
    pub fn with_net(&self, body: impl FnOnce(&Net) -> Result<()>) -> Result<()> {
        let net = self.table.open()?;
        ensure!(net.devices()? > 0, "the table has no device");
        body(&net)?;
        self.barrier()?;
        Ok(net.finalize()?)
    }

    /// Runs `body` on a connection between the first devices, and closes it.
    pub fn with_link(&self, body: impl FnOnce(&Link) -> Result<()>) -> Result<()> {
        self.with_net(|net| self.with_link_on(net, 0, body))
    }

    pub fn with_link_on(&self, net: &Net, device: i32, body: impl FnOnce(&Link) -> Result<()>) -> Result<()> {
        let link = self.connect(net, device)?;
        body(&link)?;
        self.barrier()?;
        link.close()
    }

    pub fn connect(&self, net: &Net, device: i32) -> Result<Link> {
        Link::towards(self.ranks, net, device, 0)
    }

    pub fn can_fuse(&self) -> bool {
        self.table.slot(Slot::MakeVDevice).is_some()
    }

    /// Some of the physical devices that are as fast as the first, for fusing.
    pub fn members(&self, net: &Net, which: Range<usize>) -> Result<Vec<i32>> {
        ensure!(self.can_fuse(), Skip("this table cannot fuse devices".into()));
        let speed = net.properties(0)?.speed;
        let mut alike = Vec::new();
        for device in 0..net.devices()? {
            let properties = net.properties(device)?;
            if !properties.name.contains('+') && properties.speed == speed {
                alike.push(device);
            }
        }
        let too_few = Skip(format!("this takes {} devices of one speed", which.end));
        Ok(alike.get(which).ok_or(too_few)?.to_vec())
    }

    pub fn fuse(&self, net: &Net, which: Range<usize>) -> Result<i32> {
        Ok(net.fuse(&self.members(net, which)?)?)
    }

    /// For cases that are about connections, and so hold for the tables that cannot fuse too.
    pub fn fuse_if_possible(&self, net: &Net, which: Range<usize>) -> Result<i32> {
        if self.can_fuse() { self.fuse(net, which) } else { Ok(0) }
    }

    /// Moves one message between new buffers of its size.
    pub fn transfer_new(&self, link: &Link, size: usize, tag: i32) -> Result<()> {
        let memory = link.allocate(size)?;
        self.transfer(link, &memory, Message::whole(size, tag))?;
        Ok(memory.deregister()?)
    }

    /// Moves one message. Checks its size, its bytes, and that the rest of the receiver's buffer is as it was.
    pub fn transfer(&self, link: &Link, memory: &Registration, message: Message) -> Result<()> {
        let Message { offset, sent, room, tag } = message;
        let (seed, arriving) = (message.seed(), offset..offset + sent.min(room));
        let margins = [0..offset, arriving.end..memory.size()];
        let request = if link.receives() {
            margins.iter().for_each(|margin| memory.fill(margin.clone(), !seed));
            memory.fill(arriving.clone(), !seed);
            link.post(memory.slice(offset..offset + room), tag)?
        } else {
            memory.fill(offset..offset + sent, seed);
            link.post(memory.slice(offset..offset + sent), tag)?
        };
        // From here neither rank may need the other to call the plugin again.
        self.barrier()?;
        let sizes = wait(&request).with_context(|| format!("{message:?}"))?;
        if link.receives() {
            expect_eq("the size received", sizes[0], arriving.len())?;
            memory.verify(arriving, seed).with_context(|| format!("{message:?}"))?;
            for margin in margins {
                memory.verify(margin, !seed).context("bytes outside the message were written")?;
            }
        } else if sent <= room {
            expect_eq("the size sent", sizes[0], sent)?;
        }
        self.barrier()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Where it starts in both buffers.
    pub offset: usize,
    pub sent: usize,
    /// The size of the receive.
    pub room: usize,
    pub tag: i32,
}

impl Message {
    pub fn whole(size: usize, tag: i32) -> Self {
        Self { offset: 0, sent: size, room: size, tag }
    }

    fn seed(&self) -> u64 {
        (self.tag as u64) << 32 | self.sent as u64
    }
}

/// Waits with a fixed budget of calls to `test`, so each call must do all the work that is ready.
/// The pauses grow, which makes the budget last most of a minute.
pub fn wait(request: &Request) -> Result<Sizes> {
    const CALLS: usize = 500;
    let mut pause = Duration::from_micros(50);
    for _ in 0..CALLS {
        if let Some(sizes) = request.test()? {
            return Ok(sizes);
        }
        thread::sleep(pause);
        pause = pause.mul_f32(1.2).min(Duration::from_millis(100));
    }
    bail!("a request is still open after {CALLS} calls of test")
}

/// Waits for a message that fills `memory`, and checks it at the receiver.
pub fn finish(link: &Link, request: &Request, memory: &Buffer, seed: u64) -> Result<()> {
    expect_eq("the size", wait(request)?[0], memory.size())?;
    if link.receives() {
        memory.verify(0..memory.size(), seed)?;
    }
    Ok(())
}

/// Registers a buffer that holds the pattern of `seed` at the sender, and another at the receiver.
pub fn prepare(link: &Link, size: usize, seed: u64) -> Result<Registration> {
    let memory = link.allocate(size)?;
    memory.fill(0..size, if link.receives() { !seed } else { seed });
    Ok(memory)
}

pub fn expect_eq<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    ensure!(found == expected, "{what}: found {found:?}, expected {expected:?}");
    Ok(())
}
