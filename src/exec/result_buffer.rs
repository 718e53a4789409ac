//! Holds result rows in host memory until the CPU no longer has to be able to recompute them.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::HashSet;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion_cuda_kernels::{self as kernels, DeviceBatch, ExecutionContext};
use sysinfo::{MemoryRefreshKind, System};

use super::result_batch::ResultBatch;
use super::shared_dictionary::{SharedDictionary, collect_distinct_values};
use crate::plan_util::errors::to_internal_error;
use crate::source::{ScanContext, get_narrow_key_capacity};

/// A result up to this size is always held, and is converted without a change of thread.
const SMALL_RESULT_BYTE_COUNT: usize = 256 << 10;

/// The memory of the machine, or of the process's control group if that is less.
static HOST_MEMORY_BYTE_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let limits = system.cgroup_limits();
    limits.map_or(system.total_memory(), |limits| limits.total_memory) as usize
});

pub(super) struct ResultBuffer {
    schema: SchemaRef,
    batches: Vec<ResultBatch>,
    byte_count: usize,
    max_byte_count: usize,
    /// Covers `batches`, and is released when the last of them has been converted.
    reservation: Arc<MemoryReservation>,
    dictionaries: Vec<Option<Arc<SharedDictionary>>>,
}

impl ResultBuffer {
    /// A buffer of at most `max_byte_count` bytes, an eighth of the host's memory and a quarter of
    /// `pool`, whose other consumers must not fail because of it.
    pub fn new(schema: SchemaRef, pool: &Arc<dyn MemoryPool>, max_byte_count: usize) -> Self {
        Self {
            dictionaries: vec![None; schema.fields().len()],
            schema,
            batches: Vec::new(),
            byte_count: 0,
            max_byte_count: match pool.memory_limit() {
                MemoryLimit::Finite(pool_byte_count) => max_byte_count.min(pool_byte_count / 4),
                _ => max_byte_count,
            },
            reservation: Arc::new(MemoryConsumer::new("GpuResult").register(pool)),
        }
    }

    pub fn get_batch_count(&self) -> usize {
        self.batches.len()
    }

    pub fn is_small(&self) -> bool {
        self.byte_count <= SMALL_RESULT_BYTE_COUNT
    }

    /// Reserves memory for all of `device_batch`. Returns whether it fits beside the rows already held.
    pub fn try_reserve(&mut self, device_batch: &DeviceBatch) -> bool {
        let batch_byte_count = device_batch.get_byte_count().max(device_batch.row_count);
        self.byte_count += batch_byte_count;
        self.is_small()
            || self.byte_count <= self.max_byte_count.min(*HOST_MEMORY_BYTE_COUNT / 8)
                && self.reservation.try_grow(batch_byte_count).is_ok()
    }

    /// Copies `ranges` of `device_batch` from the device.
    pub fn download_rows(
        &mut self,
        context: &Arc<ExecutionContext>,
        scan_context: &ScanContext,
        device_batch: &DeviceBatch,
        ranges: &[Range<usize>],
    ) -> kernels::Result<()> {
        let (context, device_batch) = (context.clone(), Arc::new(device_batch.clone()));
        let copy_range = move |rows| device_batch.copy_to_host(&context, rows);
        let copies = scan_context
            .waiter
            .map_in_parallel(ranges.to_vec(), copy_range)?;
        self.batches
            .extend(copies.into_iter().map(|rows| ResultBatch {
                rows,
                schema: self.schema.clone(),
                pass_through_columns: scan_context.get_pass_through_columns(),
                dictionaries: Vec::new(),
                _reservation: self.reservation.clone(),
            }));
        Ok(())
    }

    /// Empties the buffer.
    pub fn take_batches(
        &mut self,
        scan_context: &ScanContext,
    ) -> kernels::Result<Vec<ResultBatch>> {
        let mut batches = std::mem::take(&mut self.batches);
        (self.byte_count, self.reservation) = (0, Arc::new(self.reservation.new_empty()));
        for (column_index, field) in self.schema.fields().iter().enumerate() {
            if get_narrow_key_capacity(field.data_type()).is_none() || batches.is_empty() {
                continue;
            }
            let scan_batch = move |batch: ResultBatch| {
                let column = batch.widen_column(column_index);
                let values = column.and_then(|column| collect_distinct_values(&column));
                Ok((batch, values.map_err(to_internal_error)?))
            };
            let value_sets: Vec<_>;
            (batches, value_sets) = (scan_context.waiter.map_in_parallel(batches, scan_batch)?)
                .into_iter()
                .unzip();
            let required_values: HashSet<_> = value_sets.into_iter().flatten().collect();
            self.dictionaries[column_index] = SharedDictionary::select_dictionary(
                field,
                required_values,
                self.dictionaries[column_index].take(),
                &scan_context.get_source_dictionaries(),
            )
            .map_err(to_internal_error)?;
        }
        for batch in &mut batches {
            batch.dictionaries.clone_from(&self.dictionaries);
        }
        Ok(batches)
    }
}
