//! Runs asynchronous checks as named libtest-mimic trials.

use std::sync::Arc;

use libtest_mimic::{Arguments, Conclusion, Trial};
use tokio::runtime::Handle;
use tokio::sync::RwLock;

use crate::harness::{Harness, TestReport, TestResult};

/// What a trial requires of its device.
#[derive(Clone, Copy, PartialEq)]
pub enum DeviceAccess {
    /// Other trials may use the device concurrently.
    Shared,
    /// The trial reads or changes device-wide state, such as the cache or the allocated bytes.
    Exclusive,
    /// The trial injects faults, so it is ignored on a real device.
    EmulatorOnly,
}

/// The trials of one run. Must be used inside a Tokio runtime.
pub struct TrialList {
    harness: Harness,
    /// Write-locked by exclusive trials and read-locked by all others.
    device_lock: Arc<RwLock<()>>,
    shared_trials: Vec<Trial>,
    exclusive_trials: Vec<Trial>,
}

impl TrialList {
    pub fn new(harness: &Harness) -> Self {
        Self {
            harness: harness.clone(),
            device_lock: Arc::default(),
            shared_trials: Vec::new(),
            exclusive_trials: Vec::new(),
        }
    }

    /// Adds a trial that awaits `check` once it has `access` to the device. `check` must enforce
    /// its own timeout. On the emulator, it must open a private device unless `access` is `Shared`.
    pub fn add_trial(
        &mut self,
        name: &str,
        access: DeviceAccess,
        check: impl Future<Output = TestResult> + Send + 'static,
    ) {
        let is_real_device = !self.harness.is_emulated();
        let is_exclusive = is_real_device && access == DeviceAccess::Exclusive;
        let (runtime, device_lock) = (Handle::current(), Arc::clone(&self.device_lock));
        let trial = Trial::test(name, move || {
            let _write_guard = is_exclusive.then(|| device_lock.blocking_write());
            let _read_guard = (!is_exclusive).then(|| device_lock.blocking_read());
            Ok(runtime.block_on(check)?)
        });
        let trial = trial.with_ignored_flag(is_real_device && access == DeviceAccess::EmulatorOnly);
        if is_exclusive {
            self.exclusive_trials.push(trial);
        } else {
            self.shared_trials.push(trial);
        }
    }

    /// Whether `arguments` select a trial for execution.
    pub fn has_selected_trial(&self, arguments: &Arguments) -> bool {
        let mut trials = self.shared_trials.iter().chain(&self.exclusive_trials);
        !arguments.list && trials.any(|trial| !arguments.is_filtered_out(trial))
    }

    /// Lists or runs the trials that `arguments` select. Exclusive trials run last, so that they
    /// do not block threads that could run shared trials.
    pub async fn run_selected(mut self, arguments: Arguments) -> TestResult<Conclusion> {
        self.shared_trials.append(&mut self.exclusive_trials);
        let run_trials = move || libtest_mimic::run(&arguments, self.shared_trials);
        Ok(tokio::task::spawn_blocking(run_trials).await?)
    }

    /// Runs all trials on `--jobs` threads, and adds their outcomes to `test_report`.
    pub async fn run_all(self, test_report: &TestReport) -> TestResult {
        let arguments = Arguments {
            test_threads: Some(self.harness.get_job_count()),
            ..Arguments::default()
        };
        let conclusion = self.run_selected(arguments).await?;
        test_report.record_counts(
            conclusion.num_passed as usize,
            conclusion.num_failed as usize,
        );
        Ok(())
    }
}
