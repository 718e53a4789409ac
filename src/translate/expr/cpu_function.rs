//! Evaluates an unsupported expression with DataFusion on the CPU, inside a GPU subplan.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::exec_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::Volatility;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal, NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion_cuda_kernels::ir::HostFunction;
use datafusion_cuda_kernels::types::PhysicalType;
use datafusion_cuda_kernels::{
    self as kernels, DeviceBatch, Error, ExecutionContext, UploadedBatch, get_physical_type,
};
use tokio::runtime::Handle;

use super::{get_download_type, get_physical_type_and_range};
use crate::plan_util::PhysicalExprRef;
use crate::plan_util::errors::CPU_PLAN_PANIC_CONTEXT;

/// The maximum row count of one evaluation: DataFusion's default batch size.
const MAX_BATCH_ROW_COUNT: usize = 8192;

/// An expression over a subset of an operator's input columns.
#[derive(Debug)]
pub(crate) struct CpuFunction {
    /// The indices of the referenced input columns, in ascending order.
    pub column_indices: Vec<usize>,
    pub result_type: DataType,
    /// The schema of the referenced columns, which the column indices in `expr` refer to.
    schema: SchemaRef,
    expr: PhysicalExprRef,
}

/// Whether the number and order of evaluations of the root node of `expr` are unobservable. A
/// runtime fallback, a background warm-up and the reuse of results for equal arguments require it.
fn is_immutable(expr: &PhysicalExprRef) -> bool {
    match expr.downcast_ref::<ScalarFunctionExpr>() {
        Some(call) => call.fun().signature().volatility == Volatility::Immutable,
        None => {
            expr.is::<Column>()
                || expr.is::<Literal>()
                || expr.is::<BinaryExpr>()
                || expr.is::<CaseExpr>()
                || expr.is::<CastExpr>()
                || expr.is::<TryCastExpr>()
                || expr.is::<InListExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
                || expr.is::<LikeExpr>()
                || expr.is::<NegativeExpr>()
                || expr.is::<NotExpr>()
        }
    }
}

impl CpuFunction {
    /// Returns `None` unless `expr` is immutable, and kernels can read its columns and its result.
    pub fn try_from_expr(expr: &PhysicalExprRef, input: &SchemaRef) -> Option<Self> {
        let mut column_indices: Vec<_> = collect_columns(expr).iter().map(Column::index).collect();
        column_indices.sort_unstable();
        column_indices.dedup();
        let (schema, result_type) = (
            input.project(&column_indices).ok()?,
            expr.data_type(input).ok()?,
        );
        let types = schema.fields().iter().map(|field| field.data_type());
        if column_indices.is_empty()
            || types
                .chain([&result_type])
                .any(|data_type| get_physical_type(data_type).is_none())
            || expr.exists(|node| Ok(!is_immutable(node))).ok()?
        {
            return None;
        }
        let reindex_column = |node: PhysicalExprRef| {
            Ok(match node.downcast_ref::<Column>() {
                Some(column) => {
                    let index = column_indices.partition_point(|index| *index < column.index());
                    Transformed::yes(Arc::new(Column::new(column.name(), index)) as PhysicalExprRef)
                }
                None => Transformed::no(node),
            })
        };
        let expr = expr.clone().transform_up(reindex_column).ok()?.data;
        Some(Self {
            column_indices,
            result_type,
            schema: Arc::new(schema),
            expr,
        })
    }

    fn get_argument_types(&self) -> impl Iterator<Item = &DataType> {
        self.schema.fields().iter().map(|field| field.data_type())
    }

    fn evaluate_batch(&self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<ArrayRef> {
        let slice_and_cast = |(column, data_type): (&ArrayRef, _)| {
            cast(&column.slice(rows.start, rows.len()), data_type)
        };
        let columns = arguments
            .iter()
            .zip(self.get_argument_types())
            .map(slice_and_cast);
        let batch = RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_, _>>()?)?;
        let results = self.expr.evaluate(&batch)?.into_array(rows.len())?;
        if results.len() != rows.len() || *results.data_type() != self.result_type {
            return exec_err!(
                "{} returned {} rows of {}, but {} rows of {} were expected",
                self.expr,
                results.len(),
                results.data_type(),
                rows.len(),
                self.result_type
            );
        }
        Ok(results)
    }

    /// Downloads `rows` of `arguments`, evaluates them and uploads the results.
    fn evaluate_range(
        &self,
        context: &ExecutionContext,
        arguments: &DeviceBatch,
        rows: Range<usize>,
    ) -> kernels::Result<UploadedBatch> {
        let types: Vec<_> = self.get_argument_types().map(get_download_type).collect();
        let arguments = arguments.download_arrays(context, rows.clone(), &types)?;
        let evaluate_batch = |batch| {
            context.check_cancelled()?;
            // The runtime fallback returns DataFusion's error, or its result if it skips the row.
            self.evaluate_batch(&arguments, batch)
                .map_err(|_| Error::RowError)
        };
        let results = split_range(0..rows.len(), MAX_BATCH_ROW_COUNT).map(evaluate_batch);
        let results = results.collect::<kernels::Result<_>>()?;
        UploadedBatch::upload_arrays(context, rows.len(), &[results])
    }
}

fn split_range(rows: Range<usize>, max_length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    rows.step_by(max_length)
        .map(move |start| start..end.min(start + max_length))
}

impl HostFunction for CpuFunction {
    fn physical_type(&self) -> PhysicalType {
        get_physical_type_and_range(&self.result_type).0
    }

    fn call(
        &self,
        context: &ExecutionContext,
        arguments: &DeviceBatch,
    ) -> kernels::Result<kernels::Column> {
        let rows_per_thread = arguments
            .row_count
            .div_ceil(crate::runtime::get_core_count())
            .next_multiple_of(MAX_BATCH_ROW_COUNT);
        let ranges = arguments.split_download_ranges(context)?.into_iter();
        let ranges: Vec<_> = ranges
            .flat_map(|rows| split_range(rows, rows_per_thread))
            .collect();
        let runtime = Handle::try_current().ok();
        let evaluate_ranges = |ranges: &[Range<usize>]| {
            let _runtime_guard = runtime.as_ref().map(Handle::enter);
            let upload_batches = ranges
                .iter()
                .map(|rows| self.evaluate_range(context, arguments, rows.clone()));
            upload_batches.collect::<kernels::Result<Vec<_>>>()
        };
        let thread_results: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> = ranges
                .chunks(ranges.len().div_ceil(crate::runtime::get_core_count()))
                .map(|rows| scope.spawn(|| evaluate_ranges(rows)))
                .collect();
            workers
                .into_iter()
                .map(|worker| {
                    worker
                        .join()
                        .map_err(|payload| Error::from_panic(CPU_PLAN_PANIC_CONTEXT, payload))?
                })
                .collect()
        });
        let mut upload_batches = Vec::new();
        for thread_result in thread_results {
            upload_batches.extend(thread_result?);
        }
        Ok(DeviceBatch::concat_uploads(context, &upload_batches)?
            .columns
            .swap_remove(0))
    }
}
