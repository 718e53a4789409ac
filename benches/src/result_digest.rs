//! Compares two results of a query.
//!
//! Results are equivalent if they have the same schema and the same multiset of rows, in the order
//! that the query guarantees. Floats may differ by rounding, rows with equal sort keys may be
//! permuted, and a LIMIT or OFFSET boundary inside a group of equal keys may keep any of its rows.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, SchemaRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::{FetchType, LogicalPlan, SkipType};
use rayon::prelude::*;

use crate::Result;

/// The maximum relative error of a float. A sum depends on the order of its terms.
const FLOAT_TOLERANCE: f64 = 1e-9;

/// The ordering guarantee of a query's outermost ORDER BY, LIMIT and OFFSET.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ResultOrder {
    /// Output column indices of the sort keys, up to the first key that is not an output column.
    key_columns: Vec<usize>,
    limit: Option<usize>,
    has_offset: bool,
}

impl ResultOrder {
    /// Extracts the ordering from `plan`, which must be unoptimized.
    pub fn try_from_plan(plan: &LogicalPlan) -> Result<Self> {
        let mut order = Self::default();
        let mut node = plan;
        if let LogicalPlan::Limit(limit) = node {
            order.has_offset = !matches!(limit.get_skip_type()?, SkipType::Literal(0));
            order.limit = match limit.get_fetch_type()? {
                FetchType::Literal(row_count) => row_count,
                FetchType::UnsupportedExpr => Some(0),
            };
            node = &limit.input;
        }
        if let LogicalPlan::Projection(projection) = node {
            node = &projection.input;
        }
        if let LogicalPlan::Sort(sort) = node {
            order.key_columns = (sort.expr.iter())
                .map_while(|key| plan.schema().maybe_index_of_column(key.expr.try_as_col()?))
                .collect();
        }
        Ok(order)
    }
}

/// A query result, reduced to the few bytes per row that comparison requires.
pub struct ResultDigest {
    schema: SchemaRef,
    order: ResultOrder,
    rows: RowDigests,
    keys: RowDigests,
}

impl ResultDigest {
    pub fn new(schema: &SchemaRef, batches: &[RecordBatch], order: &ResultOrder) -> Result<Self> {
        let all_columns: Vec<_> = (0..schema.fields().len()).collect();
        Ok(Self {
            schema: Arc::clone(schema),
            order: order.clone(),
            rows: RowDigests::new(schema, batches, &all_columns)?,
            keys: RowDigests::new(schema, batches, &order.key_columns)?,
        })
    }

    /// Returns an error that describes how `actual` differs from `self`.
    pub fn check_matches(&self, actual: &Self) -> Result<()> {
        if self.schema.fields() != actual.schema.fields() {
            return Err(format!("columns {}, expected {}", actual.schema, self.schema).into());
        }
        let row_count = self.rows.hashes.len();
        let actual_row_count = actual.rows.hashes.len();
        if row_count != actual_row_count {
            return Err(format!("{actual_row_count} rows, expected {row_count}").into());
        }
        if let Some(row) =
            (0..row_count).find(|&row| !self.keys.is_row_equal(row, &actual.keys, row))
        {
            return Err(format!("sort key mismatch in row {}", row + 1).into());
        }
        if !self
            .rows
            .is_multiset_equal(&actual.rows, self.find_deterministic_rows())
        {
            return Err(format!("value mismatch among {row_count} rows").into());
        }
        Ok(())
    }

    /// The rows that every correct result contains: all except ties at a LIMIT or OFFSET boundary.
    fn find_deterministic_rows(&self) -> Range<usize> {
        let row_count = self.rows.hashes.len();
        let keys_differ = |a, b| !self.keys.is_row_equal(a, &self.keys, b);
        let mut deterministic_rows = 0..row_count;
        if self.order.limit.is_some_and(|limit| row_count >= limit) {
            deterministic_rows.end = (0..row_count)
                .rfind(|&row| keys_differ(row, row_count - 1))
                .map_or(0, |row| row + 1);
        }
        if self.order.has_offset {
            deterministic_rows.start = (0..deterministic_rows.end)
                .find(|&row| keys_differ(row, 0))
                .unwrap_or(deterministic_rows.end);
        }
        deterministic_rows
    }
}

/// Selected columns of each row: the float values, and one hash of all other values.
struct RowDigests {
    hashes: Vec<u64>,
    /// In row-major order, with `float_column_count` values per row.
    floats: Vec<Option<f64>>,
    float_column_count: usize,
}

impl RowDigests {
    fn new(schema: &SchemaRef, batches: &[RecordBatch], columns: &[usize]) -> Result<Self> {
        let (float_columns, exact_columns): (Vec<usize>, Vec<usize>) = columns
            .iter()
            .partition(|&&column| schema.field(column).data_type().is_floating());
        let digests = batches
            .par_iter()
            .map(|batch| {
                Ok((
                    hash_rows(batch, &exact_columns)?,
                    extract_floats(batch, &float_columns)?,
                ))
            })
            .collect::<Result<Vec<_>>>()?;
        let (hashes, values): (Vec<_>, Vec<_>) = digests.into_iter().unzip();
        Ok(Self {
            hashes: hashes.concat(),
            floats: values.concat(),
            float_column_count: float_columns.len(),
        })
    }

    fn get_floats(&self, row: usize) -> &[Option<f64>] {
        &self.floats[row * self.float_column_count..][..self.float_column_count]
    }

    fn is_row_equal(&self, row: usize, other: &Self, other_row: usize) -> bool {
        let mut floats = self.get_floats(row).iter().zip(other.get_floats(other_row));
        self.hashes[row] == other.hashes[other_row]
            && floats.all(|(&a, &b)| is_approximately_equal(a, b))
    }

    fn is_multiset_equal(&self, other: &Self, rows: Range<usize>) -> bool {
        if self.float_column_count == 0 {
            let sum_hashes = |hashes: &[u64]| hashes.iter().copied().fold(0, u64::wrapping_add);
            return sum_hashes(&self.hashes[rows.clone()]) == sum_hashes(&other.hashes[rows]);
        }
        // Approximately equal floats hash differently, so rows are paired by sorting.
        let pairs = self
            .sort_rows(rows.clone())
            .into_par_iter()
            .zip(other.sort_rows(rows));
        pairs.all(|((_, row), (_, other_row))| self.is_row_equal(row, other, other_row))
    }

    fn sort_rows(&self, rows: Range<usize>) -> Vec<(u64, usize)> {
        let get_float_bits = |row| {
            self.get_floats(row)
                .iter()
                .map(|value| value.map(f64::to_bits))
        };
        let mut sorted_rows: Vec<_> = rows.map(|row| (self.hashes[row], row)).collect();
        sorted_rows.par_sort_unstable_by(|a, b| {
            a.0.cmp(&b.0)
                .then_with(|| get_float_bits(a.1).cmp(get_float_bits(b.1)))
        });
        sorted_rows
    }
}

/// Hashes Arrow's row format, which distinguishes NULLs and is independent of array layout.
fn hash_rows(batch: &RecordBatch, columns: &[usize]) -> Result<Vec<u64>> {
    if columns.is_empty() {
        return Ok(vec![0; batch.num_rows()]);
    }
    let arrays: Vec<ArrayRef> = batch.project(columns)?.columns().to_vec();
    let fields = arrays
        .iter()
        .map(|array| SortField::new(array.data_type().clone()));
    let rows = RowConverter::new(fields.collect())?.convert_columns(&arrays)?;
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    Ok(rows.iter().map(|row| hasher.hash_one(row)).collect())
}

fn extract_floats(batch: &RecordBatch, columns: &[usize]) -> Result<Vec<Option<f64>>> {
    let mut values = vec![None; batch.num_rows() * columns.len()];
    for (position, &column) in columns.iter().enumerate() {
        let array = cast(batch.column(column), &DataType::Float64)?;
        for (row, value) in array.as_primitive::<Float64Type>().iter().enumerate() {
            values[row * columns.len() + position] = value;
        }
    }
    Ok(values)
}

fn is_approximately_equal(a: Option<f64>, b: Option<f64>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) if a.is_finite() && b.is_finite() => {
            (a - b).abs() <= FLOAT_TOLERANCE * a.abs().max(b.abs())
        }
        _ => a.map(f64::to_bits) == b.map(f64::to_bits),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use super::*;

    /// Compares two lists of `(a, b)` rows as results of a query that ends in `clauses`.
    async fn compare_rows(clauses: &str, expected: &str, actual: &str) -> Result<()> {
        let context = SessionContext::new();
        let query = format!("SELECT a, b FROM (VALUES (1, 2, 3)) AS t(a, b, c) {clauses}");
        let order =
            ResultOrder::try_from_plan(context.sql(&query).await.unwrap().logical_plan()).unwrap();
        let compute_digest = async |rows| {
            let frame = context.sql(&format!("VALUES {rows}")).await.unwrap();
            let batch = frame.collect().await.unwrap().remove(0);
            let halves = [batch.slice(0, 1), batch.slice(1, batch.num_rows() - 1)];
            ResultDigest::new(&batch.schema(), &halves, &order).unwrap()
        };
        compute_digest(expected)
            .await
            .check_matches(&compute_digest(actual).await)
    }

    async fn is_equivalent(clauses: &str, expected: &str, actual: &str) -> bool {
        compare_rows(clauses, expected, actual).await.is_ok()
    }

    #[tokio::test]
    async fn unordered_results_are_multisets() {
        assert!(is_equivalent("", "(1, 'x'), (2, 'y')", "(2, 'y'), (1, 'x')").await);
        assert!(!is_equivalent("", "(1, 'x'), (2, 'y')", "(1, 'y'), (2, 'x')").await);
        assert!(!is_equivalent("", "(1, 1), (1, 1), (2, 2)", "(1, 1), (2, 2), (2, 2)").await);
        assert!(!is_equivalent("", "(0, NULL), (NULL, 5)", "(NULL, 0), (5, NULL)").await);
        assert!(!is_equivalent("", "(1, ''), (2, NULL)", "(1, NULL), (2, '')").await);
    }

    #[tokio::test]
    async fn types_and_row_counts_are_reported() {
        let error = compare_rows("", "(1, 2)", "(1, 2.0)").await.unwrap_err();
        assert!(error.to_string().contains("Float64"), "{error}");
        let error = compare_rows("", "(1, 2)", "(1, 2), (1, 2)")
            .await
            .unwrap_err();
        assert_eq!(error.to_string(), "2 rows, expected 1");
    }

    #[tokio::test]
    async fn floats_may_differ_by_rounding_only() {
        let expected = "(1, 0.3), (1, 7.0), (2, NULL)";
        assert!(is_equivalent("", expected, "(2, NULL), (1, 7.0), (1, 0.1 + 0.2)").await);
        assert!(!is_equivalent("", expected, "(1, 0.3001), (1, 7.0), (2, NULL)").await);
        assert!(!is_equivalent("", expected, "(1, 0.3), (1, NULL), (2, 7.0)").await);
        assert!(!is_approximately_equal(Some(f64::INFINITY), Some(f64::MAX)));
        assert!(is_approximately_equal(Some(f64::NAN), Some(f64::NAN)));
    }

    #[tokio::test]
    async fn only_ties_may_be_permuted() {
        let (expected, swapped) = ("(1, 1), (1, 2), (2, 3)", "(1, 2), (1, 1), (2, 3)");
        assert!(is_equivalent("ORDER BY a", expected, swapped).await);
        assert!(!is_equivalent("ORDER BY a, b", expected, swapped).await);
        assert!(!is_equivalent("ORDER BY a, c", expected, "(2, 3), (1, 1), (1, 2)").await);
    }

    #[tokio::test]
    async fn limit_boundary_inside_a_tie_may_keep_any_tied_row() {
        let expected = "(1, 1), (2, 2), (3, 3)";
        let (first_changed, last_changed) = ("(1, 9), (2, 2), (3, 3)", "(1, 1), (2, 2), (3, 9)");
        assert!(is_equivalent("ORDER BY a LIMIT 3", expected, last_changed).await);
        assert!(!is_equivalent("ORDER BY a LIMIT 4", expected, last_changed).await);
        assert!(!is_equivalent("ORDER BY a LIMIT 3", expected, first_changed).await);
        assert!(is_equivalent("ORDER BY a OFFSET 1", expected, first_changed).await);
        assert!(is_equivalent("LIMIT 3", expected, "(7, 7), (8, 8), (9, 9)").await);
    }
}
