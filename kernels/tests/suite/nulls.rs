//! Expressions that test their inputs for NULL.

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::DataType::{Boolean, Int64};
use datafusion_cuda_kernels::ir::{Comparison, Expr, Plan};

use crate::fixture::{Columns, create_scan, create_table, run_plan};

/// Row counts below and above the threshold at which a thread processes several rows.
const ROW_COUNTS: [i64; 2] = [77, 9001];

fn generate_values(row_count: i64, null_interval: i64) -> Vec<Option<i64>> {
    (0..row_count)
        .map(|row| (row % null_interval != 0).then_some(row % 11))
        .collect()
}

fn generate_table(row_count: i64) -> Columns {
    create_table([3, 5].map(|null_interval| {
        Arc::new(Int64Array::from(generate_values(row_count, null_interval))) as _
    }))
}

#[test]
fn non_nullable_result_has_no_validity_bitmap() {
    let table = generate_table(ROW_COUNTS[0]);
    let (input, columns) = create_scan(0, &table);
    let (a, b) = (&columns[0], &columns[1]);
    let coalesced = (!a.is_null()).if_else(a.clone(), Expr::int(-1));
    let outputs = vec![
        a.is_null(),
        a.is_not_distinct_from(b),
        a.equals(b).is_true(),
        coalesced,
        a.clone() + b.clone(),
    ];
    let result = run_plan(
        &Plan::Project(input, outputs),
        &[&table],
        &[Boolean, Boolean, Boolean, Int64, Int64],
    );

    assert_eq!(result.has_validity, [false, false, false, false, true]);
    let iter_pairs = || {
        generate_values(ROW_COUNTS[0], 3)
            .into_iter()
            .zip(generate_values(ROW_COUNTS[0], 5))
    };
    assert!(
        result
            .get_booleans(0)
            .into_iter()
            .eq(iter_pairs().map(|(a, _)| Some(a.is_none())))
    );
    assert!(
        result
            .get_booleans(1)
            .into_iter()
            .eq(iter_pairs().map(|(a, b)| Some(a == b)))
    );
    assert!(
        result
            .get_booleans(2)
            .into_iter()
            .eq(iter_pairs().map(|(a, b)| Some(a == b && a.is_some())))
    );
    assert!(
        result
            .get_integers(3)
            .into_iter()
            .eq(iter_pairs().map(|(a, _)| a.or(Some(-1))))
    );
    assert!(
        result
            .get_integers(4)
            .into_iter()
            .eq(iter_pairs().map(|(a, b)| Some(a? + b?)))
    );
}

#[test]
fn null_aware_filter_preserves_nulls_in_selected_rows() {
    for row_count in ROW_COUNTS {
        let table = generate_table(row_count);
        let (input, columns) = create_scan(0, &table);
        let is_large = |column: &Expr| column.compare(Comparison::Greater, &Expr::int(8));
        let predicate = Expr::any([
            is_large(&columns[0]),
            is_large(&columns[1]),
            columns[0].is_not_distinct_from(&columns[1]),
        ]);
        let filtered = run_plan(&Plan::Filter(input, predicate), &[&table], &[Int64, Int64]);

        let pairs = generate_values(row_count, 3)
            .into_iter()
            .zip(generate_values(row_count, 5));
        let expected: Vec<_> = pairs
            .filter(|(a, b)| *a > Some(8) || *b > Some(8) || a == b)
            .collect();
        assert!(expected.contains(&(None, None)) && expected.contains(&(None, Some(9))));
        assert_eq!(
            filtered
                .get_integers(0)
                .into_iter()
                .zip(filtered.get_integers(1))
                .collect::<Vec<_>>(),
            expected
        );
    }
}
