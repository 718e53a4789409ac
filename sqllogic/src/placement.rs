//! Checks which operators of an executed plan ran on the GPU.

use datafusion_cuda::GpuReport;

use crate::harness::{TestResult, ensure};

/// The entry of an allow list that permits a runtime fallback.
pub const RUNTIME_FALLBACK: &str = "fallback";

/// Checks that only the operators in `allow_list` ran on the CPU. If the list names no operator,
/// at least one must have run on the GPU.
pub fn check_placement(report: &GpuReport, allow_list: &[String]) -> TestResult {
    let fallback = (report.redos > 0).then(|| RUNTIME_FALLBACK.to_string());
    let cpu_operators = report.cpu_operators.iter().chain(&fallback);
    // An entry also permits the corresponding GPU operator to evaluate an expression on the CPU.
    let is_allowed = |name: &str| {
        allow_list
            .iter()
            .any(|entry| name == entry || name.strip_prefix("Gpu") == Some(entry))
    };
    let unexpected: Vec<_> = cpu_operators.filter(|name| !is_allowed(name)).collect();
    ensure!(
        unexpected.is_empty(),
        "{unexpected:?} ran on the CPU, but only {allow_list:?} may"
    );
    let has_allowed_operator = allow_list.iter().any(|entry| entry != RUNTIME_FALLBACK);
    ensure!(
        has_allowed_operator || !report.gpu_operators.is_empty(),
        "no operator ran on the GPU"
    );
    Ok(())
}
