//! Loads kernels into XLA's CUDA context, and launches them on its stream.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use once_cell::sync::{Lazy, OnceCell};

use super::{Kernel, Nvrtc, Tier};
use crate::error::{Error, Result};
use crate::xla::{Device, DevicePointer, Output};

/// The shape of a one-dimensional launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// Enough blocks of `threads` for `count` threads in all.
    pub fn covering(count: usize, threads: usize) -> Self {
        Self::new(count.div_ceil(threads), threads)
    }

    pub fn sharing(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    InOrder,
    /// Perhaps before the kernel ahead has ended. See `kernels/overlap.cuh`.
    Early,
    /// In order, and with all blocks at once, so that they may wait for each other.
    Together,
}

/// Tells Hopper's copy engine how to cut a matrix of bytes into tiles.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct TileMap(sys::CUtensorMap);

/// A map whose values are each made once, without holding up the readers of other keys.
struct Cache<K, V>(RwLock<HashMap<K, Arc<OnceCell<V>>>>);

impl<K: std::hash::Hash + Eq, V: Clone> Cache<K, V> {
    fn new() -> Self {
        Self(RwLock::default())
    }

    fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&key).cloned();
        let cell = known.unwrap_or_else(|| {
            self.0.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone()
        });
        cell.get_or_try_init(make).cloned()
    }
}

/// One CUDA context. Its modules stay loaded, since XLA's graphs may refer to them at any time.
struct Context {
    capability: u32,
    multiprocessors: usize,
    most_shared_bytes: i32,
    can_start_early: bool,
    /// The addresses of `CUfunction`s.
    functions: Cache<Kernel, usize>,
}

impl Context {
    fn describe_current() -> Result<Arc<Self>> {
        let mut device = 0;
        // SAFETY: the pointer is valid for writing.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result().map_err(failed("find the device"))?;
        let get = |attribute| {
            // SAFETY: the driver has just named this device.
            let value = unsafe { result::device::get_attribute(device, attribute) };
            value.map(|value| value as u32).map_err(failed("describe the device"))
        };
        let capability = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut driver = 0;
        // SAFETY: the pointer is valid for writing.
        unsafe { sys::cuDriverGetVersion(&mut driver) }
            .result()
            .map_err(failed("name its version"))?;
        Ok(Arc::new(Self {
            capability,
            // Graphs can hold an early start from CUDA 12.3.
            can_start_early: capability >= 90 && driver >= 12_030,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            most_shared_bytes: get(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as i32,
            functions: Cache::new(),
        }))
    }

    fn load(&self, kernel: &Kernel) -> Result<usize> {
        let cubin = Nvrtc::get()?.compile(kernel, self.capability)?;
        // SAFETY: the image is a whole cubin, and the module is never unloaded.
        let load = || unsafe {
            use result::function::{get_function_attribute, set_function_attribute};
            use sys::CUfunction_attribute::*;

            let module = result::module::load_data(cubin.image.as_ptr().cast())?;
            let function = result::module::get_function(module, cubin.symbol)?;
            // Without this, a launch may ask for 48 KiB only.
            let fixed = get_function_attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let rest = self.most_shared_bytes - fixed;
            set_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                rest,
            )?;
            Ok(function as usize)
        };
        load().map_err(failed(format_args!("load {kernel}")))
    }
}

/// The GPU that XLA has made current for this call.
pub struct Gpu {
    context: Arc<Context>,
    /// `None` in the initialize stage, which loads kernels because it is never captured.
    stream: Option<usize>,
}

impl Gpu {
    /// # Safety
    /// `stream` must be a `CUstream` of the current context that outlives the result.
    pub unsafe fn current(stream: Option<usize>) -> Result<Self> {
        // SAFETY: this only opens the driver's library. Without it, cudarc would panic.
        static HAS_DRIVER: Lazy<bool> = Lazy::new(|| unsafe { sys::is_culib_present() });
        static CONTEXTS: Lazy<Cache<usize, Arc<Context>>> = Lazy::new(Cache::new);

        if !*HAS_DRIVER {
            return Err(Error::setup(
                "libcuda.so was not found. Install the NVIDIA driver, or add its folder to \
                 LD_LIBRARY_PATH",
            ));
        }
        let handle = result::ctx::get_current().map_err(failed("find the context"))?;
        let handle = handle.ok_or_else(|| Error::bug("no CUDA context is current"))?;
        Ok(Self { context: CONTEXTS.get(handle as usize, Context::describe_current)?, stream })
    }

    pub fn multiprocessors(&self) -> usize {
        self.context.multiprocessors
    }

    /// For one block.
    pub fn most_shared_bytes(&self) -> usize {
        self.context.most_shared_bytes as usize
    }

    pub fn tier(&self) -> Tier {
        Tier::of(self.context.capability)
    }

    /// The tier for products of bits, which tensor cores after Hopper only emulate.
    pub fn tier_for_bits(&self) -> Tier {
        if self.context.capability > 90 { Tier::Plain } else { self.tier() }
    }

    /// For tiles of `tile_rows` by 128 bytes, laid out as `kernels/tensor/shared.cuh` describes.
    /// The address and the width must be multiples of 16.
    pub fn map_tiles(
        &self,
        matrix: DevicePointer,
        [rows, width]: [usize; 2],
        tile_rows: usize,
    ) -> Result<TileMap> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        if self.stream.is_none() {
            return Ok(TileMap(map));
        }
        let (sizes, tile) = ([width as u64, rows as u64], [128, tile_rows as u32]);
        // SAFETY: each array has a value for both axes, and the driver does not read the matrix.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                ptr::without_provenance_mut(matrix.address()),
                sizes.as_ptr(),
                sizes.as_ptr(),
                tile.as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map(|()| TileMap(map)).map_err(failed("describe a matrix"))
    }

    /// Sets an array to zero.
    pub fn clear(&self, array: &Output<Device>) -> Result<()> {
        let Some(stream) = self.stream else { return Ok(()) };
        let (address, bytes) = (array.pointer().address() as u64, array.bytes());
        // SAFETY: XLA lends these bytes to this call, for work on this stream.
        unsafe { result::memset_d8_async(address, 0, bytes, stream as sys::CUstream) }
            .map_err(failed("clear an array"))
    }

    /// Launches a kernel whose one parameter is a struct with the layout of `parameters`.
    pub fn launch<P: Copy>(&self, kernel: Kernel, grid: Grid, parameters: &P) -> Result<()> {
        self.launch_with(Start::InOrder, kernel, grid, parameters)
    }

    pub fn launch_with<P: Copy>(
        &self,
        start: Start,
        kernel: Kernel,
        grid: Grid,
        parameters: &P,
    ) -> Result<()> {
        let function = self.context.functions.get(kernel, || self.context.load(&kernel))?;
        let Some(stream) = self.stream else { return Ok(()) };

        // The driver copies as many bytes as the kernel declares, which is at most 4 KiB.
        #[repr(C)]
        struct Padded<P>(P, MaybeUninit<[u8; 4096]>);
        let mut padded = Padded(*parameters, MaybeUninit::uninit());
        let mut pointers = [ptr::from_mut(&mut padded).cast::<c_void>()];
        // Saturating makes the driver refuse a launch that is too large.
        let narrow = |count| u32::try_from(count).unwrap_or(u32::MAX);
        let mut attribute = match start {
            Start::Together => sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { cooperative: 1 },
            },
            _ => sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            },
        };
        let is_early = start == Start::Early && self.context.can_start_early;
        let config = sys::CUlaunchConfig {
            gridDimX: narrow(grid.blocks),
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: narrow(grid.threads),
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: narrow(grid.shared_bytes),
            hStream: stream as sys::CUstream,
            attrs: &mut attribute,
            numAttrs: (is_early || start == Start::Together).into(),
        };
        // SAFETY: the function and the stream belong to the current context, and the driver copies
        // the parameters before it returns. Kernels cannot reach host memory.
        let status = unsafe {
            sys::cuLaunchKernelEx(
                &config,
                function as sys::CUfunction,
                pointers.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        status.result().map_err(failed(format_args!("launch {kernel}")))
    }
}

fn failed(action: impl std::fmt::Display) -> impl FnOnce(DriverError) -> Error {
    move |DriverError(status)| {
        let advice = match status {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                "Leave some GPU memory free, for example with XLA_PYTHON_CLIENT_MEM_FRACTION=0.7"
            }
            CUresult::CUDA_ERROR_INVALID_IMAGE | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
                "Update the NVIDIA driver, or set JAX_OPS_NVRTC to an NVRTC of its CUDA version"
            }
            _ => {
                "An earlier GPU operation may be the cause. Run `python -m jax_ops` to check the \
                 set-up, and include its output in a bug report"
            }
        };
        Error::setup(format!("CUDA could not {action}: {status:?}. {advice}"))
    }
}
