//! Loads kernels into XLA's CUDA context, and launches them on its stream.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use once_cell::sync::Lazy;

use super::driver::{driver, driver_version};
use super::kernel::Key;
use super::{Kernel, Nvrtc, Tier, Twin};
use crate::cache::Cache;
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
    /// In order, and in clusters of so many blocks, which run at once and have a barrier.
    InClusters(usize),
}

/// Tells Hopper's copy engine how to cut a matrix of bytes into tiles.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct TileMap(sys::CUtensorMap);

impl Twin for TileMap {}

/// One CUDA context. Its modules stay loaded, since XLA's graphs may refer to them at any time.
struct Context {
    capability: u32,
    multiprocessors: usize,
    most_shared_bytes: i32,
    can_start_early: bool,
    /// The addresses of `CUfunction`s.
    functions: Cache<Key, usize>,
    /// The addresses of idle words in host memory that kernels can write.
    flags: Mutex<Vec<usize>>,
}

impl Context {
    fn describe_current() -> Result<Arc<Self>> {
        let (api, mut device) = (driver()?, 0);
        // SAFETY: the pointer is valid for writing.
        unsafe { (api.cuCtxGetDevice)(&mut device) }.to("find the device")?;
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the same, and the driver has just named this device.
            let status = unsafe { (api.cuDeviceGetAttribute)(&mut value, attribute, device) };
            status.to("describe the device").map(|()| value as u32)
        };
        let capability = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Arc::new(Self {
            capability,
            // Graphs can hold an early start from CUDA 12.3.
            can_start_early: capability >= 90 && driver_version()? >= 12_030,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            most_shared_bytes: get(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as i32,
            functions: Cache::new(usize::MAX),
            flags: Mutex::default(),
        }))
    }

    fn load(&self, kernel: &Kernel) -> Result<usize> {
        let cubin = Nvrtc::compile(kernel, self.capability)?;
        let (api, action) = (driver()?, format!("load {kernel}"));
        let (mut module, mut function, mut fixed) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the image is a whole cubin, the pointers are valid for writing, and the module is
        // never unloaded.
        unsafe {
            use sys::CUfunction_attribute::*;

            (api.cuModuleLoadData)(&mut module, cubin.image.as_ptr().cast()).to(&action)?;
            (api.cuModuleGetFunction)(&mut function, module, cubin.symbol.as_ptr()).to(&action)?;
            // Without this, a launch may ask for 48 KiB only.
            (api.cuFuncGetAttribute)(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                .to(&action)?;
            let rest = self.most_shared_bytes - fixed;
            (api.cuFuncSetAttribute)(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                rest,
            )
            .to(&action)?;
            if self.capability == 90 {
                let large_clusters = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                (api.cuFuncSetAttribute)(function, large_clusters, 1).to(&action)?;
            }
        }
        Ok(function as usize)
    }

    /// Such memory is never freed, and has one address for the host and the GPU.
    fn take_flag(&self) -> Result<usize> {
        const PAGE: usize = 4096;
        const LINE: usize = 128;
        let mut flags = self.flags.lock().unwrap_or_else(PoisonError::into_inner);
        if flags.is_empty() {
            let mut page = ptr::null_mut();
            // SAFETY: the pointer is valid for writing.
            unsafe { (driver()?.cuMemHostAlloc)(&mut page, PAGE, sys::CU_MEMHOSTALLOC_DEVICEMAP) }
                .to("pin a page of host memory")?;
            flags.extend((0..PAGE).step_by(LINE).map(|offset| page as usize + offset));
        }
        Ok(flags.pop().expect("it was just filled"))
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
        static CONTEXTS: Lazy<Cache<usize, Arc<Context>>> = Lazy::new(|| Cache::new(usize::MAX));

        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is valid for writing.
        unsafe { (driver()?.cuCtxGetCurrent)(&mut handle) }.to("find the context")?;
        if handle.is_null() {
            return Err(Error::bug("no CUDA context is current"));
        }
        Ok(Self { context: CONTEXTS.get(&(handle as usize), Context::describe_current)?, stream })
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

    /// The most blocks of a cluster. Hopper has eight parts at most, and a cluster lies in one.
    pub fn largest_cluster(&self) -> usize {
        match self.tier() {
            Tier::Hopper if self.multiprocessors() > 8 * 15 => 16,
            Tier::Hopper => 8,
            _ => 1,
        }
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
            (driver()?.cuTensorMapEncodeTiled)(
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
        status.to("describe a matrix").map(|()| TileMap(map))
    }

    /// Sets an array to zero.
    pub fn clear(&self, array: &Output<Device>) -> Result<()> {
        let Some(stream) = self.stream else { return Ok(()) };
        let (address, bytes) = (array.pointer().address() as u64, array.bytes());
        // SAFETY: XLA lends these bytes to this call, for work on this stream.
        unsafe { (driver()?.cuMemsetD8Async)(address, 0, bytes, stream as sys::CUstream) }
            .to("clear an array")
    }

    /// Waits for what `launch` starts, and returns whether that set the `u32` it is given. Only an
    /// op that is not `Op::IS_CAPTURABLE` may do so.
    pub fn is_flagged(&self, launch: impl FnOnce(DevicePointer) -> Result<()>) -> Result<bool> {
        let address = self.context.take_flag()?;
        let flag = address as *mut u32;
        // SAFETY: the word is this call's alone, and no kernel has it yet.
        unsafe { flag.write_volatile(0) };
        launch(DevicePointer::NULL.plus(address))?;
        if let Some(stream) = self.stream {
            // SAFETY: the stream is XLA's for this call.
            unsafe { (driver()?.cuStreamSynchronize)(stream as sys::CUstream) }
                .to("wait for a check")?;
        }
        // SAFETY: the kernels that had the word have ended.
        let is_set = unsafe { flag.read_volatile() } != 0;
        self.context.flags.lock().unwrap_or_else(PoisonError::into_inner).push(address);
        Ok(is_set)
    }

    /// Launches a kernel whose one parameter is a struct with the layout of `parameters`.
    pub fn launch<P: Twin>(&self, kernel: Kernel, grid: Grid, parameters: &P) -> Result<()> {
        self.launch_with(Start::InOrder, kernel, grid, parameters)
    }

    pub fn launch_with<P: Twin>(
        &self,
        start: Start,
        kernel: Kernel,
        grid: Grid,
        parameters: &P,
    ) -> Result<()> {
        assert_eq!(kernel.parameters.size, size_of::<P>(), "{kernel} takes another struct");
        let function = self.context.functions.get(&kernel.key(), || self.context.load(&kernel))?;
        let Some(stream) = self.stream else { return Ok(()) };

        let mut pointers = [ptr::from_ref(parameters).cast_mut().cast::<c_void>()];
        // Saturating makes the driver refuse a launch that is too large.
        let narrow = |count| u32::try_from(count).unwrap_or(u32::MAX);
        let mut attribute = match start {
            Start::Together => sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { cooperative: 1 },
            },
            Start::InClusters(blocks) => sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue {
                    clusterDim: sys::CUlaunchAttributeValue_union__bindgen_ty_1 {
                        x: narrow(blocks),
                        y: 1,
                        z: 1,
                    },
                },
            },
            _ => sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            },
        };
        let is_plain =
            start == Start::InOrder || (start == Start::Early && !self.context.can_start_early);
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
            numAttrs: (!is_plain).into(),
        };
        // SAFETY: the function and the stream belong to the current context. The driver copies the
        // parameters before it returns, and compiling the kernel has checked their size. Of host
        // memory, kernels reach only flags.
        let status = unsafe {
            (driver()?.cuLaunchKernelEx)(
                &config,
                function as sys::CUfunction,
                pointers.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        status.to(format_args!("launch {kernel}"))
    }
}
