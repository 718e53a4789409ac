//! Random window functions whose results do not depend on the order of peer rows.

use super::expression::{Scope, ValueType};
use super::query::{
    choose_sort_order, format_list, generate_any_expression, generate_any_expressions,
};
use super::rng::QueryRng;

pub const PEER_FRAMES: [&str; 3] = [
    "",
    "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING",
    "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
];
pub const RANGE_OFFSET_FRAMES: [&str; 5] = [
    "RANGE 5 PRECEDING",
    "RANGE BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING",
    "RANGE BETWEEN UNBOUNDED PRECEDING AND 3 FOLLOWING",
    "RANGE BETWEEN 20 PRECEDING AND 1 PRECEDING",
    "RANGE BETWEEN 1 FOLLOWING AND 30 FOLLOWING",
];
pub const ROWS_FRAMES: [&str; 5] = [
    "ROWS UNBOUNDED PRECEDING",
    "ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING",
    "ROWS BETWEEN UNBOUNDED PRECEDING AND 40 FOLLOWING",
    "ROWS BETWEEN 3 PRECEDING AND 1 FOLLOWING",
    "ROWS BETWEEN 2 FOLLOWING AND 700 FOLLOWING",
];

pub fn generate_window_call(rng: &mut QueryRng, scope: Scope) -> String {
    let partition = rng
        .fork_optional_child(70)
        .map_or(String::new(), |mut rng| {
            format!(
                "PARTITION BY {}",
                format_list(generate_any_expressions(&mut rng, scope, 2, 1))
            )
        });
    let keys = generate_any_expressions(rng, scope, 2, 0).into_iter();
    let mut order: Vec<_> = keys.map(|key| key + choose_sort_order(rng)).collect();
    let (call, frame) = if rng.sample_bool(50) {
        // A union with `tiny` repeats ids, so a total order needs more columns.
        order.extend(
            scope
                .0
                .iter()
                .map(|alias| format!("{alias}.id, {alias}.sparse, {alias}.name")),
        );
        (
            generate_positional_call(rng, scope),
            rng.choose_option(&ROWS_FRAMES),
        )
    } else if rng.sample_bool(35) {
        order = vec![scope.choose_column(rng, &["i32", "dense", "id"]) + choose_sort_order(rng)];
        (
            generate_aggregate_call(rng, scope),
            rng.choose_option(&RANGE_OFFSET_FRAMES),
        )
    } else if rng.sample_bool(40) {
        let function = rng.choose_option(&["rank", "dense_rank", "percent_rank", "cume_dist"]);
        (format!("{function}()"), "")
    } else {
        (
            generate_aggregate_call(rng, scope),
            rng.choose_option(&PEER_FRAMES),
        )
    };
    format!(
        "{call} OVER ({partition} ORDER BY {} {frame})",
        format_list(order)
    )
}

/// Generates a call whose result is deterministic only under a total order.
fn generate_positional_call(rng: &mut QueryRng, scope: Scope) -> String {
    let shift_function = rng.choose_option(&["lag", "lead"]);
    let offset = rng.choose_literal(&[0, 1, 2, -3, 100]);
    match rng.sample_index(8) {
        0 => "row_number()".into(),
        1..=2 => format!(
            "{shift_function}({}, {offset})",
            generate_any_expression(rng, scope, 1)
        ),
        3 => format!(
            "{shift_function}({}, {offset}, 7)",
            scope.choose_column(rng, &["i32", "name", "price", "quarters"])
        ),
        4 => format!(
            "{}({})",
            rng.choose_option(&["first_value", "last_value"]),
            generate_any_expression(rng, scope, 1)
        ),
        _ => generate_aggregate_call(rng, scope),
    }
}

fn generate_aggregate_call(rng: &mut QueryRng, scope: Scope) -> String {
    match rng.sample_index(6) {
        0 => "count(*)".into(),
        1 => format!("count({})", generate_any_expression(rng, scope, 1)),
        2 => {
            let value_type = ValueType::choose_exact_numeric(rng);
            format!("sum({})", scope.generate_expression(rng, value_type, 1))
        }
        3 => format!(
            "{}({})",
            rng.choose_option(&["sum", "avg"]),
            scope.choose_column(rng, &["quarters", "i32", "price"])
        ),
        _ => format!(
            "{}({})",
            rng.choose_option(&["min", "max"]),
            generate_any_expression(rng, scope, 1)
        ),
    }
}
