//! Random queries over the tables `t`, `u` and `tiny`, whose results do not depend on row order.
//!
//! Floats are therefore summed only where every sum is exact, the input of a grouped `min` or `max`
//! has no NaN or negative zero, and an inner LIMIT follows a total order. The outermost ORDER BY
//! and LIMIT may have ties, because the oracle accepts every valid result for them.

use super::expression::{Scope, ValueType, choose_comparison_operator};
use super::rng::QueryRng;
use super::window::generate_window_call;

/// High-cardinality columns, on which two large tables can be joined.
const SELECTIVE_KEYS: [&str; 4] = ["id", "dense", "sparse", "name"];
const PASS_THROUGH_COLUMNS: [&str; 5] = ["id", "list", "record", "bytes", "zoned"];

pub fn generate_query(rng: &mut QueryRng) -> String {
    let mut aliases = vec!["a"];
    let mut from = generate_relation(rng, "t", "a");
    for (alias, percent) in [("b", 35), ("c", 10)] {
        if let Some(mut rng) = rng.fork_optional_child(percent) {
            from = generate_join(&mut rng, &from, &mut aliases, alias);
        }
    }
    let scope = Scope(&aliases);
    let from = format!("FROM {from}{}", generate_where_clause(rng, scope));
    let select_rng = &mut rng.fork_child();
    let choice = if select_rng.is_pruned {
        0
    } else {
        select_rng.sample_index(24)
    };
    let (mut sql, sortable_count) = match choice {
        0..=7 => generate_projection(select_rng, scope, &from),
        8..=10 => generate_ungrouped_aggregate(select_rng, scope, &from),
        11..=15 => generate_grouped_aggregate(select_rng, scope, &from),
        16 => generate_distinct(select_rng, scope, &from),
        17..=20 => generate_window_select(select_rng, scope, &from),
        _ => generate_set_operation(select_rng, scope, &from),
    };
    if let Some(mut rng) = rng.fork_optional_child(35) {
        let keys = rng.fork_children(3).into_iter().map(|mut rng| {
            let column = rng.sample_index(sortable_count);
            format!("c{column}{}", choose_sort_order(&mut rng))
        });
        sql += &format!(" ORDER BY {}", format_list(keys));
    }
    if let Some(mut rng) = rng.fork_optional_child(20) {
        sql += &generate_limit(&mut rng);
    }
    sql
}

/// Joins `items` with commas.
pub fn format_list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

/// Formats `values` with the aliases `c0`, `c1` and so on.
fn format_select_list(values: &[String]) -> String {
    let values = values.iter().enumerate();
    format_list(values.map(|(index, value)| format!("{value} AS c{index}")))
}

pub fn generate_any_expression(rng: &mut QueryRng, scope: Scope, depth: usize) -> String {
    let value_type = ValueType::choose_any(rng);
    scope.generate_expression(rng, value_type, depth)
}

pub fn generate_any_expressions(
    rng: &mut QueryRng,
    scope: Scope,
    max_count: usize,
    depth: usize,
) -> Vec<String> {
    let child_rngs = rng.fork_children(max_count).into_iter();
    child_rngs
        .map(|mut rng| generate_any_expression(&mut rng, scope, depth))
        .collect()
}

pub fn choose_sort_order(rng: &mut QueryRng) -> &'static str {
    rng.choose_option(&["", " DESC", " NULLS FIRST", " DESC NULLS LAST"])
}

fn generate_limit(rng: &mut QueryRng) -> String {
    let row_count = rng.choose_literal(&[1, 7, 33, 100, 1025, 5000]);
    if rng.sample_bool(30) {
        format!(
            " LIMIT {row_count} OFFSET {}",
            rng.choose_literal(&[1, 3, 13])
        )
    } else {
        format!(" LIMIT {row_count}")
    }
}

/// Generates a reference to `table`, or a subquery with the same columns.
fn generate_relation(rng: &mut QueryRng, table: &str, alias: &str) -> String {
    let Some(mut rng) = rng.fork_optional_child(25) else {
        return format!("{table} {alias}");
    };
    let (rng, scope) = (&mut rng, Scope(&["r"]));
    let clauses = match rng.sample_index(4) {
        0 => "UNION ALL SELECT * FROM tiny".to_string(),
        1 => {
            let key = generate_any_expression(rng, scope, 1);
            format!(
                "ORDER BY {key}{}, r.id{}",
                choose_sort_order(rng),
                generate_limit(rng)
            )
        }
        _ => format!(
            "WHERE {}",
            scope.generate_expression(rng, ValueType::Boolean, 2)
        ),
    };
    format!("(SELECT * FROM {table} r {clauses}) {alias}")
}

/// Generates a relation named `alias`, and a condition that joins it to `outer`.
fn generate_join_input(rng: &mut QueryRng, outer: Scope, alias: &str) -> (String, String) {
    let inner = Scope(&[alias]);
    let is_large = rng.sample_bool(55);
    let mut conditions = Vec::new();
    if is_large {
        let key = rng.choose_option(&SELECTIVE_KEYS);
        conditions.push(format!(
            "{} = {alias}.{key}",
            outer.choose_column(rng, &[key])
        ));
    }
    for mut rng in [
        rng.fork_optional_child(if is_large { 20 } else { 75 }),
        rng.fork_optional_child(10),
    ]
    .into_iter()
    .flatten()
    {
        let equality_operator = rng.choose_option(&["=", "=", "=", "IS NOT DISTINCT FROM"]);
        conditions.push(generate_join_comparison(
            &mut rng,
            outer,
            equality_operator,
            inner,
        ));
    }
    let residual = if conditions.is_empty() {
        Some(rng.fork_child())
    } else {
        rng.fork_optional_child(30)
    };
    if let Some(mut rng) = residual {
        let operator = choose_comparison_operator(&mut rng);
        let mut condition = generate_join_comparison(&mut rng, outer, operator, inner);
        if let Some(mut rng) = rng.fork_optional_child(30) {
            let predicate = inner.generate_expression(&mut rng, ValueType::Boolean, 1);
            condition = format!("({condition} OR {predicate})");
        }
        conditions.push(condition);
    }
    let table = generate_relation(rng, if is_large { "u" } else { "tiny" }, alias);
    (table, conditions.join(" AND "))
}

fn generate_join_comparison(
    rng: &mut QueryRng,
    outer: Scope,
    operator: &str,
    inner: Scope,
) -> String {
    let (left, right) = generate_comparable_pair(rng, outer, inner);
    format!("({left} {operator} {right})")
}

fn generate_comparable_pair(rng: &mut QueryRng, outer: Scope, inner: Scope) -> (String, String) {
    let (value_type, depth) = (ValueType::choose_any(rng), rng.choose_option(&[0, 0, 1]));
    let inner_type = value_type.choose_comparable(rng);
    (
        outer.generate_expression(rng, value_type, depth),
        inner.generate_expression(rng, inner_type, depth),
    )
}

fn generate_join<'a>(
    rng: &mut QueryRng,
    left: &str,
    aliases: &mut Vec<&'a str>,
    alias: &'a str,
) -> String {
    let (right, condition) = generate_join_input(rng, Scope(aliases), alias);
    let join_type = rng.choose_option(&[
        "INNER",
        "INNER",
        "INNER",
        "LEFT",
        "LEFT",
        "RIGHT",
        "FULL",
        "FULL",
        "CROSS",
        "LEFT SEMI",
        "LEFT ANTI",
        "RIGHT SEMI",
        "RIGHT ANTI",
    ]);
    match join_type {
        "LEFT SEMI" | "LEFT ANTI" => {}
        "RIGHT SEMI" | "RIGHT ANTI" => *aliases = vec![alias],
        _ => aliases.push(alias),
    }
    match join_type {
        "CROSS" => format!("{left} CROSS JOIN tiny {alias}"),
        _ => format!("{left} {join_type} JOIN {right} ON {condition}"),
    }
}

fn generate_where_clause(rng: &mut QueryRng, scope: Scope) -> String {
    let scalar_predicate = rng.fork_optional_child(55);
    let scalar_predicate =
        scalar_predicate.map(|mut rng| scope.generate_expression(&mut rng, ValueType::Boolean, 3));
    let subquery = rng.fork_optional_child(30);
    let subquery = subquery.map(|mut rng| generate_subquery_predicate(&mut rng, scope));
    // Under OR a subquery becomes a mark join.
    let connective = rng.choose_option(&[" AND ", " OR "]);
    let predicates: Vec<_> = scalar_predicate.into_iter().chain(subquery).collect();
    if predicates.is_empty() {
        return String::new();
    }
    format!(" WHERE {}", predicates.join(connective))
}

fn generate_subquery_predicate(rng: &mut QueryRng, outer: Scope) -> String {
    let inner = Scope(&["s"]);
    let negation = rng.choose_option(&["", "NOT "]);
    let key = rng.choose_option(&SELECTIVE_KEYS);
    let outer_key = outer.choose_column(rng, &[key]);
    match rng.sample_index(10) {
        0..=3 => {
            let (table, condition) = generate_join_input(rng, outer, "s");
            format!("{negation}EXISTS (SELECT 1 FROM {table} WHERE {condition})")
        }
        4..=5 => {
            let (left, right) = generate_comparable_pair(rng, outer, inner);
            let table = generate_relation(rng, "tiny", "s");
            format!("{left} {negation}IN (SELECT {right} FROM {table})")
        }
        6 => {
            let table = generate_relation(rng, "u", "s");
            let having = rng.choose_option(&["", " GROUP BY 1 HAVING count(*) < 3"]);
            format!("{outer_key} {negation}IN (SELECT s.{key} FROM {table}{having})")
        }
        choice => {
            let value_type =
                rng.choose_option(&[ValueType::Decimal, ValueType::Date, ValueType::Utf8]);
            let value_type = if rng.sample_bool(50) {
                value_type
            } else {
                ValueType::choose_exact_numeric(rng)
            };
            let (left, right) = (
                outer.generate_expression(rng, value_type, 1),
                inner.generate_expression(rng, value_type, 1),
            );
            let (operator, function) =
                rng.choose_option(&[("<", "max"), (">", "min"), ("<>", "min")]);
            let correlation = match choice {
                7 => format!(" WHERE s.{key} = {outer_key}"),
                _ => String::new(),
            };
            format!("{left} {operator} (SELECT {function}({right}) FROM u s{correlation})")
        }
    }
}

/// A SELECT statement, and the number of its leading columns that can be sort keys.
type Select = (String, usize);

fn generate_projection(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let mut values = generate_any_expressions(rng, scope, 4, 3);
    let sortable_count = values.len();
    let pass_through = rng.fork_optional_child(35);
    values.extend(pass_through.map(|mut rng| scope.choose_column(&mut rng, &PASS_THROUGH_COLUMNS)));
    (
        format!("SELECT {} {from}", format_select_list(&values)),
        sortable_count,
    )
}

fn generate_window_select(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let ids = scope.0.iter().map(|alias| format!("{alias}.id"));
    let calls = rng
        .fork_children(3)
        .into_iter()
        .map(|mut rng| generate_window_call(&mut rng, scope));
    let values: Vec<_> = ids.chain(calls).collect();
    (
        format!("SELECT {} {from}", format_select_list(&values)),
        values.len(),
    )
}

fn generate_distinct(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let values = generate_any_expressions(rng, scope, 3, 1);
    let sql = format!("SELECT DISTINCT {} {from}", format_select_list(&values));
    (sql, values.len())
}

fn generate_ungrouped_aggregate(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let values = generate_aggregate_calls(rng, scope, false);
    let sql = format!("SELECT {} {from}", format_select_list(&values));
    (sql, values.len())
}

fn generate_grouped_aggregate(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let mut values = generate_any_expressions(rng, scope, 3, 1);
    if rng.sample_bool(25) {
        values[0] = scope.choose_column(rng, &SELECTIVE_KEYS);
    }
    let keys = format_list(1..=values.len());
    let keys = match rng.fork_optional_child(20) {
        // DataFusion rejects ordinals and duplicate keys in grouping sets.
        Some(mut rng) => {
            let columns = [["i8", "quarters"], ["name", "price"], ["u16", "dense"]];
            values = columns[..values.len()]
                .iter()
                .map(|names| scope.choose_column(&mut rng, names))
                .collect();
            let (all, first) = (format_list(&values), &values[0]);
            match rng.sample_index(3) {
                0 => format!("ROLLUP ({all})"),
                1 => format!("CUBE ({all})"),
                _ => format!("GROUPING SETS (({all}), ({first}), (), ())"),
            }
        }
        None => keys,
    };
    values.extend(generate_aggregate_calls(rng, scope, true));
    let mut sql = format!(
        "SELECT {} {from} GROUP BY {keys}",
        format_select_list(&values)
    );
    if let Some(mut rng) = rng.fork_optional_child(15) {
        sql += &format!(" HAVING count(*) <> {}", rng.choose_literal(&[2, 3, 4]));
    }
    (sql, values.len())
}

fn generate_aggregate_calls(rng: &mut QueryRng, scope: Scope, is_grouped: bool) -> Vec<String> {
    let child_rngs = rng.fork_children(4).into_iter();
    child_rngs
        .map(|mut rng| generate_aggregate_call(&mut rng, scope, is_grouped))
        .collect()
}

fn generate_aggregate_call(rng: &mut QueryRng, scope: Scope, is_grouped: bool) -> String {
    let distinct = rng.choose_option(&["", "", "", "DISTINCT "]);
    let call = match rng.sample_index(16) {
        0 => "count(*)".to_string(),
        1..=2 => format!(
            "count({distinct}{})",
            generate_any_expression(rng, scope, 2)
        ),
        3..=5 => {
            let value_type = ValueType::choose_exact_numeric(rng);
            format!(
                "sum({distinct}{})",
                scope.generate_expression(rng, value_type, 2)
            )
        }
        6 => format!("sum({distinct}{})", scope.choose_column(rng, &["quarters"])),
        7..=8 => {
            // An average of integers is a float sum, which is exact for inputs of up to 32 bits.
            let exact_columns = ["quarters", "i8", "u16", "i32", "price", "wide"];
            format!(
                "avg({distinct}{})",
                scope.choose_column(rng, &exact_columns)
            )
        }
        9 => {
            let value_type = ValueType::choose_numeric(rng);
            format!("median({})", scope.generate_expression(rng, value_type, 1))
        }
        10 => {
            let (value_type, percentile) = (
                ValueType::choose_numeric(rng),
                rng.choose_literal(&[0.5, 0.01, 0.333, 0.99]),
            );
            let (value, sort_order) = (
                scope.generate_expression(rng, value_type, 1),
                rng.choose_option(&["", " DESC"]),
            );
            format!("percentile_cont({percentile}) WITHIN GROUP (ORDER BY {value}{sort_order})")
        }
        11 => {
            let function = rng.choose_option(&["var_samp", "var_pop", "stddev", "stddev_pop"]);
            let call = format!("{function}({})", scope.choose_column(rng, &["i8"]));
            // The last digits depend on row order. The addend moves exact results away from the
            // cast's rounding boundary.
            return format!(
                "CAST({} + 0.00123456789 AS DECIMAL(20, 2))",
                append_optional_filter(rng, scope, call)
            );
        }
        _ => {
            let argument = match ValueType::choose_any(rng) {
                ValueType::Float(..) if is_grouped => scope.choose_column(rng, &["quarters"]),
                value_type => scope.generate_expression(rng, value_type, 2),
            };
            format!("{}({argument})", rng.choose_option(&["min", "max"]))
        }
    };
    append_optional_filter(rng, scope, call)
}

fn append_optional_filter(rng: &mut QueryRng, scope: Scope, call: String) -> String {
    match rng.fork_optional_child(20) {
        Some(mut rng) => {
            let filter = scope.generate_expression(&mut rng, ValueType::Boolean, 1);
            format!("{call} FILTER (WHERE {filter})")
        }
        None => call,
    }
}

fn generate_set_operation(rng: &mut QueryRng, scope: Scope, from: &str) -> Select {
    let operator = rng.choose_option(&["UNION ALL", "UNION ALL", "UNION", "INTERSECT", "EXCEPT"]);
    let table = rng.choose_option(&["u", "tiny"]);
    let pairs = rng.fork_children(3).into_iter();
    let pairs = pairs.map(|mut rng| generate_comparable_pair(&mut rng, scope, Scope(&["o"])));
    let (left, right): (Vec<_>, Vec<_>) = pairs.unzip();
    let sql = format!(
        "SELECT {} {from} {operator} SELECT {} FROM {}",
        format_select_list(&left),
        format_select_list(&right),
        generate_relation(rng, table, "o")
    );
    (sql, left.len())
}
