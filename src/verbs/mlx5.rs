//! mlx5 data-direct, through libmlx5, which is opened at run time.
//!
//! A ConnectX-8 has a second PCI function, beside the GPU. A dma-buf that is registered for it is reached through that.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{Library as SharedObject, RTLD_LOCAL, RTLD_NOW};
use rdma_sys::{ibv_context, ibv_device, ibv_mr, ibv_pd};

use super::{Access, Context, Handle, Pd, check};

/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`.
const DATA_DIRECT: c_int = 1;

/// The functions of a libmlx5 that stays loaded for good.
struct Mlx5 {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    get_data_direct_sysfs_path: unsafe extern "C" fn(*mut ibv_context, *mut c_char, usize) -> c_int,
    reg_dmabuf_mr: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr,
}

impl Mlx5 {
    /// `None` without the library, or with one from before data-direct.
    fn get() -> Option<&'static Self> {
        static LOADED: OnceLock<Option<Mlx5>> = OnceLock::new();
        // The first name finds the copy that libibverbs has loaded as its provider.
        LOADED.get_or_init(|| ["libmlx5.so.1", "libmlx5.so"].into_iter().find_map(Self::load)).as_ref()
    }

    fn load(name: &str) -> Option<Self> {
        // SAFETY: its initialisers ask nothing of the caller, and each type is the signature in <infiniband/mlx5dv.h>.
        unsafe {
            // A provider enters itself in libibverbs' list as it is loaded, so it is never unloaded.
            let object =
                &*std::mem::ManuallyDrop::new(SharedObject::open(Some(name), RTLD_NOW | RTLD_LOCAL).ok()?);
            Some(Self {
                is_supported: *object.get(b"mlx5dv_is_supported").ok()?,
                get_data_direct_sysfs_path: *object.get(b"mlx5dv_get_data_direct_sysfs_path").ok()?,
                reg_dmabuf_mr: *object.get(b"mlx5dv_reg_dmabuf_mr").ok()?,
            })
        }
    }
}

impl Context {
    /// Its data-direct function's directory, relative to the root of sysfs.
    pub(crate) fn data_direct_path(&self) -> Option<PathBuf> {
        let (mlx5, association) = (Mlx5::get()?, self.association());
        let mut path = [0u8; libc::PATH_MAX as usize];
        // SAFETY: the context is open and keeps its device, and the buffer has more than the length given.
        let found = unsafe {
            (mlx5.is_supported)((*association.as_ptr()).device).then_some(())?;
            check((mlx5.get_data_direct_sysfs_path)(
                association.as_ptr(),
                path.as_mut_ptr().cast(),
                path.len() - 1,
            ))
        };
        if let Err(cause) = found {
            if cause.raw_os_error() != Some(libc::ENODEV) {
                log::info!("{} does not tell whether it has data-direct: {cause}", self.name);
            }
            return None;
        }
        let path = Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&path).ok()?.to_bytes()));
        Some(path.strip_prefix("/").unwrap_or(path).into())
            .filter(|path: &PathBuf| path.file_name().is_some())
    }
}

/// As `ibv_reg_dmabuf_mr`, through the data-direct function. The NIC takes only an `addr` that begins a page.
pub(super) fn register_dma_buf(
    pd: &Pd,
    fd: RawFd,
    offset: u64,
    addr: usize,
    len: usize,
    access: Access,
) -> io::Result<Handle<ibv_mr>> {
    let register = Mlx5::get().ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?.reg_dmabuf_mr;
    // SAFETY: the domain is alive, and the kernel checks the rest.
    Handle::new(unsafe {
        register(pd.raw.as_ptr(), offset, len, addr as u64, fd, access.0 as c_int, DATA_DIRECT)
    })
}
