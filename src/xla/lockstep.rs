//! Rounds of work that are too short to fork for each.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Mutex, PoisonError};
use std::{hint, thread};

use super::Pool;

/// After so many, a waiting thread offers its core, which the one it waits for may need.
const SPINS_BEFORE_YIELD: usize = 500;

/// On a cache line of its own.
#[repr(align(128))]
struct Slot<Part> {
    claimed_rounds: AtomicUsize,
    part: Mutex<Part>,
}

/// Releases the other threads if its own unwinds.
struct Abandon<'a>(&'a AtomicBool);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(thread::panicking(), Relaxed);
    }
}

impl Pool<'_> {
    /// Runs `work(round, part)` on all parts, and starts no round before the last has ended.
    ///
    /// A thread takes its own part first, which keeps that in its cache, and then any that is left.
    /// So all get done however few helpers start.
    pub fn in_lockstep<Part: Send>(
        &self,
        parts: Vec<Part>,
        rounds: usize,
        work: impl Fn(usize, &mut Part) + Sync,
    ) {
        let slot = |part| Slot { claimed_rounds: AtomicUsize::new(0), part: Mutex::new(part) };
        let slots: Vec<_> = parts.into_iter().map(slot).collect();
        let (arrived, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let (count, is_abandoned) = (slots.len(), AtomicBool::new(false));
        self.fork(count.min(self.threads()) - 1, &|| {
            let _guard = Abandon(&is_abandoned);
            let (later, own) = slots.split_at(arrived.fetch_add(1, Relaxed));
            loop {
                let round = done.load(Acquire) / count;
                if round == rounds {
                    return;
                }
                let has_ended = || done.load(Relaxed) >= (round + 1) * count;
                for Slot { claimed_rounds, part } in own.iter().chain(later) {
                    if claimed_rounds.load(Relaxed) == round
                        && claimed_rounds
                            .compare_exchange(round, round + 1, Relaxed, Relaxed)
                            .is_ok()
                    {
                        work(round, &mut part.lock().unwrap_or_else(PoisonError::into_inner));
                        done.fetch_add(1, Release);
                    }
                }
                for spins in (0..).take_while(|_| !has_ended()) {
                    if is_abandoned.load(Relaxed) {
                        return;
                    }
                    if spins < SPINS_BEFORE_YIELD { hint::spin_loop() } else { thread::yield_now() }
                }
            }
        });
    }
}
