//! Launches the scan kernels.

mod arrays;
mod codegen;
pub mod dense;
pub mod elementwise;
pub mod sparse;
