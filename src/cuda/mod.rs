//! CUDA: kernels are compiled by NVRTC at first use, and launched on XLA's stream.

mod gpu;
mod kernel;
mod nvrtc;

pub use gpu::{Gpu, Grid, Start, TileMap};
pub use kernel::{Kernel, Tier};
pub(crate) use kernel::{Source, source};
pub use nvrtc::{Nvrtc, set_nvrtc_candidates};
