//! Compares a result with TPC-H's published reference result for scale 1.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use tpchgen::q_and_a::answers_sf1;

use crate::Result;

/// The reference result of the query with this number.
#[derive(Debug, Clone)]
pub struct ReferenceResult(pub i32);

impl ReferenceResult {
    /// Returns an error that describes how `batches` differ from the reference result.
    pub fn check_matches(&self, batches: &[RecordBatch]) -> Result<()> {
        let reference = answers_sf1::answer(self.0).ok_or("no reference result")?;
        let lines: Vec<_> = reference
            .lines()
            .filter(|line| !line.trim().is_empty())
            .skip(1)
            .collect();
        let rows: Vec<_> = (batches.iter())
            .flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)))
            .collect();
        if rows.len() != lines.len() {
            return Err(format!(
                "{} rows, but the reference result has {}",
                rows.len(),
                lines.len()
            )
            .into());
        }
        for ((batch, row), line) in rows.into_iter().zip(lines) {
            for (column, expected) in line.split('|').map(str::trim).enumerate() {
                let array = batch
                    .columns()
                    .get(column)
                    .ok_or_else(|| format!("column {column} of the reference result is missing"))?;
                let value = array_value_to_string(array, row)?;
                if !self.is_value_equal(column, value.trim(), expected) {
                    return Err(format!(
                        "column {column} is `{value}`, but the reference value is `{expected}`"
                    )
                    .into());
                }
            }
        }
        Ok(())
    }

    fn is_value_equal(&self, column: usize, value: &str, expected: &str) -> bool {
        let tolerance = match (self.0, column) {
            // tpchgen's copy of this result truncates the last digits of its keys.
            (11, 0) => return value.starts_with(expected),
            // The exact value is 348406.054, but the reference value is 348406.02.
            (17, _) => 0.05,
            // Reference values are rounded to two decimal places.
            _ => 0.0051,
        };
        match (value.parse::<f64>(), expected.parse::<f64>()) {
            (Ok(value), Ok(expected)) => (value - expected).abs() <= tolerance,
            _ => value == expected,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Float64Array};

    use super::*;

    #[test]
    fn numbers_must_round_to_the_reference_value() {
        let matches_q6 = |revenues: &[f64]| {
            let column: ArrayRef = Arc::new(Float64Array::from(revenues.to_vec()));
            let batch = RecordBatch::try_from_iter([("revenue", column)]).unwrap();
            ReferenceResult(6).check_matches(&[batch]).is_ok()
        };
        assert!(matches_q6(&[123141078.2283]));
        assert!(!matches_q6(&[123141078.24]));
        assert!(!matches_q6(&[]));
    }
}
