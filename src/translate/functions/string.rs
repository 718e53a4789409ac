//! String functions.

use datafusion_cuda_kernels::ir::function::{self, Function};
use datafusion_cuda_kernels::ir::{Expr, OverflowMode};
use datafusion_cuda_kernels::regex::{Automaton, escape_literal};
use datafusion_cuda_kernels::types::ValueRange;

use super::{ExprResult, FunctionCall};
use crate::plan_util::unsupported;
use crate::translate::expr::concat_strings;

/// The maximum count argument of `repeat`, `lpad` and `rpad`. One thread writes the whole result.
const MAX_REPEAT_COUNT: i128 = 1 << 20;

impl FunctionCall<'_> {
    fn translate_string_or_space(&mut self, index: usize) -> ExprResult {
        if index < self.args.len() {
            self.translate_string(index)
        } else {
            Ok(Expr::string(" "))
        }
    }
}

/// Translates a substring search. A constant substring is found in one pass by an automaton for the
/// pattern `prefix`, substring, `suffix`. Any other substring is found by the device `function`.
pub(super) fn translate_search(
    mut call: FunctionCall,
    function: &'static Function,
    prefix: &str,
    suffix: &str,
) -> ExprResult {
    let automaton = call.get_constant_string(1).and_then(|substring| {
        Ok(Automaton::compile_regex(&format!(
            "{prefix}{}{suffix}",
            escape_literal(&substring)
        ))?)
    });
    match automaton {
        Ok(automaton) => Ok(call.translate_string(0)?.matches(automaton)),
        Err(_) => call.apply_to_strings(function),
    }
}

pub(super) fn translate_substr(mut call: FunctionCall) -> ExprResult {
    let (string, start) = (
        call.translate_string(0)?,
        call.translate_value(1)?.expr - Expr::int(1),
    );
    let count = if call.args.len() > 2 {
        call.translate_value(2)?.expr
    } else {
        Expr::int(u64::MAX)
    };
    let slice = Expr::call(
        &function::SLICE,
        [string, start.clone(), start.clone() + count.clone()],
    );
    // DataFusion checks the bounds only in rows where no argument is NULL.
    let check_bound = |bound: Expr, range| {
        let is_safe = ValueRange::contains_range(range, bound.range());
        if is_safe {
            Expr::boolean(true)
        } else {
            Expr::any([
                slice.is_null(),
                !bound.restrict_to_range(range, OverflowMode::Null).is_null(),
            ])
        }
    };
    Ok(slice.require_condition(&Expr::all([
        check_bound(start, ValueRange::I64),
        check_bound(count, ValueRange::from_unsigned_bits(64)),
    ])))
}

/// Translates `left` or `right`.
pub(super) fn translate_left_or_right(
    mut call: FunctionCall,
    function: &'static Function,
) -> ExprResult {
    Ok(Expr::call(
        function,
        [call.translate_string(0)?, call.translate_value(1)?.expr],
    ))
}

pub(super) fn translate_split_part(mut call: FunctionCall) -> ExprResult {
    // DataFusion rejects a constant 0 even if the string is NULL, unlike a 0 in a column.
    if matches!(call.get_constant_integer(2, 1), Ok(0)) {
        return Err(call.create_argument_reason(2, "nonzero"));
    }
    let (string, delimiter, field_number) = (
        call.translate_string(0)?,
        call.translate_string(1)?,
        call.translate_value(2)?.expr,
    );
    let extract_field = |function| {
        Expr::call(
            function,
            [string.clone(), delimiter.clone(), field_number.clone()],
        )
    };
    Ok(match field_number.range() {
        ValueRange { lo: 1.., .. } => extract_field(&function::FIELD),
        ValueRange { hi: ..0, .. } => extract_field(&function::FIELD_FROM_END),
        _ => field_number
            .is_negative()
            .if_else(
                extract_field(&function::FIELD_FROM_END),
                extract_field(&function::FIELD),
            )
            .require_condition(&!field_number.equals(&Expr::int(0))),
    })
}

pub(super) fn translate_trim(
    mut call: FunctionCall,
    functions: &[&'static Function],
) -> ExprResult {
    let characters = call.translate_string_or_space(1)?;
    let apply_trim =
        |string, function: &&'static Function| Expr::call(function, [string, characters.clone()]);
    Ok(functions.iter().fold(call.translate_string(0)?, apply_trim))
}

pub(super) fn translate_concat(mut call: FunctionCall) -> ExprResult {
    let substrings = call.translate_strings()?.into_iter();
    Ok(concat_strings(
        substrings.map(|substring| substring.if_null(Expr::string(""))),
    ))
}

/// Joins the non-NULL arguments after the first, with the first argument as the separator.
pub(super) fn translate_concat_ws(mut call: FunctionCall) -> ExprResult {
    let strings = call.translate_strings()?;
    let [separator, substrings @ ..] = &strings[..] else {
        unsupported!("concat_ws requires at least 1 argument, but has 0")
    };
    let (mut operands, mut has_previous) = (Vec::new(), Expr::boolean(false));
    for substring in substrings {
        let is_separated = Expr::all([has_previous.clone(), !substring.is_null()]);
        // The whole separator or an empty prefix of it, so that a NULL separator gives NULL.
        let length = is_separated.to_numeric() * Expr::int(i64::MAX);
        let prefix = Expr::call(&function::LEFT, [separator.clone(), length]);
        operands.extend([prefix, substring.if_null(Expr::string(""))]);
        has_previous = Expr::any([has_previous, !substring.is_null()]);
    }
    Ok(concat_strings(operands))
}

/// Returns `count`, with a row error for a value above [`MAX_REPEAT_COUNT`].
fn check_repeat_count(count: Expr) -> Expr {
    count.restrict_to_range(
        ValueRange::new(ValueRange::I64.lo, MAX_REPEAT_COUNT),
        OverflowMode::RowError,
    )
}

pub(super) fn translate_repeat(mut call: FunctionCall) -> ExprResult {
    Ok(Expr::call(
        &function::REPEAT,
        [
            call.translate_string(0)?,
            check_repeat_count(call.translate_value(1)?.expr),
        ],
    ))
}

pub(super) fn translate_pad(mut call: FunctionCall, is_left: bool) -> ExprResult {
    let (string, length) = (
        call.translate_string(0)?,
        check_repeat_count(call.translate_value(1)?.expr),
    );
    // DataFusion can return an error for a negative length.
    let length =
        length.restrict_to_range(ValueRange::from_unsigned_bits(63), OverflowMode::RowError);
    Ok(Expr::call(
        &function::PAD,
        [
            string,
            length,
            call.translate_string_or_space(2)?,
            Expr::boolean(is_left),
        ],
    ))
}
