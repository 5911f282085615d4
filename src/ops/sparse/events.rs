//! Plans a launch of `for_each_event` in `kernels/sparse/events.cuh`.

use super::csr::{DeviceCsr, Structure};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::cuda::layout::events::{CHUNK, THREADS};
use crate::cuda::{Gpu, Grid, apply, twin};
use crate::xla::Device;

// Six blocks fit a multiprocessor, so both kinds start at once.
const SOURCE_BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const CHUNK_BLOCKS_PER_MULTIPROCESSOR: usize = 2;

#[apply(twin)]
pub struct Events {
    csr: DeviceCsr,
    spikes: DeviceSpikeBatch,
    chunks: usize,
    chunk_blocks: u32,
    group_shift: u32,
}

pub fn plan(
    structure: &Structure<Device>,
    spikes: SpikeBatch<Device>,
    gpu: &Gpu,
) -> (Events, Grid) {
    let Structure { vectors, rows, entries, .. } = *structure;
    let sources = vectors * spikes.stride;
    let most_source_blocks = gpu.multiprocessors() * SOURCE_BLOCKS_PER_MULTIPROCESSOR;

    // A group of 32 reads its spikes best. Few, long rows need smaller groups to fill the device.
    let rows_per_chunk = CHUNK.div_ceil(entries.div_ceil(rows));
    let group = (sources / most_source_blocks).max(rows_per_chunk).next_power_of_two().min(32);
    let source_blocks = sources.div_ceil(group).min(most_source_blocks);

    let chunks = (entries - 1) / CHUNK;
    let chunk_blocks =
        (vectors * chunks).min(gpu.multiprocessors() * CHUNK_BLOCKS_PER_MULTIPROCESSOR);

    let events = Events {
        csr: structure.on_device(),
        spikes: spikes.on_device(),
        chunks,
        chunk_blocks: chunk_blocks as u32,
        group_shift: group.ilog2(),
    };
    (events, Grid::new(chunk_blocks + source_blocks, THREADS))
}
