//! Launches the kernels of a recurrence through dense matrices.

use super::arrays::{Arrays, arrays, padded};
use super::codegen::sample;
use crate::cuda::layout::dense_scan::*;
use crate::cuda::layout::scan::MOST_TRANSFERS;
use crate::cuda::{Generated, Gpu, Grid, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::ops::scan::arguments::Arguments;
use crate::ops::scan::wiring::Kind;
use crate::xla::{Device, DevicePointer};

const WARPS: usize = THREADS / 32;
/// That a thread has for weights, and for an operand.
const WEIGHT_REGISTERS: usize = 128;
const OPERAND_REGISTERS: usize = 64;

#[apply(twin)]
struct Dense {
    scan: Arrays,
    matrices: [DevicePointer; MOST_TRANSFERS],
    exchange: DevicePointer,
    is_crowded: DevicePointer,
    most_spikes: u32,
}

/// What one block takes through all steps. The blocks of the same samples are a group.
#[derive(Clone, Copy)]
struct Share {
    columns: usize,
    samples: usize,
    home: usize,
}

impl Share {
    fn all() -> impl Iterator<Item = Self> {
        let columns = (4..=MOST_COLUMNS.ilog2()).map(|power| 1 << power);
        let tiles = columns.flat_map(|columns| [(columns, 8), (columns, MOST_SAMPLES)]);
        let tiles = tiles.filter(|&(columns, samples)| samples == 8 || columns <= 64);
        tiles.flat_map(|(columns, samples)| {
            [IN_REGISTERS, IN_SHARED_MEMORY, IN_GLOBAL_MEMORY].map(|home| Self {
                columns,
                samples,
                home,
            })
        })
    }

    fn kernel(self, width: usize, generated: Generated) -> Kernel {
        let sizes = [width, self.columns, self.samples, self.home];
        let kernel = Kernel::new::<Dense>(source!("scan/dense.cu"), "dense", &[]);
        kernel.with_sizes(&sizes).with_generated(generated)
    }

    /// The clocks that a step roughly takes, and the grid.
    fn cost(self, arguments: &Arguments<Device>, gpu: &Gpu) -> Option<(usize, Grid)> {
        let (Self { columns, samples, home }, width) = (self, arguments.width);
        let (products, blocks) = (arguments.matrices.len(), width.div_ceil(columns));
        let tiles = (arguments.elements / width).div_ceil(samples);
        let groups = Some(gpu.multiprocessors() / blocks).filter(|&x| x > 0)?.min(tiles);
        let rows = width.next_multiple_of(SPAN);
        let (weights, operands) = (4 * products * rows * columns, 4 * products * rows * samples);
        let shared = 4 * WARPS * samples * (columns + PADDING)
            + usize::from(home == IN_SHARED_MEMORY) * weights;
        let registers = |count: usize| width.next_multiple_of(SPAN * WARPS) * count / THREADS;
        let fits = shared <= gpu.most_shared_bytes()
            && registers(samples) <= OPERAND_REGISTERS
            && (home != IN_REGISTERS || registers(products * columns) <= WEIGHT_REGISTERS);
        let multiplying = (weights * samples / 2400).max(weights / [usize::MAX, 128, 32][home]);
        let meeting = 1100 + 50 * blocks.min(16) + operands / 30;
        let clocks = tiles.div_ceil(groups) * (meeting + multiplying + 2 * columns * samples);
        fits.then(|| (clocks, Grid::new(groups * blocks, THREADS).sharing(shared)))
    }
}

fn spiking_kernel(width: usize, generated: Generated) -> (Kernel, usize) {
    let threads = width.div_ceil(width.div_ceil(1024)).next_multiple_of(32);
    let kernel = Kernel::new::<Dense>(source!("scan/spiking.cu"), "spiking", &[]);
    (kernel.with_sizes(&[width, threads]).with_generated(generated), threads)
}

/// How many spikes a sample may have in a step, for their rows to take fewer clocks than those.
fn most_spikes(arguments: &Arguments<Device>, clocks: usize, gpu: &Gpu) -> Option<usize> {
    const MOST_LISTED: usize = 4096;
    let Arguments { width, elements, ref matrices, ref recurrence, .. } = *arguments;
    let together = (elements / width).div_ceil(gpu.multiprocessors());
    let idle = 700 * (together * width).div_ceil(1024);
    let spikes = clocks.saturating_sub(idle) / (matrices.len() * (60 + together * width / 32));
    let fits = matrices.len() * width <= MOST_LISTED;
    (recurrence.wiring.has_spikes && fits && 20 * spikes > width).then_some(spikes)
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let Arguments { width, elements, ref matrices, ref scratch, .. } = *arguments;
    let scratch = scratch.as_ref().expect("a program with transfers has scratch");
    matrices[0][0].expect_dtype(&[DType::F32])?;
    let exchanged = 2 * matrices.len() * (elements / width + MOST_SAMPLES) * (width + MOST_COLUMNS);
    scratch.expect(DType::U32, exchanged + 1)?;
    ensure!(scratch.is_aligned(), "the scratch must be aligned");
    let costs = Share::all().filter_map(|share| Some((share, share.cost(arguments, gpu)?)));
    let (share, (clocks, grid)) = costs.min_by_key(|(_, cost)| cost.0).ok_or_else(|| {
        Error::invalid(format!(
            "this GPU has too few multiprocessors for {width} recurrent neurons"
        ))
    })?;
    let (scan, generated, _) = arrays(arguments);
    let mut parameters = Dense {
        scan,
        matrices: padded(matrices.iter().map(|arrays| arrays[0].pointer()), DevicePointer::NULL),
        exchange: scratch.pointer(),
        is_crowded: DevicePointer::NULL,
        most_spikes: 0,
    };
    gpu.clear(scratch)?;
    if let Some(spikes) = most_spikes(arguments, clocks, gpu) {
        let (kernel, threads) = spiking_kernel(width, generated);
        parameters.is_crowded = scratch.pointer().plus(exchanged * size_of::<u32>());
        parameters.most_spikes = spikes.min(width) as u32;
        gpu.launch(kernel, Grid::new(elements / width, threads), &parameters)?;
    }
    gpu.launch_with(Start::Together, share.kernel(width, generated), grid, &parameters)
}

pub fn kernels() -> Vec<Kernel> {
    let generated = [false, true].map(|is_exact| sample("f32", &[Kind::Multiply], is_exact));
    let dense = Share::all().enumerate().map(|(k, share)| share.kernel(100, generated[k % 2]));
    dense.chain([100, 1100].map(|width| spiking_kernel(width, generated[0]).0)).collect()
}
