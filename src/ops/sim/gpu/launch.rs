//! Plans the persistent kernel's launch: a team of blocks for each trial that runs at a time.

use std::{array, iter};

use super::array::Array;
use super::codegen::{Traits, generate, sample_plan};
use super::scales;
use super::shape::{Shape, WARP, WARPS_APART, WINDOW_WARPS};
use super::tables::{self, Tables};
use crate::cuda::layout::engine::*;
use crate::cuda::{Generated, Gpu, Grid, Kernel, Start, Tier, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::sim::arguments::{Arguments, Matrix};
use crate::ops::sim::plan::{Link, Plan};
use crate::xla::{Device, DevicePointer};

/// What the kernel declares, and a margin.
const FIXED_SHARED_BYTES: usize = 18 << 10;

#[apply(twin)]
#[repr(align(16))]
struct Parameters {
    inline_tables: [u64; INLINE_WORDS],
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
    samples: u32,
    schedules: u32,
    scalar_count: u32,
    strips: u32,
    trials: u32,
    team_size: u32,
    cached_variables: u32,
    first_draining_warp: u32,
}

#[apply(twin)]
struct Words {
    to: DevicePointer,
    count: u64,
    words: [u64; WRITTEN_WORDS],
}

fn kernel(is_windowed: bool, real: DType, sizes: [usize; 4], generated: Generated) -> Kernel {
    let kernel = match is_windowed {
        true => Kernel::new::<Parameters>(source!("sim/windows.cu"), "windows", &[real]),
        false => Kernel::new::<Parameters>(source!("sim/simulate.cu"), "simulate", &[real]),
    };
    kernel.with_sizes(&sizes).with_generated(generated).reading(tables::TWINS)
}

fn writer() -> Kernel {
    Kernel::new::<Words>(source!("sim/write.cu"), "write_words", &[])
}

pub fn kernels() -> Vec<Kernel> {
    let mut kernels = vec![writer()];
    for real in DType::REALS {
        kernels.push(scales::kernel(real));
        let [bare, whole] = [false, true].map(|is_whole| {
            let plan = Plan::read(sample_plan(real.cuda_name(), is_whole).as_bytes());
            let traits = match is_whole {
                true => Traits {
                    has_rounds: true,
                    has_cached_rows: true,
                    has_own_weights: true,
                    has_own_delays: true,
                    has_wide_delays: true,
                    ..Traits::default()
                },
                false => Traits {
                    lanes: WARP * IN_FLIGHT,
                    inline_starts: Some([0; 8]),
                    ..Traits::default()
                },
            };
            let routines = generate(&plan.expect("it is sound"));
            let clustered = Traits { is_cluster: true, ..traits }.with(&routines);
            kernels.push(
                kernel(is_whole, real, [TABLES, 2, MOST_WARPS, 1], clustered).needing(Tier::Hopper),
            );
            traits.with(&routines)
        });
        for warps in (WARPS_APART..=MOST_WARPS).step_by(WARPS_APART) {
            for (cached, width) in (0..4).flat_map(|cached| [(cached, 1), (cached, MOST_WIDTH)]) {
                // The features depend on no other choice, so they take turns.
                for is_alone in 0..2 {
                    let is_whole = (warps / WARPS_APART + cached + is_alone) % 2 == 1;
                    let (sizes, text) =
                        ([cached, width, warps, is_alone], if is_whole { whole } else { bare });
                    kernels.extend(
                        (cached != CURRENT_VARIABLES).then(|| kernel(false, real, sizes, text)),
                    );
                    let sizes = [cached, width.min(2), warps, is_alone];
                    kernels
                        .extend((warps >= WINDOW_WARPS).then(|| kernel(true, real, sizes, text)));
                }
            }
        }
    }
    kernels
}

/// Enough for every task of a step, or a window, in which all neurons fire.
fn queue_capacity(arguments: &Arguments<Device>, is_windowed: bool) -> usize {
    let Arguments { plan, inputs, .. } = arguments;
    let of_link = |(link, matrix): (&Link, &Matrix<Device>)| {
        let (rows, entries) = (link.source.count, matrix.rows.others.width);
        match link.outdegree {
            Some(outdegree) => rows * outdegree.div_ceil(TASK).min(MOST_DRAWN_TASKS),
            None => entries / TASK + if is_windowed { rows } else { entries / LONGEST_LOCAL_ROW },
        }
    };
    let long_rows = inputs.wirings.iter().map(|wiring| wiring.entries() / LONGEST_LOCAL_ROW + 1);
    iter::zip(&plan.links, &inputs.matrices).map(of_link).chain(long_rows).sum()
}

/// Each kernel takes the trials whose least delay suits it.
pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let [least, most] = arguments.plan.least_delay;
    arguments.records.iter().try_for_each(|array| gpu.clear(array))?;
    let scales = scales::find(arguments, gpu)?;
    let mut kinds = [(false, least < 2), (true, most > 1)].into_iter().filter(|kind| kind.1);
    kinds.try_for_each(|(is_windowed, _)| launch(arguments, scales, is_windowed, gpu))
}

fn launch(
    arguments: &Arguments<Device>,
    scales: Array,
    is_windowed: bool,
    gpu: &Gpu,
) -> Result<()> {
    let Arguments { plan, trials, inputs, scratch, barriers, .. } = arguments;
    let (real, routines) = (plan.real, plan.generated.get_or_init(|| generate(plan)));
    let teams = MOST_TEAMS.min(*trials);
    let shape = Shape::new(arguments, is_windowed, (gpu.multiprocessors() / teams).max(1), gpu);
    let Shape { blocks: team_size, warps, width, lanes, is_cluster, first_draining_warp } = shape;
    let (tables, totals) = (Tables::new(arguments, routines, WARP * width)?, plan.totals);

    let (table_bytes, capacity) =
        (size_of_val(&tables.words[..]), queue_capacity(arguments, is_windowed));
    let queue_at = (tables.list_words * size_of::<u32>()).next_multiple_of(16);
    let team_bytes = queue_at + capacity * 16 * (1 + usize::from(is_windowed));
    ensure!(scratch.bytes() >= table_bytes + teams * team_bytes, "scratch is too small");
    ensure!(barriers.bytes() == teams * BARRIER_BYTES, "barriers must have a row for each team");
    let planes = if real == DType::F64 { F64_PLANES } else { F32_PLANES };
    arguments.sums.expect(DType::U32, trials * planes * totals.pending * 2)?;
    ensure!(
        capacity.max(tables.strips).max(inputs.columns.width) < 1 << 31,
        "the network is too large for one GPU"
    );

    let most_variables = plan.populations.iter().map(|each| each.variables()).max().unwrap_or(0);
    let constants =
        table_bytes + (totals.scalars + 2 * totals.rings).next_multiple_of(4) * real.size();
    let with = |strips: usize| constants + strips * most_variables * WARP * width * real.size();
    let choices = [
        (ALL_VARIABLES, with(tables.strips.div_ceil(team_size))),
        if is_windowed { (CURRENT_VARIABLES, with(warps)) } else { (TABLES, constants) },
        (TABLES, constants),
    ];
    let fits = |&(_, bytes): &(usize, usize)| FIXED_SHARED_BYTES + bytes <= gpu.most_shared_bytes();
    let (cached, shared_bytes) = choices.into_iter().find(fits).unwrap_or((NOTHING, 0));

    let offsets =
        tables.strips.div_ceil(team_size) * tables.fan.next_power_of_two() * (WARP * width + 1);
    let with_rows = shared_bytes + offsets * size_of::<u32>();
    let has_cached_rows = cached == ALL_VARIABLES && fits(&(cached, with_rows));
    let shared_bytes = if has_cached_rows { with_rows } else { shared_bytes };

    let is_inline = tables.words.len() <= INLINE_WORDS;
    let ruled = inputs.wirings.iter().flat_map(|wiring| &wiring.views).map(|view| &view.0);
    let mut delays =
        inputs.matrices.iter().map(|matrix| &matrix.rows).chain(ruled).map(|x| &x.delays);
    let traits = Traits {
        is_cluster,
        has_rounds: tables.strips > team_size * warps,
        has_cached_rows,
        has_own_weights: inputs.matrices.iter().any(|matrix| matrix.weights.width > 1),
        has_own_delays: delays.clone().any(|own| own.width > 1),
        has_wide_delays: delays.any(|own| own.buffer.dtype().size() > 1),
        lanes,
        fan: tables.fan,
        inline_starts: is_inline.then_some(tables.starts),
    };
    for (k, some) in tables.words.chunks(WRITTEN_WORDS).enumerate().filter(|_| !is_inline) {
        let to = scratch.pointer().plus(k * WRITTEN_WORDS * size_of::<u64>());
        let mut words = Words { to, count: some.len() as u64, words: [0; WRITTEN_WORDS] };
        words.words[..some.len()].copy_from_slice(some);
        gpu.launch(writer(), Grid::new(1, WRITTEN_WORDS), &words)?;
    }
    gpu.clear(barriers)?;

    let parameters = Parameters {
        inline_tables: array::from_fn(|k| tables.words.get(k).copied().unwrap_or(0)),
        integers: Array::input(&inputs.integers),
        scalars: Array::input(&inputs.scalars),
        rows: Array::input(&inputs.rows),
        scales,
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
        samples: tables.samples as u32,
        schedules: tables.schedules as u32,
        scalar_count: totals.scalars as u32,
        strips: tables.strips as u32,
        trials: *trials as u32,
        team_size: team_size as u32,
        cached_variables: most_variables as u32,
        first_draining_warp: first_draining_warp as u32,
    };
    let grid = Grid::new(teams * team_size, WARP * warps).sharing(shared_bytes);
    let start = match team_size {
        1 => Start::InOrder,
        _ if is_cluster => Start::InClusters(team_size),
        _ => Start::Together,
    };
    gpu.launch_with(
        start,
        kernel(
            is_windowed,
            real,
            [cached, width, warps, (*trials == 1).into()],
            traits.with(routines),
        ),
        grid,
        &parameters,
    )
}
