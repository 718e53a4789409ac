//! Random calls of scalar functions, as SQL.

use super::expression::ValueType::{Date, Decimal, Float, Integer, Timestamp, Utf8};
use super::expression::{Scope, ValueType};
use super::pattern;
use super::rng::QueryRng;

const INTERVALS: [&str; 6] = [
    "90 minutes",
    "1 day",
    "-3 days 5 hours",
    "1 month",
    "-14 months 1 day",
    "7 milliseconds",
];

impl Scope<'_> {
    pub(super) fn generate_string_function(self, rng: &mut QueryRng, depth: usize) -> String {
        // Some functions reject dictionaries, or string arguments of different types.
        let string = format!(
            "CAST({} AS VARCHAR)",
            self.generate_expression(rng, Utf8, depth)
        );
        let substring = format!("CAST({} AS VARCHAR)", self.generate_operand(rng, Utf8, 0));
        let count = rng.choose_literal(&[-3, -1, 1, 2, 9]);
        match rng.sample_index(16) {
            0 => format!(
                "substr({string}, {count}, {})",
                rng.choose_literal(&[0, 1, 2, 3, 13])
            ),
            1 => format!("substr({string}, {count})"),
            2 => format!(
                "{}({string}, {count})",
                rng.choose_option(&["left", "right"])
            ),
            3 => format!(
                "{}({string}, {substring})",
                rng.choose_option(&["btrim", "ltrim", "rtrim"])
            ),
            4..=5 => format!(
                "{}({string})",
                rng.choose_option(&["lower", "upper", "trim", "reverse"])
            ),
            6 => format!("split_part({string}, {substring}, {count})"),
            7 => format!(
                "replace({string}, {substring}, '{}')",
                rng.choose_literal(&["", "é", "a long one"])
            ),
            8 => format!("concat({string}, '-', {substring})"),
            9 => format!("({substring} || {string})"),
            10 => {
                let number_type = ValueType::choose_exact_numeric(rng);
                format!(
                    "CAST({} AS VARCHAR)",
                    self.generate_expression(rng, number_type, depth)
                )
            }
            11 => format!(
                "regexp_match({string}, '{}')[{}]",
                pattern::generate_regex(rng),
                rng.choose_literal(&[1, 1, 2, -1])
            ),
            12 => format!(
                "{}({string}, abs({count}), {substring})",
                rng.choose_option(&["lpad", "rpad"])
            ),
            13 => format!("concat_ws('/', repeat({string}, {count}), {substring})"),
            _ => {
                let replacement = rng.choose_option(&["", "é", r"\1", r"<\2|\0>"]);
                let flags = rng.choose_option(&["", ", 'g'", ", 'gi'"]);
                format!(
                    "regexp_replace({string}, '{}', '{replacement}'{flags})",
                    pattern::generate_regex(rng)
                )
            }
        }
    }

    /// Generates an expression of any numeric type that is computed from a string.
    pub(super) fn generate_string_to_number(self, rng: &mut QueryRng, depth: usize) -> String {
        let string = format!(
            "CAST({} AS VARCHAR)",
            self.generate_expression(rng, Utf8, depth)
        );
        match rng.sample_index(5) {
            0 => format!(
                "{}({string})",
                rng.choose_option(&["length", "octet_length", "bit_length", "ascii"])
            ),
            1 => format!(
                "strpos({string}, CAST({} AS VARCHAR))",
                self.generate_operand(rng, Utf8, 0)
            ),
            2 => format!("regexp_count({string}, '{}')", pattern::generate_regex(rng)),
            _ => {
                let number_type = ValueType::choose_exact_numeric(rng);
                let digits = format!(
                    "CAST({} AS VARCHAR)",
                    self.generate_expression(rng, number_type, depth)
                );
                let target_type = rng.choose_option(&["BIGINT", "DECIMAL(9, 1)", "DOUBLE"]);
                format!(
                    "TRY_CAST(concat({digits}, left({string}, {})) AS {target_type})",
                    rng.choose_literal(&[0, 0, 1])
                )
            }
        }
    }

    pub(super) fn generate_rounding(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        let number = self.generate_expression(rng, value_type, depth);
        match (rng.sample_index(3), value_type) {
            (0, Float(..)) => format!("sqrt(abs({number}))"),
            (1, Float(..) | Decimal) => {
                format!("{}({number})", rng.choose_option(&["floor", "ceil"]))
            }
            _ => format!("round({number}, {})", rng.choose_option(&[-1, 0, 1])),
        }
    }

    /// Generates a date or a timestamp, according to `value_type`, that is computed from another
    /// one.
    pub(super) fn generate_datetime_function(
        self,
        rng: &mut QueryRng,
        value_type: ValueType,
        depth: usize,
    ) -> String {
        let (sign, interval) = (
            rng.choose_option(&["+", "-"]),
            rng.choose_option(&INTERVALS),
        );
        let time = match value_type {
            Timestamp if rng.sample_bool(40) => self.choose_column(rng, &["zoned"]),
            _ => self.generate_expression(rng, value_type, depth),
        };
        let result = match (rng.sample_index(5), value_type) {
            (0..=1, Date) => format!(
                "({time} {sign} {})",
                self.choose_typed_column(rng, Integer("Int8", "i8"))
            ),
            (0..=1, _) => {
                let units = [
                    "millisecond",
                    "minute",
                    "hour",
                    "day",
                    "week",
                    "month",
                    "quarter",
                    "year",
                ];
                format!("date_trunc('{}', {time})", rng.choose_option(&units))
            }
            (2, Timestamp) => {
                let stride = rng.choose_option(&["90 minutes", "1 day", "5 months"]);
                format!("date_bin(INTERVAL '{stride}', {time}, TIMESTAMP '2001-01-31 02:00:00')")
            }
            (3, Timestamp) => format!(
                "to_timestamp_seconds({})",
                self.choose_typed_column(rng, Integer("Int32", "i32"))
            ),
            _ => format!("({time} {sign} INTERVAL '{interval}')"),
        };
        format!(
            "arrow_try_cast({result}, '{}')",
            value_type.get_arrow_name()
        )
    }
}
