//! Functions that select one of their arguments.

use datafusion_cuda_kernels::ir::{Comparison, Expr};

use super::{ExprResult, FunctionCall};
use crate::plan_util::unsupported;

pub(super) fn translate_coalesce(mut call: FunctionCall) -> ExprResult {
    let mut values = call.translate_values()?;
    let Some(last) = values.pop() else {
        unsupported!("coalesce requires at least 1 argument, but has 0")
    };
    Ok(Expr::case(
        values.into_iter().map(|value| (!value.is_null(), value)),
        last,
    ))
}

pub(super) fn translate_nullif(mut call: FunctionCall) -> ExprResult {
    let value = call.translate_value(0)?;
    Ok(value
        .expr
        .null_unless(&!value.equals_by_bits(&call.translate_value(1)?)?.is_true()))
}

/// Translates `greatest` or `least`, which ignore NULLs. An argument replaces the current extreme
/// if `comparison` holds between them.
pub(super) fn translate_extreme(mut call: FunctionCall, comparison: Comparison) -> ExprResult {
    let mut extreme = call.translate_value(0)?;
    for index in 1..call.args.len() {
        let next = call.translate_value(index)?;
        extreme.check_comparable(&next)?;
        let is_new_extreme = next
            .to_total_order_key()
            .compare(comparison, &extreme.to_total_order_key());
        extreme.expr = is_new_extreme.if_else(next.expr.clone(), extreme.expr.if_null(next.expr));
    }
    Ok(extreme.expr)
}
