//! The aggregation, sort and one-to-many join kernels, on inputs that span many thread blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, StringArray};
use arrow::datatypes::DataType::{Decimal128, Int64, Utf8};
use arrow::datatypes::Decimal128Type;
use datafusion_cuda_kernels::ir::{Aggregate, Expr, Join, JoinSideRole, Plan, Reduction, SortKey};

use crate::fixture::{Columns, create_scan, create_table, run_plan};

const ROW_COUNT: i64 = 40_009;

fn scramble_index(row: i64) -> i64 {
    row.wrapping_mul(6_364_136_223_846_793_005)
}

fn format_name(row: i64) -> String {
    format!("a shared prefix {}", scramble_index(row) % 1000)
}

/// Generates four columns: a key, a value whose sum overflows 64 bits, a string and the row index.
fn generate_table(row_count: i64, compute_key: impl Fn(i64) -> i64) -> Columns {
    let generate_integers = |compute_value: &dyn Fn(i64) -> i64| {
        Arc::new(Int64Array::from_iter_values(
            (0..row_count).map(compute_value),
        ))
    };
    create_table([
        generate_integers(&compute_key),
        generate_integers(&scramble_index),
        Arc::new(StringArray::from_iter_values(
            (0..row_count).map(format_name),
        )),
        generate_integers(&|row| row),
    ])
}

#[test]
fn aggregates_accumulate_in_registers_shared_memory_and_global_memory() {
    let key_functions: [fn(i64) -> i64; 5] = [
        |_| 4,
        |row| row % 5,
        |row| row / 7,
        |row| row * 31 % 9001,
        |row| scramble_index(row % 3001),
    ];
    for compute_key in key_functions {
        let table = generate_table(ROW_COUNT, compute_key);
        let (input, columns) = create_scan(0, &table);
        let aggregates = [
            (Reduction::Sum, 1),
            (Reduction::Min, 1),
            (Reduction::Max, 2),
        ];
        let aggregates = aggregates
            .map(|(reduction, column_index)| {
                Aggregate::new(reduction, columns[column_index].clone())
            })
            .into();
        let groups = run_plan(
            &Plan::Aggregate {
                input,
                keys: vec![columns[0].clone()],
                aggregates,
            },
            &[&table],
            &[Int64, Decimal128(38, 0), Int64, Utf8],
        );

        let mut expected = BTreeMap::new();
        for row in 0..ROW_COUNT {
            let (sum, minimum, maximum) =
                expected
                    .entry(compute_key(row))
                    .or_insert((0, i64::MAX, String::new()));
            (*sum, *minimum, *maximum) = (
                *sum + i128::from(scramble_index(row)),
                scramble_index(row).min(*minimum),
                format_name(row).max(maximum.clone()),
            );
        }
        let (sums, minimums, maximums) = (
            groups.columns[1].as_primitive::<Decimal128Type>(),
            groups.get_integers(2),
            groups.columns[3].as_string::<i32>(),
        );
        let get_group = |(index, key): (usize, i64)| {
            (
                key,
                (
                    sums.value(index),
                    minimums[index].unwrap(),
                    maximums.value(index).to_string(),
                ),
            )
        };
        assert_eq!(sums.len(), expected.len());
        assert_eq!(
            groups
                .get_integers(0)
                .into_iter()
                .flatten()
                .enumerate()
                .map(get_group)
                .collect::<BTreeMap<_, _>>(),
            expected
        );
    }
}

#[test]
fn sort_is_stable_and_top_k_returns_its_prefix() {
    let table = generate_table(ROW_COUNT, |row| scramble_index(row) % 50);
    let (input, columns) = create_scan(0, &table);
    let mut expected: Vec<_> = (0..ROW_COUNT).collect();
    expected.sort_by_cached_key(|row| (-(scramble_index(*row) % 50), format_name(*row)));
    for fetch in [None, Some(10)] {
        let keys = [(0, true), (2, false)].map(|(column_index, descending)| SortKey {
            value: columns[column_index].clone(),
            descending,
            nulls_first: false,
        });
        let sorted = run_plan(
            &Plan::Sort {
                input: input.clone(),
                keys: keys.into(),
                fetch,
            },
            &[&table],
            &[Int64, Int64, Utf8, Int64],
        );
        assert_eq!(
            Vec::from_iter(sorted.get_integers(3).into_iter().flatten()),
            expected[..fetch.unwrap_or(expected.len())]
        );
    }
}

#[test]
fn skewed_join_emits_each_pair_once() {
    let (compute_left_key, compute_right_key) = (
        |row: i64| if row % 2 == 0 { 0 } else { row / 3 },
        |row: i64| row % 1500,
    );
    let tables = [
        generate_table(3001, compute_left_key),
        generate_table(5003, compute_right_key),
    ];
    let ((left, columns), (right, _)) = (create_scan(0, &tables[0]), create_scan(1, &tables[1]));
    let create_row_index_input =
        |index| Expr::input(index, columns[3].physical_type(), columns[3].range());
    let join = Join {
        inputs: [left, right],
        roles: [JoinSideRole::Inner, JoinSideRole::Outer],
        keys: [vec![columns[0].clone()], vec![columns[0].clone()]],
        residual: None,
        output: vec![create_row_index_input(7), create_row_index_input(3)],
        nulls_equal: false,
        null_aware: false,
        preserves_right_order: false,
        right_may_be_unbounded: false,
        left_range_listener: None,
    };
    let joined = run_plan(
        &Plan::Join(Box::new(join)),
        &[&tables[0], &tables[1]],
        &[Int64, Int64],
    );
    let mut pairs: Vec<_> = joined
        .get_integers(0)
        .into_iter()
        .zip(joined.get_integers(1))
        .collect();
    pairs.sort_unstable();

    let list_expected_pairs = |right: i64| {
        let left_rows: Vec<_> = (0..3001)
            .filter(|left| compute_left_key(*left) == compute_right_key(right))
            .map(Some)
            .collect();
        if left_rows.is_empty() {
            vec![None]
        } else {
            left_rows
        }
        .into_iter()
        .map(move |left| (Some(right), left))
    };
    assert_eq!(
        pairs,
        (0..5003).flat_map(list_expected_pairs).collect::<Vec<_>>()
    );
}
