//! The Rust side of `cuda/emulator/scheduler.cpp`, which runs a kernel's threads as fibers.

use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use libloading::os::unix::RTLD_GLOBAL;
use parking_lot::Mutex;

use super::memory::GuardedMemory;
use super::toolchain;
use crate::device::{BLOCK_THREADS, MAX_ARGUMENTS};
use crate::error::Result;
use crate::types::assert_layout;

const SOURCE: &str = concat!(
    include_str!("../../../cuda/emulator/protocol.h"),
    include_str!("../../../cuda/emulator/scheduler.cpp"),
);

/// Kernels link no libraries. They resolve the scheduler, libm and libgcc through this one.
const OPTIONS: &[&str] = &[
    "-O2",
    "-nostdlib",
    "-Wl,--no-as-needed",
    "-lm",
    "-lgcc_s",
    "-lc",
];

/// Unoptimized stack frames are large, and untouched pages use no memory.
const STACK_BYTES: usize = 512 << 10;

/// The fiber stacks of launches that have ended, a block's in each element. All emulators share them,
/// because each stack takes two of the process's limited memory mappings.
static IDLE_STACKS: Mutex<Vec<Vec<GuardedMemory>>> = Mutex::new(Vec::new());

fn allocate_stacks() -> Result<Vec<GuardedMemory>> {
    (0..BLOCK_THREADS)
        .map(|_| GuardedMemory::new(STACK_BYTES))
        .collect()
}

type RunGridFn = unsafe extern "C" fn(*const Launch) -> *const c_char;

static RUN_GRID: LazyLock<Result<RunGridFn>> = LazyLock::new(|| {
    let image = toolchain::compile_library(SOURCE, OPTIONS)?;
    let library = ManuallyDrop::new(toolchain::load_library(&image, RTLD_GLOBAL)?);
    toolchain::get_symbol(&library, "emulator_run")
});

/// Mirrored in `scheduler.cpp`.
#[repr(C)]
struct Launch {
    module: *mut c_void,
    kernel: *mut c_void,
    arguments: *const u64,
    argument_count: usize,
    stack_tops: *const usize,
    block_count: usize,
    seed: u64,
}

assert_layout!(Launch, size = 56, {
    module: 0, kernel: 8, arguments: 16, argument_count: 24, stack_tops: 32, block_count: 40,
    seed: 48,
});

/// A kernel's address, and that of its image's `emulator_module`.
pub(super) struct EntryPoint {
    pub(super) module: *mut c_void,
    pub(super) kernel: *mut c_void,
}

// SAFETY: only `Scheduler::run_grid` dereferences the pointers, and its caller excludes other
// threads.
unsafe impl Send for EntryPoint {}
// SAFETY: as above.
unsafe impl Sync for EntryPoint {}

/// Runs one launch at a time, and reuses the fiber stacks.
pub(super) struct Scheduler {
    run_grid: RunGridFn,
    seed: u64,
}

impl Scheduler {
    pub(super) fn new(seed: u64) -> Result<Self> {
        Ok(Self {
            run_grid: RUN_GRID.clone()?,
            seed,
        })
    }

    /// Runs a grid to completion, or returns the reason for its failure.
    ///
    /// # Safety
    /// As for `Kernel::launch`. The image must be loaded, and not running on another thread.
    pub(super) unsafe fn run_grid(
        &mut self,
        entry_point: &EntryPoint,
        block_count: usize,
        arguments: &[u64],
    ) -> Result<(), String> {
        if !(1..=i32::MAX as usize).contains(&block_count) || arguments.len() > MAX_ARGUMENTS {
            let word_count = arguments.len();
            return Err(format!(
                "invalid launch with {block_count} blocks and {word_count} argument words"
            ));
        }
        self.seed = self.seed.wrapping_add(1 << 32);
        let idle_stacks = IDLE_STACKS.lock().pop();
        let stacks =
            (idle_stacks.map_or_else(allocate_stacks, Ok)).map_err(|error| error.to_string())?;
        let stack_tops: Vec<_> = stacks.iter().map(GuardedMemory::end).collect();
        let launch = Launch {
            module: entry_point.module,
            kernel: entry_point.kernel,
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
            stack_tops: stack_tops.as_ptr(),
            block_count,
            seed: self.seed,
        };
        // SAFETY: this scheduler owns the stacks, and the caller guarantees the kernel's safety.
        let failure = unsafe { (self.run_grid)(&launch) };
        IDLE_STACKS.lock().push(stacks);
        if failure.is_null() {
            return Ok(());
        }
        // SAFETY: a non-null `failure` is a string literal in a loaded library.
        Err(unsafe { CStr::from_ptr(failure) }.to_string_lossy().into())
    }
}
