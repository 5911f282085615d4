//! The loop over steps on the CPU.
//!
//! Each thread owns a range of the neurons. In a round it takes in the last step's spikes and then
//! advances its neurons, so threads meet once a step. Two sets of boards take turns.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{iter, ops::Range};

use super::arguments::{Arguments, INTEGERS, Inputs};
use super::interpreter::{At, Compiled, Interpreter, Neurons};
use super::links::{Board, Delivery, Link};
use super::plan::{Kind, Plan, Population, Probe, TILE};
use super::signals::Recording;
use crate::dtype::Element;
use crate::error::Result;
use crate::real::Real;
use crate::simd::{mask_where, vectorized_widely};
use crate::xla::{Host, Output, Pool, Relaxed};

/// With fewer, meeting the others costs a thread more than it saves.
const LEAST_TILES_FOR_A_THREAD: usize = 10;

enum Record<'a, T: Real> {
    Counts(&'a [AtomicU32]),
    Spikes(&'a [AtomicU32]),
    Trace { variable: usize, every: usize, values: &'a [T::Cell] },
}

/// One member's share of the outputs.
struct Member<'a, T: Real> {
    variables: &'a mut [T],
    pending: &'a mut [T],
    weights: Vec<&'a [T::Cell]>,
    records: Vec<Record<'a, T>>,
}

/// Some neurons of one population.
struct Piece<'a, T> {
    population: usize,
    neurons: Neurons<'a, T>,
    interpreter: Interpreter<'a, T>,
    fired: Vec<(usize, Range<usize>)>,
}

fn among<T>(values: &mut [T], members: usize) -> impl Iterator<Item = &mut [T]> {
    let width = (values.len() / members).max(1);
    values.chunks_mut(width).chain(iter::repeat_with(Default::default))
}

fn cleared<'a, T: Element + Relaxed>(
    record: Output<'a, Host>,
    members: usize,
) -> Result<impl Iterator<Item = &'a [T::Cell]>> {
    let values = record.into_slice::<T>()?;
    values.fill(T::default());
    Ok(among(values, members).map(T::share))
}

pub fn run<T: Real>(arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let Arguments { plan, members: count, inputs, variables, pending, weights, records, .. } =
        arguments;
    let arrays =
        among(variables.into_slice::<T>()?, count).zip(among(pending.into_slice()?, count));
    let member =
        |(variables, pending)| Member { variables, pending, weights: vec![], records: vec![] };
    let mut members: Vec<_> = arrays.take(count).map(member).collect();
    for array in weights {
        let shares = among(array.into_slice()?, count).map(T::share);
        iter::zip(&mut members, shares).for_each(|(member, share)| member.weights.push(share));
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
        iter::zip(&mut members, shares).for_each(|(member, share)| member.records.push(share));
    }

    let tiles: usize = plan.populations.iter().map(|population| population.padded() / TILE).sum();
    let parts = (tiles / LEAST_TILES_FOR_A_THREAD).clamp(1, pool.threads());
    let compile = |each: &Population| {
        Compiled::new(&each.program, [each.scalars, each.rows, each.slots.len()])
    };
    let programs: Vec<_> = plan.populations.iter().map(compile).collect();
    let mut members = members.into_iter().enumerate();
    if parts > count {
        return members.try_for_each(|(index, member)| {
            simulate(&plan, &programs, &inputs, index, member, parts, |parts, rounds, work| {
                pool.in_lockstep(parts, rounds, work);
            })
        });
    }
    let mut outcomes: Vec<_> = (0..count).map(|_| Ok(())).collect();
    pool.for_each(members.zip(&mut outcomes), |((index, member), outcome)| {
        *outcome =
            simulate(&plan, &programs, &inputs, index, member, 1, |mut parts, rounds, work| {
                (0..rounds).for_each(|round| work(round, &mut parts[0]));
            });
    });
    outcomes.into_iter().collect()
}

type Part<'a, T> = Vec<Piece<'a, T>>;
type Work<'a, 'b, T> = &'b (dyn Fn(usize, &mut Part<'a, T>) + Sync);

fn simulate<T: Real>(
    plan: &Plan,
    programs: &[Compiled<T>],
    inputs: &Inputs<Host>,
    index: usize,
    member: Member<T>,
    parts: usize,
    schedule: impl for<'a> FnOnce(Vec<Part<'a, T>>, usize, Work<'a, '_, T>),
) -> Result<()> {
    let (integers, starts) = inputs.integers.of::<i32>(index)?.split_at(INTEGERS);
    let [steps, elapsed] = [0, 1].map(|k| integers[k].max(0) as usize);
    let [first_step, seed @ ..] = [2, 3, 4].map(|k| integers[k] as u32);

    let layouts = plan.populations.iter().flat_map(|population| &population.timed);
    let recordings = iter::zip(layouts, iter::zip(starts, &inputs.timed))
        .map(|(&layout, (&start, values))| {
            Ok(Recording { layout, start, values: values.of(index)? })
        })
        .collect::<Result<Vec<_>>>()?;
    let mut plastic = member.weights.into_iter();
    let links = iter::zip(&plan.projections, &inputs.matrices)
        .map(|(projection, matrix)| Link::new(projection, matrix, index, &mut plastic))
        .collect::<Result<Vec<Link<T>>>>()?;
    let boards = [(); 2].map(|()| plan.populations.iter().map(Board::new).collect::<Vec<_>>());
    let constants = [inputs.scalars.of(index)?, inputs.rows.of(index)?];
    let parts = cut(
        plan,
        programs,
        parts,
        [member.variables, member.pending],
        constants,
        &recordings,
        seed,
    );

    schedule(parts, steps + 1, &|round, part| {
        let step = first_step.wrapping_add(round as u32);
        for piece in part {
            let (population, board) = (piece.population, &boards[round % 2][piece.population]);
            vectorized_widely(
                #[inline(always)]
                || {
                    for link in links.iter().filter(|link| link.target.population == population) {
                        link.deliver(Delivery {
                            step: step.wrapping_sub(1),
                            boards: &boards[(round + 1) % 2],
                            neurons: &mut piece.neurons,
                            fired: &mut piece.fired,
                        });
                    }
                    if round < steps {
                        advance(plan, piece, board, step);
                    }
                },
            );
            for (probe, record) in iter::zip(&plan.probes, &member.records) {
                if round < steps && probe.group.population == population {
                    note(probe, record, &piece.neurons, board, round, elapsed);
                }
            }
        }
    });
    Ok(())
}

/// Gives each part an equal number of tiles.
fn cut<'a, T: Real>(
    plan: &'a Plan,
    programs: &'a [Compiled<T>],
    count: usize,
    [variables, pending]: [&'a mut [T]; 2],
    [scalars, rows]: [&'a [T]; 2],
    recordings: &'a [Recording<T>],
    seed: [u32; 2],
) -> Vec<Part<'a, T>> {
    let tiles: usize = plan.populations.iter().map(|population| population.padded() / TILE).sum();
    let mut parts: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    let (mut variables, mut pending, mut before) = (variables, pending, 0);
    for (index, population) in plan.populations.iter().enumerate() {
        let (padded, start) = (population.padded(), population.start);
        let arrays = |joined: &mut &'a mut [T], count| -> Vec<_> {
            (0..count).map(|_| front(joined, padded)).collect()
        };
        let mut own_variables = arrays(&mut variables, population.variables());
        let mut rings: Vec<_> = population.slots.iter().map(|&n| arrays(&mut pending, n)).collect();
        let edge = |part: usize| (part * tiles / count * TILE).saturating_sub(before).min(padded);
        for (k, part) in parts.iter_mut().enumerate().filter(|(k, _)| edge(*k) < edge(k + 1)) {
            let range = edge(k)..edge(k + 1);
            let fronts =
                |arrays: &mut Vec<_>| arrays.iter_mut().map(|x| front(x, range.len())).collect();
            let row = |k: usize| &rows[start.rows + k * padded..][range.clone()];
            let neurons = Neurons {
                variables: fronts(&mut own_variables),
                rings: rings.iter_mut().map(fronts).collect(),
                rows: (0..population.rows).map(row).collect(),
                recordings: &recordings[start.timed..],
                key: [seed[0], seed[1].wrapping_add(population.stream)],
                range,
            };
            let scalars = &scalars[start.scalars..][..population.scalars];
            let interpreter = Interpreter::new(&programs[index], scalars);
            part.push(Piece { population: index, neurons, interpreter, fired: Vec::new() });
        }
        before += padded;
    }
    parts
}

fn front<'a, T>(values: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    values.split_off_mut(..count).expect("the lengths were checked against the plan")
}

#[inline(always)]
fn advance<T: Real>(plan: &Plan, piece: &mut Piece<T>, board: &Board<T>, step: u32) {
    let Piece { population, neurons, interpreter, .. } = piece;
    let program = &plan.populations[*population].program;
    for offset in (0..neurons.range.len()).step_by(TILE) {
        let (at, first) = (At { step, offset }, neurons.range.start + offset);
        interpreter.advance(neurons, at);
        let spikes = interpreter.result(program.spike).as_chunks::<64>().0;
        for (word, spikes) in iter::zip(&board.spikes[first / 64..], spikes) {
            let has_any = spikes.iter().fold(false, |any, &spike| any | (spike != T::zero()));
            let bits = if has_any { mask_where(spikes, |spike| spike != T::zero()) } else { 0 };
            // Most words stay zero, and other cores can then keep their copies.
            if bits != u64::load(word) {
                Relaxed::store(bits, word);
            }
        }
        for (cells, &change) in iter::zip(&board.changes, &program.changes) {
            let values = interpreter.result(change);
            iter::zip(&cells[first..], values).for_each(|(cell, value)| value.store(cell));
        }
    }
}

fn note<T: Real>(
    probe: &Probe,
    record: &Record<T>,
    neurons: &Neurons<T>,
    board: &Board<T>,
    round: usize,
    elapsed: usize,
) {
    let (mine, first, width) =
        (probe.group.within(&neurons.range), probe.group.first, probe.width());
    match *record {
        Record::Counts(counts) => board.for_each_spike(mine, |neuron| {
            Relaxed::store(u32::load(&counts[neuron - first]) + 1, &counts[neuron - first]);
        }),
        Record::Spikes(words) => {
            let Some(row) = words.chunks_exact(width).nth(round) else { return };
            board.for_each_spike(mine, |neuron| {
                row[(neuron - first) / 32]
                    .fetch_or(1 << ((neuron - first) % 32), Ordering::Relaxed);
            });
        }
        Record::Trace { variable, every, values } => {
            let passed = elapsed % every + round + 1;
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
