//! Delays process exit until running compilations finish.
//!
//! Compilations run in the background, so one may be in progress at `exit`. That runs NVRTC's
//! static destructors, and the compilation then crashes a process that had otherwise succeeded.

use std::ffi::c_int;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};

/// A hung compilation must not block exit indefinitely.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

static EXIT_STATE: Mutex<ExitState> = Mutex::new(ExitState {
    active_compile_count: 0,
    is_exiting: false,
});
static COMPILE_FINISHED: Condvar = Condvar::new();

struct ExitState {
    active_compile_count: usize,
    is_exiting: bool,
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Blocks `exit` until it is dropped.
pub(super) struct ExitGuard(());

impl ExitGuard {
    pub(super) fn new() -> Result<Self> {
        let mut state = EXIT_STATE.lock();
        if state.is_exiting {
            return Err(Error::Compile("the process is exiting".into()));
        }
        state.active_compile_count += 1;
        atexit(wait_for_compiles);
        Ok(Self(()))
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        EXIT_STATE.lock().active_compile_count -= 1;
        COMPILE_FINISHED.notify_all();
    }
}

/// Registered again for each compilation, because handlers run in reverse order of registration and
/// NVRTC registers destructors lazily.
extern "C" fn wait_for_compiles() {
    let mut state = EXIT_STATE.lock();
    if !state.is_exiting {
        state.is_exiting = true;
        COMPILE_FINISHED.wait_while_for(
            &mut state,
            |state| state.active_compile_count > 0,
            EXIT_TIMEOUT,
        );
    }
}
