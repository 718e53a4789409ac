//! Composes operators into a plan with exactly one correct result.
//!
//! Each operator is a common table expression over earlier ones, and column names are unique in
//! the whole query. Limits and order-sensitive windows follow a total order, floats are summed only
//! where the sum is exact, and no value is NaN or negative zero.

use std::collections::BTreeSet;

use super::catalog::{DataSet, Format, Layout, REGION_COUNT, TableRef};
use super::relation::{Domain, Relation, Value};
use super::{Mode, settings};
use crate::random::column::{BUCKET_COUNT, CATEGORY_COUNT};
use crate::random::query::{choose_sort_order, format_list};
use crate::random::rng::QueryRng;

/// The number of input columns that an operator selects, unless it requires more.
const MAX_INPUT_COLUMNS: usize = 4;

const fn define_data_set(name: &'static str, row_count: usize, key_count: usize) -> DataSet {
    DataSet {
        name,
        row_count,
        key_count,
    }
}

const EMPTY: DataSet = define_data_set("nothing", 0, 1);
const TINY: DataSet = define_data_set("tiny", 7, 8);
const DIMENSION: DataSet = define_data_set("dimension", 150, 120);
const FACT: DataSet = define_data_set("fact", 700, 300);
/// Enough rows for the vectorized kernels.
const LARGE: DataSet = define_data_set("large", 4500, 1500);
/// Joins and aggregates of these exceed the memory limits of [`Mode::Spill`].
const SPILL_FACT: DataSet = define_data_set("spill_fact", 40_000, 35_000);
const SPILL_DIMENSION: DataSet = define_data_set("spill_dimension", 25_000, 30_000);

/// One common table expression.
#[derive(Debug, Clone)]
pub struct Step {
    pub name: String,
    pub sql: String,
}

#[derive(Debug, Clone)]
pub struct Plan {
    /// In dependency order. The last step is the result.
    pub steps: Vec<Step>,
    /// Empty, or an `ORDER BY` clause that orders the result totally.
    pub order_by: String,
    pub tables: Vec<TableRef>,
    /// The SQL features that the plan uses, for the coverage counters.
    pub features: BTreeSet<&'static str>,
    pub settings: Vec<(&'static str, String)>,
    /// If set, seeds the positions of CPU operators that are inserted into the physical plan.
    pub barrier_seed: Option<u64>,
}

impl Plan {
    /// Plans with the same `shape_seed` differ in literals and settings, and share most kernels.
    pub fn generate(mode: Mode, shape_seed: u64, variant_seed: u64) -> Self {
        let mut generator = Generator {
            rng: QueryRng::new(shape_seed, variant_seed, &[true]),
            mode,
            steps: Vec::new(),
            tables: Vec::new(),
            features: BTreeSet::new(),
            column_count: 0,
            peak_row_count: 0,
            subquery_budget: 2,
        };
        let depth = generator.rng.choose_option(&[2, 2, 3, 3, 4, 5]);
        let domain = generator.choose_key_domain();
        let root = generator.generate_relation(depth, domain);
        let mut order_by = String::new();
        // A query may fail if the GPU runs out of memory after it has returned many rows.
        if mode == Mode::Spill && generator.rng.sample_bool(75) {
            generator.generate_checksum(&root);
        } else if generator.rng.sample_bool(30) {
            let (order, columns) = generator.generate_total_order(&root);
            generator.add_step(format!("SELECT {} FROM {root}", format_list(columns)));
            order_by = format!(" ORDER BY {order}");
        }
        let rng = &mut generator.rng;
        let has_barriers = mode == Mode::Local && rng.sample_bool(25);
        Self {
            barrier_seed: has_barriers.then(|| rng.sample_index(1 << 30) as u64),
            settings: settings::generate_settings(rng, mode, generator.peak_row_count),
            steps: generator.steps,
            order_by,
            tables: generator.tables,
            features: generator.features,
        }
    }

    pub fn to_sql(&self) -> String {
        let steps = self.steps.iter();
        let steps: Vec<_> = steps
            .map(|step| format!("{} AS ({})", step.name, step.sql))
            .collect();
        format!("WITH {}\n{}", steps.join(",\n"), self.format_result_query())
    }

    /// The query that reads the last step.
    pub fn format_result_query(&self) -> String {
        format!("SELECT * FROM t{}{}", self.steps.len(), self.order_by)
    }

    /// The plan whose result is that of its first `step_count` steps.
    pub fn truncate(&self, step_count: usize) -> Self {
        Self {
            steps: self.steps[..step_count].to_vec(),
            order_by: String::new(),
            ..self.clone()
        }
    }
}

pub(super) struct Generator {
    pub rng: QueryRng<'static>,
    pub mode: Mode,
    steps: Vec<Step>,
    tables: Vec<TableRef>,
    pub features: BTreeSet<&'static str>,
    column_count: usize,
    peak_row_count: usize,
    /// The number of uncorrelated scalar subqueries that can still be added.
    pub subquery_budget: usize,
}

impl Generator {
    /// A tree of at most `depth` operators above its scans. The first column is in `domain`.
    pub fn generate_relation(&mut self, depth: usize, domain: Domain) -> Relation {
        let Some(depth) = depth.checked_sub(1) else {
            return self.generate_scan(domain);
        };
        let input = self.generate_relation(depth, domain);
        // Only joins and aggregates spill.
        let choice_count = if self.mode == Mode::Spill && self.rng.sample_bool(60) {
            14
        } else {
            28
        };
        match self.rng.sample_index(choice_count) {
            0..=4 => self.generate_join(input, depth),
            5..=7 => self.generate_subquery_join(&input, depth),
            8..=10 => self.generate_aggregate(&input),
            11..=12 => self.generate_grouping_sets(&input),
            13 => self.generate_distinct(&input),
            14 => self.generate_grouping_sets(&input),
            15..=17 => self.generate_filter(&input),
            18..=19 => self.generate_projection(&input),
            20..=22 => self.generate_window(&input),
            23..=24 => self.generate_top_k(&input),
            _ => self.generate_set_operation(&input, depth),
        }
    }

    /// The second input of an operator, usually shallow so that plans stay small.
    pub fn generate_second_input(&mut self, max_depth: usize, domain: Domain) -> Relation {
        let depth = self.rng.choose_option(&[0, 0, 1, 1, 2]).min(max_depth);
        self.generate_relation(depth, domain)
    }

    fn choose_key_domain(&mut self) -> Domain {
        use Domain::*;
        if self.mode == Mode::Spill {
            return self.rng.choose_option(&[DenseKey, SparseKey, StringKey]);
        }
        self.rng.choose_option(&[
            Bucket, Bucket, DenseKey, DenseKey, DenseKey, SparseKey, SparseKey, StringKey,
            Category, Category, Region, Integer, Date,
        ])
    }

    pub fn choose_value(&mut self, values: &[Value]) -> Value {
        values[self.rng.sample_index(values.len())].clone()
    }

    /// Up to `count` of `values`, without repetition.
    pub fn sample_values(&mut self, values: &[Value], count: usize) -> Vec<Value> {
        let mut remaining = values.to_vec();
        let sample = (0..count.min(values.len()))
            .map(|_| remaining.swap_remove(self.rng.sample_index(remaining.len())));
        sample.collect()
    }

    /// The first of `columns` and a sample of the others, often with all of `unique_key`.
    pub fn sample_columns(
        &mut self,
        columns: &[Value],
        unique_key: Option<&[String]>,
    ) -> Vec<Value> {
        let selected_key = unique_key.filter(|_| self.rng.sample_bool(60));
        let (mut selected, others): (Vec<_>, Vec<_>) =
            columns.iter().cloned().partition(|column| {
                column.sql == columns[0].sql
                    || selected_key.is_some_and(|key| key.contains(&column.sql))
            });
        let count = MAX_INPUT_COLUMNS.saturating_sub(selected.len()).max(1);
        selected.extend(self.sample_values(&others, count));
        selected
    }

    pub fn add_step(&mut self, sql: String) -> String {
        let name = format!("t{}", self.steps.len() + 1);
        self.steps.push(Step {
            name: name.clone(),
            sql,
        });
        name
    }

    /// Adds the step `SELECT {values} {clauses}`, and names its columns. `unique_key` is in terms
    /// of `values`, and is kept if all of it is selected.
    pub fn add_select(
        &mut self,
        values: &[Value],
        clauses: &str,
        unique_key: Option<&[String]>,
        row_count: usize,
    ) -> Relation {
        let columns: Vec<_> = (values.iter().zip(self.column_count + 1..))
            .map(|(value, index)| {
                let distinct_count = value.distinct_count.min(row_count);
                Value::new(format!("c{index}"), value.domain, distinct_count)
            })
            .collect();
        self.column_count += columns.len();
        self.peak_row_count = self.peak_row_count.max(row_count);
        let rename = |sql: &String| {
            let index = values.iter().position(|value| value.sql == *sql)?;
            Some(columns[index].sql.clone())
        };
        let items = values.iter().zip(&columns);
        let items = format_list(items.map(|(value, column)| format!("{value} AS {column}")));
        Relation {
            name: self.add_step(format!("SELECT {items} {clauses}")),
            unique_key: unique_key.and_then(|key| key.iter().map(rename).collect()),
            columns,
            row_count,
        }
    }

    fn choose_table(&mut self) -> TableRef {
        let data_set = match (self.mode, self.rng.sample_index(60)) {
            (Mode::Spill, 0..40) => SPILL_FACT,
            (Mode::Spill, _) => SPILL_DIMENSION,
            (_, 0) => EMPTY,
            (_, 1..6) => TINY,
            (_, 6..24) => DIMENSION,
            (_, 24..52) => FACT,
            _ => LARGE,
        };
        let memory_percent = if self.mode == Mode::Cluster { 8 } else { 35 };
        if data_set.row_count <= TINY.row_count || self.rng.sample_bool(memory_percent) {
            self.features.insert(match data_set {
                EMPTY => "an empty table",
                _ => "a memory table",
            });
            return TableRef {
                data_set,
                files: None,
            };
        }
        let (format, feature) = if self.rng.sample_bool(25) {
            (Format::Csv, "CSV files")
        } else {
            (Format::Parquet, "Parquet files")
        };
        self.features.insert(feature);
        let layout = match self.rng.sample_index(3) {
            0 => Layout::Unsorted,
            1 => {
                self.features.insert("sorted files");
                Layout::SortedBy(self.rng.choose_option(&["id", "dense", "bucket"]))
            }
            _ => {
                self.features.insert("hive partitions");
                Layout::PartitionedBy(self.rng.choose_option(&["region", "bucket"]))
            }
        };
        TableRef {
            data_set,
            files: Some((format, layout)),
        }
    }

    pub fn generate_scan(&mut self, domain: Domain) -> Relation {
        let table = self.choose_table();
        if !self.tables.contains(&table) {
            self.tables.push(table);
        }
        let data_set = table.data_set;
        let columns = table.list_columns().into_iter().map(|(domain, spec)| {
            let distinct_count = match (spec.name, domain) {
                ("id", _) => data_set.row_count,
                (_, Domain::DenseKey | Domain::SparseKey | Domain::StringKey) => data_set.key_count,
                (_, Domain::Bucket) => BUCKET_COUNT,
                (_, Domain::Region) => REGION_COUNT,
                (_, Domain::Category) => CATEGORY_COUNT / 3,
                (_, Domain::Boolean) => 2,
                _ => 25,
            };
            Value::new(spec.name.to_string(), domain, distinct_count)
        });
        let columns: Vec<_> = columns.collect();
        let filter_columns = |predicate: &dyn Fn(&Value) -> bool| -> Vec<Value> {
            columns
                .iter()
                .filter(|column| predicate(column))
                .cloned()
                .collect()
        };
        let mut values =
            vec![self.choose_value(&filter_columns(&|column| column.domain == domain))];
        if let Some((_, Layout::SortedBy(key) | Layout::PartitionedBy(key))) = table.files {
            values.extend(filter_columns(&|column| column.sql == key));
        }
        if self.rng.sample_bool(70) {
            values.extend(filter_columns(&|column| column.sql == "id"));
        }
        let summable_columns =
            filter_columns(&|column| column.domain.has_exact_sum() && column.distinct_count == 25);
        values.extend(self.sample_values(&summable_columns, 1));
        values.extend(self.sample_values(&columns, 2));
        deduplicate_values(&mut values);
        let (clauses, unique_key) = (format!("FROM {table}"), ["id".to_string()]);
        self.add_select(&values, &clauses, Some(&unique_key), data_set.row_count)
    }

    fn generate_filter(&mut self, input: &Relation) -> Relation {
        self.features.insert("a filter");
        let mut predicate = self.generate_predicate(&input.columns);
        if self.rng.sample_bool(30) {
            let operator = self.rng.choose_option(&["AND", "OR"]);
            predicate += &format!(" {operator} {}", self.generate_predicate(&input.columns));
        }
        self.add_filter(input, &format!("FROM {input} WHERE {predicate}"))
    }

    /// Adds a step whose `clauses` keep a subset of the rows of `input`.
    pub fn add_filter(&mut self, input: &Relation, clauses: &str) -> Relation {
        let unique_key = input.unique_key.as_deref();
        let values = self.sample_columns(&input.columns, unique_key);
        self.add_select(&values, clauses, unique_key, input.row_count)
    }

    fn generate_projection(&mut self, input: &Relation) -> Relation {
        let unique_key = input.unique_key.as_deref();
        let mut values = self.sample_columns(&input.columns, unique_key);
        let clauses = format!("FROM {input}");
        let list_column = input
            .columns
            .iter()
            .find(|column| column.domain == Domain::List);
        if let Some(list_column) = list_column.filter(|_| self.rng.sample_bool(50)) {
            self.features.insert("UNNEST");
            let elements = format!("unnest({list_column})");
            values.push(Value::new(elements, Domain::Integer, 25));
            return self.add_select(&values, &clauses, None, input.row_count);
        }
        for _ in 0..=self.rng.sample_index(2) {
            values.push(self.generate_expression(&input.columns));
        }
        self.add_select(&values, &clauses, unique_key, input.row_count)
    }

    /// Sort keys, and the columns of `input` whose order they determine.
    pub fn generate_total_order(&mut self, input: &Relation) -> (String, Vec<Value>) {
        let (tie_breakers, columns) = input.find_total_order();
        let first_key = self.generate_operand(&input.list_readable_columns()).sql;
        let mut keys = vec![format!("{first_key}{}", choose_sort_order(&mut self.rng))];
        keys.extend(tie_breakers.into_iter().filter(|key| *key != first_key));
        (format_list(keys), columns)
    }

    fn generate_top_k(&mut self, input: &Relation) -> Relation {
        self.features.insert("a top-k");
        let limit = self.rng.choose_literal(&[5, 33, 100, 400]);
        let offset = self.rng.choose_option(&["", "", " OFFSET 2"]);
        self.add_top_k(input, 400, &format!("{limit}{offset}"))
    }

    /// `limit` is the argument of the `LIMIT` clause, and keeps at most `max_row_count` rows.
    pub fn add_top_k(&mut self, input: &Relation, max_row_count: usize, limit: &str) -> Relation {
        let (order, columns) = self.generate_total_order(input);
        let clauses = format!("FROM {input} ORDER BY {order} LIMIT {limit}");
        let row_count = input.row_count.min(max_row_count);
        self.add_select(&columns, &clauses, input.unique_key.as_deref(), row_count)
    }

    fn generate_set_operation(&mut self, left: &Relation, depth: usize) -> Relation {
        let right = self.generate_second_input(depth, left.get_key().domain);
        let operator = self.rng.choose_option(&[
            "UNION ALL",
            "UNION ALL",
            "UNION ALL",
            "UNION",
            "INTERSECT",
            "EXCEPT",
        ]);
        self.features.insert(operator);
        let (mut values, mut right_values) = (Vec::new(), Vec::new());
        // Rows of several columns rarely intersect.
        let column_count = if operator == "INTERSECT" { 1 } else { 5 };
        for column in left.columns.iter().take(column_count) {
            let right_column = right
                .columns
                .iter()
                .find(|other| other.domain == column.domain);
            if operator == "UNION ALL" || !column.domain.is_pass_through() {
                values.push(column.clone());
                right_values.push(right_column.map_or("NULL", |other| &other.sql));
            }
        }
        if operator == "UNION ALL" && self.rng.sample_bool(30) {
            values.push(Value::new("1".into(), Domain::Bucket, 2));
            right_values.push("2");
        }
        let items = right_values.iter().enumerate();
        let items = format_list(items.map(|(index, value)| format!("{value} AS u{index}")));
        let clauses = format!("FROM {left} {operator} SELECT {items} FROM {right}");
        self.add_select(&values, &clauses, None, left.row_count + right.row_count)
    }
}

/// Keeps the first of each set of values with the same SQL.
pub fn deduplicate_values(values: &mut Vec<Value>) {
    let mut unique_sql = BTreeSet::new();
    values.retain(|value| unique_sql.insert(value.sql.clone()));
}
