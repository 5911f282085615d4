//! Plans the tasks of `kernels/sparse/tasks.cuh`.

use super::csr::{DeviceCsr, Structure};
use crate::cuda::layout::tasks::{TEAM, THREADS};
use crate::cuda::{Gpu, Grid, apply, twin};
use crate::xla::Device;

#[apply(twin)]
pub struct Tasks {
    csr: DeviceCsr,
    pub chunk: usize,
    pub chunks: usize,
}

impl Tasks {
    /// Rows of the usual length stay whole, so that they keep pace with each other.
    pub fn new(structure: &Structure<Device>) -> Self {
        let chunk =
            (structure.entries * 5 / 4 / structure.rows).next_power_of_two().clamp(128, 2048);
        Self { csr: structure.on_device(), chunk, chunks: (structure.entries - 1) / chunk }
    }
}

/// At most one block for each multiprocessor, whose first cache it then has to itself.
pub fn grid(teams: usize, gpu: &Gpu) -> Grid {
    Grid::covering((teams * TEAM).min(gpu.multiprocessors() * THREADS), THREADS)
}
