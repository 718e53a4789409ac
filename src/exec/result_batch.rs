//! Converts downloaded result rows to Arrow batches of the plan's schema.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion_cuda_kernels::{HostBatch, get_physical_type};

use super::shared_dictionary::SharedDictionary;
use crate::source::PassThroughColumns;
use crate::translate::get_download_type;

/// Result rows in host memory. Converting them needs no device, so it cannot fail with the device.
pub(super) struct ResultBatch {
    pub rows: HostBatch,
    pub schema: SchemaRef,
    pub pass_through_columns: PassThroughColumns,
    /// For each column, the dictionary to encode it with, if it shares one.
    pub dictionaries: Vec<Option<Arc<SharedDictionary>>>,
    pub _reservation: Arc<MemoryReservation>,
}

impl ResultBatch {
    /// The column at `column_index`, in its download type.
    pub fn widen_column(&self, column_index: usize) -> Result<ArrayRef> {
        let download_type = get_download_type(self.schema.field(column_index).data_type());
        let column = self.rows.to_array(column_index, &download_type);
        column.map_err(|error| internal_datafusion_err!("{error}"))
    }

    pub fn into_record_batches(self) -> Result<Vec<RecordBatch>> {
        let columns = (0..self.schema.fields().len()).map(|index| self.widen_column(index));
        self.build_batches(&columns.collect::<Result<Vec<_>>>()?, self.rows.row_count)
    }

    fn convert_column(&self, column_index: usize, column: &ArrayRef) -> Result<ArrayRef> {
        let data_type = self.schema.field(column_index).data_type();
        match (
            &self.dictionaries[column_index],
            get_physical_type(data_type),
        ) {
            (Some(dictionary), _) => dictionary.encode_column(column, data_type),
            (None, Some(_)) => Ok(cast(column, data_type)?),
            (None, None) => self.pass_through_columns.gather_values(column, data_type),
        }
    }

    fn build_batches(&self, columns: &[ArrayRef], row_count: usize) -> Result<Vec<RecordBatch>> {
        let converted = columns.iter().enumerate();
        let converted = converted.map(|(index, column)| self.convert_column(index, column));
        match converted.collect::<Result<_>>() {
            Ok(columns) => {
                let options = RecordBatchOptions::new().with_row_count(Some(row_count));
                let schema = self.schema.clone();
                Ok(vec![RecordBatch::try_new_with_options(
                    schema, columns, &options,
                )?])
            }
            // Rows from many input batches can overflow narrow dictionary keys or offsets.
            Err(_) if row_count > 1 => {
                let build_slice = |offset, length| {
                    let slices = columns.iter().map(|column| column.slice(offset, length));
                    self.build_batches(&slices.collect::<Vec<_>>(), length)
                };
                let middle = row_count / 2;
                Ok([
                    build_slice(0, middle)?,
                    build_slice(middle, row_count - middle)?,
                ]
                .concat())
            }
            Err(error) => Err(error),
        }
    }
}
