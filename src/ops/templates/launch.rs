//! Plans the two kernels.

use super::arguments::{Arguments, SAMPLES, Shape};
use crate::cuda::layout::moments::{TAPS, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer};

/// The features of a thread, where rows allow it.
const WIDE: usize = 4;
/// The most parts that a thread merges, while a block has more threads to give.
const PARTS_FOR_A_LANE: usize = 256;

#[apply(twin)]
struct Parameters {
    data: DevicePointer,
    segments: DevicePointer,
    offsets: DevicePointer,
    starts: DevicePointer,
    channels: DevicePointer,
    taps: DevicePointer,
    mean: DevicePointer,
    remainder: DevicePointer,
    m2: DevicePointer,
    parts: DevicePointer,
    segment_count: u32,
    width: u32,
    columns: u32,
    features: u32,
    chunk: u32,
    chunks: u32,
    lanes: u32,
}

fn gather(sample: DType, width: usize, taps: usize) -> Kernel {
    let kernel = Kernel::new::<Parameters>(
        source!("templates/moments.cu"),
        "gather",
        &[sample, sample.real()],
    );
    kernel.with_sizes(&[width, taps])
}

fn finish(real: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("templates/moments.cu"), "finish", &[real])
}

pub fn kernels() -> Vec<Kernel> {
    let sizes = [(1, 1), (WIDE, 1), (1, TAPS), (WIDE, TAPS)];
    let gathers = SAMPLES.map(|sample| sizes.map(|(width, taps)| gather(sample, width, taps)));
    [gathers.as_flattened(), &DType::REALS.map(finish)].concat()
}

pub fn run(arguments: &Arguments<Device>, chunk: usize, gpu: &Gpu) -> Result<()> {
    let Arguments { data, segments, starts, channels, taps, results, offsets, parts, shape } =
        arguments;
    let Shape { segments: count, width, columns, features } = *shape;
    let chunks = segments.len().div_ceil(chunk);
    offsets.expect_len(count + 1)?;
    parts.expect_len(4 * chunks * features)?;
    ensure!(data.is_aligned(), "data must be aligned to 16 bytes");

    let lanes = chunks.div_ceil(PARTS_FOR_A_LANE).next_power_of_two().min(THREADS);
    let [mean, remainder, m2] = results;
    let parameters = Parameters {
        data: data.pointer(),
        segments: segments.pointer(),
        offsets: offsets.pointer(),
        starts: starts.pointer(),
        channels: channels.pointer(),
        taps: taps.pointer(),
        mean: mean.pointer(),
        remainder: remainder.pointer(),
        m2: m2.pointer(),
        parts: parts.pointer(),
        segment_count: count as u32,
        width: width as u32,
        columns: columns as u32,
        features: features as u32,
        chunk: chunk as u32,
        chunks: chunks as u32,
        lanes: lanes as u32,
    };

    // No thread writes to an empty segment.
    results.iter().try_for_each(|result| gpu.clear(result))?;
    let own = if channels.len() == 0 && width.is_multiple_of(WIDE) { WIDE } else { 1 };
    let kernel = gather(data.dtype(), own, if taps.len() == 0 { 1 } else { TAPS });
    gpu.launch(kernel, Grid::covering(chunks * (features / own), THREADS), &parameters)?;
    let blocks = chunks.min(count) * features.div_ceil(THREADS / lanes);
    gpu.launch(finish(mean.dtype()), Grid::new(blocks, THREADS), &parameters)
}
