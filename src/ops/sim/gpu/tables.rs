//! A network as the GPU reads it.

use std::iter;

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::cuda::{Layout, Twin, apply, twin};
use crate::ops::sim::arguments::{Arguments, Entries, Stack, Weights};
use crate::ops::sim::plan::{self, Kind};
use crate::xla::{Device, Output};

#[apply(twin)]
#[derive(Default, Pod, Zeroable)]
pub struct Array {
    address: u64,
    /// In bytes, from one trial to the next.
    stride: u64,
}

impl Array {
    pub fn input(stack: &Stack<Device>) -> Self {
        let stride = (stack.stride * stack.buffer.dtype().size()) as u64;
        Self { address: stack.buffer.pointer().address() as u64, stride }
    }

    pub fn output(array: &Output<Device>, trials: usize) -> Self {
        let stride = (array.bytes() / trials) as u64;
        Self { address: array.pointer().address() as u64, stride }
    }
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Population {
    variables_at: u64,
    rows_at: u64,
    activity_at: u64,
    size: u32,
    padded: u32,
    first_strip: u32,
    routine: u32,
    stream: u32,
    variables: u32,
    first_scalar: u32,
    first_ring: u32,
    first_timed: u32,
    first_link: u32,
    links: u32,
    first_probe: u32,
    probes: u32,
    unused: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Ring {
    at: u64,
    mask: u32,
    padded: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Timed {
    values: Array,
    length: u64,
    first: u32,
    count: u32,
    width: u32,
    hold: u32,
}

const FIXED: u32 = 0;
const ON_PRE: u32 = 1;
const ON_POST: u32 = 2;

/// What a spike sets off in one projection.
#[apply(twin)]
#[derive(Default, Pod, Zeroable)]
struct Link {
    indptr: Array,
    indices: Array,
    weights: Array,
    delays: Array,
    positions: Array,
    bounds: [Array; 2],
    sums_at: u64,
    own_changes_at: u64,
    other_changes_at: u64,
    other_spikes_at: u64,
    kind: u32,
    first: u32,
    count: u32,
    others: u32,
    entries: u32,
    ring: u32,
    mask: u32,
    padded: u32,
    weight_step: u32,
    delay_step: u32,
    has_wide_delays: u32,
    longest_delay: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Probe {
    record: Array,
    rows: u64,
    kind: u32,
    first: u32,
    count: u32,
    variable: u32,
    every: u32,
    width: u32,
}

pub const TWINS: &[(&str, &Layout)] = &[
    ("Population", Population::LAYOUT),
    ("Ring", Ring::LAYOUT),
    ("Timed", Timed::LAYOUT),
    ("Link", Link::LAYOUT),
    ("Probe", Probe::LAYOUT),
];

pub struct Tables {
    pub words: Vec<u64>,
    /// In words, where the rings, the timed inputs, the links and the probes start.
    pub starts: [u32; 4],
    pub strips: usize,
    /// The values on all activities, which are what plastic projections need to know of a step.
    pub activity: usize,
    /// The most links that a population has.
    pub fan: usize,
}

impl Tables {
    /// A warp advances a `strip` of neurons at a time.
    pub fn new(arguments: &Arguments<Device>, routines: &[usize], strip: usize) -> Self {
        let plan = &arguments.plan;
        let mut activities = vec![0];
        for population in &plan.populations {
            let changes = population.changes();
            let rows = changes + usize::from(changes > 0);
            activities.push(activities[activities.len() - 1] + rows * population.padded());
        }
        let (links, probes) = (links(arguments, &activities), probes(arguments));

        let (mut populations, mut rings) = (vec![], vec![]);
        let (mut strips, mut first_link, mut first_probe) = (0, 0, 0);
        for (index, population) in plan.populations.iter().enumerate() {
            let (start, padded) = (population.start, population.padded() as u32);
            populations.push(Population {
                variables_at: start.variables as u64,
                rows_at: start.rows as u64,
                activity_at: activities[index] as u64,
                size: population.size as u32,
                padded,
                first_strip: strips as u32,
                routine: routines[index] as u32,
                stream: population.stream,
                variables: population.variables() as u32,
                first_scalar: start.scalars as u32,
                first_ring: start.rings as u32,
                first_timed: start.timed as u32,
                first_link: first_link as u32,
                links: links[index].len() as u32,
                first_probe: first_probe as u32,
                probes: probes[index].len() as u32,
                unused: 0,
            });
            rings.extend(population.slots.iter().enumerate().map(|(k, &slots)| Ring {
                at: population.ring_start(k) as u64,
                mask: slots as u32 - 1,
                padded,
            }));
            strips += population.size.div_ceil(strip);
            first_link += links[index].len();
            first_probe += probes[index].len();
        }

        let layouts = plan.populations.iter().flat_map(plan::Population::timed);
        let timed = iter::zip(layouts, &arguments.inputs.timed).map(|(layout, values)| Timed {
            values: Array::input(values),
            length: (values.width / layout.width()) as u64,
            first: layout.first as u32,
            count: layout.count as u32,
            width: layout.width() as u32,
            hold: layout.hold,
        });
        let mut words = Vec::new();
        append(&mut words, &populations);
        let starts = [
            append(&mut words, &rings),
            append(&mut words, &timed.collect::<Vec<_>>()),
            append(&mut words, &links.concat()),
            append(&mut words, &probes.concat()),
        ];
        let fan = links.iter().map(Vec::len).max().unwrap_or(0);
        Self { words, starts, strips, activity: activities[activities.len() - 1], fan }
    }
}

/// Keeps tables aligned to 16 bytes, and returns where this one starts.
fn append<T: Pod>(words: &mut Vec<u64>, table: &[T]) -> u32 {
    let start = words.len();
    words.extend(cast_slice::<T, u64>(table));
    words.resize(words.len().next_multiple_of(2), 0);
    start as u32
}

/// For each population.
fn links(arguments: &Arguments<Device>, activities: &[usize]) -> Vec<Vec<Link>> {
    let plan = &arguments.plan;
    let (mut links, mut plastic) =
        (vec![Vec::new(); plan.populations.len()], arguments.weights.iter());
    for (projection, matrix) in iter::zip(&plan.links, &arguments.inputs.matrices) {
        let (ends, target) = (
            [projection.source, projection.target],
            &plan.populations[projection.target.population],
        );
        let from = |end: usize, entries: &Entries<Device>| Link {
            indptr: Array::input(&entries.indptr),
            indices: Array::input(&entries.indices),
            delays: Array::input(&matrix.delays),
            sums_at: (target.ring_start(projection.ring) + projection.target.first) as u64,
            first: ends[end].first as u32,
            count: ends[end].count as u32,
            others: ends[1 - end].count as u32,
            entries: entries.indices.width as u32,
            ring: (target.start.rings + projection.ring) as u32,
            mask: target.slots[projection.ring] as u32 - 1,
            padded: target.padded() as u32,
            delay_step: (matrix.delays.width > 1).into(),
            has_wide_delays: (matrix.delays.buffer.dtype().size() == 2).into(),
            longest_delay: projection.longest_delay as u32,
            ..Link::default()
        };
        match &matrix.weights {
            Weights::Fixed(weights) => links[ends[0].population].push(Link {
                kind: FIXED,
                weights: Array::input(weights),
                weight_step: (weights.width > 1).into(),
                ..from(0, &matrix.rows)
            }),
            Weights::Plastic(rule) => {
                let weights = plastic.next().expect("each plastic projection has weights");
                let changes = projection.changes.expect("it is plastic");
                // A activity's first row is the spikes.
                let row_at = |end: usize, row: usize| {
                    let population = ends[end].population;
                    let row = row * plan.populations[population].padded();
                    (activities[population] + row + ends[end].first) as u64
                };
                for (end, kind, entries) in [(0, ON_PRE, &matrix.rows), (1, ON_POST, &rule.columns)]
                {
                    links[ends[end].population].push(Link {
                        kind,
                        weights: Array::output(weights, arguments.trials),
                        weight_step: 1,
                        positions: Array::input(&rule.positions),
                        bounds: rule.bounds.each_ref().map(Array::input),
                        own_changes_at: row_at(end, 1 + changes[end]),
                        other_changes_at: row_at(1 - end, 1 + changes[1 - end]),
                        other_spikes_at: row_at(1 - end, 0),
                        ..from(end, entries)
                    });
                }
            }
        }
    }
    links
}

/// For each population.
fn probes(arguments: &Arguments<Device>) -> Vec<Vec<Probe>> {
    let mut probes = vec![Vec::new(); arguments.plan.populations.len()];
    for (probe, record) in iter::zip(&arguments.plan.probes, &arguments.records) {
        let (kind, variable, every) = match probe.kind {
            Kind::Counts => (0, 0, 1),
            Kind::Spikes => (1, 0, 1),
            Kind::Trace { variable, every } => (2, variable as u32, every),
        };
        probes[probe.group.population].push(Probe {
            record: Array::output(record, arguments.trials),
            rows: (record.len() / arguments.trials / probe.width()) as u64,
            kind,
            first: probe.group.first as u32,
            count: probe.group.count as u32,
            variable,
            every,
            width: probe.width() as u32,
        });
    }
    probes
}
