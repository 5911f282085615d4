//! Loops over time.

mod arguments;
mod codegen;
mod cpu;
mod handler;
mod launch;
mod panels;
mod recurrence;
mod task;

pub use handler::Scan;
