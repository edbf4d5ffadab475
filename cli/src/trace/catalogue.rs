//! Where each process's dumps and journals lie in the input, so that only one process is in memory at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use keel::observe::origin::Origin;
use keel::observe::reader::{Section, Sections};

use super::timeline::{self, Process};

#[derive(Default)]
pub struct Catalogue {
    /// They are opened one at a time: a job may have more files than a process may have descriptors.
    files: Vec<PathBuf>,
    /// A copy of all that cannot be read twice, such as a pipe.
    spool: Option<File>,
    pub processes: Vec<Entry>,
    /// Positions by host and pid, until they are sorted.
    by_name: HashMap<(String, u32), Vec<usize>>,
    /// When the first entry of the timeline begins.
    pub base_ns: Option<u64>,
}

pub struct Entry {
    pub origin: Origin,
    started_ns: Option<u64>,
    extents: Vec<Extent>,
}

struct Extent {
    /// `None` for the spool.
    file: Option<usize>,
    bytes: Range<u64>,
}

impl Catalogue {
    /// Checks a whole file, and notes what it holds. Returns whether its last line is cut short.
    pub fn add_file(&mut self, path: &Path) -> Result<bool> {
        let mut file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return self.add_stream(&mut file);
        }
        self.files.push(path.to_owned());
        self.add(&mut file, Some(self.files.len() - 1), 0)
    }

    /// The same for what can be read only once.
    pub fn add_stream(&mut self, input: &mut dyn Read) -> Result<bool> {
        let spool =
            self.spool.take().map_or_else(tempfile::tempfile, Ok).context("cannot make a temporary file")?;
        let start = (&spool).seek(SeekFrom::End(0))?;
        let added = self.add(&mut Tee { input, copy: &spool }, None, start);
        self.spool = Some(spool);
        added
    }

    fn add(&mut self, input: &mut dyn Read, file: Option<usize>, start: u64) -> Result<bool> {
        let (mut input, mut is_cut_short) = (BufReader::new(input), false);
        for section in Sections::of(&mut input) {
            let Section { part, run, bytes, .. } = section??;
            is_cut_short |= part.is_cut_short;
            self.base_ns = self.base_ns.into_iter().chain(timeline::first_ns(&part)).min();
            let extents = &mut self.entry_of(part.origin, run.started_ns).extents;
            let bytes = start + bytes.start..start + bytes.end;
            match extents.last_mut() {
                // A torn line must stay the last of its extent.
                Some(last) if last.file == file && last.bytes.end == bytes.start && bytes.start != start => {
                    last.bytes.end = bytes.end
                }
                _ => extents.push(Extent { file, bytes }),
            }
        }
        Ok(is_cut_short)
    }

    /// Finds or adds a process. Containers with one host name and pid differ in rank or start, which a file may lack.
    fn entry_of(&mut self, origin: Origin, started_ns: Option<u64>) -> &mut Entry {
        let namesakes = self.by_name.entry((origin.host.clone(), origin.pid)).or_default();
        let is_same = |known: &Entry| {
            known.origin.rank.zip(origin.rank).is_none_or(|(known, new)| known == new)
                && known.started_ns.zip(started_ns).is_none_or(|(known, new)| known == new)
        };
        let at = namesakes.iter().copied().find(|&at| is_same(&self.processes[at])).unwrap_or_else(|| {
            namesakes.push(self.processes.len());
            self.processes.push(Entry { origin: origin.clone(), started_ns, extents: Vec::new() });
            self.processes.len() - 1
        });
        let entry = &mut self.processes[at];
        (entry.origin.rank, entry.started_ns) =
            (entry.origin.rank.or(origin.rank), entry.started_ns.or(started_ns));
        entry
    }

    /// Puts the processes in the order of their ranks. Nothing may be added afterwards.
    pub fn sort(&mut self) {
        self.by_name.clear();
        self.processes.sort_by_cached_key(|Entry { origin, started_ns, .. }| {
            (origin.rank.unwrap_or(u32::MAX), *started_ns, origin.host.clone(), origin.pid)
        });
    }

    /// Each process's rank, by the name that its peers know. `None` for a name that several ranks have.
    pub fn ranks(&self) -> HashMap<String, Option<u32>> {
        let mut ranks = HashMap::new();
        for Entry { origin, .. } in &self.processes {
            let rank = ranks.entry(timeline::name_of(origin)).or_insert(origin.rank);
            *rank = rank.filter(|_| *rank == origin.rank);
        }
        ranks
    }

    pub fn load(&self, entry: &Entry) -> Result<Process> {
        let mut process = Process { origin: entry.origin.clone(), ..Process::default() };
        for extent in &entry.extents {
            let path = extent.file.map_or(Path::new("a temporary file"), |file| &self.files[file]);
            self.load_extent(extent, &mut process).with_context(|| {
                format!("cannot read {} again; if a job still writes it, copy it first", path.display())
            })?;
        }
        process.sort();
        Ok(process)
    }

    fn load_extent(&self, Extent { file, bytes }: &Extent, process: &mut Process) -> Result<()> {
        let mut file = match file {
            Some(file) => File::open(&self.files[*file])?,
            None => self.spool.as_ref().context("there is none")?.try_clone()?,
        };
        file.seek(SeekFrom::Start(bytes.start))?;
        let mut input = BufReader::new(file.take(bytes.end - bytes.start));
        for section in Sections::of(&mut input) {
            process.add(section??.part);
        }
        ensure!(input.get_ref().limit() == 0, "it has become shorter");
        Ok(())
    }
}

/// Writes what it reads to a file as well.
struct Tee<'a> {
    input: &'a mut dyn Read,
    copy: &'a File,
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        io::Write::write_all(&mut self.copy, &buffer[..len])
            .map_err(|cause| io::Error::other(format!("cannot copy it to TMPDIR: {cause}")))?;
        Ok(len)
    }
}
