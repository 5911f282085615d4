//! The engine on a GPU.

mod codegen;
mod launch;
mod tables;

pub use launch::{kernels, run};
