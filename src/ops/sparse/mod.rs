//! Products of a CSR matrix with spikes, and their weight gradient.

pub(super) mod csr;
mod destination;
pub(super) mod events;
mod exact;
mod gather;
mod gather_batch;
mod members;
mod multiply;
pub(super) mod number;
mod outer;
mod outer_batch;
mod outer_view;
pub(super) mod parts;
pub(super) mod product;
mod regroup;
mod scatter;
mod scatter_tiles;
mod small;
pub(super) mod spikes;
mod tasks;
mod tiles;
mod transpose;

pub use members::MultiplyMembers;
pub use multiply::Multiply;
pub use outer::Outer;
pub use outer_batch::OuterBatch;
pub use outer_view::OuterView;
