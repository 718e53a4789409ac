//! A test device that compiles the kernels' CUDA source for the CPU and runs it there.
//!
//! It is designed to expose bugs: threads run in a seeded random order, new memory is filled with
//! nonzero bytes, and an out-of-bounds access or a use after free terminates the process with
//! `SIGSEGV`. Each launch is logged at trace level, so the last log line identifies the kernel.

mod faults;
mod memory;
mod nvrtc_check;
mod scheduler;
#[cfg(test)]
mod tests;
mod toolchain;

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::env;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_LOCAL};
use parking_lot::Mutex;

pub use faults::FaultInjector;
use memory::GuardedMemory;
use nvrtc_check::NvrtcCheck;
use scheduler::{EntryPoint, Scheduler};

use super::{Address, Device, DeviceInfo, Kernel};
use crate::error::{Error, Result};

const CUDA_SHIM: &str = concat!(
    include_str!("../../cuda/emulator/protocol.h"),
    include_str!("../../cuda/emulator.h"),
    "#line 1 \"kernel.cu\"\n",
);

/// Compilation dominates test time, so kernels are neither optimized nor linked to any library.
const KERNEL_OPTIONS: &[&str] = &["-O0", "-nostdlib", "-fsanitize=alignment"];

const TOTAL_MEMORY: usize = 4 << 30;

/// Small, so that grid-stride loops iterate more than once even on small inputs.
const RESIDENT_BLOCK_COUNT: usize = 3;

/// A [`Device`] implemented with the host's C++ compiler and memory.
///
/// `DATAFUSION_CUDA_SEED` seeds the thread order. With `DATAFUSION_CUDA_NVRTC_CHECK=1`, each source
/// must also compile with NVRTC, for its oldest and newest supported architecture; with `all`, for
/// every one.
pub struct Emulator {
    info: DeviceInfo,
    faults: Arc<FaultInjector>,
    /// The lock emulates the device's queue: every operation that is ordered on the queue holds it.
    queue: Arc<Mutex<Scheduler>>,
    allocations: Mutex<BTreeMap<Address, GuardedMemory>>,
    nvrtc: Option<NvrtcCheck>,
}

impl Emulator {
    /// Creates an emulator with its own memory and fault injector.
    pub fn new() -> Result<Self> {
        let seed = env::var("DATAFUSION_CUDA_SEED").map_or(Ok(0), |seed| seed.parse());
        let seed = seed.map_err(|error| {
            Error::Unavailable(format!(
                "DATAFUSION_CUDA_SEED must be an unsigned 64-bit integer: {error}"
            ))
        })?;
        let nvrtc_check_setting = env::var("DATAFUSION_CUDA_NVRTC_CHECK").unwrap_or_default();
        Ok(Self {
            info: DeviceInfo {
                id: "emulator".into(),
                name: "CPU emulator".into(),
                architecture: env::consts::ARCH.into(),
                multiprocessor_count: 2,
                total_memory: TOTAL_MEMORY,
                is_integrated: false,
                driver_version: "none".into(),
                compiler_version: toolchain::get_compiler_version()?,
            },
            faults: Arc::default(),
            queue: Arc::new(Mutex::new(Scheduler::new(seed)?)),
            allocations: Mutex::default(),
            nvrtc: NvrtcCheck::new(&nvrtc_check_setting)?,
        })
    }

    /// Returns the fault injector of this device.
    pub fn fault_injector(&self) -> Arc<FaultInjector> {
        Arc::clone(&self.faults)
    }

    /// Returns the host pointer for `address`. Panics unless the `byte_count` bytes there are in a
    /// live allocation.
    fn resolve_address(&self, address: Address, byte_count: usize) -> *mut u8 {
        let allocations = self.allocations.lock();
        let allocation = allocations.range(..=address).next_back();
        assert!(
            byte_count == 0
                || allocation
                    .is_some_and(|(_, memory)| address + byte_count as u64 <= memory.end() as u64),
            "{byte_count} bytes at {address:#x} are not in a live allocation"
        );
        address as *mut u8
    }
}

fn get_pinned_layout(byte_count: usize) -> Result<Layout> {
    Layout::from_size_align(byte_count.max(1), 64).map_err(|_| Error::OutOfMemory { byte_count })
}

impl Device for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn get_free_memory(&self) -> Result<usize> {
        self.faults.check_context()?;
        Ok(self.faults.get_free_memory())
    }

    fn is_lost(&self) -> bool {
        self.faults.check_context().is_err()
    }

    fn allocate(&self, byte_count: usize) -> Result<Address> {
        assert!(
            byte_count > 0 && byte_count.is_multiple_of(16),
            "the allocation size {byte_count} is not a positive multiple of 16"
        );
        self.faults.reserve_memory(byte_count)?;
        let memory = GuardedMemory::new(byte_count)
            .inspect_err(|_| self.faults.release_memory(byte_count))?;
        // The fill byte is nonzero, and differs between consecutive allocations.
        let fill_byte = (self.faults.allocation_count() * 167 % 255 + 1) as u8;
        // SAFETY: the memory is new and `byte_count` long.
        unsafe { memory.start().write_bytes(fill_byte, byte_count) };
        let address = memory.start() as Address;
        self.allocations.lock().insert(address, memory);
        Ok(address)
    }

    unsafe fn free(&self, address: Address, byte_count: usize) {
        let _queue = self.queue.lock();
        let memory = self.allocations.lock().remove(&address);
        assert!(
            memory.is_some_and(|memory| memory.end() as u64 == address + byte_count as u64),
            "{byte_count} bytes at {address:#x} are not a live allocation"
        );
        self.faults.release_memory(byte_count);
    }

    unsafe fn fill_zeros(&self, address: Address, byte_count: usize) -> Result<()> {
        self.faults.check_context()?;
        let _queue = self.queue.lock();
        if byte_count > 0 {
            // SAFETY: `resolve_address` checks the range.
            unsafe {
                self.resolve_address(address, byte_count)
                    .write_bytes(0, byte_count)
            };
        }
        Ok(())
    }

    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.faults.check_context()?;
        let _queue = self.queue.lock();
        let target = self.resolve_address(address, bytes.len());
        // SAFETY: `resolve_address` checks the range, and no slice points into device memory.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    fn allocate_pinned(&self, byte_count: usize) -> Result<NonNull<u8>> {
        self.faults.check_context()?;
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc_zeroed(get_pinned_layout(byte_count)?) };
        NonNull::new(memory).ok_or(Error::OutOfMemory { byte_count })
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, byte_count: usize) {
        if let Ok(layout) = get_pinned_layout(byte_count) {
            // SAFETY: the caller got this memory from `allocate_pinned`, with the same layout.
            unsafe { alloc::dealloc(memory.as_ptr(), layout) };
        }
    }

    fn upload(&self, pinned: &[u8]) -> Result<Address> {
        let address = self.allocate(pinned.len())?;
        // SAFETY: the allocation is new and as long as the slice.
        unsafe { ptr::copy_nonoverlapping(pinned.as_ptr(), address as *mut u8, pinned.len()) };
        Ok(address)
    }

    unsafe fn download(&self, ranges: &mut [(Address, &mut [u8])]) -> Result<()> {
        self.faults.check_context()?;
        let _queue = self.queue.lock();
        for (address, target) in ranges {
            let source = self.resolve_address(*address, target.len());
            // SAFETY: `resolve_address` checks the range, and no slice points into device memory.
            unsafe { ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) };
        }
        Ok(())
    }

    fn get_compiler_identity(&self) -> String {
        format!(
            "emulator {} {} {:?} {KERNEL_OPTIONS:?} {} {:?}",
            self.info.architecture,
            self.info.compiler_version,
            toolchain::OPTIONS,
            blake3::hash(CUDA_SHIM.as_bytes()),
            self.nvrtc.as_ref().map(NvrtcCheck::get_identity),
        )
    }

    fn compile_source(&self, source: &str) -> Result<Vec<u8>> {
        self.faults.begin_compile()?;
        if let Some(nvrtc) = &self.nvrtc {
            nvrtc.check_source(source)?;
        }
        toolchain::compile_library(&[CUDA_SHIM, source].concat(), KERNEL_OPTIONS)
    }

    fn load_kernels(&self, image: &[u8], names: &[&str]) -> Result<Vec<Arc<dyn Kernel>>> {
        self.faults.check_context()?;
        let library = Arc::new(toolchain::load_library(image, RTLD_LOCAL)?);
        let module = toolchain::get_symbol::<*mut c_void>(&library, "emulator_module")?;
        let load_kernel = |name: &&str| -> Result<Arc<dyn Kernel>> {
            let kernel = toolchain::get_symbol(&library, name)?;
            Ok(Arc::new(EmulatedKernel {
                name: name.to_string(),
                entry_point: EntryPoint { module, kernel },
                queue: Arc::clone(&self.queue),
                faults: self.fault_injector(),
                _library: Arc::clone(&library),
            }))
        };
        names.iter().map(load_kernel).collect()
    }
}

struct EmulatedKernel {
    name: String,
    entry_point: EntryPoint,
    queue: Arc<Mutex<Scheduler>>,
    faults: Arc<FaultInjector>,
    _library: Arc<Library>,
}

impl Kernel for EmulatedKernel {
    fn resident_block_count(&self) -> usize {
        RESIDENT_BLOCK_COUNT
    }

    unsafe fn launch(&self, block_count: usize, arguments: &[u64]) -> Result<()> {
        self.faults.check_context()?;
        let mut scheduler = self.queue.lock();
        log::trace!("launching {} on {block_count} blocks", self.name);
        // SAFETY: the library is loaded and runs only on this scheduler. The caller guarantees
        // the arguments.
        unsafe { scheduler.run_grid(&self.entry_point, block_count, arguments) }
            .map_err(|reason| Error::Internal(format!("kernel {}: {reason}", self.name)))
    }
}
