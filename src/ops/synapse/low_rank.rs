//! `sums += spikes @ W`, where an entry's weight is `left[row] · right[column]`.

use std::{array, iter};

use crate::cuda::{Gpu, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType, with_type};
use crate::error::{Result, ensure};
use crate::ops::sparse::csr::{Structure, column};
use crate::ops::sparse::events::{self, Events};
use crate::ops::sparse::number::{Spike, Sum};
use crate::ops::sparse::parts::share_sources;
use crate::ops::sparse::spikes::SpikeBatch;
use crate::simd::{for_each_nonzero, prefetch};
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS, Op, Output, Pool};

/// Entries by which the CPU fetches factors ahead.
const AHEAD: usize = 8;

pub struct LowRank;

struct Arguments<'a, Memory> {
    structure: Structure<'a, Memory>,
    spikes: SpikeBatch<'a, Memory>,
    left: Input<'a, Memory>,
    right: Input<'a, Memory>,
    rank: usize,
    /// Updated in place.
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let ([left, right, spikes, indices, indptr], [sums, scratch]) =
            call.buffers(["left", "right", "spikes", "indices", "indptr"], ["sums", "scratch"], 1)?;
        let (rows, rank) = left.vectors()?;
        let spikes = SpikeBatch::new(spikes, rows)?;
        let structure = Structure::new(indices, indptr, spikes.sizes(), sums.vectors()?)?;
        ensure!(!structure.has_no_work(), "the matrix must not be empty");
        ensure!((1..MAX_AXIS / 2).contains(&rank), "the rank must not be {rank}");
        sums.expect_dtype(&DType::REALS)?;
        left.expect_dtype(&[sums.dtype()])?;
        right.expect(sums.dtype(), structure.columns * rank)?;
        spikes.buffer.expect_dtype(&[DType::Bool, DType::U32, sums.dtype()])?;
        Ok(Self { structure, spikes, left, right, rank, sums, scratch })
    }
}

#[apply(twin)]
struct Parameters {
    events: Events,
    left: DevicePointer,
    right: DevicePointer,
    sums: DevicePointer,
    rank: i32,
}

fn kernel(types: [DType; 2]) -> Kernel {
    Kernel::new::<Parameters>(source!("synapse/low_rank.cu"), "low_rank", &types)
}

impl Op for LowRank {
    const NAME: &'static str = "low_rank_scatter";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.sums.dtype(), A in [f32, f64] => {
            with_type!(arguments.spikes.dtype(), S in [Bool, A] => arguments.run::<S, A>(pool))
        })
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { structure, spikes, left, right, rank, sums, .. } = Arguments::new(call)?;
        let (events, grid) = events::plan(&structure, spikes, gpu);
        let parameters = Parameters {
            events,
            left: left.pointer(),
            right: right.pointer(),
            sums: sums.pointer(),
            rank: rank as i32,
        };
        gpu.launch(kernel([spikes.dtype(), sums.dtype()]), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::REALS
            .into_iter()
            .flat_map(|sum| [[DType::Bool, sum], [sum, sum]])
            .map(kernel)
            .collect()
    }
}

impl Arguments<'_, Host> {
    fn run<S: Spike<A>, A: Sum>(self, pool: &Pool) -> Result<()> {
        let (csr, rank) = (self.structure.on_host()?, self.rank);
        let (left, right) = (self.left.slice::<A>()?, self.right.slice::<A>()?);
        let (spikes, entries) = (self.spikes.buffer.slice::<S>()?, csr.indices.len());
        let outputs = [self.sums.into_slice::<A>()?, self.scratch.into_slice()?];
        // An entry costs as much as a few stored ones.
        share_sources(spikes, csr.rows, 4 * entries, outputs, pool, |spikes, rows, sums| {
            let mut remaining = 0..entries;
            for_each_nonzero(&spikes[rows.clone()], |i| {
                let row = rows.start + i;
                let own = &left[row * rank..][..rank];
                let targets = &csr.indices[csr.take_row(row, &mut remaining)];
                for (k, &target) in targets.iter().enumerate() {
                    let later = targets.get(k + AHEAD).map(|&later| column(later) * rank);
                    later.and_then(|start| right.get(start)).map(prefetch);
                    if let Some(sum) = sums.get_mut(column(target)) {
                        let weight = dot(own, &right[column(target) * rank..][..rank]);
                        *sum = sum.plus(spikes[row].scale(weight));
                    }
                }
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn dot<A: Sum>(a: &[A], b: &[A]) -> A {
    let ((a, last_a), (b, last_b)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let lanes = iter::zip(a, b)
        .fold([A::default(); 4], |sums, (a, b)| array::from_fn(|k| sums[k].plus(a[k].times(b[k]))));
    let whole = lanes[0].plus(lanes[2]).plus(lanes[1].plus(lanes[3]));
    iter::zip(last_a, last_b).fold(whole, |sum, (a, b)| sum.plus(a.times(*b)))
}
