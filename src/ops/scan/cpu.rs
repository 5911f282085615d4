//! A task takes some elements, or some whole samples, through all steps. Tasks never meet.

use std::iter;
use std::sync::{Mutex, PoisonError};

use super::arguments::Arguments;
use super::panels::{Panels, SAMPLES};
use super::task::Task;
use crate::error::Result;
use crate::program::BLOCK;
use crate::program::cpu::{Counter, Interpreter};
use crate::real::Real;
use crate::xla::{Host, Input, Pool, tiles};

/// A task's part of each row, which is long enough for the prefetcher.
const TASK_ELEMENTS: usize = 8 * BLOCK;

/// `N` values of `T` fill a cache line.
pub fn run<T: Real, const N: usize>(
    arguments: Arguments<Host>,
    tier: usize,
    pool: &Pool,
) -> Result<()> {
    let Arguments {
        recurrence,
        steps,
        elements,
        width,
        key,
        scalars,
        inputs,
        state,
        matrices,
        results,
        ..
    } = arguments;
    let (compiled, key) = (recurrence.compiled(tier)?, key.slice::<u32>()?.as_chunks().0[0]);
    let scalars = scalars.iter().map(Input::raw).collect::<Result<Vec<_>>>()?;
    let inputs = inputs
        .iter()
        .chain(&state)
        .map(|x| Ok((x.raw()?, x.dtype().size())))
        .collect::<Result<Vec<_>>>()?;
    let panels = |matrix: &Input<Host>| Ok(Panels::<T, N>::new(matrix.slice()?, width, pool));
    let matrices = matrices.iter().map(panels).collect::<Result<Vec<_>>>()?;

    let size = match matrices.is_empty() {
        true => elements.div_ceil(pool.threads()).next_multiple_of(BLOCK).min(TASK_ELEMENTS),
        false => {
            // Equal shares for the threads, with enough samples in each to repay reading weights.
            let (samples, most) = (elements / width, (4 * SAMPLES).max(TASK_ELEMENTS / width));
            width * samples.div_ceil(samples.div_ceil(most).next_multiple_of(pool.threads()))
        }
    };
    let mut tasks = Vec::from_iter((0..elements.div_ceil(size)).map(|_| Vec::new()));
    for result in results {
        let (bytes, rows) = (result.dtype().size(), result.len() / elements);
        let parts = tiles(result.into_raw()?, elements * bytes, [rows, size * bytes]);
        iter::zip(&mut tasks, parts).for_each(|(task, part)| task.push(part));
    }
    let idle = Mutex::new(Vec::new());
    let idle = || idle.lock().unwrap_or_else(PoisonError::into_inner);
    pool.for_each(tasks.into_iter().enumerate(), |(task, results)| {
        let (first, count) = (task * size, size.min(elements - task * size));
        let spare = idle().pop_if(|task: &mut Task| task.count() == count);
        let mut task = spare.unwrap_or_else(|| {
            let interpreters = compiled.iter().map(|x| Interpreter::new(x, |k| scalars[k]));
            Task::new(&recurrence, interpreters, count)
        });
        let part = |k: usize, row: usize| {
            let (input, bytes) = inputs[k];
            &input[(row * elements + first) * bytes..][..count * bytes]
        };
        task.run(steps, Counter { key, step: 0, first }, &matrices, part, results);
        idle().push(task);
    });
    Ok(())
}
