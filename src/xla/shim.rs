//! The declarations that Rust and `shim.cc` share.

use super::fork::{Job, run_job};

pub use ffi::*;

#[cxx::bridge(namespace = "jax_ops")]
mod ffi {
    /// A buffer of the frame. Its `dtype` is 0, XLA's invalid type, if there is no such buffer.
    #[derive(Clone, Copy)]
    struct RawBuffer {
        dtype: i32,
        address: usize,
        dims: *const i64,
        rank: usize,
    }

    extern "Rust" {
        type Job;
        fn run_job(job: Box<Job>);
    }

    // SAFETY: each function checks its indices and reads only the frame that it is lent.
    unsafe extern "C++" {
        include!("jax-ops/src/xla/shim.h");

        type CallFrame;
        type XlaError;

        /// Returns whether the call was XLA's query for the handler's version and traits.
        fn answer_metadata_query(frame: &CallFrame, is_capturable: bool) -> bool;
        fn is_execute_stage(frame: &CallFrame) -> bool;
        fn make_error(frame: &CallFrame, code: i32, message: &str) -> *mut XlaError;

        fn operand_count(frame: &CallFrame) -> usize;
        fn result_count(frame: &CallFrame) -> usize;
        fn operand(frame: &CallFrame, index: usize) -> RawBuffer;
        fn result(frame: &CallFrame, index: usize) -> RawBuffer;
        fn integer_attribute(frame: &CallFrame, name: &str, value: &mut i64) -> bool;
        /// Empty if there is no such string.
        fn text_attribute<'a>(frame: &'a CallFrame, name: &str) -> &'a [u8];

        fn stream(frame: &CallFrame, handle: &mut usize) -> bool;
        /// Zero where XLA has no pool.
        fn thread_count(frame: &CallFrame) -> usize;
        fn schedule(frame: &CallFrame, job: Box<Job>);
    }
}
