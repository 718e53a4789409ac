//! Binds an operator's expressions to the columns of one batch, and selects the cheapest evaluation
//! strategy for each from the column statistics.

use std::collections::BTreeSet;
use std::slice;

use super::LazyBatch;
use super::dictionary::MIN_ROWS_PER_DISTINCT_VALUE;
use super::string_builder;
use crate::column::{Column, allocate_bitmap};
use crate::error::Result;
use crate::ir::function::{Function, Returns};
use crate::ir::{Comparison, Expr, Op, RowError, function};
use crate::lir::RowSelection;
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// Strings longer than this are matched in a separate pass if the mean length is much smaller.
const LONG_STRING_BYTE_COUNT: usize = 256;

impl LazyBatch {
    /// Selects the rows for which `predicate` is true.
    pub fn apply_filter(mut self, context: &ExecutionContext, predicate: &Expr) -> Result<Self> {
        // Strings are built only for the rows that satisfy the preceding conditions.
        let conditions = match predicate.op() {
            Op::And => predicate.args(),
            _ => slice::from_ref(predicate),
        };
        for conditions in conditions.chunk_by(|_, next| !next.properties().builds_string) {
            self = self.prepare_for_binding(context, conditions)?;
            self = self.with_filter(Expr::all(self.bind_exprs(context, conditions)?));
        }
        Ok(self)
    }

    /// Evaluates the filters if `exprs` build strings. That takes a separate pass, which would
    /// otherwise evaluate them a second time.
    pub fn prepare_for_binding(
        mut self,
        context: &ExecutionContext,
        exprs: &[Expr],
    ) -> Result<Self> {
        if self.row_count > 0 && exprs.iter().any(|expr| expr.properties().builds_string) {
            self.count_rows(context)?;
        }
        Ok(self)
    }

    pub fn bind_expr(&self, context: &ExecutionContext, expr: &Expr) -> Result<Expr> {
        Ok(self
            .bind_exprs(context, slice::from_ref(expr))?
            .swap_remove(0))
    }

    /// Binds `exprs` to the columns of this batch. The results are valid only for the selected
    /// rows.
    pub fn bind_exprs(&self, context: &ExecutionContext, exprs: &[Expr]) -> Result<Vec<Expr>> {
        let mut rewrite_input = |expr: &Expr| match expr.resolve_input(&self.columns) {
            Some(column) => Ok(Some(column)),
            None => self.evaluate_on_dictionary(context, expr),
        };
        let bound = Expr::rewrite_nodes(exprs, &mut rewrite_input, &mut |expr| match expr.op() {
            Op::LoadFromHost(array) => {
                Ok(Column::upload_array(context, array)?.load_at(&expr.args()[0]))
            }
            Op::RegexMatch(_) => self.match_long_strings_separately(context, expr),
            Op::Call(function) if matches!(function.returns, Returns::BuiltString) => {
                self.build_strings(context, function, expr.args())
            }
            Op::Case | Op::NullUnless | Op::IfNull
                if expr.physical_type() == PhysicalType::String =>
            {
                self.select_dictionary_codes(context, expr)
            }
            _ => Ok(expr),
        })?;
        let add_row_errors =
            |(bound, expr)| preserve_row_errors(bound, &self.find_skippable_fallible_columns(expr));
        Ok(bound.into_iter().zip(exprs).map(add_row_errors).collect())
    }

    /// Returns the fallible columns that a branch of `expr` may skip. Their row errors must be
    /// raised for every row, not only where the branch reads them.
    fn find_skippable_fallible_columns(&self, expr: &Expr) -> Vec<Expr> {
        let (mut has_branches, mut fallible_indices) = (false, BTreeSet::new());
        Expr::visit_nodes([expr], |node| match node.op() {
            Op::Input { index, .. } if self.columns[*index].properties().is_fallible => {
                fallible_indices.insert(*index);
            }
            op => has_branches |= matches!(op, Op::Case | Op::And | Op::Or),
        });
        let skippable_indices = fallible_indices.into_iter().filter(|_| has_branches);
        skippable_indices
            .map(|index| self.columns[index].clone())
            .collect()
    }

    /// Builds the strings eagerly, including for rows that a CASE or an AND will skip. A row error
    /// in `args` is therefore recorded, and raised only if that row's string is read.
    fn build_strings(
        &self,
        context: &ExecutionContext,
        function: &'static Function,
        args: &[Expr],
    ) -> Result<Expr> {
        if self.row_count == 0 {
            return Ok(Expr::null(PhysicalType::String));
        }
        let row_errors = string_builder::find_row_errors(context, self.get_selection(), args)?;
        let has_no_error = row_errors.iter().map(RowError::is_success_code);
        let filters: Vec<_> = has_no_error.chain(self.filters.iter().cloned()).collect();
        let selection = RowSelection {
            row_count: self.row_count,
            filters: &filters,
        };
        Ok(attach_row_error(
            row_errors,
            string_builder::build_strings(context, selection, function, args)?,
        ))
    }

    /// The longest string determines the run time of a warp. The few long strings are therefore
    /// matched first, in adjacent threads, and the pipeline only loads their results.
    fn match_long_strings_separately(
        &self,
        context: &ExecutionContext,
        match_expr: Expr,
    ) -> Result<Expr> {
        let string = &match_expr.args()[0];
        let Some((strings, position)) = string.as_string_reference() else {
            return Ok(match_expr);
        };
        let (max_length, mean_length) = (
            strings.range.hi as usize,
            strings.get_data_length() / strings.row_count,
        );
        if max_length <= LONG_STRING_BYTE_COUNT.max(8 * mean_length)
            || strings.row_count > MIN_ROWS_PER_DISTINCT_VALUE * self.row_count
        {
            return Ok(match_expr);
        }
        let threshold = Expr::from_usize(LONG_STRING_BYTE_COUNT.max(2 * mean_length));
        let is_long = |string: &Expr| {
            string
                .call_unary(&function::STRING_LENGTH)
                .compare(Comparison::Greater, &threshold)
        };

        let row = Expr::row_index(strings.row_count);
        let current_string = Expr::load(strings, &row);
        let is_match = Expr::new(match_expr.op().clone(), vec![current_string.clone()]);
        let long_strings = Self::new(strings.row_count, vec![row, is_match])
            .with_filter(is_long(&current_string))
            .compact_rows(context)?;
        let match_bitmap = allocate_bitmap(context, strings.row_count)?;
        long_strings
            .with_filter(long_strings.columns[1].clone())
            .set_bits(context, &match_bitmap, &long_strings.columns[0])?;
        Ok(is_long(string).if_else(Expr::load(&match_bitmap, position), match_expr.clone()))
    }
}

/// Returns `value`, raising the error whose code is in `row_errors` even if `value` is NULL.
pub(super) fn attach_row_error(row_errors: Option<Expr>, value: Expr) -> Expr {
    match row_errors {
        Some(error_code) => value.evaluate_after(&[error_code.raise_row_error()]),
        None => value,
    }
}

/// Like [`Expr::evaluate_after`], but a string reference remains an index into its array.
pub(super) fn preserve_row_errors(value: Expr, dependencies: &[Expr]) -> Expr {
    match value.as_string_reference() {
        _ if !dependencies
            .iter()
            .any(|dependency| dependency.properties().is_fallible) =>
        {
            value
        }
        Some((strings, position)) => Expr::load(strings, &position.evaluate_after(dependencies)),
        None => value.evaluate_after(dependencies),
    }
}
