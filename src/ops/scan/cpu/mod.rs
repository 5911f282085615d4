//! A task takes some elements, or some whole samples, through all steps. Tasks never meet.

mod panels;
mod rings;
mod task;

use std::iter;
use std::sync::{Mutex, PoisonError};

use bytemuck::cast_slice;

use self::panels::{Panels, Products, SAMPLES};
use self::rings::{Matrix, Rings};
use self::task::{Exchange, Task};
use super::arguments::Arguments;
use super::wiring::Kind;
use crate::cuda::layout::sparse_scan::{CPU_LANES, CPU_ROWS_FROM};
use crate::dtype::with_type;
use crate::error::Result;
use crate::program::BLOCK;
use crate::program::cpu::{Counter, Interpreter};
use crate::real::Real;
use crate::xla::{Host, Input, Pool, tiles};

/// A task's part of each row, which is long enough for the prefetcher.
const TASK_ELEMENTS: usize = 8 * BLOCK;

pub fn run(tier: usize, arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let real = arguments.recurrence.real;
    with_type!(real, T in [f32, f64] => match arguments.recurrence.wiring.rings.is_empty() {
        true => dense::<T, { 64 / size_of::<T>() }>(tier, arguments, pool),
        false => sparse::<T>(tier, arguments, pool),
    })
}

/// Equal shares for the threads, of at most so many.
fn share(samples: usize, most: usize, pool: &Pool) -> usize {
    samples.div_ceil(samples.div_ceil(most).next_multiple_of(pool.threads()))
}

/// With any number of matrices. `N` values of `T` fill a cache line.
fn dense<T: Real, const N: usize>(
    tier: usize,
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()> {
    let Arguments { elements, width, .. } = arguments;
    let panels =
        |arrays: &Vec<Input<Host>>| Ok(Panels::<T, N>::new(arrays[0].slice()?, width, pool));
    let matrices = arguments.matrices.iter().map(panels).collect::<Result<Vec<_>>>()?;
    let size = match matrices.is_empty() {
        true => elements.div_ceil(pool.threads()).next_multiple_of(BLOCK).min(TASK_ELEMENTS),
        // Enough samples to repay reading the weights.
        false => width * share(elements / width, (4 * SAMPLES).max(TASK_ELEMENTS / width), pool),
    };
    let jobs = vec![(); elements.div_ceil(size)];
    in_tasks(tier, arguments, size, jobs, pool, |(), _, run| run(&mut Products::new(&matrices)))
}

fn sparse<T: Real>(tier: usize, mut arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let Arguments { elements, width, pooled, .. } = arguments;
    let (recurrence, all) = (arguments.recurrence.clone(), elements / width);
    let entries: usize = arguments.matrices.iter().filter_map(|x| Some(x.get(1)?.len())).sum();
    let (wiring, is_large) = (&recurrence.wiring, entries >= CPU_ROWS_FROM);
    let samples =
        if wiring.is_reversed && is_large { CPU_LANES } else { share(all, CPU_LANES, pool) };
    let samples = samples.next_multiple_of(pooled);
    // Several for each thread that has no task, since rows differ in length.
    let parts =
        if is_large && all.div_ceil(samples) < pool.threads() { 4 * pool.threads() } else { 1 };
    let mut matrices = Vec::new();
    for arrays in &arguments.matrices {
        let mut matrix =
            Matrix { slots: arrays[0].slice()?, weights: &[], places: &[], indptr: &[] };
        if let [_, weights, places, indptr] = &arrays[..] {
            (matrix.weights, matrix.indptr) = (weights.slice::<T>()?, indptr.slice()?);
            matrix.places = cast_slice(places.slice::<i32>()?);
        }
        matrices.push(matrix);
    }
    let first = arguments.first_rings.iter().map(Input::slice).collect::<Result<Vec<&[T]>>>()?;

    // For each task, its part of the last rings, and of each transfer's gradients.
    let mut jobs = vec![(); all.div_ceil(samples)]
        .into_iter()
        .map(|()| (Vec::new(), Vec::new()))
        .collect::<Vec<_>>();
    for last in arguments.last_rings.drain(..) {
        let size = last.len() / all * samples;
        iter::zip(&mut jobs, last.into_slice::<T>()?.chunks_mut(size))
            .for_each(|(job, part)| job.0.push(part));
    }
    let mut gradients = arguments.gradients.drain(..);
    for (transfer, matrix) in iter::zip(&wiring.transfers, &matrices) {
        let own = (transfer.kind == Kind::Learn).then(|| gradients.next()).flatten();
        let own = own.map_or(Ok(&mut [][..]), |x| x.into_slice::<T>())?;
        let mut parts = own.chunks_mut((samples / pooled * matrix.places.len()).max(1));
        jobs.iter_mut().for_each(|job| job.1.push(parts.next().unwrap_or_default()));
    }
    drop(gradients);
    in_tasks(tier, arguments, samples * width, jobs, pool, |(last, gradients), task, run| {
        let count = samples.min(all - task * samples);
        let first =
            first.iter().map(|x| &x[x.len() / all * task * samples..][..x.len() / all * count]);
        macro_rules! with_lanes {
            ($lanes:expr) => {{
                let sizes = [count, width, pooled];
                let mut rings = Rings::<T, { $lanes }>::new(
                    wiring,
                    &matrices,
                    sizes,
                    (pool, parts),
                    first,
                    gradients,
                );
                run(&mut rings);
                rings.finish(last)
            }};
        }
        match if wiring.is_reversed { count } else { 1 } {
            1 => with_lanes!(1),
            2..=4 => with_lanes!(4),
            5..=8 => with_lanes!(8),
            _ => with_lanes!(CPU_LANES),
        }
    })
}

/// Tasks have `size` elements. `around` gets a task's job, its number, and a function that runs it.
fn in_tasks<Job: Send>(
    tier: usize,
    arguments: Arguments<Host>,
    size: usize,
    jobs: Vec<Job>,
    pool: &Pool,
    around: impl Fn(Job, usize, &mut dyn FnMut(&mut dyn Exchange)) + Sync,
) -> Result<()> {
    let Arguments { recurrence, steps, elements, key, scalars, inputs, state, results, .. } =
        arguments;
    let (compiled, key) = (recurrence.compiled(tier)?, key.slice::<u32>()?.as_chunks().0[0]);
    let scalars = scalars.iter().map(Input::raw).collect::<Result<Vec<_>>>()?;
    let inputs = inputs
        .iter()
        .chain(&state)
        .map(|x| Ok((x.raw()?, x.dtype().size())))
        .collect::<Result<Vec<_>>>()?;
    let mut tasks = Vec::from_iter(jobs.into_iter().map(|job| (job, Vec::new())));
    for result in results {
        let (bytes, rows) = (result.dtype().size(), result.len() / elements);
        let parts = tiles(result.into_raw()?, elements * bytes, [rows, size * bytes]);
        iter::zip(&mut tasks, parts).for_each(|(task, part)| task.1.push(part));
    }
    let idle = Mutex::new(Vec::new());
    let idle = || idle.lock().unwrap_or_else(PoisonError::into_inner);
    pool.for_each(tasks.into_iter().enumerate(), |(number, (job, mut results))| {
        let (first, count) = (number * size, size.min(elements - number * size));
        let spare = idle().pop_if(|task: &mut Task| task.count() == count);
        let mut task = spare.unwrap_or_else(|| {
            let interpreters = compiled.iter().map(|x| Interpreter::new(x, |k| scalars[k]));
            Task::new(&recurrence, interpreters, count)
        });
        let part = |k: usize, row: usize| {
            let (input, bytes) = inputs[k];
            if input.is_empty() {
                input
            } else {
                &input[(row * elements + first) * bytes..][..count * bytes]
            }
        };
        let start = Counter { key, step: 0, first };
        around(job, number, &mut |exchange| task.run(steps, start, exchange, part, &mut results));
        idle().push(task);
    });
    Ok(())
}
