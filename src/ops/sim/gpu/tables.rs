//! A network as the GPU reads it.

use std::iter;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::array::Array;
use super::rules::{Rule, Rules};
use crate::cuda::layout::engine::{MOST_DRAWN_TASKS, NONE, TASK};
use crate::cuda::{Layout, Twin, apply, twin};
use crate::error::Result;
use crate::ops::sim::arguments::Arguments;
use crate::ops::sim::plan::{self, Kind, Routines};
use crate::ops::sim::population;
use crate::xla::Device;

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Population {
    variables_at: u64,
    rows_at: u64,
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
    first_channel: u32,
    rings: u32,
    unused: u32,
}

/// Or a channel.
#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Ring {
    at: u64,
    mask: u32,
    padded: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Selection {
    first: u32,
    count: u32,
    size: u32,
    columns: u32,
}

impl From<population::Selection> for Selection {
    fn from(population::Selection { group, size, columns }: population::Selection) -> Self {
        let columns = columns.unwrap_or(NONE) as u32;
        Self { first: group.first as u32, count: group.count as u32, size: size as u32, columns }
    }
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Timed {
    values: Array,
    length: u64,
    targets: Selection,
    width: u32,
    hold: u32,
}

const STORED: u32 = 0;
const DRAWN: u32 = 1;
const LISTED: u32 = 2;
const RULED: u32 = 3;

/// What a spike sets off in one projection: it is delivered, or listed for a rule.
#[apply(twin)]
#[derive(Default, Pod, Zeroable)]
struct Link {
    indptr: Array,
    indices: Array,
    weights: Array,
    delays: Array,
    /// Its first sum, or its list.
    at: u64,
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
    sizes: u32,
    task: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Probe {
    record: Array,
    rows: u64,
    neurons: Selection,
    kind: u32,
    variable: u32,
    every: u32,
    width: u32,
}

/// A probe of edges.
#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Sample {
    record: Array,
    values: Array,
    rows: u64,
    entries: u32,
    every: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
struct Schedule {
    steps: Array,
    ids: Array,
    count: u32,
    ring: u32,
    size: u32,
    unused: u32,
}

pub const TWINS: &[(&str, &Layout)] = &[
    ("Population", Population::LAYOUT),
    ("Ring", Ring::LAYOUT),
    ("Timed", Timed::LAYOUT),
    ("Link", Link::LAYOUT),
    ("Probe", Probe::LAYOUT),
    ("Rule", Rule::LAYOUT),
    ("Sample", Sample::LAYOUT),
    ("Schedule", Schedule::LAYOUT),
];

pub struct Tables {
    pub words: Vec<u64>,
    /// In words, where each table after the populations' starts. Channels follow the rings.
    pub starts: [u32; 8],
    pub strips: usize,
    /// Of u32, in all lists of spikes.
    pub list_words: usize,
    /// The most links that a population has.
    pub fan: usize,
    pub samples: usize,
    pub schedules: usize,
}

impl Tables {
    /// A warp advances a `strip` of neurons at a time.
    pub fn new(arguments: &Arguments<Device>, routines: &Routines, strip: usize) -> Result<Self> {
        let (plan, rules) = (&arguments.plan, Rules::new(arguments, &routines.of_rules)?);
        let (links, (probes, samples)) = (links(arguments, &rules.rules), probes(arguments));

        let (mut populations, mut rings, mut channels, mut schedules) =
            (vec![], vec![], vec![], vec![]);
        let (mut strips, mut first_link, mut first_probe) = (0, 0, 0);
        for (index, population) in plan.populations.iter().enumerate() {
            let (start, padded) = (population.start, population.padded() as u32);
            populations.push(Population {
                variables_at: start.variables as u64,
                rows_at: start.rows as u64,
                size: population.size as u32,
                padded,
                first_strip: strips as u32,
                routine: routines.of_populations[index] as u32,
                stream: population.stream,
                variables: population.variables() as u32,
                first_scalar: start.scalars as u32,
                first_ring: start.rings as u32,
                first_timed: start.timed as u32,
                first_link: first_link as u32,
                links: links[index].len() as u32,
                first_probe: first_probe as u32,
                probes: probes[index].len() as u32,
                first_channel: (plan.totals.rings + start.channels) as u32,
                rings: population.slots.len() as u32,
                unused: 0,
            });
            let ring =
                |at: usize, slots: usize| Ring { at: at as u64, mask: slots as u32 - 1, padded };
            rings.extend(
                iter::zip(0.., &population.slots).map(|(k, &n)| ring(population.ring_start(k), n)),
            );
            channels.extend(
                iter::zip(0.., &population.shown)
                    .map(|(k, &n)| ring(population.channel_start(k), n)),
            );
            schedules.extend(arguments.inputs.schedules[index].iter().map(|[steps, ids]| {
                Schedule {
                    steps: Array::input(steps),
                    ids: Array::input(ids),
                    count: steps.width as u32,
                    ring: start.rings as u32,
                    size: population.size as u32,
                    unused: 0,
                }
            }));
            strips += population.size.div_ceil(strip);
            first_link += links[index].len();
            first_probe += probes[index].len();
        }

        let layouts = plan.populations.iter().flat_map(population::Population::timed);
        let timed = iter::zip(layouts, &arguments.inputs.timed).map(|(layout, values)| Timed {
            values: Array::input(values),
            length: (values.width / layout.width()) as u64,
            targets: layout.targets.into(),
            width: layout.width() as u32,
            hold: layout.hold,
        });
        let mut words = Vec::new();
        append(&mut words, &populations);
        let starts = [
            append(&mut words, &[rings, channels].concat()),
            append(&mut words, &timed.collect::<Vec<_>>()),
            append(&mut words, &links.concat()),
            append(&mut words, &probes.concat()),
            append(&mut words, &rules.rules),
            append(&mut words, &rules.operands),
            append(&mut words, &samples),
            append(&mut words, &schedules),
        ];
        let (fan, list_words) = (links.iter().map(Vec::len).max().unwrap_or(0), rules.list_words);
        Ok(Self {
            words,
            starts,
            strips,
            list_words,
            fan,
            samples: samples.len(),
            schedules: schedules.len(),
        })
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
fn links(arguments: &Arguments<Device>, rules: &[Rule]) -> Vec<Vec<Link>> {
    let plan = &arguments.plan;
    let mut links = vec![Vec::new(); plan.populations.len()];
    for (link, matrix) in iter::zip(&plan.links, &arguments.inputs.matrices) {
        let [source, target] =
            [link.source, link.target].map(|end| &plan.populations[end.population]);
        let (rows, first_channel) = (&matrix.rows, plan.totals.rings + source.start.channels);
        links[link.source.population].push(Link {
            indptr: Array::input(&rows.indptr),
            indices: Array::input(&rows.others),
            weights: Array::input(&matrix.weights),
            delays: Array::input(&rows.delays),
            at: (target.ring_start(link.ring) + link.target.first) as u64,
            kind: if link.outdegree.is_some() { DRAWN } else { STORED },
            first: link.source.first as u32,
            count: link.source.count as u32,
            others: link.target.count as u32,
            entries: link.outdegree.unwrap_or(rows.others.width) as u32,
            ring: (target.start.rings + link.ring) as u32,
            mask: target.slots[link.ring] as u32 - 1,
            padded: target.padded() as u32,
            weight_step: (matrix.weights.width > 1).into(),
            delay_step: (rows.delays.width > 1).into(),
            has_wide_delays: (rows.delays.buffer.dtype().size() == 2).into(),
            longest_delay: link.longest_delay as u32,
            sizes: source.sizes.map_or(NONE, |channel| first_channel + channel) as u32,
            task: link.outdegree.map_or(0, |entries| entries.div_ceil(MOST_DRAWN_TASKS)).max(TASK)
                as u32,
        });
    }
    for (number, (rule, own)) in iter::zip(&plan.rules, rules).enumerate() {
        // Each end's spikes set off the hook of the same number.
        for (end, group) in [rule.source, rule.target].into_iter().enumerate() {
            links[group.population].extend(rule.hooks[end].as_ref().map(|_| Link {
                at: own.lists_at[end],
                kind: if rule.is_local() { RULED } else { LISTED },
                ring: number as u32,
                first: group.first as u32,
                count: group.count as u32,
                mask: own.masks[end],
                ..Link::default()
            }));
        }
    }
    links
}

/// Those of each population, and those of edges.
fn probes(arguments: &Arguments<Device>) -> (Vec<Vec<Probe>>, Vec<Sample>) {
    let Arguments { plan, trials, inputs, edges, records, .. } = arguments;
    let (mut probes, mut samples) = (vec![Vec::new(); plan.populations.len()], Vec::new());
    for (probe, array) in iter::zip(&plan.probes, records) {
        let (record, width) = (Array::output(array, *trials), inputs.width_of(probe));
        let (rows, width) = ((array.len() / trials / width.max(1)) as u64, width as u32);
        match *probe {
            plan::Probe::Neurons { selection, kind } => {
                let (kind, variable, every) = match kind {
                    Kind::Counts => (0, 0, 1),
                    Kind::Spikes => (1, 0, 1),
                    Kind::Trace { variable, every } => (2, variable as u32, every),
                };
                let own =
                    Probe { record, rows, neurons: selection.into(), kind, variable, every, width };
                probes[selection.group.population].push(own);
            }
            plan::Probe::Edges { rule, variable, every } => {
                let values = Array::output(&edges[rule][variable], *trials);
                samples.push(Sample { record, values, rows, entries: width, every });
            }
        }
    }
    (probes, samples)
}
