//! Plans the persistent kernel's launch: a team of blocks for each trial that runs at a time.

use super::array::Array;
use super::codegen::{generate, sample_plan};
use super::tables::{self, Tables};
use crate::cuda::layout::engine::*;
use crate::cuda::{Generated, Gpu, Grid, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::sim::arguments::Arguments;
use crate::ops::sim::plan::Plan;
use crate::xla::{Device, DevicePointer};

const WARP: usize = 32;
/// A block has a multiple of this many.
const WARPS_APART: usize = 8;
/// What the kernel declares, and a margin.
const FIXED_SHARED_BYTES: usize = 10 << 10;

#[apply(twin)]
struct Parameters {
    integers: Array,
    scalars: Array,
    rows: Array,
    scales: Array,
    columns: Array,
    variables: Array,
    pending: Array,
    sums: Array,
    shown: Array,
    tables: DevicePointer,
    barriers: DevicePointer,
    scratch: DevicePointer,
    team_bytes: u64,
    queue_at: u64,
    plane: u64,
    queue_capacity: u32,
    table_words: u32,
    table_starts: [u32; 8],
    populations: u32,
    rings: u32,
    rules: u32,
    samples: u32,
    schedules: u32,
    scalar_count: u32,
    strips: u32,
    fan_log2: u32,
    trials: u32,
    team_size: u32,
    lanes_log2: u32,
    cached_variables: u32,
}

#[apply(twin)]
struct Words {
    to: DevicePointer,
    count: u64,
    words: [u64; WRITTEN_WORDS],
}

fn kernel(real: DType, sizes: [usize; 4], generated: Generated) -> Kernel {
    let kernel = Kernel::new::<Parameters>(source!("sim/simulate.cu"), "simulate", &[real]);
    kernel.with_sizes(&sizes).with_generated(generated).reading(tables::TWINS)
}

fn writer() -> Kernel {
    Kernel::new::<Words>(source!("sim/write.cu"), "write_words", &[])
}

pub fn kernels() -> Vec<Kernel> {
    let mut kernels = vec![writer()];
    for real in DType::REALS {
        let [bare, whole] = [false, true].map(|is_whole| {
            let plan = Plan::read(sample_plan(real.cuda_name(), is_whole).as_bytes());
            generate(&plan.expect("it is sound")).text
        });
        for warps in (WARPS_APART..=MOST_WARPS).step_by(WARPS_APART) {
            for (cached, width) in (0..3).flat_map(|cached| [(cached, 1), (cached, MOST_WIDTH)]) {
                // The features depend on no other choice, so they take turns.
                kernels.extend([0, 1].map(|is_alone| {
                    let is_whole = (warps / WARPS_APART + cached + is_alone) % 2 == 1;
                    kernel(
                        real,
                        [cached, width, warps, is_alone],
                        if is_whole { whole } else { bare },
                    )
                }));
            }
        }
    }
    kernels
}

/// Enough for every task of a step in which all neurons fire.
fn queue_capacity(arguments: &Arguments<Device>) -> usize {
    let entries = arguments.inputs.matrices.iter().map(|matrix| matrix.rows.others.width);
    entries.map(|entries| entries / TASK + entries / LONGEST_LOCAL_ROW).sum()
}

/// How a team shares out its work.
struct Shape {
    blocks: usize,
    warps: usize,
    /// The neurons of a thread.
    width: usize,
    /// That share a short row.
    lanes: usize,
}

impl Shape {
    fn new(arguments: &Arguments<Device>, most_blocks: usize) -> Self {
        const NEURONS_FOR_A_BLOCK: usize = 128;
        const ENTRIES_FOR_A_BLOCK: usize = 1 << 15;
        const ENTRIES_FOR_A_LANE: usize = 4;
        let (populations, matrices) = (&arguments.plan.populations, &arguments.inputs.matrices);
        let strips =
            |strip| populations.iter().map(|each| each.size.div_ceil(strip)).sum::<usize>();
        let entries: usize = matrices.iter().map(|matrix| matrix.rows.others.width).sum();
        let ruled: usize = arguments.inputs.wirings.iter().map(|wiring| wiring.entries()).sum();
        let rows: usize = matrices.iter().map(|matrix| matrix.rows.indptr.width - 1).sum();

        let wanted = if strips(WARP) <= MOST_WARPS { 1 } else { strips(NEURONS_FOR_A_BLOCK) };
        let blocks = wanted.max((entries + ruled) / ENTRIES_FOR_A_BLOCK).min(most_blocks);
        let width = if strips(WARP) <= blocks * MOST_WARPS { 1 } else { MOST_WIDTH };
        // Spare warps deliver spikes while the others record them.
        let warps = (strips(WARP * width).div_ceil(blocks) + 1)
            .next_multiple_of(WARPS_APART)
            .min(MOST_WARPS);
        let row = entries.div_ceil(rows.max(1));
        let lanes = row.div_ceil(ENTRIES_FOR_A_LANE).next_power_of_two().clamp(2, WARP);
        Self { blocks, warps, width, lanes }
    }
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let Arguments { plan, trials, inputs, scratch, barriers, .. } = arguments;
    let (real, routines) = (plan.real, plan.generated.get_or_init(|| generate(plan)));
    let teams = MOST_TEAMS.min(*trials);
    let Shape { blocks: team_size, warps, width, lanes } =
        Shape::new(arguments, (gpu.multiprocessors() / teams).max(1));
    let (tables, totals) = (Tables::new(arguments, routines, WARP * width)?, plan.totals);

    let (table_bytes, capacity) = (size_of_val(&tables.words[..]), queue_capacity(arguments));
    let queue_at = (tables.list_words * size_of::<u32>()).next_multiple_of(16);
    let team_bytes = queue_at + capacity * 16;
    ensure!(scratch.bytes() >= table_bytes + teams * team_bytes, "scratch is too small");
    ensure!(barriers.bytes() == teams * BARRIER_BYTES, "barriers must have a row for each team");
    ensure!(inputs.scales.width == 2 * totals.rings, "scales must have a pair for each ring");
    let planes = if real == DType::F64 { F64_PLANES } else { F32_PLANES };
    arguments.sums.expect(DType::U32, trials * planes * totals.pending * 2)?;
    ensure!(
        capacity.max(tables.strips).max(inputs.columns.width) < 1 << 31,
        "the network is too large for one GPU"
    );

    let most_variables = plan.populations.iter().map(|each| each.variables()).max().unwrap_or(0);
    let constants = (totals.scalars + 2 * totals.rings).next_multiple_of(4) * real.size();
    let variables = tables.strips.div_ceil(team_size) * most_variables * WARP * width * real.size();
    let sizes = [0, table_bytes + constants, table_bytes + constants + variables];
    let fits = |bytes: &usize| FIXED_SHARED_BYTES + bytes <= gpu.most_shared_bytes();
    let cached = sizes.iter().rposition(fits).unwrap_or(0);

    for (k, some) in tables.words.chunks(WRITTEN_WORDS).enumerate() {
        let to = scratch.pointer().plus(k * WRITTEN_WORDS * size_of::<u64>());
        let mut words = Words { to, count: some.len() as u64, words: [0; WRITTEN_WORDS] };
        words.words[..some.len()].copy_from_slice(some);
        gpu.launch(writer(), Grid::new(1, WRITTEN_WORDS), &words)?;
    }
    arguments.records.iter().chain([barriers]).try_for_each(|array| gpu.clear(array))?;

    let parameters = Parameters {
        integers: Array::input(&inputs.integers),
        scalars: Array::input(&inputs.scalars),
        rows: Array::input(&inputs.rows),
        scales: Array::input(&inputs.scales),
        columns: Array::input(&inputs.columns),
        variables: Array::output(&arguments.variables, *trials),
        pending: Array::output(&arguments.pending, *trials),
        sums: Array::output(&arguments.sums, *trials),
        shown: Array::output(&arguments.shown, *trials),
        tables: scratch.pointer(),
        barriers: barriers.pointer(),
        scratch: scratch.pointer().plus(table_bytes),
        team_bytes: team_bytes as u64,
        queue_at: queue_at as u64,
        plane: totals.pending as u64,
        queue_capacity: capacity as u32,
        table_words: tables.words.len() as u32,
        table_starts: tables.starts,
        populations: plan.populations.len() as u32,
        rings: totals.rings as u32,
        rules: plan.rules.len() as u32,
        samples: tables.samples as u32,
        schedules: tables.schedules as u32,
        scalar_count: totals.scalars as u32,
        strips: tables.strips as u32,
        fan_log2: tables.fan.next_power_of_two().ilog2(),
        trials: *trials as u32,
        team_size: team_size as u32,
        lanes_log2: lanes.ilog2(),
        cached_variables: most_variables as u32,
    };
    let grid = Grid::new(teams * team_size, WARP * warps).sharing(sizes[cached]);
    let start = if team_size > 1 { Start::Together } else { Start::InOrder };
    gpu.launch_with(
        start,
        kernel(real, [cached, width, warps, (*trials == 1).into()], routines.text),
        grid,
        &parameters,
    )
}
