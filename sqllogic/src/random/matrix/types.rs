//! The Arrow types and encodings of the matrix, and a table for each.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use datafusion::datasource::MemTable;

use crate::harness::TestResult;
use crate::random::column::{
    ColumnGenerator, ColumnSpec, Distribution, NullPattern, ValueRange, create_rng,
};
use crate::random::table::generate_table;

const ROW_COUNT: usize = 150;

/// The type of the columns `x` and `y`.
#[derive(Debug, Clone)]
pub struct Operand {
    pub data_type: DataType,
    distribution: Distribution,
}

fn create_dictionary_type(key_type: DataType, value_type: DataType) -> DataType {
    DataType::Dictionary(Box::new(key_type), Box::new(value_type))
}

fn create_run_end_type(run_end_type: DataType, value_type: DataType) -> DataType {
    DataType::RunEndEncoded(
        Arc::new(Field::new("run_ends", run_end_type, false)),
        Arc::new(Field::new("values", value_type, true)),
    )
}

#[rustfmt::skip]
pub fn list_operands() -> Vec<Operand> {
    use {DataType::*, TimeUnit::*};
    let integers = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];
    let mut types = integers.to_vec();
    types.extend([
        Null, Boolean, Float16, Float32, Float64,
        Decimal32(7, 2), Decimal64(14, 3), Decimal256(50, 4),
        Decimal128(5, 0), Decimal128(15, 2), Decimal128(38, 6), Decimal128(10, -2),
        Date32, Date64,
        Time32(Second), Time32(Millisecond), Time64(Microsecond), Time64(Nanosecond),
        Interval(IntervalUnit::YearMonth), Interval(IntervalUnit::DayTime), Interval(IntervalUnit::MonthDayNano),
        Utf8, LargeUtf8, Utf8View,
        Binary, LargeBinary, BinaryView, FixedSizeBinary(4),
        DataType::new_list(Int32, true), Struct(vec![Field::new("field", Utf8, true)].into()),
    ]);
    for (unit, zone) in [
        (Second, "+05:30"), (Millisecond, "America/New_York"), (Microsecond, "UTC"), (Nanosecond, "Europe/London"),
    ] {
        types.extend([Timestamp(unit, None), Timestamp(unit, Some(zone.into())), Duration(unit)]);
    }
    types.extend(integers.map(|key_type| create_dictionary_type(key_type, Utf8)));
    types.extend([
        (Int32, LargeUtf8), (Int16, Utf8View), (Int32, Binary), (Int8, Boolean),
        (Int8, Int32), (Int16, Int8), (Int32, Int32), (Int64, Int64), (UInt8, Float64), (UInt16, UInt64),
        (UInt32, Decimal128(15, 2)), (UInt64, Float32), (Int32, Date32), (Int32, Timestamp(Microsecond, None)),
    ].map(|(key_type, value_type)| create_dictionary_type(key_type, value_type)));
    types.extend([(Int32, Utf8), (Int16, Int32), (Int64, Float64)]
        .map(|(run_end_type, value_type)| create_run_end_type(run_end_type, value_type)));

    let digits = [Utf8, LargeUtf8, Utf8View, create_dictionary_type(Int8, Utf8)];
    let digits = digits.map(|data_type| (data_type, Distribution::Digits));
    let operands = types.into_iter().map(|data_type| (data_type, Distribution::ByType)).chain(digits);
    operands.map(|(data_type, distribution)| Operand { data_type, distribution }).collect()
}

impl Operand {
    pub fn from_data_type(data_type: &DataType) -> Self {
        Self {
            data_type: data_type.clone(),
            distribution: Distribution::ByType,
        }
    }

    /// The type without its encoding.
    pub fn get_value_type(&self) -> &DataType {
        match &self.data_type {
            DataType::Dictionary(_, value_type) => value_type,
            DataType::RunEndEncoded(_, values) => values.data_type(),
            data_type => data_type,
        }
    }

    /// A constant expression of this type, whose value some rows have.
    pub fn format_literal(&self) -> String {
        let value_type = self.get_value_type();
        let value = match value_type {
            // Arrow has no cast to a dictionary of Booleans.
            DataType::Boolean => return "true".into(),
            DataType::Null | DataType::Struct(_) => "NULL",
            DataType::Date32 | DataType::Date64 => "'1970-01-01'",
            DataType::Timestamp(..) => "'1970-01-02T03:04:05'",
            DataType::Time32(_) | DataType::Time64(_) => "'12:00:01'",
            DataType::Interval(IntervalUnit::YearMonth) => "'3 months'",
            DataType::Interval(_) => "'3 days'",
            DataType::FixedSizeBinary(_) => "X'03000000'",
            DataType::List(_) => "[1]",
            _ if self.distribution == Distribution::Digits => "'3'",
            _ if value_type.is_string() || value_type.is_binary() => "'a'",
            _ => "3",
        };
        format!(
            "arrow_cast(arrow_cast({value}, '{value_type}'), '{}')",
            self.data_type
        )
    }

    /// `x` and `y` of this type, columns of fixed types for the other arguments of a function, and
    /// the pass-through columns `items` and `code`. If `value_range` is narrow, `x` is not
    /// nullable.
    #[rustfmt::skip]
    pub fn create_table(&self, value_range: ValueRange, seed: u64) -> TestResult<MemTable> {
        use {DataType::*, Distribution::*, NullPattern::*};
        let nulls = if value_range == ValueRange::Narrow { NonNullable } else { Scattered };
        let operands = [("x", nulls), ("y", Scattered)].map(|(name, nulls)| {
            (name, self.data_type.clone(), self.distribution, value_range, nulls)
        });
        let others = [
            ("id", Int64, RowIndex, NonNullable),
            ("bucket", Int32, Bucket, NonNullable),
            ("flag", Boolean, ByType, Scattered),
            ("int8", Int8, ByType, Scattered),
            ("int64", Int64, ByType, Scattered),
            ("uint64", UInt64, ByType, NonNullable),
            ("float32", Float32, ByType, NonNullable),
            ("float64", Float64, ByType, Scattered),
            ("price", Decimal128(9, 1), ByType, Scattered),
            ("word", Utf8View, ByType, Scattered),
            ("day", Date32, ByType, NonNullable),
            ("moment", Timestamp(TimeUnit::Millisecond, None), ByType, Scattered),
            ("span", Duration(TimeUnit::Second), ByType, NonNullable),
            ("items", DataType::new_list(Int32, true), ByType, Scattered),
            ("code", create_dictionary_type(Int32, Int32), ByType, NonNullable),
        ];
        let others = others.map(|(name, data_type, distribution, nulls)| {
            (name, data_type, distribution, ValueRange::Narrow, nulls)
        });
        let columns = operands.into_iter().chain(others).map(|(name, data_type, distribution, value_range, nulls)| {
            let spec = ColumnSpec { name, data_type, distribution, value_range, nulls };
            ColumnGenerator::new(spec, ROW_COUNT, (seed, name))
        });
        let layout_rng = &mut create_rng((seed, &self.data_type, value_range));
        let (schema, partitions) = generate_table(columns.collect(), ROW_COUNT, layout_rng)?;
        Ok(MemTable::try_new(schema, partitions)?)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.distribution {
            Distribution::Digits => write!(f, "{} of digits", self.data_type),
            _ => self.data_type.fmt(f),
        }
    }
}
