//! Loops over time.

mod arguments;
mod cpu;
mod gpu;
mod handler;
mod recurrence;
mod wiring;

pub use handler::{Coupled, Elementwise};
