//! Compiles and loads programs, with an LRU cache in memory and a cache on disk.

mod disk;
mod semaphore;
#[cfg(all(test, feature = "emulator"))]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::num::NonZero;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use disk::DiskCache;
pub(super) use disk::create_default_cache_directory;
use semaphore::ExpiringSemaphore;

use super::Program;
use crate::device::{Device, Kernel};
use crate::error::{Error, Result};

/// Each pending compilation has a thread, and a hung compilation never releases it.
const MAX_PENDING_COMPILATIONS: usize = 256;

/// The number of recent compile times from which the median is computed.
const MAX_COMPILE_TIME_SAMPLES: usize = 64;

/// NVRTC recurses over nested expressions.
const COMPILE_STACK_BYTES: usize = 64 << 20;

/// Where the kernels of a program were found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KernelOrigin {
    /// They were already loaded.
    Memory,
    /// They were loaded from the disk cache.
    Disk,
    /// They were compiled.
    Compiled,
}

type Kernels = Arc<[Arc<dyn Kernel>]>;
type CompileResult = Result<(Kernels, KernelOrigin)>;

struct CompilerLimits {
    max_loaded_programs: NonZero<usize>,
    max_disk_bytes: u64,
    max_concurrent_compilations: usize,
    /// A compilation that takes longer is assumed to hang, and no longer blocks others.
    hang_timeout: Duration,
}

impl Default for CompilerLimits {
    fn default() -> Self {
        Self {
            max_loaded_programs: const { NonZero::new(2048).unwrap() },
            max_disk_bytes: 256 << 20,
            max_concurrent_compilations: thread::available_parallelism().map_or(1, NonZero::get),
            hang_timeout: Duration::from_secs(30),
        }
    }
}

/// Compiles each program once, on a background thread.
pub(crate) struct Compiler {
    inner: Arc<CompilerInner>,
}

/// The data shared with the compile threads, which may outlive the [`Compiler`].
struct CompilerInner {
    device: Arc<dyn Device>,
    disk_cache: Option<DiskCache>,
    semaphore: ExpiringSemaphore,
    state: Mutex<CompilerState>,
}

struct CompilerState {
    /// The kernels of each program, or its [`Error::Rejected`], which a retry would repeat.
    loaded_programs: LruCache<Program, Result<Kernels>>,
    pending_compilations: HashMap<Program, Arc<Compilation>>,
    should_ignore_disk: bool,
    /// The most recent compile times, oldest first.
    compile_times: VecDeque<Duration>,
}

/// A compilation whose result several threads can wait for.
#[derive(Default)]
struct Compilation {
    result: Mutex<Option<CompileResult>>,
    finished: Condvar,
}

impl Compiler {
    /// Creates a compiler for `device` that caches its images in `cache_directory`, if given.
    pub(super) fn new(device: Arc<dyn Device>, cache_directory: Option<PathBuf>) -> Self {
        Self::with_limits(device, cache_directory, CompilerLimits::default())
    }

    fn with_limits(
        device: Arc<dyn Device>,
        cache_directory: Option<PathBuf>,
        limits: CompilerLimits,
    ) -> Self {
        let inner = Arc::new(CompilerInner {
            disk_cache: cache_directory.map(|directory| {
                DiskCache::new(
                    directory,
                    &device.get_compiler_identity(),
                    limits.max_disk_bytes,
                )
            }),
            device,
            semaphore: ExpiringSemaphore::new(
                limits.max_concurrent_compilations,
                limits.hang_timeout,
            ),
            state: Mutex::new(CompilerState {
                loaded_programs: LruCache::new(limits.max_loaded_programs),
                pending_compilations: HashMap::new(),
                should_ignore_disk: false,
                compile_times: VecDeque::new(),
            }),
        });
        Self { inner }
    }

    /// Returns the kernels of `program`, in the order of its kernel names.
    ///
    /// Fails with [`Error::Compile`] after `timeout`. The compilation continues, so a later call
    /// may succeed. A zero `timeout` returns a loaded program, or starts compiling a missing one.
    pub(super) fn get_kernels(&self, program: &Program, timeout: Duration) -> CompileResult {
        if let Some(result) = self.inner.state.lock().get_loaded_kernels(program) {
            return result;
        }
        let source = program.build_source()?;
        let mut state = self.inner.state.lock();
        if let Some(result) = state.get_loaded_kernels(program) {
            return result;
        }
        let compilation = match state.pending_compilations.get(program) {
            Some(compilation) => Arc::clone(compilation),
            None => self.start_compilation(&mut state, program, source)?,
        };
        drop(state);
        compilation.wait_for_result(timeout)
    }

    /// Unloads all programs and stops reading the disk cache, so that each is compiled again.
    pub(super) fn clear_cache(&self) {
        let mut state = self.inner.state.lock();
        state.should_ignore_disk = true;
        state.pending_compilations.clear();
        let empty_cache = LruCache::new(state.loaded_programs.cap());
        let loaded_programs = mem::replace(&mut state.loaded_programs, empty_cache);
        // Unloading waits for the device, so it must not block lookups by holding the lock.
        drop(state);
        drop(loaded_programs);
    }

    /// Returns the median compile time of recent generated kernels, or `None` before the first.
    pub(super) fn get_median_compile_time(&self) -> Option<Duration> {
        let mut times = Vec::from(self.inner.state.lock().compile_times.clone());
        times.sort_unstable();
        times.get(times.len() / 2).copied()
    }

    /// Starts compiling `program` unless it is loaded or pending, and returns immediately.
    pub fn compile_in_background(&self, program: &Program) {
        // The launch that requires the program reports any failure.
        let _ = self.get_kernels(program, Duration::ZERO);
    }

    fn start_compilation(
        &self,
        state: &mut CompilerState,
        program: &Program,
        source: String,
    ) -> Result<Arc<Compilation>> {
        if state.pending_compilations.len() >= MAX_PENDING_COMPILATIONS {
            return Err(Error::Compile(format!(
                "the limit of {MAX_PENDING_COMPILATIONS} pending compilations is reached"
            )));
        }
        let compilation = Arc::new(Compilation::default());
        let run_compilation = {
            let (inner, compilation) = (self.inner.clone(), compilation.clone());
            let program = program.clone();
            move || {
                let build_kernels = AssertUnwindSafe(|| inner.build_kernels(&source, &program));
                let result = panic::catch_unwind(build_kernels).unwrap_or_else(|payload| {
                    Err(Error::from_panic("the kernel compiler", payload))
                });
                let _evicted_kernels = inner.record_result(program, &compilation, &result);
                compilation.publish_result(result);
            }
        };
        thread::Builder::new()
            .name("gpu-compile".into())
            .stack_size(COMPILE_STACK_BYTES)
            .spawn(run_compilation)
            .map_err(|error| Error::from_io("cannot start the thread gpu-compile", error))?;
        (state.pending_compilations).insert(program.clone(), Arc::clone(&compilation));
        Ok(compilation)
    }
}

impl CompilerInner {
    /// Loads `program` from the disk cache, or compiles `source` and writes it to that cache.
    fn build_kernels(&self, source: &str, program: &Program) -> CompileResult {
        let disk_cache = self.disk_cache.as_ref();
        let readable_cache = disk_cache.filter(|_| !self.state.lock().should_ignore_disk);
        if let Some(image) = readable_cache.and_then(|cache| cache.read_image(source)) {
            match self.device.load_kernels(&image, program.kernel_names) {
                Ok(kernels) => return Ok((kernels.into(), KernelOrigin::Disk)),
                Err(error) => log::debug!("cannot load a cached kernel: {error}"),
            }
        }
        let (image, compile_time) = self.compile_source(source)?;
        // Fixed programs have no body. They are far larger, and are compiled only once.
        if !program.body.is_empty() {
            self.state.lock().record_compile_time(compile_time);
        }
        let kernels = self.device.load_kernels(&image, program.kernel_names)?;
        if let Some(Err(error)) = disk_cache.map(|cache| cache.write_image(source, &image)) {
            log::debug!("cannot write to the kernel cache: {error}");
        }
        Ok((kernels.into(), KernelOrigin::Compiled))
    }

    fn compile_source(&self, source: &str) -> Result<(Vec<u8>, Duration)> {
        let _permit = self.semaphore.acquire_permit();
        let start = Instant::now();
        Ok((self.device.compile_source(source)?, start.elapsed()))
    }

    /// Caches `result`, unless [`Compiler::clear_cache`] discarded `compilation` or the failure is
    /// transient. Returns the evicted entry, which the caller drops outside the lock.
    fn record_result(
        &self,
        program: Program,
        compilation: &Arc<Compilation>,
        result: &CompileResult,
    ) -> Option<(Program, Result<Kernels>)> {
        let mut state = self.state.lock();
        if !Arc::ptr_eq(state.pending_compilations.get(&program)?, compilation) {
            return None;
        }
        state.pending_compilations.remove(&program);
        let kernels = match result {
            Ok((kernels, _)) => Ok(Arc::clone(kernels)),
            Err(rejection @ Error::Rejected(_)) => Err(rejection.clone()),
            Err(_) => return None,
        };
        state.loaded_programs.push(program, kernels)
    }
}

impl CompilerState {
    fn record_compile_time(&mut self, compile_time: Duration) {
        if self.compile_times.len() == MAX_COMPILE_TIME_SAMPLES {
            self.compile_times.pop_front();
        }
        self.compile_times.push_back(compile_time);
    }

    /// Returns the cached result for `program` and makes it the most recently used.
    fn get_loaded_kernels(&mut self, program: &Program) -> Option<CompileResult> {
        let kernels = self.loaded_programs.get(program)?.clone();
        Some(kernels.map(|kernels| (kernels, KernelOrigin::Memory)))
    }
}

impl Compilation {
    fn publish_result(&self, result: CompileResult) {
        *self.result.lock() = Some(result);
        self.finished.notify_all();
    }

    fn wait_for_result(&self, timeout: Duration) -> CompileResult {
        let mut result = self.result.lock();
        self.finished
            .wait_while_for(&mut result, |result| result.is_none(), timeout);
        (result.clone())
            .unwrap_or_else(|| Err(Error::Compile(format!("timed out after {timeout:?}"))))
    }
}
