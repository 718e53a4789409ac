//! Aggregates, grouping sets, DISTINCT and windows.

use super::generator::{Generator, deduplicate_values};
use super::relation::{Domain, Relation, Value};
use crate::random::query::{choose_sort_order, format_list};
use crate::random::window::{PEER_FRAMES, RANGE_OFFSET_FRAMES, ROWS_FRAMES};

impl Generator {
    /// A call that is valid both as an aggregate and as a window function.
    fn generate_basic_aggregate(&mut self, columns: &[Value]) -> Value {
        let mut argument = self.generate_operand(columns);
        if !argument.domain.has_exact_sum() {
            argument = self.choose_value(columns);
        }
        let domain = argument.domain;
        let (function, domain) = match self.rng.sample_index(10) {
            0 => return Value::new("count(*)".into(), Domain::Integer, 5),
            1..=3 if domain.is_small_integer() => ("sum", Domain::Integer),
            1..=3 if domain.has_exact_sum() => ("sum", domain),
            4..=6 if domain.has_exact_sum() => ("avg", Domain::Quotient),
            7 => ("count", Domain::Integer),
            _ if domain.is_pass_through() => ("count", Domain::Integer),
            _ => (self.rng.choose_option(&["min", "max"]), domain),
        };
        Value::new(format!("{function}({argument})"), domain, 5)
    }

    fn generate_aggregate_call(&mut self, columns: &[Value]) -> Value {
        let argument = self.choose_readable_column(columns);
        let (sql, domain) = match self.rng.sample_index(20) {
            0..=1 => (format!("count(DISTINCT {argument})"), Domain::Integer),
            2 if argument.domain.is_small_integer() => {
                (format!("sum(DISTINCT {argument})"), Domain::Integer)
            }
            3 if argument.domain.is_small_integer() => {
                (format!("median({argument})"), Domain::Quotient)
            }
            2..=4 => {
                self.features.insert("an aggregate on the CPU");
                let sql = format!("cardinality(array_agg({argument}))");
                (sql, Domain::Integer)
            }
            5..=6 => {
                let call = self.generate_basic_aggregate(columns);
                let predicate = self.generate_predicate(columns);
                (format!("{call} FILTER (WHERE {predicate})"), call.domain)
            }
            _ => return self.generate_basic_aggregate(columns),
        };
        Value::new(sql, domain, 5)
    }

    fn generate_aggregate_calls(&mut self, columns: &[Value]) -> Vec<Value> {
        let calls = (0..=self.rng.sample_index(3)).map(|_| self.generate_aggregate_call(columns));
        let mut calls = calls.collect();
        deduplicate_values(&mut calls);
        calls
    }

    fn generate_having(&mut self, values: &[Value]) -> String {
        if !self.rng.sample_bool(20) {
            return String::new();
        }
        self.features.insert("HAVING");
        format!(" HAVING {}", self.generate_predicate(values))
    }

    /// The first column of `input`, and up to `max_count - 1` other columns.
    fn choose_group_keys(&mut self, input: &Relation, max_count: usize) -> Vec<Value> {
        let (columns, count) = (
            input.list_readable_columns(),
            self.rng.sample_index(max_count),
        );
        let others = self.sample_values(&columns[1..], count);
        [vec![input.get_key().clone()], others].concat()
    }

    pub fn generate_aggregate(&mut self, input: &Relation) -> Relation {
        let key = input.get_key();
        let (mut keys, first_call) = match self.rng.sample_index(10) {
            0 => (Vec::new(), Some("max")),
            1..=2 => (vec![self.generate_operand(&input.columns)], Some("min")),
            _ => (self.choose_group_keys(input, 2), None),
        };
        let Some(function) = first_call else {
            return self.add_aggregate(input, keys);
        };
        // The parent requires the domain of `key` in the first column.
        let sql = format!("{function}({key})");
        let first = Value::new(sql, key.domain, key.distinct_count);
        let mut values = [vec![first], keys.clone()].concat();
        values.extend(self.generate_aggregate_calls(&input.columns));
        deduplicate_values(&mut values);
        let Some(group_key) = keys.pop() else {
            self.features.insert("an ungrouped aggregate");
            return self.add_select(&values, &format!("FROM {input}"), None, 1);
        };
        self.features.insert("GROUP BY");
        let row_count = group_key.distinct_count.min(input.row_count);
        let clauses = format!("FROM {input} GROUP BY 2");
        self.add_select(&values, &clauses, Some(&[group_key.sql]), row_count)
    }

    /// Groups by the columns `keys`.
    pub fn add_aggregate(&mut self, input: &Relation, keys: Vec<Value>) -> Relation {
        self.features.insert("GROUP BY");
        let unique_key: Vec<_> = keys.iter().map(Value::to_string).collect();
        let row_count = estimate_group_count(input, &keys);
        let values = [keys, self.generate_aggregate_calls(&input.columns)].concat();
        let having = self.generate_having(&values);
        let clauses = format!("FROM {input} GROUP BY {}{having}", format_list(&unique_key));
        self.add_select(&values, &clauses, Some(&unique_key), row_count)
    }

    pub fn generate_grouping_sets(&mut self, input: &Relation) -> Relation {
        self.features.insert("grouping sets");
        let keys = self.choose_group_keys(input, 3);
        let (all, first, last) = (format_list(&keys), &keys[0], &keys[keys.len() - 1]);
        let sets = match self.rng.sample_index(8) {
            0..=1 if keys.len() < 3 => format!("CUBE ({all})"),
            2 => format!("ROLLUP ({})", format_list(keys.iter().rev())),
            3 => format!("GROUPING SETS (({last}), ({all}), ({first}))"),
            4 => format!("GROUPING SETS (({all}), ({all}), ())"),
            5 if keys.len() > 1 => format!("{first}, ROLLUP ({})", format_list(&keys[1..])),
            _ => format!("ROLLUP ({all})"),
        };
        let row_count = 2 * estimate_group_count(input, &keys);
        let mut values = keys.clone();
        if self.rng.sample_bool(40) {
            let arguments = self.rng.choose_option(&[&all, &first.sql]);
            values.push(Value::new(
                format!("grouping({arguments})"),
                Domain::Bucket,
                2,
            ));
        }
        values.extend(self.generate_aggregate_calls(&input.columns));
        let having = self.generate_having(&values);
        let clauses = format!("FROM {input} GROUP BY {sets}{having}");
        self.add_select(&values, &clauses, None, row_count)
    }

    pub fn generate_distinct(&mut self, input: &Relation) -> Relation {
        self.features.insert("DISTINCT");
        let keys = self.choose_group_keys(input, 3);
        let unique_key: Vec<_> = keys.iter().map(Value::to_string).collect();
        let row_count = estimate_group_count(input, &keys);
        let clauses = format!("FROM (SELECT DISTINCT {} FROM {input})", format_list(&keys));
        self.add_select(&keys, &clauses, Some(&unique_key), row_count)
    }

    /// One row that summarizes every column of `input`.
    pub fn generate_checksum(&mut self, input: &Relation) -> Relation {
        let calls = input.columns.iter().flat_map(|column| {
            let functions: &[_] = match column.domain {
                domain if domain.is_pass_through() => &["count"],
                domain if domain.has_exact_sum() || domain == Domain::SparseKey => {
                    &["count", "sum"]
                }
                _ => &["count", "min", "max"],
            };
            let calls = functions
                .iter()
                .map(move |name| format!("{name}({column})"));
            // No operator computes on these columns, so their domain is irrelevant.
            calls.map(|sql| Value::new(sql, Domain::Quotient, 1))
        });
        let row_count = Value::new("count(*)".into(), Domain::Integer, 1);
        let values: Vec<_> = [row_count].into_iter().chain(calls).collect();
        self.add_select(&values, &format!("FROM {input}"), None, 1)
    }

    pub fn generate_window(&mut self, input: &Relation) -> Relation {
        self.features.insert("a window");
        let unique_key = input.unique_key.as_deref();
        let (mut columns, mut calls) = (input.columns.clone(), Vec::new());
        if self.rng.sample_bool(50) {
            let order;
            (order, columns) = self.generate_total_order(input);
            let partition = self.generate_partition_by(&columns);
            let (call, frame) = self.generate_positional_call(&columns);
            let sql = format!("{call} OVER ({partition}ORDER BY {order} {frame})");
            calls.push(Value::new(sql, call.domain, 5));
        }
        if calls.is_empty() || self.rng.sample_bool(30) {
            calls.push(self.generate_peer_window(&columns));
        }
        let values = [self.sample_columns(&columns, unique_key), calls].concat();
        self.add_select(
            &values,
            &format!("FROM {input}"),
            unique_key,
            input.row_count,
        )
    }

    fn generate_partition_by(&mut self, columns: &[Value]) -> String {
        if self.rng.sample_bool(25) {
            return String::new();
        }
        format!("PARTITION BY {} ", self.generate_operand(columns))
    }

    /// A call that depends on the position of each row, and its frame.
    fn generate_positional_call(&mut self, columns: &[Value]) -> (Value, &'static str) {
        let argument = self.choose_value(columns);
        let frame = self.rng.choose_option(&ROWS_FRAMES);
        let (sql, domain, frame) = match self.rng.sample_index(10) {
            0..=1 => ("row_number()".into(), Domain::Integer, ""),
            2..=3 => {
                let (function, offset) = (
                    self.rng.choose_option(&["lag", "lead"]),
                    self.rng.choose_literal(&[1, 2]),
                );
                (
                    format!("{function}({argument}, {offset})"),
                    argument.domain,
                    "",
                )
            }
            4 => {
                let function = self.rng.choose_option(&["first_value", "last_value"]);
                (format!("{function}({argument})"), argument.domain, frame)
            }
            5 => {
                self.features.insert("a window on the CPU");
                ("ntile(6)".into(), Domain::Bucket, "")
            }
            _ => return (self.generate_basic_aggregate(columns), frame),
        };
        (Value::new(sql, domain, 5), frame)
    }

    /// A window function that has the same value for peer rows.
    fn generate_peer_window(&mut self, columns: &[Value]) -> Value {
        let partition = self.generate_partition_by(columns);
        let key = self.choose_readable_column(columns);
        let order = format!("ORDER BY {key}{}", choose_sort_order(&mut self.rng));
        let aggregate = self.generate_basic_aggregate(columns);
        let (call, domain, order) = match self.rng.sample_index(8) {
            0..=1 => (
                self.rng.choose_option(&["rank()", "dense_rank()"]),
                Domain::Integer,
                order,
            ),
            2 => (
                self.rng.choose_option(&["percent_rank()", "cume_dist()"]),
                Domain::Quotient,
                order,
            ),
            3..=4 => (&*aggregate.sql, aggregate.domain, String::new()),
            choice => {
                let has_offsets = choice == 5 && key.domain.is_small_integer();
                let frames: &[_] = if has_offsets {
                    &RANGE_OFFSET_FRAMES
                } else {
                    &PEER_FRAMES
                };
                let frame = self.rng.choose_option(frames);
                (
                    &*aggregate.sql,
                    aggregate.domain,
                    format!("{order} {frame}"),
                )
            }
        };
        Value::new(format!("{call} OVER ({partition}{order})"), domain, 5)
    }
}

fn estimate_group_count(input: &Relation, keys: &[Value]) -> usize {
    let counts = keys.iter().map(|key| key.distinct_count);
    counts.fold(1, usize::saturating_mul).min(input.row_count)
}
