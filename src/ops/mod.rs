//! The op table.

mod bits;
mod encode;
#[cfg(feature = "fault")]
mod fault;
mod k2;
mod pieces;
mod quant;
mod require;
mod scan;
mod sim;
mod sparse;
mod synapse;
mod templates;

pub use k2::build_k2_tree;

use crate::xla::Target;

pub static TARGETS: &[Target] = &[
    Target::of::<sparse::Outer>(),
    Target::of::<sparse::Multiply>(),
    Target::of::<sparse::MultiplyMembers>(),
    Target::of::<sparse::OuterBatch>(),
    Target::of::<sparse::OuterView>(),
    Target::of::<k2::Adjacent>(),
    Target::of::<k2::Product>(),
    Target::of::<synapse::Delay>(),
    Target::of::<synapse::Arrivals>(),
    Target::of::<synapse::Update>(),
    Target::of::<synapse::LowRank>(),
    Target::of::<synapse::Procedural>(),
    Target::of::<encode::Round>(),
    Target::of::<encode::Encode<false>>(),
    Target::of::<encode::Encode<true>>(),
    Target::of::<encode::Decode<false>>(),
    Target::of::<encode::Decode<true>>(),
    Target::of::<encode::Delta>(),
    Target::of::<quant::Linear>(),
    Target::of::<bits::Pack>(),
    Target::of::<bits::Unpack>(),
    Target::of::<bits::Matmul>(),
    Target::of::<scan::Elementwise>(),
    Target::of::<scan::Coupled>(),
    Target::of::<sim::Simulate>(),
    Target::of::<templates::Moments>(),
    Target::of::<require::Require>(),
    #[cfg(feature = "fault")]
    Target::of::<fault::Fault>(),
];
