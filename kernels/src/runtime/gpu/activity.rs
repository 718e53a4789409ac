//! Tracks how long a device has had no execution context.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Default)]
struct ActivityState {
    context_count: usize,
    idle_time: Duration,
}

#[derive(Default)]
pub(crate) struct ActivityTracker(Arc<Mutex<ActivityState>>);

/// Marks the device as active until it is dropped.
pub(crate) struct ActivityGuard(Arc<Mutex<ActivityState>>);

impl ActivityTracker {
    pub fn register_context(&self) -> ActivityGuard {
        let mut state = self.0.lock();
        state.context_count += 1;
        state.idle_time = Duration::ZERO;
        ActivityGuard(self.0.clone())
    }

    /// Advances the clock by `interval`, and returns the time since the last context was dropped.
    pub(super) fn advance_idle_time(&self, interval: Duration) -> Duration {
        let mut state = self.0.lock();
        if state.context_count == 0 {
            state.idle_time += interval;
        }
        state.idle_time
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        self.0.lock().context_count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(1);

    #[test]
    fn idle_time_starts_when_the_last_context_is_dropped() {
        let tracker = ActivityTracker::default();
        let long_running_guard = tracker.register_context();
        drop(tracker.register_context());
        assert_eq!(tracker.advance_idle_time(100 * INTERVAL), Duration::ZERO);
        drop(long_running_guard);
        assert_eq!(tracker.advance_idle_time(INTERVAL), INTERVAL);
        assert_eq!(tracker.advance_idle_time(INTERVAL), 2 * INTERVAL);
        drop(tracker.register_context());
        assert_eq!(tracker.advance_idle_time(INTERVAL), INTERVAL);
    }
}
