//! Launches the scan kernels.

use std::iter;

use super::arguments::Arguments;
use super::codegen::generate;
use super::recurrence::{Recurrence, Wiring};
use crate::cuda::layout::dense_scan::{self, MOST_COLUMNS, MOST_PRODUCTS, MOST_SAMPLES, PADDING};
use crate::cuda::layout::scan::{MOST_ARRAYS, THREADS};
use crate::cuda::{Generated, Gpu, Grid, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::program::cuda;
use crate::xla::{Device, DevicePointer};

#[apply(twin)]
struct Arrays {
    /// In the order of the operands and the results, without the matrices.
    arrays: [DevicePointer; MOST_ARRAYS],
    elements: u32,
    steps: u32,
}

#[apply(twin)]
struct Dense {
    scan: Arrays,
    matrices: [DevicePointer; MOST_PRODUCTS],
    exchange: DevicePointer,
    products: u32,
    width: u32,
}

fn padded<const N: usize>(mut pointers: impl Iterator<Item = DevicePointer>) -> [DevicePointer; N] {
    std::array::from_fn(|_| pointers.next().unwrap_or(DevicePointer::NULL))
}

/// With the code, and whether the arrays are all aligned.
fn arrays(arguments: &Arguments<Device>) -> (Arrays, Generated, bool) {
    let Arguments { recurrence, steps, elements, key, scalars, inputs, state, results, .. } =
        arguments;
    let operands = iter::once(key).chain(scalars).chain(inputs).chain(state).map(|x| &**x);
    let mut all = operands.chain(results.iter().map(|x| &**x));
    let arrays = padded(all.clone().map(|array| array.pointer()));
    (
        Arrays { arrays, elements: *elements as u32, steps: *steps as u32 },
        *recurrence.generated.get_or_init(|| generate(recurrence)),
        all.all(|array| array.is_aligned()),
    )
}

fn elementwise_kernel(width: usize, generated: Generated) -> Kernel {
    let kernel = Kernel::new::<Arrays>(source!("scan/elementwise.cu"), "elementwise", &[]);
    kernel.with_sizes(&[width]).with_generated(generated)
}

pub fn elementwise(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let ((parameters, generated, is_aligned), elements) = (arrays(arguments), arguments.elements);
    // Four elements to a thread take fewer instructions, if the GPU is still full.
    let is_full = elements >= 4 * 1024 * gpu.multiprocessors();
    let width = if is_aligned && elements.is_multiple_of(4) && is_full { 4 } else { 1 };
    let grid = Grid::covering(elements / width, THREADS);
    gpu.launch(elementwise_kernel(width, generated), grid, &parameters)
}

/// What one block takes through all steps. The blocks of the same samples are a group.
#[derive(Clone, Copy)]
struct Share {
    columns: usize,
    samples: usize,
}

impl Share {
    fn all() -> impl Iterator<Item = Self> {
        let columns = (4..=MOST_COLUMNS.ilog2()).map(|power| 1 << power);
        let all =
            columns.flat_map(|columns| [8, MOST_SAMPLES].map(|samples| Self { columns, samples }));
        all.filter(|share| share.samples == 8 || share.columns <= 64)
    }

    fn kernel(self, is_exact: bool, is_kept: bool, generated: Generated) -> Kernel {
        let sizes = [self.columns, self.samples, is_exact.into(), is_kept.into()];
        let kernel = Kernel::new::<Dense>(source!("scan/dense.cu"), "dense", &[]);
        kernel.with_sizes(&sizes).with_generated(generated)
    }

    /// The clocks that a step roughly takes, the grid, and whether weights stay in shared memory.
    fn cost(self, arguments: &Arguments<Device>, gpu: &Gpu) -> Option<(usize, Grid, bool)> {
        const CLOCKS_TO_MEET: usize = 1500;
        let Arguments { width, elements, ref matrices, .. } = *arguments;
        let (blocks, tiles) =
            (width.div_ceil(self.columns), (elements / width).div_ceil(self.samples));
        let groups = Some(gpu.multiprocessors() / blocks).filter(|&x| x > 0)?.min(tiles);
        let sums = 4 * dense_scan::THREADS / 32 * self.samples * (self.columns + PADDING);
        let operands = 4 * matrices.len() * width.next_multiple_of(16);
        let weights = operands * self.columns;
        let is_kept = sums + weights <= gpu.most_shared_bytes();
        let clocks = weights / if is_kept { 128 } else { 32 } + operands * self.samples / 32;
        let grid = Grid::new(groups * blocks, dense_scan::THREADS);
        let grid = grid.sharing(if is_kept { sums + weights } else { sums });
        Some((tiles.div_ceil(groups) * (CLOCKS_TO_MEET + clocks), grid, is_kept))
    }
}

pub fn dense(arguments: &Arguments<Device>, is_exact: bool, gpu: &Gpu) -> Result<()> {
    let Arguments { width, elements, ref matrices, ref scratch, .. } = *arguments;
    let exchange = scratch.as_ref().expect("a program with products has scratch");
    matrices[0].expect_dtype(&[DType::F32])?;
    let most = (elements / width + MOST_SAMPLES) * (width + MOST_COLUMNS);
    exchange.expect(DType::U32, 2 * matrices.len() * most)?;
    ensure!(exchange.is_aligned(), "the scratch must be aligned");
    let costs = Share::all().filter_map(|share| Some((share, share.cost(arguments, gpu)?)));
    let (share, (_, grid, is_kept)) = costs.min_by_key(|(_, cost)| cost.0).ok_or_else(|| {
        Error::invalid(format!(
            "this GPU has too few multiprocessors for {width} recurrent neurons"
        ))
    })?;
    let (scan, generated, _) = arrays(arguments);
    let parameters = Dense {
        scan,
        matrices: padded(matrices.iter().map(|matrix| matrix.pointer())),
        exchange: exchange.pointer(),
        products: matrices.len() as u32,
        width: width as u32,
    };
    gpu.clear(exchange)?;
    gpu.launch_with(Start::Together, share.kernel(is_exact, is_kept, generated), grid, &parameters)
}

pub fn elementwise_kernels() -> Vec<Kernel> {
    let wiring = Wiring {
        varying: 9,
        replayed: 0,
        products: 0,
        period: 1,
        saves: false,
        kept: Vec::new(),
        is_reversed: false,
    };
    let recurrence = Recurrence::new(&cuda::sample_program(), wiring).expect("the sample is valid");
    [1, 4].map(|width| elementwise_kernel(width, generate(&recurrence))).to_vec()
}

pub fn dense_kernels() -> Vec<Kernel> {
    // It replays a sum of its input, and multiplies its state.
    let sample = br#"[
        {"scalars": [], "inputs": ["f32", "f32", "f32"], "updates": [3], "outputs": [1, 4, 2],
         "instructions": [["f32", {"read": {"input": 0}}], ["f32", {"read": {"input": 1}}],
                          ["f32", {"read": {"state": 0}}], ["f32", {"read": {"input": 2}}],
                          ["f32", {"apply": ["add", [0, 1]]}]]},
        {"varying": 1, "replayed": 1, "products": 1, "period": 2, "saves": true, "kept": [0],
         "is_reversed": true}
    ]"#;
    let generated = generate(&Recurrence::parse(sample).expect("the sample is valid"));
    let variants = |share: Share| (0..4).map(move |k| share.kernel(k % 2 == 0, k < 2, generated));
    Share::all().flat_map(variants).collect()
}
