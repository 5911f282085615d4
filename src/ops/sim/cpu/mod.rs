//! The engine on the CPU.

mod activity;
mod batch;
mod entries;
mod events;
mod flight;
mod links;
mod neurons;
mod records;
mod rules;
mod steps;
mod tile;
mod timed;

pub use steps::run;
