//! The loop over steps on the CPU.
//!
//! Each thread owns a range of the neurons. In a round it takes in the last window's spikes and then
//! advances its neurons through the next. A window is the least delay, and has one barrier.

use std::iter;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice};

use super::activity::Activity;
use super::batch::Moment;
use super::events::Events;
use super::links::{Delivery, Fired, Link};
use super::neurons::Neurons;
use super::records::{self, Record, Sample, among};
use super::rules::{Rule, Visitor};
use super::tile::TILE;
use super::timed::{Recording, Schedule};
use crate::cuda::layout::engine::{
    CLOCK_AT, LEAST_DELAY_AT, PLACE_AT, SEED_AT, STARTS_AT, STEPS_AT,
};
use crate::error::Result;
use crate::ops::sim::arguments::{Arguments, Inputs};
use crate::ops::sim::plan::Plan;
use crate::ops::sim::population::Population;
use crate::ops::sim::rule::ON_STEP;
use crate::program::cpu::Interpreter;
use crate::program::{Aligned, BLOCK};
use crate::real::Real;
use crate::simd::{mask_where, prefetch, vectorized_widely};
use crate::xla::{Host, Pool, Relaxed};

/// With fewer, the barrier costs a thread more than it saves.
const LEAST_BLOCKS_FOR_A_THREAD: usize = 10;
const MOST_WINDOW: usize = 32;
/// That a rule visits in the time of a block of neurons.
const EDGES_FOR_A_BLOCK: usize = 64;

/// One trial's share of the outputs.
struct Trial<'a, T: Real> {
    variables: &'a mut [T],
    pending: &'a mut [T],
    shown: &'a [T::Cell],
    edges: Vec<&'a [T::Cell]>,
    records: Vec<Record<'a, T>>,
}

/// Some neurons of one population.
struct Piece<'a, T: Real> {
    population: usize,
    neurons: Neurons<'a, T>,
    fired: Fired<T>,
    visitors: Vec<Visitor<'a, T>>,
}

pub fn run<T: Real>(arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let Arguments {
        plan, trials: count, inputs, variables, pending, shown, edges, records, ..
    } = arguments;
    let [variables, pending, shown] = [variables, pending, shown].map(|x| x.into_slice::<T>());
    let arrays = among(variables?, count).zip(among(pending?, count)).zip(among(shown?, count));
    let trial = |((variables, pending), shown)| Trial {
        variables,
        pending,
        shown: T::share(shown),
        edges: vec![],
        records: vec![],
    };
    let mut trials: Vec<_> = arrays.take(count).map(trial).collect();
    for array in edges.into_iter().flatten() {
        let shares = among(array.into_slice()?, count).map(T::share);
        iter::zip(&mut trials, shares).for_each(|(trial, share)| trial.edges.push(share));
    }
    for (probe, array) in iter::zip(&plan.probes, records) {
        let shares = records::records(probe, array, count)?;
        iter::zip(&mut trials, shares).for_each(|(trial, share)| trial.records.push(share));
    }

    let work = work_of_blocks(&plan, &inputs);
    let between_barriers = work.iter().sum::<usize>() * plan.least_delay[0].min(MOST_WINDOW);
    let parts =
        (between_barriers / LEAST_BLOCKS_FOR_A_THREAD).clamp(1, pool.threads().min(work.len()));
    let mut trials = trials.into_iter().enumerate();
    if parts > count {
        return trials.try_for_each(|(index, trial)| {
            simulate(&plan, &inputs, index, trial, parts, |parts, rounds, work| {
                pool.in_lockstep(parts, rounds, work);
            })
        });
    }
    let mut outcomes: Vec<_> = (0..count).map(|_| Ok(())).collect();
    pool.for_each(trials.zip(&mut outcomes), |((index, trial), outcome)| {
        *outcome = simulate(&plan, &inputs, index, trial, 1, |mut parts, rounds, work| {
            (0..rounds).for_each(|round| work(round, &mut parts[0]));
        });
    });
    outcomes.into_iter().collect()
}

type Part<'a, T> = Vec<Piece<'a, T>>;
type Work<'a, 'b, T> = &'b (dyn Fn(usize, &mut Part<'a, T>) + Sync);

fn simulate<T: Real>(
    plan: &Plan,
    inputs: &Inputs<Host>,
    index: usize,
    trial: Trial<T>,
    parts: usize,
    schedule: impl for<'a> FnOnce(Vec<Part<'a, T>>, usize, Work<'a, '_, T>),
) -> Result<()> {
    let pairs = inputs.integers.of::<u32>(index)?.as_chunks::<2>().0;
    let integer = |[low, high]: [u32; 2]| u64::from(high) << 32 | u64::from(low);
    let (steps, first_step) =
        ((pairs[STEPS_AT][0] as i32).max(0) as usize, integer(pairs[CLOCK_AT]));

    let (layouts, columns) =
        (plan.populations.iter().flat_map(Population::timed), inputs.columns.of(index)?);
    let recordings = iter::zip(layouts, iter::zip(&pairs[STARTS_AT..], &inputs.timed))
        .map(|(&layout, (&start, values))| {
            Ok(Recording { layout, start: integer(start), values: values.of(index)?, columns })
        })
        .collect::<Result<Vec<_>>>()?;
    let schedules = (inputs.schedules.iter())
        .map(|own| {
            own.as_ref()
                .map(|[steps, ids]| Ok(Schedule { steps: steps.of(index)?, ids: ids.of(index)? }))
                .transpose()
        })
        .collect::<Result<Vec<_>>>()?;
    let links = iter::zip(&plan.links, &inputs.matrices)
        .map(|(link, matrix)| Link::new(link, matrix, index))
        .collect::<Result<Vec<Link<T>>>>()?;
    let least = (pairs[LEAST_DELAY_AT][0] as usize).min(plan.least_delay[1]);
    let window = least.clamp(1, MOST_WINDOW);
    let activities: Vec<_> =
        plan.populations.iter().map(|x| Activity::new(x, trial.shown, window)).collect();
    let mut edges = trial.edges.into_iter();
    let rules = iter::zip(&plan.rules, &inputs.wirings)
        .map(|(rule, wiring)| {
            let variables = edges.by_ref().take(rule.variables).collect();
            Rule::new((plan, rule), wiring, index, variables, &activities)
        })
        .collect::<Result<Vec<_>>>()?;
    let (scalars, starts) =
        (inputs.scalars.of(index)?, boundaries(&work_of_blocks(plan, inputs), parts));
    let constants = [scalars, inputs.rows.of(index)?];
    let mut parts =
        cut(plan, &starts, [trial.variables, trial.pending], constants, &recordings, pairs)?;
    for Piece { population, neurons, visitors, .. } in parts.iter_mut().flatten() {
        for rule in rules.iter().filter(|rule| rule.plan.target.population == *population) {
            if !rule.plan.target.within(&neurons.range).is_empty() {
                visitors.push(Visitor::new(rule, &neurons.range, scalars, first_step)?);
            }
        }
    }

    let probes = || iter::zip(&plan.probes, &trial.records);
    let at = |done: usize| first_step.wrapping_add(done as u64);
    schedule(parts, steps.div_ceil(window) + 1, &|round, part| {
        let [earlier, done, later] =
            [round.saturating_sub(1), round, round + 1].map(|k| steps.min(k * window));
        // Rules have windows of one step.
        let last = Moment { step: at(done).wrapping_sub(1), now: done };
        for &mut Piece { population, ref mut neurons, ref mut fired, ref mut visitors } in part {
            let (activity, range) = (&activities[population], neurons.range.clone());
            vectorized_widely(
                #[inline(always)]
                || {
                    for step in (earlier..done).map(at) {
                        for link in links.iter().filter(|x| x.plan.target.population == population)
                        {
                            let sources = &activities[link.plan.source.population];
                            link.deliver(Delivery { step, sources, neurons, fired });
                        }
                        for visitor in &mut *visitors {
                            visitor.on_spikes(last, neurons);
                        }
                    }
                    neurons.start_window(at(done), later - done);
                },
            );
            if earlier < done && !visitors.is_empty() {
                let sample = Sample { population, neurons, range: range.clone(), first_step, done };
                probes().for_each(|(probe, record)| sample.note_edges(probe, record, &rules));
            }
            let tile =
                if window > 1 && schedules[population].is_none() { TILE } else { range.len() };
            for first in range.clone().step_by(tile) {
                let range = first..range.end.min(first + tile);
                for done in done..later {
                    if let Some(schedule) = schedules[population] {
                        let slot = at(done) as usize % neurons.rings[0].len();
                        schedule.add(at(done), &range, neurons.rings[0][slot]);
                    }
                    vectorized_widely(
                        #[inline(always)]
                        || {
                            for visitor in &mut *visitors {
                                visitor.on_step(last, neurons);
                            }
                            advance(neurons, range.clone(), activity, at(done));
                        },
                    );
                    let sample = Sample {
                        population,
                        neurons,
                        range: range.clone(),
                        first_step,
                        done: done + 1,
                    };
                    probes().for_each(|(probe, record)| {
                        sample.note_neurons(probe, record, activity, columns)
                    });
                }
            }
        }
    });
    Ok(())
}

/// For each block of neurons of each population, about how long its step takes.
fn work_of_blocks(plan: &Plan, inputs: &Inputs<Host>) -> Vec<usize> {
    let mut work: Vec<_> = plan.populations.iter().map(|x| vec![1; x.padded() / BLOCK]).collect();
    for (rule, wiring) in iter::zip(&plan.rules, &inputs.wirings) {
        let (targets, own) = (rule.target.neurons(), &mut work[rule.target.population]);
        let own = &mut own[targets.start / BLOCK..targets.end.div_ceil(BLOCK)];
        let visited = wiring.entries() * usize::from(rule.hooks[ON_STEP].is_some());
        let more = visited / own.len() / EDGES_FOR_A_BLOCK;
        own.iter_mut().for_each(|block| *block += more);
    }
    work.concat()
}

/// The first neuron of each part, and the end of the last, such that they have equal work.
fn boundaries(work: &[usize], parts: usize) -> Vec<usize> {
    let (total, mut done) = (work.iter().sum::<usize>(), 0);
    let ends: Vec<_> = (work.iter())
        .map(|own| {
            done += own;
            done
        })
        .collect();
    (0..=parts)
        .map(|part| ends.partition_point(|&end| end <= part * total / parts) * BLOCK)
        .collect()
}

fn cut<'a, T: Real>(
    plan: &'a Plan,
    boundaries: &[usize],
    [variables, pending]: [&'a mut [T]; 2],
    [scalars, rows]: [&'a [T]; 2],
    recordings: &'a [Recording<T>],
    integers: &[[u32; 2]],
) -> Result<Vec<Part<'a, T>>> {
    let (seed, [place, _]) = (integers[SEED_AT], integers[PLACE_AT]);
    let mut parts: Vec<_> = (1..boundaries.len()).map(|_| Vec::new()).collect();
    let (mut variables, mut pending, mut before) = (variables, pending, 0);
    for (index, population) in plan.populations.iter().enumerate() {
        let (padded, start) = (population.padded(), population.start);
        let arrays = |joined: &mut &'a mut [T], count| -> Vec<_> {
            (0..count).map(|_| front(joined, padded)).collect()
        };
        let mut own_variables = arrays(&mut variables, population.variables());
        let mut rings: Vec<_> = population.slots.iter().map(|&n| arrays(&mut pending, n)).collect();
        let edge = |part: usize| boundaries[part].saturating_sub(before).min(padded);
        for (k, part) in parts.iter_mut().enumerate().filter(|(k, _)| edge(*k) < edge(k + 1)) {
            let range = edge(k)..edge(k + 1);
            let fronts =
                |arrays: &mut Vec<_>| arrays.iter_mut().map(|x| front(x, range.len())).collect();
            let row = |k: usize| &rows[start.rows + k * padded..][range.clone()];
            let (zeros, mut recordings) = (Aligned([T::zero(); TILE]), &recordings[start.timed..]);
            let mut next = |count| recordings.split_off(..count).expect("each has a recording");
            let rows: Vec<_> = (0..population.rows()).map(row).collect();
            let (scalars, (program, counts)) =
                (&scalars[start.scalars..], population.program.compiled(rows.len())?);
            let neurons = Neurons {
                variables: fronts(&mut own_variables),
                rings: rings.iter_mut().map(fronts).collect(),
                events: counts.iter().map(|count| Events::new(count, scalars, &rows)).collect(),
                rows,
                layers: population.layers.iter().map(|layer| (next(layer.len()), zeros)).collect(),
                outputs: vec![zeros; population.program.outputs.len()],
                key: [seed[0], seed[1].wrapping_add(population.stream)],
                before: place as usize * population.size,
                interpreter: Interpreter::new(program, |k| bytes_of(&scalars[k])),
                range,
            };
            part.push(Piece {
                population: index,
                neurons,
                fired: Vec::new(),
                visitors: Vec::new(),
            });
        }
        before += padded;
    }
    Ok(parts)
}

fn front<'a, T>(values: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    values.split_off_mut(..count).expect("the lengths were checked against the plan")
}

#[inline(always)]
fn advance<T: Real>(
    neurons: &mut Neurons<T>,
    some: Range<usize>,
    activity: &Activity<T>,
    step: u64,
) {
    for first in some.clone().step_by(TILE) {
        let count = TILE.min(some.end - first);
        activity.spikes(step)[first / 64..][..count / 64].iter().step_by(4).for_each(prefetch);
        neurons.advance(step, first..first + count);
        let words = activity.spikes(step)[first / 64..].as_chunks::<{ BLOCK / 64 }>().0;
        let mut is_silent = true;
        for (words, spikes) in
            iter::zip(words, neurons.outputs[0].0[..count].as_chunks::<BLOCK>().0)
        {
            let has_any = cast_slice::<T, u32>(spikes).iter().fold(0, |any, bits| any | bits) != 0;
            is_silent &= !has_any;
            for (word, spikes) in iter::zip(words, spikes.as_chunks::<64>().0) {
                let bits = if has_any { mask_where(spikes, |spike| spike != T::zero()) } else { 0 };
                // Most words stay zero, and other cores can then keep their copies.
                if bits != u64::load(word) {
                    Relaxed::store(bits, word);
                }
            }
        }
        for (channel, Aligned(values)) in iter::zip(&activity.channels, &neurons.outputs[1..]) {
            if is_silent && channel.is_read_at_spikes {
                continue;
            }
            // SAFETY: the neurons are this thread's. Until the round's barrier, all threads read only
            // earlier steps, and the plan has been checked to have a slot more than they go back.
            unsafe { channel.write(step, first, &values[..count]) };
        }
    }
}
