//! What has been released must keep working. docs/dev/contributing.md says what is held, and where.

mod commands;
mod list;
mod rust_api;
