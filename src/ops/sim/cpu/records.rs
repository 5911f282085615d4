//! Probes on the CPU.

use std::iter;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use super::activity::Activity;
use super::neurons::Neurons;
use super::rules::Rule;
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::sim::plan::{Kind, Probe};
use crate::real::Real;
use crate::xla::{Host, Output, Relaxed};

/// One trial's.
pub enum Record<'a, T: Real> {
    Words(&'a [AtomicU32]),
    Values(&'a [T::Cell]),
}

pub fn among<T>(values: &mut [T], trials: usize) -> impl Iterator<Item = &mut [T]> {
    let width = (values.len() / trials).max(1);
    values.chunks_mut(width).chain(iter::repeat_with(Default::default))
}

/// The record of each trial, cleared.
pub fn records<'a, T: Real>(
    probe: &Probe,
    array: Output<'a, Host>,
    trials: usize,
) -> Result<Vec<Record<'a, T>>> {
    fn cleared<'a, T: Element + Relaxed>(
        array: Output<'a, Host>,
        trials: usize,
    ) -> Result<impl Iterator<Item = &'a [T::Cell]>> {
        let values = array.into_slice::<T>()?;
        values.fill(T::default());
        Ok(among(values, trials).take(trials).map(T::share))
    }
    Ok(match probe {
        Probe::Neurons { kind: Kind::Counts, .. } => {
            cleared::<i32>(array, trials)?.map(Record::Words).collect()
        }
        Probe::Neurons { kind: Kind::Spikes, .. } => {
            cleared::<u32>(array, trials)?.map(Record::Words).collect()
        }
        _ => cleared::<T>(array, trials)?.map(Record::Values).collect(),
    })
}

/// A thread's neurons, when so many steps of a run are `done`.
pub struct Sample<'a, 'b, T> {
    pub population: usize,
    pub neurons: &'a Neurons<'b, T>,
    /// Those of them that are meant.
    pub range: Range<usize>,
    pub first_step: u64,
    pub done: usize,
}

impl<T: Real> Sample<'_, '_, T> {
    fn row<'a, Cell>(&self, every: u32, record: &'a [Cell], width: usize) -> Option<&'a [Cell]> {
        let passed = (self.first_step % u64::from(every)) as usize + self.done;
        let is_due = passed.is_multiple_of(every as usize) && width > 0;
        is_due.then(|| record.chunks_exact(width).nth(passed / every as usize - 1))?
    }

    /// Once the neurons have advanced.
    pub fn note_neurons(
        &self,
        probe: &Probe,
        record: &Record<T>,
        activity: &Activity<T>,
        columns: &[i32],
    ) {
        let &Probe::Neurons { selection, kind } = probe else { return };
        if selection.group.population != self.population {
            return;
        }
        let (mine, width) = (selection.group.within(&self.range), kind.width(selection));
        let step = self.first_step.wrapping_add(self.done as u64 - 1);
        let for_each_spike = |visit: &dyn Fn(usize)| {
            activity.for_each_spike(step, mine.clone(), |k| {
                selection.column(k, columns).into_iter().for_each(visit)
            });
        };
        match (kind, record) {
            (Kind::Counts, Record::Words(counts)) => {
                for_each_spike(&|k| Relaxed::store(u32::load(&counts[k]) + 1, &counts[k]));
            }
            (Kind::Spikes, Record::Words(words)) => {
                let Some(row) = self.row(1, words, width) else { return };
                for_each_spike(&|k| _ = row[k / 32].fetch_or(1 << (k % 32), Ordering::Relaxed));
            }
            (Kind::Trace { variable, every }, Record::Values(values)) => {
                let Some(row) = self.row(every, values, width) else { return };
                for neuron in mine {
                    if let Some(column) = selection.column(neuron, columns) {
                        self.neurons.variables[variable][neuron - self.neurons.range.start]
                            .store(&row[column]);
                    }
                }
            }
            _ => unreachable!("each probe has a record of its kind"),
        }
    }

    /// Once the step's spikes have reached their edges.
    pub fn note_edges(&self, probe: &Probe, record: &Record<T>, rules: &[Rule<T>]) {
        if let (&Probe::Edges { rule, variable, every }, Record::Values(values)) = (probe, record)
            && rules[rule].plan.target.population == self.population
            && let Some(row) = self.row(every, values, rules[rule].arrays.variables[0].len())
        {
            rules[rule].copy(variable, &self.range, row);
        }
    }
}
