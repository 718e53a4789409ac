//! A query's result set, in a form that can be compared exactly.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuReport;

use crate::harness::{TestResult, ensure, truncate_string};

/// Values formatted as strings, losslessly except for NaN bit patterns. `None` is NULL.
pub type Row = Vec<Option<String>>;

/// The rows of a query, and the executed plan that produced them.
pub struct ResultSet {
    pub rows: Vec<Row>,
    batches: Vec<RecordBatch>,
    plan: Arc<dyn ExecutionPlan>,
}

impl ResultSet {
    pub async fn from_sql(context: &SessionContext, sql: &str) -> Result<Self> {
        let (state, query) = context.sql(sql).await?.into_parts();
        Self::from_logical_plan(&state, &query).await
    }

    pub async fn from_logical_plan(state: &SessionState, query: &LogicalPlan) -> Result<Self> {
        Self::from_physical_plan(state, state.create_physical_plan(query).await?).await
    }

    pub async fn from_physical_plan(
        state: &SessionState,
        plan: Arc<dyn ExecutionPlan>,
    ) -> Result<Self> {
        let batches = collect(Arc::clone(&plan), state.task_ctx()).await?;
        let mut rows = Vec::new();
        for batch in &batches {
            rows.extend(format_rows(batch)?);
        }
        Ok(Self {
            rows,
            batches,
            plan,
        })
    }

    pub fn schema(&self) -> SchemaRef {
        self.plan.schema()
    }

    pub fn get_plan(&self) -> &Arc<dyn ExecutionPlan> {
        &self.plan
    }

    pub fn get_gpu_report(&self) -> GpuReport {
        GpuReport::of(&self.plan)
    }

    pub fn format_plan(&self) -> String {
        format_plan(self.plan.as_ref())
    }

    /// Formats each row as one line of space-separated values.
    pub fn format_lines(&self) -> Vec<String> {
        self.rows.iter().map(format_row).collect()
    }

    /// Checks that the batches are valid Arrow data with the schema that the plan declares.
    pub fn validate_batches(&self) -> TestResult {
        let expected_schema = self.schema();
        for batch in &self.batches {
            let actual_schema = batch.schema();
            ensure!(
                expected_schema.fields() == actual_schema.fields(),
                "the plan declares {expected_schema:?}, but a batch has {actual_schema:?}"
            );
            for column in batch.columns() {
                column.to_data().validate_full()?;
            }
        }
        Ok(())
    }
}

pub fn format_plan(plan: &dyn ExecutionPlan) -> String {
    let text = displayable(plan).indent(false).to_string();
    text.lines()
        .map(|line| truncate_string(line, 400) + "\n")
        .collect()
}

fn format_rows(batch: &RecordBatch) -> Result<Vec<Row>> {
    let options = FormatOptions::new().with_null("NULL");
    let mut rows = vec![Row::new(); batch.num_rows()];
    for column in batch.columns() {
        let formatter = ArrayFormatter::try_new(column, &options)?;
        let nulls = column.logical_nulls();
        for (index, row) in rows.iter_mut().enumerate() {
            let is_valid = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(index));
            row.push(is_valid.then(|| formatter.value(index).to_string()));
        }
    }
    Ok(rows)
}

fn format_row(row: &Row) -> String {
    let values = row.iter().map(|value| value.as_deref().unwrap_or("NULL"));
    values.collect::<Vec<_>>().join(" ")
}

/// Maps each row to its count in `left` minus its count in `right`, omitting zeros.
pub fn diff_row_counts<'a>(left: &'a [Row], right: &'a [Row]) -> BTreeMap<&'a Row, isize> {
    let mut counts = BTreeMap::new();
    for (rows, weight) in [(left, 1), (right, -1)] {
        for row in rows {
            *counts.entry(row).or_default() += weight;
        }
    }
    counts.retain(|_, count| *count != 0);
    counts
}

/// Describes the difference between the unequal row lists `baseline` and `gpu`.
pub fn describe_difference(baseline: &[Row], gpu: &[Row]) -> String {
    let format_truncated = |row: &Row| truncate_string(&format!("{row:?}"), 300);
    let mut text = format!(
        "the baseline returned {} rows, the GPU {}\n",
        baseline.len(),
        gpu.len()
    );
    let count_differences = diff_row_counts(baseline, gpu);
    for (side, sign) in [("the baseline", 1), ("the GPU", -1)] {
        let extra_rows = count_differences
            .iter()
            .filter(|(_, count)| count.signum() == sign);
        for (row, count) in extra_rows.take(5) {
            text += &format!(
                "  {} more from {side}: {}\n",
                count.abs(),
                format_truncated(row)
            );
        }
    }
    if count_differences.is_empty()
        && let Some(row_index) = baseline
            .iter()
            .zip(gpu)
            .position(|(left, right)| left != right)
    {
        let (baseline, gpu) = (
            format_truncated(&baseline[row_index]),
            format_truncated(&gpu[row_index]),
        );
        text += &format!(
            "  the order differs at row {row_index}: the baseline has {baseline}, the GPU {gpu}\n"
        );
    }
    text
}
