//! CUDA: kernels are compiled by NVRTC at first use, and launched on XLA's stream.

mod driver;
mod functions;
mod gpu;
mod kernel;
pub mod layout;
mod nvrtc;
mod twin;

pub use driver::driver_version;
pub use gpu::{Gpu, Grid, Start, TileMap};
pub use kernel::{Generated, Kernel, Tier};
pub(crate) use kernel::{Source, source};
pub(crate) use macro_rules_attribute::apply;
pub use nvrtc::{Nvrtc, set_nvrtc_candidates};
pub(crate) use twin::twin;
pub use twin::{Layout, Twin};
