//! Rules as the GPU reads them.

use std::iter;

use bytemuck::{Pod, Zeroable};

use super::array::Array;
use crate::cuda::layout::engine::NONE;
use crate::cuda::{apply, twin};
use crate::error::{Error, Result};
use crate::ops::sim::arguments::{Arguments, Entries, Stack};
use crate::ops::sim::rule::Read;
use crate::xla::Device;

/// That share the entries of a spike. Half the threads of any block are a multiple of it.
const MOST_LANES: usize = 128;

#[apply(twin)]
#[derive(Pod, Zeroable)]
pub struct View {
    indptr: Array,
    others: Array,
    delays: Array,
    positions: Array,
    delay_step: u32,
    has_wide_delays: u32,
    has_positions: u32,
    lanes_log2: u32,
}

#[apply(twin)]
#[derive(Pod, Zeroable)]
pub struct Hook {
    routine: u32,
    ring: u32,
    first_operand: u32,
    first_scalar: u32,
    first_row: u32,
}

/// Pairs are for its sources and its targets.
#[apply(twin)]
#[derive(Pod, Zeroable)]
pub struct Rule {
    views: [View; 2],
    rows: Array,
    spikes: [Array; 2],
    pub lists_at: [u64; 2],
    hooks: [Hook; 3],
    firsts: [u32; 2],
    counts: [u32; 2],
    padded: [u32; 2],
    pub masks: [u32; 2],
    entries: u32,
    oldest: u32,
    longest_delay: u32,
    delay_groups: u32,
    waits: u32,
}

#[derive(Default)]
pub struct Rules {
    pub rules: Vec<Rule>,
    /// The array of each read and each write of each hook.
    pub operands: Vec<Array>,
    /// Of u32, in all lists of spikes.
    pub list_words: usize,
}

impl View {
    fn new((entries, positions): &(Entries<Device>, Stack<Device>)) -> Self {
        let length = entries.others.width.div_ceil(entries.indptr.width - 1);
        Self {
            indptr: Array::input(&entries.indptr),
            others: Array::input(&entries.others),
            delays: Array::input(&entries.delays),
            positions: Array::input(positions),
            delay_step: (entries.delays.width > 1).into(),
            has_wide_delays: (entries.delays.buffer.dtype().size() == 2).into(),
            has_positions: (positions.width > 0).into(),
            lanes_log2: length.next_power_of_two().min(MOST_LANES).ilog2(),
        }
    }
}

impl Rules {
    pub fn new(arguments: &Arguments<Device>, routines: &[[usize; 3]]) -> Result<Self> {
        let mut all = Self::default();
        for (index, routines) in routines.iter().enumerate() {
            all.add(arguments, index, routines)?;
        }
        Ok(all)
    }

    fn add(
        &mut self,
        arguments: &Arguments<Device>,
        index: usize,
        routines: &[usize; 3],
    ) -> Result<()> {
        let Arguments { plan, trials, inputs, shown, edges, .. } = arguments;
        let (rule, wiring) = (&plan.rules[index], &inputs.wirings[index]);
        let groups = [rule.source, rule.target];
        let ends = groups.map(|group| &plan.populations[group.population]);
        let channel = |end: usize, k: usize| {
            Array::output(shown, *trials).plus(ends[end].channel_start(k) * plan.real.size())
        };
        let operand = |read: Read| match read {
            Read::Edge(k) => Array::output(&edges[index][k], *trials),
            Read::Source(k) => channel(0, k),
            Read::Target(k) => channel(1, k),
            Read::Now => Array::default(),
        };
        let [Some(of_sources), Some(of_targets)] = rule.spikes else {
            return Err(Error::invalid("on a GPU, a rule needs the spikes of both ends"));
        };

        let mut hooks = [Hook { routine: NONE as u32, ..Hook::zeroed() }; 3];
        for ((to, hook), &routine) in iter::zip(iter::zip(&mut hooks, &rule.hooks), routines) {
            let Some(hook) = hook else { continue };
            *to = Hook {
                routine: routine as u32,
                ring: hook.ring.map_or(NONE, |ring| ends[1].start.rings + ring) as u32,
                first_operand: self.operands.len() as u32,
                first_scalar: hook.first_scalar as u32,
                first_row: hook.first_row as u32,
            };
            let writes = hook.writes.iter().map(|&k| Read::Edge(k));
            self.operands.extend(hook.reads.iter().copied().chain(writes).map(operand));
        }
        let slots = [rule.source_slots(ends[0]), 2];
        let lists_at = [0, 1].map(|end| {
            let start = self.list_words;
            self.list_words += slots[end] * (1 + groups[end].count);
            start as u64
        });
        self.rules.push(Rule {
            views: wiring.views.each_ref().map(View::new),
            rows: Array::input(&wiring.rows),
            spikes: [channel(0, of_sources), channel(1, of_targets)],
            lists_at,
            hooks,
            firsts: groups.map(|group| group.first as u32),
            counts: groups.map(|group| group.count as u32),
            padded: ends.map(|end| end.padded() as u32),
            masks: slots.map(|slots| slots as u32 - 1),
            entries: wiring.entries() as u32,
            oldest: rule.oldest() as u32,
            longest_delay: rule.longest_delay as u32,
            delay_groups: rule.delay_groups as u32,
            waits: rule.waits.into(),
        });
        Ok(())
    }
}
