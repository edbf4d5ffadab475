//! Loading libibverbs, and the functions that Keel takes from it.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::Arc;

use libloading::os::unix::{Library as SharedObject, RTLD_LOCAL, RTLD_NOW};
use rdma_sys::{
    ibv_context, ibv_cq, ibv_device, ibv_device_attr, ibv_mr, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_init_attr,
};
use serde::{Deserialize, Serialize};

use super::check;
use super::event::RawEvent;
use super::port::{RawGid, RawPort};
use crate::config::warn_once;
use crate::error::{Result, error};

const FORK_UNNEEDED: c_int = 2;

macro_rules! functions {
    (required { $($name:ident($($arg:ty),*) $(-> $result:ty)?;)+ }
     optional { $($optional:ident($($optional_arg:ty),*) -> $optional_result:ty;)+ }) => {
        /// The functions of a libibverbs that stays loaded for good.
        pub struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)+
            $(pub(super) $optional: Option<unsafe extern "C" fn($($optional_arg),*) -> $optional_result>,)+
        }

        impl Library {
            fn resolve(object: &SharedObject) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the function's signature in <infiniband/verbs.h>.
                unsafe {
                    Ok(Self {
                        $($name: *object.get(stringify!($name).as_bytes())?,)+
                        $($optional: object.get(stringify!($optional).as_bytes()).ok().map(|symbol| *symbol),)+
                    })
                }
            }
        }
    };
}

functions! {
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut RawPort) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut RawGid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut RawEvent) -> c_int;
        ibv_ack_async_event(*mut RawEvent);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut c_void, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
    optional {
        ibv_fork_init() -> c_int;
        ibv_is_fork_initialized() -> c_int;
        ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut RawGid, usize, u32, usize) -> isize;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
        ibv_query_ece(*mut ibv_qp, *mut Ece) -> c_int;
        ibv_set_ece(*mut ibv_qp, *mut Ece) -> c_int;
    }
}

/// `ibv_ece`: the vendor options of enhanced connection establishment.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
    pub comp_mask: u32,
}

impl Library {
    /// Opens `path`. If there is none or it cannot be loaded, opens the system's libibverbs, as NCCL does.
    pub fn open(path: Option<&Path>) -> Result<Arc<Self>> {
        let named = path.and_then(|path| {
            let warn = |cause: &libloading::Error| {
                let cause = cause.to_string();
                warn_once(
                    "NCCL_IBVERBS_LIB",
                    format_args!(
                        "cannot load libibverbs from NCCL_IBVERBS_LIB ({}), so the system's is taken; correct or \
                         unset NCCL_IBVERBS_LIB",
                        cause.escape_debug()
                    ),
                );
            };
            Self::load(path).inspect_err(warn).ok()
        });
        let library = named
            .map_or_else(|| Self::load("libibverbs.so.1".as_ref()), Ok)
            .or_else(|first| Self::load("libibverbs.so".as_ref()).map_err(|_| first))
            .map_err(|cause| {
                error!(
                    System,
                    "cannot load libibverbs: {cause}. Install rdma-core (libibverbs1 and ibverbs-providers on \
                     Debian), in the container if the job runs in one"
                )
            })?;
        library.protect_from_fork();
        Ok(Arc::new(library))
    }

    fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: the initialisers of libibverbs ask nothing of the caller.
        let object = unsafe { SharedObject::open(Some(path), RTLD_NOW | RTLD_LOCAL) }?;
        let library = Self::resolve(&object)?;
        std::mem::forget(object);
        Ok(library)
    }

    /// Calls `ibv_fork_init` if the kernel would let a fork take pinned pages from the parent. It slows registration.
    fn protect_from_fork(&self) {
        // SAFETY: neither call takes an argument.
        unsafe {
            if self.ibv_is_fork_initialized.is_none_or(|state| state() != FORK_UNNEEDED)
                && let Some(fork_init) = self.ibv_fork_init
                && let Err(cause) = check(fork_init())
            {
                log::info!("ibv_fork_init failed ({cause}): if this process forks, set RDMAV_FORK_SAFE=1");
            }
        }
    }
}
