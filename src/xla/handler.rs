//! The functions that XLA calls. No panic gets past them.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use super::shim::{self, CallFrame, XlaError};
use super::{Call, Device, Host, Pool};
use crate::cuda::{Gpu, Kernel};
use crate::error::{Error, Result, ensure};

/// A hash of the sources, which each call carries. What a handler takes may change in any release.
pub const RELEASE: &str = env!("JAX_OPS_RELEASE");

/// An operation with a CPU and a CUDA implementation.
pub trait Op {
    const NAME: &'static str;
    /// Whether XLA may put its launches into a CUDA graph.
    const IS_CAPTURABLE: bool = true;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()>;

    /// Runs twice: first to load the kernels that it launches, then to launch them, perhaps into
    /// a CUDA graph. So what it launches may depend on shapes, types and attributes alone.
    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()>;

    /// Every kernel that `cuda` can launch.
    fn kernels() -> Vec<Kernel>;
}

type Handler = unsafe extern "C" fn(*const CallFrame) -> *mut XlaError;

/// An op, as XLA registers it.
pub struct Target {
    pub name: &'static str,
    pub kernels: fn() -> Vec<Kernel>,
    cpu: Handler,
    cuda: Handler,
}

impl Target {
    pub(crate) const fn of<O: Op>() -> Self {
        Self { name: O::NAME, kernels: O::kernels, cpu: on_cpu::<O>, cuda: on_cuda::<O> }
    }

    /// The `XLA_FFI_Handler` for the execute stage on CPU.
    pub fn cpu_handler(&self) -> *mut c_void {
        self.cpu as *mut c_void
    }

    /// The `XLA_FFI_Handler` for both the initialize and the execute stage on CUDA.
    pub fn cuda_handler(&self) -> *mut c_void {
        self.cuda as *mut c_void
    }
}

unsafe extern "C" fn on_cpu<O: Op>(frame: *const CallFrame) -> *mut XlaError {
    // SAFETY: XLA passes a frame that is valid until the handler returns.
    let frame = unsafe { &*frame };
    respond::<O>(frame, || {
        // SAFETY: this handler is registered for the CPU, and makes one `Call`.
        O::cpu(unsafe { Call::new(frame) }, &Pool::new(frame))
    })
}

unsafe extern "C" fn on_cuda<O: Op>(frame: *const CallFrame) -> *mut XlaError {
    // SAFETY: XLA passes a frame that is valid until the handler returns.
    let frame = unsafe { &*frame };
    respond::<O>(frame, || {
        let mut stream = 0;
        ensure!(shim::stream(frame, &mut stream), "XLA gave no CUDA stream");
        // SAFETY: the stream is XLA's for this call, and the `Gpu` does not outlive the call.
        let gpu = unsafe { Gpu::current(shim::is_execute_stage(frame).then_some(stream)) }?;
        // SAFETY: this handler is registered for CUDA, and makes one `Call`.
        O::cuda(unsafe { Call::new(frame) }, &gpu)
    })
}

fn respond<O: Op>(frame: &CallFrame, run: impl FnOnce() -> Result<()>) -> *mut XlaError {
    if shim::answer_metadata_query(frame, O::IS_CAPTURABLE) {
        return ptr::null_mut();
    }
    let outcome = check_release(frame).and_then(|()| {
        caught(run).map_err(|error| error.within(format_args!("jax_ops {}", O::NAME)))
    });
    match outcome {
        Ok(()) => ptr::null_mut(),
        Err(error) => shim::make_error(frame, error.code as i32, &error.to_string()),
    }
}

fn check_release(frame: &CallFrame) -> Result<()> {
    ensure!(
        shim::text_attribute(frame, "release") == RELEASE.as_bytes(),
        "this program was exported with another release of jax-ops. Export it again"
    );
    Ok(())
}

fn caught(run: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::bug(format_args!("panic: {text}")))
    })
}

#[test]
fn a_panic_becomes_an_error() {
    let message = caught(|| panic!("row {}", 3)).unwrap_err().to_string();
    assert!(message.starts_with("panic: row 3") && message.contains("please report"));
}
