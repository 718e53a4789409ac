//! Removes two favourable properties of TPC-H data: rows sorted by key, and dense keys.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::arrow::datatypes::{DataType, FieldRef, Int64Type};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rayon::prelude::*;

use super::BATCH_SIZE;
use crate::Result;

/// Shuffles a table's rows across all its partitions, and scatters its keys.
pub fn scatter_table(partitions: &[Vec<RecordBatch>]) -> Result<Vec<Vec<RecordBatch>>> {
    let batches: Vec<_> = partitions.iter().flatten().collect();
    let mut rows: Vec<_> = (batches.iter().enumerate())
        .flat_map(|(index, batch)| (0..batch.num_rows()).map(move |row| (index, row)))
        .collect();
    let mut rng = SmallRng::seed_from_u64(rows.len() as u64);
    rows.shuffle(&mut rng);
    let gather_rows = |rows: &[(usize, usize)]| {
        let batch = interleave_record_batch(&batches, rows)?;
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let columns = columns
            .map(|(field, column)| rewrite_column(field, column))
            .collect();
        Ok(RecordBatch::try_new(batch.schema(), columns)?)
    };
    rows.par_chunks(rows.len().div_ceil(partitions.len()).max(1))
        .map(|partition| partition.chunks(BATCH_SIZE).map(gather_rows).collect())
        .collect()
}

fn rewrite_column(field: &FieldRef, column: &ArrayRef) -> ArrayRef {
    match field.data_type() {
        DataType::Int64 if field.name().ends_with("key") => Arc::new(
            column
                .as_primitive::<Int64Type>()
                .unary::<_, Int64Type>(scatter_key),
        ),
        // Without compaction, each batch would reference the string buffers of the whole table.
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        _ => Arc::clone(column),
    }
}

/// SplitMix64. Each step is invertible, so distinct keys stay distinct.
fn scatter_key(key: i64) -> i64 {
    let mut bits = (key as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits ^ (bits >> 31)) as i64
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;

    use super::*;

    #[test]
    fn shuffle_keeps_rows_intact_and_changes_only_keys() {
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..100));
        let columns = [("o_orderkey", Arc::clone(&numbers)), ("number", numbers)];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let partitions =
            scatter_table(&[vec![batch.slice(0, 50)], vec![batch.slice(50, 50)]]).unwrap();
        let collect_column = |index| -> Vec<i64> {
            let arrays = partitions.iter().flatten().map(|batch| batch.column(index));
            arrays
                .flat_map(|array| array.as_primitive::<Int64Type>())
                .flatten()
                .collect()
        };
        let (keys, mut numbers) = (collect_column(0), collect_column(1));
        assert_eq!(partitions.len(), 2);
        assert!(numbers[..50].iter().any(|&number| number >= 50));
        assert!(keys.iter().any(|&key| key < -1 << 62) && keys.iter().any(|&key| key > 1 << 62));
        assert!(
            keys.into_iter()
                .eq(numbers.iter().copied().map(scatter_key))
        );
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..100));
    }
}
