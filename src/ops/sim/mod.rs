//! The simulation engine.

mod arguments;
mod cpu;
mod gpu;
mod plan;
mod population;
mod routine;
mod rule;
mod simulate;

pub use simulate::Simulate;
