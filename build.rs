//! Compiles the C++ shim against the FFI header that jaxlib ships, and names the release.

use std::{env, fs, path::PathBuf, process::Command};

use walkdir::WalkDir;

const SOURCES: [&str; 2] = ["src", "kernels"];

const FIND_JAXLIB: &str = "from importlib.util import find_spec; print(find_spec('jaxlib').submodule_search_locations[0])";

fn jaxlib_include(python: &str) -> Option<PathBuf> {
    let output = Command::new(python).args(["-c", FIND_JAXLIB]).output().ok()?;
    let include = PathBuf::from(String::from_utf8(output.stdout).ok()?.trim()).join("include");
    include.join("xla/ffi/api/c_api.h").is_file().then_some(include)
}

/// FNV-1a, which unlike the standard hasher is the same with every compiler.
fn hash_of_sources() -> u64 {
    let files = SOURCES.into_iter().flat_map(|folder| WalkDir::new(folder).sort_by_file_name());
    let bytes = files.flatten().flat_map(|file| fs::read(file.path())).flatten();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, x| (hash ^ u64::from(x)).wrapping_mul(0x100_0000_01b3))
}

fn main() {
    let include = env::var("PYO3_PYTHON")
        .into_iter()
        .chain(["python3".into(), "python".into()])
        .find_map(|python| jaxlib_include(&python))
        .expect("XLA's FFI header was not found: set PYO3_PYTHON to a Python with jaxlib>=0.9");

    cxx_build::bridge("src/xla/shim.rs")
        .file("src/xla/shim.cc")
        // As a system header, so that its warnings are not reported as ours.
        .flag("-isystem")
        .flag(include)
        .std("c++17")
        .compile("xla_shim");

    println!("cargo:rerun-if-env-changed=PYO3_PYTHON");
    println!("cargo:rustc-env=JAX_OPS_RELEASE={:016x}", hash_of_sources());
    SOURCES.iter().for_each(|folder| println!("cargo:rerun-if-changed={folder}"));
}
