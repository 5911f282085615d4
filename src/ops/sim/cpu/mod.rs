//! The engine on the CPU.

mod links;
mod neurons;
mod steps;
mod timed;

pub use steps::run;
