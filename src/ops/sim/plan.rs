//! The structure of a network, which the handler takes as JSON from `jax_ops/_sim/packing.py`.
//!
//! Small arrays come joined by kind, population after population, and each is padded to whole
//! tiles of neurons. A ring is an array for each slot.

use std::ops::Range;

use serde::Deserialize;

use super::program::{Instruction, Program};
use crate::error::{Error, Result, ensure};

pub const TILE: usize = 256;
const MAX_NEURONS: usize = 1 << 29;
const MAX_SLOTS: usize = 1 << 15;

#[derive(Deserialize)]
pub struct Plan {
    pub populations: Vec<Population>,
    pub projections: Vec<Projection>,
    pub probes: Vec<Probe>,
}

#[derive(Deserialize)]
pub struct Population {
    pub size: usize,
    /// With an input's number, what its Poisson draws add to the seed.
    pub stream: u32,
    pub scalars: usize,
    pub rows: usize,
    /// Of each ring.
    pub slots: Vec<usize>,
    pub timed: Vec<Timed>,
    pub program: Program,
    #[serde(skip)]
    pub start: Offsets,
}

/// Places in the joined arrays, and in the lists of rings and of timed inputs.
#[derive(Clone, Copy, Default)]
pub struct Offsets {
    pub scalars: usize,
    pub rows: usize,
    pub variables: usize,
    pub pending: usize,
    pub rings: usize,
    pub timed: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Timed {
    pub first: usize,
    pub count: usize,
    pub is_shared: bool,
    pub hold: u32,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Group {
    pub population: usize,
    pub first: usize,
    pub count: usize,
}

#[derive(Deserialize)]
pub struct Projection {
    pub source: Group,
    pub target: Group,
    pub ring: usize,
    /// If it is plastic, its place among the changes of its source and of its target.
    pub changes: Option<[usize; 2]>,
}

#[derive(Deserialize)]
pub struct Probe {
    pub group: Group,
    pub kind: Kind,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Counts,
    Spikes,
    Trace { variable: usize, every: u32 },
}

impl Plan {
    pub fn read(text: &[u8]) -> Result<Self> {
        let mut plan: Self = serde_json::from_slice(text)
            .map_err(|error| Error::invalid(format!("the plan cannot be read: {error}")))?;
        ensure!(plan.is_sound(), "the plan refers to something that it does not have");
        let mut start = Offsets::default();
        for population in &mut plan.populations {
            population.start = start;
            start = population.end();
        }
        Ok(plan)
    }

    pub fn totals(&self) -> Offsets {
        self.populations.last().map(Population::end).unwrap_or_default()
    }

    fn is_sound(&self) -> bool {
        let of = |group: Group| {
            self.populations.get(group.population).filter(|p| p.holds(group.first, group.count))
        };
        let is_linked = |projection: &Projection| {
            let Some((source, target)) = of(projection.source).zip(of(projection.target)) else {
                return false;
            };
            projection.ring < target.slots.len()
                && projection.changes.is_none_or(|[pre, post]| {
                    pre < source.program.changes.len() && post < target.program.changes.len()
                })
        };
        let is_probed = |probe: &Probe| {
            of(probe.group).is_some_and(|population| match probe.kind {
                Kind::Trace { variable, every } => variable < population.variables() && every > 0,
                _ => true,
            })
        };
        !self.populations.is_empty()
            && self.populations.iter().all(Population::is_sound)
            && self.projections.iter().all(is_linked)
            && self.probes.iter().all(is_probed)
    }
}

impl Population {
    pub fn padded(&self) -> usize {
        self.size.next_multiple_of(TILE)
    }

    pub fn variables(&self) -> usize {
        self.program.updates.len()
    }

    /// Where a ring starts among all that is pending.
    pub fn ring_start(&self, ring: usize) -> usize {
        self.start.pending + self.slots[..ring].iter().sum::<usize>() * self.padded()
    }

    fn end(&self) -> Offsets {
        Offsets {
            scalars: self.start.scalars + self.scalars,
            rows: self.start.rows + self.rows * self.padded(),
            variables: self.start.variables + self.variables() * self.padded(),
            pending: self.ring_start(self.slots.len()),
            rings: self.start.rings + self.slots.len(),
            timed: self.start.timed + self.timed.len(),
        }
    }

    fn holds(&self, first: usize, count: usize) -> bool {
        count > 0 && first.saturating_add(count) <= self.size
    }

    fn is_sound(&self) -> bool {
        let instructions = &self.program.instructions;
        let is_defined = |(number, &instruction): (usize, &Instruction)| match instruction {
            Instruction::Variable(k) => k < self.variables(),
            Instruction::Scalar(k) => k < self.scalars,
            Instruction::Row(k) => k < self.rows,
            Instruction::Arrivals(k) => k < self.slots.len(),
            Instruction::Sample(k) => k < self.timed.len(),
            _ => instruction.operands().iter().all(|&operand| operand < number),
        };
        (1..=MAX_NEURONS).contains(&self.size)
            && self.scalars.max(self.rows) <= instructions.len()
            && self.slots.iter().all(|&slots| slots.is_power_of_two() && slots <= MAX_SLOTS)
            && self.timed.iter().all(|timed| self.holds(timed.first, timed.count) && timed.hold > 0)
            && instructions.iter().enumerate().all(is_defined)
            && self.program.results().all(|value| value < instructions.len())
    }
}

impl Timed {
    pub fn width(&self) -> usize {
        if self.is_shared { 1 } else { self.count }
    }
}

impl Group {
    /// The neurons that it shares with a range of its population.
    pub fn within(&self, neurons: &Range<usize>) -> Range<usize> {
        self.first.max(neurons.start)..neurons.end.min(self.first + self.count)
    }
}

impl Probe {
    /// Of a row of its record.
    pub fn width(&self) -> usize {
        match self.kind {
            Kind::Spikes => self.group.count.div_ceil(32),
            _ => self.group.count,
        }
    }
}
