//! Splits a pipeline's filters into prefilters and a body that ends in the sink.
//!
//! In a prefilter a thread takes eight consecutive rows, with vector loads and no branches. The
//! body takes the rows that pass, one for each thread, unless it is cheap enough to unroll too.

use super::builder::ProgramBuilder;
use super::{Block, Pipeline, Predicate};
use crate::error::Result;
use crate::ir::Expr;

/// Below this row count, unrolling does not repay its longer compile.
const MIN_UNROLLED_ROW_COUNT: usize = 4096;
/// The maximum number of expression nodes in the prefilters, and again in an unrolled body.
const MAX_UNROLLED_NODE_COUNT: u32 = 256;
/// The maximum number of prefilters that load from scattered addresses. Later filters see so few
/// rows that the body is cheaper.
const MAX_GATHERING_PREFILTER_COUNT: usize = 2;

/// The rows below `row_count` that pass every filter.
#[derive(Clone, Copy)]
pub(crate) struct RowSelection<'a> {
    pub row_count: usize,
    /// A fallible filter sees only the rows that pass all filters before it. The others run in any
    /// order.
    pub filters: &'a [Expr],
}

/// Deducts the nodes of `exprs` from `node_budget`, if they are cheap enough to unroll.
fn try_reserve_unrolling(exprs: &[&Expr], max_gather_count: u32, node_budget: &mut u32) -> bool {
    let node_count = exprs.iter().fold(0, |count, expr| {
        expr.properties().node_count.saturating_add(count)
    });
    let is_cheap = |expr: &&Expr| {
        !expr.properties().is_expensive && expr.properties().gather_depth <= max_gather_count
    };
    let fits = node_count <= *node_budget && exprs.iter().all(is_cheap);
    *node_budget -= if fits { node_count } else { 0 };
    fits
}

impl ProgramBuilder {
    /// A pipeline that runs `lower_sink` for each row of `selection`. A sink that may be unrolled
    /// passes the expressions that it reads as `sink_inputs`.
    pub(super) fn lower_pipeline(
        &mut self,
        selection: RowSelection,
        sink_inputs: Option<&[&Expr]>,
        lower_sink: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Pipeline> {
        let node_budget = if selection.row_count < MIN_UNROLLED_ROW_COUNT {
            0
        } else {
            MAX_UNROLLED_NODE_COUNT
        };
        let (mut filter_budget, mut sink_budget) = (node_budget, node_budget);
        // The first stage has all filters that gather nothing. Each other stage has one filter.
        let (mut stages, mut body_filters) = (vec![Vec::new()], Vec::new());
        for filter in selection.filters {
            let max_gather_count = u32::from(stages.len() <= MAX_GATHERING_PREFILTER_COUNT);
            if filter.properties().is_fallible
                || !try_reserve_unrolling(&[filter], max_gather_count, &mut filter_budget)
            {
                body_filters.push(filter);
            } else if filter.properties().gather_depth == 0 {
                stages[0].push(filter.clone());
            } else {
                stages.push(vec![filter.clone()]);
            }
        }
        let mut prefilters = Vec::new();
        for filters in stages.into_iter().filter(|filters| !filters.is_empty()) {
            let (body, result) =
                self.build_unrolled_block(|builder| builder.lower_condition(&Expr::all(filters)))?;
            prefilters.push(Predicate {
                candidate: None,
                body,
                result,
            });
        }

        let is_body_unrolled = body_filters.is_empty()
            && sink_inputs.is_some_and(|inputs| try_reserve_unrolling(inputs, 0, &mut sink_budget));
        let (body, ()) = if is_body_unrolled {
            self.build_unrolled_block(lower_sink)?
        } else {
            self.build_block(|builder| {
                for filter in body_filters {
                    let is_selected = builder.lower_condition(filter)?;
                    let is_dropped = builder.emit_not(is_selected)?;
                    builder.emit_skip_row(is_dropped);
                }
                lower_sink(builder)
            })?
        };
        Ok(Pipeline {
            row_count: selection.row_count,
            row_count_argument: self.add_count(selection.row_count),
            prefilters,
            body,
            is_body_unrolled,
        })
    }

    fn build_unrolled_block<T>(
        &mut self,
        emit_body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Block, T)> {
        self.vector_arrays = Some(Default::default());
        let result = self.build_block(emit_body);
        self.vector_arrays = None;
        result
    }
}
