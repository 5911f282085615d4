//! Products with INT8 weights.

mod cpu;
mod floats;
mod integers;
mod launch;
mod linear;

pub use linear::Linear;
