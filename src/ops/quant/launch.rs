//! Launches the CUDA kernels of the INT8 layer.

use super::arguments::{Arguments, INPUTS};
use super::parameters::{HopperParameters, Parameters};
use super::tensor_cores::{self, Launch};
use crate::cuda::layout::int8_plain::{OUTPUTS, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, Start, Tier, source};
use crate::dtype::DType::{self, BF16, F16, F32, I8, I16, I32};
use crate::error::Result;
use crate::xla::Device;

fn plain(input: DType, rows: usize) -> Kernel {
    Kernel::new::<Parameters>(source!("quant/plain.cu"), "plain", &[input, input.real()])
        .with_sizes(&[rows])
}

fn find_thresholds(input: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("quant/split.cu"), "find_thresholds", &[input, input.real()])
}

fn redo(input: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("quant/plain.cu"), "redo_large_rows", &[input])
}

fn split(input: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("quant/split.cu"), "split", &[input]).needing(Tier::Ampere)
}

pub fn kernels() -> Vec<Kernel> {
    let plains = INPUTS.into_iter().flat_map(|input| [plain(input, 1), plain(input, 8)]);
    let thresholds = DType::FLOATS.map(find_thresholds);
    let narrowing =
        [I16, I32, F16, BF16, F32].into_iter().flat_map(|input| [split(input), redo(input)]);
    plains.chain(thresholds).chain(narrowing).chain(tensor_cores::kernels()).collect()
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let (shape, input, parameters) =
        (arguments.shape, arguments.input.dtype(), Parameters::new(arguments));
    let tier = arguments.forced.map_or(gpu.tier(), |forced| forced.min(gpu.tier()));
    let each_row = Grid::new(shape.rows, parameters.team.max(32) as usize);
    let is_split = arguments.needs_narrowing();

    let is_forced = arguments.forced.is_some();
    let launch = if input == I8 || is_split {
        tensor_cores::choose(shape, tier, is_forced, gpu.multiprocessors())
    } else {
        tensor_cores::choose_for_floats(shape, input, tier, is_forced, gpu.multiprocessors())
    };
    let Some(Launch { kernel, grid, ring }) = launch else {
        if arguments.k.len() > 0 {
            gpu.launch(find_thresholds(input), each_row, &parameters)?;
        }
        let rows = if shape.rows == 1 { 1 } else { 8 };
        let blocks = shape.rows.div_ceil(rows) * shape.outputs.div_ceil(OUTPUTS);
        return gpu.launch(plain(input, rows), Grid::new(blocks, THREADS), &parameters);
    };

    if is_split {
        gpu.launch(split(input), each_row, &parameters)?;
    }
    // An early start reads weights at once, so it may follow only our own kernel.
    let start = if is_split { Start::Early } else { Start::InOrder };
    match ring {
        Some(ring) => {
            gpu.launch_with(start, kernel, grid, &HopperParameters::new(parameters, ring, gpu)?)?
        }
        None => gpu.launch_with(start, kernel, grid, &parameters)?,
    }
    if parameters.may_redo {
        let ranges = shape.rows.div_ceil(THREADS);
        let each = shape.outputs.div_ceil(OUTPUTS).min(gpu.multiprocessors().div_ceil(ranges));
        let grid = Grid::new(ranges * each, THREADS);
        gpu.launch_with(Start::Early, redo(input), grid, &parameters)?;
    }
    Ok(())
}
