//! XLA FFI handlers for `jax_ops`. See `docs/architecture.md` for the layout.

mod cuda;
mod dtype;
mod error;
mod ops;
mod real;
mod simd;
mod xla;

pub use cuda::{Kernel, Nvrtc, Tier, set_nvrtc_candidates};
pub use error::{Error, Result};
pub use ops::TARGETS;
pub use xla::Target;
