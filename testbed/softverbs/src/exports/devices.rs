//! Listing, opening and querying devices, and their events.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::time::Duration;

use libc::{EINVAL, ENODATA, ENOMEM, EOPNOTSUPP};
use rdma_sys::{ibv_context, ibv_device, ibv_device_attr, ibv_gid, ibv_gid_entry, ibv_port_attr};
use softverbs_control::shared::GID_TABLE_LEN;
use softverbs_control::{Gid, Verb};

use super::{code, context_of, minus_one, pointer};
use crate::events::{self, AsyncEvent};
use crate::node::device::{Context, Nic};
use crate::node::process::Process;
use crate::{Result, require};

/// The exported `ibv_query_port` predates `port_cap_flags2`.
const OLD_PORT_ATTRIBUTES_LEN: usize = 48;
const ACTIVE_SPEED_EX_OFFSET: usize = 52;

unsafe fn begin(context: *mut ibv_context, verb: Verb) -> Result<&'static Nic> {
    // SAFETY: the context is live.
    let context = unsafe { context_of(context) };
    context.nic.call(verb)?;
    context.association.require().map(|()| context.nic)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    code(|| Process::get().faults.call(Verb::ForkInit, "", Duration::default))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    const UNNEEDED: c_int = 2;
    UNNEEDED
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
    let process = Process::get();
    pointer(|| {
        process.faults.call(Verb::GetDeviceList, "", Duration::default)?;
        let devices: Vec<_> = process.node()?.nics().iter().filter_map(Nic::list).collect();
        // SAFETY: the new list has room for the devices and a null.
        let list = unsafe {
            let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<*mut ibv_device>();
            require(!list.is_null(), ENOMEM)?;
            list.copy_from(devices.as_ptr(), devices.len());
            list
        };
        if let Some(count) = count {
            *count = devices.len() as c_int;
        }
        Ok(list)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the list came from calloc.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: a device is the C struct of a `Nic`, which is never freed.
    pointer(|| Context::open(unsafe { &*device.cast::<Nic>() }, super::install_operations))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the context is live.
    minus_one(|| unsafe { context_of(context) }.close())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    // SAFETY: the context is live and the output is writable.
    code(|| unsafe { begin(context, Verb::QueryDevice).map(|nic| out.write(nic.attributes())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: *mut ibv_context, port: u8, out: *mut ibv_port_attr) -> c_int {
    // SAFETY: every version of the structure has at least this length.
    unsafe { query_port_extended(context, port, out, OLD_PORT_ATTRIBUTES_LEN) }
}

pub unsafe extern "C" fn query_port_extended(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    len: usize,
) -> c_int {
    // SAFETY: the context is live, the output has `len` bytes, and no more are written.
    code(|| unsafe {
        let (attributes, speed_ex) = begin(context, Verb::QueryPort)?.port_attributes(port)?;
        let bytes = out.cast::<u8>();
        bytes.write_bytes(0, len);
        bytes.copy_from(ptr::from_ref(&attributes).cast(), len.min(OLD_PORT_ATTRIBUTES_LEN));
        if len >= ACTIVE_SPEED_EX_OFFSET + size_of::<u32>() {
            bytes.add(ACTIVE_SPEED_EX_OFFSET).cast::<u32>().write(speed_ex);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port_speed(context: *mut ibv_context, port: u32, out: *mut u64) -> c_int {
    // SAFETY: the context is live and the output is writable.
    code(|| unsafe {
        let nic = begin(context, Verb::QueryPortSpeed)?;
        require(nic.spec.port_speed_verb, EOPNOTSUPP)?;
        nic.port(port).map(|port| out.write(port.megabits() * port.bond_members.len().max(1) as u64 / 100))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut [u8; 16],
) -> c_int {
    // SAFETY: the context is live and the output is writable.
    minus_one(|| unsafe {
        let gid = begin(context, Verb::QueryGid)?.gid(port.into(), index as u32)?;
        out.write(gid.map_or([0; 16], |gid| gid.address.octets()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port_num: u32,
    gid_index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    len: usize,
) -> c_int {
    // SAFETY: the context is live, and the output's length is checked.
    code(|| unsafe {
        let nic = begin(context, Verb::QueryGidEx)?;
        require(flags == 0 && len >= size_of::<ibv_gid_entry>(), EINVAL)?;
        out.write(gid_entry(port_num, gid_index, nic.gid(port_num, gid_index)?.ok_or(ENODATA)?));
        Ok(())
    })
}

/// Lists the entries of all the device's ports, without the holes. It returns their number, or minus the errno.
#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    // SAFETY: the context is live.
    let count = unsafe { begin(context, Verb::QueryGidTable) }.and_then(|nic| {
        let ports = 1..=nic.spec.ports.len() as u32;
        let slots = ports.flat_map(|port| (0..GID_TABLE_LEN as u32).map(move |index| (port, index)));
        let entry = |(port, index)| Some(gid_entry(port, index, nic.gid(port, index).ok()??));
        let table: Vec<_> = slots.filter_map(entry).collect();
        require(flags == 0 && entry_size >= size_of::<ibv_gid_entry>() && table.len() <= room, EINVAL)?;
        let count = table.len();
        for (at, entry) in table.into_iter().enumerate() {
            // SAFETY: the output has `room` entries of `entry_size` bytes, and both were checked.
            unsafe { out.byte_add(at * entry_size).write_unaligned(entry) };
        }
        Ok(count as isize)
    });
    count.unwrap_or_else(|errno| -errno as isize)
}

fn gid_entry(port_num: u32, gid_index: u32, entry: Gid) -> ibv_gid_entry {
    let gid = ibv_gid { raw: entry.address.octets() };
    ibv_gid_entry { gid, gid_index, port_num, gid_type: entry.kind as u32, ndev_ifindex: 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    // SAFETY: the context is live and the output is writable.
    minus_one(|| unsafe {
        let port = begin(context, Verb::QueryPkey)?.port(port.into())?;
        port.pkeys.get(index as usize).map(|pkey| out.write(pkey.to_be())).ok_or(EINVAL)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(context: *mut ibv_context, out: *mut AsyncEvent) -> c_int {
    // SAFETY: the context is live and the output is writable.
    minus_one(|| unsafe {
        let context = context_of(context);
        context.nic.call(Verb::GetAsyncEvent)?;
        context.events.pop().map(|event| out.write(event))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &AsyncEvent) {
    if event.names_object() {
        // SAFETY: a CQ or QP begins with its context, and lives until its events are acknowledged.
        unsafe { context_of(*(event.element as *const *mut ibv_context)) }.events.acknowledge(event.element);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_event_type_str(kind: u32) -> *const c_char {
    events::describe(kind).as_ptr()
}
