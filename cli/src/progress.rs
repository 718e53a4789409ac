//! Shows a statement's progress on standard error.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda::GpuReport;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// A statement that finishes within this time shows no progress.
const DISPLAY_DELAY: Duration = Duration::from_millis(500);
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

type PlanRef = Arc<dyn ExecutionPlan>;

pub struct Progress {
    progress_bar: ProgressBar,
    plan: Arc<OnceLock<PlanRef>>,
    _ticker: SpawnedTask<()>,
}

impl Progress {
    /// Draws nothing unless standard error is a terminal.
    pub fn spawn_ticker(is_enabled: bool) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
        let target = match is_enabled {
            true => ProgressDrawTarget::stderr(),
            false => ProgressDrawTarget::hidden(),
        };
        let progress_bar = ProgressBar::with_draw_target(None, target)
            .with_style(style.expect("the template is valid"));
        let plan = Arc::default();
        Self {
            _ticker: SpawnedTask::spawn(refresh_progress_bar(
                progress_bar.clone(),
                Arc::clone(&plan),
            )),
            progress_bar,
            plan,
        }
    }

    pub fn set_plan(&self, plan: &PlanRef) {
        self.plan.get_or_init(|| Arc::clone(plan));
    }

    /// Erases the progress bar, before the result or the error is printed.
    pub fn clear_bar(&self) {
        self.progress_bar.finish_and_clear();
    }

    /// Stops drawing without erasing. After Ctrl-C, the cursor is already on the next prompt.
    pub fn stop_drawing(&self) {
        self.progress_bar
            .set_draw_target(ProgressDrawTarget::hidden());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop_drawing();
    }
}

async fn refresh_progress_bar(progress_bar: ProgressBar, plan: Arc<OnceLock<PlanRef>>) {
    tokio::time::sleep(DISPLAY_DELAY).await;
    while !progress_bar.is_hidden() && !progress_bar.is_finished() {
        progress_bar.set_message(
            plan.get()
                .map_or_else(|| "planning".into(), format_progress),
        );
        progress_bar.tick();
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}

/// Sums `output_rows` over the leaves. Memory tables and scans on workers report none.
fn count_scanned_rows(plan: &PlanRef) -> usize {
    match &plan.children()[..] {
        [] => plan
            .metrics()
            .and_then(|metrics| metrics.output_rows())
            .unwrap_or(0),
        children => children.iter().copied().map(count_scanned_rows).sum(),
    }
}

fn format_progress(plan: &PlanRef) -> String {
    let (row_count, report) = (count_scanned_rows(plan) as u64, GpuReport::of(plan));
    let (byte_count, kernel_count) = (report.upload_bytes as u64, report.kernels_launched as u64);
    let counters = [
        (row_count, format!(", {} rows read", HumanCount(row_count))),
        (
            byte_count,
            format!(", {} sent to the GPU", HumanBytes(byte_count)),
        ),
        (
            kernel_count,
            format!(", {} kernels run", HumanCount(kernel_count)),
        ),
    ];
    let nonzero_counters = counters.into_iter().filter(|(count, _)| *count > 0);
    nonzero_counters.fold("running".into(), |message, (_, description)| {
        message + &description
    })
}
