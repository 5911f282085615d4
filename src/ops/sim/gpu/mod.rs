//! The engine on a GPU.

mod array;
mod codegen;
mod launch;
mod rules;
mod scales;
mod shape;
mod tables;

pub use launch::{kernels, run};
