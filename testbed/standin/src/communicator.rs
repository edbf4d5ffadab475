//! A communicator with its stream and buffers, and collectives on it whose every word is checked.

use std::ffi::c_int;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::nccl::*;

/// The size of the input, and of the output.
const BUFFER_BYTES: usize = 256 << 20;
const POLL: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Communicator {
    pub handle: Handle,
    pub rank: usize,
    ranks: usize,
    stream: Handle,
    input: Handle,
    output: Handle,
    registrations: Vec<Handle>,
    /// The operations so far. Each has data of its own.
    round: u32,
    /// The count of the all-reduce that was started and not yet checked.
    open_all_reduce: Option<usize>,
    timeout: Duration,
}

impl Communicator {
    pub fn new(handle: Handle, timeout: Duration) -> Result<Self> {
        let (mut rank, mut ranks, mut stream, mut input, mut output) = Default::default();
        ncclCommUserRank(handle, &mut rank)?;
        ncclCommCount(handle, &mut ranks)?;
        cudaStreamCreateWithFlags(&mut stream)?;
        cudaMalloc(&mut input, BUFFER_BYTES)?;
        cudaMalloc(&mut output, BUFFER_BYTES)?;
        let (rank, ranks) = (rank as usize, ranks as usize);
        Ok(Self { handle, rank, ranks, stream, input, output, timeout, ..Self::default() })
    }

    /// `end` is `ncclCommDestroy` or `ncclCommAbort`.
    pub fn close(self, end: fn(Handle) -> Result<()>) -> Result<()> {
        end(self.handle)?;
        cudaStreamSynchronize(self.stream)?;
        cudaStreamDestroy(self.stream)?;
        cudaFree(self.input).and(cudaFree(self.output))
    }

    pub fn register(&mut self) -> Result<()> {
        for buffer in [self.input, self.output] {
            let mut registration = 0;
            ncclCommRegister(self.handle, buffer, BUFFER_BYTES, &mut registration)?;
            self.registrations.push(registration);
        }
        Ok(())
    }

    pub fn deregister(&mut self) -> Result<()> {
        self.registrations
            .drain(..)
            .try_for_each(|registration| ncclCommDeregister(self.handle, registration))
    }

    pub fn all_reduce(&mut self, count: usize) -> Result<()> {
        self.start_all_reduce(count)?;
        self.finish_all_reduce()
    }

    pub fn start_all_reduce(&mut self, count: usize) -> Result<()> {
        self.fill_input(count)?;
        self.open_all_reduce = Some(count);
        ncclAllReduce(self.input, self.output, count, INT32, SUM, self.handle, self.stream)
    }

    pub fn finish_all_reduce(&mut self) -> Result<()> {
        let count = self.open_all_reduce.take().context("no all-reduce was started")?;
        self.check_output(count, |index| self.sum(index)).context("all-reduce")
    }

    /// Returns NCCL's description of the error.
    pub fn all_reduce_until_error(&mut self, count: usize) -> Result<String> {
        loop {
            if let Err(error) = self.start_all_reduce(count) {
                return Ok(error.to_string());
            }
            if let Some(error) = self.wait()? {
                return Ok(describe(error));
            }
            self.finish_all_reduce()?;
        }
    }

    pub fn all_gather(&mut self, count: usize) -> Result<()> {
        ensure!(4 * count * self.ranks <= BUFFER_BYTES, "the output holds {BUFFER_BYTES} bytes");
        self.fill_input(count)?;
        ncclAllGather(self.input, self.output, count, INT32, self.handle, self.stream)?;
        self.check_output(count * self.ranks, |index| self.word(index / count, index % count))
            .context("all-gather")
    }

    pub fn reduce_scatter(&mut self, count: usize) -> Result<()> {
        self.fill_input(count * self.ranks)?;
        ncclReduceScatter(self.input, self.output, count, INT32, SUM, self.handle, self.stream)?;
        self.check_output(count, |index| self.sum(self.rank * count + index)).context("reduce-scatter")
    }

    pub fn all_to_all(&mut self, count: usize) -> Result<()> {
        self.fill_input(count * self.ranks)?;
        ncclGroupStart()?;
        for peer in 0..self.ranks {
            let (offset, len, peer) = (4 * count * peer, 4 * count, peer as c_int);
            ncclSend(self.input + offset, len, INT8, peer, self.handle, self.stream)?;
            ncclRecv(self.output + offset, len, INT8, peer, self.handle, self.stream)?;
        }
        ncclGroupEnd()?;
        let expected = |index| self.word(index / count, self.rank * count + index % count);
        self.check_output(count * self.ranks, expected).context("all-to-all")
    }

    pub fn start_send(&mut self, peer: c_int, count: usize) -> Result<()> {
        ensure!(4 * count <= BUFFER_BYTES, "the input holds {BUFFER_BYTES} bytes");
        ncclSend(self.input, 4 * count, INT8, peer, self.handle, self.stream)
    }

    pub fn start_recv(&mut self, peer: c_int, count: usize) -> Result<()> {
        ensure!(4 * count <= BUFFER_BYTES, "the output holds {BUFFER_BYTES} bytes");
        ncclRecv(self.output, 4 * count, INT8, peer, self.handle, self.stream)
    }

    /// Waits for all that was started, and checks no word.
    pub fn finish(&self) -> Result<()> {
        self.check_output(0, |_| 0)
    }

    /// Has its later operations wait for those that `other` has started, as on one stream.
    pub fn follow(&self, other: &Self) -> Result<()> {
        let mut event = 0;
        cudaEventCreate(&mut event)?;
        cudaEventRecord(event, other.stream)?;
        cudaStreamWaitEvent(self.stream, event)?;
        cudaEventDestroy(event)
    }

    /// A word of a rank's input. It depends on the rank, the round and its place, so stale and misplaced data show.
    fn word(&self, rank: usize, index: usize) -> u32 {
        let place = (index as u32 + 1).wrapping_add(self.round.wrapping_mul(0x0100_0193));
        place.wrapping_mul(0x9e37_79b1).wrapping_mul(2 * rank as u32 + 1)
    }

    /// That word, summed over the ranks: the odd numbers below 2n add up to n².
    fn sum(&self, index: usize) -> u32 {
        self.word(0, index).wrapping_mul((self.ranks * self.ranks) as u32)
    }

    fn fill_input(&mut self, count: usize) -> Result<()> {
        ensure!(4 * count <= BUFFER_BYTES, "the input holds {BUFFER_BYTES} bytes");
        self.round += 1;
        let words: Vec<u32> = (0..count).map(|index| self.word(self.rank, index)).collect();
        cudaMemcpy(self.input, words.as_ptr() as Handle, 4 * count)
    }

    /// Waits for the operation, and compares its output.
    fn check_output(&self, count: usize, expected: impl Fn(usize) -> u32) -> Result<()> {
        if let Some(error) = self.wait()? {
            bail!("round {}: {}", self.round, describe(error));
        }
        let mut words = vec![0_u32; count];
        cudaMemcpy(words.as_mut_ptr() as Handle, self.output, 4 * count)?;
        match (0..count).find(|&index| words[index] != expected(index)) {
            Some(index) => bail!("round {}: word {index} of {count} is wrong", self.round),
            None => Ok(()),
        }
    }

    /// Waits as PyTorch's watchdog does. Returns NCCL's asynchronous error, if that comes before the end.
    fn wait(&self) -> Result<Option<c_int>> {
        let deadline = Instant::now() + self.timeout;
        while cudaStreamQuery(self.stream).is_err() {
            let mut error = 0;
            ncclCommGetAsyncError(self.handle, &mut error)?;
            if error != 0 {
                return Ok(Some(error));
            }
            ensure!(Instant::now() < deadline, "round {} hangs, and NCCL has no error", self.round);
            thread::sleep(POLL);
        }
        Ok(None)
    }
}
