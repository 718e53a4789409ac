//! Loads CUDA modules and launches their kernels.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::api::{FunctionHandle, ModuleHandle};
use super::context::{Context, WaitMode, log_failure};
use crate::device::{BLOCK_THREADS, Kernel};
use crate::error::{Error, Result};

/// Loads the named kernels of an image from NVRTC.
pub(super) fn load_kernels(
    context: &Arc<Context>,
    image: &[u8],
    names: &[&str],
    multiprocessor_count: usize,
) -> Result<Vec<Arc<dyn Kernel>>> {
    let mut handle = ptr::null_mut();
    // SAFETY: a cubin contains its own length, and NVRTC terminates PTX with a NUL.
    context.call_allocator(image.len(), |api| unsafe {
        (api.cuModuleLoadData)(&mut handle, image.as_ptr())
    })?;
    let context = Arc::clone(context);
    let module = Arc::new(Module { context, handle });
    names
        .iter()
        .map(|name| Ok(Arc::new(Function::new(&module, name, multiprocessor_count)?) as _))
        .collect()
}

struct Module {
    context: Arc<Context>,
    handle: ModuleHandle,
}

// SAFETY: a module may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: the handle may be used from several threads concurrently.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        let context = &self.context;
        // SAFETY: no kernel of the module can be launched any more, and the queued ones are
        // complete.
        let unload_module =
            |()| context.call_driver(|api| unsafe { (api.cuModuleUnload)(self.handle) });
        let wait_result = context.wait_for_stream(context.queue(), WaitMode::Sleep);
        log_failure("unload kernels", wait_result.and_then(unload_module));
    }
}

struct Function {
    module: Arc<Module>,
    handle: FunctionHandle,
    resident_block_count: usize,
}

// SAFETY: a function may be launched from any thread.
unsafe impl Send for Function {}
// SAFETY: the handle may be used from several threads concurrently.
unsafe impl Sync for Function {}

impl Function {
    fn new(module: &Arc<Module>, name: &str, multiprocessor_count: usize) -> Result<Self> {
        let context = &module.context;
        let name = CString::new(name)
            .map_err(|error| Error::Internal(format!("invalid kernel name {name:?}: {error}")))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, and the driver only writes the handle.
        context.call_driver(|api| unsafe {
            (api.cuModuleGetFunction)(&mut handle, module.handle, name.as_ptr())
        })?;
        let (mut block_count, block_size) = (0, BLOCK_THREADS as c_int);
        // SAFETY: the function is loaded, and the driver only writes the count.
        context.call_driver(|api| unsafe {
            (api.cuOccupancyMaxActiveBlocksPerMultiprocessor)(
                &mut block_count,
                handle,
                block_size,
                0,
            )
        })?;
        Ok(Self {
            module: Arc::clone(module),
            handle,
            resident_block_count: block_count.max(1) as usize * multiprocessor_count,
        })
    }
}

impl Kernel for Function {
    fn resident_block_count(&self) -> usize {
        self.resident_block_count
    }

    unsafe fn launch(&self, block_count: usize, arguments: &[u64]) -> Result<()> {
        let context = &self.module.context;
        let block_count = u32::try_from(block_count).map_err(|_| {
            Error::Internal(format!("the block count {block_count} exceeds u32::MAX"))
        })?;
        let mut parameters = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the kernel's one parameter is a struct of these words, which the driver copies
        // before it returns. The caller guarantees the addresses among them.
        context.call_driver(|api| unsafe {
            (api.cuLaunchKernel)(
                self.handle,
                block_count,
                1,
                1,
                BLOCK_THREADS as u32,
                1,
                1,
                0,
                context.queue(),
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}
