//! Random Arrow arrays with the edge cases of each layout: undefined values under NULLs, slices at
//! odd offsets, extreme values, long and multi-byte strings, views over many buffers, and
//! dictionaries with duplicate, unused and NULL entries.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayData, ArrayDataBuilder, ArrayRef, BooleanArray, ListArray, NullArray, StringArray,
    StringViewBuilder, StructArray, make_array,
};
use datafusion::arrow::buffer::MutableBuffer;
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::{DataType, Field, Int32Type, TimeUnit};
use datafusion::arrow::error::Result;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// The length of the runs of [`Distribution::Bucket`] and [`NullPattern::Runs`].
const RUN_LENGTH: usize = 37;
pub const BUCKET_COUNT: usize = 8;
/// Close to the 128 entries that an Int8 key can index.
pub const CATEGORY_COUNT: usize = 120;

pub fn create_rng(seed: impl Hash) -> StdRng {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    StdRng::seed_from_u64(hasher.finish())
}

pub fn choose_element<T: Copy>(rng: &mut StdRng, options: &[T]) -> T {
    *options.choose(rng).expect("`options` is not empty")
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distribution {
    /// Any value of the data type, within the column's [`ValueRange`].
    ByType,
    RowIndex,
    /// Integers below the key count.
    DenseKey,
    /// As many distinct integers or strings as the key count, far apart.
    SparseKey,
    /// Runs of equal integers below [`BUCKET_COUNT`]. Under [`NullPattern::Runs`], every row of
    /// buckets 1 and 5 is NULL.
    Bucket,
    /// At most the given number of distinct strings, of varying length.
    Category(usize),
    /// Multiples of 0.25, whose sums are exact in any order.
    Quarters,
    /// Strings that parse as integers.
    Digits,
}

/// The magnitude of a column's numbers, and the length and alphabet of its strings.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum ValueRange {
    Narrow,
    Medium,
    Extreme,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NullPattern {
    /// The field is not nullable.
    NonNullable,
    /// The field is nullable, but no value is NULL.
    NoNulls,
    Scattered,
    Runs,
    MostlyNull,
}

#[derive(Debug, Clone)]
pub struct ColumnSpec {
    pub name: &'static str,
    pub data_type: DataType,
    pub distribution: Distribution,
    pub value_range: ValueRange,
    pub nulls: NullPattern,
}

/// For each slot of an array, its row index, or `None` if the slot is NULL or outside the slice.
type Slots = [Option<usize>];

pub struct ColumnGenerator {
    spec: ColumnSpec,
    key_count: usize,
    rng: StdRng,
    /// With 8-bit keys, all batches share one dictionary, so that their keys fit when concatenated.
    shared_dictionary: Option<ArrayRef>,
}

impl ColumnGenerator {
    pub fn new(spec: ColumnSpec, key_count: usize, seed: impl Hash) -> Self {
        Self {
            spec,
            key_count,
            rng: create_rng(seed),
            shared_dictionary: None,
        }
    }

    pub fn create_field(&self) -> Field {
        let spec = &self.spec;
        let nullable = spec.nulls != NullPattern::NonNullable || spec.data_type.is_null();
        Field::new(spec.name, spec.data_type.clone(), nullable)
    }

    /// Generates `rows`, as a slice that starts at `offset` of a longer array.
    pub fn generate_slice(&mut self, rows: Range<usize>, offset: usize) -> Result<ArrayRef> {
        let padded = (0..offset + rows.len() + 5).map(|index| {
            let row = (rows.start + index).checked_sub(offset);
            row.filter(|row| rows.contains(row))
        });
        let slots: Vec<_> = padded
            .map(|row| row.filter(|row| !self.is_null(*row)))
            .collect();
        let array = self.generate_array(&self.spec.data_type.clone(), &slots)?;
        Ok(array.slice(offset, rows.len()))
    }

    fn has_nulls(&self) -> bool {
        !matches!(
            self.spec.nulls,
            NullPattern::NonNullable | NullPattern::NoNulls
        )
    }

    fn is_null(&mut self, row: usize) -> bool {
        match self.spec.nulls {
            NullPattern::NonNullable | NullPattern::NoNulls => false,
            NullPattern::Scattered => self.rng.random_bool(0.15),
            NullPattern::Runs => row / RUN_LENGTH % 4 == 1 || row / 1100 == 2 || row == 2,
            NullPattern::MostlyNull => self.rng.random_bool(0.95),
        }
    }

    fn generate_array(&mut self, data_type: &DataType, slots: &Slots) -> Result<ArrayRef> {
        let source_type = match data_type {
            DataType::Null => return Ok(Arc::new(NullArray::new(slots.len()))),
            DataType::Dictionary(key_type, value_type) => {
                return self.generate_dictionary(key_type, value_type, slots);
            }
            DataType::RunEndEncoded(_, values) => values.data_type().clone(),
            DataType::Float16 => DataType::Float32,
            DataType::Decimal256(_, scale) => DataType::Decimal128(38, *scale),
            DataType::LargeUtf8 | DataType::Binary => DataType::Utf8,
            DataType::LargeBinary | DataType::BinaryView => DataType::Binary,
            _ => {
                let values = self.generate_values(data_type, slots)?;
                if !self.has_nulls() {
                    return Ok(values);
                }
                let is_null: BooleanArray = slots.iter().map(|row| Some(row.is_none())).collect();
                return nullif(&values, &is_null);
            }
        };
        cast(&self.generate_array(&source_type, slots)?, data_type)
    }

    /// Generates an array without a validity bitmap. Slots without a row hold undefined values.
    fn generate_values(&mut self, data_type: &DataType, slots: &Slots) -> Result<ArrayRef> {
        let indices = 0..slots.len();
        Ok(match data_type {
            DataType::Boolean => {
                let values: Vec<bool> = indices.map(|_| self.rng.random()).collect();
                Arc::new(BooleanArray::from(values))
            }
            DataType::Utf8 => {
                let values = indices.map(|_| self.generate_string());
                Arc::new(StringArray::from_iter_values(values))
            }
            DataType::Utf8View => {
                let mut views = StringViewBuilder::new().with_fixed_block_size(256);
                indices.for_each(|_| views.append_value(self.generate_string()));
                Arc::new(views.finish())
            }
            DataType::List(_) => {
                let lists = indices.map(|index| Some(vec![Some(index as i32); index % 3]));
                Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists))
            }
            DataType::Struct(fields) => {
                let strings = self.generate_values(&DataType::Utf8, slots)?;
                Arc::new(StructArray::try_new(fields.clone(), vec![strings], None)?)
            }
            _ => {
                let width = get_byte_width(data_type);
                let values = slots.iter().map(|row| match row {
                    Some(row) => self.generate_bits(data_type, *row),
                    None => self.rng.random::<i128>() * choose_element(&mut self.rng, &[0, 1]),
                });
                make_array(pack_values(data_type.clone(), width, values).build()?)
            }
        })
    }

    /// Generates a dictionary with duplicate and unused entries. Unless the value range is narrow,
    /// a column with NULLs has NULL entries too; if it is extreme, the keys under NULLs are out of
    /// bounds.
    fn generate_dictionary(
        &mut self,
        key_type: &DataType,
        value_type: &DataType,
        slots: &Slots,
    ) -> Result<ArrayRef> {
        let key_width = get_byte_width(key_type);
        let entry_count = match self.spec.distribution {
            Distribution::Category(count) if key_width == 1 => count,
            _ => 40,
        };
        let has_nulls = self.has_nulls();
        let entries = match &self.shared_dictionary {
            Some(entries) => Arc::clone(entries),
            None => {
                let has_null_entries = has_nulls && self.spec.value_range != ValueRange::Narrow;
                let entries: Vec<_> = (0..entry_count)
                    .map(|key| (!has_null_entries || key % 9 != 4).then_some(key))
                    .collect();
                self.generate_array(value_type, &entries)?
            }
        };
        self.shared_dictionary = (key_width == 1).then(|| Arc::clone(&entries));
        let has_undefined_keys = has_nulls && self.spec.value_range == ValueRange::Extreme;
        let keys = slots.iter().map(|row| match row {
            None if has_undefined_keys => self.rng.random(),
            _ => self.rng.random_range(..entry_count - 3) as i128,
        });
        let data_type = DataType::Dictionary(key_type.clone().into(), value_type.clone().into());
        let data = pack_values(data_type, key_width, keys)
            .nulls(has_nulls.then(|| slots.iter().map(Option::is_some).collect()))
            .add_child_data(entries.to_data());
        Ok(make_array(data.build()?))
    }

    /// Generates a value of a fixed-width type, in the low bytes of the result.
    fn generate_bits(&mut self, data_type: &DataType, row: usize) -> i128 {
        const INFINITY: f64 = f64::INFINITY;
        const SPECIAL_FLOATS: [f64; 11] = [
            f64::NAN,
            INFINITY,
            -INFINITY,
            -0.0,
            0.0,
            0.1,
            1e-40,
            5e-324,
            3e38,
            -1e300,
            2e19,
        ];
        const SECONDS_PER_DAY: i128 = 86_400;
        let (rng, value_range) = (&mut self.rng, self.spec.value_range);
        let key = rng.random_range(..self.key_count) as i128;
        let is_extreme = value_range == ValueRange::Extreme && rng.random_bool(0.3);
        let bound = match value_range {
            ValueRange::Medium if rng.random() => 30_000,
            _ => 12,
        };
        let small_value: i128 = rng.random_range(-bound..=bound);
        let sign_bit = 1_i128 << (get_byte_width(data_type) * 8 - 1);
        let boundaries = [sign_bit, !sign_bit, -1, rng.random()];
        let quarters = small_value as f64 / 4.0;
        let float = if is_extreme {
            choose_element(rng, &SPECIAL_FLOATS)
        } else {
            quarters
        };
        match self.spec.distribution {
            Distribution::RowIndex => return row as i128,
            Distribution::Bucket => return (row / RUN_LENGTH % BUCKET_COUNT) as i128,
            Distribution::DenseKey if value_range != ValueRange::Extreme || key >= 3 => return key,
            Distribution::SparseKey if key >= 3 => return key * 0x9E37_79B9_7F4A_7C15,
            Distribution::DenseKey | Distribution::SparseKey => return boundaries[key as usize],
            Distribution::Quarters => return quarters.to_bits().into(),
            Distribution::ByType | Distribution::Category(_) | Distribution::Digits => {}
        }
        match data_type {
            DataType::Float32 => (float as f32).to_bits().into(),
            DataType::Float64 => float.to_bits().into(),
            DataType::Decimal128(38, _) if is_extreme => {
                small_value * choose_element(rng, &[1, 1 << 63, 1 << 64, 10_i128.pow(27)])
            }
            DataType::Decimal128(38, _) => small_value * 250_000,
            DataType::Decimal32(precision, _)
            | DataType::Decimal64(precision, _)
            | DataType::Decimal128(precision, _) => {
                let modulus = 10_i128.pow((*precision).into());
                if is_extreme {
                    choose_element(rng, &[-1, 1]) * choose_element(rng, &[1, modulus - 1])
                } else {
                    small_value * 25 % modulus
                }
            }
            DataType::Time32(unit) | DataType::Time64(unit) => {
                let ticks = convert_nanoseconds(small_value * 3_600_123_456_789, *unit);
                ticks.rem_euclid(convert_nanoseconds(SECONDS_PER_DAY * 1_000_000_000, *unit))
            }
            // Years 1 to 9999, which overflow an i64 of nanoseconds.
            DataType::Timestamp(unit, Some(_)) if is_extreme && *unit != TimeUnit::Nanosecond => {
                let milliseconds = rng.random_range(-62_000_000_000_000..250_000_000_000_000);
                convert_nanoseconds(milliseconds * 1_000_000_i128, *unit)
            }
            _ if is_extreme => choose_element(rng, &boundaries),
            DataType::Timestamp(unit, Some(_)) => {
                convert_nanoseconds(small_value * 100_000_007_000_000, *unit)
            }
            DataType::Timestamp(unit, None) => {
                convert_nanoseconds(small_value * 25_000_123_456_789, *unit)
            }
            DataType::Date32 => small_value * 50,
            DataType::Date64 => small_value * SECONDS_PER_DAY * 1000,
            _ if data_type.is_unsigned_integer() => small_value + bound,
            _ => small_value,
        }
    }

    fn generate_string(&mut self) -> String {
        const ASCII: [&str; 12] = ["a", "a", "a", "b", "b", "A", "k", "S", " ", "7", "%", "."];
        const SPECIAL: [&str; 14] = [
            "é", "É", "ſ", "\u{212a}", "Σ", "ς", "ß", "語", "🙂", "٤", "\n", "\0", "_", "\\",
        ];
        let (rng, value_range) = (&mut self.rng, self.spec.value_range);
        match self.spec.distribution {
            Distribution::SparseKey => {
                let key = rng.random_range(..self.key_count);
                return format!("{}{key}", ["", "a key with a long prefix "][key % 2]);
            }
            Distribution::Category(count) => {
                let key = rng.random_range(..count);
                return format!("{}{key}", ["a", "bb", "category_number_"][key % 3]);
            }
            Distribution::Digits => return rng.random_range(-20..100).to_string(),
            _ => {}
        }
        let (max_length, special_fraction) = match value_range {
            ValueRange::Narrow => (2, 0.0),
            ValueRange::Medium => (6, 0.25),
            ValueRange::Extreme => (choose_element(rng, &[2, 5, 30]), 0.25),
        };
        let has_prefix = value_range != ValueRange::Narrow && rng.random_bool(0.15);
        let mut string = if has_prefix { "twelve bytes" } else { "" }.to_string();
        for _ in 0..rng.random_range(0..=max_length) {
            let alphabet: &[_] = if rng.random_bool(special_fraction) {
                &SPECIAL
            } else {
                &ASCII
            };
            string += choose_element(rng, alphabet);
        }
        if value_range == ValueRange::Extreme && rng.random_ratio(1, 2000) {
            string.insert_str(0, &"ab é".repeat(choose_element(rng, &[60, 1700, 14_000])));
        }
        string
    }
}

fn get_byte_width(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeBinary(width) => *width as usize,
        _ => data_type
            .primitive_width()
            .expect("data_type has a fixed width"),
    }
}

/// An array whose only buffer holds the low `width` bytes of each of `values`.
fn pack_values(
    data_type: DataType,
    width: usize,
    values: impl ExactSizeIterator<Item = i128>,
) -> ArrayDataBuilder {
    let length = values.len();
    let mut bytes = MutableBuffer::new(length * width);
    values.for_each(|value| bytes.extend_from_slice(&value.to_le_bytes()[..width]));
    let builder = ArrayData::builder(data_type).len(length);
    builder.add_buffer(bytes.into())
}

fn convert_nanoseconds(nanoseconds: i128, unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => nanoseconds / 1_000_000_000,
        TimeUnit::Millisecond => nanoseconds / 1_000_000,
        TimeUnit::Microsecond => nanoseconds / 1000,
        TimeUnit::Nanosecond => nanoseconds,
    }
}
