//! `jax_ops._native`: hands the handlers to Python as capsules.

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::{ffi::c_void, path::PathBuf};

    use jax_ops::{CONSTANTS, Kernel, Nvrtc, OPERATIONS, Operation, TARGETS, Tier};
    use pyo3::{
        buffer::PyBuffer,
        exceptions::{PyIndexError, PyRuntimeError},
        prelude::*,
        types::PyBytes,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const RELEASE: &str = jax_ops::RELEASE;

    #[pyfunction]
    fn layout(group: &str, name: &str) -> Option<usize> {
        CONSTANTS.iter().find(|known| (known.0, known.1) == (group, name)).map(|known| known.3)
    }

    /// Names such as "add f32 f32 f32", with the types of the operands and then of the result.
    #[pyfunction]
    fn operations(platform: &str) -> Vec<String> {
        let named = |each: &Operation| {
            let types = each.operands.iter().chain([&each.result]);
            types.fold(each.name.into(), |name, dtype| format!("{name} {dtype:?}").to_lowercase())
        };
        OPERATIONS
            .iter()
            .filter(|each| platform == "cuda" || each.cpu.is_some())
            .map(named)
            .collect()
    }

    type Words<'py> = Bound<'py, PyBytes>;

    #[pyfunction]
    fn build_k2_tree(
        py: Python<'_>,
        edges: PyBuffer<u32>,
        k: u32,
        height: u32,
    ) -> PyResult<(Words<'_>, usize, Words<'_>)> {
        let mut pairs = vec![[0; 2]; edges.item_count() / 2];
        edges.copy_to_slice(py, pairs.as_flattened_mut())?;
        let (upper, bits, leaves) = py.detach(|| jax_ops::build_k2_tree(pairs, k, height));
        let bytes = |words: Vec<u32>| {
            PyBytes::new(py, &Vec::from_iter(words.into_iter().flat_map(u32::to_ne_bytes)))
        };
        Ok((bytes(upper), bits, bytes(leaves)))
    }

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
    fn driver_version() -> PyResult<i32> {
        jax_ops::driver_version().map_err(raise)
    }

    fn variants(capability: u32) -> impl Iterator<Item = Kernel> {
        let kernels = TARGETS.iter().flat_map(|op| (op.kernels)());
        kernels.filter(move |kernel| kernel.tier <= Tier::of(capability))
    }

    #[pyfunction]
    fn kernel_names(capability: u32) -> Vec<(&'static str, String)> {
        variants(capability).map(|kernel| (kernel.file(), kernel.to_string())).collect()
    }

    #[pyfunction]
    fn compile_kernel(py: Python<'_>, capability: u32, index: usize) -> PyResult<Vec<u8>> {
        let kernel = variants(capability).nth(index).ok_or(PyIndexError::new_err(index))?;
        py.detach(|| Nvrtc::compile(&kernel, capability)).map(|cubin| cubin.image).map_err(raise)
    }
}
