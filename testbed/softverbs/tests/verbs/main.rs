//! Drives the built library through its C interface. Run `testbed/softverbs/build` first.

mod addresses;
mod costs;
mod devices;
mod enforcement;
mod faults;
mod gpu;
mod machines;
mod processes;
mod rig;
mod routes;
