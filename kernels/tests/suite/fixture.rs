//! The test fixture, which executes a plan over Arrow arrays.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Int64Type};
use datafusion_cuda_kernels::ir::{Expr, Plan};
use datafusion_cuda_kernels::{
    DeviceBatch, ExecutionContext, ExecutionSettings, ExecutionStats, Gpu, Result, Source,
    UploadedBatch, execute_plan, get_physical_type,
};

/// A host table: for each column, the arrays that are concatenated to form it.
pub type Columns = Vec<Vec<ArrayRef>>;

/// Creates a table with one array per column.
pub fn create_table<const N: usize>(columns: [ArrayRef; N]) -> Columns {
    columns.map(|column| vec![column]).into()
}

/// Returns a scan of the source at `source_index`, and an expression for each column of `table`.
pub fn create_scan(source_index: usize, table: &Columns) -> (Arc<Plan>, Vec<Expr>) {
    let column_types = table
        .iter()
        .map(|arrays| get_physical_type(arrays[0].data_type()).unwrap());
    let columns: Vec<_> = column_types
        .enumerate()
        .map(|(index, (physical_type, range))| Expr::input(index, physical_type, range))
        .collect();
    (
        Arc::new(Plan::Scan {
            source_index,
            physical_types: columns.iter().map(Expr::physical_type).collect(),
        }),
        columns,
    )
}

struct SingleChunkSource {
    row_count: usize,
    chunk: RefCell<Option<DeviceBatch>>,
}

impl Source for SingleChunkSource {
    fn estimate_row_count(&self) -> usize {
        self.row_count
    }

    fn read_next_chunk(&self) -> Result<Option<DeviceBatch>> {
        Ok(self.chunk.take())
    }
}

/// The downloaded output of a plan.
pub struct ResultSet {
    pub columns: Vec<ArrayRef>,
    /// For each column, whether it had a validity bitmap on the device.
    pub has_validity: Vec<bool>,
}

impl ResultSet {
    pub fn get_integers(&self, column_index: usize) -> Vec<Option<i64>> {
        self.columns[column_index]
            .as_primitive::<Int64Type>()
            .iter()
            .collect()
    }

    pub fn get_booleans(&self, column_index: usize) -> Vec<Option<bool>> {
        self.columns[column_index].as_boolean().iter().collect()
    }
}

pub fn create_context(stats: Arc<ExecutionStats>) -> ExecutionContext {
    let device = std::env::var("DATAFUSION_CUDA_TEST_DEVICE").unwrap_or("emulator".into());
    let settings = ExecutionSettings {
        memory_limit: 1 << 30,
        chunk_rows: None,
        compile_timeout: Duration::from_secs(300),
        profile: false,
    };
    ExecutionContext::new(
        Gpu::open(&device.parse().unwrap()).unwrap(),
        settings,
        stats,
    )
}

pub fn upload_table(context: &ExecutionContext, table: &Columns) -> DeviceBatch {
    let row_count = table[0].iter().map(|array| array.len()).sum();
    DeviceBatch::concat_uploads(
        context,
        &[UploadedBatch::upload_arrays(context, row_count, table).unwrap()],
    )
    .unwrap()
}

pub fn run_plan(plan: &Plan, tables: &[&Columns], output_types: &[DataType]) -> ResultSet {
    try_run_plan(plan, tables, output_types).unwrap()
}

pub fn try_run_plan(
    plan: &Plan,
    tables: &[&Columns],
    output_types: &[DataType],
) -> Result<ResultSet> {
    let stats = Arc::new(ExecutionStats::default());
    let context = create_context(stats.clone());
    let create_source = |table: &&Columns| {
        let table = upload_table(&context, table);
        SingleChunkSource {
            row_count: table.row_count,
            chunk: Some(table).into(),
        }
    };
    let sources: Vec<_> = tables.iter().map(create_source).collect();
    let sources: Vec<_> = sources.iter().map(|source| source as &dyn Source).collect();

    let mut result = ResultSet {
        columns: output_types.iter().map(new_empty_array).collect(),
        has_validity: vec![false; output_types.len()],
    };
    for table in execute_plan(&context, plan, &sources, false)? {
        let table = table?;
        for (index, array) in table
            .download_arrays(&context, 0..table.row_count, output_types)
            .unwrap()
            .iter()
            .enumerate()
        {
            result.columns[index] = concat(&[&result.columns[index], array]).unwrap();
            result.has_validity[index] |= table.columns[index].has_validity_bitmap();
        }
    }
    assert!(stats.kernels_launched.load(Relaxed) > 0);
    Ok(result)
}
