//! The symbols that NCCL looks for. Each is the same plugin behind another version's signatures.
#![allow(non_upper_case_globals)]

use super::calls::*;
use super::data::*;
use super::nccl::*;

#[repr(transparent)]
pub struct Table<T>(T);

// SAFETY: a table holds only pointers to code and to a constant string.
unsafe impl<T> Sync for Table<T> {}

/// The slots that every version fills alike, and then those that differ.
macro_rules! table {
    ($symbol:ident: $type:ident of $numbering:ty { $($slot:ident: $function:expr),+ } $(without $($absent:ident),+)?) => {
        #[unsafe(no_mangle)]
        pub static $symbol: Table<$type> = Table($type {
            name: c"keel".as_ptr(),
            devices: Some(devices::<$numbering>),
            getProperties: Some(get_properties::<$numbering, _>),
            regMr: Some(reg_mr),
            regMrDmaBuf: Some(reg_mr_dma_buf),
            deregMr: Some(dereg_mr),
            iflush: Some(iflush),
            test: Some(test),
            closeSend: Some(close_send),
            closeRecv: Some(close_recv),
            closeListen: Some(close_listen),
            $($slot: Some($function),)+
            $($($absent: None,)+)?
        });
    };
}

table!(ncclNetPlugin_v6: ncclNet_v6_t of Ports {
    init: init_v6::<6>, listen: listen_v6::<Ports>, connect: connect_v6::<Ports>, accept: accept_v6, isend: isend_v6,
    irecv: irecv_v6
});

table!(ncclNetPlugin_v7: ncclNet_v7_t of Ports {
    init: init_v6::<7>, listen: listen_v6::<Ports>, connect: connect_v7::<Ports>, accept: accept_v7, isend: isend_v6,
    irecv: irecv_v6
} without getDeviceMr, irecvConsumed);

table!(ncclNetPlugin_v8: ncclNet_v8_t of Cards {
    init: init_v6::<8>, listen: listen_v6::<Cards>, connect: connect_v7::<Cards>, accept: accept_v7, isend: isend_v6,
    irecv: irecv_v6
} without getDeviceMr, irecvConsumed);

table!(ncclNetPlugin_v9: ncclNet_v9_t of Ports {
    init: init_v6::<9>, listen: listen_v6::<Ports>, connect: connect_v7::<Ports>, accept: accept_v7, isend: isend_v6,
    irecv: irecv_v6, makeVDevice: make_v_device
} without getDeviceMr, irecvConsumed);

table!(ncclNetPlugin_v10: ncclNet_v10_t of Ports {
    init: init_v10, listen: listen_v6::<Ports>, connect: connect_v10, accept: accept_v7, isend: isend_v10,
    irecv: irecv_v10::<_, 10>, makeVDevice: make_v_device
} without getDeviceMr, irecvConsumed);

table!(ncclNetPlugin_v11: ncclNet_v11_t of Ports {
    init: init_v11_with_alias, listen: listen_v11::<Ports>, connect: connect_v11, accept: accept_v7,
    isend: isend_v10, irecv: irecv_v10::<_, 10>, makeVDevice: make_v_device, finalize: finalize,
    setNetAttr: set_net_attr
} without getDeviceMr, irecvConsumed);

table!(ncclNetPlugin_v12: ncclNet_v12_t of Ports {
    init: init_v11::<12>, listen: listen_v11::<Ports>, connect: connect_v11, accept: accept_v7, isend: isend_v10, irecv: irecv_v10::<_, 10>, makeVDevice: make_v_device, finalize: finalize, setNetAttr: set_net_attr
} without getDeviceMr, irecvConsumed);
