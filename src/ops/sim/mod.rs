//! The simulation engine.

mod arguments;
mod cpu;
mod gpu;
mod plan;
mod simulate;

pub use simulate::Simulate;
