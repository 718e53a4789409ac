//! Three tables of random words, each with one column, `body`, and the same number of bytes.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayBuilder, RecordBatch, StringViewBuilder};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{BATCH_SIZE, TableGenerator, compute_partition_count};

/// The mean length of a short value.
const SHORT_BYTES: usize = 48;
const LONG_BYTES: usize = 8192;
const NON_ASCII_LETTERS: [&str; 5] = ["é", "ß", "ж", "λ", "語"];

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![Field::new(
        "body",
        DataType::Utf8View,
        false,
    )]))
});

/// The vocabulary. One word in 50 consists of digits.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut rng = SmallRng::seed_from_u64(0);
    let generate_word = |index| {
        let (letters, lengths) = if index % 50 == 0 {
            ('0'..='9', 1..=4)
        } else {
            ('a'..='z', 2..=9)
        };
        (0..rng.random_range(lengths))
            .map(|_| rng.random_range(letters.clone()))
            .collect()
    };
    (0..8192).map(generate_word).collect()
});

#[derive(Clone, Copy, PartialEq)]
enum StringDistribution {
    ShortAscii,
    /// As `ShortAscii`, with a non-ASCII letter in every value.
    ShortUnicode,
    /// As `ShortAscii`, with half of the bytes in long values.
    MixedLengths,
}

pub fn compute_table_bytes(scale: f64) -> usize {
    (scale * 160e6) as usize
}

pub fn create_tables(scale: f64) -> Vec<TableGenerator> {
    let byte_count = compute_table_bytes(scale);
    let partition_count = compute_partition_count(byte_count / SHORT_BYTES);
    let create_table = |name, distribution| TableGenerator {
        name,
        schema: Arc::clone(&SCHEMA),
        row_count: match distribution {
            StringDistribution::MixedLengths => byte_count / SHORT_BYTES / 2,
            StringDistribution::ShortAscii | StringDistribution::ShortUnicode => {
                byte_count / SHORT_BYTES
            }
        },
        partition_count,
        read_partition: Box::new(move |index| {
            Box::new(PartitionGenerator {
                distribution,
                remaining_bytes: byte_count / partition_count,
                rng: SmallRng::seed_from_u64(index as u64 + 1),
            })
        }),
    };
    vec![
        create_table("short_ascii", StringDistribution::ShortAscii),
        create_table("short_unicode", StringDistribution::ShortUnicode),
        create_table("mixed_lengths", StringDistribution::MixedLengths),
    ]
}

struct PartitionGenerator {
    distribution: StringDistribution,
    remaining_bytes: usize,
    rng: SmallRng,
}

impl PartitionGenerator {
    fn write_value(&mut self, value: &mut String) {
        let rng = &mut self.rng;
        let is_long = self.distribution == StringDistribution::MixedLengths
            && rng.random_range(0..LONG_BYTES + SHORT_BYTES) < SHORT_BYTES;
        let short_length = rng.random_range(SHORT_BYTES / 2..=SHORT_BYTES * 3 / 2);
        let length = if is_long { LONG_BYTES } else { short_length };
        value.clear();
        while value.len() < length {
            value.push_str(&WORDS[rng.random_range(0..WORDS.len())]);
            value.push(' ');
        }
        value.truncate(length);
        if self.distribution == StringDistribution::ShortUnicode {
            let letter = NON_ASCII_LETTERS[rng.random_range(0..NON_ASCII_LETTERS.len())];
            let start = rng.random_range(0..=length - letter.len());
            value.replace_range(start..start + letter.len(), letter);
        }
    }
}

impl Iterator for PartitionGenerator {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut column = StringViewBuilder::with_capacity(BATCH_SIZE);
        let mut value = String::new();
        while self.remaining_bytes > 0 && column.len() < BATCH_SIZE {
            self.write_value(&mut value);
            column.append_value(&value);
            self.remaining_bytes = self.remaining_bytes.saturating_sub(value.len());
        }
        (!column.is_empty())
            .then(|| RecordBatch::try_new(Arc::clone(&SCHEMA), vec![Arc::new(column.finish())]))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use datafusion::arrow::array::AsArray;

    use super::*;

    #[test]
    fn tables_have_equal_size_and_the_expected_string_distribution() {
        let scale = 0.03;
        // The shares of the bytes that are in non-ASCII values, and in long ones.
        let expected_fractions = [(0.0, 0.0), (1.0, 0.0), (0.0, 0.5)];
        for (table, (non_ascii, long)) in create_tables(scale).iter().zip(expected_fractions) {
            let batches = table.collect_partitions().unwrap().concat();
            let values = batches
                .iter()
                .flat_map(|batch| batch.column(0).as_string_view());
            let distinct: HashSet<&str> = values.flatten().collect();
            let compute_fraction = |predicate: fn(&str) -> bool| {
                let byte_count: usize = distinct
                    .iter()
                    .filter(|value| predicate(value))
                    .map(|value| value.len())
                    .sum();
                byte_count as f64 / compute_table_bytes(scale) as f64
            };
            assert!(
                (compute_fraction(|_| true) - 1.0).abs() < 0.02,
                "{}",
                table.name
            );
            assert!((compute_fraction(|value| !value.is_ascii()) - non_ascii).abs() < 0.02);
            assert!((compute_fraction(|value| value.len() == LONG_BYTES) - long).abs() < 0.1);
        }
    }
}
