//! Fork and join on a pool of threads.
//!
//! The pool may have one thread, which may be the caller, so the caller works too and never waits
//! for a helper to start. A helper that starts late finds the work withdrawn.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

/// How often the caller yields to running helpers before it sleeps. Waking takes longer than the
/// tail of a small job.
const YIELDS_BEFORE_SLEEP: usize = 200;

pub type Work<'a> = &'a (dyn Fn() + Sync);

struct Shared {
    /// Helpers hold the read lock while they work, so taking the write lock joins them.
    work: RwLock<Option<Work<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    fn help(&self) {
        if let Ok(guard) = self.work.try_read()
            && let Some(work) = *guard
            && let Err(panic) = catch_unwind(AssertUnwindSafe(work))
        {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }

    fn withdraw(&self) {
        let quickly = (0..YIELDS_BEFORE_SLEEP)
            .find_map(|_| self.work.try_write().inspect_err(|_| std::thread::yield_now()).ok());
        let wait = || self.work.write().unwrap_or_else(PoisonError::into_inner);
        *quickly.unwrap_or_else(wait) = None;
    }
}

/// One helper's share in a fork.
pub struct Job(Arc<Shared>);

#[expect(clippy::boxed_local, reason = "C++ can own a Rust type only in a box")]
pub fn run_job(job: Box<Job>) {
    job.0.help();
}

pub fn fork(helpers: usize, work: Work, schedule: impl Fn(Box<Job>)) {
    // SAFETY: the reference is used only under the read lock, and `withdraw` removes it under
    // the write lock before this function returns. Nothing unwinds in between: `help` catches
    // panics, and a failed allocation aborts.
    let work = unsafe { std::mem::transmute::<Work, Work<'static>>(work) };
    let shared = Arc::new(Shared { work: RwLock::new(Some(work)), panic: Mutex::new(None) });
    for _ in 0..helpers {
        schedule(Box::new(Job(shared.clone())));
    }
    shared.help();
    shared.withdraw();
    if let Some(panic) = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    #[should_panic(expected = "in a helper")]
    fn a_panic_of_a_helper_reaches_the_caller() {
        let caller = thread::current().id();
        let work = || assert!(thread::current().id() == caller, "in a helper");
        fork(1, &work, |job| thread::spawn(|| run_job(job)).join().expect("it is caught"));
    }
}
