//! Batches whose filters and columns are unevaluated expressions.

use super::sinks;
use crate::column::{
    Array, DeviceBatch, PrefixSum, allocate_bitmap, count_set_bits, list_set_bits,
};
use crate::error::Result;
use crate::ir::{Expr, Op};
use crate::lir::RowSelection;
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// The rows in `0..row_count` that satisfy `filters`, with an expression for each column.
#[derive(Debug, Clone)]
pub(super) struct LazyBatch {
    pub row_count: usize,
    pub filters: Vec<Expr>,
    pub columns: Vec<Expr>,
    /// For each entry of `filters`, `cost / (1 - selectivity)` if it is a join probe that may be
    /// reordered.
    filter_ranks: Vec<Option<f64>>,
    /// Set if the only filter is a bitmap whose set bits have been counted.
    selection_prefix_sum: Option<PrefixSum>,
}

impl LazyBatch {
    pub fn new(row_count: usize, columns: Vec<Expr>) -> Self {
        Self {
            row_count,
            filters: Vec::new(),
            filter_ranks: Vec::new(),
            columns,
            selection_prefix_sum: None,
        }
    }

    pub fn from_device_batch(device_batch: &DeviceBatch) -> Self {
        let row = Expr::row_index(device_batch.row_count);
        Self::new(
            device_batch.row_count,
            device_batch
                .columns
                .iter()
                .map(|column| column.load_at(&row))
                .collect(),
        )
    }

    pub fn new_empty(physical_types: &[PhysicalType]) -> Self {
        Self::new(0, physical_types.iter().copied().map(Expr::null).collect())
    }

    pub fn get_row_index(&self) -> Expr {
        Expr::row_index(self.row_count)
    }

    pub fn get_selection(&self) -> RowSelection<'_> {
        RowSelection {
            row_count: self.row_count,
            filters: &self.filters,
        }
    }

    pub fn with_columns(&self, columns: Vec<Expr>) -> Self {
        Self {
            row_count: self.row_count,
            filters: self.filters.clone(),
            filter_ranks: self.filter_ranks.clone(),
            columns,
            selection_prefix_sum: self.selection_prefix_sum.clone(),
        }
    }

    pub fn with_filter(&self, predicate: Expr) -> Self {
        self.insert_filter(predicate, None)
    }

    /// Like [`LazyBatch::with_filter`], for a join probe with the estimated `selectivity`. The
    /// filter is inserted before the probes of higher rank, which reorders the joins of a pipeline.
    pub fn with_probe_filter(&self, has_match: Expr, selectivity: f64) -> Self {
        let properties = has_match.properties();
        let cost = f64::from(1 + properties.gather_depth + 2 * u32::from(properties.is_expensive));
        let rank = (!properties.is_fallible).then(|| cost / (1.0 - selectivity).max(f64::EPSILON));
        self.insert_filter(has_match, rank)
    }

    fn insert_filter(&self, predicate: Expr, rank: Option<f64>) -> Self {
        let (mut batch, mut pending) = (self.clone(), vec![predicate]);
        while let Some(filter) = pending.pop() {
            if matches!(filter.op(), Op::And) {
                pending.extend(filter.args().iter().rev().cloned());
            } else if filter.is_never_true() {
                return Self::new(0, batch.columns);
            } else if !filter.is_boolean_literal(true) {
                let higher_rank_index = batch
                    .filter_ranks
                    .iter()
                    .position(|other_rank| rank.is_some() && *other_rank > rank);
                let position = higher_rank_index.unwrap_or(batch.filters.len());
                batch.filters.insert(position, filter);
                batch.filter_ranks.insert(position, rank);
                batch.selection_prefix_sum = None;
            }
        }
        batch
    }

    /// Returns a batch whose columns are `exprs`, bound to the columns of this batch.
    pub fn project_columns(&self, context: &ExecutionContext, exprs: &[Expr]) -> Result<Self> {
        let batch = self.clone().prepare_for_binding(context, exprs)?;
        Ok(batch.with_columns(batch.bind_exprs(context, exprs)?))
    }

    /// Returns `row_count` rows, each the row of this batch at index `source_row`. Ignores
    /// `filters`.
    pub fn take_rows(&self, row_count: usize, source_row: &Expr) -> Self {
        Self::new(
            row_count,
            Expr::substitute_row_index(&self.columns, source_row),
        )
    }

    /// Returns `row_count` consecutive rows from `start`. The batch must have no filters.
    pub fn slice_rows(&self, start: usize, row_count: usize) -> Self {
        self.take_rows(
            row_count,
            &(Expr::row_index(row_count) + Expr::from_usize(start)),
        )
    }

    /// Returns the rows at `row_indices`.
    pub fn take_indices(&self, row_indices: &Array) -> Self {
        self.take_rows(
            row_indices.row_count,
            &Expr::load(row_indices, &Expr::row_index(row_indices.row_count)),
        )
    }

    /// Sets the bit of `bitmap` at `position` for each selected row.
    pub fn set_bits(
        &self,
        context: &ExecutionContext,
        bitmap: &Array,
        position: &Expr,
    ) -> Result<()> {
        if self.row_count == 0 {
            Ok(())
        } else {
            sinks::set_bits(
                context,
                self.get_selection(),
                &bitmap.buffer,
                position,
                None,
            )
        }
    }

    /// Counts the selected rows. Evaluates `filters` once and replaces them with a bitmap.
    pub fn count_rows(&mut self, context: &ExecutionContext) -> Result<usize> {
        if self.selection_prefix_sum.is_none() && !self.filters.is_empty() {
            let selection_bitmap = allocate_bitmap(context, self.row_count)?;
            self.set_bits(context, &selection_bitmap, &self.get_row_index())?;
            let prefix_sum = count_set_bits(context, &selection_bitmap)?;
            if prefix_sum.total == 0 || prefix_sum.total == self.row_count {
                *self = Self::new(prefix_sum.total, std::mem::take(&mut self.columns));
            } else {
                self.filters = vec![Expr::load(&selection_bitmap, &self.get_row_index())];
                (self.filter_ranks, self.selection_prefix_sum) = (vec![None], Some(prefix_sum));
            }
        }
        Ok(self.get_max_row_count())
    }

    /// Returns an upper bound on the selected row count without launching a kernel.
    pub fn get_max_row_count(&self) -> usize {
        self.selection_prefix_sum
            .as_ref()
            .map_or(self.row_count, |prefix_sum| prefix_sum.total)
    }

    /// Returns the selected rows in order, with contiguous indices and no filters. Columns are read
    /// through a selection vector, not copied.
    pub fn compact_rows(mut self, context: &ExecutionContext) -> Result<Self> {
        self.count_rows(context)?;
        match &self.selection_prefix_sum {
            Some(prefix_sum) => {
                Ok(self.take_indices(&list_set_bits(context, prefix_sum, self.row_count)?))
            }
            None => Ok(self),
        }
    }
}
