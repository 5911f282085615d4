//! XLA's CPU threads.

use std::sync::{Mutex, PoisonError};

use super::fork::{Work, fork};
use super::shim::{self, CallFrame};

pub struct Pool<'a> {
    frame: &'a CallFrame,
}

// SAFETY: it only reads the frame, and XLA's pool takes work from any thread.
unsafe impl Sync for Pool<'_> {}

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

    /// Shares out `values`, which are rows of `width`, in tasks of `size` values. `work` gets a
    /// row's index, a position in it, and the values from there to the end of the row or the task.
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
        fork(helpers, work, |job| shim::schedule(self.frame, job));
    }
}
