//! From values to spike counts and INT8, and between counts and spike trains.

mod decode;
mod delta;
#[expect(clippy::module_inception, reason = "an op's files share its name")]
mod encode;
mod round;
mod threshold;
mod train;

pub use decode::Decode;
pub use delta::Delta;
pub use encode::Encode;
pub use round::Round;
pub use threshold::{Rule, count, team};
