//! The table functions `gpu_explain`, `gpu_devices` and `gpu_cache`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{
    Session, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::datasource::TableType;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::Expr;
use datafusion_cuda_kernels::{CacheEntry, DeviceId, DeviceStatus, Gpu};

use crate::optimizer::Placement;
use crate::options::GpuOptions;
use crate::report::explain_logical_plan;

pub(crate) fn create_table_functions() -> impl Iterator<Item = (String, Arc<TableFunction>)> {
    let tables = [
        ("gpu_explain", GpuTable::Explain(String::new())),
        ("gpu_devices", GpuTable::Devices),
        ("gpu_cache", GpuTable::Cache),
    ];
    tables.into_iter().map(|(name, table)| {
        (
            name.into(),
            Arc::new(TableFunction::new(name.into(), Arc::new(table))),
        )
    })
}

/// A table function, and also the table that it returns. The rows are computed by `scan`.
#[derive(Debug, Clone)]
enum GpuTable {
    Explain(String),
    Devices,
    Cache,
}

impl TableFunctionImpl for GpuTable {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let get_string_literal = |arg: &Expr| arg.as_literal()?.try_as_str()?.map(String::from);
        match (
            self,
            &args
                .exprs()
                .iter()
                .map(get_string_literal)
                .collect::<Vec<_>>()[..],
        ) {
            (Self::Explain(_), [Some(sql)]) => Ok(Arc::new(Self::Explain(sql.clone()))),
            (Self::Explain(_), _) => {
                plan_err!("gpu_explain takes one string, as in gpu_explain('SELECT 1')")
            }
            (_, []) => Ok(Arc::new(self.clone())),
            _ => plan_err!("gpu_devices and gpu_cache take no arguments"),
        }
    }
}

#[async_trait]
impl TableProvider for GpuTable {
    fn schema(&self) -> SchemaRef {
        match self {
            Self::Explain(_) => Placement::create_record_batch(&[]),
            Self::Devices => create_device_batch(&[]),
            Self::Cache => create_cache_batch(&[]),
        }
        .schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let selected_device = GpuOptions::of(session.config_options()).device;
        let batch = match self {
            Self::Explain(sql) => {
                let state = session.as_any().downcast_ref::<SessionState>();
                let state = state.ok_or_else(|| {
                    plan_datafusion_err!("gpu_explain requires a session of type SessionState")
                })?;
                Placement::create_record_batch(
                    &explain_logical_plan(state, &state.create_logical_plan(sql).await?).await?,
                )
            }
            Self::Devices => {
                let mut device_ids: Vec<_> = (0..Gpu::get_device_count().unwrap_or(0))
                    .map(DeviceId::Ordinal)
                    .collect();
                if !device_ids.contains(&selected_device) {
                    device_ids.push(selected_device);
                }
                create_device_batch(
                    &device_ids
                        .into_iter()
                        .map(|id| (Gpu::describe_device(&id), id))
                        .collect::<Vec<_>>(),
                )
            }
            Self::Cache => create_cache_batch(
                &Gpu::get_if_open(&selected_device)
                    .and_then(Result::ok)
                    .map_or_else(Vec::new, |gpu| gpu.list_resident_columns()),
            ),
        };
        Ok(MemorySourceConfig::try_new_exec(
            &[vec![batch]],
            self.schema(),
            projection.cloned(),
        )?)
    }
}

fn create_string_column<T>(rows: &[T], get_value: impl Fn(&T) -> Option<String>) -> ArrayRef {
    Arc::new(rows.iter().map(get_value).collect::<StringArray>())
}

fn create_integer_column<T>(rows: &[T], get_value: impl Fn(&T) -> Option<usize>) -> ArrayRef {
    Arc::new(
        rows.iter()
            .map(|row| get_value(row).map(|number| number as u64))
            .collect::<UInt64Array>(),
    )
}

fn create_nullable_batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true)))
        .expect("the columns are made from the same rows")
}

impl Placement {
    /// Converts `rows` to the result of `gpu_explain`.
    pub fn create_record_batch(rows: &[Self]) -> RecordBatch {
        create_nullable_batch([
            (
                "operator",
                create_string_column(rows, |row| Some(row.operator.clone())),
            ),
            (
                "device",
                create_string_column(rows, |row| {
                    Some(if row.is_on_gpu { "gpu" } else { "cpu" }.into())
                }),
            ),
            (
                "reason",
                create_string_column(rows, |row| row.reason.clone()),
            ),
        ])
    }
}

fn create_device_batch(
    rows: &[(datafusion_cuda_kernels::Result<DeviceStatus>, DeviceId)],
) -> RecordBatch {
    let statuses: Vec<_> = rows
        .iter()
        .map(|(status, _)| status.as_ref().ok())
        .collect();
    create_nullable_batch([
        (
            "device",
            create_string_column(rows, |(_, id)| Some(id.to_string())),
        ),
        (
            "name",
            create_string_column(&statuses, |status| Some((*status)?.info.name.clone())),
        ),
        (
            "architecture",
            create_string_column(&statuses, |status| {
                Some((*status)?.info.architecture.clone())
            }),
        ),
        (
            "total_memory",
            create_integer_column(&statuses, |status| Some((*status)?.info.total_memory)),
        ),
        (
            "free_memory",
            create_integer_column(&statuses, |status| (*status)?.free_memory),
        ),
        (
            "driver",
            create_string_column(&statuses, |status| {
                Some((*status)?.info.driver_version.clone())
            }),
        ),
        (
            "compiler",
            create_string_column(&statuses, |status| {
                Some((*status)?.info.compiler_version.clone())
            }),
        ),
        (
            "problem",
            create_string_column(rows, |(status, _)| {
                status.as_ref().err().map(ToString::to_string)
            }),
        ),
    ])
}

fn create_cache_batch(rows: &[CacheEntry]) -> RecordBatch {
    create_nullable_batch([
        (
            "source",
            create_string_column(rows, |row| Some(row.source.clone())),
        ),
        (
            "column",
            create_string_column(rows, |row| Some(row.column.clone())),
        ),
        (
            "rows",
            create_integer_column(rows, |row| Some(row.row_count)),
        ),
        (
            "encoding",
            create_string_column(rows, |row| Some(row.encoding.clone())),
        ),
        (
            "bytes",
            create_integer_column(rows, |row| Some(row.byte_count)),
        ),
    ])
}
