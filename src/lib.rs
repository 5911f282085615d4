//! XLA FFI handlers for `jax_ops`. See `docs/architecture.md` for the layout.

mod cache;
mod cuda;
mod dtype;
mod error;
mod math;
mod ops;
mod program;
mod real;
mod simd;
mod threefry;
mod xla;

pub use cuda::layout::CONSTANTS;
pub use cuda::{Kernel, Nvrtc, Tier, driver_version, set_nvrtc_candidates};
pub use error::{Error, Result};
pub use ops::{TARGETS, build_k2_tree};
pub use program::{OPERATIONS, Operation};
pub use xla::{RELEASE, Target};
