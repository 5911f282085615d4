//! Names one instance of a kernel template.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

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
    source!("quant/hopper.cuh"),
    source!("quant/linear.cuh"),
    source!("sim/links.cuh"),
    source!("sim/tables.cuh"),
    source!("sim/team.cuh"),
    source!("sim/tile.cuh"),
    source!("sim/values.cuh"),
    source!("sparse/csr.cuh"),
    source!("sparse/cursor.cuh"),
    source!("sparse/events.cuh"),
    source!("sparse/spikes.cuh"),
    source!("sparse/sums.cuh"),
    source!("sparse/tasks.cuh"),
    source!("sparse/tile_sums.cuh"),
    source!("sparse/tiles.cuh"),
    source!("sparse/turn.cuh"),
    source!("synapse/ring.cuh"),
    source!("tensor/ampere.cuh"),
    source!("tensor/hopper.cuh"),
    source!("tensor/shared.cuh"),
];

// A path identifies its text, which is too long to compare at every launch.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.path.hash(state);
    }
}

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

/// A `__global__` template and its arguments. It displays as the C++ expression.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(super) source: Source,
    pub tier: Tier,
    name: &'static str,
    types: [Option<DType>; 4],
    sizes: [Option<usize>; 3],
    /// The text of `generated.cuh`.
    pub(super) generated: &'static str,
}

impl Kernel {
    pub(crate) fn new(source: Source, name: &'static str, types: &[DType]) -> Self {
        Self {
            source,
            tier: Tier::Plain,
            name,
            types: padded(types),
            sizes: [None; 3],
            generated: "",
        }
    }

    /// Adds integer arguments, which follow the types.
    pub(crate) fn with_sizes(self, sizes: &[usize]) -> Self {
        Self { sizes: padded(sizes), ..self }
    }

    /// Each distinct text is kept for good, as is the module that is compiled from it.
    pub(crate) fn with_generated(self, text: String) -> Self {
        static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        let generated = texts.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
        texts.insert(generated);
        Self { generated, ..self }
    }

    pub(crate) fn needing(self, tier: Tier) -> Self {
        Self { tier, ..self }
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
