//! NCCL's choice of a plugin. The rules are modelled, and each file is looked for by the real `dlopen`, in a child.

use std::collections::HashMap;
use std::path;

use anyhow::Result;
use keel_driver::abi::VERSIONS;
use keel_driver::{Library, Raw};
use serde::{Deserialize, Serialize};

use super::{Environment, Nccl, Release, Task};
use crate::child::ChildRunner;

pub const KEEL: &str = "keel";
const MAX_ENTRIES: usize = 14;
const MAX_ENTRY_BYTES: usize = 254;

/// What came of opening a name.
#[derive(Clone, Serialize, Deserialize)]
pub enum Opened {
    Absent,
    Unloadable(String),
    Library(Plugin),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plugin {
    pub file: String,
    /// The version and name of each table, oldest first.
    tables: Vec<(u32, String)>,
}

pub enum Taken {
    Keel {
        file: String,
        table: u32,
    },
    Other {
        file: String,
        name: String,
    },
    /// Opening a file crashed or hung, as it would in the job.
    Crash(String),
    Nothing,
}

pub struct Search {
    pub taken: Taken,
    /// The names that are nowhere on the library path.
    pub absent: Vec<String>,
    /// The files that were found and not taken, and why.
    pub passed_over: Vec<String>,
}

/// A model of NCCL's plugin loader, which opens each name only once.
pub struct Loader<'a> {
    runner: &'a ChildRunner,
    opened: HashMap<String, Result<Opened, String>>,
    has_devices: HashMap<String, Result<bool, String>>,
}

impl<'a> Loader<'a> {
    pub fn new(runner: &'a ChildRunner) -> Self {
        Self { runner, opened: HashMap::new(), has_devices: HashMap::new() }
    }

    pub fn search(&mut self, nccl: &Nccl, environment: &Environment) -> Search {
        self.search_for(nccl, environment.text("NCCL_NET_PLUGIN"), environment.text("NCCL_NET"))
    }

    /// `list` and `wanted` are `NCCL_NET_PLUGIN` and `NCCL_NET`.
    pub fn search_for(&mut self, nccl: &Nccl, list: Option<&str>, wanted: Option<&str>) -> Search {
        let mut search = Search { taken: Taken::Nothing, absent: Vec::new(), passed_over: Vec::new() };
        let entries = entries(nccl, list);
        for (at, names) in entries.iter().enumerate() {
            let has_later_entries = wanted.is_none() && at + 1 < entries.len();
            search.taken = self
                .try_entry(names, nccl, wanted, has_later_entries, &mut search)
                .unwrap_or_else(Taken::Crash);
            if !matches!(search.taken, Taken::Nothing) {
                break;
            }
        }
        search
    }

    fn try_entry(
        &mut self,
        names: &[String],
        nccl: &Nccl,
        wanted: Option<&str>,
        has_later_entries: bool,
        search: &mut Search,
    ) -> Result<Taken, String> {
        let Some(Plugin { file, tables }) = self.first_that_opens(names, nccl, search)? else {
            return Ok(Taken::Nothing);
        };
        let reason = match tables.into_iter().rfind(|(version, _)| *version <= nccl.rules().newest_table()) {
            None => format!("{file} has no table that {nccl} knows"),
            Some((_, name)) if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&name)) => {
                format!("{file} is {name:?}, which NCCL_NET does not name")
            }
            Some((table, name)) if name == KEEL => return Ok(Taken::Keel { file, table }),
            // Another plugin is initialised only where the answer depends on it.
            Some((_, name)) if has_later_entries && !self.has_devices(&file)? => {
                format!("{file} ({name}) finds no device")
            }
            Some((_, name)) => return Ok(Taken::Other { file, name }),
        };
        search.passed_over.push(reason);
        Ok(Taken::Nothing)
    }

    fn first_that_opens(
        &mut self,
        names: &[String],
        nccl: &Nccl,
        search: &mut Search,
    ) -> Result<Option<Plugin>, String> {
        for name in names {
            if nccl.rules() >= Release::STATIC_PLUGIN
                && "STATIC_PLUGIN".starts_with(&name.to_ascii_uppercase())
            {
                search.passed_over.push(format!("{name:?} means a plugin inside the job's own program"));
                break;
            }
            let opened = self.opened.entry(name.clone()).or_insert_with(|| {
                self.runner.run(Task::Open(name.clone())).map_err(|cause| format!("opening {name}: {cause}"))
            });
            match opened.clone()? {
                // What has the bare name is this tool or a directory, and stands in nobody's way.
                Opened::Unloadable(cause) if name != KEEL => search.passed_over.push(cause),
                Opened::Absent | Opened::Unloadable(_) => search.absent.push(name.clone()),
                Opened::Library(plugin) => return Ok(Some(plugin)),
            }
        }
        Ok(None)
    }

    fn has_devices(&mut self, file: &str) -> Result<bool, String> {
        let task = Task::HasDevices(file.into());
        let run = || self.runner.run(task).map_err(|cause| format!("initialising {file}: {cause}"));
        self.has_devices.entry(file.into()).or_insert_with(run).clone()
    }
}

/// For each entry of `NCCL_NET_PLUGIN`, the names that are tried until one opens.
fn entries(nccl: &Nccl, list: Option<&str>) -> Vec<Vec<String>> {
    let (release, stem) = (nccl.rules(), nccl.flavor.stem());
    let names = |entry: &str| {
        let (as_given, as_suffix) = (entry.to_owned(), format!("lib{stem}-net-{entry}.so"));
        let is_library = entry.starts_with("lib") && entry.ends_with(".so");
        match release {
            _ if release < Release::PLUGIN_FILES => vec![as_suffix],
            _ if release < Release::PLUGIN_LISTS => vec![as_given, as_suffix],
            _ if is_library => vec![as_given],
            _ if release < Release::PLUGIN_PATHS_AGAIN => vec![as_suffix],
            _ if entry.contains('/') => vec![as_given],
            _ => vec![as_given, as_suffix],
        }
    };
    match list.filter(|list| !list.is_empty() || release >= Release::PLUGIN_LISTS) {
        None => vec![vec![format!("lib{stem}-net.so")]],
        Some(entry) if release < Release::PLUGIN_LISTS => vec![names(entry)],
        Some(list) if release >= Release::UNLOADING && list.eq_ignore_ascii_case("none") => Vec::new(),
        Some(list) => {
            let entries = list.split(',').filter(|entry| (1..=MAX_ENTRY_BYTES).contains(&entry.len()));
            entries.take(MAX_ENTRIES).map(names).collect()
        }
    }
}

/// Whether `dlopen`'s error says that the file itself is missing, and not one of its dependencies.
pub(super) fn is_absent(name: &str, cause: &str) -> bool {
    cause.contains(&format!(": {name}: cannot open shared object file: No such"))
}

/// In a child: opens a name as NCCL does, and lists its tables.
pub fn open(name: &str) -> Opened {
    let library = match Library::open(name).map_err(|cause| cause.to_string()) {
        Ok(library) => library,
        Err(cause) if is_absent(name, &cause) => return Opened::Absent,
        Err(cause) => return Opened::Unloadable(cause),
    };
    let tables: Vec<_> = VERSIONS.filter_map(|version| library.table(version).ok()).collect();
    Opened::Library(Plugin {
        file: tables.first().and_then(|table| file_at(table.address())).unwrap_or(name.into()),
        tables: tables.iter().map(|table| (table.version(), table.name().into())).collect(),
    })
}

/// In a child: whether a plugin initialises and has a device, without which NCCL moves on to the next.
pub fn has_devices(file: &str) -> bool {
    crate::plugin::open(Some(file.as_ref())).is_ok_and(|net| net.devices().is_ok_and(|count| count > 0))
}

/// The absolute path of the library that holds an address.
pub fn file_at(address: Raw) -> Option<String> {
    Some(path::absolute(address.file()?).ok()?.display().to_string())
}
