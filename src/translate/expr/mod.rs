//! Translates DataFusion's physical expressions, preserving their exact semantics.
//!
//! Where DataFusion returns an error, the kernel only reports a row error. That causes a runtime
//! fallback, so the error message, or the result if DataFusion skips the row, comes from
//! DataFusion.

mod binary;
pub(super) mod calendar;
pub(super) mod cast;
mod cpu_expr_extraction;
mod cpu_function;
mod in_list;
pub(super) mod interval;
mod pattern;
pub(super) mod time_zone;
mod type_check;
mod typed;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr,
    IsNullExpr, LikeExpr, Literal, NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::get_physical_type;
use datafusion_cuda_kernels::ir::{Expr, OverflowMode};
use datafusion_cuda_kernels::regex::Pattern;
use datafusion_cuda_kernels::types::PhysicalType;

pub(super) use binary::{concat_strings, translate_negation};
pub(crate) use cpu_expr_extraction::CpuExpr;
pub(super) use cpu_expr_extraction::ExprScope;
pub(super) use pattern::StringArgument;
use type_check::TypeChecker;
pub(super) use typed::{
    TypedExpr, build_input_columns, get_decimal_range, get_power_of_ten, get_stored_integer,
};
pub(crate) use typed::{get_download_type, get_physical_type_and_range};

use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};

/// The maximum node count of one operator's expressions, excluding columns and constant lists.
const MAX_NODES: usize = 4096;
/// The maximum nesting depth of an expression. A chain of ANDs or of ORs counts as one level.
const MAX_DEPTH: usize = 100;

pub(super) type TypedExprResult = Result<TypedExpr, UnsupportedReason>;

/// Translates the expressions of one operator. The `input` parameter of each method lists the
/// operator's input columns.
#[derive(Default)]
pub(super) struct ExprTranslator {
    node_count: usize,
    depth: usize,
    pub reads_subquery: bool,
    pub loses_null_entries: bool,
    /// The pattern of each input column that is a `regexp_match` list, by column index. Kernels
    /// read the searched string in place of the list.
    pub match_lists: HashMap<usize, Arc<Pattern>>,
    type_checker: TypeChecker,
}

impl ExprTranslator {
    /// Translates `expr`, whose type must be Boolean or Null.
    pub fn translate_boolean(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Expr, UnsupportedReason> {
        match self.translate_value(expr, input)? {
            TypedExpr {
                expr,
                data_type: DataType::Boolean,
            } => Ok(expr),
            TypedExpr {
                data_type: DataType::Null,
                ..
            } => Ok(Expr::null(PhysicalType::Bool)),
            other => unsupported!(
                "expected a Boolean expression, but its type is {}",
                other.data_type
            ),
        }
    }

    /// Translates `expr`, whose type must be one that kernels can read.
    pub fn translate_value(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let value = self.translate_pass_through(expr, input)?;
        if get_physical_type(&value.data_type).is_none() && value.data_type != DataType::Null {
            unsupported!("the type {} is not supported", value.data_type);
        }
        Ok(value)
    }

    /// Translates `expr`, which may also be a pass-through column of any type. Kernels can read
    /// only the validity of such a column.
    pub fn translate_pass_through(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        if let Some(column) = expr.downcast_ref::<Column>() {
            if self.match_lists.contains_key(&column.index()) {
                unsupported!(
                    "the regexp_match list {column} is supported only with an index or a NULL \
                     test"
                );
            }
            return input.get(column.index()).cloned().ok_or_else(|| {
                UnsupportedReason(format!(
                    "the column {column} is out of range for an input of {} columns",
                    input.len()
                ))
            });
        }
        (self.node_count, self.depth) = (self.node_count + 1, self.depth + 1);
        if self.node_count > MAX_NODES {
            unsupported!("the operator's expressions exceed the limit of {MAX_NODES} nodes");
        } else if self.depth > MAX_DEPTH {
            unsupported!("an expression exceeds the limit of {MAX_DEPTH} nesting levels");
        }
        let value = self.translate_node(expr, input);
        self.depth -= 1;
        self.type_checker.check_type(expr, input, value?)
    }

    /// Returns the value of `expr` if it is a literal or a scalar subquery. The value of a subquery
    /// that has not run yet is NULL.
    pub fn get_constant(
        &mut self,
        expr: &PhysicalExprRef,
    ) -> Result<Option<ScalarValue>, UnsupportedReason> {
        if expr.is::<ScalarSubqueryExpr>() {
            // The value can differ between executions of a plan, so each one translates it again.
            self.reads_subquery = true;
            let empty_batch = RecordBatch::new_empty(Arc::new(Schema::empty()));
            return Ok(Some(match expr.evaluate(&empty_batch) {
                Ok(ColumnarValue::Scalar(value)) => value,
                _ => ScalarValue::try_from(expr.data_type(empty_batch.schema_ref())?)?,
            }));
        }
        Ok(expr
            .downcast_ref::<Literal>()
            .map(|literal| literal.value().clone()))
    }

    fn translate_node(&mut self, expr: &PhysicalExprRef, input: &[TypedExpr]) -> TypedExprResult {
        if let Some(constant) = self.get_constant(expr)? {
            TypedExpr::try_from_scalar(&constant)
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.translate_binary(binary, input)
        } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let overflow = if cast.cast_options().safe {
                OverflowMode::Null
            } else {
                OverflowMode::RowError
            };
            self.translate_cast(cast.expr(), cast.cast_type(), overflow, input)
        } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
            self.translate_cast(cast.expr(), cast.cast_type(), OverflowMode::Null, input)
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            Ok(TypedExpr::from_boolean(
                !self.translate_boolean(not.arg(), input)?,
            ))
        } else if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            Ok(TypedExpr::from_boolean(
                self.translate_is_null(test.arg(), input)?,
            ))
        } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            Ok(TypedExpr::from_boolean(
                !self.translate_is_null(test.arg(), input)?,
            ))
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            // DataFusion wraps on overflow for an array, but returns an error for a scalar.
            let overflow = if self.get_constant(negative.arg())?.is_some() {
                OverflowMode::RowError
            } else {
                OverflowMode::Wrap
            };
            binary::translate_negation(self.translate_value(negative.arg(), input)?, overflow)
        } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            self.translate_case(case, input)
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            self.translate_in_list(list, input)
        } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
            Ok(self
                .translate_like(like.expr(), like.pattern(), like.case_insensitive(), input)?
                .negate_if(like.negated()))
        } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            self.translate_function(call, input)
        } else if expr.is::<DynamicFilterPhysicalExpr>() {
            // A dynamic filter is only an optimization: its producer rejects the same rows.
            Ok(TypedExpr::from_boolean(Expr::boolean(true)))
        } else {
            unsupported!("the expression {expr} is not supported");
        }
    }

    fn translate_is_null(
        &mut self,
        expr: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Expr, UnsupportedReason> {
        Ok(match self.translate_match_list(expr, input)? {
            Some((pattern, string)) => !pattern.is_match(&string)?.is_true(),
            None => self.translate_pass_through(expr, input)?.expr.is_null(),
        })
    }

    fn translate_cast(
        &mut self,
        expr: &PhysicalExprRef,
        to: &DataType,
        overflow: OverflowMode,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let value = self.translate_value(expr, input)?;
        let is_utf8_dictionary = matches!(
            &value.data_type,
            DataType::Dictionary(_, value_type) if **value_type == DataType::Utf8
        );
        self.loses_null_entries |= is_utf8_dictionary && *to == DataType::Utf8View;
        cast::cast_value(value, to, overflow)
    }

    fn translate_case(&mut self, case: &CaseExpr, input: &[TypedExpr]) -> TypedExprResult {
        let operand = case
            .expr()
            .map(|operand| self.translate_value(operand, input))
            .transpose()?;
        let (mut conditions, mut values) = (Vec::new(), Vec::new());
        for (when, then) in case.when_then_expr() {
            let value = self.translate_value(then, input)?;
            // DataFusion rewrites coalesce to this form. Sharing the node lets NULL inference prove
            // that the branch is never NULL.
            let is_null_test_of_value = when
                .downcast_ref::<IsNotNullExpr>()
                .is_some_and(|test| test.arg().eq(then));
            conditions.push(match &operand {
                None if is_null_test_of_value => !value.expr.is_null(),
                Some(operand) => operand.equals_by_bits(&self.translate_value(when, input)?)?,
                None => self.translate_boolean(when, input)?,
            });
            values.push(value);
        }
        values.extend(
            case.else_expr()
                .map(|else_value| self.translate_value(else_value, input))
                .transpose()?,
        );

        let mut types = values.iter().map(|value| &value.data_type);
        let data_type = types
            .find(|data_type| **data_type != DataType::Null)
            .unwrap_or(&DataType::Null)
            .clone();
        let values = values
            .into_iter()
            .map(|value| Ok(cast::cast_value(value, &data_type, OverflowMode::RowError)?.expr));
        let mut values = values.collect::<Result<Vec<_>, UnsupportedReason>>()?;
        let else_value = values
            .drain(conditions.len()..)
            .next()
            .unwrap_or(Expr::null(get_physical_type_and_range(&data_type).0));
        Ok(TypedExpr::new(
            Expr::case(conditions.into_iter().zip(values), else_value),
            data_type,
        ))
    }
}
