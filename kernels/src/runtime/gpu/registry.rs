//! Opens each device once per process, and retries after a transient failure.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::DeviceId;
use crate::error::{Error, Result};

struct OpenAttempt<T> {
    result: Result<T>,
    /// When to retry, or `None` if `result` is permanent.
    expiry: Option<Instant>,
}

impl<T> OpenAttempt<T> {
    fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= Instant::now())
    }
}

/// The result of the latest attempt to open each device.
pub(super) struct DeviceRegistry<T> {
    attempts: Mutex<HashMap<DeviceId, Arc<OnceLock<OpenAttempt<T>>>>>,
    retry_delay: Duration,
}

impl<T: Clone> DeviceRegistry<T> {
    pub fn new(retry_delay: Duration) -> Self {
        Self {
            attempts: Mutex::default(),
            retry_delay,
        }
    }

    /// Returns the cached result for `id`, or calls `open_device`. Success and
    /// [`Error::Unavailable`] are cached permanently. Other errors are cached for `retry_delay`,
    /// because another process may hold the GPU or its memory temporarily.
    pub fn get_or_open(&self, id: &DeviceId, open_device: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut attempts = self.attempts.lock();
        let entry = attempts.entry(id.clone()).or_default();
        if entry.get().is_some_and(OpenAttempt::has_expired) {
            *entry = Arc::default();
        }
        let entry = entry.clone();
        drop(attempts);
        let attempt = entry.get_or_init(|| match open_device() {
            result @ (Ok(_) | Err(Error::Unavailable(_))) => OpenAttempt {
                result,
                expiry: None,
            },
            Err(error) => OpenAttempt {
                result: Err(Error::Unavailable(format!(
                    "GPU {id} did not start: {error}"
                ))),
                expiry: Some(Instant::now() + self.retry_delay),
            },
        });
        attempt.result.clone()
    }

    /// Returns the cached result for `id` without blocking, unless it is missing or has expired.
    pub fn get_cached_result(&self, id: &DeviceId) -> Option<Result<T>> {
        let attempts = self.attempts.lock();
        let attempt = attempts.get(id)?.get()?;
        (!attempt.has_expired()).then(|| attempt.result.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &DeviceId = &DeviceId::Ordinal(0);

    fn open_busy_device() -> Result<u8> {
        Err(Error::Driver("busy".into()))
    }

    #[test]
    fn transient_failure_is_retried_and_success_is_cached() {
        let registry = DeviceRegistry::new(Duration::ZERO);
        let error = registry.get_or_open(ID, open_busy_device).unwrap_err();
        assert!(
            matches!(error, Error::Unavailable(message) if message.starts_with("GPU 0 did not start"))
        );
        assert!(registry.get_cached_result(ID).is_none());
        assert_eq!(registry.get_or_open(ID, || Ok(1)).unwrap(), 1);
        assert_eq!(registry.get_or_open(ID, open_busy_device).unwrap(), 1);
    }

    #[test]
    fn transient_failure_is_cached_during_the_retry_delay() {
        let registry = DeviceRegistry::new(Duration::from_secs(3600));
        assert!(registry.get_or_open(ID, open_busy_device).is_err());
        assert!(registry.get_or_open(ID, || Ok(1)).is_err());
        assert!(matches!(registry.get_cached_result(ID), Some(Err(_))));
    }

    #[test]
    fn missing_driver_is_a_permanent_failure() {
        let registry = DeviceRegistry::new(Duration::ZERO);
        let open_without_driver = || Err(Error::Unavailable("no driver".into()));
        assert!(registry.get_or_open(ID, open_without_driver).is_err());
        assert!(registry.get_or_open(ID, || Ok(1)).is_err());
    }
}
