//! The structure of a network, which the handler takes as JSON from `jax_ops/_sim/packing.py`.
//!
//! Small arrays come joined by kind, population after population, and each is padded to whole
//! blocks of neurons. A ring is an array for each slot.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use once_cell::sync::OnceCell;
use serde::Deserialize;

use crate::cache::Cache;
use crate::cuda::Generated;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::program::cpu::{Compiled, Vectors};
use crate::program::{BLOCK, Program};

const MOST_KEPT_PLANS: usize = 256;
const MAX_NEURONS: usize = 1 << 29;
const MAX_SLOTS: usize = 1 << 15;

#[derive(Deserialize)]
pub struct Plan {
    pub real: DType,
    pub populations: Vec<Population>,
    pub links: Vec<Link>,
    pub probes: Vec<Probe>,
    /// The CUDA text of the programs, and the number of each population's routine in it.
    #[serde(skip)]
    pub generated: OnceCell<(Generated, Vec<usize>)>,
}

#[derive(Deserialize)]
pub struct Population {
    pub size: usize,
    /// With a stream's number, what its Poisson draws add to the seed.
    pub stream: u32,
    /// Of each ring.
    pub slots: Vec<usize>,
    /// The timed inputs of a layer lie apart and in order, and make one input of the program.
    pub layers: Vec<Vec<Timed>>,
    /// Its inputs are what arrives in each ring, the layers, and rows that never change. Its
    /// outputs are the spike and, for each end of a plastic projection, what a spike at the other
    /// end adds to a weight.
    pub program: Program,
    #[serde(skip)]
    compiled: OnceCell<Compiled>,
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
pub struct Link {
    pub source: Group,
    pub target: Group,
    pub ring: usize,
    /// In steps. An entry whose delay is longer, or 0, sends NaN for the next step.
    pub longest_delay: usize,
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
    /// Each text is parsed, and its programs are compiled, once.
    pub fn read(text: &[u8]) -> Result<Arc<Self>> {
        static PLANS: LazyLock<Cache<Vec<u8>, Arc<Plan>>> =
            LazyLock::new(|| Cache::new(MOST_KEPT_PLANS));
        PLANS.get(text, || Self::parse(text).map(Arc::new))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let mut plan: Self = serde_json::from_slice(text)
            .map_err(|error| Error::invalid(format!("the plan cannot be read: {error}")))?;
        plan.populations.iter().try_for_each(|population| population.program.check())?;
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
        let is_linked = |projection: &Link| {
            let Some((source, target)) = of(projection.source).zip(of(projection.target)) else {
                return false;
            };
            target
                .slots
                .get(projection.ring)
                .is_some_and(|&slots| (1..slots).contains(&projection.longest_delay))
                && projection
                    .changes
                    .is_none_or(|[pre, post]| pre < source.changes() && post < target.changes())
        };
        let is_probed = |probe: &Probe| {
            of(probe.group).is_some_and(|population| match probe.kind {
                Kind::Trace { variable, every } => variable < population.variables() && every > 0,
                _ => true,
            })
        };
        !self.populations.is_empty()
            && self.populations.iter().all(|population| population.is_sound(self.real))
            && self.links.iter().all(is_linked)
            && self.probes.iter().all(is_probed)
    }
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

    pub fn changes(&self) -> usize {
        self.program.outputs.len() - 1
    }

    pub fn timed(&self) -> impl Iterator<Item = &Timed> {
        self.layers.iter().flatten()
    }

    pub fn compiled(&self) -> Result<&Compiled> {
        self.compiled.get_or_try_init(|| Compiled::new(&self.program, Vectors::widest()))
    }

    /// Where a ring starts among all that is pending.
    pub fn ring_start(&self, ring: usize) -> usize {
        self.start.pending + self.slots[..ring].iter().sum::<usize>() * self.padded()
    }

    fn end(&self) -> Offsets {
        Offsets {
            scalars: self.start.scalars + self.program.scalars.len(),
            rows: self.start.rows + self.rows() * self.padded(),
            variables: self.start.variables + self.variables() * self.padded(),
            pending: self.ring_start(self.slots.len()),
            rings: self.start.rings + self.slots.len(),
            timed: self.start.timed + self.timed().count(),
        }
    }

    fn holds(&self, first: usize, count: usize) -> bool {
        count > 0 && first.saturating_add(count) <= self.size
    }

    fn is_sound(&self, real: DType) -> bool {
        let Program { scalars, inputs, outputs, .. } = &self.program;
        let results = self.program.results().map(|value| self.program.dtype(value));
        (1..=MAX_NEURONS).contains(&self.size)
            && scalars.iter().chain(inputs).copied().chain(results).all(|dtype| dtype == real)
            && !outputs.is_empty()
            && inputs.len() >= self.slots.len() + self.layers.len()
            && self.slots.iter().all(|&slots| slots.is_power_of_two() && slots <= MAX_SLOTS)
            && !self.layers.iter().any(Vec::is_empty)
            && self.timed().all(|timed| self.holds(timed.first, timed.count) && timed.hold > 0)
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
