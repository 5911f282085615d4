//! The CUDA driver, under the name that XLA opens it by.
//!
//! cudarc would first try `libcuda.so`, which a toolkit also has as a stub that fails every call.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt::Display;

use cudarc::driver::sys::*;
use libloading::Library;
use once_cell::sync::OnceCell;

use super::functions::functions;
use crate::error::{Error, Result};

const LIBRARY: &str = "libcuda.so.1";

/// A `CUresult`, which from a newer driver may be none that cudarc's enum has.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Status(u32);

functions! {
    returning Status;
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuStreamSynchronize(CUstream);
    cuTensorMapEncodeTiled(
        *mut CUtensorMap,
        CUtensorMapDataType,
        u32,
        *mut c_void,
        *const u64,
        *const u64,
        *const u32,
        *const u32,
        CUtensorMapInterleave,
        CUtensorMapSwizzle,
        CUtensorMapL2promotion,
        CUtensorMapFloatOOBfill
    );
}

/// A failure is not remembered.
pub fn driver() -> Result<&'static Functions> {
    static LOADED: OnceCell<(Functions, Library)> = OnceCell::new();
    let open = || {
        // SAFETY: this is NVIDIA's library, whose initialisers have no preconditions.
        let library = unsafe { Library::new(LIBRARY) }?;
        Ok((Functions::find(&library)?, library))
    };
    LOADED.get_or_try_init(open).map(|(functions, _)| functions).map_err(
        |error: libloading::Error| {
            Error::setup(format!(
                "{LIBRARY} could not be opened ({error}). Install an NVIDIA driver for CUDA 12 or \
                 later, or add its folder to LD_LIBRARY_PATH"
            ))
        },
    )
}

/// The latest CUDA that the driver supports, such as 12030 for 12.3.
pub fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is valid for writing.
    unsafe { (driver()?.cuDriverGetVersion)(&mut version) }.to("name its version")?;
    Ok(version)
}

impl Status {
    /// The outcome of an attempt to do `action`.
    pub fn to(self, action: impl Display) -> Result<()> {
        let is = |known: CUresult| self.0 == known as u32;
        if is(CUresult::CUDA_SUCCESS) {
            return Ok(());
        }
        let advice = if is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            "Leave some GPU memory free, for example with XLA_PYTHON_CLIENT_MEM_FRACTION=0.7"
        } else if is(CUresult::CUDA_ERROR_INVALID_IMAGE)
            || is(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)
        {
            "Update the NVIDIA driver, or set JAX_OPS_NVRTC to an NVRTC of its CUDA version"
        } else {
            "An earlier GPU operation may be the cause. Run `python -m jax_ops` to check the \
             set-up, and include its output in a bug report"
        };
        let mut name = std::ptr::null();
        // SAFETY: the driver leaves null there, or a terminated string that it never frees.
        let name = unsafe {
            (driver()?.cuGetErrorName)(self, &mut name);
            name.as_ref().map(|name| std::ffi::CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("error {}", self.0).into());
        Err(Error::setup(format!("CUDA could not {action}: {name}. {advice}")))
    }
}
