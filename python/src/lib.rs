//! `jax_ops._native`: hands the handlers to Python as capsules.

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::{ffi::c_void, path::PathBuf};

    use jax_ops::{Nvrtc, TARGETS, Tier};
    use pyo3::{exceptions::PyRuntimeError, prelude::*};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    fn raise(error: jax_ops::Error) -> PyErr {
        PyRuntimeError::new_err(error.to_string())
    }

    fn capsule(py: Python<'_>, handler: *mut c_void) -> PyResult<Bound<'_, PyAny>> {
        // SAFETY: the pointer is to a function, so it is never freed; XLA wants an unnamed capsule.
        // `PyCapsule_New` returns a new reference, or null with an exception set.
        unsafe {
            let capsule = pyo3::ffi::PyCapsule_New(handler, std::ptr::null(), None);
            Bound::from_owned_ptr_or_err(py, capsule)
        }
    }

    type Handlers<'py> = (&'static str, Bound<'py, PyAny>, Bound<'py, PyAny>);

    #[pyfunction]
    fn handlers(py: Python<'_>) -> PyResult<Vec<Handlers<'_>>> {
        TARGETS
            .iter()
            .map(|op| {
                Ok((op.name, capsule(py, op.cpu_handler())?, capsule(py, op.cuda_handler())?))
            })
            .collect()
    }

    #[pyfunction]
    fn set_nvrtc_candidates(paths: Vec<PathBuf>) {
        jax_ops::set_nvrtc_candidates(paths);
    }

    #[pyfunction]
    fn nvrtc() -> PyResult<(PathBuf, (i32, i32))> {
        Nvrtc::get().map(|nvrtc| (nvrtc.path.clone(), nvrtc.version)).map_err(raise)
    }

    #[pyfunction]
    fn compile_kernels(py: Python<'_>, capability: u32) -> PyResult<Vec<(String, Vec<u8>)>> {
        let kernels = TARGETS.iter().flat_map(|op| (op.kernels)());
        let kernels = kernels.filter(|kernel| kernel.tier <= Tier::of(capability));
        let compile = |kernel| Ok((Nvrtc::get()?.compile(&kernel, capability)?.image, kernel));
        let compiled = kernels.map(compile).map(|r| r.map(|(image, k)| (k.to_string(), image)));
        py.detach(|| compiled.collect::<jax_ops::Result<_>>()).map_err(raise)
    }
}
