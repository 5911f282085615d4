//! The loop over steps on the CPU.
//!
//! Each thread owns a range of the neurons. In a round it takes in the last step's spikes and then
//! advances its neurons, so there is one barrier a step. Two sets of activities alternate.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{iter, ops::Range};

use bytemuck::bytes_of;

use super::links::{Activity, Delivery, Link};
use super::neurons::Neurons;
use super::timed::Recording;
use crate::cuda::layout::engine::{CLOCK_AT, SEED_AT, STARTS_AT, STEPS_AT};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::sim::arguments::{Arguments, Inputs};
use crate::ops::sim::plan::{Kind, Plan, Population, Probe};
use crate::program::cpu::Interpreter;
use crate::program::{Aligned, BLOCK};
use crate::real::Real;
use crate::simd::{mask_where, vectorized_widely};
use crate::xla::{Host, Output, Pool, Relaxed};

/// With fewer, the barrier costs a thread more than it saves.
const LEAST_BLOCKS_FOR_A_THREAD: usize = 10;

enum Record<'a, T: Real> {
    Counts(&'a [AtomicU32]),
    Spikes(&'a [AtomicU32]),
    Trace { variable: usize, every: usize, values: &'a [T::Cell] },
}

/// One trial's share of the outputs.
struct Trial<'a, T: Real> {
    variables: &'a mut [T],
    pending: &'a mut [T],
    weights: Vec<&'a [T::Cell]>,
    records: Vec<Record<'a, T>>,
}

/// Some neurons of one population.
struct Piece<'a, T> {
    population: usize,
    neurons: Neurons<'a, T>,
    fired: Vec<(usize, Range<usize>)>,
}

fn among<T>(values: &mut [T], trials: usize) -> impl Iterator<Item = &mut [T]> {
    let width = (values.len() / trials).max(1);
    values.chunks_mut(width).chain(iter::repeat_with(Default::default))
}

fn cleared<'a, T: Element + Relaxed>(
    record: Output<'a, Host>,
    trials: usize,
) -> Result<impl Iterator<Item = &'a [T::Cell]>> {
    let values = record.into_slice::<T>()?;
    values.fill(T::default());
    Ok(among(values, trials).map(T::share))
}

pub fn run<T: Real>(arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let Arguments { plan, trials: count, inputs, variables, pending, weights, records, .. } =
        arguments;
    let arrays =
        among(variables.into_slice::<T>()?, count).zip(among(pending.into_slice()?, count));
    let trial =
        |(variables, pending)| Trial { variables, pending, weights: vec![], records: vec![] };
    let mut trials: Vec<_> = arrays.take(count).map(trial).collect();
    for array in weights {
        let shares = among(array.into_slice()?, count).map(T::share);
        iter::zip(&mut trials, shares).for_each(|(trial, share)| trial.weights.push(share));
    }
    for (probe, array) in iter::zip(&plan.probes, records) {
        let shares: Box<dyn Iterator<Item = Record<T>>> = match probe.kind {
            Kind::Counts => Box::new(cleared::<i32>(array, count)?.map(Record::Counts)),
            Kind::Spikes => Box::new(cleared::<u32>(array, count)?.map(Record::Spikes)),
            Kind::Trace { variable, every } => {
                Box::new(cleared::<T>(array, count)?.map(move |values| Record::Trace {
                    variable,
                    every: every as usize,
                    values,
                }))
            }
        };
        iter::zip(&mut trials, shares).for_each(|(trial, share)| trial.records.push(share));
    }

    let blocks: usize = plan.populations.iter().map(|population| population.padded() / BLOCK).sum();
    let parts = (blocks / LEAST_BLOCKS_FOR_A_THREAD).clamp(1, pool.threads());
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
    let (steps, first_step, seed) =
        ((pairs[STEPS_AT][0] as i32).max(0) as usize, integer(pairs[CLOCK_AT]), pairs[SEED_AT]);

    let layouts = plan.populations.iter().flat_map(Population::timed);
    let recordings = iter::zip(layouts, iter::zip(&pairs[STARTS_AT..], &inputs.timed))
        .map(|(&layout, (&start, values))| {
            Ok(Recording { layout, start: integer(start), values: values.of(index)? })
        })
        .collect::<Result<Vec<_>>>()?;
    let mut plastic = trial.weights.into_iter();
    let links = iter::zip(&plan.links, &inputs.matrices)
        .map(|(projection, matrix)| Link::new(projection, matrix, index, &mut plastic))
        .collect::<Result<Vec<Link<T>>>>()?;
    let activities =
        [(); 2].map(|()| plan.populations.iter().map(Activity::new).collect::<Vec<_>>());
    let constants = [inputs.scalars.of(index)?, inputs.rows.of(index)?];
    let parts = cut(plan, parts, [trial.variables, trial.pending], constants, &recordings, seed)?;

    schedule(parts, steps + 1, &|round, part| {
        let step = first_step.wrapping_add(round as u64);
        for piece in part {
            let (population, activity) =
                (piece.population, &activities[round % 2][piece.population]);
            vectorized_widely(
                #[inline(always)]
                || {
                    for link in links.iter().filter(|link| link.target.population == population) {
                        link.deliver(Delivery {
                            step: step.wrapping_sub(1),
                            activities: &activities[(round + 1) % 2],
                            neurons: &mut piece.neurons,
                            fired: &mut piece.fired,
                        });
                    }
                    if round < steps {
                        advance(&mut piece.neurons, activity, step);
                    }
                },
            );
            for (probe, record) in iter::zip(&plan.probes, &trial.records) {
                if round < steps && probe.group.population == population {
                    note(probe, record, &piece.neurons, activity, round, first_step);
                }
            }
        }
    });
    Ok(())
}

/// Gives each part an equal number of blocks.
fn cut<'a, T: Real>(
    plan: &'a Plan,
    count: usize,
    [variables, pending]: [&'a mut [T]; 2],
    [scalars, rows]: [&'a [T]; 2],
    recordings: &'a [Recording<T>],
    seed: [u32; 2],
) -> Result<Vec<Part<'a, T>>> {
    let blocks: usize = plan.populations.iter().map(|population| population.padded() / BLOCK).sum();
    let mut parts: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    let (mut variables, mut pending, mut before) = (variables, pending, 0);
    for (index, population) in plan.populations.iter().enumerate() {
        let (padded, start) = (population.padded(), population.start);
        let arrays = |joined: &mut &'a mut [T], count| -> Vec<_> {
            (0..count).map(|_| front(joined, padded)).collect()
        };
        let mut own_variables = arrays(&mut variables, population.variables());
        let mut rings: Vec<_> = population.slots.iter().map(|&n| arrays(&mut pending, n)).collect();
        let edge = |part: usize| (part * blocks / count * BLOCK).saturating_sub(before).min(padded);
        for (k, part) in parts.iter_mut().enumerate().filter(|(k, _)| edge(*k) < edge(k + 1)) {
            let range = edge(k)..edge(k + 1);
            let fronts =
                |arrays: &mut Vec<_>| arrays.iter_mut().map(|x| front(x, range.len())).collect();
            let row = |k: usize| &rows[start.rows + k * padded..][range.clone()];
            let (zeros, mut recordings) = (Aligned([T::zero(); BLOCK]), &recordings[start.timed..]);
            let mut next = |count| recordings.split_off(..count).expect("each has a recording");
            let neurons = Neurons {
                variables: fronts(&mut own_variables),
                rings: rings.iter_mut().map(fronts).collect(),
                rows: (0..population.rows()).map(row).collect(),
                layers: population.layers.iter().map(|layer| (next(layer.len()), zeros)).collect(),
                outputs: vec![zeros; population.program.outputs.len()],
                key: [seed[0], seed[1].wrapping_add(population.stream)],
                interpreter: Interpreter::new(population.compiled()?, |k| {
                    bytes_of(&scalars[start.scalars + k])
                }),
                range,
            };
            part.push(Piece { population: index, neurons, fired: Vec::new() });
        }
        before += padded;
    }
    Ok(parts)
}

fn front<'a, T>(values: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    values.split_off_mut(..count).expect("the lengths were checked against the plan")
}

#[inline(always)]
fn advance<T: Real>(neurons: &mut Neurons<T>, activity: &Activity<T>, step: u64) {
    for offset in (0..neurons.range.len()).step_by(BLOCK) {
        neurons.advance(step, offset);
        let (first, spikes) =
            (neurons.range.start + offset, neurons.outputs[0].0.as_chunks::<64>().0);
        for (word, spikes) in iter::zip(&activity.spikes[first / 64..], spikes) {
            let has_any = spikes.iter().fold(false, |any, &spike| any | (spike != T::zero()));
            let bits = if has_any { mask_where(spikes, |spike| spike != T::zero()) } else { 0 };
            // Most words stay zero, and other cores can then keep their copies.
            if bits != u64::load(word) {
                Relaxed::store(bits, word);
            }
        }
        for (cells, Aligned(values)) in iter::zip(&activity.changes, &neurons.outputs[1..]) {
            iter::zip(&cells[first..], values).for_each(|(cell, value)| value.store(cell));
        }
    }
}

fn note<T: Real>(
    probe: &Probe,
    record: &Record<T>,
    neurons: &Neurons<T>,
    activity: &Activity<T>,
    round: usize,
    first_step: u64,
) {
    let (mine, first, width) =
        (probe.group.within(&neurons.range), probe.group.first, probe.width());
    match *record {
        Record::Counts(counts) => activity.for_each_spike(mine, |neuron| {
            Relaxed::store(u32::load(&counts[neuron - first]) + 1, &counts[neuron - first]);
        }),
        Record::Spikes(words) => {
            let Some(row) = words.chunks_exact(width).nth(round) else { return };
            activity.for_each_spike(mine, |neuron| {
                row[(neuron - first) / 32]
                    .fetch_or(1 << ((neuron - first) % 32), Ordering::Relaxed);
            });
        }
        Record::Trace { variable, every, values } => {
            let passed = (first_step % every as u64) as usize + round + 1;
            if passed.is_multiple_of(every)
                && let Some(row) = values.chunks_exact(width).nth(passed / every - 1)
            {
                for neuron in mine {
                    let value = neurons.variables[variable][neuron - neurons.range.start];
                    value.store(&row[neuron - first]);
                }
            }
        }
    }
}
