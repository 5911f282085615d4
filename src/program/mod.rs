//! Programs of one element, as `jax_ops/_program` compiles them from JAX, and their back ends.

mod block;
pub mod cpu;
pub mod cuda;
mod ir;
mod operations;

pub use block::{Aligned, BLOCK, Block};
pub use ir::{Count, Program, Source};
pub use operations::{OPERATIONS, Operation};
