//! Estimates the cost of a plan without translating it.

use std::time::Duration;

use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, LikeExpr};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion_cuda_kernels::Gpu;

use super::fingerprint::for_each_expr;
use crate::plan_util::{PlanRef, classify_non_compute_node, get_window_exprs};
use crate::runtime::get_core_count;
use crate::{plan_util, source};

/// The assumed time to initialize a device.
const DEVICE_START_TIME: Duration = Duration::from_millis(500);
/// The assumed time to compile a kernel, until the device has measured one.
const DEFAULT_COMPILE_TIME: Duration = Duration::from_millis(80);
/// The cost of uploading a file's pages, as a fraction of the cost of decoding them on the host.
const PAGE_UPLOAD_COST_RATIO: f64 = 0.3;
/// The single-core time to upload one value from host memory.
const UPLOAD_NANOSECONDS_PER_VALUE: f64 = 6.0;

fn divide_among_cores(core_nanoseconds: f64) -> Duration {
    Duration::from_nanos((core_nanoseconds / get_core_count() as f64) as u64)
}

/// A low estimate of a plan's cost on the CPU, used until the plan has been timed.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct CostEstimate {
    /// The total time on a single core.
    core_nanoseconds: f64,
    /// The portion of `core_nanoseconds` that decodes Parquet.
    decode_nanoseconds: f64,
    /// The number of input values that do not come from Parquet.
    host_value_count: f64,
    /// The number of rows that the scans produce.
    pub scanned_row_count: usize,
    operator_count: usize,
    output_row_count: f64,
    /// The largest mean string size per row among the Parquet scans.
    string_bytes_per_row: f64,
}

/// Returns the uncompressed size of the string columns that `scan` reads, according to the footers.
fn estimate_string_bytes(scan: &PlanRef) -> f64 {
    let Some(files) = plan_util::get_file_scan_config(scan) else {
        return 0.0;
    };
    let (statistics, output_schema) = (files.statistics(), scan.schema());
    let columns = files
        .file_schema()
        .fields()
        .iter()
        .zip(&statistics.column_statistics);
    let string_columns = columns.filter(|(field, _)| {
        field.data_type().is_string() && output_schema.fields().find(field.name()).is_some()
    });
    string_columns
        .filter_map(|(_, column)| column.byte_size.get_value())
        .sum::<usize>() as f64
}

impl CostEstimate {
    pub fn get_cpu_time(&self) -> Duration {
        divide_among_cores(self.core_nanoseconds)
    }

    /// Returns the time to compile the kernels and load the input. `started_gpu` is `None` if the
    /// device must be initialized too.
    pub fn get_cold_start_time(&self, started_gpu: Option<&Gpu>) -> Duration {
        let compile_time = started_gpu
            .and_then(Gpu::get_median_compile_time)
            .unwrap_or(DEFAULT_COMPILE_TIME);
        let load_nanoseconds = self.decode_nanoseconds * PAGE_UPLOAD_COST_RATIO
            + self.host_value_count * UPLOAD_NANOSECONDS_PER_VALUE;
        // Each operator needs about one generated kernel, and the fixed kernels count as two more.
        let total_time =
            compile_time * (self.operator_count as u32 + 2) + divide_among_cores(load_nanoseconds);
        // Without measurements from the device, the estimate needs a safety margin.
        started_gpu.map_or((DEVICE_START_TIME + total_time) * 5 / 4, |_| total_time)
    }

    pub fn from_plan(node: &PlanRef) -> Self {
        if node.children().is_empty() {
            let scanned_row_count = source::estimate_row_count(node);
            let value_count = scanned_row_count as f64 * node.schema().fields().len() as f64;
            let (decode_nanoseconds, host_value_count, string_byte_count) =
                if plan_util::is_parquet_scan(node) {
                    let string_byte_count = estimate_string_bytes(node);
                    (
                        value_count * 8.0 + string_byte_count,
                        0.0,
                        string_byte_count,
                    )
                } else {
                    (0.0, value_count, 0.0)
                };
            let core_nanoseconds = if node.fetch().is_some() {
                0.0
            } else {
                decode_nanoseconds
            };
            return Self {
                core_nanoseconds,
                decode_nanoseconds,
                host_value_count,
                scanned_row_count,
                operator_count: 0,
                output_row_count: scanned_row_count as f64,
                string_bytes_per_row: string_byte_count / scanned_row_count.max(1) as f64,
            };
        }
        let (mut cost, mut input_row_count) = (Self::default(), 0.0);
        for child in node.children().into_iter().map(Self::from_plan) {
            cost.core_nanoseconds += child.core_nanoseconds;
            cost.decode_nanoseconds += child.decode_nanoseconds;
            cost.host_value_count += child.host_value_count;
            cost.scanned_row_count = cost
                .scanned_row_count
                .saturating_add(child.scanned_row_count);
            cost.operator_count += child.operator_count;
            cost.output_row_count = cost.output_row_count.max(child.output_row_count);
            cost.string_bytes_per_row = cost.string_bytes_per_row.max(child.string_bytes_per_row);
            input_row_count += child.output_row_count;
        }

        let mut nanoseconds_per_row = 0.0;
        for_each_expr(node, |expr| {
            let is_regex = |binary: &BinaryExpr| binary.op().to_string().contains('~');
            let is_pattern_match =
                expr.is::<LikeExpr>() || expr.downcast_ref::<BinaryExpr>().is_some_and(is_regex);
            nanoseconds_per_row += if is_pattern_match {
                f64::max(20.0, 1.5 * cost.string_bytes_per_row)
            } else if expr.is::<ScalarFunctionExpr>() {
                5.0
            } else {
                0.3
            };
        });
        let aggregate = node.downcast_ref::<AggregateExec>();
        let first_stage_aggregate =
            aggregate.filter(|aggregate| aggregate.mode().input_mode() == AggregateInputMode::Raw);
        if first_stage_aggregate.is_some_and(|aggregate| !aggregate.group_expr().is_empty())
            || node.is::<HashJoinExec>()
        {
            nanoseconds_per_row += 10.0;
        } else if node.is::<SortExec>() && node.fetch().is_none() {
            nanoseconds_per_row += 40.0;
        } else if let Some(functions) = get_window_exprs(node) {
            nanoseconds_per_row += 30.0 * functions.len() as f64;
        }
        cost.core_nanoseconds += nanoseconds_per_row * input_row_count;
        if node.fetch().is_some() && node.pipeline_behavior() == EmissionType::Incremental {
            // The node may finish after its first batch.
            (cost.core_nanoseconds, cost.output_row_count) = (0.0, 0.0);
        }
        cost.operator_count += usize::from(classify_non_compute_node(node).is_none());
        cost.output_row_count *= if first_stage_aggregate.is_some() {
            0.01
        } else if node.is::<FilterExec>() {
            0.2
        } else {
            1.0
        };
        cost
    }
}
