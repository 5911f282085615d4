//! `sums += spikes @ K`, or the same with the transpose. It enters a node only if a source in that
//! node's range is active, so active sources share the upper levels.

use super::tree::{Arrays, DeviceTree, Shape, Tree};
use crate::cuda::layout::k2::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{DType, with_type};
use crate::error::Result;
use crate::ops::sparse::number::Sum;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const SUMS: [DType; 3] = [DType::F32, DType::F64, DType::I32];
/// A GPU's threads each take the subtree of one cell in a grid, which has about so many at least.
const LEAST_CELLS: usize = 1 << 21;
/// The same for a CPU's tasks, which take bands of targets.
const LEAST_BANDS: usize = 4;

pub struct Product;

struct Arguments<'a, Memory> {
    tree: Arrays<'a, Memory>,
    is_by_row: bool,
    sources: usize,
    targets: usize,
    vectors: usize,
    spikes: Input<'a, Memory>,
    /// For each vector, how many sources are active before each, and in all.
    counts: Input<'a, Memory>,
    /// Updated in place.
    sums: Output<'a, Memory>,
}

impl<'a, Memory> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (shape, is_by_row) = (Shape::of(&call)?, call.flag("scatter")?);
        let names = ["spikes", "counts", "upper", "leaves", "superblocks", "ranks"];
        let ([spikes, counts, tree @ ..], [sums]) = call.buffers(names, ["sums"], 1)?;
        let Shape { rows, columns, .. } = shape;
        let (sources, targets) = if is_by_row { (rows, columns) } else { (columns, rows) };
        let vectors = sums.len() / targets;
        sums.expect_dtype(&SUMS)?;
        sums.expect_len(vectors * targets)?;
        spikes.expect(sums.dtype(), vectors.saturating_mul(sources))?;
        counts.expect(DType::I32, vectors * (sources + 1))?;
        let tree = Arrays::new(shape, tree)?;
        Ok(Self { tree, is_by_row, sources, targets, vectors, spikes, counts, sums })
    }

    /// The side of the largest nodes of which `enough` holds, or else of the leaves.
    fn side_with(&self, enough: impl Fn(usize) -> bool) -> usize {
        let Shape { k, height, .. } = self.tree.shape;
        (1..=height as u32).rev().map(|x| k.pow(x)).find(|&side| enough(side)).unwrap_or(k)
    }
}

#[apply(twin)]
struct Parameters {
    tree: DeviceTree,
    spikes: DevicePointer,
    counts: DevicePointer,
    sums: DevicePointer,
    cells: usize,
    side: usize,
    sources: u32,
    targets: u32,
    source_bands: u32,
    target_bands: u32,
    is_by_row: bool,
}

fn kernel(sum: DType, k: usize) -> Kernel {
    Kernel::new::<Parameters>(source!("k2/product.cu"), "product", &[sum]).with_sizes(&[k])
}

impl Op for Product {
    const NAME: &'static str = "k2_product";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.sums.dtype(), A in [f32, f64, i32] => arguments.run::<A>(pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let arguments = Arguments::new(call)?;
        let Arguments { ref tree, is_by_row, sources, targets, vectors, ref sums, .. } = arguments;
        let cells = |side| vectors * sources.div_ceil(side) * targets.div_ceil(side);
        let side = arguments.side_with(|side| cells(side) >= LEAST_CELLS);
        let parameters = Parameters {
            tree: tree.on_device(),
            spikes: arguments.spikes.pointer(),
            counts: arguments.counts.pointer(),
            sums: sums.pointer(),
            cells: cells(side),
            side,
            sources: sources as u32,
            targets: targets as u32,
            source_bands: sources.div_ceil(side) as u32,
            target_bands: targets.div_ceil(side) as u32,
            is_by_row,
        };
        let grid = Grid::covering(cells(side).max(1), THREADS);
        gpu.launch(kernel(sums.dtype(), tree.shape.k), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        SUMS.into_iter().flat_map(|sum| [2, 5].map(|k| kernel(sum, k))).collect()
    }
}

impl Arguments<'_, Host> {
    /// A task owns its targets, and meets their sources in order.
    fn run<A: Sum>(self, pool: &Pool) -> Result<()> {
        let Self { is_by_row, sources, targets, vectors, .. } = self;
        let band = self.side_with(|side| vectors * targets.div_ceil(side) >= LEAST_BANDS);
        let (tree, spikes, counts) =
            (self.tree.on_host()?, self.spikes.slice::<A>()?, self.counts.slice()?);
        pool.for_each_piece(self.sums.into_slice::<A>()?, targets, band, |vector, first, sums| {
            let spikes = &spikes[vector * sources..][..sources];
            let counts = &counts[vector * (sources + 1)..][..=sources];
            let mut walk = Walk { tree: &tree, is_by_row, spikes, counts, first, sums };
            let visit = [Walk::visit::<2>, Walk::visit::<3>, Walk::visit::<4>, Walk::visit::<5>];
            visit[tree.shape.k - 2](&mut walk, 0, [0, 0], tree.shape.child_side());
        });
        Ok(())
    }
}

struct Walk<'a, A> {
    tree: &'a Tree<'a>,
    is_by_row: bool,
    spikes: &'a [A],
    counts: &'a [i32],
    /// The target of the first of the sums.
    first: usize,
    sums: &'a mut [A],
}

impl<A: Sum> Walk<'_, A> {
    /// A node, with its first source and target, and the side of its children.
    fn visit<const K: usize>(&mut self, number: usize, corner: [usize; 2], side: usize) {
        let node = self.tree.node(number, side == 1);
        let mut children = node.children;
        while children != 0 {
            let child = children.trailing_zeros() as usize;
            children &= children - 1;
            let (down, across) =
                if self.is_by_row { (child / K, child % K) } else { (child % K, child / K) };
            let (source, target) = (corner[0] + down * side, corner[1] + across * side);
            let is_own = target + side > self.first && target < self.first + self.sums.len();
            if !is_own || source >= self.spikes.len() {
                continue;
            }
            if side == 1 {
                let sum = &mut self.sums[target - self.first];
                *sum = sum.plus(self.spikes[source]);
            } else if self.counts[source] != self.counts[self.spikes.len().min(source + side)] {
                self.visit::<K>(node.number_of(child), [source, target], side / K);
            }
        }
    }
}
