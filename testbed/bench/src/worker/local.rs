//! Connections whose two ends are driven by one thread.

use std::ffi::c_int;

use anyhow::{Result, ensure};
use keel_driver::{Net, Pair, Registration, Request};

use crate::protocol::{Load, SMALL, STEPS};

/// Enough messages to go round any of a contender's rings.
const WARM_UP: usize = 1024;

pub struct Loop {
    pair: Pair,
    source: Registration,
    sink: Registration,
}

/// callgrind counts only inside this function, and dumps its counts after each call.
#[unsafe(no_mangle)]
#[inline(never)]
fn keel_bench_counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    std::hint::black_box(std::hint::black_box(work)())
}

impl Loop {
    pub fn new(net: &Net, device: c_int) -> Result<Self> {
        let pair = net.pair(device, device)?;
        let (source, sink) = (pair.send.allocate(SMALL * STEPS)?, pair.recv.allocate(SMALL * STEPS)?);
        Ok(Self { pair, source, sink })
    }

    pub fn count(&self, load: Load, repeats: usize) -> Result<()> {
        self.run(load, WARM_UP)?;
        keel_bench_counted(&mut || self.run(load, repeats))
    }

    /// `repeats` is a multiple of [`STEPS`].
    pub fn run(&self, load: Load, repeats: usize) -> Result<()> {
        match load {
            Load::Lone => (0..repeats).try_for_each(|_| self.finish(self.expect(0)?, 0)),
            Load::Window => self.slide(repeats),
            Load::EmptyTest => {
                let receive = self.expect(0)?;
                for _ in 0..repeats {
                    ensure!(receive.test()?.is_none(), "a receive finished with nothing sent");
                }
                self.finish(receive, 0)
            }
        }
    }

    /// Keeps every step's receive posted, and renews each as it finishes.
    fn slide(&self, messages: usize) -> Result<()> {
        let mut receives: [Option<Request>; STEPS] = Default::default();
        for message in 0..messages + STEPS {
            let step = message % STEPS;
            if let Some(receive) = receives[step].take() {
                self.finish(receive, step)?;
            }
            if message < messages {
                receives[step] = Some(self.expect(step)?);
            }
        }
        Ok(())
    }

    fn expect(&self, step: usize) -> Result<Request> {
        Ok(self.pair.recv.recv(self.sink.slice(step * SMALL..(step + 1) * SMALL), 0)?)
    }

    /// Sends to the oldest receive, and waits for both ends.
    fn finish(&self, receive: Request, step: usize) -> Result<()> {
        let slice = self.source.slice(step * SMALL..(step + 1) * SMALL);
        let mut early = None;
        // A transport may hold a credit back until its receiver is polled, as NCCL's proxy would.
        let send = keel_driver::poll_until("isend", keel_driver::PATIENCE, || {
            let send = self.pair.send.isend(slice, 0)?;
            if send.is_none() {
                early = receive.test()?;
            }
            Ok(send)
        })?;
        ensure!(early.is_none(), "a receive finished with nothing sent");
        send.wait()?;
        let size = receive.wait()?[0];
        ensure!(size == SMALL, "a message of {SMALL} bytes arrived as {size}");
        Ok(())
    }
}
