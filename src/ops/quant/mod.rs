//! Products with INT8 weights.

mod arguments;
mod blocks;
mod cpu;
mod floats;
mod integers;
mod launch;
mod linear;
mod parameters;
mod spans;
mod tensor_cores;
mod weights;

pub use linear::Linear;
