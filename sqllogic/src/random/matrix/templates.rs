//! The SQL of the matrix: every supported operator, cast and function, and the clauses around them.
//!
//! `x` and `y` are columns of the type under test, `$v` is a literal of that type, and `$t` is its
//! name. The other columns have fixed types. The baseline determines which templates are valid for
//! a type.

use datafusion::arrow::datatypes::DataType;

use super::types::Operand;
use crate::random::query::format_list;

#[rustfmt::skip]
const SCALARS: &[&str] = &[
    "x", "$v", "x IS NULL", "x IS NOT NULL", "x = y", "x <> y", "x < y", "x >= y",
    "x = $v", "$v < x", "x <= $v", "x = NULL", "x IS DISTINCT FROM y", "x IS NOT DISTINCT FROM $v",
    "x BETWEEN $v AND y", "x IN ($v, y)", "x NOT IN ($v, NULL, y, y)", "x IN ($v, $v, $v, NULL)",
    "x IN (1, 2, 3, 5, 8)", "x NOT IN ('a', 'b', '', 'aa', '3')",
    "CASE WHEN flag THEN x ELSE y END", "CASE WHEN flag THEN x END", "CASE WHEN flag THEN $v ELSE x END",
    "CASE x WHEN y THEN 1 WHEN $v THEN 2 END", "CASE int8 WHEN 1 THEN $v WHEN 2 THEN NULL ELSE $v END",
    "coalesce(x, y)", "coalesce(y, $v)", "nvl2(y, x, $v)", "nullif(x, y)", "nullif(x, $v)", "nullif($v, x)",
    "greatest(x, y)", "least(x, y, $v)", "greatest(x, int64)", "coalesce(y, word)", "coalesce(y, price)",
    "NOT x", "x AND y", "x OR flag", "x AND $v", "x IS TRUE", "x IS NOT FALSE", "x IS UNKNOWN",

    "x + y", "x - y", "x * y", "x / y", "x % y", "-x", "x + $v", "$v - x",
    "x * $v", "x / $v", "x % $v", "x / nullif(y, y - y)", "x % nullif(y, y - y)", "x + 1", "x * 0.5", "x + NULL",
    "x + int8", "x - int64", "x * uint64", "x + float32", "x * float64", "x + price", "x * price", "x / nullif(price, 0)",
    "x < int8", "x = uint64", "x > float32", "x <= float64", "x >= price", "x < word", "x < day", "x >= moment",
    "x & y", "x | $v", "x ^ y", "x << int8", "x >> y", "x << 3", "x & int64", "uint64 >> x",
    "abs(x)", "round(x)", "round(x, 1)", "round(x, -1)", "round(float64, x)", "floor(x)", "ceil(x)", "sqrt(x)", "sqrt(abs(x))",

    "length(x)", "octet_length(x)", "bit_length(x)", "ascii(x)", "strpos(x, y)", "strpos(x, 'a')", "strpos(word, x)", "length(x) + 1",
    "contains(x, y)", "contains(x, 'a')", "starts_with(x, y)", "starts_with(x, $v)", "ends_with(x, word)", "ends_with(x, 'b')",
    "substr(x, 2)", "substr(x, int64, 2)", "substr(word, x)", "substr(word, 1, x)", "left(x, 2)", "left(word, x)", "right(x, int8)", "right(word, x)",
    "split_part(x, 'a', 2)", "split_part(x, y, -1)", "split_part(word, 'a', x)",
    "btrim(x)", "btrim(x, y)", "ltrim(x, 'a')", "rtrim(x, word)", "lower(x)", "upper(x)", "reverse(x)",
    "replace(x, 'a', 'é')", "replace(x, y, word)", "replace(word, 'a', x)",
    "concat(x)", "concat(x, y)", "concat(x, '-', word, $v)", "concat_ws('-', x, y)", "concat_ws(x, word, 'z')",
    "x || y", "x || 'a'", "word || x", "x || $v",
    "repeat(x, 2)", "repeat(x, int8)", "repeat(word, x % 4)", "lpad(x, 5)", "lpad(x, -1)", "lpad(x, abs(int64), y)", "rpad(x, 4, 'ab')", "rpad(word, abs(x % 9))",
    "x LIKE '%a_'", "x NOT LIKE 'a%'", "x ILIKE '%S%'", "x NOT ILIKE '_k%'", "x LIKE y", "word LIKE $v",
    "x ~ 'a+b?$'", "x !~ '^[a-k7]'", "x ~* 's.'", "x !~* '\\w\\W'", "x SIMILAR TO 'a.'", "word ~ $v",
    "regexp_like(x, '^a.', 's')", "regexp_count(x, '[ab3]')", "regexp_count(x, 'A', 2, 'i')",
    "regexp_replace(x, 'a+', '_')", "regexp_replace(x, '(.)a', '\\1', 'g')", "regexp_match(x, '(a.)')[1]",

    "date_part('year', x)", "date_part('isoyear', x)", "date_part('quarter', x)", "date_part('month', x)",
    "date_part('week', x)", "date_part('day', x)", "date_part('doy', x)", "date_part('dow', x)",
    "date_part('isodow', x)", "date_part('hour', x)", "date_part('minute', x)", "date_part('second', x)",
    "date_part('millisecond', x)", "date_part('microsecond', x)", "date_part('nanosecond', x)", "date_part('epoch', x)",
    "date_trunc('year', x)", "date_trunc('quarter', x)", "date_trunc('month', x)", "date_trunc('week', x)", "date_trunc('day', x)",
    "date_trunc('hour', x)", "date_trunc('minute', x)", "date_trunc('second', x)", "date_trunc('millisecond', x)", "date_trunc('microsecond', x)",
    "date_bin(INTERVAL '90 minutes', x)", "date_bin(INTERVAL '5 months', x, TIMESTAMP '2001-01-31 02:00:00')", "date_bin($v, moment)",
    "to_unixtime(x)", "from_unixtime(x)", "from_unixtime(x, 'Asia/Tokyo')",
    "to_timestamp_seconds(x)", "to_timestamp_millis(x)", "to_timestamp_micros(x)", "to_timestamp_nanos(x)",
    "x + INTERVAL '1 month'", "x - INTERVAL '1 day 90 minutes'", "x AT TIME ZONE 'America/New_York'",
    "x - day", "x - moment", "x + span", "moment + x", "day - x", "moment - $v", "day + $v",
    "x = (SELECT max(y) FROM t)", "coalesce(x, (SELECT y FROM t WHERE id = 7))",
    "arrow_try_cast(int64, '$t')", "arrow_cast(uint64, '$t')", "arrow_try_cast(float64, '$t')", "arrow_try_cast(price, '$t')",
    "arrow_try_cast(word, '$t')", "arrow_cast(moment, '$t')", "arrow_cast(day, '$t')", "arrow_cast(flag, '$t')",
];

#[rustfmt::skip]
const CAST_TARGETS: &[&str] = &[
    "Boolean", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64",
    "Float16", "Float32", "Float64", "Decimal32(9, 2)", "Decimal64(18, 1)",
    "Decimal128(4, 0)", "Decimal128(20, 1)", "Decimal128(38, 10)", "Decimal256(60, 5)",
    "Utf8", "LargeUtf8", "Utf8View", "Binary", "Date32", "Date64", "Time32(s)", "Time64(ns)",
    "Timestamp(s)", "Timestamp(ns)", "Timestamp(ms, \"Asia/Tokyo\")", "Timestamp(ns, \"-03:00\")",
    "Duration(s)", "Duration(ns)", "Interval(MonthDayNano)",
    "Dictionary(Int32, Utf8)", "Dictionary(UInt8, Utf8)", "Dictionary(Int32, Int64)",
];

#[rustfmt::skip]
const AGGREGATES: &[&str] = &[
    "count(x)", "count(x, y)", "count($v)", "min(x)", "max(x)", "max($v)", "sum(x)", "sum($v)", "avg(x)",
    "bool_and(x)", "bool_or(x)", "count(x) FILTER (WHERE flag)", "min(x) FILTER (WHERE bucket > 1)",
    "sum(x) FILTER (WHERE flag)", "avg(x) FILTER (WHERE bucket > 1)", "count(*) FILTER (WHERE x < y)",
    "count(DISTINCT x)", "sum(DISTINCT x)", "avg(DISTINCT x)", "max(DISTINCT x)", "median(x)",
    "percentile_cont(0.3) WITHIN GROUP (ORDER BY x)", "percentile_cont(0.75) WITHIN GROUP (ORDER BY x DESC)",
    "var_samp(x)", "var_pop(x)", "stddev(x)", "stddev_pop(x)",
];

/// DataFusion ignores the `w` in `OVER (w ROWS ...)`, so a window with a frame is written in full.
#[rustfmt::skip]
const WINDOWS: &[&str] = &[
    "row_number() OVER (ORDER BY x, id)", "rank() OVER (ORDER BY x)", "dense_rank() OVER (ORDER BY x DESC)",
    "percent_rank() OVER (ORDER BY x NULLS FIRST)", "cume_dist() OVER (ORDER BY x)",
    "row_number() OVER (PARTITION BY x ORDER BY id)", "count(*) OVER (PARTITION BY x)",
    "count(*) OVER (ORDER BY x RANGE BETWEEN 2 PRECEDING AND 1 FOLLOWING)",
    "count(*) OVER (ORDER BY x RANGE INTERVAL '2 days' PRECEDING)",
    "lag(x) OVER w", "lead(x, 2) OVER w", "lag(x, 1, $v) OVER w", "lag($v) OVER w", "first_value(x) OVER w",
    "last_value(x) OVER (PARTITION BY bucket ORDER BY id ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING)",
    "count(x) OVER w", "sum(x) OVER w", "avg(x) OVER w", "min(x) OVER w", "max(x) OVER w", "bool_or(x) OVER w",
    "count(x) OVER (PARTITION BY bucket)", "sum(x) OVER (PARTITION BY bucket)", "avg(x) OVER (PARTITION BY bucket)",
    "min(x) OVER (PARTITION BY bucket)", "max(x) OVER ()", "bool_and(x) OVER (PARTITION BY bucket)",
    "count(x) OVER (PARTITION BY bucket ORDER BY id ROWS 2 PRECEDING)",
    "sum(x) OVER (PARTITION BY bucket ORDER BY id ROWS 2 PRECEDING)",
    "avg(x) OVER (PARTITION BY bucket ORDER BY id ROWS 2 PRECEDING)",
];

#[rustfmt::skip]
const QUERIES: &[&str] = &[
    "SELECT id, x, items FROM t WHERE flag",
    "SELECT id, x, code FROM t ORDER BY x DESC, id LIMIT 20",
    "SELECT x, y FROM t ORDER BY id DESC LIMIT 40 OFFSET 3",
    "SELECT DISTINCT x FROM t",
    "SELECT x, count(DISTINCT y) FROM t GROUP BY x",
    "SELECT x, flag, count(*) FROM t GROUP BY ROLLUP (x, flag)",
    "SELECT bucket, max(x) AS m FROM t GROUP BY bucket ORDER BY m DESC, bucket LIMIT 2",
    "SELECT a.id, a.x, b.y, b.items FROM t a JOIN t b ON a.x = b.y",
    "SELECT a.id, a.x, b.y, b.code FROM t a FULL JOIN t b ON (a.x IS NOT DISTINCT FROM b.y) AND a.id < b.id",
    "SELECT a.x, b.y FROM t a LEFT JOIN t b ON a.id = b.int64",
    "SELECT a.id, b.id AS other FROM t a JOIN t b ON a.x < b.y AND b.id < 3",
    "SELECT id, x FROM t WHERE x IN (SELECT y FROM t WHERE flag)",
    "SELECT id, x FROM t a WHERE NOT EXISTS (SELECT 1 FROM t b WHERE a.x = b.y AND b.id < 20)",
    "SELECT x FROM t WHERE flag UNION ALL SELECT y FROM t WHERE int8 > 0",
    "SELECT x FROM t UNION SELECT y FROM t",
    "SELECT x FROM t INTERSECT SELECT y FROM t",
];

/// The clause in which templates are evaluated.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Clause {
    Projection,
    Filter,
    /// Selected, beside pass-through columns, under a sort by other columns.
    SortPayload,
    SortKey,
    GroupKey,
    UngroupedAggregate,
    GroupedAggregate,
    Window,
    /// The template is a whole query.
    Query,
}

impl Clause {
    pub const ALL: [Self; 9] = [
        Self::Projection,
        Self::Filter,
        Self::SortPayload,
        Self::SortKey,
        Self::GroupKey,
        Self::UngroupedAggregate,
        Self::GroupedAggregate,
        Self::Window,
        Self::Query,
    ];

    /// Whether it evaluates the same templates as [`Self::Projection`].
    pub fn repeats_projection(self) -> bool {
        matches!(
            self,
            Self::Filter | Self::SortPayload | Self::SortKey | Self::GroupKey
        )
    }

    /// The maximum number of templates in one query.
    pub fn get_batch_size(self) -> usize {
        match self {
            Self::Query => 1,
            // Later keys affect the order of few rows.
            Self::SortKey => 6,
            _ => 12,
        }
    }

    /// The templates, with the literal and the type name of `operand` filled in.
    pub fn list_expressions(self, operand: &Operand) -> Vec<String> {
        let templates = match self {
            Self::UngroupedAggregate | Self::GroupedAggregate => AGGREGATES,
            Self::Window => WINDOWS,
            Self::Query => QUERIES,
            _ => SCALARS,
        };
        let (literal, type_name) = (operand.format_literal(), operand.data_type.to_string());
        let expand_template =
            |template: &&str| template.replace("$v", &literal).replace("$t", &type_name);
        let mut expressions: Vec<_> = templates.iter().map(expand_template).collect();
        if self == Self::Projection || self.repeats_projection() {
            for function in ["arrow_cast", "arrow_try_cast"] {
                let casts = CAST_TARGETS.iter();
                expressions.extend(casts.map(|target| format!("{function}(x, '{target}')")));
            }
        }
        expressions
    }

    pub fn format_query(self, expressions: &[Expression]) -> String {
        let list_aliases = || (0..expressions.len()).map(|index| format!("e{index}"));
        let items = expressions.iter().zip(list_aliases());
        let items =
            format_list(items.map(|(expression, alias)| format!("{} AS {alias}", expression.sql)));
        let projection = format!("SELECT id, {items}, items, code FROM t");
        match self {
            Self::Projection => projection,
            Self::Filter => {
                // Exclusive or, so that each predicate affects the result in every row.
                let predicates = expressions.iter().map(Expression::format_predicate);
                let predicate = predicates.reduce(|left, right| format!("({left} <> {right})"));
                let predicate = predicate.unwrap_or_default();
                format!("SELECT id, x, items, code FROM t WHERE {predicate}")
            }
            Self::SortPayload => format!("{projection} ORDER BY int8 DESC, id"),
            Self::SortKey => format!(
                "{projection} ORDER BY {} DESC, id",
                format_list(list_aliases())
            ),
            Self::GroupKey => {
                let keys = format_list(list_aliases());
                format!("SELECT {keys}, count(items), min(id) FROM ({projection}) GROUP BY {keys}")
            }
            Self::UngroupedAggregate => format!("SELECT {items} FROM t"),
            Self::GroupedAggregate => format!("SELECT int8, {items} FROM t GROUP BY int8"),
            Self::Window => format!("{projection} WINDOW w AS (PARTITION BY bucket ORDER BY id)"),
            Self::Query => format_list(expressions.iter().map(|expression| &expression.sql)),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Expression {
    pub sql: String,
    /// The type of the result. Only [`Clause::Filter`] needs it.
    pub data_type: Option<DataType>,
}

impl Expression {
    /// A predicate that depends on the value of the expression, and is never NULL.
    fn format_predicate(&self) -> String {
        let test = match &self.data_type {
            Some(DataType::Boolean) => String::new(),
            Some(data_type) => match Operand::from_data_type(data_type).get_value_type() {
                DataType::Null | DataType::List(_) | DataType::Struct(_) => " IS NULL".into(),
                value_type => format!(
                    " > {}",
                    Operand::from_data_type(value_type).format_literal()
                ),
            },
            None => " IS NULL".into(),
        };
        format!("((({}){test}) IS TRUE)", self.sql)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::{IntervalUnit, TimeUnit};
    use std::sync::Arc;

    use super::*;
    use crate::harness::{TestResult, ensure};
    use crate::random::column::ValueRange;
    use crate::random::matrix::types::list_operands;
    use crate::result_set::ResultSet;
    use crate::session;

    /// The matrix skips the expressions that the baseline rejects, so a misspelled template would
    /// never run.
    #[tokio::test]
    async fn every_template_is_valid_for_some_type() -> TestResult {
        let operands = [
            DataType::Int64,
            DataType::Utf8,
            DataType::Timestamp(TimeUnit::Nanosecond, None),
            DataType::Boolean,
            DataType::Interval(IntervalUnit::MonthDayNano),
            DataType::Null,
        ];
        let clauses = [
            Clause::Projection,
            Clause::GroupedAggregate,
            Clause::Window,
            Clause::Query,
        ];
        for clause in clauses {
            let mut rejected: Vec<(usize, String)> = Vec::new();
            for (operand_index, data_type) in operands.iter().enumerate() {
                let (operand, context) = (
                    Operand::from_data_type(data_type),
                    session::create_baseline(1),
                );
                context
                    .register_table("t", Arc::new(operand.create_table(ValueRange::Narrow, 0)?))?;
                let previous = std::mem::take(&mut rejected);
                for (index, sql) in clause.list_expressions(&operand).into_iter().enumerate() {
                    if operand_index > 0
                        && !previous
                            .iter()
                            .any(|(rejected_index, _)| *rejected_index == index)
                    {
                        continue;
                    }
                    let sql = clause.format_query(&[Expression {
                        sql,
                        data_type: None,
                    }]);
                    let plan = async { context.sql(&sql).await?.create_physical_plan().await };
                    if plan.await.is_err() {
                        rejected.push((index, sql));
                    }
                }
            }
            ensure!(rejected.is_empty(), "the baseline rejects {rejected:#?}");
        }
        Ok(())
    }

    #[tokio::test]
    async fn every_type_has_a_table_and_a_literal() -> TestResult {
        for operand in list_operands() {
            let context = session::create_baseline(1);
            context.register_table("t", Arc::new(operand.create_table(ValueRange::Extreme, 0)?))?;
            let sql = format!("SELECT x, {} FROM t", operand.format_literal());
            let result = ResultSet::from_sql(&context, &sql).await;
            let result = result.map_err(|error| format!("{sql}: {error}"))?;
            result.validate_batches()?;
            let schema = result.schema();
            assert_eq!(*schema.field(0).data_type(), operand.data_type);
            let literal = Operand::from_data_type(schema.field(1).data_type());
            assert_eq!(literal.get_value_type(), operand.get_value_type(), "{sql}");
        }
        Ok(())
    }
}
