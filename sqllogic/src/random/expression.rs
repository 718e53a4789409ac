//! Random typed expressions, as SQL. Most fallible operations are guarded, so few queries fail.

use super::pattern;
use super::rng::QueryRng;

/// The type of an expression. A numeric variant holds its `arrow_cast` name and its column's name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ValueType {
    Boolean,
    Integer(&'static str, &'static str),
    Float(&'static str, &'static str),
    Decimal,
    Date,
    Timestamp,
    Utf8,
}

use ValueType::{Boolean, Date, Decimal, Float, Integer, Timestamp, Utf8};

const INTEGERS: [ValueType; 8] = [
    Integer("Int8", "i8"),
    Integer("Int16", "i16"),
    Integer("Int32", "i32"),
    Integer("Int64", "i64"),
    Integer("UInt8", "u8"),
    Integer("UInt16", "u16"),
    Integer("UInt32", "u32"),
    Integer("UInt64", "u64"),
];
const FLOATS: [ValueType; 2] = [Float("Float32", "f32"), Float("Float64", "f64")];

impl ValueType {
    pub fn choose_any(rng: &mut QueryRng) -> Self {
        match rng.sample_index(10) {
            0..=4 => Self::choose_numeric(rng),
            5..=7 => Utf8,
            _ => rng.choose_option(&[Boolean, Date, Timestamp]),
        }
    }

    pub fn choose_numeric(rng: &mut QueryRng) -> Self {
        match rng.sample_index(4) {
            0 => rng.choose_option(&FLOATS),
            _ => Self::choose_exact_numeric(rng),
        }
    }

    pub fn choose_exact_numeric(rng: &mut QueryRng) -> Self {
        match rng.sample_index(4) {
            0 => Decimal,
            _ => rng.choose_option(&INTEGERS),
        }
    }

    /// Chooses a type that is comparable with `self`. For an integer, it often has another width.
    pub fn choose_comparable(self, rng: &mut QueryRng) -> Self {
        match self {
            Integer(..) if rng.sample_bool(40) => rng.choose_option(&INTEGERS),
            _ => self,
        }
    }

    pub fn get_arrow_name(self) -> &'static str {
        match self {
            Boolean => "Boolean",
            Integer(name, _) | Float(name, _) => name,
            Decimal => "Decimal128(15, 2)",
            Date => "Date32",
            Timestamp => "Timestamp(ns)",
            Utf8 => "Utf8",
        }
    }

    fn is_unsigned(self) -> bool {
        self.get_arrow_name().starts_with('U') && self != Utf8
    }
}

/// The aliases of the tables that an expression may read.
#[derive(Clone, Copy)]
pub struct Scope<'a>(pub &'a [&'a str]);

impl Scope<'_> {
    /// Chooses a column in `names`, qualified with any table alias.
    pub fn choose_column(self, rng: &mut QueryRng, names: &[&str]) -> String {
        format!("{}.{}", rng.choose_option(self.0), rng.choose_option(names))
    }

    pub fn choose_typed_column(self, rng: &mut QueryRng, value_type: ValueType) -> String {
        let names: &[&str] = match value_type {
            Boolean => &["p", "q"],
            Integer(_, name) | Float(_, name) => &[name],
            Decimal => &["price", "price", "wide"],
            Date => &["d"],
            Timestamp => &["ts"],
            Utf8 => &["plain", "large", "viewed", "viewed", "dict"],
        };
        self.choose_column(rng, names)
    }

    /// Generates an expression of type `value_type` that reads a column, with at most `depth`
    /// nesting levels.
    pub fn generate_expression(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        let rng = &mut rng.fork_child();
        if depth == 0 || rng.is_pruned || (value_type != Boolean && rng.sample_bool(25)) {
            return self.choose_typed_column(rng, value_type);
        }
        let depth = depth - 1;
        if rng.sample_bool(if value_type == Boolean { 8 } else { 25 }) {
            return self.generate_conditional(rng, value_type, depth);
        }
        match value_type {
            Boolean => self.generate_predicate(rng, depth),
            Integer(..) | Float(..) | Decimal => self.generate_arithmetic(rng, value_type, depth),
            Date if rng.sample_bool(50) => {
                format!(
                    "CAST({} AS DATE)",
                    self.choose_column(rng, &["ts", "zoned"])
                )
            }
            Date | Timestamp => self.generate_datetime_function(rng, value_type, depth),
            Utf8 => self.generate_string_function(rng, depth),
        }
    }

    pub fn generate_operand(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        if rng.sample_bool(50) {
            generate_literal(rng, value_type)
        } else {
            self.generate_expression(rng, value_type, depth)
        }
    }

    fn generate_conditional(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        let (first, second) = (
            self.generate_expression(rng, value_type, depth),
            self.generate_operand(rng, value_type, depth),
        );
        match rng.sample_index(7) {
            6 => format!(
                "{}({first}, {second})",
                rng.choose_option(&["greatest", "least"])
            ),
            0 => format!("coalesce({first}, {second})"),
            1 => format!("nullif({first}, {second})"),
            2 => {
                let key_type = ValueType::choose_any(rng);
                let (case_operand, when_literal) = (
                    self.generate_expression(rng, key_type, depth),
                    generate_literal(rng, key_type),
                );
                format!("CASE {case_operand} WHEN {when_literal} THEN {first} ELSE {second} END")
            }
            3 => {
                let [first_condition, second_condition] =
                    [(); 2].map(|()| self.generate_expression(rng, Boolean, depth));
                format!(
                    "CASE WHEN {first_condition} THEN {first} WHEN {second_condition} THEN {second} END"
                )
            }
            _ => {
                let condition = self.generate_expression(rng, Boolean, depth + 1);
                format!("CASE WHEN {condition} THEN {first} ELSE {second} END")
            }
        }
    }

    fn generate_arithmetic(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        let name = value_type.get_arrow_name();
        let (left, right) = (
            self.generate_expression(rng, value_type, depth),
            self.generate_operand(rng, value_type, depth),
        );
        match (rng.sample_index(15), value_type) {
            (0..=1, _) => {
                let zero = format!("arrow_cast(0, '{name}')");
                let operator = rng.choose_option(&["/", "%"]);
                match rng.sample_index(8) {
                    0 => format!("({left} {operator} {right})"),
                    1..=3 => {
                        format!("CASE WHEN {right} <> {zero} THEN {left} {operator} {right} END")
                    }
                    _ => format!("({left} {operator} nullif({right}, {zero}))"),
                }
            }
            (2..=3, _) => {
                let source = if rng.sample_bool(10) && value_type != Decimal {
                    Boolean
                } else {
                    ValueType::choose_numeric(rng)
                };
                let is_checked = matches!(value_type, Float(..)) || rng.sample_bool(15);
                let cast = if is_checked {
                    "arrow_cast"
                } else {
                    "arrow_try_cast"
                };
                format!(
                    "{cast}({}, '{name}')",
                    self.generate_expression(rng, source, depth)
                )
            }
            (4, _) if !value_type.is_unsigned() => {
                format!("{}({left})", rng.choose_option(&["- ", "- ", "abs"]))
            }
            (5..=6, Integer(..)) => {
                let operator = rng.choose_option(&["&", "|", "^", "<<", ">>"]);
                format!("({left} {operator} {right})")
            }
            (7..=8, Integer(..)) => {
                format!(
                    "arrow_try_cast({}, '{name}')",
                    self.generate_date_part(rng, depth)
                )
            }
            (9, _) => format!(
                "arrow_try_cast({}, '{name}')",
                self.generate_rounding(rng, value_type, depth)
            ),
            (10..=11, _) => format!(
                "arrow_try_cast({}, '{name}')",
                self.generate_string_to_number(rng, depth)
            ),
            _ => format!("({left} {} {right})", rng.choose_option(&["+", "-", "*"])),
        }
    }

    fn generate_date_part(self, rng: &mut QueryRng, depth: usize) -> String {
        const DATE_FIELDS: [&str; 8] = [
            "year", "quarter", "month", "week", "day", "doy", "dow", "isodow",
        ];
        const TIME_FIELDS: [&str; 5] = ["hour", "minute", "second", "millisecond", "microsecond"];
        let (field, source) = match rng.sample_index(3) {
            0 => (
                rng.choose_option(&DATE_FIELDS),
                self.generate_expression(rng, Date, depth),
            ),
            1 => (
                rng.choose_option(&DATE_FIELDS),
                self.choose_column(rng, &["ts", "zoned"]),
            ),
            _ => (
                rng.choose_option(&TIME_FIELDS),
                self.choose_column(rng, &["ts", "zoned"]),
            ),
        };
        format!("date_part('{field}', {source})")
    }

    fn generate_predicate(self, rng: &mut QueryRng, depth: usize) -> String {
        let value_type = ValueType::choose_any(rng);
        let negation = rng.choose_option(&["", "", "NOT "]);
        let predicate = match rng.sample_index(20) {
            0..=4 if depth > 0 => {
                let [left, right] = [(); 2].map(|()| self.generate_expression(rng, Boolean, depth));
                format!(
                    "{negation}({left} {} {right})",
                    rng.choose_option(&["AND", "OR", "OR"])
                )
            }
            5 => {
                let boolean_literal = rng.choose_option(&["TRUE", "FALSE", "UNKNOWN"]);
                format!(
                    "{} IS {negation}{boolean_literal}",
                    self.generate_expression(rng, Boolean, depth)
                )
            }
            6 => format!(
                "{} IS {negation}NULL",
                self.generate_expression(rng, value_type, depth)
            ),
            7..=8 => {
                let items = match rng.choose_option(&[2, 3, 5, 9, 40]) {
                    3 => [(); 3]
                        .map(|()| self.generate_operand(rng, value_type, 0))
                        .to_vec(),
                    length => (0..length)
                        .map(|_| generate_literal(rng, value_type))
                        .collect(),
                };
                let (items, null) = (items.join(", "), rng.choose_option(&["", "", "", ", NULL"]));
                format!(
                    "{} {negation}IN ({items}{null})",
                    self.generate_expression(rng, value_type, depth)
                )
            }
            9 => {
                let [low, high] = [(); 2].map(|()| self.generate_operand(rng, value_type, 0));
                let value = self.generate_expression(rng, value_type, depth);
                format!("{value} {negation}BETWEEN {low} AND {high}")
            }
            10..=14 => self.generate_string_predicate(rng, negation, depth),
            _ => {
                let right_type = value_type.choose_comparable(rng);
                let (left, right) = (
                    self.generate_expression(rng, value_type, depth),
                    self.generate_operand(rng, right_type, depth),
                );
                format!("{left} {} {right}", choose_comparison_operator(rng))
            }
        };
        format!("({predicate})")
    }

    fn generate_string_predicate(self, rng: &mut QueryRng, negation: &str, depth: usize) -> String {
        let string = self.generate_expression(rng, Utf8, depth);
        match rng.sample_index(8) {
            0..=2 => {
                let operator = rng.choose_option(&["LIKE", "ILIKE"]);
                format!(
                    "{string} {negation}{operator} '{}'",
                    pattern::generate_like_pattern(rng)
                )
            }
            3..=5 => {
                let operator = rng.choose_option(&["~", "~*", "!~", "!~*"]);
                format!("{string} {operator} '{}'", pattern::generate_regex(rng))
            }
            6 => {
                let flags = rng.choose_option(&["i", "s", "m", "ism"]);
                format!(
                    "regexp_like({string}, '{}', '{flags}')",
                    pattern::generate_regex(rng)
                )
            }
            _ => {
                let function = rng.choose_option(&["contains", "starts_with", "ends_with"]);
                format!(
                    "{negation}{function}({string}, {})",
                    generate_literal(rng, Utf8)
                )
            }
        }
    }
}

pub fn choose_comparison_operator(rng: &mut QueryRng) -> &'static str {
    rng.choose_option(&[
        "=",
        "<>",
        "<",
        "<=",
        ">",
        ">=",
        "IS DISTINCT FROM",
        "IS NOT DISTINCT FROM",
    ])
}

fn generate_literal(rng: &mut QueryRng, value_type: ValueType) -> String {
    let name = value_type.get_arrow_name();
    let is_extreme = rng.sample_bool(15);
    let small_value = rng.sample_literal(25) as i64 - if value_type.is_unsigned() { 0 } else { 12 };
    let string = match value_type {
        Boolean => return rng.choose_option(&["true", "false"]).to_string(),
        Utf8 => {
            let strings = [
                "",
                "a",
                "b",
                "ab",
                "A",
                "é",
                "k",
                "%",
                "🙂",
                "twelve bytesa",
            ];
            return format!("'{}'", rng.choose_literal(&strings));
        }
        Date => return format!("CAST(CAST({} AS INT) AS DATE)", small_value * 50),
        Timestamp => return format!("arrow_cast({}, '{name}')", small_value * 25_000_000_000_000),
        Integer(_, column) if is_extreme => {
            let bit_width: u32 = column[1..]
                .parse()
                .expect("an integer column's name ends in its bit width");
            let half_range = 1_i128 << (bit_width - 1);
            let min_value = if value_type.is_unsigned() {
                0
            } else {
                -half_range
            };
            rng.choose_literal(&[min_value, half_range - 1, min_value + 2 * half_range - 1])
                .to_string()
        }
        Float(..) if is_extreme => rng
            .choose_literal(&["NaN", "inf", "-inf", "-0.0", "1e-40"])
            .to_string(),
        Decimal if is_extreme => rng
            .choose_literal(&["9999999999999.99", "-0.01"])
            .to_string(),
        Integer(..) => small_value.to_string(),
        Float(..) | Decimal => (small_value as f64 / 4.0).to_string(),
    };
    format!("arrow_cast('{string}', '{name}')")
}
