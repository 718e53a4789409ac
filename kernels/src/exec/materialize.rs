//! Evaluates the columns of a lazy batch into device memory.

use super::sinks;
use super::{LazyBatch, LazyBatches};
use crate::column::{self, Array, Column, DeviceBatch, Layout, Packing, gather_strings};
use crate::error::Result;
use crate::ir::{Expr, Op, function};
use crate::lir::OutputColumn;
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::PhysicalType;

/// The maximum number of columns that one kernel stores.
const MAX_OUTPUTS_PER_KERNEL: usize = 32;
/// The minimum row count at which narrow columns outweigh compiling more kernel variants for their
/// widths.
const MIN_NARROW_PACKING_ROWS: usize = 1 << 20;
/// An expression that exceeds this node count or depth is materialized instead of fused further.
const MAX_FUSED_NODES: u32 = 4096;
const MAX_FUSED_DEPTH: u32 = 96;

/// Whether a string column may be stored as indices into its source array.
#[derive(Clone, Copy)]
pub(super) enum StringStorage {
    Referenced,
    /// By reference only if the source array has no more rows than the result, so that retaining it
    /// is cheap.
    Detached,
    Copied,
}

impl StringStorage {
    fn get_retained_reference(self, expr: &Expr, row_count: usize) -> Option<(&Array, &Expr)> {
        expr.as_string_reference().filter(|(array, _)| match self {
            Self::Referenced => true,
            Self::Detached => array.row_count <= row_count,
            Self::Copied => false,
        })
    }
}

/// Allocates an output for `row_count` values of `value`, stored as `width`-byte offsets from
/// `base`.
fn allocate_output(
    context: &ExecutionContext,
    row_count: usize,
    value: Expr,
    width: usize,
    base: i128,
) -> Result<OutputColumn> {
    let capacity = row_count.next_multiple_of(32);
    let allocate_bit_array = || {
        context
            .allocate_uninitialized(capacity / 8)
            .map(|buffer| Array::new_bitmap(buffer, row_count))
    };
    let values = match value.physical_type() {
        PhysicalType::Bool => allocate_bit_array()?,
        physical_type => Array::new_fixed_width(
            context.allocate_uninitialized(capacity * width)?,
            row_count,
            width,
            physical_type,
            value.range(),
            base,
        ),
    };
    let validity = value.is_nullable().then(allocate_bit_array).transpose()?;
    Ok(OutputColumn {
        value,
        column: Column {
            values,
            validity,
            dictionary: None,
        },
    })
}

/// Stores each expression of `values` as unsigned integers of the paired byte width. NULL is stored
/// as 0.
pub(super) fn materialize_unsigned<const N: usize>(
    context: &ExecutionContext,
    row_count: usize,
    values: [(Expr, usize); N],
) -> Result<[Buffer; N]> {
    let outputs = values
        .into_iter()
        .map(|(value, width)| allocate_output(context, row_count, value, width, 0));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    sinks::store_columns(context, row_count, &outputs)?;
    Ok(std::array::from_fn(|index| {
        outputs[index].column.values.buffer.clone()
    }))
}

/// Returns the array if `expr` is an identity load of a contiguous array with `row_count` rows.
fn as_materialized_array(expr: &Expr, row_count: usize) -> Option<&Array> {
    let (Op::Load(array), [position]) = (expr.op(), expr.args()) else {
        return None;
    };
    let is_strided = matches!(array.layout, Layout::Fixed { width, stride, .. } if width != stride);
    (matches!(position.op(), Op::RowIndex(_)) && array.row_count == row_count && !is_strided)
        .then_some(array)
}

/// Evaluates and stores `exprs` for `row_count` rows. `row_count` must be at least 1.
pub(super) fn materialize_exprs(
    context: &ExecutionContext,
    row_count: usize,
    exprs: &[Expr],
    string_storage: StringStorage,
    packing: Packing,
) -> Result<Vec<Column>> {
    enum ColumnPlan {
        Materialized(Array, Option<Array>),
        Computed(Option<Array>),
        /// The next two outputs are the addresses and lengths of the strings.
        Gathered(i128),
    }

    let mut outputs = Vec::new();
    let mut plans = Vec::new();
    for expr in exprs {
        let (dictionary, value) = match string_storage
            .get_retained_reference(expr, row_count)
            .filter(|_| as_materialized_array(expr, row_count).is_none())
        {
            Some((array, position)) => (Some(array.clone()), position),
            None => (None, expr),
        };
        plans.push(
            if let Some(array) = as_materialized_array(value, row_count) {
                ColumnPlan::Materialized(array.clone(), dictionary)
            } else if value.physical_type() == PhysicalType::String {
                outputs.push(allocate_output(
                    context,
                    row_count,
                    value.call_unary(&function::STRING_ADDRESS),
                    8,
                    0,
                )?);
                outputs.push(allocate_output(
                    context,
                    row_count,
                    value
                        .call_unary(&function::STRING_LENGTH)
                        .if_null(Expr::int(0)),
                    4,
                    0,
                )?);
                ColumnPlan::Gathered(value.range().hi)
            } else {
                let (physical_type, range) = (value.physical_type(), value.range());
                let (width, base) = (
                    packing.choose_width(physical_type, range),
                    Packing::choose_base(physical_type, range),
                );
                outputs.push(allocate_output(
                    context,
                    row_count,
                    value.clone(),
                    width,
                    base,
                )?);
                ColumnPlan::Computed(dictionary)
            },
        );
    }
    for kernel_outputs in outputs.chunks(MAX_OUTPUTS_PER_KERNEL) {
        sinks::store_columns(context, row_count, kernel_outputs)?;
    }

    let mut computed = outputs.into_iter().map(|output| output.column);
    let mut take_next_output = || {
        computed
            .next()
            .expect("`outputs` has an entry for each computed column")
    };
    let build_column = |plan| match plan {
        ColumnPlan::Materialized(values, dictionary) => Ok(Column {
            values,
            validity: None,
            dictionary,
        }),
        ColumnPlan::Computed(dictionary) => Ok(Column {
            dictionary,
            ..take_next_output()
        }),
        ColumnPlan::Gathered(max_length) => {
            let (addresses, lengths) = (take_next_output(), take_next_output().values.buffer);
            Ok(Column {
                values: gather_strings(
                    context,
                    &addresses.values.buffer,
                    &lengths,
                    row_count,
                    max_length,
                )?,
                ..addresses
            })
        }
    };
    plans.into_iter().map(build_column).collect()
}

/// Materializes `value` for `row_count` rows and returns an expression that loads it.
pub(super) fn materialize_expr(
    context: &ExecutionContext,
    row_count: usize,
    value: Expr,
) -> Result<Expr> {
    Ok(LazyBatch::new(row_count, vec![value])
        .materialize_columns(context)?
        .columns
        .swap_remove(0))
}

fn choose_packing(row_count: usize) -> Packing {
    if row_count >= MIN_NARROW_PACKING_ROWS {
        Packing::Narrow
    } else {
        Packing::Uniform
    }
}

impl LazyBatch {
    fn materialize_device_batch(
        self,
        context: &ExecutionContext,
        string_storage: StringStorage,
    ) -> Result<(DeviceBatch, Vec<PhysicalType>)> {
        let physical_types = self.columns.iter().map(Expr::physical_type).collect();
        let Self {
            row_count, columns, ..
        } = self.compact_rows(context)?;
        let columns = if row_count == 0 {
            Vec::new()
        } else {
            materialize_exprs(
                context,
                row_count,
                &columns,
                string_storage,
                choose_packing(row_count),
            )?
        };
        Ok((DeviceBatch { row_count, columns }, physical_types))
    }

    /// Materializes the selected rows for download, copying the strings.
    pub fn into_device_batch(self, context: &ExecutionContext) -> Result<DeviceBatch> {
        Ok(self
            .materialize_device_batch(context, StringStorage::Copied)?
            .0)
    }

    /// Materializes the selected rows so that every column is a load. Strings are not copied.
    pub fn materialize_columns(self, context: &ExecutionContext) -> Result<Self> {
        let (device_batch, physical_types) =
            self.materialize_device_batch(context, StringStorage::Referenced)?;
        Ok(if device_batch.row_count == 0 {
            Self::new_empty(&physical_types)
        } else {
            Self::from_device_batch(&device_batch)
        })
    }

    /// Materializes the batch if an expression exceeds [`MAX_FUSED_NODES`] or [`MAX_FUSED_DEPTH`].
    pub fn materialize_if_too_complex(self, context: &ExecutionContext) -> Result<Self> {
        let is_within_limits = |expr: &Expr| {
            expr.properties().node_count <= MAX_FUSED_NODES
                && expr.properties().depth <= MAX_FUSED_DEPTH
        };
        if self
            .filters
            .iter()
            .chain(&self.columns)
            .all(is_within_limits)
        {
            Ok(self)
        } else {
            self.materialize_columns(context)
        }
    }
}

/// Concatenates batches. Each is materialized when pushed, so that its input chunk can be freed.
#[derive(Default)]
pub(super) struct BatchCollector {
    device_batches: Vec<DeviceBatch>,
    physical_types: Vec<PhysicalType>,
}

impl BatchCollector {
    pub fn push_batch(&mut self, context: &ExecutionContext, batch: LazyBatch) -> Result<()> {
        let (device_batch, physical_types) =
            batch.materialize_device_batch(context, StringStorage::Detached)?;
        self.physical_types = physical_types;
        self.device_batches
            .extend((device_batch.row_count > 0).then_some(device_batch));
        Ok(())
    }

    pub fn get_row_count(&self) -> usize {
        self.device_batches
            .iter()
            .map(|device_batch| device_batch.row_count)
            .sum()
    }

    pub fn get_byte_count(&self) -> usize {
        self.device_batches
            .iter()
            .map(DeviceBatch::get_byte_count)
            .sum()
    }

    /// Returns the nonempty batches that were pushed.
    pub fn into_batches<'a>(self) -> LazyBatches<'a> {
        Box::new(
            self.device_batches
                .into_iter()
                .map(|device_batch| Ok(LazyBatch::from_device_batch(&device_batch))),
        )
    }

    /// Concatenates the pushed batches in order and empties the collector.
    pub fn take_batch(&mut self, context: &ExecutionContext) -> Result<LazyBatch> {
        let row_count = self.get_row_count();
        let mut device_batches = std::mem::take(&mut self.device_batches);
        match &device_batches[..] {
            [] => return Ok(LazyBatch::new_empty(&self.physical_types)),
            [single_batch] => return Ok(LazyBatch::from_device_batch(single_batch)),
            _ => column::check_row_count(row_count)?,
        }
        let mut columns = Vec::new();
        for _ in &self.physical_types {
            let chunks: Vec<_> = device_batches
                .iter_mut()
                .map(|device_batch| device_batch.columns.remove(0))
                .collect();
            columns.push(column::concat_columns(
                context,
                &chunks.iter().collect::<Vec<_>>(),
                choose_packing(row_count),
            )?);
        }
        Ok(LazyBatch::from_device_batch(&DeviceBatch {
            row_count,
            columns,
        }))
    }
}
