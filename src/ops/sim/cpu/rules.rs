//! Finds the edges that each hook of a rule runs on. A thread has those of its own targets.

use std::ops::Range;

use super::activity::Activity;
use super::batch::{Arrays, Batch, Moment, View};
use super::entries::Entries;
use super::flight::Flight;
use super::neurons::Neurons;
use crate::error::Result;
use crate::ops::sim::arguments::Wiring;
use crate::ops::sim::plan::Plan;
use crate::ops::sim::rule::{self, ON_POST, ON_PRE, ON_STEP};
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
    flight: Flight<'a>,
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
            let hook = plan.hooks[kind].as_ref();
            hook.map(|hook| Batch::new(plan, hook, &rule.arrays, view, scalars)).transpose()
        };
        let mut flight = Flight::new(plan, &rule.by_source.entries);
        for age in (1..=plan.oldest()).rev() {
            let channel = &rule.arrays.sources[plan.spikes[0].expect("they wait")];
            let spikes = &channel.slot(first_step.wrapping_sub(age as u64))[plan.source.neurons()];
            for (row, _) in spikes.iter().enumerate().filter(|x| T::load(x.1) != T::zero()) {
                flight.add(row, first_step as u32, age);
            }
        }
        let (mine, batches) =
            (plan.target.within(neurons), [batch(ON_PRE)?, batch(ON_POST)?, batch(ON_STEP)?]);
        Ok(Self { rule, mine, batches, flight })
    }

    /// The hooks for the spikes of a step.
    #[inline(always)]
    pub fn on_spikes(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        if let Some(batch) = &self.batches[ON_POST] {
            let (columns, first) = (&self.rule.by_target.entries, self.rule.plan.target.first);
            let fetch = |target: usize| batch.prefetch(columns.of(target - first));
            self.rule.targets.for_each_spike(moment.step, self.mine.clone(), fetch);
        }
        self.on_pre(moment, neurons);
        if let Some(batch) = &mut self.batches[ON_POST] {
            self.rule.targets.for_each_spike(
                moment.step,
                self.mine.clone(),
                #[inline(always)]
                |target| batch.add_column(target, moment, neurons),
            );
            batch.run(moment, neurons);
        }
    }

    #[inline(always)]
    pub fn on_step(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        if let Some(batch) = &mut self.batches[ON_STEP] {
            for target in self.mine.clone() {
                batch.add_column(target, moment, neurons);
            }
            batch.run(moment, neurons);
        }
    }

    #[inline(always)]
    fn on_pre(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        let Some(batch) = &mut self.batches[ON_PRE] else { return };
        let (source, now) = (self.rule.plan.source, moment.step as u32);
        self.rule.sources.for_each_spike(moment.step, source.neurons(), |neuron| {
            batch.prefetch(self.flight.add(neuron - source.first, now, 0));
        });
        self.flight.arrive(
            now,
            #[inline(always)]
            |row, entries| batch.add_row(row, entries, &self.mine, moment, neurons),
        );
        batch.run(moment, neurons);
    }
}
