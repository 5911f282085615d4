//! How a team of blocks shares out its work.

use std::iter;

use crate::cuda::Gpu;
use crate::cuda::layout::engine::{IN_FLIGHT, MOST_WARPS, MOST_WIDTH};
use crate::ops::sim::arguments::Arguments;
use crate::ops::sim::rule::{ON_STEP, Rule};
use crate::xla::Device;

pub const WARP: usize = 32;
/// A block has a multiple of this many.
pub const WARPS_APART: usize = 8;

/// In windows, a block would have so many warps, and leave so many of them without neurons.
pub const WINDOW_WARPS: usize = 24;
const DRAINING_WARPS: usize = 12;
const NEURONS_FOR_A_BLOCK: usize = 128;
const ENTRIES_FOR_A_BLOCK: usize = 1 << 15;
/// Up to so many instructions of all neurons, and entries, a cluster's quick barrier makes up for
/// its few blocks.
const CLUSTER_INSTRUCTIONS: usize = 1 << 20;
const CLUSTER_ENTRIES: usize = 1 << 20;

pub struct Shape {
    pub blocks: usize,
    pub warps: usize,
    /// The neurons of a thread.
    pub width: usize,
    /// That share a short row.
    pub lanes: usize,
    pub is_cluster: bool,
    /// In windows, earlier warps only advance neurons.
    pub first_draining_warp: usize,
}

impl Shape {
    pub fn new(
        arguments: &Arguments<Device>,
        is_windowed: bool,
        most_blocks: usize,
        gpu: &Gpu,
    ) -> Self {
        let Arguments { plan, inputs, .. } = arguments;
        let strips =
            |strip| plan.populations.iter().map(|each| each.size.div_ceil(strip)).sum::<usize>();
        let links = iter::zip(&plan.links, &inputs.matrices);
        let entries: usize = links
            .map(|(x, y)| x.outdegree.map_or(y.rows.others.width, |k| k * x.source.count))
            .sum();
        let ruled: usize = inputs.wirings.iter().map(|wiring| wiring.entries()).sum();
        let rows: usize = plan.links.iter().map(|link| link.source.count).sum();
        let local = iter::zip(&plan.rules, &inputs.wirings).filter(|(rule, _)| rule.is_local());
        let (spread, rows) = local
            .fold((entries, rows), |sum, (x, y)| (sum.0 + y.entries(), sum.1 + x.source.count));

        let wanted = if strips(WARP) <= MOST_WARPS { 1 } else { strips(NEURONS_FOR_A_BLOCK) };
        let blocks = wanted.max((entries + ruled) / ENTRIES_FOR_A_BLOCK).min(most_blocks);
        let instructions: usize =
            plan.populations.iter().map(|x| x.size * x.program.instructions.len()).sum();
        let visits_all = plan.rules.iter().any(|rule| rule.hooks[ON_STEP].is_some());
        let is_small = instructions <= CLUSTER_INSTRUCTIONS
            && entries + ruled <= CLUSTER_ENTRIES
            && !visits_all;
        // Clusters cannot fill a GPU, and one that waits for another would double the time.
        let largest = gpu.largest_cluster().min(most_blocks / 2);
        let is_cluster = blocks.min(largest) > 1
            && (blocks <= largest || (is_small && !is_windowed && largest >= 8));
        let blocks = if is_cluster { blocks.min(largest) } else { blocks };

        // Spare warps deliver spikes. Fewer warps in all have more registers each.
        let (spare, wished, widest) = match is_windowed {
            true => (DRAINING_WARPS, WINDOW_WARPS, 2),
            false => (1, MOST_WARPS, MOST_WIDTH),
        };
        let width = if strips(WARP) <= blocks * (wished - spare) { 1 } else { widest };
        let busy = strips(WARP * width).div_ceil(blocks);
        let least = if is_windowed { WINDOW_WARPS } else { WARPS_APART };
        let warps = (busy + spare).next_multiple_of(WARPS_APART).clamp(least, MOST_WARPS);
        // A rule takes one entry at a time, so with few spikes it is quickest on many lanes.
        let is_quiet = busy * width <= WARPS_APART && plan.rules.iter().any(Rule::is_local);
        let each = if is_quiet { 1 } else { IN_FLIGHT };
        let lanes = spread.div_ceil(rows.max(1) * each).next_power_of_two();
        Self {
            blocks,
            warps,
            width,
            lanes: lanes.clamp(2, WARP * IN_FLIGHT / each),
            is_cluster,
            first_draining_warp: if busy + WARPS_APART <= warps { busy } else { 0 },
        }
    }
}
