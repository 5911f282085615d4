//! Compiles the C++ shim against the FFI header that jaxlib ships, and chooses the CPU code.

use std::{env, path::PathBuf, process::Command};

const FIND_JAXLIB: &str = "from importlib.util import find_spec; print(find_spec('jaxlib').submodule_search_locations[0])";

fn jaxlib_include(python: &str) -> Option<PathBuf> {
    let output = Command::new(python).args(["-c", FIND_JAXLIB]).output().ok()?;
    let include = PathBuf::from(String::from_utf8(output.stdout).ok()?.trim()).join("include");
    include.join("xla/ffi/api/c_api.h").is_file().then_some(include)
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

    println!("cargo:rustc-check-cfg=cfg(x86_features)");
    let is_x86 = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64");
    if is_x86 && env::var_os("CARGO_FEATURE_PORTABLE").is_none() {
        println!("cargo:rustc-cfg=x86_features");
    }

    println!("cargo:rerun-if-env-changed=PYO3_PYTHON");
    for file in ["shim.rs", "shim.cc", "shim.h"] {
        println!("cargo:rerun-if-changed=src/xla/{file}");
    }
}
