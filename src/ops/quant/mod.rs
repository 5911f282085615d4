//! Products with INT8 weights.

mod blocks;
mod cpu;
mod floats;
mod integers;
mod launch;
mod linear;
mod parameters;
mod plans;
mod spans;

pub use linear::Linear;
