//! Fork and join on XLA's CPU thread pool.
//!
//! The pool may have one thread, which may be the caller, so the caller works too and never waits
//! for a helper to start. A helper that starts late finds the work withdrawn.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::shim::{self, CallFrame};

/// How often the caller yields to running helpers before it sleeps. Waking takes longer than the
/// tail of a small job.
const YIELDS_BEFORE_SLEEP: usize = 200;

type Work<'a> = &'a (dyn Fn() + Sync);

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

pub struct Pool<'a> {
    frame: &'a CallFrame,
}

impl<'a> Pool<'a> {
    pub(super) fn new(frame: &'a CallFrame) -> Self {
        Self { frame }
    }

    pub fn threads(&self) -> usize {
        shim::thread_count(self.frame).max(1)
    }

    /// Runs `work` on every task, in no set order, and returns when all are done.
    pub fn for_each<Task>(
        &self,
        tasks: impl ExactSizeIterator<Item = Task> + Send,
        work: impl Fn(Task) + Sync,
    ) {
        let threads = match tasks.len() {
            0 | 1 => 1,
            count => count.min(self.threads()),
        };
        if threads <= 1 {
            return tasks.for_each(work);
        }
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.fork(threads - 1, &|| std::iter::from_fn(next).for_each(&work));
    }

    /// Shares out `values`, which are rows of `width`, in tasks of `size` values. `work` gets a row's
    /// index, a position in it, and the values from there to the end of the row or the task.
    pub fn for_each_piece<T: Send>(
        &self,
        values: &mut [T],
        width: usize,
        size: usize,
        work: impl Fn(usize, usize, &mut [T]) + Sync,
    ) {
        self.for_each(values.chunks_mut(size).enumerate(), |(task, mut rest)| {
            let (mut row, mut start) = (task * size / width, task * size % width);
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at_mut(rest.len().min(width - start));
                work(row, start, piece);
                (row, start) = (row + 1, 0);
            }
        });
    }

    pub(super) fn fork(&self, helpers: usize, work: Work) {
        // SAFETY: the reference is used only under the read lock, and `withdraw` removes it under
        // the write lock before this function returns. Nothing unwinds in between: `help` catches
        // panics, and a failed allocation aborts.
        let work = unsafe { std::mem::transmute::<Work, Work<'static>>(work) };
        let shared = Arc::new(Shared { work: RwLock::new(Some(work)), panic: Mutex::new(None) });
        for _ in 0..helpers {
            shim::schedule(self.frame, Box::new(Job(shared.clone())));
        }
        shared.help();
        shared.withdraw();
        if let Some(panic) = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            resume_unwind(panic);
        }
    }
}
