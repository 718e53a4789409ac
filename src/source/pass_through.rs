//! Pass-through columns, whose types kernels cannot read. They stay on the host, and the device
//! processes row references in their place.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt64Array, new_null_array};
use datafusion::arrow::compute::{concat, interleave, take};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;

/// Host arrays by ID. A clone is cheap, and does not observe later changes.
#[derive(Clone, Default)]
pub(crate) struct PassThroughColumns {
    arrays: Arc<HashMap<u32, ArrayRef>>,
    pub(super) byte_count: usize,
}

impl PassThroughColumns {
    /// Stores `array`, and returns its row references: `array_id << 32 | row`, with its NULLs.
    pub(super) fn insert_array(&mut self, array: &ArrayRef, next_array_id: &AtomicU32) -> ArrayRef {
        let array_id = next_array_id.fetch_add(1, Relaxed);
        Arc::make_mut(&mut self.arrays).insert(array_id, array.clone());
        self.byte_count += array.to_data().get_slice_memory_size().unwrap_or(0);
        let rows = (0..array.len() as i64).map(|row| i64::from(array_id) << 32 | row);
        Arc::new(Int64Array::new(rows.collect(), array.logical_nulls()))
    }

    pub(super) fn merge_from(&mut self, other: &Self) {
        self.byte_count += other.byte_count;
        if !other.arrays.is_empty() {
            Arc::make_mut(&mut self.arrays).extend(
                other
                    .arrays
                    .iter()
                    .map(|(array_id, array)| (*array_id, array.clone())),
            );
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.arrays.is_empty()
    }

    /// Returns the values that `row_references` point to.
    pub fn gather_values(
        &self,
        row_references: &ArrayRef,
        data_type: &DataType,
    ) -> Result<ArrayRef> {
        let null_array = new_null_array(data_type, 1);
        let (mut arrays, mut positions, mut rows) =
            (Vec::<&dyn Array>::new(), HashMap::new(), Vec::new());
        for row_reference in row_references.as_primitive::<Int64Type>() {
            let array_id = row_reference.map(|row_reference| (row_reference >> 32) as u32);
            let next_position = arrays.len();
            let position = *positions.entry(array_id).or_insert(next_position);
            if position == next_position {
                let array =
                    array_id.map_or(Some(&null_array), |array_id| self.arrays.get(&array_id));
                arrays.push(array.ok_or_else(|| {
                    internal_datafusion_err!(
                        "pass-through array {array_id:?} was dropped while rows still reference it"
                    )
                })?);
            }
            rows.push((position, row_reference.unwrap_or(0) as u32 as usize));
        }
        if !contains_dictionary(data_type) {
            return Ok(interleave(&arrays, &rows)?);
        }

        // `interleave` builds a new dictionary, where `take` and `concat` keep a shared one.
        let mut indices_by_array = vec![Vec::new(); arrays.len()];
        for (position, row) in &mut rows {
            let indices = &mut indices_by_array[*position];
            indices.push(*row as u64);
            *row = indices.len() - 1;
        }
        let (mut selections, mut offsets, mut row_count) = (Vec::new(), Vec::new(), 0);
        let null_position = positions.get(&None).copied();
        for (position, indices) in indices_by_array.into_iter().enumerate() {
            offsets.push(row_count);
            if Some(position) != null_position {
                row_count += indices.len();
                selections.push(take(arrays[position], &UInt64Array::from(indices), None)?);
            }
        }
        let selections: Vec<_> = selections.iter().map(AsRef::as_ref).collect();
        // NULL rows share the dictionary too, if there is one.
        let values = match (&selections[..], self.find_array(data_type)) {
            ([], array) => array.unwrap_or(&null_array).clone(),
            _ => concat(&selections)?,
        };
        let get_index = |&(position, row): &(usize, usize)| {
            (Some(position) != null_position).then(|| (offsets[position] + row) as u64)
        };
        let indices: UInt64Array = rows.iter().map(get_index).collect();
        Ok(take(&values, &indices, None)?)
    }

    fn find_array(&self, data_type: &DataType) -> Option<&ArrayRef> {
        self.arrays
            .values()
            .find(|array| array.data_type() == data_type)
    }
}

fn contains_dictionary(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(..) => true,
        DataType::List(field)
        | DataType::LargeList(field)
        | DataType::FixedSizeList(field, _)
        | DataType::Map(field, _) => contains_dictionary(field.data_type()),
        DataType::Struct(fields) => fields
            .iter()
            .any(|field| contains_dictionary(field.data_type())),
        _ => false,
    }
}
