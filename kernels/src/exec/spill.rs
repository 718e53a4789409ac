//! Hash-partitions rows by key, and spills the partitions to host memory until they are processed.

use std::iter;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use rayon::prelude::*;

use super::keys::hash_keys;
use super::materialize::materialize_expr;
use super::{LazyBatch, LazyBatches};
use crate::column::{Column, DeviceBatch, UploadedBatch, estimate_upload_bytes};
use crate::error::Result;
use crate::ir::{Expr, function};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

const PARTITION_BITS: u32 = 4;
const PARTITION_COUNT: usize = 1 << PARTITION_BITS;
/// The maximum depth of recursive partitioning. A partition that is still too large at this depth
/// has a single key.
pub(super) const MAX_PARTITION_DEPTH: u32 = 3;
/// If this many rows do not fit, other allocations occupy the device memory, and partitioning does
/// not help.
pub(super) const MIN_PARTITION_ROWS: usize = 4096;

/// Returns the partition index of each row, from hash bits that barely affect the slot in a hash
/// table.
fn get_partition_index(keys: &[Expr], depth: u32) -> Expr {
    let shifted_hash = Expr::call(
        &function::SHIFT_RIGHT,
        [
            hash_keys(keys, true),
            Expr::int(32 + depth * PARTITION_BITS),
        ],
    );
    Expr::call(
        &function::BIT_AND,
        [shifted_hash, Expr::from_usize(PARTITION_COUNT - 1)],
    )
}

fn filter_partitions(batch: LazyBatch, partition_index: Expr) -> impl Iterator<Item = LazyBatch> {
    (0..PARTITION_COUNT).map(move |partition| {
        batch.with_filter(partition_index.equals(&Expr::from_usize(partition)))
    })
}

/// Returns the partitions of `batch`, each as a filter on it.
pub(super) fn partition_batch(
    batch: &LazyBatch,
    keys: &[Expr],
    depth: u32,
) -> impl Iterator<Item = LazyBatch> + use<> {
    filter_partitions(batch.clone(), get_partition_index(keys, depth))
}

/// A few megabytes of rows in host memory.
struct HostSlice {
    row_count: usize,
    byte_count: usize,
    columns: Vec<Vec<ArrayRef>>,
    _reservation: Box<dyn Send + Sync>,
}

fn choose_host_type(column: &Column) -> DataType {
    match column.get_physical_type() {
        PhysicalType::Bool => DataType::Boolean,
        PhysicalType::Int if ValueRange::I32.contains_range(column.values.range) => DataType::Int32,
        PhysicalType::Int if ValueRange::I64.contains_range(column.values.range) => DataType::Int64,
        PhysicalType::Int => DataType::Decimal128(38, 0),
        PhysicalType::F32 => DataType::Float32,
        PhysicalType::F64 => DataType::Float64,
        PhysicalType::String => DataType::Utf8,
    }
}

fn download_slices(
    context: &ExecutionContext,
    device_batch: &DeviceBatch,
) -> Result<Vec<HostSlice>> {
    let data_types: Vec<_> = device_batch.columns.iter().map(choose_host_type).collect();
    let download_slice = |range: std::ops::Range<usize>| {
        let (row_count, columns) = (
            range.len(),
            device_batch.download_arrays(context, range, &data_types)?,
        );
        let byte_count = columns
            .iter()
            .map(|column| estimate_upload_bytes(column))
            .sum();
        let columns = columns.into_iter().map(|column| vec![column]).collect();
        Ok(HostSlice {
            row_count,
            byte_count,
            columns,
            _reservation: (context.reserve_host_memory)(byte_count)?,
        })
    };
    device_batch
        .split_download_ranges(context)?
        .into_par_iter()
        .map(download_slice)
        .collect()
}

/// The slices of each partition.
pub(super) struct SpilledPartitions(Vec<Vec<HostSlice>>);

impl SpilledPartitions {
    /// Spills `batches` to the host. Equal keys get the same partition index on both sides of a
    /// join.
    pub fn try_from_batches(
        context: &ExecutionContext,
        batches: LazyBatches,
        depth: u32,
        get_keys: impl Fn(&LazyBatch) -> Result<Vec<Expr>>,
    ) -> Result<Self> {
        let mut spill = Self(iter::repeat_with(Vec::new).take(PARTITION_COUNT).collect());
        for batch in batches {
            let batch = batch?.compact_rows(context)?;
            if batch.row_count == 0 {
                continue;
            }
            let partition_index = materialize_expr(
                context,
                batch.row_count,
                get_partition_index(&get_keys(&batch)?, depth),
            )?;
            let device_batches = filter_partitions(batch, partition_index)
                .map(|partition| partition.into_device_batch(context))
                .collect::<Result<Vec<_>>>()?;
            let slices = device_batches
                .into_par_iter()
                .map(|device_batch| download_slices(context, &device_batch))
                .collect::<Result<Vec<_>>>()?;
            spill
                .0
                .iter_mut()
                .zip(slices)
                .for_each(|(partition, slices)| partition.extend(slices));
        }
        Ok(spill)
    }

    /// Returns the row count and the chunks of each partition. Chunks are uploaded on demand.
    pub fn into_partitions(
        self,
        context: &ExecutionContext,
    ) -> impl Iterator<Item = (usize, LazyBatches<'_>)> {
        self.0.into_iter().map(move |mut slices| {
            let row_count = slices.iter().map(|slice| slice.row_count).sum();
            let upload_next_chunk = move || {
                let (mut chunk, mut byte_count) = (Vec::new(), 0);
                while let Some(slice) =
                    slices.pop_if(|_| byte_count <= context.settings.memory_limit / 16)
                {
                    byte_count += slice.byte_count.max(slice.row_count);
                    chunk.push(slice);
                }
                (!chunk.is_empty()).then(|| upload_slices(context, chunk))
            };
            (
                row_count,
                Box::new(iter::from_fn(upload_next_chunk)) as LazyBatches,
            )
        })
    }
}

fn upload_slices(context: &ExecutionContext, slices: Vec<HostSlice>) -> Result<LazyBatch> {
    let uploads = slices
        .into_par_iter()
        .map(|slice| UploadedBatch::upload_arrays(context, slice.row_count, &slice.columns));
    Ok(LazyBatch::from_device_batch(&DeviceBatch::concat_uploads(
        context,
        &uploads.collect::<Result<Vec<_>>>()?,
    )?))
}
