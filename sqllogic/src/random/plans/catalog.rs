//! The tables that generated plans read: a few data sets, each in every storage format.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionContext;
use tokio::sync::Mutex;

use super::relation::Domain;
use crate::harness::TestResult;
use crate::random::column::{
    CATEGORY_COUNT, ColumnGenerator, ColumnSpec, Distribution, NullPattern, ValueRange, create_rng,
};
use crate::random::query::format_list;
use crate::random::table::generate_table;
use crate::result_set::ResultSet;
use crate::session;

pub const REGION_COUNT: usize = 4;
const FILE_COUNT: usize = 4;

/// The columns of every data set.
#[rustfmt::skip]
pub fn list_columns() -> Vec<(Domain, ColumnSpec)> {
    use {DataType::*, Distribution::*, NullPattern::*, ValueRange::*};
    let create_dictionary_type = |key, value| Dictionary(Box::new(key), Box::new(value));
    let columns = [
        (Domain::DenseKey, "id", Int64, RowIndex, Narrow, NonNullable),
        (Domain::DenseKey, "dense", Int32, DenseKey, Narrow, Scattered),
        (Domain::SparseKey, "sparse", Int64, SparseKey, Narrow, Scattered),
        (Domain::StringKey, "name", Utf8View, SparseKey, Narrow, Scattered),
        (Domain::Bucket, "bucket", Int32, Bucket, Narrow, NonNullable),
        (Domain::Region, "region", Utf8, Category(REGION_COUNT), Narrow, NonNullable),
        (Domain::Category, "category", create_dictionary_type(Int8, Utf8), Category(CATEGORY_COUNT), Narrow, Scattered),
        (Domain::Category, "label", create_dictionary_type(Int32, Utf8), Category(CATEGORY_COUNT), Narrow, NonNullable),
        (Domain::Integer, "amount", Int32, ByType, Medium, Runs),
        (Domain::Integer, "rare", Int64, ByType, Narrow, MostlyNull),
        (Domain::Decimal, "price", Decimal128(15, 2), ByType, Narrow, Runs),
        (Domain::ExactFloat, "quarters", Float64, Quarters, Narrow, Runs),
        (Domain::Date, "day", Date32, ByType, Narrow, NoNulls),
        (Domain::Boolean, "flag", Boolean, ByType, Narrow, Scattered),
        (Domain::List, "items", DataType::new_list(Int32, true), ByType, Narrow, Scattered),
        (Domain::Binary, "payload", Binary, ByType, Medium, Scattered),
        (Domain::IntegerDictionary, "code", create_dictionary_type(Int32, Int32), ByType, Narrow, NonNullable),
    ];
    let columns = columns.map(|(domain, name, data_type, distribution, value_range, nulls)| {
        (domain, ColumnSpec { name, data_type, distribution, value_range, nulls })
    });
    columns.into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataSet {
    pub name: &'static str,
    pub row_count: usize,
    /// The number of distinct values of `dense`, `sparse` and `name`.
    pub key_count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    Parquet,
    Csv,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Files whose value ranges overlap.
    Unsorted,
    /// Files that are each sorted by this column, declared with `WITH ORDER`.
    SortedBy(&'static str),
    /// A hive partition for each value of this column.
    PartitionedBy(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TableRef {
    pub data_set: DataSet,
    /// `None` for a memory table.
    pub files: Option<(Format, Layout)>,
}

impl TableRef {
    /// The columns that the storage format can hold.
    pub fn list_columns(self) -> Vec<(Domain, ColumnSpec)> {
        let mut columns = list_columns();
        if matches!(self.files, Some((Format::Csv, _))) {
            columns.retain(|(domain, _)| !domain.is_pass_through());
        }
        columns
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Parquet => "parquet",
            Self::Csv => "csv",
        })
    }
}

impl fmt::Display for TableRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.data_set.name)?;
        match self.files {
            None => Ok(()),
            Some((format, Layout::Unsorted)) => write!(f, "_{format}"),
            Some((format, Layout::SortedBy(key))) => write!(f, "_{format}_sorted_by_{key}"),
            Some((format, Layout::PartitionedBy(key))) => write!(f, "_{format}_hive_by_{key}"),
        }
    }
}

/// Creates each table on first use, and shares it among all plans.
pub struct Catalog {
    seed: u64,
    directory: PathBuf,
    context: SessionContext,
    /// For each table that exists, its SQL definition.
    definitions: Mutex<HashMap<TableRef, String>>,
}

impl Catalog {
    pub fn new(seed: u64, directory: PathBuf) -> Self {
        Self {
            seed,
            directory,
            context: session::create_baseline(1),
            definitions: Mutex::default(),
        }
    }

    /// Creates those of `tables` that do not exist yet. Returns the definitions of all of them.
    pub async fn create_tables(&self, tables: &[TableRef]) -> TestResult<String> {
        let mut definitions = self.definitions.lock().await;
        let mut script = String::new();
        for &table in tables {
            let source = TableRef {
                files: None,
                ..table
            };
            for table in [source, table] {
                if definitions.contains_key(&table) {
                    continue;
                }
                let definition = match table.files {
                    None => self.create_memory_table(table.data_set)?,
                    Some((format, layout)) => self.create_file_table(table, format, layout).await?,
                };
                definitions.insert(table, definition);
            }
            script += &format!("{}\n", definitions[&table]);
        }
        Ok(script)
    }

    /// A session with default settings and one partition, which shares the catalog's tables.
    pub fn create_session(&self) -> SessionContext {
        SessionContext::new_with_state(self.context.state())
    }

    fn create_memory_table(&self, data_set: DataSet) -> TestResult<String> {
        let DataSet {
            name, row_count, ..
        } = data_set;
        let columns = list_columns().into_iter().map(|(_, spec)| {
            let seed = (self.seed, name, spec.name);
            ColumnGenerator::new(spec, data_set.key_count, seed)
        });
        let layout_rng = &mut create_rng((self.seed, name));
        let (schema, partitions) = generate_table(columns.collect(), row_count, layout_rng)?;
        let table = Arc::new(MemTable::try_new(schema, partitions)?);
        self.context.register_table(name, table)?;
        Ok(format!("-- {name} is a memory table of {row_count} rows"))
    }

    async fn create_file_table(
        &self,
        table: TableRef,
        format: Format,
        layout: Layout,
    ) -> TestResult<String> {
        let directory = self.directory.join(format!("{}/{table}", self.seed));
        let (directory, source) = (directory.display(), table.data_set.name);
        let columns = table.list_columns();
        let names = columns.iter().map(|(_, spec)| spec.name);
        let names = names.filter(|name| layout != Layout::PartitionedBy(name));
        let names = format_list(names);
        let (sort_key, clause) = match layout {
            Layout::Unsorted => ("id", String::new()),
            Layout::SortedBy(key) => (key, format!(" WITH ORDER ({key})")),
            Layout::PartitionedBy(key) => ("id", format!(" PARTITIONED BY ({key})")),
        };
        let row_group_size = table.data_set.row_count / (3 * FILE_COUNT) + 1;
        let options = match format {
            Format::Parquet => format!("compression snappy, max_row_group_size {row_group_size}"),
            Format::Csv => "has_header true".to_string(),
        };
        for (path, predicate) in self.list_files(table.data_set, layout).await? {
            let query =
                format!("SELECT {names} FROM {source} WHERE {predicate} ORDER BY {sort_key}, id");
            let copy =
                format!("COPY ({query}) TO '{directory}/{path}.{format}' OPTIONS ({options})");
            ResultSet::from_sql(&self.context, &copy).await?;
        }
        // Without a declared schema, a partition column is a dictionary of strings.
        let schema = match (format, layout) {
            (Format::Parquet, Layout::PartitionedBy("bucket")) | (Format::Csv, _) => {
                let fields = columns.iter().map(|(_, spec)| declare_column(spec));
                format!(" ({})", format_list(fields))
            }
            _ => String::new(),
        };
        let definition = format!(
            "CREATE EXTERNAL TABLE {table}{schema} STORED AS {format}{clause} LOCATION '{directory}/';"
        );
        self.context.sql(&definition).await?;
        Ok(definition)
    }

    /// For each file, its relative path without an extension, and the predicate for its rows.
    async fn list_files(
        &self,
        data_set: DataSet,
        layout: Layout,
    ) -> TestResult<Vec<(String, String)>> {
        let Layout::PartitionedBy(key) = layout else {
            // Files sorted by `id` have disjoint ranges, so that a scan may concatenate them.
            let file_index = match layout {
                Layout::SortedBy("id") => format!("id * {FILE_COUNT} / {}", data_set.row_count),
                _ => format!("id % {FILE_COUNT}"),
            };
            let files =
                (0..FILE_COUNT).map(|index| (index.to_string(), format!("{file_index} = {index}")));
            return Ok(files.collect());
        };
        let distinct = format!("SELECT DISTINCT {key} FROM {}", data_set.name);
        let values = ResultSet::from_sql(&self.context, &distinct)
            .await?
            .format_lines();
        let files = values.iter().flat_map(|value| {
            [0, 1].map(|parity| {
                let predicate = format!("{key} = '{value}' AND id % 2 = {parity}");
                (format!("{key}={value}/{parity}"), predicate)
            })
        });
        Ok(files.collect())
    }
}

/// The column's entry in `CREATE EXTERNAL TABLE`. Dictionaries are declared as their value type.
fn declare_column(spec: &ColumnSpec) -> String {
    let value_type = match &spec.data_type {
        DataType::Dictionary(_, value_type) => value_type,
        data_type => data_type,
    };
    let sql_type = match value_type {
        DataType::Int32 => "INT",
        DataType::Int64 => "BIGINT",
        DataType::Decimal128(..) => "DECIMAL(15, 2)",
        DataType::Float64 => "DOUBLE",
        DataType::Date32 => "DATE",
        DataType::Boolean => "BOOLEAN",
        DataType::List(_) => "INT[]",
        DataType::Binary => "BYTEA",
        _ => "VARCHAR",
    };
    format!("{} {sql_type}", spec.name)
}
