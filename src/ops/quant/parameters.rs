//! What the CUDA kernels of the INT8 layer are given.

use super::arguments::{Arguments, Shape};
use crate::cuda::{Gpu, TileMap, apply, twin};
use crate::dtype::DType::{BF16, F16};
use crate::error::Result;
use crate::ops::encode::team;
use crate::xla::{Device, DevicePointer};

/// The largest count that two signed bytes hold.
const MOST_NARROW: usize = 127 * 256 + 127;

#[apply(twin)]
pub struct Parameters {
    input: DevicePointer,
    k: DevicePointer,
    values: DevicePointer,
    scales: DevicePointer,
    bias: DevicePointer,
    result: DevicePointer,
    thresholds: DevicePointer,
    low: DevicePointer,
    high: DevicePointer,
    flags: DevicePointer,
    rows: u32,
    flagged_rows: u32,
    outputs: u32,
    width: u32,
    group: u32,
    groups: u32,
    limit: u32,
    pub team: u32,
    format: u32,
    pub may_redo: bool,
}

#[apply(twin)]
pub struct HopperParameters {
    values: TileMap,
    low: TileMap,
    high: TileMap,
    linear: Parameters,
    tile_outputs: u32,
    slots: u32,
}

/// The tiles that Hopper's copy engine fetches, and how many it has room for.
#[derive(Clone, Copy)]
pub struct Ring {
    pub outputs: usize,
    pub rows: usize,
    pub slots: usize,
    pub input_bytes: usize,
}

impl Parameters {
    pub fn new(arguments: &Arguments<Device>) -> Self {
        let Shape { rows, outputs, width, group, groups } = arguments.shape;
        let (input, counts) = (arguments.input.pointer(), arguments.counts.pointer());
        let (low, high) = match arguments.needs_narrowing() {
            true => (counts, counts.plus(rows * width)),
            false => (input, input),
        };
        Self {
            input,
            k: arguments.k.pointer(),
            thresholds: arguments.thresholds.pointer(),
            values: arguments.values.pointer(),
            scales: arguments.scales.pointer(),
            bias: arguments.bias.pointer(),
            result: arguments.result.pointer(),
            low,
            high,
            flags: arguments.flags.pointer(),
            rows: rows as u32,
            flagged_rows: rows.next_multiple_of(4) as u32,
            outputs: outputs as u32,
            width: width as u32,
            group: group as u32,
            groups: groups as u32,
            limit: arguments.limit as u32,
            team: team(width, arguments.scales.dtype()) as u32,
            format: match arguments.result.dtype() {
                F16 => 1,
                BF16 => 2,
                _ => 0,
            },
            may_redo: arguments.needs_narrowing() && arguments.limit > MOST_NARROW,
        }
    }
}

impl HopperParameters {
    pub fn new(linear: Parameters, ring: Ring, gpu: &Gpu) -> Result<Self> {
        let map = |matrix, rows: u32, tile, bytes: usize| {
            gpu.map_tiles(matrix, [rows as usize, linear.width as usize * bytes], tile)
        };
        Ok(Self {
            values: map(linear.values, linear.outputs, ring.outputs, 1)?,
            low: map(linear.low, linear.rows, ring.rows, ring.input_bytes)?,
            high: map(linear.high, linear.rows, ring.rows, ring.input_bytes)?,
            linear,
            tile_outputs: ring.outputs as u32,
            slots: ring.slots as u32,
        })
    }
}
