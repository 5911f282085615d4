//! A projection whose edges run programs.
//!
//! At the end of a step, the edges that a spike reaches run the first hook, and then those whose
//! target has fired run the second. All run the third at the start of the next step, and see the
//! neurons as the other two did.

use serde::Deserialize;

use super::population::{Group, MAX_SLOTS, Population};
use super::routine::Routine;
use crate::dtype::DType;

pub const ON_PRE: usize = 0;
pub const ON_POST: usize = 1;
pub const ON_STEP: usize = 2;

#[derive(Deserialize)]
pub struct Rule {
    pub source: Group,
    pub target: Group,
    /// On each edge.
    pub variables: usize,
    /// The channels with the spikes of its sources and its targets. A CPU needs only the first, and
    /// only if spikes wait for more than a step.
    pub spikes: [Option<usize>; 2],
    /// Whether an edge sees its source as it was `delay - 1` steps ago, and delivers for the next
    /// step. If not, it sees the present, and what the first hook delivers takes the delay.
    pub waits: bool,
    /// In steps. An entry whose delay is longer, or 0, sees NaN and sends it, as if it were 1.
    pub longest_delay: usize,
    /// How many groups each source has in its view: one, or one for each delay.
    pub delay_groups: usize,
    pub hooks: [Option<Hook>; 3],
}

#[derive(Deserialize)]
pub struct Hook {
    /// Its inputs are the reads, and rows that never change. Its outputs are the writes, and what
    /// it delivers to the ring.
    pub program: Routine,
    pub reads: Vec<Read>,
    pub writes: Vec<usize>,
    pub ring: Option<usize>,
    /// Its places among all scalars, and among the rows of its rule.
    #[serde(skip)]
    pub first_scalar: usize,
    #[serde(skip)]
    pub first_row: usize,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Read {
    Edge(usize),
    /// A channel.
    Source(usize),
    Target(usize),
    /// The steps of this run so far, as the bits of an integer.
    Now,
}

impl Hook {
    pub fn rows(&self) -> usize {
        self.program.inputs.len() - self.reads.len()
    }
}

impl Rule {
    pub fn rows(&self) -> usize {
        self.hooks.iter().flatten().map(Hook::rows).sum()
    }

    /// The most steps since a spike that reaches an edge was fired.
    pub fn oldest(&self) -> usize {
        if self.waits { self.longest_delay - 1 } else { 0 }
    }

    /// Whether a spike's edges can run as soon as its source has advanced.
    pub fn is_local(&self) -> bool {
        let [Some(on_pre), None, None] = &self.hooks else { return false };
        self.oldest() == 0 && !on_pre.reads.iter().any(|read| matches!(read, Read::Target(_)))
    }

    /// Of each channel that it reads of its sources.
    pub fn source_slots(&self, source: &Population) -> usize {
        self.spikes[0].map_or(2, |channel| source.shown[channel])
    }

    pub fn is_sound(&self, source: &Population, target: &Population, real: DType) -> bool {
        if self.spikes[0].is_some_and(|channel| channel >= source.shown.len()) {
            return false;
        }
        let slots = self.source_slots(source);
        let is_read = |read: Read| match read {
            Read::Edge(variable) => variable < self.variables,
            Read::Source(channel) => source.shown.get(channel) == Some(&slots),
            Read::Target(channel) => target.shown.get(channel) == Some(&2),
            Read::Now => true,
        };
        let is_hook = |(kind, hook): (usize, &Option<Hook>)| {
            let Some(Hook { program, reads, writes, ring, .. }) = hook else { return true };
            let delay = if kind == ON_PRE && !self.waits { self.longest_delay } else { 1 };
            program.has_only(real)
                && program.updates.is_empty()
                && !program.draws()
                && program.inputs.len() >= reads.len()
                && program.outputs.len() == writes.len() + usize::from(ring.is_some())
                && reads.iter().copied().all(is_read)
                && writes.iter().all(|&variable| variable < self.variables)
                && ring.is_none_or(|k| kind != ON_POST && target.slots.get(k) > Some(&delay))
        };
        (1..MAX_SLOTS).contains(&self.longest_delay)
            && self.variables > 0
            && self.oldest() + 1 < slots
            && [1, self.oldest() + 1].contains(&self.delay_groups)
            && self.spikes[1].is_none_or(|channel| is_read(Read::Target(channel)))
            && self.hooks.iter().enumerate().all(is_hook)
    }
}
