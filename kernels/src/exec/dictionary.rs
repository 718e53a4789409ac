//! Evaluates expressions once per distinct value of low-cardinality strings, and represents the
//! results as dictionaries.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};

use super::LazyBatch;
use super::bind::attach_row_error;
use super::encode::build_string_dictionary;
use super::keys::KeyPacker;
use super::materialize::{StringStorage, materialize_exprs};
use super::string_builder;
use crate::column::{Array, Column, Packing};
use crate::error::Result;
use crate::ir::{Comparison, Expr, InputDependency, Op, OverflowMode, RowError};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// The minimum ratio of rows to distinct strings at which evaluation per distinct value is faster.
pub(super) const MIN_ROWS_PER_DISTINCT_VALUE: usize = 4;

impl LazyBatch {
    fn is_low_cardinality(&self, entry_count: usize) -> bool {
        entry_count <= self.get_max_row_count() / MIN_ROWS_PER_DISTINCT_VALUE
    }

    /// Returns the indices of the columns that `expr` reads, if it is a candidate for evaluation on
    /// every combination of their values.
    fn find_enumerable_columns(&self, expr: &Expr) -> Vec<usize> {
        match expr.properties().input_dependency {
            _ if expr.physical_type() == PhysicalType::String
                && expr.properties().builds_string =>
            {
                let (mut columns, mut reads_row) = (Vec::new(), false);
                Expr::visit_nodes([expr], |node| match node.op() {
                    Op::Input { index, .. } if !columns.contains(index) => columns.push(*index),
                    op => reads_row |= matches!(op, Op::RowIndex(_)),
                });
                if reads_row { Vec::new() } else { columns }
            }
            InputDependency::One(index)
                if expr.properties().is_expensive
                    && self.columns[index].physical_type() == PhysicalType::String =>
            {
                vec![index]
            }
            _ => Vec::new(),
        }
    }

    /// If `expr` depends only on low-cardinality columns, evaluates it for each combination of
    /// their values, including NULL, and returns a lookup into the results.
    pub(super) fn evaluate_on_dictionary(
        &self,
        context: &ExecutionContext,
        expr: &Expr,
    ) -> Result<Option<Expr>> {
        let column_indices = self.find_enumerable_columns(expr);
        let get_code = |&index: &usize| {
            let column = &self.columns[index];
            column
                .as_string_reference()
                .map_or(column, |(_, position)| position)
                .clone()
        };
        let codes: Vec<_> = column_indices.iter().map(get_code).collect();
        let is_profitable = |packer: &KeyPacker| {
            !column_indices.is_empty() && self.is_low_cardinality(packer.domain_size)
        };
        let Some(packer) = KeyPacker::try_from_keys(&codes, true).filter(is_profitable) else {
            return Ok(None);
        };
        let (row_count, mut columns) = (packer.domain_size, self.columns.clone());
        for (&index, code) in column_indices
            .iter()
            .zip(packer.unpack_keys(&Expr::row_index(row_count)))
        {
            columns[index] = match self.columns[index].as_string_reference() {
                Some((strings, _)) => load_entry(strings, &code),
                None if self.columns[index].physical_type() == PhysicalType::Bool => {
                    code.equals(&Expr::int(1))
                }
                None => code,
            };
        }
        let domain_batch = Self::new(row_count, columns);
        let mut results = domain_batch.bind_expr(context, expr)?;

        // `expr` may raise a row error for a value that occurs in no selected row.
        let row_errors = string_builder::find_row_errors(
            context,
            domain_batch.get_selection(),
            &[results.clone()],
        )?;
        if let Some(code) = &row_errors {
            results =
                RowError::is_success_code(code).if_else(results, Expr::null(expr.physical_type()));
        }
        let position = packer.pack_keys(&codes);
        let row_errors =
            row_errors.map(|code| Expr::substitute_row_index(&[code], &position).swap_remove(0));
        let result = build_lookup_table(context, row_count, results, &position)?;
        Ok(Some(attach_row_error(row_errors, result)))
    }

    /// Rewrites a `conditional` over literals and low-cardinality strings into a conditional over
    /// indices into one dictionary.
    pub(super) fn select_dictionary_codes(
        &self,
        context: &ExecutionContext,
        conditional: Expr,
    ) -> Result<Expr> {
        let args = conditional.args();
        let is_value = |index: usize| {
            matches!(conditional.op(), Op::IfNull) || index % 2 == 1 || index + 1 == args.len()
        };
        let (mut arrays, mut literals) = (Vec::<&Array>::new(), Vec::<&str>::new());
        let is_same_array = |left: &Array, right: &Array| {
            left.address() == right.address() && left.row_count == right.row_count
        };
        for (_, value) in args
            .iter()
            .enumerate()
            .filter(|(index, _)| is_value(*index))
        {
            match (value.op(), value.as_string_reference()) {
                (Op::Null(_), _) => {}
                (Op::StringLiteral(string), _) if literals.contains(&&**string) => {}
                (Op::StringLiteral(string), _) => literals.push(string),
                (_, Some((array, _)))
                    if arrays.iter().any(|existing| is_same_array(existing, array)) => {}
                (_, Some((array, _))) => arrays.push(array),
                _ => return Ok(conditional.clone()),
            }
        }
        let count_entries =
            |arrays: &[&Array]| arrays.iter().map(|array| array.row_count).sum::<usize>();
        let row_count = literals.len() + count_entries(&arrays);
        let is_one_array = literals.is_empty() && arrays.len() == 1;
        if row_count == 0 || !is_one_array && !self.is_low_cardinality(row_count) {
            return Ok(conditional.clone());
        }

        // The dictionary contains the literals, followed by the entries of each array.
        let to_dictionary_index =
            |(index, arg): (usize, &Expr)| match (arg.op(), arg.as_string_reference()) {
                _ if !is_value(index) => arg.clone(),
                (Op::StringLiteral(string), _) => Expr::from_usize(
                    literals
                        .iter()
                        .take_while(|existing| **existing != &**string)
                        .count(),
                ),
                (_, Some((array, position))) => {
                    let array_index = arrays
                        .iter()
                        .take_while(|existing| !is_same_array(existing, array))
                        .count();
                    position.clone()
                        + Expr::from_usize(literals.len() + count_entries(&arrays[..array_index]))
                }
                _ => Expr::null(PhysicalType::Int),
            };
        let position = Expr::new(
            conditional.op().clone(),
            args.iter().enumerate().map(to_dictionary_index).collect(),
        );

        let mut dictionaries: Vec<Array> = arrays.into_iter().cloned().collect();
        if !literals.is_empty() {
            let literals: ArrayRef = Arc::new(StringArray::from(literals));
            dictionaries.insert(
                0,
                Column::upload_array(context, &literals)?
                    .values
                    .with_distinct_values(),
            );
        }
        if let [dictionary] = &dictionaries[..] {
            return Ok(Expr::load(dictionary, &position));
        }
        let (row, mut start) = (Expr::row_index(row_count), 0);
        let branches = dictionaries.iter().map(|dictionary| {
            let string = load_entry(dictionary, &(row.clone() - Expr::from_usize(start)));
            start += dictionary.row_count;
            (
                row.compare(Comparison::Less, &Expr::from_usize(start)),
                string,
            )
        });
        let concatenated_entries = Expr::case(branches, Expr::null(PhysicalType::String));
        build_lookup_table(context, row_count, concatenated_entries, &position)
    }
}

/// Loads the string at `position`, or NULL if `position` is out of bounds.
fn load_entry(strings: &Array, position: &Expr) -> Expr {
    Expr::load(
        strings,
        &position.restrict_to_range(
            ValueRange::from_index_count(strings.row_count),
            OverflowMode::Null,
        ),
    )
}

/// Materializes `value` for `row_count` rows and loads it at `position`. Equal strings get equal
/// codes.
fn build_lookup_table(
    context: &ExecutionContext,
    row_count: usize,
    value: Expr,
    position: &Expr,
) -> Result<Expr> {
    let store_and_load = |value| {
        Ok(materialize_exprs(
            context,
            row_count,
            &[value],
            StringStorage::Copied,
            Packing::Narrow,
        )?[0]
            .load_at(position))
    };
    if value.physical_type() != PhysicalType::String {
        return store_and_load(value);
    }
    Ok(
        match build_string_dictionary(
            context,
            &LazyBatch::new(row_count, vec![value]).materialize_columns(context)?,
        )? {
            Some((dictionary, codes)) => Expr::load(&dictionary, &store_and_load(codes)?),
            None => Expr::null(PhysicalType::String),
        },
    )
}
