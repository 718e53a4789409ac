//! Fault injection for tests that run on the emulator.

use parking_lot::{Condvar, Mutex};

use super::TOTAL_MEMORY;
use crate::error::{Error, Result};

/// The injected faults and the allocation counters of one emulator.
#[derive(Debug, Default)]
pub struct FaultInjector {
    state: Mutex<FaultState>,
    compiles_resumed: Condvar,
}

#[derive(Debug, Default)]
struct FaultState {
    allocation_count: usize,
    failing_allocation_index: Option<usize>,
    live_byte_count: usize,
    external_byte_count: usize,
    should_fail_compiles: bool,
    should_hang_compiles: bool,
    is_context_lost: bool,
}

impl FaultState {
    fn get_free_memory(&self) -> usize {
        (TOTAL_MEMORY - self.live_byte_count).saturating_sub(self.external_byte_count)
    }
}

impl FaultInjector {
    /// Makes one allocation or upload fail, after `skip_count` more have been attempted. `None`
    /// cancels this.
    pub fn fail_allocation(&self, skip_count: Option<usize>) {
        let mut state = self.state.lock();
        state.failing_allocation_index =
            skip_count.map(|skip_count| state.allocation_count.saturating_add(skip_count));
    }

    /// Returns the number of allocations and uploads so far, including failed ones.
    pub fn allocation_count(&self) -> usize {
        self.state.lock().allocation_count
    }

    /// Returns the number of bytes that are allocated and not yet freed.
    pub fn live_byte_count(&self) -> usize {
        self.state.lock().live_byte_count
    }

    /// Makes every compilation fail while `should_fail` is set.
    pub fn fail_compiles(&self, should_fail: bool) {
        self.state.lock().should_fail_compiles = should_fail;
    }

    /// Makes every compilation block while `should_hang` is set.
    pub fn hang_compiles(&self, should_hang: bool) {
        self.state.lock().should_hang_compiles = should_hang;
        self.compiles_resumed.notify_all();
    }

    /// Sets the number of device bytes that other processes use.
    pub fn set_external_memory_usage(&self, byte_count: usize) {
        self.state.lock().external_byte_count = byte_count;
    }

    /// Makes every later call fail, as after a sticky error.
    pub fn lose_context(&self) {
        self.state.lock().is_context_lost = true;
    }

    pub(super) fn check_context(&self) -> Result<()> {
        if self.state.lock().is_context_lost {
            return Err(Error::Driver("the context is lost".into()));
        }
        Ok(())
    }

    pub(super) fn get_free_memory(&self) -> usize {
        self.state.lock().get_free_memory()
    }

    pub(super) fn reserve_memory(&self, byte_count: usize) -> Result<()> {
        self.check_context()?;
        let mut state = self.state.lock();
        let should_fail = state.failing_allocation_index == Some(state.allocation_count);
        state.allocation_count += 1;
        if should_fail || byte_count > state.get_free_memory() {
            return Err(Error::OutOfMemory { byte_count });
        }
        state.live_byte_count += byte_count;
        Ok(())
    }

    pub(super) fn release_memory(&self, byte_count: usize) {
        self.state.lock().live_byte_count -= byte_count;
    }

    pub(super) fn begin_compile(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.compiles_resumed
            .wait_while(&mut state, |state| state.should_hang_compiles);
        if state.should_fail_compiles {
            return Err(Error::Compile("injected compilation failure".into()));
        }
        Ok(())
    }
}
