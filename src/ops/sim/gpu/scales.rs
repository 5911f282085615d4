//! The `Scale` of each ring, which `kernels/sim/sums.cuh` describes. It decides which terms are
//! quick. Only the weights set it, so split runs keep their bits.

use std::{array, iter};

use bytemuck::Zeroable;

use super::array::Array;
use crate::cuda::layout::engine::{FEEDS_AT_ONCE, MOST_SUMMING_LANES, SCALE_BYTES, SURVEY_BYTES};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::sim::arguments::{Arguments, Stack};
use crate::ops::sim::rule::ON_PRE;
use crate::xla::{Device, DevicePointer};

/// As a power of two, what a rule or the size of a spike is expected to multiply a weight by, at
/// most. Nor is a procedural target drawn so much more often than the mean.
const GROWTH: u32 = 6;
const THREADS: usize = 256;
const BLOCK_WEIGHTS: usize = 64 * THREADS;
const MOST_BLOCKS: usize = 1024;

/// What adds to a ring.
#[apply(twin)]
#[derive(Zeroable)]
struct Feed {
    /// With no address, `count` is the size of its terms.
    weights: Array,
    count: u32,
    ring: u32,
    growth: u32,
    /// For one row of weights, and up to the end of all its rows in this launch.
    blocks: u32,
    end: u32,
    /// Of its ring: the blocks that report for one trial, and the bits that a term may have.
    reports: u32,
    bits: i32,
    unused: u32,
}

#[apply(twin)]
struct Parameters {
    feeds: [Feed; FEEDS_AT_ONCE],
    scales: Array,
    surveys: DevicePointer,
    rings: u32,
    trials: u32,
}

pub fn kernel(real: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("sim/scales.cu"), "find_scales", &[real])
}

/// Each with its rows of weights, and with how many terms it may add to one sum.
fn feeds(arguments: &Arguments<Device>) -> Vec<(Feed, usize, u128)> {
    let Arguments { plan, inputs, trials, .. } = arguments;
    let mut feeds = Vec::new();
    let mut add = |population: usize, ring, weights: Option<&Stack<Device>>, growth, terms| {
        let (count, is_own) = weights.map_or((0, false), |x| (x.width, x.stride > 0));
        let feed = Feed {
            weights: weights.filter(|_| count > 0).map(Array::input).unwrap_or_default(),
            count: weights.map_or(1, |_| count) as u32,
            ring: (plan.populations[population].start.rings + ring) as u32,
            growth,
            blocks: count.div_ceil(BLOCK_WEIGHTS).clamp(1, MOST_BLOCKS) as u32,
            ..Feed::zeroed()
        };
        feeds.push((feed, if is_own { *trials } else { 1 }, terms));
    };
    for (link, matrix) in iter::zip(&plan.links, &inputs.matrices) {
        let growth = plan.populations[link.source.population].sizes.map_or(0, |_| GROWTH);
        let terms = link.outdegree.map_or(matrix.rows.others.width as u128, |outdegree| {
            ((link.source.count * outdegree / link.target.count.max(1)) as u128 + 1) << GROWTH
        });
        add(link.target.population, link.ring, Some(&matrix.weights), growth, terms);
    }
    for (rule, wiring) in iter::zip(&plan.rules, &inputs.wirings) {
        for (number, hook) in rule.hooks.iter().enumerate() {
            let Some(ring) = hook.as_ref().and_then(|hook| hook.ring) else { continue };
            let (growth, terms) = match number {
                ON_PRE => (GROWTH, wiring.entries() as u128),
                _ => (2 * GROWTH, MOST_SUMMING_LANES as u128),
            };
            add(rule.target.population, ring, Some(&wiring.weights), growth, terms);
        }
    }
    for (population, schedule) in inputs.schedules.iter().enumerate() {
        schedule.iter().for_each(|[steps, _]| add(population, 0, None, 0, steps.width as u128));
    }
    feeds
}

/// They go to `arguments.scales`.
pub fn find(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<Array> {
    let Arguments { plan, trials, scales: buffer, .. } = arguments;
    let (rings, feeds) = (plan.totals.rings, feeds(arguments));
    let [scale_bytes, survey_bytes] =
        [SCALE_BYTES, SURVEY_BYTES].map(|bytes| trials * rings * bytes);
    ensure!(buffer.bytes() == scale_bytes + survey_bytes, "scales must have room for each ring");
    let mut totals = vec![(0, 0); rings];
    for (feed, _, terms) in &feeds {
        let (reports, all_terms) = &mut totals[feed.ring as usize];
        (*reports, *all_terms) = (*reports + feed.blocks, *all_terms + terms + 1);
    }
    ensure!(totals.iter().all(|&(reports, _)| reports > 0), "something must feed each ring");

    let scales = Array::at(buffer.pointer(), rings * SCALE_BYTES);
    gpu.clear(buffer)?;
    for some in feeds.chunks(FEEDS_AT_ONCE) {
        let mut blocks = 0;
        let feeds = array::from_fn(|k| {
            some.get(k).map_or(Feed::zeroed(), |&(feed, rows, _)| {
                let (reports, terms) = totals[feed.ring as usize];
                blocks += rows * feed.blocks as usize;
                Feed { end: blocks as u32, reports, bits: 60 - terms.ilog2() as i32, ..feed }
            })
        });
        let surveys = buffer.pointer().plus(scale_bytes);
        let parameters =
            Parameters { feeds, scales, surveys, rings: rings as u32, trials: *trials as u32 };
        gpu.launch(kernel(plan.real), Grid::new(blocks, THREADS), &parameters)?;
    }
    Ok(scales)
}
