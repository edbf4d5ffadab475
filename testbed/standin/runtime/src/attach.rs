//! Points a loaded NCCL or RCCL at this library. Only its image in memory changes.
//!
//! NCCL has the CUDA runtime linked in, so each of those functions is overwritten with a jump. RCCL imports HIP,
//! which the dynamic loader binds to this library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::{mem, ptr, slice};

use anyhow::{Context, Result, ensure};
use elf::ElfBytes;
use elf::abi::{SHT_RELA, STT_FUNC};
use elf::endian::NativeEndian;
use memmap2::Mmap;

use crate::kernel::{self, Release};
use crate::{api, sysfs};

const PAGE: usize = 4096;
/// NCCL's table from a collective, operation, type, algorithm and protocol to the id of a device function.
const FUNCTION_IDS: &str = "ncclDevFuncRowToId";

type Elf<'a> = ElfBytes<'a, NativeEndian>;

/// Attaches to the library that has this `ncclGetVersion`. Call it before anything else of that library.
#[unsafe(no_mangle)]
extern "C" fn keel_standin_attach(get_version: extern "C" fn(&mut c_int) -> c_int) {
    attach(get_version).expect("cannot attach the stand-in");
}

fn attach(get_version: extern "C" fn(&mut c_int) -> c_int) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "it writes x86-64 instructions");
    // SAFETY: zeros are a valid Dl_info, and on success its name is a C string that lasts as the library does.
    let (path, base) = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        ensure!(libc::dladdr(get_version as *const c_void, &mut info) != 0, "that function is in no library");
        (CStr::from_ptr(info.dli_fname).to_str()?, info.dli_fbase as usize)
    };
    // SAFETY: nothing rewrites a library that is loaded.
    let file = unsafe { Mmap::map(&File::open(path)?) }?;
    let elf = Elf::minimal_parse(&file)?;
    let imports = redirect_imports(&elf, base)?;
    let mut version = 0;
    get_version(&mut version);
    kernel::set_release(if imports.iter().any(|name| name.starts_with("hip")) {
        Release::rccl(version)
    } else {
        Release::nccl(version, redirect_cuda(&elf, base).context(path)?)
    });
    Ok(())
}

/// Replaces the functions that take paths, and returns the names of all imports.
fn redirect_imports<'a>(elf: &Elf<'a>, base: usize) -> Result<Vec<&'a str>> {
    let (symbols, names) = elf.dynamic_symbol_table()?.context("no dynamic symbols")?;
    let sections = elf.section_headers().context("no sections")?;
    let mut imports = Vec::new();
    for section in sections.iter().filter(|section| section.sh_type == SHT_RELA) {
        for relocation in elf.section_data_as_relas(&section)?.filter(|relocation| relocation.r_sym != 0) {
            let name = names.get(symbols.get(relocation.r_sym as usize)?.st_name as usize)?;
            if let Some(replacement) = sysfs::replacement(name) {
                let slot = base + relocation.r_offset as usize;
                // SAFETY: the slot holds the address of a function with the replacement's signature.
                unsafe { overwrite(slot, &replacement.to_ne_bytes(), libc::PROT_READ | libc::PROT_WRITE) }?;
            }
            imports.push(name);
        }
    }
    Ok(imports)
}

/// Overwrites every `cuda*` function, and returns the table of function ids if this release has one.
fn redirect_cuda(elf: &Elf, base: usize) -> Result<&'static [i32]> {
    let (symbols, names) = elf.symbol_table()?.context("it is stripped")?;
    let mut function_ids = &[][..];
    for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined()) {
        let name = names.get(symbol.st_name as usize)?;
        let (address, size) = (base + symbol.st_value as usize, symbol.st_size as usize);
        if name == FUNCTION_IDS {
            // SAFETY: the symbol is a constant array of int, in a library that stays loaded.
            function_ids = unsafe { slice::from_raw_parts(address as *const i32, size / 4) };
        } else if symbol.st_symtype() == STT_FUNC && name.starts_with("cuda") && !name.contains('.') {
            let code = jump_for(CString::new(name)?);
            if code.len() <= size {
                // SAFETY: the code fits in the function, which no thread is running yet.
                unsafe { overwrite(address, &code, libc::PROT_READ | libc::PROT_EXEC) }?;
            }
        }
    }
    Ok(function_ids)
}

/// Machine code that jumps to this library's function of that name, or else to `not_implemented`.
fn jump_for(name: CString) -> Vec<u8> {
    const LOAD_RDI: &[u8] = &[0x48, 0xbf];
    const LOAD_RAX: &[u8] = &[0x48, 0xb8];
    const JUMP_TO_RAX: &[u8] = &[0xff, 0xe0];
    let jump = |target: usize| [LOAD_RAX, &target.to_ne_bytes(), JUMP_TO_RAX].concat();
    match api::function(&name) {
        Some(function) => jump(function),
        None => {
            let argument = (name.into_raw() as usize).to_ne_bytes();
            [LOAD_RDI, &argument, &jump(not_implemented as *const () as usize)].concat()
        }
    }
}

unsafe extern "C" fn not_implemented(name: *const c_char) {
    // SAFETY: `jump_for` passes a C string that it leaked.
    panic!("NCCL called {:?}, which the stand-in does not implement", unsafe { CStr::from_ptr(name) });
}

/// Writes to pages that may be read-only, and leaves them with `protection`.
///
/// # Safety
/// The range must be mapped and not in use, and its pages must need no more than `protection`.
unsafe fn overwrite(address: usize, bytes: &[u8], protection: c_int) -> Result<()> {
    let (page, len) = ((address / PAGE * PAGE) as *mut c_void, address % PAGE + bytes.len());
    // SAFETY: the caller's.
    unsafe {
        nix::Error::result(libc::mprotect(page, len, protection | libc::PROT_WRITE))?;
        ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len());
        nix::Error::result(libc::mprotect(page, len, protection))?;
    }
    Ok(())
}
