//! Runs programs on the CPU, a block of elements at a time.

mod fusion;
mod interpreter;
mod random;
mod schedule;
mod x86;

pub use interpreter::{Compiled, Interpreter};
pub use random::{Counter, draw_words, draw_words_of};
pub use x86::Vectors;
