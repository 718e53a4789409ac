//! Limits the number of concurrent compilations.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// A semaphore whose permits expire, because a hung compilation cannot be cancelled.
pub(super) struct ExpiringSemaphore {
    lease_duration: Duration,
    /// For each permit, the time from which it is available.
    available_times: Mutex<Vec<Instant>>,
    permit_released: Condvar,
}

/// A permit that is held until it is dropped or expires.
pub(super) struct Permit<'a> {
    semaphore: &'a ExpiringSemaphore,
    index: usize,
    expiry: Instant,
}

impl ExpiringSemaphore {
    pub(super) fn new(permit_count: usize, lease_duration: Duration) -> Self {
        Self {
            lease_duration,
            available_times: Mutex::new(vec![Instant::now(); permit_count.max(1)]),
            permit_released: Condvar::new(),
        }
    }

    pub(super) fn acquire_permit(&self) -> Permit<'_> {
        let mut available_times = self.available_times.lock();
        loop {
            let index = (0..available_times.len()).min_by_key(|index| available_times[*index]);
            let index = index.unwrap_or_default();
            let (earliest_time, now) = (available_times[index], Instant::now());
            if earliest_time <= now {
                available_times[index] = now + self.lease_duration;
                return Permit {
                    semaphore: self,
                    index,
                    expiry: available_times[index],
                };
            }
            self.permit_released
                .wait_until(&mut available_times, earliest_time);
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut available_times = self.semaphore.available_times.lock();
        // A different time means that the lease expired and another thread acquired the permit.
        if available_times[self.index] == self.expiry {
            available_times[self.index] = Instant::now();
            self.semaphore.permit_released.notify_one();
        }
    }
}
