//! Translates an operator's expressions, extracting unsupported subexpressions for the CPU.
//!
//! An extracted subexpression becomes an additional input column, computed for every row. A
//! subexpression that DataFusion evaluates conditionally is therefore extracted together with its
//! condition.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, Column, InListExpr};
use datafusion::physical_expr::{PhysicalSortExpr, ScalarFunctionExpr};
use datafusion_cuda_kernels::ir::{Expr, SortKey};

use super::cpu_function::CpuFunction;
use super::{ExprTranslator, TypedExpr, build_input_columns, get_physical_type_and_range};
use crate::plan_util::{PhysicalExprRef, PlanRef, UnsupportedReason};

/// The maximum depth of the search for the smallest unsupported subexpression. Each level
/// translates its whole subtree again.
const MAX_EXTRACTION_DEPTH: usize = 16;
/// The maximum character count of an expression in a message.
const MAX_DISPLAY_CHARACTERS: usize = 120;

/// A subexpression that a GPU operator evaluates on the CPU, as `gpu_explain` shows it.
#[derive(Clone)]
pub(crate) struct CpuExpr {
    pub expr: String,
    pub reason: UnsupportedReason,
}

/// A column that the CPU computes by applying `function` to `arguments`.
#[derive(Clone)]
pub(in crate::translate) struct CpuColumn {
    expr: PhysicalExprRef,
    pub function: Arc<CpuFunction>,
    pub arguments: Vec<Expr>,
    pub description: CpuExpr,
}

/// The columns that the expressions of one operator can reference.
pub(in crate::translate) struct ExprScope<'a> {
    translator: &'a mut ExprTranslator,
    schema: SchemaRef,
    /// The input columns, followed by one for each entry of `cpu_columns`.
    columns: Vec<TypedExpr>,
    cpu_columns: Vec<CpuColumn>,
    /// The number of `cpu_columns` that [`Self::take_pending_cpu_columns`] has returned.
    taken_count: usize,
    /// False while translating an expression that DataFusion does not evaluate for every input row.
    pub may_use_cpu: bool,
}

impl<'a> ExprScope<'a> {
    pub fn new(translator: &'a mut ExprTranslator, input: &PlanRef) -> Self {
        let schema = input.schema();
        Self {
            translator,
            columns: build_input_columns(&schema, 0),
            schema,
            cpu_columns: Vec::new(),
            taken_count: 0,
            may_use_cpu: true,
        }
    }

    /// Returns the input columns, excluding CPU columns.
    pub fn get_input_columns(&self) -> Vec<Expr> {
        let input = &self.columns[..self.schema.fields().len()];
        input.iter().map(|column| column.expr.clone()).collect()
    }

    pub fn uses_cpu(&self) -> bool {
        !self.cpu_columns.is_empty()
    }

    pub fn translate_boolean(&mut self, expr: &PhysicalExprRef) -> Result<Expr, UnsupportedReason> {
        self.translate_with_extraction(expr, ExprTranslator::translate_boolean)
    }

    pub fn translate_predicate(
        &mut self,
        expr: &PhysicalExprRef,
    ) -> Result<Expr, UnsupportedReason> {
        self.translate_with_extraction(expr, ExprTranslator::translate_predicate)
    }

    pub fn translate_value(
        &mut self,
        expr: &PhysicalExprRef,
    ) -> Result<TypedExpr, UnsupportedReason> {
        self.translate_with_extraction(expr, ExprTranslator::translate_value)
    }

    pub fn translate_pass_through(
        &mut self,
        expr: &PhysicalExprRef,
    ) -> Result<TypedExpr, UnsupportedReason> {
        self.translate_with_extraction(expr, ExprTranslator::translate_pass_through)
    }

    pub fn translate_sort_keys(
        &mut self,
        ordering: &[PhysicalSortExpr],
    ) -> Result<Vec<SortKey>, UnsupportedReason> {
        let keys = ordering.iter().map(|key| {
            Ok(SortKey {
                value: self.translate_value(&key.expr)?.to_total_order_key(),
                descending: key.options.descending,
                nulls_first: key.options.nulls_first,
            })
        });
        keys.collect()
    }

    fn translate_with_extraction<T>(
        &mut self,
        expr: &PhysicalExprRef,
        translate_expr: fn(
            &mut ExprTranslator,
            &PhysicalExprRef,
            &[TypedExpr],
        ) -> Result<T, UnsupportedReason>,
    ) -> Result<T, UnsupportedReason> {
        match translate_expr(self.translator, expr, &self.columns) {
            Err(reason) if self.may_use_cpu => {
                let rewritten = self
                    .extract_unsupported(expr, MAX_EXTRACTION_DEPTH)
                    .ok_or(reason)?;
                translate_expr(self.translator, &rewritten, &self.columns)
            }
            translated => translated,
        }
    }

    fn find_unsupported_reason(&self, expr: &PhysicalExprRef) -> Option<UnsupportedReason> {
        ExprTranslator::default()
            .translate_pass_through(expr, &self.columns)
            .err()
    }

    /// Returns `expr` with each unsupported subexpression replaced by a CPU column.
    fn extract_unsupported(
        &mut self,
        expr: &PhysicalExprRef,
        remaining_depth: usize,
    ) -> Option<PhysicalExprRef> {
        let Some(reason) = self.find_unsupported_reason(expr) else {
            return Some(expr.clone());
        };
        let (cpu_column_count, column_count) = (self.cpu_columns.len(), self.columns.len());
        if remaining_depth > 0 && !is_conditional(expr) {
            let children = expr
                .children()
                .into_iter()
                .map(|child| self.extract_unsupported(child, remaining_depth - 1));
            let rewritten = children
                .collect::<Option<_>>()
                .and_then(|children| expr.clone().with_new_children(children).ok());
            if let Some(rewritten) =
                rewritten.filter(|rewritten| self.find_unsupported_reason(rewritten).is_none())
            {
                return Some(rewritten);
            }
        }
        self.cpu_columns.truncate(cpu_column_count);
        self.columns.truncate(column_count);
        self.add_cpu_column(expr, reason)
    }

    /// Returns a reference to the CPU column for `expr`, adding the column if it does not exist.
    fn add_cpu_column(
        &mut self,
        expr: &PhysicalExprRef,
        reason: UnsupportedReason,
    ) -> Option<PhysicalExprRef> {
        let existing_index = self
            .cpu_columns
            .iter()
            .position(|column| column.expr.eq(expr));
        let index = self.schema.fields().len() + existing_index.unwrap_or(self.cpu_columns.len());
        if existing_index.is_none() {
            let function = Arc::new(CpuFunction::try_from_expr(expr, &self.schema)?);
            let (physical_type, range) = get_physical_type_and_range(&function.result_type);
            self.columns.push(TypedExpr::new(
                Expr::input(index, physical_type, range),
                function.result_type.clone(),
            ));
            let arguments = function
                .column_indices
                .iter()
                .map(|index| self.columns[*index].expr.clone())
                .collect();
            self.cpu_columns.push(CpuColumn {
                expr: expr.clone(),
                function,
                arguments,
                description: CpuExpr {
                    expr: format_truncated(expr),
                    reason,
                },
            });
        }
        Some(Arc::new(Column::new(&format_truncated(expr), index)))
    }

    /// Returns the CPU columns that were added since the previous call.
    pub fn take_pending_cpu_columns(&mut self) -> Vec<CpuColumn> {
        let pending = self.cpu_columns[self.taken_count..].to_vec();
        self.taken_count = self.cpu_columns.len();
        pending
    }
}

/// Formats `expr`, truncated to [`MAX_DISPLAY_CHARACTERS`].
fn format_truncated(expr: &PhysicalExprRef) -> String {
    let string = expr.to_string();
    match string.char_indices().nth(MAX_DISPLAY_CHARACTERS) {
        Some((end, _)) => format!("{}...", &string[..end]),
        None => string,
    }
}

/// Whether DataFusion may evaluate a child of `expr` for only a subset of the rows.
fn is_conditional(expr: &PhysicalExprRef) -> bool {
    let is_logical = |binary: &BinaryExpr| matches!(binary.op(), Operator::And | Operator::Or);
    expr.is::<CaseExpr>()
        || expr
            .downcast_ref::<InListExpr>()
            .is_some_and(|list| list.list().iter().any(|item| !item.children().is_empty()))
        || expr.downcast_ref().is_some_and(is_logical)
        || expr
            .downcast_ref::<ScalarFunctionExpr>()
            .is_some_and(|call| call.fun().short_circuits())
}
