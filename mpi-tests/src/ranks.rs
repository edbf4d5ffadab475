//! Every exchange between the ranks is the same collective, which also says who has left.
//! So a rank that fails half-way releases the others instead of leaving them in a barrier.

use anyhow::{Context, Result};
use keel_driver::abi::{HANDLE_SIZE, Handle};
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

/// The error of a rank that did nothing wrong.
#[derive(Debug, thiserror::Error)]
#[error("another rank left early")]
pub struct PeerLeft;

pub struct Ranks {
    world: SimpleCommunicator,
    _universe: Universe,
}

impl Ranks {
    pub fn join() -> Result<Self> {
        let (universe, _) =
            mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI is already initialised")?;
        Ok(Self { world: universe.world(), _universe: universe })
    }

    pub fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    pub fn count(&self) -> usize {
        self.world.size() as usize
    }

    pub fn barrier(&self) -> Result<()> {
        self.gather_handles([0; HANDLE_SIZE]).map(drop)
    }

    /// Every rank's handle, in rank order.
    pub fn gather_handles(&self, mine: Handle) -> Result<Vec<Handle>> {
        self.exchange(false, mine)
            .into_iter()
            .map(|(left, handle)| if left { Err(PeerLeft.into()) } else { Ok(handle) })
            .collect()
    }

    /// The largest of the ranks' values.
    pub fn max(&self, mine: u64) -> Result<u64> {
        let mut note = [0; HANDLE_SIZE];
        note[..8].copy_from_slice(&mine.to_le_bytes());
        let values =
            self.gather_handles(note)?.into_iter().map(|note| u64::from_le_bytes(note.as_chunks().0[0]));
        Ok(values.fold(mine, u64::max))
    }

    /// Sends a value to a rank that is too busy for a collective, and polls [`Ranks::try_recv`].
    pub fn send(&self, rank: usize, value: u64) {
        self.world.process_at_rank(rank as i32).send(&value);
    }

    pub fn try_recv(&self) -> Option<u64> {
        let anyone = self.world.any_process();
        anyone.immediate_probe().map(|_| anyone.receive().0)
    }

    /// Ends a case: waits until every rank has left it, and gives what each had to say.
    pub fn end_case(&self, report: &str) -> Vec<String> {
        while !self.exchange(true, [0; HANDLE_SIZE]).iter().all(|&(left, _)| left) {}
        const MAX_REPORT: usize = 4096;
        let mut mine = report.as_bytes().to_vec();
        mine.resize(MAX_REPORT, 0);
        let all = self.all_gather(&mine);
        all.chunks(MAX_REPORT)
            .map(|text| String::from_utf8_lossy(text).trim_end_matches('\0').to_owned())
            .collect()
    }

    /// Ends every rank at once.
    pub fn abort(&self) -> ! {
        self.world.abort(1)
    }

    fn exchange(&self, left: bool, note: Handle) -> Vec<(bool, Handle)> {
        let all = self.all_gather(&[&[left as u8], note.as_slice()].concat());
        all.as_chunks::<{ 1 + HANDLE_SIZE }>().0.iter().map(|&[left, note @ ..]| (left != 0, note)).collect()
    }

    fn all_gather(&self, mine: &[u8]) -> Vec<u8> {
        let mut all = vec![0; mine.len() * self.count()];
        self.world.all_gather_into(mine, &mut all[..]);
        all
    }
}
