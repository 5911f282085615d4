//! Chooses the lanes that this processor has.

use super::lanes::{Portable, Task};

pub fn with_lanes(task: impl Task, is_portable: bool) {
    #[cfg(target_arch = "x86_64")]
    if !is_portable && super::avx2::is_available() {
        // SAFETY: the processor has just been found to have the features.
        return unsafe { super::avx2::run(task) };
    }
    let _ = is_portable; // Other processors have no choice.
    task.run(Portable);
}
