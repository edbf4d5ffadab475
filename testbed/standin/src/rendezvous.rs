//! How ranks meet outside NCCL: through files in a folder that the launcher made.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, thread};

const FOLDER_VARIABLE: &str = "STANDIN_RENDEZVOUS";
/// Keel reads it too, as it does under torchrun.
const RANK_VARIABLE: &str = "RANK";
const POLL: Duration = Duration::from_millis(2);

/// Waits have no limit here, since the launcher has one for the job.
pub struct Rendezvous {
    folder: PathBuf,
    pub rank: usize,
    broadcasts: usize,
    barriers: usize,
}

/// What a rank's environment needs.
pub fn variables(folder: &Path, rank: usize) -> [(&'static str, String); 2] {
    [(FOLDER_VARIABLE, folder.display().to_string()), (RANK_VARIABLE, rank.to_string())]
}

/// Lets barriers pass without a rank that has ended.
pub fn mark_ended(folder: &Path, rank: usize) -> io::Result<()> {
    fs::write(folder.join(format!("ended-{rank}")), "")
}

impl Rendezvous {
    /// `None` in the launcher.
    pub fn from_environment() -> Option<Self> {
        let (folder, rank) =
            (env::var_os(FOLDER_VARIABLE)?.into(), env::var(RANK_VARIABLE).ok()?.parse().ok()?);
        Some(Self { folder, rank, broadcasts: 0, barriers: 0 })
    }

    /// Gives every rank what rank 0 makes.
    pub fn broadcast(&mut self, make: impl FnOnce() -> anyhow::Result<Vec<u8>>) -> anyhow::Result<Vec<u8>> {
        self.broadcasts += 1;
        let file = self.folder.join(format!("broadcast-{}", self.broadcasts));
        if self.rank == 0 {
            let draft = file.with_extension("draft");
            fs::write(&draft, make()?)?;
            fs::rename(draft, &file)?;
        }
        while !file.exists() {
            thread::sleep(POLL);
        }
        Ok(fs::read(file)?)
    }

    pub fn barrier(&mut self, ranks: usize) -> io::Result<()> {
        self.barriers += 1;
        let arrival = |rank| self.folder.join(format!("barrier-{}-{rank}", self.barriers));
        fs::write(arrival(self.rank), "")?;
        while !(0..ranks)
            .all(|rank| arrival(rank).exists() || self.folder.join(format!("ended-{rank}")).exists())
        {
            thread::sleep(POLL);
        }
        Ok(())
    }
}
