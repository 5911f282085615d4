//! A population in a plan, and parts of one.

use std::ops::Range;

use serde::Deserialize;

use super::routine::Routine;
use crate::dtype::DType;
use crate::program::BLOCK;

const MAX_NEURONS: usize = 1 << 29;
pub const MAX_SLOTS: usize = 1 << 15;

#[derive(Deserialize)]
pub struct Population {
    pub size: usize,
    /// With a stream's number, what its Poisson draws add to the seed.
    pub stream: u32,
    /// Of each ring.
    pub slots: Vec<usize>,
    /// The timed inputs of a layer lie apart and in order, and make one input of the program.
    pub layers: Vec<Vec<Timed>>,
    /// The slots of each channel, which is what links see of the last steps.
    pub shown: Vec<usize>,
    /// The channels that are read only for neurons that have just fired.
    pub at_spikes: Vec<usize>,
    /// The channel by which fixed links multiply their weights, if any.
    pub sizes: Option<usize>,
    /// Whether a list of spikes adds 1 for each to its first ring.
    pub is_scheduled: bool,
    /// Its inputs are what arrives in each ring, the layers, and rows that never change. Its
    /// outputs are the spike and the channels.
    pub program: Routine,
    #[serde(skip)]
    pub start: Offsets,
}

/// Places in the joined arrays, and in the lists of rings, channels and timed inputs.
#[derive(Clone, Copy, Default)]
pub struct Offsets {
    pub scalars: usize,
    pub rows: usize,
    pub variables: usize,
    pub pending: usize,
    pub shown: usize,
    pub rings: usize,
    pub channels: usize,
    pub timed: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Group {
    pub population: usize,
    pub first: usize,
    pub count: usize,
}

/// Neurons that each have a column of an array.
#[derive(Clone, Copy, Deserialize)]
pub struct Selection {
    pub group: Group,
    pub size: usize,
    /// Unless all of the group have one in turn, where their columns are listed. -1 is none.
    pub columns: Option<usize>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Timed {
    pub targets: Selection,
    pub is_shared: bool,
    pub hold: u32,
}

impl Population {
    pub fn padded(&self) -> usize {
        self.size.next_multiple_of(BLOCK)
    }

    pub fn variables(&self) -> usize {
        self.program.updates.len()
    }

    pub fn rows(&self) -> usize {
        self.program.inputs.len() - self.slots.len() - self.layers.len()
    }

    pub fn timed(&self) -> impl Iterator<Item = &Timed> {
        self.layers.iter().flatten()
    }

    /// Where a ring starts among all that is pending.
    pub fn ring_start(&self, ring: usize) -> usize {
        self.start.pending + self.slots[..ring].iter().sum::<usize>() * self.padded()
    }

    /// Where a channel starts among all that is shown.
    pub fn channel_start(&self, channel: usize) -> usize {
        self.start.shown + self.shown[..channel].iter().sum::<usize>() * self.padded()
    }

    pub fn end(&self) -> Offsets {
        Offsets {
            scalars: self.start.scalars + self.program.scalars.len(),
            rows: self.start.rows + self.rows() * self.padded(),
            variables: self.start.variables + self.variables() * self.padded(),
            pending: self.ring_start(self.slots.len()),
            shown: self.channel_start(self.shown.len()),
            rings: self.start.rings + self.slots.len(),
            channels: self.start.channels + self.shown.len(),
            timed: self.start.timed + self.timed().count(),
        }
    }

    pub fn holds(&self, Group { first, count, .. }: Group) -> bool {
        count > 0 && first.saturating_add(count) <= self.size
    }

    pub fn is_sound(&self, real: DType) -> bool {
        let is_ring = |&slots: &usize| {
            (2..=MAX_SLOTS).contains(&slots)
                && slots.is_power_of_two()
                && slots * self.padded() <= u32::MAX as usize
        };
        let is_timed = |timed: &Timed| {
            self.holds(timed.targets.group) && timed.targets.is_sound() && timed.hold > 0
        };
        (1..=MAX_NEURONS).contains(&self.size)
            && self.program.has_only(real)
            && self.program.outputs.len() == 1 + self.shown.len()
            && self.program.inputs.len() >= self.slots.len() + self.layers.len()
            && self.slots.iter().chain(&self.shown).all(is_ring)
            && self.sizes.is_none_or(|channel| self.shown.get(channel) == Some(&2))
            && !(self.is_scheduled && self.slots.is_empty())
            && !self.layers.iter().any(Vec::is_empty)
            && self.timed().all(is_timed)
    }
}

impl Group {
    pub fn neurons(&self) -> Range<usize> {
        self.first..self.first + self.count
    }

    /// The neurons that it shares with a range of its population.
    pub fn within(&self, neurons: &Range<usize>) -> Range<usize> {
        self.first.max(neurons.start)..neurons.end.min(self.first + self.count)
    }
}

impl Selection {
    pub fn is_sound(&self) -> bool {
        (1..=self.group.count).contains(&self.size)
            && (self.columns.is_some() || self.size == self.group.count)
    }

    /// Of a neuron of its group. `columns` are those of all selections.
    #[inline(always)]
    pub fn column(&self, neuron: usize, columns: &[i32]) -> Option<usize> {
        let place = neuron - self.group.first;
        let column = self.columns.map_or(place, |first| columns[first + place] as usize);
        (column < self.size).then_some(column)
    }
}

impl Timed {
    pub fn width(&self) -> usize {
        if self.is_shared { 1 } else { self.targets.size }
    }
}
