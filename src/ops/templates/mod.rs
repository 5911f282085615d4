//! Spike templates.

mod arguments;
mod cpu;
mod launch;
mod moments;
mod sums;

pub use moments::Moments;
