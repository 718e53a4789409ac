//! NVIDIA's runtime compiler, loaded dynamically so that one binary supports CUDA 12 and 13.

mod exit;
mod search;

pub use search::add_python_site;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::{env, mem, ptr};

use libloading::Library;

use exit::ExitGuard;

use super::describe_load_error;
use crate::error::{Error, Result};

/// The supported major versions, in order of preference.
const MAJOR_VERSIONS: [u32; 2] = [13, 12];

/// Each compiler option, with the first version that supports it.
const OPTIONS: &[(&CStr, (u32, u32))] = &[
    (c"-std=c++17", (12, 0)),
    (c"--device-int128", (12, 0)),
    // DataFusion rounds after each operation.
    (c"--fmad=false", (12, 0)),
    (c"-default-device", (12, 0)),
    // Variables and functions that are declared, or set, and never used.
    (c"--diag-suppress=177,550", (12, 0)),
    // Omits textures and the device runtime, whose declarations take time to parse.
    (c"--minimal", (12, 4)),
    // Images are cached by the caller.
    (c"--no-cache", (12, 9)),
];

/// Compiled when NVRTC is loaded. This detects a broken installation, and makes NVRTC register its
/// destructors before the [`ExitGuard`] of any background compilation.
const PROBE_KERNEL: &str = r#"
extern "C" __global__ void probe(unsigned* words) {
  for (unsigned i = threadIdx.x; i < words[0]; i += 32) atomicAdd(words + 1, words[i]);
}"#;

/// The status for invalid source, as opposed to memory exhaustion or an internal NVRTC error.
const ERROR_COMPILATION: Status = 6;

type Status = c_int;
type ProgramHandle = *mut c_void;
type CStringArray = *const *const c_char;

/// The two NVRTC functions that return one output of a program.
struct OutputAccessors {
    get_size: unsafe extern "C" fn(ProgramHandle, *mut usize) -> Status,
    get_data: unsafe extern "C" fn(ProgramHandle, *mut u8) -> Status,
}

/// A loaded NVRTC. It needs no driver and no device, and is never unloaded.
pub struct Nvrtc {
    version: (u32, u32),
    architectures: Vec<u32>,
    create_program: unsafe extern "C" fn(
        *mut ProgramHandle,
        *const c_char,
        *const c_char,
        c_int,
        CStringArray,
        CStringArray,
    ) -> Status,
    compile_program: unsafe extern "C" fn(ProgramHandle, c_int, CStringArray) -> Status,
    destroy_program: unsafe extern "C" fn(*mut ProgramHandle) -> Status,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    log: OutputAccessors,
    cubin: OutputAccessors,
    ptx: OutputAccessors,
}

impl Nvrtc {
    /// Loads the library at `DATAFUSION_CUDA_NVRTC` if that is set, or else the first one found
    /// whose major version is at most `max_major`.
    pub fn load(max_major: Option<u32>) -> Result<Self> {
        let is_usable = |major: &u32| max_major.is_none_or(|max| *major <= max);
        let major_versions: Vec<u32> = MAJOR_VERSIONS.into_iter().filter(is_usable).collect();
        let package = match major_versions.first() {
            Some(13) => "nvidia-cuda-nvrtc",
            _ => "nvidia-cuda-nvrtc-cu12",
        };
        let create_error = |problem: String| {
            Error::Unavailable(format!(
                "{problem}. Install NVRTC with `pip install {package}` or with the CUDA toolkit, \
                 or set DATAFUSION_CUDA_NVRTC to the path of its libnvrtc.so"
            ))
        };
        if let Some(path) = env::var_os("DATAFUSION_CUDA_NVRTC").filter(|path| !path.is_empty()) {
            return Self::open_library(Path::new(&path), &major_versions).map_err(|reason| {
                create_error(format!("DATAFUSION_CUDA_NVRTC is unusable: {reason}"))
            });
        }
        let mut problem = "NVRTC, the CUDA kernel compiler, was not found".to_string();
        for path in search::find_candidate_paths(&major_versions) {
            match Self::open_library(&path, &major_versions) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(reason) if path.is_absolute() => {
                    problem = format!("NVRTC is unusable: {reason}");
                }
                Err(_) => {}
            }
        }
        Err(create_error(problem))
    }

    fn open_library(path: &Path, major_versions: &[u32]) -> Result<Self, String> {
        // SAFETY: the file is NVRTC, whose initialisers are sound.
        let library = unsafe { Library::new(path) }.map_err(describe_load_error)?;
        // SAFETY: the library is NVRTC, and stays loaded while `nvrtc` is used.
        let nvrtc = unsafe { Self::bind_symbols(&library) }.map_err(describe_load_error)?;
        let (major, minor) = nvrtc.version;
        if !major_versions.contains(&major) {
            return Err(format!(
                "{} is version {major}.{minor}, but this device requires a major version in \
                 {major_versions:?}",
                path.display()
            ));
        }
        // NVRTC opens its builtins library by name. Outside the loader's search path, that succeeds
        // only if the library is already loaded.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: the file is part of NVRTC.
        mem::forget((library, unsafe { Library::new(&builtins) }));
        let architecture = nvrtc.architectures.first().copied().unwrap_or_default();
        let probe_result = nvrtc.compile_source(PROBE_KERNEL, architecture);
        probe_result.map_err(|error| format!("{}: {error}", path.display()))?;
        log::debug!("using NVRTC {major}.{minor} from {}", path.display());
        Ok(nvrtc)
    }

    /// # Safety
    /// `library` must be NVRTC, and stay loaded while the result is used.
    unsafe fn bind_symbols(library: &Library) -> Result<Self, libloading::Error> {
        type GetVersionFn = unsafe extern "C" fn(*mut u32, *mut u32) -> Status;
        type GetIntegersFn = unsafe extern "C" fn(*mut u32) -> Status;
        // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC reported.
        unsafe {
            let mut version = (0, 0);
            library.get::<GetVersionFn>("nvrtcVersion")?(&mut version.0, &mut version.1);
            let mut architecture_count = 0;
            library.get::<GetIntegersFn>("nvrtcGetNumSupportedArchs")?(&mut architecture_count);
            let mut architectures = vec![0; architecture_count as usize];
            library.get::<GetIntegersFn>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            let bind_output = |name: &str| -> Result<OutputAccessors, libloading::Error> {
                Ok(OutputAccessors {
                    get_size: *library.get(format!("nvrtcGet{name}Size"))?,
                    get_data: *library.get(format!("nvrtcGet{name}"))?,
                })
            };
            Ok(Self {
                version,
                architectures,
                create_program: *library.get("nvrtcCreateProgram")?,
                compile_program: *library.get("nvrtcCompileProgram")?,
                destroy_program: *library.get("nvrtcDestroyProgram")?,
                get_error_string: *library.get("nvrtcGetErrorString")?,
                log: bind_output("ProgramLog")?,
                cubin: bind_output("CUBIN")?,
                ptx: bind_output("PTX")?,
            })
        }
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The architectures that this version supports, such as 90 for `sm_90`.
    pub fn architectures(&self) -> Vec<u32> {
        self.architectures.clone()
    }

    /// Returns a string that identifies all inputs to compilation other than the source and the
    /// architecture.
    pub fn get_identity(&self) -> String {
        format!("nvrtc {:?} {:?}", self.version, self.get_options())
    }

    /// Compiles `source` to a cubin. If this version does not support `architecture`, compiles to
    /// the PTX of the nearest older one, which the driver JIT-compiles.
    pub fn compile_source(&self, source: &str, architecture: u32) -> Result<Vec<u8>> {
        let (target, output) = match self.find_nearest_architecture(architecture)? {
            exact if exact == architecture => (format!("sm_{exact}"), &self.cubin),
            older => (format!("compute_{older}"), &self.ptx),
        };
        let target = to_c_string(format!("--gpu-architecture={target}"))?;
        let mut options: Vec<_> = self.get_options().into_iter().map(CStr::as_ptr).collect();
        options.push(target.as_ptr());

        let _exit_guard = ExitGuard::new()?;
        let program = Program::new(self, &to_c_string(source)?)?;
        // SAFETY: the program and the options are live.
        let status = unsafe {
            (self.compile_program)(program.handle, options.len() as c_int, options.as_ptr())
        };
        if let Err(error) = self.check_status(status) {
            let log = program.read_output(&self.log)?;
            return Err(
                match String::from_utf8_lossy(&log).trim_matches(['\0', '\n']) {
                    "" => error,
                    log if status == ERROR_COMPILATION => Error::Rejected(log.into()),
                    log => Error::Compile(log.into()),
                },
            );
        }
        program.read_output(output)
    }

    /// Returns the newest supported architecture whose code runs on `architecture`.
    fn find_nearest_architecture(&self, architecture: u32) -> Result<u32> {
        let supported = self.architectures.iter().copied();
        let nearest = supported
            .filter(|supported| *supported <= architecture)
            .max();
        nearest.ok_or_else(|| {
            let (major, minor) = self.version;
            Error::Unavailable(format!(
                "sm_{architecture} is too old for NVRTC {major}.{minor}"
            ))
        })
    }

    fn get_options(&self) -> Vec<&'static CStr> {
        let supported = OPTIONS
            .iter()
            .filter(|(_, min_version)| *min_version <= self.version);
        supported.map(|(option, _)| *option).collect()
    }

    fn check_status(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC has a static string for every status, even an unknown one.
        let message = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        Err(Error::Compile(message.to_string_lossy().into()))
    }
}

fn to_c_string(bytes: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(bytes).map_err(|error| Error::Internal(format!("invalid NVRTC argument: {error}")))
}

struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: ProgramHandle,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Nvrtc, source: &CStr) -> Result<Self> {
        let mut handle = ptr::null_mut();
        let (name, no_headers) = (c"kernel.cu".as_ptr(), ptr::null());
        // SAFETY: NVRTC copies the strings, and reads no headers when their count is zero.
        let status = unsafe {
            (nvrtc.create_program)(
                &mut handle,
                source.as_ptr(),
                name,
                0,
                no_headers,
                no_headers,
            )
        };
        nvrtc.check_status(status)?;
        Ok(Self { nvrtc, handle })
    }

    fn read_output(&self, output: &OutputAccessors) -> Result<Vec<u8>> {
        let mut byte_count = 0;
        // SAFETY: the program is live.
        let status = unsafe { (output.get_size)(self.handle, &mut byte_count) };
        self.nvrtc.check_status(status)?;
        let mut bytes = vec![0; byte_count];
        // SAFETY: the buffer has the size that NVRTC reported.
        let status = unsafe { (output.get_data)(self.handle, bytes.as_mut_ptr()) };
        self.nvrtc.check_status(status).map(|()| bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this value owns the program.
        unsafe { (self.nvrtc.destroy_program)(&mut self.handle) };
    }
}
