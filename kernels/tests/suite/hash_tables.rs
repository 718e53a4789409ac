//! Hash table keys that resemble an empty-slot sentinel, or have padding between their columns.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, Int32Array, Int64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType::{Boolean, Int64};
use datafusion_cuda_kernels::ir::{Aggregate, Expr, Join, JoinSideRole, Plan, Reduction};

use crate::fixture::{Columns, create_scan, create_table, run_plan};

type Key = (Option<i32>, bool, i64);

/// Creates a table of `keys` and row indices. Each NULL has a different underlying value. The third
/// column makes the key too wide to pack, so it is hashed and compared column by column.
fn create_key_table(keys: &[Key]) -> Columns {
    let values = keys.iter().zip(0..).map(|(key, row)| key.0.unwrap_or(row));
    let validity = NullBuffer::from_iter(keys.iter().map(|key| key.0.is_some()));
    create_table([
        Arc::new(Int32Array::new(values.collect(), Some(validity))),
        Arc::new(keys.iter().map(|key| Some(key.1)).collect::<BooleanArray>()),
        Arc::new(Int64Array::from_iter_values(keys.iter().map(|key| key.2))),
        Arc::new(Int64Array::from_iter_values(0..keys.len() as i64)),
    ])
}

fn list_edge_case_keys() -> Vec<Key> {
    let i32_values = [
        None,
        Some(0),
        Some(-1),
        Some(1),
        Some(i32::MIN),
        Some(i32::MAX),
    ];
    let i64_values = [0, -1, 1, i64::MIN, i64::MAX, u32::MAX.into(), 1 << 32];
    i32_values
        .into_iter()
        .flat_map(|a| {
            [false, true]
                .into_iter()
                .flat_map(move |b| i64_values.map(|c| (a, b, c)))
        })
        .collect()
}

/// Returns the components of `key` at `column_indices`.
fn project_key(key: &Key, column_indices: &[usize]) -> Vec<Option<i64>> {
    column_indices
        .iter()
        .map(|column_index| [key.0.map(i64::from), Some(key.1.into()), Some(key.2)][*column_index])
        .collect()
}

const KEY_COLUMNS: [&[usize]; 4] = [&[0], &[2], &[0, 1], &[0, 1, 2]];

#[test]
fn semi_join_matches_exactly_the_build_keys() {
    let probe_keys: Vec<_> = list_edge_case_keys()
        .into_iter()
        .cycle()
        .take(5003)
        .collect();
    let build_key_sets: [Vec<_>; 3] = [
        list_edge_case_keys(),
        list_edge_case_keys()
            .into_iter()
            .skip(15)
            .step_by(5)
            .collect(),
        vec![(Some(7), true, 7), (Some(i32::MIN + 1), true, i64::MAX - 1)],
    ];
    for (build_keys, key_columns, nulls_equal) in build_key_sets.iter().flat_map(|build_keys| {
        KEY_COLUMNS
            .into_iter()
            .flat_map(move |columns| [(build_keys, columns, false), (build_keys, columns, true)])
    }) {
        let tables = [create_key_table(build_keys), create_key_table(&probe_keys)];
        let ((left, columns), (right, _)) =
            (create_scan(0, &tables[0]), create_scan(1, &tables[1]));
        let keys: Vec<_> = key_columns
            .iter()
            .map(|column_index| columns[*column_index].clone())
            .collect();
        let join = Join {
            inputs: [left, right],
            roles: [JoinSideRole::Omitted, JoinSideRole::Semi],
            keys: [keys.clone(), keys],
            residual: None,
            output: vec![Expr::input(
                7,
                columns[3].physical_type(),
                columns[3].range(),
            )],
            nulls_equal,
            null_aware: false,
            preserves_right_order: true,
            right_may_be_unbounded: false,
            left_range_listener: None,
        };
        let result = run_plan(
            &Plan::Join(Box::new(join)),
            &[&tables[0], &tables[1]],
            &[Int64],
        );

        let matchable_keys: HashSet<_> = build_keys
            .iter()
            .map(|key| project_key(key, key_columns))
            .filter(|key| nulls_equal || !key.contains(&None))
            .collect();
        let expected = probe_keys
            .iter()
            .zip(0..)
            .filter(|(key, _)| matchable_keys.contains(&project_key(key, key_columns)))
            .map(|(_, row)| Some(row));
        assert_eq!(
            result.get_integers(0),
            expected.collect::<Vec<_>>(),
            "key_columns={key_columns:?} nulls_equal={nulls_equal}"
        );
    }
}

#[test]
fn each_key_forms_one_group() {
    let rows: Vec<_> = list_edge_case_keys()
        .into_iter()
        .cycle()
        .take(5003)
        .collect();
    let table = create_key_table(&rows);
    let (input, columns) = create_scan(0, &table);
    let aggregates = vec![Aggregate::new(Reduction::Sum, columns[3].clone())];
    let groups = run_plan(
        &Plan::Aggregate {
            input,
            keys: columns[..3].to_vec(),
            aggregates,
        },
        &[&table],
        &[Int64, Boolean, Int64, Int64],
    );

    let mut expected = BTreeMap::new();
    for (key, row) in rows.iter().zip(0..) {
        *expected
            .entry((key.0.map(i64::from), Some(key.1), Some(key.2)))
            .or_insert(0) += row;
    }
    let keys = groups
        .get_integers(0)
        .into_iter()
        .zip(groups.get_booleans(1))
        .zip(groups.get_integers(2))
        .map(|((a, b), c)| (a, b, c));
    let mut actual: Vec<_> = keys
        .zip(groups.get_integers(3).into_iter().flatten())
        .collect();
    actual.sort_unstable();
    assert_eq!(actual, Vec::from_iter(expected));
}
