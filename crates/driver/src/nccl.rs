//! Reaches into NVIDIA's library, for its own verbs transport and its plugin loader.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::mem;
use std::os::unix::fs::FileExt;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;

use crate::abi::{Code, Raw, Slot};
use crate::{Error, Library, Result, Table};

/// NVIDIA's `libnccl.so.2` from a wheel, which keeps its private symbols. It needs no GPU for what is used here.
pub struct Nccl {
    release: c_int,
    symbols: HashMap<&'static str, Raw>,
}

const GET_VERSION: &str = "ncclGetVersion";
const VERBS_TABLE: &str = "ncclNetIb";
const OPEN_PLUGIN: &str = "_Z17ncclNetPluginInitv";
const LOAD_PLUGIN: &str = "_Z17ncclNetPluginLoadP8ncclComm";
const CHOOSE_NET: &str = "_Z11ncclNetInitP8ncclComm";
const FINALIZE_NET: &str = "_Z15ncclNetFinalizeP8ncclComm";
const UNLOAD_PLUGIN: &str = "_Z19ncclNetPluginUnloadP8ncclComm";
const SYMBOLS: &[&str] =
    &[GET_VERSION, VERBS_TABLE, OPEN_PLUGIN, LOAD_PLUGIN, CHOOSE_NET, FINALIZE_NET, UNLOAD_PLUGIN];
/// Larger than `struct ncclComm` in any release.
const COMMUNICATOR_BYTES: usize = 8 << 20;

impl Nccl {
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: this is the signature in nccl.h.
        let get_version: extern "C" fn(&mut c_int) -> Code =
            unsafe { Library::open(path)?.function(GET_VERSION) }?;
        let mut release = 0;
        get_version(&mut release).check(GET_VERSION)?;
        let offsets = private_symbols(path, SYMBOLS).map_err(|cause| Error::setup(path.display(), cause))?;
        let anchor =
            offsets.get(GET_VERSION).ok_or_else(|| Error::setup(path.display(), "it is stripped"))?;
        let base = (get_version as *mut c_void).wrapping_byte_sub(*anchor);
        let symbols = offsets.into_iter().map(|(name, offset)| (name, Raw(base.wrapping_byte_add(offset))));
        Ok(Self { release, symbols: symbols.collect() })
    }

    /// Such as "2.21.5".
    pub fn release(&self) -> String {
        format!("{}.{}.{}", self.release / 10000, self.release / 100 % 100, self.release % 100)
    }

    /// NVIDIA's own verbs transport. With several devices that are not PCI, 2.21.5 needs `NCCL_IB_MERGE_NICS=0`.
    pub fn verbs_table(&self) -> Result<Table> {
        // SAFETY: the built-in table has the release's newest version.
        Ok(unsafe { Table::at(self.symbol(VERBS_TABLE)?, newest_table_of(self.release)) })
    }

    /// Runs NVIDIA's loader as a new communicator would, and gives `work` the table that it chose and initialised.
    /// The loader reads `NCCL_NET_PLUGIN`, and searches `LD_LIBRARY_PATH`.
    pub fn with_communicator(&self, work: impl FnOnce(Table) -> Result<()>) -> Result<()> {
        if let Ok(open_plugin) = self.symbol(OPEN_PLUGIN) {
            // SAFETY: the mangled name states the signature.
            unsafe { mem::transmute::<Raw, extern "C" fn() -> Code>(open_plugin)() }
                .check("ncclNetPluginInit")?;
        }
        let communicator = vec![0u64; COMMUNICATOR_BYTES / 8].leak();
        self.call_if_present(LOAD_PLUGIN, communicator)?;
        self.call_if_present(CHOOSE_NET, communicator)?;
        let memory = File::open("/proc/self/mem").map_err(|cause| Error::setup("/proc/self/mem", cause))?;
        let address = communicator.iter().find(|&&word| word != 0 && is_table(&memory, word));
        let address = address.ok_or(Error::Contract("the loader left no table in the communicator"))?;
        // SAFETY: the loader adapts whatever it chose to the release's newest version.
        work(unsafe { Table::at(Raw(*address as *mut c_void), newest_table_of(self.release)) })?;
        // The loader's part of `ncclCommDestroy`, which in some releases unloads the plugin.
        self.call_if_present(FINALIZE_NET, communicator)?;
        self.call_if_present(UNLOAD_PLUGIN, communicator)
    }

    /// Each release has only some of the loader's steps.
    fn call_if_present(&self, step: &'static str, communicator: &mut [u64]) -> Result<()> {
        let Ok(function) = self.symbol(step) else { return Ok(()) };
        // SAFETY: the mangled name states the signature, and zeros are a communicator with nothing set.
        unsafe { mem::transmute::<Raw, extern "C" fn(*mut u64) -> Code>(function)(communicator.as_mut_ptr()) }
            .check(step)
    }

    fn symbol(&self, name: &str) -> Result<Raw> {
        self.symbols.get(name).copied().ok_or_else(|| Error::setup(name, "this NCCL has no such symbol"))
    }
}

/// The newest table that a release knows, given as `ncclGetVersion` gives it.
pub fn newest_table_of(release: c_int) -> u32 {
    match release / 100 {
        ..=218 => 6,
        219 => 7,
        220..=223 => 8,
        224 | 225 => 9,
        226 | 227 => 10,
        228 | 229 => 11,
        _ => 12,
    }
}

/// The communicator's layout is private, so the table is known by its shape: a name, then function pointers.
/// Reading through `/proc` turns a word that is no pointer into an error instead of a fault.
fn is_table(memory: &File, address: u64) -> bool {
    let word = |address: u64| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_ne_bytes(bytes))
    };
    let target = |slot: Slot| word(word(address.checked_add(8 * slot as u64)?)?);
    target(Slot::Name).is_some_and(|name| (name as u8).is_ascii_alphabetic())
        && [Slot::Init, Slot::Listen, Slot::Isend, Slot::Test, Slot::CloseListen]
            .into_iter()
            .all(|slot| target(slot).is_some())
}

/// The offsets, by `.symtab`, of those of `names` that the file defines.
fn private_symbols(
    path: &Path,
    names: &[&'static str],
) -> Result<HashMap<&'static str, usize>, elf::ParseError> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path)?)?;
    let mut offsets = HashMap::new();
    if let Some((symbols, strings)) = file.symbol_table()? {
        for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined()) {
            let found = strings.get_raw(symbol.st_name as usize)?;
            if let Some(name) = names.iter().find(|name| name.as_bytes() == found) {
                offsets.insert(*name, symbol.st_value as usize);
            }
        }
    }
    Ok(offsets)
}
