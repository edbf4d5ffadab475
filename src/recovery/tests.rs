//! The real policy and the real queue of jobs, on simulated hosts and a virtual clock.

mod addresses;
mod cluster;
mod drain;
mod end;
mod fabric;
mod faults_at_every_step;
mod many_peers;
mod penalties;
mod queue;
mod routes;
mod scenarios;
mod spines;
mod standbys;
