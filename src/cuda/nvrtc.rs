//! Loads NVRTC and compiles kernels to cubin, which a driver older than NVRTC still accepts.
//!
//! The library is opened here by path. cudarc opens it by name, which finds a system toolkit
//! before the one that matches JAX.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::nvrtc::sys::nvrtcProgram as Handle;
use libloading::Library;
use once_cell::sync::OnceCell;

use super::functions::functions;
use super::kernel::{HEADERS, Kernel, Tier};
use super::layout;
use crate::error::{Error, Result};

const HOW_TO_INSTALL: &str = "Run `pip install 'jax-ops[cuda13]'` (or `cuda12`, to match JAX's \
                              plugin), or set JAX_OPS_NVRTC to the path of libnvrtc.so";

/// `NVRTC_ERROR_INVALID_OPTION`. Of our options, only the architecture can be unknown.
const INVALID_OPTION: c_int = 5;

/// Earlier GPUs lack the instructions that order memory among threads.
const OLDEST_CAPABILITY: u32 = 70;

static CANDIDATES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Lists the libraries to try, best first, when NVRTC is first needed.
pub fn set_nvrtc_candidates(paths: Vec<PathBuf>) {
    *CANDIDATES.lock().unwrap_or_else(PoisonError::into_inner) = paths;
}

type Strings = *const *const c_char;

functions! {
    returning c_int;
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcAddNameExpression(Handle, *const c_char);
    nvrtcCompileProgram(Handle, c_int, Strings);
    nvrtcGetLoweredName(Handle, *const c_char, *mut *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut c_char);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut c_char);
}

pub struct Nvrtc {
    pub path: PathBuf,
    pub version: (i32, i32),
    functions: Functions,
    /// Keeps `functions` valid.
    _libraries: Vec<Library>,
}

/// Machine code for one kernel.
pub struct Cubin {
    pub image: Vec<u8>,
    pub symbol: CString,
}

impl Nvrtc {
    /// The first candidate that loads. A failure is not remembered.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceCell<Nvrtc> = OnceCell::new();
        LOADED.get_or_try_init(|| {
            let mut failures = String::new();
            for path in CANDIDATES.lock().unwrap_or_else(PoisonError::into_inner).iter() {
                match Self::open(path) {
                    Ok(nvrtc) => return Ok(nvrtc),
                    Err(error) => {
                        let cause = std::error::Error::source(&error).unwrap_or(&error);
                        failures += &format!("\n  {}: {cause}", path.display());
                    }
                }
            }
            Err(Error::setup(format!(
                "NVRTC, which compiles the GPU kernels, was not found. {HOW_TO_INSTALL}. \
                 Tried:{failures}"
            )))
        })
    }

    fn open(path: &Path) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the files are NVIDIA's libraries, whose initialisers have no preconditions.
        let load = |path: &Path| unsafe { Library::new(path) };
        // NVRTC opens its builtins by name, which works from a wheel only if they are loaded.
        let mut libraries: Vec<_> = builtins_beside(path).flat_map(|path| load(&path)).collect();
        let library = load(path)?;
        let functions = Functions::find(&library)?;
        libraries.push(library);
        let mut version = (0, 0);
        // SAFETY: both pointers are valid for writing.
        unsafe { (functions.nvrtcVersion)(&mut version.0, &mut version.1) };
        Ok(Self { path: path.into(), version, functions, _libraries: libraries })
    }

    /// Compiles for a compute capability, such as 90 for 9.0.
    pub fn compile(kernel: &Kernel, capability: u32) -> Result<Cubin> {
        if capability < OLDEST_CAPABILITY {
            return Err(Error::setup(format!(
                "this GPU is sm_{capability}, and the oldest that the kernels run on is \
                 sm_{OLDEST_CAPABILITY} (Volta). Use a newer one, or set JAX_PLATFORMS=cpu"
            )));
        }
        let nvrtc = Self::get()?;
        let api = &nvrtc.functions;
        let program = Program::new(api, kernel)?;
        let expression = c_string(&kernel.to_string());
        let suffix = if kernel.tier == Tier::Hopper { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{capability}{suffix}");
        let options = [&architecture, "--std=c++17"].map(c_string);

        // SAFETY: the program is live, and the strings outlive the calls.
        let status = unsafe {
            check((api.nvrtcAddNameExpression)(program.handle, expression.as_ptr()))?;
            let options = pointers(&options);
            (api.nvrtcCompileProgram)(program.handle, options.len() as c_int, options.as_ptr())
        };
        if status == INVALID_OPTION {
            let (major, minor) = nvrtc.version;
            return Err(Error::setup(format!(
                "NVRTC {major}.{minor} cannot compile for this GPU (sm_{capability}); another \
                 version is needed. {HOW_TO_INSTALL}"
            )));
        }
        if status != 0 {
            let log = program.read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            return Err(Error::bug(format_args!("{kernel} did not compile:\n{log}")));
        }

        let mut symbol = ptr::null();
        // SAFETY: on success `symbol` is a terminated string that lives as long as the program.
        let symbol = unsafe {
            check((api.nvrtcGetLoweredName)(program.handle, expression.as_ptr(), &mut symbol))?;
            CStr::from_ptr(symbol).to_owned()
        };
        Ok(Cubin { image: program.read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?, symbol })
    }
}

struct Program<'a> {
    api: &'a Functions,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn new(api: &'a Functions, kernel: &Kernel) -> Result<Self> {
        let [text, path] = [&kernel.text(), kernel.source.path].map(c_string);
        let layout = layout::header();
        let generated = [(kernel.generated, "generated.cuh"), (&layout, "layout.cuh")];
        let headers = HEADERS.iter().map(|header| (header.text, header.path)).chain(generated);
        let (texts, paths): (Vec<_>, Vec<_>) =
            headers.map(|(text, path)| (c_string(text), c_string(path))).unzip();
        let mut handle = ptr::null_mut();
        // SAFETY: both arrays hold as many terminated strings as stated, and NVRTC copies them.
        check(unsafe {
            (api.nvrtcCreateProgram)(
                &mut handle,
                text.as_ptr(),
                path.as_ptr(),
                texts.len() as c_int,
                pointers(&texts).as_ptr(),
                pointers(&paths).as_ptr(),
            )
        })?;
        Ok(Self { api, handle })
    }

    /// Reads an output through its pair of NVRTC functions.
    fn read(
        &self,
        get_size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
        get: unsafe extern "C" fn(Handle, *mut c_char) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            check(get_size(self.handle, &mut size))?;
            let mut bytes = vec![0u8; size];
            check(get(self.handle, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

fn builtins_beside(library: &Path) -> impl Iterator<Item = PathBuf> {
    let files = library.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
    files
        .flatten()
        .filter(|file| file.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so"))
        .map(|file| file.path())
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::bug(format_args!("NVRTC returned status {status}"))),
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources and names hold no NUL")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}
