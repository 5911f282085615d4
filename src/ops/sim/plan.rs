//! The structure of a network, which the handler takes as JSON from `jax_ops/_sim/packing.py`.
//!
//! Small arrays come joined by kind, population after population, and each is padded to whole
//! blocks of neurons. A ring, or a channel, is an array for each slot.

use std::sync::{Arc, LazyLock};

use once_cell::sync::OnceCell;
use serde::Deserialize;

use super::population::{Group, Offsets, Population, Selection};
use super::rule::Rule;
use crate::cache::Cache;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::xla::MAX_AXIS;

const MOST_KEPT_PLANS: usize = 256;

#[derive(Deserialize)]
pub struct Plan {
    pub real: DType,
    pub populations: Vec<Population>,
    pub links: Vec<Link>,
    pub rules: Vec<Rule>,
    pub probes: Vec<Probe>,
    /// Bounds on the least delay of a trial, which is 1 wherever neurons must meet in every step.
    pub least_delay: [usize; 2],
    #[serde(skip)]
    pub totals: Offsets,
    #[serde(skip)]
    pub generated: OnceCell<Routines>,
}

/// The CUDA text of the programs, and their numbers in it.
pub struct Routines {
    pub text: String,
    pub of_populations: Vec<usize>,
    pub of_rules: Vec<[usize; 3]>,
}

/// A projection with fixed weights.
#[derive(Deserialize)]
pub struct Link {
    pub source: Group,
    pub target: Group,
    pub ring: usize,
    /// In steps. An entry whose delay is longer, or 0, sends NaN for the next step.
    pub longest_delay: usize,
    /// Of a procedural matrix.
    pub outdegree: Option<usize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Probe {
    Neurons { selection: Selection, kind: Kind },
    Edges { rule: usize, variable: usize, every: u32 },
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
        for population in &mut plan.populations {
            population.start = plan.totals;
            plan.totals = population.end();
        }
        for rule in &mut plan.rules {
            let mut rows = 0;
            for hook in rule.hooks.iter_mut().flatten() {
                (hook.first_scalar, hook.first_row) = (plan.totals.scalars, rows);
                plan.totals.scalars += hook.program.scalars.len();
                rows += hook.rows();
            }
        }
        Ok(plan)
    }

    /// How many columns its selections list.
    pub fn columns(&self) -> usize {
        let timed = self.populations.iter().flat_map(Population::timed).map(|timed| timed.targets);
        let probed = self.probes.iter().filter_map(|probe| match *probe {
            Probe::Neurons { selection, .. } => Some(selection),
            Probe::Edges { .. } => None,
        });
        let end = |own: Selection| Some(own.columns?.saturating_add(own.group.count));
        timed.chain(probed).filter_map(end).max().unwrap_or(0)
    }

    fn is_sound(&self) -> bool {
        let of = |group: Group| self.populations.get(group.population).filter(|p| p.holds(group));
        let is_linked = |link: &Link| {
            let slots = of(link.source).and(of(link.target)).and_then(|p| p.slots.get(link.ring));
            slots.is_some_and(|&slots| (1..slots).contains(&link.longest_delay))
                && link.outdegree.is_none_or(|entries| entries <= MAX_AXIS)
        };
        let is_ruled = |rule: &Rule| {
            let ends = of(rule.source).zip(of(rule.target));
            ends.is_some_and(|(source, target)| rule.is_sound(source, target, self.real))
        };
        let is_probed = |probe: &Probe| match *probe {
            Probe::Neurons { selection, kind } => {
                let has = |population: &Population| match kind {
                    Kind::Trace { variable, every } => {
                        variable < population.variables() && every > 0
                    }
                    _ => true,
                };
                selection.is_sound() && of(selection.group).is_some_and(has)
            }
            Probe::Edges { rule, variable, every } => {
                self.rules.get(rule).is_some_and(|rule| variable < rule.variables && every > 0)
            }
        };
        let must_meet =
            !self.rules.is_empty() || self.populations.iter().any(|x| x.sizes.is_some());
        !self.populations.is_empty()
            && (self.least_delay == [1; 2] || !(must_meet || self.links.is_empty()))
            && self.links.len() + 2 * self.rules.len() <= usize::from(u16::MAX)
            && self.populations.iter().all(|population| population.is_sound(self.real))
            && self.links.iter().all(is_linked)
            && self.rules.iter().all(is_ruled)
            && self.probes.iter().all(is_probed)
    }
}

impl Kind {
    /// Of a row of its record.
    pub fn width(self, selection: Selection) -> usize {
        match self {
            Self::Spikes => selection.size.div_ceil(32),
            _ => selection.size,
        }
    }
}
