//! Bits in 32-bit words, least significant first, and their matrix product.

mod arguments;
mod cpu;
mod launch;
mod matmul;
mod pack;
mod unpack;

pub use matmul::Matmul;
pub use pack::Pack;
pub use unpack::Unpack;
