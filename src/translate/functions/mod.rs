//! The table of scalar functions.

mod call;
mod conditional;
mod datetime;
mod math;
mod regex;
mod regexp_match;
mod string;

use std::any::{Any, TypeId};
use std::sync::{Arc, LazyLock};

use datafusion::config::ConfigOptions;
use datafusion::functions::{
    core, datetime as datetime_udf, math as math_udf, regex as regex_udf, string as string_udf,
    unicode,
};
use datafusion::functions_nested::extract::array_element_udf;
use datafusion::logical_expr::ScalarUDF;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion_cuda_kernels::ir::function as device;
use datafusion_cuda_kernels::ir::{Comparison, Expr, OverflowMode};

use call::{ExprResult, FunctionCall};

use super::expr::{ExprTranslator, TypedExpr, TypedExprResult};
use crate::plan_util::unsupported;

type TranslateFunction = fn(FunctionCall) -> ExprResult;

/// One row for each supported function. The key is the type of the implementation, because a
/// user-defined function can have the name of a built-in one.
static FUNCTIONS: LazyLock<Vec<(TypeId, TranslateFunction)>> = LazyLock::new(|| {
    let config = &ConfigOptions::new();
    #[rustfmt::skip]
    let functions: [(Arc<ScalarUDF>, TranslateFunction); _] = [
        (core::coalesce(), conditional::translate_coalesce),
        (core::nullif(), conditional::translate_nullif),
        (core::greatest(), |call| conditional::translate_extreme(call, Comparison::Greater)),
        (core::least(), |call| conditional::translate_extreme(call, Comparison::Less)),

        (math_udf::abs(), math::translate_abs),
        (math_udf::round(), math::translate_round),
        (math_udf::floor(), math::translate_floor),
        (math_udf::ceil(), math::translate_ceil),
        (math_udf::sqrt(), math::translate_sqrt),

        (unicode::character_length(), |call| call.apply_to_strings(&device::CHARACTERS)),
        (string_udf::octet_length(), |call| call.apply_to_strings(&device::STRING_LENGTH)),
        (string_udf::bit_length(), |call| Ok(call.apply_to_strings(&device::STRING_LENGTH)? * Expr::int(8))),
        (string_udf::ascii(), |call| call.apply_to_strings(&device::CODE_POINT)),
        (unicode::strpos(), |call| call.apply_to_strings(&device::POSITION)),
        (string_udf::contains(), |call| string::translate_search(call, &device::CONTAINS, "", "")),
        (string_udf::starts_with(), |call| string::translate_search(call, &device::STARTS_WITH, r"\A", "")),
        (string_udf::ends_with(), |call| string::translate_search(call, &device::ENDS_WITH, "", r"\z")),
        (unicode::substr(), string::translate_substr),
        (unicode::left(), |call| string::translate_left_or_right(call, &device::LEFT)),
        (unicode::right(), |call| string::translate_left_or_right(call, &device::RIGHT)),
        (string_udf::split_part(), string::translate_split_part),
        (string_udf::ltrim(), |call| string::translate_trim(call, &[&device::TRIM_START])),
        (string_udf::rtrim(), |call| string::translate_trim(call, &[&device::TRIM_END])),
        (string_udf::btrim(), |call| string::translate_trim(call, &[&device::TRIM_START, &device::TRIM_END])),
        (string_udf::lower(), |mut call| Ok(call.translate_string(0)?.to_lowercase())),
        (string_udf::upper(), |mut call| Ok(call.translate_string(0)?.to_uppercase())),
        (string_udf::replace(), |call| call.apply_to_strings(&device::REPLACE)),
        (string_udf::concat(), string::translate_concat),
        (string_udf::concat_ws(), string::translate_concat_ws),
        (string_udf::repeat(), string::translate_repeat),
        (unicode::reverse(), |call| call.apply_to_strings(&device::REVERSE)),
        (unicode::lpad(), |call| string::translate_pad(call, true)),
        (unicode::rpad(), |call| string::translate_pad(call, false)),

        (regex_udf::regexp_like(), regex::translate_regexp_like),
        (regex_udf::regexp_count(), regex::translate_regexp_count),
        (regex_udf::regexp_replace(), regex::translate_regexp_replace),
        (array_element_udf(), regexp_match::translate_match_element),

        (datetime_udf::date_part(), datetime::translate_date_part),
        (datetime_udf::date_trunc(), datetime::translate_date_trunc),
        (datetime_udf::date_bin(), datetime::translate_date_bin),
        (datetime_udf::to_unixtime(), datetime::translate_to_unixtime),
        (datetime_udf::from_unixtime(), datetime::translate_to_timestamp),
        (datetime_udf::to_timestamp_seconds(config), datetime::translate_to_timestamp),
        (datetime_udf::to_timestamp_millis(config), datetime::translate_to_timestamp),
        (datetime_udf::to_timestamp_micros(config), datetime::translate_to_timestamp),
        (datetime_udf::to_timestamp_nanos(config), datetime::translate_to_timestamp),
    ];
    functions
        .into_iter()
        .map(|(function, translate)| (get_implementation_type(&function), translate))
        .collect()
});

fn get_implementation_type(function: &ScalarUDF) -> TypeId {
    (function.inner().as_ref() as &dyn Any).type_id()
}

impl ExprTranslator {
    pub(super) fn translate_function(
        &mut self,
        call: &ScalarFunctionExpr,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let implementation = get_implementation_type(call.fun());
        let Some((_, translate_call)) = FUNCTIONS.iter().find(|(key, _)| *key == implementation)
        else {
            unsupported!("the scalar function {} is not supported", call.name());
        };
        let expr = translate_call(FunctionCall::new(self, call, input))?;
        Ok(TypedExpr::new(expr, call.return_type().clone()).fit_to_type(OverflowMode::RowError))
    }
}
