//! The op table.

mod bits;
mod encode;
mod fault;
mod pieces;
mod quant;
mod sim;
mod sparse;
mod synapse;
mod templates;
mod threefry;

use crate::xla::Target;

pub static TARGETS: &[Target] = &[
    Target::of::<sparse::Scatter>(),
    Target::of::<sparse::Gather>(),
    Target::of::<sparse::Outer>(),
    Target::of::<sparse::Indexed>(),
    Target::of::<sparse::OuterBatch>(),
    Target::of::<sparse::OuterView>(),
    Target::of::<synapse::Delay>(),
    Target::of::<synapse::Arrivals>(),
    Target::of::<synapse::Update>(),
    Target::of::<synapse::LowRank>(),
    Target::of::<synapse::Procedural>(),
    Target::of::<encode::Round>(),
    Target::of::<encode::Encode>(),
    Target::of::<encode::Decode>(),
    Target::of::<encode::Delta>(),
    Target::of::<quant::Linear>(),
    Target::of::<bits::Pack>(),
    Target::of::<bits::Unpack>(),
    Target::of::<bits::Matmul>(),
    Target::of::<sim::Simulate>(),
    Target::of::<templates::Moments>(),
    Target::of::<fault::Fault>(),
];
