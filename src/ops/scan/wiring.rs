//! How a loop over time feeds a program. `jax_ops/_scan/loop.py` and `transfers.py` explain it.

use std::ops::Range;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Multiply,
    Deliver,
    Take,
    Put,
    Pull,
    Learn,
}

impl Kind {
    pub fn operands(self) -> usize {
        match self {
            Self::Take => 0,
            Self::Multiply | Self::Deliver | Self::Put | Self::Pull => 1,
            Self::Learn => 2,
        }
    }

    pub fn results(self) -> usize {
        usize::from(!matches!(self, Self::Deliver | Self::Put))
    }

    pub fn arrays(self) -> usize {
        if self.has_entries() { 4 } else { 1 }
    }

    /// If not, each neuron touches only its own place in the ring.
    pub fn has_entries(self) -> bool {
        matches!(self, Self::Deliver | Self::Pull | Self::Learn)
    }
}

#[derive(Clone, Copy, Deserialize)]
pub struct Transfer {
    pub kind: Kind,
    pub width: usize,
    pub ring: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Ring {
    pub slots: usize,
    pub targets: usize,
    pub is_private: bool,
    pub spares_current: bool,
    pub has_taps: bool,
}

impl Ring {
    pub fn places(self) -> usize {
        self.slots * self.targets
    }

    /// The places that an entry may have, counted from the current slot.
    pub fn reach(self) -> Range<usize> {
        let nearest = if self.spares_current { self.targets } else { 0 };
        nearest..if self.is_private { self.targets } else { self.places() }
    }
}

/// The inputs are the varying ones, the replayed ones, the results of transfers, and then the fixed
/// ones. The outputs are the stored ones, the next of the replayed, and the operands of transfers.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wiring {
    pub varying: usize,
    pub replayed: usize,
    pub transfers: Vec<Transfer>,
    pub rings: Vec<Ring>,
    pub period: usize,
    pub saves: bool,
    /// The places in the state whose last values are results.
    pub kept: Vec<usize>,
    pub is_reversed: bool,
    pub is_exact: bool,
    pub has_spikes: bool,
}

impl Wiring {
    pub fn total(&self, count: fn(Kind) -> usize) -> usize {
        self.transfers.iter().map(|transfer| count(transfer.kind)).sum()
    }

    /// The places of one transfer's operands, results or arrays among those of all.
    pub fn places(&self, transfer: usize, count: fn(Kind) -> usize) -> Range<usize> {
        let first = self.transfers[..transfer].iter().map(|earlier| count(earlier.kind)).sum();
        first..first + count(self.transfers[transfer].kind)
    }

    /// Whether the order of two transfers matters. Only those with entries can trade places.
    pub fn follows(&self, a: usize, b: usize) -> bool {
        let (a, b) = (self.transfers[a], self.transfers[b]);
        !self.rings.is_empty()
            && a.ring == b.ring
            && !(a.kind.has_entries() && b.kind.has_entries())
    }

    /// Whether the later must also wait until all neurons are done with the earlier.
    pub fn conflict(&self, a: usize, b: usize) -> bool {
        self.follows(a, b) && [a, b].iter().any(|&k| self.transfers[k].kind.has_entries())
    }
}
