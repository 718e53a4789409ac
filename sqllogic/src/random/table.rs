//! Random tables, split into partitions and into batches of uneven size, empty ones included.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::arrow::error::Result;
use rand::Rng;
use rand::rngs::StdRng;

use super::column::{
    ColumnGenerator, ColumnSpec, Distribution, NullPattern, ValueRange, choose_element, create_rng,
};

/// A schema, and the batches of each partition.
pub type Table = (SchemaRef, Vec<Vec<RecordBatch>>);

pub const TABLE_NAMES: [&str; 3] = ["t", "u", "tiny"];

/// Generates `row_count` rows of `columns`. `layout_rng` chooses the batches, their offsets into
/// longer arrays, and their partitions.
pub fn generate_table(
    mut columns: Vec<ColumnGenerator>,
    row_count: usize,
    layout_rng: &mut StdRng,
) -> Result<Table> {
    let fields: Vec<_> = columns.iter().map(ColumnGenerator::create_field).collect();
    let schema = Arc::new(Schema::new(fields));
    let mut partitions = vec![Vec::new(); layout_rng.random_range(1..=4)];
    let lengths = [0, 1, 33, row_count / 5 + 1, row_count / 2 + 1, row_count];
    let mut start = 0;
    while start < row_count {
        let end = row_count.min(start + choose_element(layout_rng, &lengths));
        let offset = choose_element(layout_rng, &[0, 1, 3, 8, 13, 67]);
        let arrays = columns
            .iter_mut()
            .map(|column| column.generate_slice(start..end, offset));
        let batch = RecordBatch::try_new(Arc::clone(&schema), arrays.collect::<Result<_>>()?)?;
        let partition_index = layout_rng.random_range(..partitions.len());
        partitions[partition_index].push(batch);
        start = end;
    }
    Ok((schema, partitions))
}

/// The parameters of the tables in [`TABLE_NAMES`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TableSpec {
    /// The seed of each column's value range and NULL pattern, which select the kernels that read
    /// it.
    pub profile_seed: u64,
    /// The seed of the values, and of their split into batches and partitions.
    pub value_seed: u64,
    /// The row count of `t`. That of `u` is derived from it.
    pub row_count: usize,
}

impl TableSpec {
    /// Generates the table `table_name`, with `id` and the columns whose names occur in `sql`.
    pub fn create_table(self, table_name: &str, sql: &str) -> Result<Table> {
        let layout_rng = &mut create_rng((self.value_seed, table_name));
        let row_count = match table_name {
            "t" => self.row_count,
            "u" => self.row_count * layout_rng.random_range(60..120) / 100,
            _ => layout_rng.random_range(..9),
        };
        let identifiers: Vec<_> = sql
            .split(|character: char| !character.is_alphanumeric())
            .collect();
        let columns = list_columns()
            .into_iter()
            .filter(|(name, _)| *name == "id" || identifiers.contains(name))
            .map(|(name, data_type)| {
                let spec = self.choose_spec(table_name, name, data_type);
                ColumnGenerator::new(
                    spec,
                    self.row_count / 2 + 1,
                    (self.value_seed, table_name, name),
                )
            });
        generate_table(columns.collect(), row_count, layout_rng)
    }

    fn choose_spec(self, table_name: &str, name: &'static str, data_type: DataType) -> ColumnSpec {
        use {NullPattern::*, ValueRange::*};
        let rng = &mut create_rng((self.profile_seed, table_name, name));
        let null_patterns = [
            NonNullable,
            NonNullable,
            NoNulls,
            Scattered,
            Scattered,
            Scattered,
            Runs,
            Runs,
            Runs,
            MostlyNull,
        ];
        let value_range = choose_element(rng, &[Narrow, Narrow, Medium, Extreme, Extreme]);
        let nulls = match name {
            "id" => NonNullable,
            _ => choose_element(rng, &null_patterns),
        };
        let distribution = match name {
            "id" => Distribution::RowIndex,
            "dense" => Distribution::DenseKey,
            "sparse" | "name" => Distribution::SparseKey,
            "quarters" => Distribution::Quarters,
            _ => Distribution::ByType,
        };
        ColumnSpec {
            name,
            data_type,
            distribution,
            value_range,
            nulls,
        }
    }
}

fn list_columns() -> Vec<(&'static str, DataType)> {
    use DataType::*;
    let zone = Some("America/New_York".into());
    vec![
        ("id", Int64),
        ("dense", Int32),
        ("sparse", Int64),
        ("name", Utf8View),
        ("p", Boolean),
        ("q", Boolean),
        ("i8", Int8),
        ("i16", Int16),
        ("i32", Int32),
        ("i64", Int64),
        ("u8", UInt8),
        ("u16", UInt16),
        ("u32", UInt32),
        ("u64", UInt64),
        ("f32", Float32),
        ("f64", Float64),
        ("quarters", Float64),
        ("price", Decimal128(15, 2)),
        ("wide", Decimal128(38, 6)),
        ("d", Date32),
        ("ts", Timestamp(TimeUnit::Nanosecond, None)),
        ("zoned", Timestamp(TimeUnit::Millisecond, zone)),
        ("plain", Utf8),
        ("large", LargeUtf8),
        ("viewed", Utf8View),
        ("dict", Dictionary(Box::new(Int32), Box::new(Utf8))),
        ("bytes", Binary),
        ("list", DataType::new_list(Int32, true)),
        (
            "record",
            Struct(vec![Field::new("text", Utf8, true)].into()),
        ),
    ]
}
