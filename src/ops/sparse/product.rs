//! What the kernels of the product share: their arguments and their types.

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::csr::{Csr, Structure};
use super::number::{Spike, Sum, active_thousandths};
use super::spikes::SpikeBatch;
use crate::cuda::{apply, twin};
use crate::dtype::{Bool, DType, Element, with_type};
use crate::error::{Error, Result, ensure};
use crate::simd::prefetch;
use crate::xla::{Device, DevicePointer, Host, Input, Output, Pool};

pub struct Product<'a, Memory> {
    pub structure: Structure<'a, Memory>,
    pub data: Input<'a, Memory>,
    /// Of each entry's weight in `data`, if the structure is a column-major view.
    pub positions: Option<Input<'a, Memory>>,
    pub short_columns: Option<ShortColumns<'a, Memory>>,
    pub spikes: SpikeBatch<'a, Memory>,
    pub sum: DType,
    /// The matrices, whose weights lie one after another, and which share out the vectors in order.
    pub members: usize,
}

/// The columns in fewer bytes.
#[derive(Clone, Copy)]
pub struct ShortColumns<'a, Memory> {
    /// 16 bits of each.
    pub low: Input<'a, Memory>,
    /// Empty, or the next two bits of each, for every whole eight entries.
    pub high: Input<'a, Memory>,
}

impl<'a, Memory: Copy> Product<'a, Memory> {
    #[inline(always)]
    pub fn new(
        structure: Structure<'a, Memory>,
        data: Input<'a, Memory>,
        spikes: SpikeBatch<'a, Memory>,
        sum: DType,
    ) -> Result<Self> {
        Self::of_members(1, structure, data, spikes, sum)
    }

    #[inline(always)]
    pub fn of_members(
        members: usize,
        structure: Structure<'a, Memory>,
        data: Input<'a, Memory>,
        spikes: SpikeBatch<'a, Memory>,
        sum: DType,
    ) -> Result<Self> {
        ensure!(members > 0 && spikes.vectors.is_multiple_of(members), "members must be alike");
        data.expect_either_len(members, members.saturating_mul(structure.entries))?;
        let product =
            Self { structure, data, positions: None, short_columns: None, spikes, sum, members };
        let types = product.types();
        ensure!(all_types().any(|known| known == types), "no kernel has the types {types:?}");
        Ok(product)
    }

    /// A shared weight needs none.
    pub fn with_positions(self, positions: Input<'a, Memory>) -> Result<Self> {
        if self.data.len() == 1 {
            return Ok(self);
        }
        positions.expect(DType::I32, self.structure.entries)?;
        Ok(Self { positions: Some(positions), ..self })
    }

    /// Empty ones are none.
    #[inline(always)]
    pub fn with_short_columns(self, short: ShortColumns<'a, Memory>) -> Result<Self> {
        if short.low.len() == 0 {
            return Ok(self);
        }
        short.low.expect(DType::U16, self.structure.entries)?;
        if short.high.len() > 0 {
            short.high.expect(DType::U16, self.structure.entries / 8)?;
        }
        Ok(Self { short_columns: Some(short), ..self })
    }

    /// Of the weights, the spikes and the sums.
    pub fn types(&self) -> [DType; 3] {
        [self.data.dtype(), self.spikes.dtype(), self.sum]
    }
}

#[apply(twin)]
pub struct DeviceWeights {
    pub data: DevicePointer,
    positions: DevicePointer,
    last_position: u32,
    shared: bool,
    member_width: usize,
    member_vectors: u32,
}

impl DeviceWeights {
    pub const NONE: Self = Self {
        data: DevicePointer::NULL,
        positions: DevicePointer::NULL,
        last_position: 0,
        shared: false,
        member_width: 0,
        member_vectors: 0,
    };
}

impl Product<'_, Device> {
    pub fn weights(&self) -> DeviceWeights {
        DeviceWeights {
            data: self.data.pointer(),
            positions: self.positions.map_or(DevicePointer::NULL, |positions| positions.pointer()),
            last_position: u32::try_from(self.data.len() - 1).unwrap_or(u32::MAX),
            shared: self.data.len() == self.members,
            member_width: if self.members > 1 { self.data.len() / self.members } else { 0 },
            member_vectors: (self.spikes.vectors / self.members) as u32,
        }
    }
}

pub trait Weight<A: Sum>: Element + AsPrimitive<A> {}
impl<A: Sum, W: Element + AsPrimitive<A>> Weight<A> for W {}

#[derive(Clone, Copy)]
pub enum Weights<'a, W> {
    Shared(W),
    Each(&'a [W]),
    Placed(Placed<'a, W>),
}

#[derive(Clone, Copy)]
pub struct Placed<'a, W> {
    data: &'a [W],
    positions: &'a [i32],
}

impl<W: Element> Weights<'_, W> {
    pub fn of_member(self, member: usize, members: usize) -> Self {
        let Self::Each(all) = self else { return self };
        match &all[member * (all.len() / members)..][..all.len() / members] {
            &[weight] => Self::Shared(weight),
            each => Self::Each(each),
        }
    }

    #[inline(always)]
    fn find(&self, entry: usize) -> Option<&W> {
        match self {
            Self::Shared(weight) => Some(weight),
            Self::Each(each) => each.get(entry),
            Self::Placed(placed) => placed.data.get(*placed.positions.get(entry)? as u32 as usize),
        }
    }

    #[inline(always)]
    pub fn at(&self, entry: usize) -> W {
        self.find(entry).copied().unwrap_or_default()
    }

    /// The same, while starting to load the weight of a `later` entry.
    #[inline(always)]
    pub fn fetching(&self, entry: usize, later: usize) -> W {
        self.find(later).inspect(|weight| prefetch(*weight));
        self.at(entry)
    }

    /// Starts loading what is stored in the order of the entries.
    #[inline(always)]
    pub fn fetch_line(&self, entry: usize) {
        match self {
            Self::Shared(_) => {}
            Self::Each(each) => prefetch(&each[entry]),
            Self::Placed(placed) => prefetch(&placed.positions[entry]),
        }
    }
}

/// One kernel of the product on CPU, for every combination of types.
pub trait CpuKernel {
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()>;
}

impl Product<'_, Host> {
    pub fn active_thousandths(&self) -> Result<usize> {
        let spikes = self.spikes.buffer;
        with_type!(spikes.dtype(), S in [Bool, f32, f64, i32] => spikes.slice::<S>().map(active_thousandths))
    }

    fn run_as<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        kernel: impl CpuKernel,
        sums: Output<Host>,
        pool: &Pool,
    ) -> Result<()> {
        let weights = match (self.data.slice::<W>()?, self.positions) {
            (&[weight], _) => Weights::Shared(weight),
            (each, None) => Weights::Each(each),
            (data, Some(positions)) => {
                Weights::Placed(Placed { data, positions: positions.slice()? })
            }
        };
        let (spikes, sums) = (self.spikes.buffer.slice::<S>()?, sums.into_slice::<A>()?);
        kernel.run(self.structure.on_host()?, weights, spikes, sums, pool)
    }
}

macro_rules! types {
    ($($sum:ty: $($weight:ty),+;)+) => {
        pub fn all_types() -> impl Iterator<Item = [DType; 3]> {
            [$($((<$weight>::DTYPE, <$sum>::DTYPE)),+),+]
                .into_iter()
                .flat_map(|(weight, sum)| [[weight, DType::Bool, sum], [weight, sum, sum]])
        }

        impl Product<'_, Host> {
            pub fn run(self, kernel: impl CpuKernel, sums: Output<Host>, pool: &Pool) -> Result<()> {
                match self.types() {
                    $($(
                        [<$weight>::DTYPE, DType::Bool, <$sum>::DTYPE] => {
                            self.run_as::<$weight, Bool, $sum>(kernel, sums, pool)
                        }
                        [<$weight>::DTYPE, _, <$sum>::DTYPE] => {
                            self.run_as::<$weight, $sum, $sum>(kernel, sums, pool)
                        }
                    )+)+
                    types => Err(Error::bug(format_args!("the types {types:?} were let through"))),
                }
            }
        }
    };
}

// Each type of sum, with the weights that it takes.
types! {
    f32: f32, f16, bf16, i8, i32;
    f64: f64, f32, f16, bf16, i8, i32;
    i32: i8, i32;
}
