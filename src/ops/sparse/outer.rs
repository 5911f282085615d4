//! `sums[entry] += left[:, row] · right[:, column]`: the weight gradient of either product.
//!
//! A zero on one side adds nothing, even against a NaN on the other.

use std::{array, iter};

use super::csr::{Csr, Structure, column};
use super::events::{self, Events};
use super::number::{Spike, Sum};
use super::small;
use super::spikes::SpikeBatch;
use crate::cuda::{Gpu, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType, with_type};
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

/// Entries, over the whole batch, that make a CPU task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 19;
const LEAST_TASK_WIDTH: usize = 1 << 12;

/// Entries that the CPU adds to at a time.
const LANES: usize = 4;

pub struct Outer;

pub struct Sides<'a, Memory> {
    pub structure: Structure<'a, Memory>,
    pub left: SpikeBatch<'a, Memory>,
    pub right: SpikeBatch<'a, Memory>,
}

impl<'a, Memory: Copy> Sides<'a, Memory> {
    pub fn new(
        indices: Input<'a, Memory>,
        indptr: Input<'a, Memory>,
        left: SpikeBatch<'a, Memory>,
        right: SpikeBatch<'a, Memory>,
        sums: &Output<Memory>,
    ) -> Result<Self> {
        let structure = Structure::new(indices, indptr, left.sizes(), right.sizes())?;
        let (entries, (_, got)) = (structure.entries, sums.vectors()?);
        ensure!(got == entries, "sums must have {entries} values, got {got}");
        sums.expect_dtype(&DType::REALS)?;
        left.buffer.expect_dtype(&[DType::Bool, DType::U32, sums.dtype()])?;
        right.buffer.expect_dtype(&[DType::Bool, DType::U32, sums.dtype()])?;
        Ok(Self { structure, left, right })
    }

    /// For an op that writes its sums afresh.
    pub fn with_work(self) -> Result<Self> {
        ensure!(!self.structure.has_no_work(), "the product must not be empty");
        Ok(self)
    }
}

/// The sums are updated in place. If they have several rows, each takes its share of the vectors.
/// `None` if they stay as they are.
fn arguments<Memory: Copy>(call: Call<Memory>) -> Result<Option<(Sides<Memory>, Output<Memory>)>> {
    let ([indices, indptr, left, right], [sums]) =
        call.buffers(["indices", "indptr", "left", "right"], ["sums"], 1)?;
    let sides = Sides::new(
        indices,
        indptr,
        SpikeBatch::unpacked(left)?,
        SpikeBatch::unpacked(right)?,
        &sums,
    )?;
    let (members, has_work) = (sums.vectors()?.0, !sides.structure.has_no_work());
    ensure!(!has_work || sides.left.vectors.is_multiple_of(members), "members must be alike");
    Ok(has_work.then_some((sides, sums)))
}

#[apply(twin)]
struct Parameters {
    events: Events,
    right: DevicePointer,
    sums: DevicePointer,
    member_vectors: u32,
}

fn kernel(types: [DType; 3]) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/outer.cu"), "outer", &types)
}

impl Op for Outer {
    const NAME: &'static str = "csr_outer";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        arguments(call)?.map_or(Ok(()), |(sides, sums)| sides.run(ByEvents, sums, pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let is_small = call.flag("is_small")?;
        let Some((Sides { structure, left, right }, sums)) = arguments(call)? else {
            return Ok(());
        };
        let member_vectors = (structure.vectors / sums.vectors()?.0) as u32;
        if is_small && small::outer(&structure, [left, right], &sums, gpu)? {
            return Ok(());
        }
        let (events, grid) = events::plan(&structure, left, gpu);
        let parameters = Parameters {
            events,
            right: right.buffer.pointer(),
            sums: sums.pointer(),
            member_vectors,
        };
        gpu.launch(kernel([left.dtype(), right.dtype(), sums.dtype()]), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        let sides = |sum| [DType::Bool, sum];
        let types = |sum| sides(sum).map(|left| sides(sum).map(|right| [left, right, sum]));
        DType::REALS.into_iter().flat_map(types).flatten().map(kernel).collect()
    }
}

/// A kernel on CPU, for every combination of types.
pub trait CpuOuter {
    fn run<L: Spike<A>, R: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        left: &[L],
        right: &[R],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()>;
}

impl Sides<'_, Host> {
    pub fn run(self, kernel: impl CpuOuter, sums: Output<Host>, pool: &Pool) -> Result<()> {
        let (csr, left, right) = (self.structure.on_host()?, self.left.buffer, self.right.buffer);
        with_type!(sums.dtype(), A in [f32, f64] => {
            with_type!(left.dtype(), L in [Bool, A] => with_type!(right.dtype(), R in [Bool, A] => {
                kernel.run::<L, R, A>(csr, left.slice()?, right.slice()?, sums.into_slice()?, pool)
            }))
        })
    }
}

/// Visits only the rows that are active on the left.
pub struct ByEvents;

impl CpuOuter for ByEvents {
    /// Each task owns a span of the entries, and takes it through the whole batch.
    fn run<L: Spike<A>, R: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        left: &[L],
        right: &[R],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let vectors = left.len() / csr.rows / (sums.len() / csr.indices.len());
        let width = (TASK_ENTRIES / vectors).max(LEAST_TASK_WIDTH);
        let sides = iter::zip(left.chunks(vectors * csr.rows), right.chunks(vectors * csr.columns));
        let tasks = sides.zip(sums.chunks_mut(csr.indices.len())).flat_map(|(sides, sums)| {
            sums.chunks_mut(width).enumerate().map(move |task| (sides, task))
        });
        pool.for_each(Vec::from_iter(tasks).into_iter(), |((left, right), (task, sums))| {
            let first = task * width;
            for (left, right) in iter::zip(left.chunks(csr.rows), right.chunks(csr.columns)) {
                csr.for_each_event(left, first..first + sums.len(), |spike, entries| {
                    let left = spike.value();
                    let sums = &mut sums[entries.start - first..entries.end - first];
                    add_run(left, right, &csr.indices[entries], sums);
                });
            }
        });
        Ok(())
    }
}

#[inline]
fn add_run<R: Spike<A>, A: Sum>(left: A, right: &[R], targets: &[i32], sums: &mut [A]) {
    let right_of = |target| right.get(column(target)).copied().unwrap_or_default();
    // Only a NaN or an infinity makes anything of a zero.
    let is_plain = !left.times(A::default()).is_nan();
    let whole = if is_plain { targets.len() / LANES * LANES } else { 0 };
    for (sums, targets) in
        iter::zip(sums.as_chunks_mut::<LANES>().0, targets[..whole].as_chunks::<LANES>().0)
    {
        let values = targets.map(right_of);
        *sums = array::from_fn(|k| sums[k].plus(values[k].value().times(left)));
    }
    for (sum, &target) in iter::zip(&mut sums[whole..], &targets[whole..]) {
        *sum = sum.plus(right_of(target).scale_or_zero(left));
    }
}
