//! Uploads Arrow arrays. Integers are narrowed while they are copied to a pinned buffer, because
//! PCIe is slower than the cores that fill it. Many arrays share one transfer.

mod stager;
mod strings;

use arrow::array::{Array as ArrowArray, ArrayRef, AsArray};
use arrow::datatypes::DataType;

use stager::upload_columns;
use strings::get_string_data;

use super::{Column, DeviceBatch, Packing, concat_columns};
use crate::error::Result;
use crate::runtime::ExecutionContext;

/// Rows in device memory whose column slices are not yet concatenated.
#[derive(Debug)]
pub struct UploadedBatch {
    row_count: usize,
    /// The slices of each column.
    columns: Vec<Vec<Column>>,
}

impl UploadedBatch {
    /// Uploads `columns`. Each is a list of arrays with `row_count` rows in total, and with one
    /// data type that has a physical type.
    pub fn upload_arrays(
        context: &ExecutionContext,
        row_count: usize,
        columns: &[Vec<ArrayRef>],
    ) -> Result<Self> {
        Ok(Self {
            row_count,
            columns: upload_columns(context, columns)?,
        })
    }

    /// Returns the number of rows.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub(crate) fn get_column_slices(&self, column_index: usize) -> &[Column] {
        &self.columns[column_index]
    }
}

impl Column {
    /// Uploads `array`, which has at least one row.
    pub(crate) fn upload_array(context: &ExecutionContext, array: &ArrayRef) -> Result<Self> {
        let columns = upload_columns(context, [[array]])?;
        concat_columns(
            context,
            &columns[0].iter().collect::<Vec<_>>(),
            Packing::Uniform,
        )
    }
}

impl DeviceBatch {
    /// Concatenates `batches`, which have at least one row in total.
    pub fn concat_uploads(context: &ExecutionContext, batches: &[UploadedBatch]) -> Result<Self> {
        Self::concat_uploads_with_packing(context, batches, Packing::Uniform)
    }

    pub(crate) fn concat_uploads_with_packing(
        context: &ExecutionContext,
        batches: &[UploadedBatch],
        packing: Packing,
    ) -> Result<Self> {
        let concat_slices = |column_index| {
            let slices: Vec<_> = batches
                .iter()
                .flat_map(|batch| batch.get_column_slices(column_index))
                .collect();
            concat_columns(context, &slices, packing)
        };
        let columns = (0..batches[0].columns.len())
            .map(concat_slices)
            .collect::<Result<_>>()?;
        Ok(Self {
            row_count: batches.iter().map(UploadedBatch::row_count).sum(),
            columns,
        })
    }
}

/// Estimates the size of `array` in bytes, excluding buffer ranges that its rows do not reference.
pub fn estimate_upload_bytes(array: &dyn ArrowArray) -> usize {
    let row_count = array.len();
    match array.data_type() {
        DataType::Utf8View => {
            let samples = array
                .as_string_view()
                .views()
                .iter()
                .step_by(row_count / 16 + 1);
            let (sample_count, sample_bytes) = samples
                .fold((0, 0), |(count, total_bytes), view| {
                    (count + 1, total_bytes + *view as u32 as usize)
                });
            row_count * (4 + sample_bytes / usize::max(sample_count, 1))
        }
        DataType::Utf8 => row_count * 4 + get_string_data(array.as_string::<i32>()).len(),
        DataType::LargeUtf8 => row_count * 4 + get_string_data(array.as_string::<i64>()).len(),
        data_type => row_count * data_type.primitive_width().unwrap_or(8),
    }
}
