//! The real policy of both ends, on a virtual clock.

mod cluster;
mod faults_at_every_step;
mod scenarios;
