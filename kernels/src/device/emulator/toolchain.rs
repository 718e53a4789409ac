//! Compiles C++ with the host's compiler and loads the resulting shared library.

use std::ffi::c_int;
use std::io::{self, Write};
use std::process::Command;
use std::sync::LazyLock;
use std::{error, fs};

use libloading::os::unix::{Library, RTLD_NOW};

use crate::error::{Error, Result};

const COMPILER: &str = "c++";

pub(super) const OPTIONS: &[&str] = &[
    "-std=c++17",
    "-pipe",
    "-shared",
    "-fPIC",
    "-nostdinc",
    "-fvisibility=hidden",
    // Match the device's arithmetic and aliasing semantics.
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    // Disable features that need a C++ runtime or slow down code generation.
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    // A shadow stack would not survive the switch between fibers.
    "-fcf-protection=none",
    "-Werror=return-type",
    // Fewer mappings, since thousands of libraries are loaded at once.
    "-Wl,-z,norelro,-z,noseparate-code",
];

/// Returns the first line of the compiler's `--get_compiler_version` output.
pub(super) fn get_compiler_version() -> Result<String> {
    static VERSION: LazyLock<Result<String>> = LazyLock::new(|| {
        let output = Command::new(COMPILER).arg("--version").output();
        let output = output.map_err(|error| {
            Error::Unavailable(format!(
                "the emulator needs `{COMPILER}` on PATH ({error}); install g++ or clang"
            ))
        })?;
        let version_output = String::from_utf8_lossy(&output.stdout);
        Ok(version_output.lines().next().unwrap_or_default().into())
    });
    VERSION.clone()
}

/// Compiles `source` to the bytes of a shared library.
pub(super) fn compile_library(source: &str, options: &[&str]) -> Result<Vec<u8>> {
    let run_compiler = || -> io::Result<Result<Vec<u8>, String>> {
        let directory = tempfile::tempdir()?;
        fs::write(directory.path().join("source.cpp"), source)?;
        let output = Command::new(COMPILER)
            .current_dir(directory.path())
            .args(["source.cpp", "-o", "image.so"])
            .args(OPTIONS)
            .args(options)
            .output()?;
        if !output.status.success() {
            return Ok(Err(String::from_utf8_lossy(&output.stderr).into()));
        }
        fs::read(directory.path().join("image.so")).map(Ok)
    };
    let result = run_compiler()
        .map_err(|error| Error::from_io(format!("cannot run `{COMPILER}`"), error))?;
    result.map_err(|log| match log {
        // If the compiler was killed or ran out of memory or disk space, its log has no source
        // location.
        log if log.contains("kernel.cu:") => Error::Rejected(log),
        log => Error::Compile(log),
    })
}

/// Loads a copy of `image` that shares no data with any other.
pub(super) fn load_library(image: &[u8], scope: c_int) -> Result<Library> {
    // The loader treats a repeated path as the same library, so each file name must be unique.
    let file = tempfile::Builder::new().rand_bytes(16).tempfile();
    let mut file = file.map_err(convert_load_error)?;
    file.write_all(image).map_err(convert_load_error)?;
    // SAFETY: images come from `compile_library`, and have no initialisers.
    unsafe { Library::open(Some(file.path()), RTLD_NOW | scope) }.map_err(convert_load_error)
}

/// Returns the address of the symbol `name`, as a pointer of type `T`.
pub(super) fn get_symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: `T` is a raw pointer or an unsafe function, so the code that uses it must ensure the
    // type.
    let symbol = unsafe { library.get::<T>(name) };
    symbol.map(|symbol| *symbol).map_err(convert_load_error)
}

fn convert_load_error(error: impl error::Error + Send + Sync + 'static) -> Error {
    const CONTEXT: &str = "cannot load an emulated kernel";
    // `libloading` reports the dynamic loader's message only as the source of its error.
    match error.source() {
        Some(cause) => Error::from_io(CONTEXT, cause.to_string()),
        None => Error::from_io(CONTEXT, error),
    }
}
