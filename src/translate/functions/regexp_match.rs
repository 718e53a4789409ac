//! `regexp_match`, whose list result is supported only where it is indexed or tested for NULL.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::functions::regex::regexp_match;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion_cuda_kernels::ir::Expr;
use datafusion_cuda_kernels::regex::Pattern;
use datafusion_cuda_kernels::types::PhysicalType;

use super::{ExprResult, FunctionCall, get_implementation_type};
use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};
use crate::translate::expr::{ExprTranslator, TypedExpr, get_physical_type_and_range};

/// The maximum capture group count for indexing a match of a pattern with optional groups.
const MAX_OPTIONAL_GROUPS: usize = 16;

impl ExprTranslator {
    /// Returns the pattern and the searched string if `list` is the result of `regexp_match`.
    pub(in crate::translate) fn translate_match_list(
        &mut self,
        list: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Option<(Arc<Pattern>, Expr)>, UnsupportedReason> {
        if let Some(column) = list.downcast_ref::<Column>() {
            let (physical_type, range) = get_physical_type_and_range(&DataType::Utf8);
            let pattern = self.match_lists.get(&column.index());
            return Ok(pattern.map(|pattern| {
                (
                    pattern.clone(),
                    Expr::input(column.index(), physical_type, range),
                )
            }));
        }
        let is_regexp_match = |call: &&ScalarFunctionExpr| {
            get_implementation_type(call.fun()) == get_implementation_type(&regexp_match())
        };
        let Some(list) = list.downcast_ref().filter(is_regexp_match) else {
            return Ok(None);
        };
        let mut call = FunctionCall::new(self, list, input);
        let flags = call.get_flags(2)?;
        Ok(Some((
            Arc::new(Pattern::new(&call.get_pattern(flags)?)?),
            call.translate_string(0)?,
        )))
    }

    /// Translates the projection `exprs`, replacing each `regexp_match` list with its searched
    /// string. Returns the columns and a translator for expressions that read them, or `None` if
    /// there is no such list or an expression is unsupported.
    pub fn translate_match_list_projection<'a>(
        exprs: impl Iterator<Item = &'a PhysicalExprRef>,
        input: &[TypedExpr],
    ) -> Option<(Vec<Expr>, Self)> {
        let (mut translator, mut lists, mut columns) =
            (Self::default(), HashMap::new(), Vec::new());
        for (index, expr) in exprs.enumerate() {
            columns.push(match translator.translate_match_list(expr, input).ok()? {
                Some((pattern, string)) => {
                    lists.insert(index, pattern);
                    string
                }
                None => translator.translate_pass_through(expr, input).ok()?.expr,
            });
        }
        translator.match_lists = lists;
        (!translator.match_lists.is_empty()).then_some((columns, translator))
    }
}

/// Translates `regexp_match(...)[n]`. The list contains the capture groups that participated in the
/// match, or the whole match if the pattern has no groups.
pub(super) fn translate_match_element(mut call: FunctionCall) -> ExprResult {
    let Some((pattern, string)) = call
        .translator
        .translate_match_list(&call.args[0], call.input)?
    else {
        return Err(call.create_argument_reason(0, "the result of regexp_match"));
    };
    let index = call.get_constant_integer(1, 1)?;
    let Ok(index) = i32::try_from(index) else {
        return Err(call.create_argument_reason(1, "within the range of Int32"));
    };

    let mut groups: Vec<_> = (pattern.group_count().min(1)..=pattern.group_count()).collect();
    if index < 0 {
        groups.reverse();
    }
    let skip_count = (index.unsigned_abs() as usize).wrapping_sub(1);
    if skip_count >= groups.len() {
        return Ok(Expr::null(PhysicalType::String).evaluate_after(&[string]));
    } else if pattern.has_only_required_groups() || groups.len() == 1 {
        return Ok(pattern.extract_group(&string, groups[skip_count])?);
    } else if groups.len() > MAX_OPTIONAL_GROUPS {
        unsupported!(
            "indexing regexp_match with optional capture groups is supported for at most \
             {MAX_OPTIONAL_GROUPS} groups, but the pattern has {}",
            groups.len()
        );
    }
    let (mut element, mut captured_count) = (Expr::null(PhysicalType::String), Expr::int(0));
    for group in groups {
        let capture = pattern.extract_group(&string, group)?;
        element = element
            .if_null(capture.null_unless(&captured_count.equals(&Expr::int(skip_count as i128))));
        captured_count = captured_count + (!capture.is_null()).to_numeric();
    }
    Ok(element)
}
