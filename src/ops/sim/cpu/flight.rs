//! Spikes that have edges yet to reach. Each moves through its row, which is sorted by delay.

use std::ops::Range;

use super::entries::{Delays, Entries};
use crate::ops::sim::rule::Rule;
use crate::simd::{for_each_bit, mask_where};

struct Spike {
    /// The low bits of its step.
    fired: u32,
    row: u32,
    ahead: Range<u32>,
}

/// Oldest first, which is an order that does not depend on where a run starts.
pub struct Flight<'a> {
    rule: &'a Rule,
    view: &'a Entries<'a>,
    spikes: Vec<Spike>,
    /// For each, the step in which it reaches its next edge. A past one if it has no more.
    due: Vec<u32>,
    /// How many at the front have no more.
    landed: usize,
}

impl<'a> Flight<'a> {
    pub fn new(rule: &'a Rule, view: &'a Entries<'a>) -> Self {
        Self { rule, view, spikes: Vec::new(), due: Vec::new(), landed: 0 }
    }

    /// Of a spike that reaches this entry.
    #[inline(always)]
    fn age_at(&self, entry: u32) -> u32 {
        let delay = match (self.view.delays.shared(), self.view.delays) {
            (Some(delay), _) => delay as u32,
            (_, Delays::Narrow(all)) => all[entry as usize].into(),
            (_, Delays::Wide(all)) => all[entry as usize].into(),
        };
        Some(delay.wrapping_sub(1)).filter(|&age| age <= self.rule.oldest() as u32).unwrap_or(0)
    }

    /// Takes a spike that is so many steps old, and younger than the others. Returns its entries.
    #[inline(always)]
    pub fn add(&mut self, row: usize, now: u32, age: usize) -> Range<usize> {
        let groups = self.rule.delay_groups;
        let first = self.view.of(row * groups + age.min(groups - 1)).start as u32;
        let ahead = first..self.view.of(row * groups + groups - 1).end as u32;
        if !ahead.is_empty() && self.age_at(first) >= age as u32 {
            let fired = now.wrapping_sub(age as u32);
            self.due.push(fired.wrapping_add(self.age_at(first)));
            self.spikes.push(Spike { fired, row: row as u32, ahead: ahead.clone() });
        }
        ahead.start as usize..ahead.end as usize
    }

    /// Calls `visit` with each row that has entries which are reached now, and with those.
    #[inline(always)]
    pub fn arrive(&mut self, now: u32, mut visit: impl FnMut(u32, Range<usize>)) {
        for first in (self.landed..self.due.len()).step_by(64) {
            let some = &self.due[first..self.due.len().min(first + 64)];
            for_each_bit(
                mask_where(some, |due| due == now),
                #[inline(always)]
                |k| {
                    let Spike { fired, row, ahead: Range { start, end } } = self.spikes[first + k];
                    let mut next = if self.rule.delay_groups > 1 { start + 1 } else { end };
                    while next < end && self.age_at(next) <= now.wrapping_sub(fired) {
                        next += 1;
                    }
                    visit(row, start as usize..next as usize);
                    self.spikes[first + k].ahead.start = next;
                    if next < end {
                        self.due[first + k] = fired.wrapping_add(self.age_at(next));
                    }
                },
            );
        }
        self.landed += self.spikes[self.landed..].iter().take_while(|x| x.ahead.is_empty()).count();
        if 2 * self.landed > self.spikes.len() {
            self.spikes.drain(..self.landed);
            self.due.drain(..self.landed);
            self.landed = 0;
        }
    }
}
