//! Compiles `mock_driver.c` and loads it in place of the CUDA driver and NVRTC.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, mem};

use parking_lot::{Mutex, MutexGuard};

/// The ordinal of the mock's integrated GPU, which is its last device.
pub const INTEGRATED_DEVICE: usize = 3;

/// The free memory of each of the mock's devices.
pub const FREE_BYTES: usize = 10 << 30;

pub struct MockDriver {
    library: *mut c_void,
}

// SAFETY: a library handle may be used from any thread.
unsafe impl Send for MockDriver {}

impl MockDriver {
    /// Loads the mock on the first call. The guard serializes tests, which share its counters.
    pub fn lock_instance() -> MutexGuard<'static, Self> {
        static MOCK: LazyLock<Mutex<MockDriver>> = LazyLock::new(|| {
            load_with_soname("libnvrtc.so.13");
            let library = load_with_soname("libcuda.so.1");
            Mutex::new(MockDriver { library })
        });
        MOCK.lock()
    }

    /// Makes the primary context of the device `ordinal`, or no context, current on this thread.
    pub fn set_current_device(&self, ordinal: Option<usize>) {
        let ordinal = ordinal.map_or(-1, |ordinal| ordinal as c_int);
        self.call_function(c"mock_set_current_device", ordinal);
    }

    /// The device of this thread's current context, and the depth of its context stack.
    pub fn get_context_stack(&self) -> (Option<usize>, c_int) {
        let ordinal = self.call_function(c"mock_get_current_device", 0);
        let depth = self.call_function(c"mock_get_stack_depth", 0);
        (ordinal.try_into().ok(), depth)
    }

    /// The reference count of each device's primary context.
    pub fn get_retain_counts(&self) -> Vec<c_int> {
        (0..=INTEGRATED_DEVICE as c_int)
            .map(|ordinal| self.call_function(c"mock_get_retain_count", ordinal))
            .collect()
    }

    /// The number of streams, events, pools and modules that exist.
    pub fn get_live_handle_count(&self) -> c_int {
        self.call_function(c"mock_get_live_handle_count", 0)
    }

    /// The number of copies whose source changed between being queued and being run.
    pub fn get_modified_source_count(&self) -> c_int {
        self.call_function(c"mock_get_modified_source_count", 0)
    }

    /// The number of times that this thread has waited for a stream or an event.
    pub fn get_synchronization_count(&self) -> c_int {
        self.call_function(c"mock_get_synchronization_count", 0)
    }

    fn call_function(&self, name: &CStr, argument: c_int) -> c_int {
        // SAFETY: the library stays loaded, and each `mock_` function takes and returns an int.
        unsafe {
            let symbol = libc::dlsym(self.library, name.as_ptr());
            assert!(!symbol.is_null(), "the mock has no symbol {name:?}");
            mem::transmute::<*mut c_void, extern "C" fn(c_int) -> c_int>(symbol)(argument)
        }
    }
}

/// The dynamic loader resolves a later `dlopen` of `soname` to the library that this loads.
fn load_with_soname(soname: &str) -> *mut c_void {
    let directory = tempfile::tempdir().unwrap();
    let (source_path, library_path) = (
        directory.path().join("mock.c"),
        directory.path().join(soname),
    );
    fs::write(&source_path, include_str!("mock_driver.c")).unwrap();
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"])
        .arg(format!("-Wl,-soname,{soname}"))
        .arg(&source_path)
        .arg("-o")
        .arg(&library_path)
        .status();
    assert!(status.unwrap().success(), "cc failed on mock_driver.c");
    let library_path = CString::new(library_path.as_os_str().as_bytes()).unwrap();
    // SAFETY: the mock has no initializers.
    let library = unsafe { libc::dlopen(library_path.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "dlopen failed on {library_path:?}");
    library
}
