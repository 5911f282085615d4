//! Names one instance of a kernel template.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use super::twin::{Layout, Twin};
use crate::dtype::DType;

/// A file under `kernels/`, built into the library.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub path: &'static str,
    pub text: &'static str,
}

macro_rules! source {
    ($path:literal) => {
        $crate::cuda::Source {
            path: $path,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)),
        }
    };
}
pub(crate) use source;

/// What kernels can `#include`.
pub(super) const HEADERS: &[Source] = &[
    source!("types.cuh"),
    source!("copies.cuh"),
    source!("lanes.cuh"),
    source!("overlap.cuh"),
    source!("pack.cuh"),
    source!("threefry.cuh"),
    source!("bits/matmul.cuh"),
    source!("bits/tile.cuh"),
    source!("encode/count.cuh"),
    source!("encode/packed.cuh"),
    source!("encode/threshold.cuh"),
    source!("encode/train.cuh"),
    source!("k2/tree.cuh"),
    source!("program/values.cuh"),
    source!("quant/hopper.cuh"),
    source!("quant/linear.cuh"),
    source!("quant/widen.cuh"),
    source!("scan/arrays.cuh"),
    source!("scan/dense.cuh"),
    source!("scan/sparse.cuh"),
    source!("sim/array.cuh"),
    source!("sim/block.cuh"),
    source!("sim/edges.cuh"),
    source!("sim/links.cuh"),
    source!("sim/neurons.cuh"),
    source!("sim/rules.cuh"),
    source!("sim/shared_work.cuh"),
    source!("sim/sums.cuh"),
    source!("sim/tables.cuh"),
    source!("sim/team.cuh"),
    source!("sparse/csr.cuh"),
    source!("sparse/cursor.cuh"),
    source!("sparse/events.cuh"),
    source!("sparse/spikes.cuh"),
    source!("sparse/sums.cuh"),
    source!("sparse/tasks.cuh"),
    source!("sparse/tile_sums.cuh"),
    source!("sparse/tiles.cuh"),
    source!("sparse/transpose.cuh"),
    source!("synapse/draws.cuh"),
    source!("synapse/ring.cuh"),
    source!("tensor/ampere.cuh"),
    source!("tensor/hopper.cuh"),
    source!("tensor/shared.cuh"),
    source!("tensor/tf32.cuh"),
];

/// The instructions that a kernel needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Plain,
    /// `mma.sync` and `cp.async`, which every later GPU has too.
    Ampere,
    /// `wgmma`, which no other generation has.
    Hopper,
}

impl Tier {
    /// What each value of an op's `tier` attribute forces, so that tests can reach every path.
    pub const FORCED: [Option<Self>; 4] =
        [None, Some(Self::Plain), Some(Self::Ampere), Some(Self::Hopper)];

    /// The highest for a compute capability, such as 90 for 9.0. It has the lower ones too.
    pub fn of(capability: u32) -> Self {
        match capability {
            90 => Self::Hopper,
            80.. => Self::Ampere,
            _ => Self::Plain,
        }
    }
}

/// The text of `generated.cuh`. Each distinct one is kept for good, as are its compiled modules.
#[derive(Clone, Copy)]
pub struct Generated(&'static str);

impl Generated {
    pub fn new(text: String) -> Self {
        static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = texts.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
        texts.insert(kept);
        Self(kept)
    }
}

/// A `__global__` template and its arguments. It displays as the C++ expression.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub(super) source: Source,
    pub tier: Tier,
    name: &'static str,
    types: [Option<DType>; 4],
    sizes: [Option<usize>; 5],
    pub(super) generated: &'static str,
    pub(super) parameters: &'static Layout,
    others: &'static [(&'static str, &'static Layout)],
}

/// What tells kernels apart. Texts are too long to compare at every launch, so a file goes by its
/// path, and generated code by its address.
pub(super) type Key = ([&'static str; 2], [Option<DType>; 4], [Option<usize>; 5], usize);

impl Kernel {
    /// `P` is the twin of its one parameter.
    pub(crate) fn new<P: Twin>(source: Source, name: &'static str, types: &[DType]) -> Self {
        Self {
            source,
            tier: Tier::Plain,
            name,
            types: padded(types),
            sizes: [None; 5],
            generated: "",
            parameters: P::LAYOUT,
            others: &[],
        }
    }

    /// Adds integer arguments, which follow the types.
    pub(crate) fn with_sizes(self, sizes: &[usize]) -> Self {
        Self { sizes: padded(sizes), ..self }
    }

    pub(crate) fn with_generated(self, Generated(generated): Generated) -> Self {
        Self { generated, ..self }
    }

    /// Adds the twins that it reads from memory, under their names in CUDA.
    pub(crate) fn reading(self, others: &'static [(&'static str, &'static Layout)]) -> Self {
        Self { others, ..self }
    }

    pub(crate) fn needing(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    pub fn file(&self) -> &'static str {
        self.source.path
    }

    pub(super) fn key(&self) -> Key {
        ([self.source.path, self.name], self.types, self.sizes, self.generated.as_ptr().addr())
    }

    /// Its file, and then the checks of its twins.
    pub(super) fn text(&self) -> String {
        let twins = self.others.iter().copied().chain([("Parameter", self.parameters)]);
        format!(
            "{}\ntemplate <class P> __device__ P parameter_of(void (*)(P));\n\
             using Parameter = decltype(parameter_of(&::{self}));\n{}",
            self.source.text,
            twins.map(|(name, layout)| layout.assertions(name)).collect::<String>()
        )
    }
}

fn padded<T: Copy, const N: usize>(values: &[T]) -> [Option<T>; N] {
    assert!(values.len() <= N, "too many template arguments");
    std::array::from_fn(|i| values.get(i).copied())
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = self.types.iter().flatten().map(|dtype| dtype.cuda_name().to_string());
        let arguments: Vec<_> =
            types.chain(self.sizes.iter().flatten().map(usize::to_string)).collect();
        match arguments.is_empty() {
            true => f.write_str(self.name),
            false => write!(f, "{}<{}>", self.name, arguments.join(", ")),
        }
    }
}
