//! Scalar expressions that never fail, and are simple so that plans share kernels.

use super::generator::Generator;
use super::relation::{Domain, Value};

impl Generator {
    /// A column of `columns` that kernels can read, or sometimes an expression.
    pub fn generate_operand(&mut self, columns: &[Value]) -> Value {
        if self.rng.sample_bool(20) {
            return self.generate_expression(columns);
        }
        self.choose_readable_column(columns)
    }

    pub fn choose_readable_column(&mut self, columns: &[Value]) -> Value {
        loop {
            let column = self.choose_value(columns);
            if !column.domain.is_pass_through() {
                return column;
            }
        }
    }

    pub fn generate_expression(&mut self, columns: &[Value]) -> Value {
        let column = self.choose_readable_column(columns);
        let (domain, distinct_count) = (column.domain, column.distinct_count);
        let (sql, domain, distinct_count) = match self.rng.sample_index(10) {
            0..=2 if domain.is_small_integer() => {
                let addend = self.generate_constant(domain, 30);
                (format!("({column} + {addend})"), domain, distinct_count)
            }
            3..=4 if domain.is_small_integer() || domain == Domain::SparseKey => {
                (format!("({column} % 7)"), Domain::Bucket, 7)
            }
            0..=2 if domain.is_string() => {
                let function = self.rng.choose_option(&["length", "octet_length", "ascii"]);
                (format!("{function}({column})"), Domain::Length, 3)
            }
            3..=4 if domain.is_string() => (format!("lower({column})"), domain, distinct_count),
            5 if domain.is_string() => {
                self.features.insert("a function on the CPU");
                let sql = format!("translate({column}, 'z', 'y')");
                (sql, domain, distinct_count)
            }
            5 if domain.is_small_integer() => {
                self.features.insert("a function on the CPU");
                (
                    format!("gcd(CAST({column} AS BIGINT), 6)"),
                    Domain::Bucket,
                    3,
                )
            }
            6 => {
                let predicate = self.generate_predicate(columns);
                let sql = format!("CASE WHEN {predicate} THEN {column} END");
                (sql, domain, distinct_count)
            }
            7 => {
                let predicate = self.generate_predicate(columns);
                (format!("({predicate})"), Domain::Boolean, 2)
            }
            _ => {
                let default = self.generate_constant(domain, 40);
                // One value replaces every NULL, so the result is skewed.
                let sql = format!("coalesce({column}, {default})");
                (sql, domain, distinct_count.min(10))
            }
        };
        Value::new(sql, domain, distinct_count)
    }

    /// A literal, or with probability `subquery_percent` an uncorrelated scalar subquery.
    pub fn generate_constant(&mut self, domain: Domain, subquery_percent: usize) -> String {
        if self.subquery_budget == 0 || !domain.is_key() || !self.rng.sample_bool(subquery_percent)
        {
            return self.rng.choose_literal(domain.list_literals()).to_string();
        }
        self.subquery_budget -= 1;
        self.features.insert("a scalar subquery");
        let input = self.generate_second_input(1, domain);
        let (key, literal) = (
            input.get_key(),
            self.rng.choose_literal(domain.list_literals()),
        );
        match self.rng.sample_index(3) {
            0 => format!("(SELECT max({key}) FROM {input} WHERE {key} <= {literal})"),
            1 => format!("(SELECT min({key}) FROM {input} WHERE {key} >= {literal})"),
            _ => format!(
                "(SELECT {key} FROM {input} WHERE {key} >= {literal} ORDER BY {key} LIMIT 1)"
            ),
        }
    }

    pub fn generate_predicate(&mut self, columns: &[Value]) -> String {
        let column = self.choose_value(columns);
        self.generate_predicate_on(&column)
    }

    pub fn generate_predicate_on(&mut self, value: &Value) -> String {
        let domain = value.domain;
        if domain.is_pass_through() {
            return format!("{value} IS NOT NULL");
        }
        let literals = domain.list_literals();
        let literal = self.rng.choose_literal(literals);
        match self.rng.sample_index(10) {
            0 => format!("{value} IS NOT NULL"),
            1 => format!("({value} IS NULL OR {value} > {literal})"),
            2 => format!("({value} IS DISTINCT FROM {literal})"),
            3..=4 if matches!(domain, Domain::Bucket | Domain::Region) => {
                format!("{value} = {literal}")
            }
            3 if domain.is_string() => {
                format!("{value} LIKE '%{}%'", self.rng.choose_literal(&[1, 2, 3]))
            }
            5 if domain != Domain::Boolean => {
                format!("{value} NOT IN ({})", literals[1..].join(", "))
            }
            _ => {
                let operator = self.rng.choose_option(&["<=", ">=", ">=", "<>"]);
                format!("{value} {operator} {}", self.generate_constant(domain, 30))
            }
        }
    }
}
