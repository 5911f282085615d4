//! Finds the edges that each hook of a rule runs on. A thread has those of its own targets.

use std::collections::VecDeque;
use std::ops::Range;

use super::activity::Activity;
use super::batch::{Arrays, Batch, Moment, View};
use super::entries::Entries;
use super::neurons::Neurons;
use crate::error::Result;
use crate::ops::sim::arguments::Wiring;
use crate::ops::sim::plan::Plan;
use crate::ops::sim::rule::{self, ON_POST, ON_PRE, ON_STEP};
use crate::program::BLOCK;
use crate::real::Real;
use crate::xla::Host;

/// One trial's.
pub struct Rule<'a, T: Real> {
    pub plan: &'a rule::Rule,
    pub arrays: Arrays<'a, T>,
    by_source: View<'a>,
    by_target: View<'a>,
    sources: &'a Activity<'a, T>,
    targets: &'a Activity<'a, T>,
}

impl<'a, T: Real> Rule<'a, T> {
    pub fn new(
        (plan, rule): (&Plan, &'a rule::Rule),
        wiring: &Wiring<'a, Host>,
        trial: usize,
        variables: Vec<&'a [T::Cell]>,
        activities: &'a [Activity<'a, T>],
    ) -> Result<Self> {
        let view = |k: usize| -> Result<_> {
            let (entries, positions) = &wiring.views[k];
            Ok(View { entries: Entries::new(entries, trial)?, positions: positions.of(trial)? })
        };
        let [sources, targets] = [rule.source, rule.target].map(|end| &activities[end.population]);
        let population = &plan.populations[rule.source.population];
        let arrays = Arrays {
            variables,
            rows: wiring.rows.of(trial)?,
            sources: &sources.channels,
            targets: &targets.channels,
            slots: rule.source_slots(population),
            padded: population.padded(),
        };
        Ok(Self { plan: rule, arrays, by_source: view(0)?, by_target: view(1)?, sources, targets })
    }

    /// Copies a variable on the edges of some neurons of the target's population.
    pub fn copy(&self, variable: usize, neurons: &Range<usize>, to: &[T::Cell]) {
        let (View { entries, positions }, group) = (&self.by_target, self.plan.target);
        for place in group.within(neurons).flat_map(|target| entries.of(target - group.first)) {
            let position = positions.get(place).map_or(place, |&x| x as usize);
            if let Some((from, to)) =
                self.arrays.variables[variable].get(position).zip(to.get(position))
            {
                T::load(from).store(to);
            }
        }
    }
}

/// A thread's work on a rule.
pub struct Visitor<'a, T: Real> {
    rule: &'a Rule<'a, T>,
    mine: Range<usize>,
    batches: [Option<Batch<'a, T>>; 3],
    /// Spikes that have edges yet to reach, oldest first: the low bits of their steps, and their rows.
    flight: VecDeque<(u32, u32)>,
    /// The age at which a spike reaches its last edge.
    last_age: usize,
    /// Scratch for the rows of the spikes that reach an edge, and those edges.
    arriving: Vec<(u32, Range<usize>)>,
}

impl<'a, T: Real> Visitor<'a, T> {
    pub fn new(
        rule: &'a Rule<'a, T>,
        neurons: &Range<usize>,
        scalars: &[T],
        first_step: u64,
    ) -> Result<Self> {
        let plan = rule.plan;
        let batch = |kind: usize| {
            let view = if kind == ON_PRE { &rule.by_source } else { &rule.by_target };
            let is_delayed = kind == ON_PRE && !plan.waits;
            let hook = plan.hooks[kind].as_ref();
            hook.map(|hook| Batch::new((plan, hook), &rule.arrays, view, scalars, is_delayed))
                .transpose()
        };
        let last_age = match rule.by_source.entries.delays.shared() {
            _ if plan.delay_groups > 1 => plan.oldest(),
            Some(delay) if delay.wrapping_sub(1) <= plan.oldest() => delay - 1,
            _ => 0,
        };
        let mut flight = VecDeque::new();
        for step in (1..=last_age as u64).rev().map(|age| first_step.wrapping_sub(age)) {
            let spikes = rule.arrays.sources[plan.spikes[0].expect("they wait")].slot(step);
            let rows = spikes[plan.source.neurons()].iter().enumerate();
            let fired = rows.filter(|(_, spike)| T::load(spike) != T::zero());
            flight.extend(fired.map(|(row, _)| (step as u32, row as u32)));
        }
        let (mine, batches) =
            (plan.target.within(neurons), [batch(ON_PRE)?, batch(ON_POST)?, batch(ON_STEP)?]);
        Ok(Self { rule, mine, batches, flight, last_age, arriving: Vec::new() })
    }

    /// The hooks for the spikes of a step.
    #[inline(always)]
    pub fn on_spikes(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        self.on_pre(moment, neurons);
        if let Some(batch) = &mut self.batches[ON_POST] {
            self.rule.targets.for_each_spike(
                moment.step,
                self.mine.clone(),
                #[inline(always)]
                |target| add_column(self.rule, batch, target, moment, neurons),
            );
            batch.run(moment, neurons);
        }
    }

    #[inline(always)]
    pub fn on_step(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        if let Some(batch) = &mut self.batches[ON_STEP] {
            for target in self.mine.clone() {
                add_column(self.rule, batch, target, moment, neurons);
            }
            batch.run(moment, neurons);
        }
    }

    #[inline(always)]
    fn on_pre(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        let Some(batch) = &mut self.batches[ON_PRE] else { return };
        let (&rule::Rule { source, target, delay_groups, .. }, now) =
            (self.rule.plan, moment.step as u32);
        self.rule.sources.for_each_spike(moment.step, source.neurons(), |neuron| {
            self.flight.push_back((now, (neuron - source.first) as u32));
        });
        let (view, age) =
            (&self.rule.by_source.entries, |step: u32| now.wrapping_sub(step) as usize);
        let landing = self.flight.partition_point(|&(step, _)| age(step) >= self.last_age);
        let due = if delay_groups > 1 { self.flight.len() } else { landing };
        self.arriving.resize(due.max(self.arriving.len()), (0, 0..0));
        let mut count = 0;
        for &(step, row) in self.flight.range(..due) {
            // Most reach no edge in this step, and a branch on that would be unpredictable.
            let entries = view.of(row as usize * delay_groups + age(step).min(delay_groups - 1));
            let is_reached = !entries.is_empty();
            self.arriving[count] = (row, entries);
            count += usize::from(is_reached);
        }
        self.flight.drain(..landing);

        let columns = self.mine.start - target.first..self.mine.end - target.first;
        for (row, entries) in &self.arriving[..count] {
            for first in entries.clone().step_by(BLOCK / 4) {
                let some = first..entries.end.min(first + BLOCK / 4);
                batch.make_room(some.len(), moment, neurons);
                view.for_each_among(
                    some,
                    &columns,
                    target.count,
                    #[inline(always)]
                    |entry, place| {
                        batch.push(entry, source.first + *row as usize, self.mine.start + place)
                    },
                );
            }
        }
        batch.run(moment, neurons);
    }
}

#[inline(always)]
fn add_column<T: Real>(
    rule: &Rule<T>,
    batch: &mut Batch<T>,
    target: usize,
    moment: Moment,
    neurons: &mut Neurons<T>,
) {
    let view = &rule.by_target.entries;
    let mut entries = view.of(target - rule.plan.target.first);
    while !entries.is_empty() {
        batch.make_room(1, moment, neurons);
        entries.start += batch.extend(entries.start, &view.others[entries.clone()], target);
    }
}
