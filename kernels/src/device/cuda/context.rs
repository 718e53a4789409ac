//! A device's primary context, its streams, and their synchronization.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::api::{self, Api, ContextHandle, EventHandle, Status, StreamHandle};
use super::driver::PhysicalDevice;
use crate::error::{Error, Result};

/// Enough streams that the copy engine always has a copy queued.
const UPLOAD_STREAM_COUNT: usize = 4;

/// How a thread waits for a stream.
#[derive(Clone, Copy)]
pub(super) enum WaitMode {
    /// Busy-waits, for the lowest latency.
    Spin,
    /// Blocks, which frees the core.
    Sleep,
}

/// A retained primary context. It is current on a thread only during a driver call, so that other
/// CUDA libraries on that thread keep their own context and device.
pub(super) struct Context {
    device: PhysicalDevice,
    handle: ContextHandle,
    /// The queue, then the upload streams.
    streams: Vec<StreamHandle>,
    next_upload_stream: AtomicUsize,
    /// Reusable events, indexed by [`WaitMode`].
    idle_events: [Mutex<Vec<EventHandle>>; 2],
    /// The first sticky error.
    sticky_error: OnceLock<Error>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver's handles may be used from several threads concurrently.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn new(device: PhysicalDevice) -> Result<Self> {
        let (api, mut handle) = (device.api, ptr::null_mut());
        // SAFETY: the device exists, and `drop` releases the context.
        api.check_status(unsafe { (api.cuDevicePrimaryCtxRetain)(&mut handle, device.handle) })?;
        let mut context = Self {
            device,
            handle,
            streams: Vec::new(),
            next_upload_stream: AtomicUsize::new(0),
            idle_events: Default::default(),
            sticky_error: OnceLock::new(),
        };
        for _ in 0..=UPLOAD_STREAM_COUNT {
            let (mut stream, flags) = (ptr::null_mut(), api::STREAM_NON_BLOCKING);
            // SAFETY: the driver only writes `stream`.
            context.call_driver(|api| unsafe { (api.cuStreamCreate)(&mut stream, flags) })?;
            context.streams.push(stream);
        }
        Ok(context)
    }

    pub(super) fn is_lost(&self) -> bool {
        self.sticky_error.get().is_some()
    }

    /// The stream of all kernels, and of all copies except uploads.
    pub(super) fn queue(&self) -> StreamHandle {
        self.streams[0]
    }

    pub(super) fn select_upload_stream(&self) -> StreamHandle {
        self.streams[1 + self.next_upload_stream.fetch_add(1, Relaxed) % UPLOAD_STREAM_COUNT]
    }

    /// Runs `driver_call` with this context current, then restores the thread's previous context.
    pub(super) fn call_driver(&self, driver_call: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.check_status(self.call_unchecked(driver_call)?)
    }

    /// As [`Context::call_driver`], for a `driver_call` that allocates `byte_count` bytes.
    pub(super) fn call_allocator(
        &self,
        byte_count: usize,
        driver_call: impl FnOnce(&Api) -> Status,
    ) -> Result<()> {
        match self.call_unchecked(driver_call)? {
            api::ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { byte_count }),
            status => self.check_status(status),
        }
    }

    /// Waits for the work that is on `stream` now, and not for work that other threads add later.
    pub(super) fn wait_for_stream(&self, stream: StreamHandle, wait_mode: WaitMode) -> Result<()> {
        self.wait_for_event(stream, wait_mode).or_else(|_| {
            // Queued copies borrow the caller's memory, so a failure to create an event must not
            // end the wait.
            // SAFETY: this context owns `stream`.
            self.call_driver(|api| unsafe { (api.cuStreamSynchronize)(stream) })
        })
    }

    pub(super) fn wait_for_all_streams(&self) -> Result<()> {
        let mut streams = self.streams.iter();
        streams.try_for_each(|stream| self.wait_for_stream(*stream, WaitMode::Spin))
    }

    fn wait_for_event(&self, stream: StreamHandle, wait_mode: WaitMode) -> Result<()> {
        let idle_events = &self.idle_events[wait_mode as usize];
        let reused_event = idle_events.lock().pop();
        let event = reused_event.map_or_else(|| self.create_event(wait_mode), Ok)?;
        // SAFETY: this context owns `stream`, and only this thread uses `event`.
        let result = self.call_driver(|api| unsafe {
            match (api.cuEventRecord)(event, stream) {
                api::SUCCESS => (api.cuEventSynchronize)(event),
                status => status,
            }
        });
        idle_events.lock().push(event);
        result
    }

    fn create_event(&self, wait_mode: WaitMode) -> Result<EventHandle> {
        let flags = match wait_mode {
            WaitMode::Spin => api::EVENT_DISABLE_TIMING,
            WaitMode::Sleep => api::EVENT_DISABLE_TIMING | api::EVENT_BLOCKING_SYNC,
        };
        let mut event = ptr::null_mut();
        // SAFETY: the driver only writes `event`.
        self.call_driver(|api| unsafe { (api.cuEventCreate)(&mut event, flags) })?;
        Ok(event)
    }

    /// Returns the status of `driver_call`, or an error if it was not run.
    fn call_unchecked(&self, driver_call: impl FnOnce(&Api) -> Status) -> Result<Status> {
        if let Some(error) = self.sticky_error.get() {
            return Err(error.clone());
        }
        let api = self.device.api;
        // SAFETY: the context is retained.
        self.check_status(unsafe { (api.cuCtxPushCurrent_v2)(self.handle) })?;
        let status = driver_call(api);
        let mut popped_context = ptr::null_mut();
        // SAFETY: the driver only writes `popped_context`.
        let pop_status = unsafe { (api.cuCtxPopCurrent_v2)(&mut popped_context) };
        // Not returned, because the caller must learn of a resource that `driver_call` created.
        log_failure("restore the CUDA context", self.check_status(pop_status));
        Ok(status)
    }

    fn check_status(&self, status: Status) -> Result<()> {
        self.device.api.check_status(status).inspect_err(|error| {
            if api::STICKY_ERRORS.contains(&status) {
                self.sticky_error.get_or_init(|| error.clone());
            }
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for event in self
            .idle_events
            .iter()
            .flat_map(|events| events.lock().clone())
        {
            // SAFETY: this context owns `event`, and no thread waits for it.
            let result = self.call_driver(|api| unsafe { (api.cuEventDestroy_v2)(event) });
            log_failure("destroy an event", result);
        }
        for stream in &self.streams {
            // SAFETY: this context owns `stream`. The driver lets its queued work finish.
            let result = self.call_driver(|api| unsafe { (api.cuStreamDestroy_v2)(*stream) });
            log_failure("destroy a stream", result);
        }
        // SAFETY: `new` retained the context.
        let status = unsafe { (self.device.api.cuDevicePrimaryCtxRelease_v2)(self.device.handle) };
        log_failure("release the CUDA context", self.check_status(status));
    }
}

/// Logs the error of a cleanup `action`, which cannot return it. A sticky error is also returned by
/// the next driver call.
pub(super) fn log_failure(action: &str, result: Result<()>) {
    if let Err(error) = result {
        log::debug!("could not {action}: {error}");
    }
}
