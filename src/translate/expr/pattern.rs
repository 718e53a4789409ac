//! LIKE and regular expressions.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion_cuda_kernels::ir::{Expr, function};
use datafusion_cuda_kernels::regex::Automaton;
use datafusion_cuda_kernels::types::PhysicalType;

use super::{ExprTranslator, TypedExpr, TypedExprResult, get_physical_type_and_range};
use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};

/// What is known about a string argument at planning time.
pub(in crate::translate) enum StringArgument {
    Constant(String),
    Null,
    NonConstant,
}

impl ExprTranslator {
    pub(in crate::translate) fn translate_string(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Expr, UnsupportedReason> {
        match self.translate_value(expr, input)? {
            TypedExpr {
                data_type: DataType::Null,
                ..
            } => Ok(Expr::null(PhysicalType::String)),
            value if value.expr.physical_type() == PhysicalType::String => Ok(value.expr),
            other => unsupported!(
                "expected a string argument, but its type is {}",
                other.data_type
            ),
        }
    }

    pub(in crate::translate) fn classify_string_argument(
        &mut self,
        expr: &PhysicalExprRef,
    ) -> Result<StringArgument, UnsupportedReason> {
        let operand = expr
            .downcast_ref::<CastExpr>()
            .filter(|cast| get_physical_type_and_range(cast.cast_type()).0 == PhysicalType::String)
            .map_or(expr, CastExpr::expr);
        Ok(match self.get_constant(operand)? {
            Some(constant) if constant.is_null() => StringArgument::Null,
            Some(constant) => constant
                .try_as_str()
                .flatten()
                .map_or(StringArgument::NonConstant, |string| {
                    StringArgument::Constant(string.into())
                }),
            None => StringArgument::NonConstant,
        })
    }

    pub(in crate::translate) fn translate_like(
        &mut self,
        string: &PhysicalExprRef,
        pattern: &PhysicalExprRef,
        ignore_case: bool,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let string = self.translate_string(string, input)?;
        Ok(TypedExpr::from_boolean(
            match self.classify_string_argument(pattern)? {
                StringArgument::Constant(pattern) => {
                    string.matches(Automaton::compile_like(&pattern, ignore_case)?)
                }
                StringArgument::Null => Expr::null(PhysicalType::Bool),
                StringArgument::NonConstant if ignore_case => {
                    unsupported!("ILIKE is supported only with a constant pattern")
                }
                StringArgument::NonConstant => Expr::call(
                    &function::LIKE,
                    [string, self.translate_string(pattern, input)?],
                ),
            },
        ))
    }

    pub(in crate::translate) fn translate_regex_match(
        &mut self,
        string: &PhysicalExprRef,
        pattern: &PhysicalExprRef,
        flags: Option<&str>,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let string = self.translate_string(string, input)?;
        Ok(TypedExpr::from_boolean(
            match (self.classify_string_argument(pattern)?, flags) {
                (StringArgument::Constant(pattern), None) => {
                    string.matches(Automaton::compile_regex(&pattern)?)
                }
                (StringArgument::Constant(pattern), Some(flags)) => {
                    string.matches(Automaton::compile_regex(&format!("(?{flags}){pattern}"))?)
                }
                (StringArgument::Null, _) => Expr::null(PhysicalType::Bool),
                (StringArgument::NonConstant, _) => {
                    unsupported!(
                        "a regular expression match is supported only with a constant pattern"
                    )
                }
            },
        ))
    }
}
