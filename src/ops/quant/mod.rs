//! Products with INT8 weights.

mod cpu;
mod floats;
mod integers;
mod launch;
mod linear;
mod parameters;
mod plans;

pub use linear::Linear;
