//! The simulation engine.

mod arguments;
mod assembler;
mod codegen;
mod cpu;
mod fusion;
mod interpreter;
mod launch;
mod links;
mod plan;
mod program;
mod schedule;
mod signals;
mod simulate;
mod tables;

pub use simulate::Simulate;
