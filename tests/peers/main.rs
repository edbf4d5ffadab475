//! What happens between processes: deaths, stops, the control link, forks and the step hook.
//!
//! Each rank is a child that runs this program again and drives the built library through its C tables.
//! `docs/dev/testing.md` says how to run the cases on Soft-RoCE, and how to see their timings.

mod c;
mod control_link;
mod crashed_host;
mod dead;
mod drill;
mod dynolog;
mod error_delay;
mod events;
mod exhaustion;
mod exit_on_error;
mod firewall;
mod fork;
mod hook;
mod journal;
mod listener;
mod log_lines;
mod relay;
mod ring;
mod stopped;
mod streams;

keel_rig::entry_point!();
