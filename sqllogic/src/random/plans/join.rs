//! Joins of every type, written as joins and as subqueries.

use super::Mode;
use super::generator::{Generator, deduplicate_values};
use super::relation::{Domain, Relation, Value};

/// Two inputs and the condition that pairs their rows.
struct JoinInputs {
    left_key: Value,
    right: Relation,
    condition: String,
    /// The estimated number of matching pairs.
    pair_count: usize,
}

impl Generator {
    fn choose_join_key(&mut self, input: &Relation) -> Value {
        let column = self.choose_value(&input.columns);
        if column.domain.is_key() && self.mode != Mode::Spill && self.rng.sample_bool(50) {
            return column;
        }
        input.get_key().clone()
    }

    fn generate_join_inputs(&mut self, left: &Relation, depth: usize) -> JoinInputs {
        let left_key = self.choose_join_key(left);
        let mut right = self.generate_second_input(depth, left_key.domain);
        let operator = match self.rng.sample_index(12) {
            0 => "IS NOT DISTINCT FROM",
            1 => self.rng.choose_option(&["<", ">="]),
            _ => "=",
        };
        let estimate_pairs = |right: &Relation| {
            let key_count = left_key.distinct_count.max(right.get_key().distinct_count);
            let divisor = match operator {
                "=" => key_count,
                // NULL is the most frequent key.
                "IS NOT DISTINCT FROM" => key_count.min(8),
                _ => 1,
            };
            left.row_count * right.row_count / divisor
        };
        let max_pair_count = (2 * left.row_count.max(right.row_count)).max(6000);
        if estimate_pairs(&right) > max_pair_count {
            right = if matches!(operator, "<" | ">=") {
                self.add_top_k(&right, 3, "3")
            } else {
                self.add_aggregate(&right, vec![right.get_key().clone()])
            };
        }
        let mut condition = format!("({left_key} {operator} {})", right.get_key());
        if self.rng.sample_bool(35) {
            condition += &format!(" AND {}", self.generate_residual(left, &right));
        }
        let pair_count = estimate_pairs(&right).min(left.row_count * 3 + max_pair_count);
        JoinInputs {
            left_key,
            right,
            condition,
            pair_count,
        }
    }

    /// A second equality, an inequality between the inputs, or a predicate on one of them.
    fn generate_residual(&mut self, left: &Relation, right: &Relation) -> String {
        let column = self.choose_readable_column(&left.columns);
        let is_comparable = |other: &&Value| {
            other.domain == column.domain
                || other.domain.is_small_integer() && column.domain.is_small_integer()
        };
        match right.columns[1..].iter().find(is_comparable) {
            Some(other) if other.domain == column.domain && column.distinct_count < 10 => {
                format!("{column} = {other}")
            }
            Some(other) => format!(
                "{column} {} {other}",
                self.rng.choose_option(&["<=", ">=", "<>"])
            ),
            None if self.rng.sample_bool(50) => self.generate_predicate_on(&column),
            None => self.generate_predicate(&right.columns),
        }
    }

    pub fn generate_join(&mut self, left: Relation, depth: usize) -> Relation {
        let JoinInputs {
            right,
            condition,
            pair_count,
            ..
        } = self.generate_join_inputs(&left, depth);
        let join_type = self.rng.choose_option(&[
            "INNER JOIN",
            "INNER JOIN",
            "LEFT JOIN",
            "RIGHT JOIN",
            "FULL JOIN",
        ]);
        self.features.insert(join_type);
        let clauses = if self.rng.sample_bool(50) {
            format!("FROM {left} {join_type} {right} ON {condition}")
        } else {
            format!("FROM {right} {join_type} {left} ON {condition}")
        };
        // In a full join, unmatched rows of both inputs may have keys that are all NULL.
        let unique_key = (left.unique_key.clone().zip(right.unique_key))
            .filter(|_| join_type != "FULL JOIN")
            .map(|(left_key, right_key)| [left_key, right_key].concat());
        let row_count = match join_type {
            "INNER JOIN" => pair_count,
            _ => pair_count.max(left.row_count).max(right.row_count),
        };
        let columns = [left.columns, right.columns].concat();
        let mut values = self.sample_columns(&columns, unique_key.as_deref());
        // An unreferenced input may be optimized away.
        values.extend(columns.last().cloned());
        deduplicate_values(&mut values);
        self.add_select(&values, &clauses, unique_key.as_deref(), row_count)
    }

    /// A semi, anti or mark join, or a correlated scalar subquery.
    pub fn generate_subquery_join(&mut self, left: &Relation, depth: usize) -> Relation {
        let JoinInputs {
            left_key,
            right,
            condition,
            ..
        } = self.generate_join_inputs(left, depth);
        let right_key = right.get_key();
        let is_negated = self.rng.sample_bool(35);
        let (not, join_type, feature) = if is_negated {
            ("NOT ", "ANTI", "an anti join")
        } else {
            ("", "SEMI", "a semi join")
        };
        // Without a filter, every key usually has a match, and so an anti join has no rows.
        let right_filter = self.generate_predicate_on(right_key);
        let mut predicate = match self.rng.sample_index(10) {
            0 => {
                self.features.insert(feature);
                let inputs = if self.rng.sample_bool(50) {
                    format!("{left} LEFT {join_type} JOIN {right}")
                } else {
                    format!("{right} RIGHT {join_type} JOIN {left}")
                };
                let clauses = format!("FROM {inputs} ON {condition} AND {right_filter}");
                return self.add_filter(left, &clauses);
            }
            1..=2 => return self.generate_correlated_scalar(left, &left_key, &right),
            3..=5 => {
                format!("{left_key} {not}IN (SELECT {right_key} FROM {right} WHERE {right_filter})")
            }
            _ => {
                format!("{not}EXISTS (SELECT 1 FROM {right} WHERE {condition} AND {right_filter})")
            }
        };
        if self.rng.sample_bool(30) {
            self.features.insert("a mark join");
            predicate += &format!(" OR {}", self.generate_predicate(&left.columns));
        } else {
            self.features.insert(feature);
        }
        self.add_filter(left, &format!("FROM {left} WHERE {predicate}"))
    }

    fn generate_correlated_scalar(
        &mut self,
        left: &Relation,
        left_key: &Value,
        right: &Relation,
    ) -> Relation {
        self.features.insert("a correlated scalar subquery");
        let argument = self.choose_readable_column(&right.columns);
        let (call, domain) = match self.rng.choose_option(&["count", "min", "max"]) {
            "count" => ("count(*)".to_string(), Domain::Integer),
            function => (format!("{function}({argument})"), argument.domain),
        };
        let right_key = right.get_key();
        let sql = format!("(SELECT {call} FROM {right} WHERE {right_key} = {left_key})");
        let subquery = Value::new(sql, domain, argument.distinct_count.min(5));
        if self.rng.sample_bool(50) {
            let literal = self.rng.choose_literal(domain.list_literals());
            return self.add_filter(left, &format!("FROM {left} WHERE {subquery} >= {literal}"));
        }
        let unique_key = left.unique_key.as_deref();
        let mut values = self.sample_columns(&left.columns, unique_key);
        values.push(subquery);
        self.add_select(&values, &format!("FROM {left}"), unique_key, left.row_count)
    }
}
