//! The tensor-core kernels of the INT8 layer: which is quickest for a shape, and its grid.

use super::arguments::Shape;
use super::parameters::{HopperParameters, Parameters, Ring};
use crate::cuda::layout::int8::BLOCK;
use crate::cuda::layout::tensor::TILE_ALIGNMENT;
use crate::cuda::layout::{
    ampere_floats, ampere_stream, ampere_tiles, hopper_floats, hopper_stream, hopper_tiles,
};
use crate::cuda::{Grid, Kernel, Tier, source};
use crate::dtype::DType;

/// How many neighbouring counts may share a scale.
const SPANS: [usize; 3] = [128, 64, 32];

const FLOATS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];
const FLOATS_FROM_RESULTS: usize = 1 << 17;
/// More in flight than this only makes `split` wait longer for its own reads.
const HOPPER_STREAM_BYTES: usize = 128 << 10;
const MOST_SCALE_BYTES: usize = 64 << 10;
const BARRIER_BYTES: usize = 16;

pub struct Launch {
    pub kernel: Kernel,
    pub grid: Grid,
    pub ring: Option<Ring>,
}

macro_rules! kernel {
    ($tier:ident, $parameters:ty, $file:literal, $name:literal, $sizes:expr) => {
        Kernel::new::<$parameters>(source!($file), $name, &[])
            .with_sizes(&$sizes)
            .needing(Tier::$tier)
    };
}

/// `None` if only plain code can do it. A forced tier uses its own kernels whatever their speed.
pub fn choose(shape: Shape, tier: Tier, is_forced: bool, processors: usize) -> Option<Launch> {
    let span =
        SPANS.into_iter().find(|&span| shape.groups == 1 || shape.group.is_multiple_of(span))?;
    // The other kernels give a whole tile to one multiprocessor, so they need many outputs.
    let stream_blocks = shape.rows.div_ceil(32) * shape.outputs.div_ceil(ampere_stream::OUTPUTS);
    let is_large =
        is_forced || stream_blocks > processors * if tier == Tier::Hopper { 3 } else { 6 };
    let has_many_rows = shape.rows > if is_forced { 32 } else { 16 };
    let scales_fit = share(shape, processors) * shape.groups * size_of::<f32>() <= MOST_SCALE_BYTES;
    Some(match tier {
        Tier::Plain => return None,
        _ if !shape.width.is_multiple_of(16) => ampere_stream(shape, 32, processors),
        Tier::Ampere if is_large && has_many_rows => ampere_tiles(shape, span),
        Tier::Hopper if is_large && has_many_rows => hopper_tiles(shape, span, processors),
        Tier::Hopper if is_large && shape.rows <= hopper_stream::ROWS && scales_fit => {
            hopper_stream(shape, span, processors)
        }
        _ => ampere_stream(shape, span, processors),
    })
}

/// The same for floats that are not rounded to counts. Plain code takes eight rows in one pass.
pub fn choose_for_floats(
    shape: Shape,
    input: DType,
    tier: Tier,
    is_forced: bool,
    processors: usize,
) -> Option<Launch> {
    let fits =
        shape.width.is_multiple_of(16) && (shape.groups == 1 || shape.group.is_multiple_of(16));
    let repays = is_forced || (shape.rows > 8 && shape.rows * shape.outputs >= FLOATS_FROM_RESULTS);
    let span = SPANS[..2].iter().find(|&&x| shape.groups == 1 || shape.group.is_multiple_of(x));
    (FLOATS.contains(&input) && tier >= Tier::Ampere && fits && repays).then(|| match span {
        Some(&span) if tier == Tier::Hopper && input.size() == 2 => {
            hopper_floats(shape, input, span, processors)
        }
        _ => ampere_floats(shape, input),
    })
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let shape = |rows| Shape { rows, outputs: 1, width: 1, group: 1, groups: 1 };
    let floats = FLOATS.map(|input| ampere_floats(shape(1), input).kernel);
    let counts = SPANS.into_iter().flat_map(move |span| {
        let streams = [8, 16, 32].map(|rows| ampere_stream(shape(rows), span, 1));
        let others = [
            ampere_tiles(shape(1), span),
            hopper_stream(shape(1), span, 1),
            hopper_tiles(shape(1), span, 1),
        ];
        streams.into_iter().chain(others).map(|launch| launch.kernel)
    });
    let halves = SPANS[..2].iter().flat_map(move |&span| {
        [DType::F16, DType::BF16].map(|input| hopper_floats(shape(1), input, span, 1).kernel)
    });
    counts.chain(floats).chain(halves)
}

fn ampere_stream(shape: Shape, span: usize, processors: usize) -> Launch {
    let fragments = shape.rows.div_ceil(8).next_power_of_two().min(4);
    let blocks =
        shape.rows.div_ceil(8 * fragments) * shape.outputs.div_ceil(ampere_stream::OUTPUTS);
    // As many warps as can all run at once, which their registers decide.
    let capacity = if fragments > 2 { 8 } else { 16 };
    let warps = (capacity / blocks.div_ceil(processors)).clamp(1, shape.width.div_ceil(BLOCK));
    let shared_bytes = warps * ampere_stream::OUTPUTS * 8 * fragments * size_of::<f32>();
    Launch {
        kernel: kernel!(
            Ampere,
            Parameters,
            "quant/ampere_stream.cu",
            "ampere_stream",
            [span, fragments]
        ),
        grid: Grid::new(blocks, 32 * warps).sharing(shared_bytes),
        ring: None,
    }
}

fn ampere_tiles(shape: Shape, span: usize) -> Launch {
    let blocks =
        shape.rows.div_ceil(ampere_tiles::SIDE) * shape.outputs.div_ceil(ampere_tiles::SIDE);
    Launch {
        kernel: kernel!(Ampere, Parameters, "quant/ampere_tiles.cu", "ampere_tiles", [span]),
        grid: Grid::new(blocks, ampere_tiles::THREADS)
            .sharing(6 * ampere_tiles::SIDE * BLOCK + TILE_ALIGNMENT),
        ring: None,
    }
}

fn ampere_floats(shape: Shape, input: DType) -> Launch {
    let kernel =
        Kernel::new::<Parameters>(source!("quant/ampere_floats.cu"), "ampere_floats", &[input]);
    let grid = Grid {
        blocks: shape.rows.div_ceil(ampere_floats::ROWS)
            * shape.outputs.div_ceil(ampere_floats::OUTPUTS),
        threads: ampere_floats::THREADS,
        shared_bytes: 2 * (ampere_floats::OUTPUTS + ampere_floats::ROWS * input.size()) * BLOCK
            + TILE_ALIGNMENT,
    };
    Launch { kernel: kernel.needing(Tier::Ampere), grid, ring: None }
}

/// Outputs for each block, so that blocks come in even waves. The copy engine takes up to 256.
fn share(shape: Shape, processors: usize) -> usize {
    let waves = shape.outputs.div_ceil(256 * processors);
    shape.outputs.div_ceil(waves * processors).next_multiple_of(16)
}

fn hopper_stream(shape: Shape, span: usize, processors: usize) -> Launch {
    let outputs = share(shape, processors);
    let slot_bytes = (outputs + 2 * hopper_stream::ROWS) * BLOCK + BARRIER_BYTES;
    // Scales follow the slots, and a warp group reads 64 outputs even where the last has fewer.
    let scale_bytes = outputs * shape.groups * size_of::<f32>();
    let beside = TILE_ALIGNMENT + scale_bytes.max((outputs.next_multiple_of(64) - outputs) * BLOCK);
    let slots = (HOPPER_STREAM_BYTES / slot_bytes).min(shape.width.div_ceil(BLOCK));
    Launch {
        kernel: kernel!(
            Hopper,
            HopperParameters,
            "quant/hopper_stream.cu",
            "hopper_stream",
            [span]
        ),
        grid: Grid {
            blocks: shape.outputs.div_ceil(outputs),
            threads: 128 * outputs.div_ceil(64) + 32,
            shared_bytes: slots * slot_bytes + beside,
        },
        ring: Some(Ring { outputs, rows: shape.rows, slots, input_bytes: 1 }),
    }
}

fn hopper_tiles(shape: Shape, span: usize, processors: usize) -> Launch {
    use hopper_tiles::{OUTPUTS, ROWS, SLOTS};
    let kernel = kernel!(Hopper, HopperParameters, "quant/hopper_tiles.cu", "hopper_tiles", [span]);
    let ring = Ring { outputs: OUTPUTS, rows: ROWS, slots: SLOTS, input_bytes: 1 };
    tile_after_tile(kernel, ring, shape, processors)
}

fn hopper_floats(shape: Shape, input: DType, span: usize, processors: usize) -> Launch {
    use hopper_floats::{OUTPUTS, ROWS, SLOTS};
    let source = source!("quant/hopper_floats.cu");
    let kernel = Kernel::new::<HopperParameters>(source, "hopper_floats", &[input]);
    let ring = Ring { outputs: OUTPUTS, rows: ROWS, slots: SLOTS, input_bytes: input.size() };
    tile_after_tile(kernel.with_sizes(&[span]).needing(Tier::Hopper), ring, shape, processors)
}

fn tile_after_tile(kernel: Kernel, ring: Ring, shape: Shape, processors: usize) -> Launch {
    let Ring { outputs, rows, slots, input_bytes } = ring;
    let grid = Grid {
        blocks: processors.min(shape.rows.div_ceil(rows) * shape.outputs.div_ceil(outputs)),
        threads: 128 * (outputs / 64 + 1),
        shared_bytes: slots * ((outputs + rows * input_bytes) * BLOCK + BARRIER_BYTES)
            + TILE_ALIGNMENT,
    };
    Launch { kernel, grid, ring: Some(ring) }
}
