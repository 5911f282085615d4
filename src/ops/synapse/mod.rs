//! Delays, plasticity, and weights that are not stored for each synapse.

mod arrivals;
mod delay;
mod draws;
mod low_rank;
mod procedural;
mod ring;
mod update;

pub use arrivals::Arrivals;
pub use delay::Delay;
pub use draws::Draws;
pub use low_rank::LowRank;
pub use procedural::Procedural;
pub use update::Update;
