//! The dictionaries of input columns that have 8-bit or 16-bit keys, for a result to reuse.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use parking_lot::Mutex;

use super::memory_table::MemoryScan;
use crate::plan_util::PlanRef;

/// An input with more dictionaries than this has no single one that DataFusion could rely on.
const MAX_DICTIONARY_COUNT: usize = 256;

/// The number of values that the keys of `data_type` can index, if it is a narrow string
/// dictionary.
pub(crate) fn get_narrow_key_capacity(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Dictionary(key_type, value_type) if value_type.is_string() => {
            let bit_count = key_type.primitive_width().filter(|width| *width <= 2)? * 8;
            Some(1 << (bit_count - usize::from(key_type.is_signed_integer())))
        }
        _ => None,
    }
}

#[derive(Clone)]
pub(crate) struct SourceDictionary {
    pub field: FieldRef,
    pub values: ArrayRef,
}

#[derive(Default)]
pub(super) struct SourceDictionaries(Mutex<Vec<SourceDictionary>>);

impl SourceDictionaries {
    pub fn record_batch(&self, batch: &RecordBatch) {
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            if get_narrow_key_capacity(field.data_type()).is_none() {
                continue;
            }
            let (values, mut recorded) = (column.as_any_dictionary().values(), self.0.lock());
            let data = values.to_data();
            if recorded.len() < MAX_DICTIONARY_COUNT
                && !recorded
                    .iter()
                    .any(|other| other.values.to_data().ptr_eq(&data))
            {
                recorded.push(SourceDictionary {
                    field: field.clone(),
                    values: values.clone(),
                });
            }
        }
    }

    /// Records the dictionaries of a memory table, whose batches a resident scan never reads.
    pub fn record_memory_table(&self, plan: &PlanRef) {
        let first_batch = MemoryScan::try_from_plan(plan).and_then(|scan| match scan {
            MemoryScan::MemorySource(scan) => scan.partitions().iter().flatten().next(),
            MemoryScan::Snapshot(scan) => scan.snapshot.batches.first(),
        });
        first_batch
            .into_iter()
            .for_each(|batch| self.record_batch(batch));
    }

    pub fn to_vec(&self) -> Vec<SourceDictionary> {
        self.0.lock().clone()
    }
}
