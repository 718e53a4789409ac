//! Executes a join. The inputs run in the order that lets the keys of one filter the other.

mod build_side;
mod key_statistics;
mod probe;
mod runtime_filter;

use std::rc::Rc;
use std::sync::Arc;

use build_side::{BuildSideChoice, choose_build_side};
use probe::{JoinLayout, JoinProber};
use runtime_filter::RuntimeFilter;

use crate::error::Result;
use crate::exec::spill::{self, SpilledPartitions};
use crate::exec::{Executor, Input, LazyBatch, LazyBatches, flatten_result, yield_nothing};
use crate::ir::{Expr, Join, JoinSideRole, Op, Plan};
use crate::runtime::ExecutionContext;

const LEFT: usize = 0;
const RIGHT: usize = 1;
/// The range of the left keys is computed if the right input has at least this many times as many
/// rows.
const MIN_DYNAMIC_FILTER_SIZE_RATIO: usize = 256;

impl Join {
    /// Returns the sides whose rows appear in the output.
    pub(super) fn iter_output_sides(&self) -> impl Iterator<Item = usize> {
        [LEFT, RIGHT]
            .into_iter()
            .filter(|side| self.roles[*side] != JoinSideRole::Omitted)
    }
}

/// Returns `plan` with `predicate` pushed below its aggregate, or `None` unless `predicate` reads
/// only group keys.
fn push_below_aggregate(plan: &Plan, predicate: &Expr) -> Option<Plan> {
    let rewrite_predicate = |columns: &[Expr]| {
        Expr::substitute_inputs(std::slice::from_ref(predicate), columns)
            .pop()
            .filter(|rewritten| !rewritten.properties().is_fallible)
    };
    let push_into =
        |input: &Plan, predicate: &Expr| push_below_aggregate(input, predicate).map(Arc::new);
    Some(match plan {
        Plan::Filter(input, filter) => Plan::Filter(push_into(input, predicate)?, filter.clone()),
        Plan::CountRows(input, counter) => {
            Plan::CountRows(push_into(input, predicate)?, counter.clone())
        }
        Plan::Project(input, columns) => Plan::Project(
            push_into(input, &rewrite_predicate(columns)?)?,
            columns.clone(),
        ),
        Plan::Aggregate {
            input,
            keys,
            aggregates,
        } if !keys.is_empty() => {
            let mut reads_only_keys = true;
            Expr::visit_nodes([predicate], |expr| {
                reads_only_keys &=
                    !matches!(expr.op(), Op::Input { index, .. } if *index >= keys.len())
            });
            let input = Arc::new(Plan::Filter(
                input.clone(),
                reads_only_keys.then(|| rewrite_predicate(keys))??,
            ));
            Plan::Aggregate {
                input,
                keys: keys.clone(),
                aggregates: aggregates.clone(),
            }
        }
        _ => return None,
    })
}

/// Builds on the smaller side. If neither fits in device memory, hash-partitions both and joins
/// each pair of partitions.
fn join_sides<'a>(
    context: &'a ExecutionContext,
    join: Rc<Join>,
    sides: [Input<'a>; 2],
    estimated_row_counts: [usize; 2],
    depth: u32,
) -> Result<LazyBatches<'a>> {
    let can_partition = !join.keys[LEFT].is_empty() && depth < spill::MAX_PARTITION_DEPTH;
    let [left, right] =
        match choose_build_side(context, &join, sides, estimated_row_counts, can_partition)? {
            BuildSideChoice::Build {
                side,
                build,
                probe,
                probe_row_count,
            } => {
                return JoinProber::execute_join(
                    context,
                    JoinLayout::new(&join, side),
                    build,
                    probe_row_count,
                    || Ok(probe),
                );
            }
            BuildSideChoice::TooLarge(sides) => sides,
        };
    let spill_side = |side: usize, batches| {
        SpilledPartitions::try_from_batches(context, batches, depth, |batch| {
            batch.bind_exprs(context, &join.keys[side])
        })
    };
    let partitions = spill_side(LEFT, left)?
        .into_partitions(context)
        .zip(spill_side(RIGHT, right)?.into_partitions(context));
    let join_partition = move |((left_row_count, left), (right_row_count, right))| {
        let sides = [
            Input::new(left, &join.inputs[LEFT].get_output_types())?,
            Input::new(right, &join.inputs[RIGHT].get_output_types())?,
        ];
        join_sides(
            context,
            join.clone(),
            sides,
            [left_row_count, right_row_count],
            depth + 1,
        )
    };
    Ok(Box::new(
        partitions.map(join_partition).flat_map(flatten_result),
    ))
}

impl<'a> Executor<'a> {
    pub(super) fn execute_join(self, join: &Join) -> Result<LazyBatches<'a>> {
        let context = self.context;
        let streams_right = self.is_limited
            && join.right_may_be_unbounded
            && join.roles[RIGHT] != JoinSideRole::Omitted;
        if join.preserves_right_order || streams_right {
            let mut left = self.execute_input(&join.inputs[LEFT])?;
            self.publish_dynamic_filter(join, &mut left)?;
            let build = left.into_single_batch(context)?;
            return JoinProber::execute_join(
                context,
                JoinLayout::new(join, LEFT),
                build,
                self.estimate_row_count(&join.inputs[RIGHT]),
                || self.execute_with_yields(&join.inputs[RIGHT]),
            );
        }
        let mut sides = self.execute_inputs(join)?;
        if join.null_aware {
            let [left, right] = sides;
            let right = right.into_single_batch(context)?;
            let left = match key_statistics::count_nulls(
                context,
                &right,
                &right.bind_expr(context, &join.keys[RIGHT][0])?,
            )? {
                Some(0) => self.filter_null_keys(left, &join.keys[LEFT][0])?,
                Some(_) => return Ok(yield_nothing()),
                None => left,
            };
            sides = [left, Input::Single(right)];
        }

        let estimated_row_counts = join
            .inputs
            .each_ref()
            .map(|input| self.estimate_row_count(input));
        join_sides(
            context,
            Rc::new(join.clone()),
            sides,
            estimated_row_counts,
            0,
        )
    }

    /// Publishes the ranges of the left keys to the source of the right input, if they are likely
    /// to prune most of its rows.
    fn publish_dynamic_filter(self, join: &Join, left: &mut Input) -> Result<()> {
        let Some(listener) = &join.left_range_listener else {
            return Ok(());
        };
        let mut ranges = vec![None; join.keys[LEFT].len()];
        let max_left_row_count =
            self.estimate_row_count(&join.inputs[RIGHT]) / MIN_DYNAMIC_FILTER_SIZE_RATIO;
        if let Input::Single(batch) = left
            && batch.row_count <= max_left_row_count * MIN_DYNAMIC_FILTER_SIZE_RATIO
            && batch.count_rows(self.context)? <= max_left_row_count
        {
            let keys = batch.bind_exprs(self.context, &join.keys[LEFT])?;
            ranges = keys
                .iter()
                .map(|key| key_statistics::compute_value_range(self.context, batch, key))
                .collect::<Result<_>>()?;
        }
        listener.0(&ranges);
        Ok(())
    }

    /// Executes both inputs. If one is an aggregate whose unmatched groups the join drops, the
    /// other runs first, and a runtime filter of its keys is pushed below that aggregate.
    fn execute_inputs(self, join: &Join) -> Result<[Input<'a>; 2]> {
        let accepts_runtime_filter = |side: &usize| {
            let key_predicate = Expr::all(join.keys[*side].iter().map(Expr::is_null));
            matches!(
                join.roles[*side],
                JoinSideRole::Inner | JoinSideRole::Semi | JoinSideRole::Omitted
            ) && !join.null_aware
                && !join.keys[*side].is_empty()
                && push_below_aggregate(&join.inputs[*side], &key_predicate).is_some()
        };
        let filtered_side = [RIGHT, LEFT].into_iter().find(accepts_runtime_filter);
        let (first_side, second_side) = filtered_side.map_or((LEFT, RIGHT), |filtered_side| {
            (1 - filtered_side, filtered_side)
        });
        if first_side == RIGHT {
            self.publish_dynamic_filter(join, &mut Input::Chunked(yield_nothing()))?;
        }
        let mut first_input = self.execute_input(&join.inputs[first_side])?;
        if first_side == LEFT {
            self.publish_dynamic_filter(join, &mut first_input)?;
        }
        let mut filtered_plan = None;
        if let (Some(filtered_side), Input::Single(batch)) = (filtered_side, &mut first_input) {
            let row_count = self.estimate_row_count(&join.inputs[filtered_side]);
            if batch.count_rows(self.context)? < row_count / 4 {
                let keys = batch.bind_exprs(self.context, &join.keys[first_side])?;
                let filter = RuntimeFilter::try_new(
                    self.context,
                    batch,
                    &keys,
                    join.nulls_equal,
                    row_count,
                )?;
                filtered_plan = push_below_aggregate(
                    &join.inputs[filtered_side],
                    &filter.may_contain(&join.keys[filtered_side]),
                );
            }
        }
        let second_input =
            self.execute_input(filtered_plan.as_ref().unwrap_or(&join.inputs[second_side]))?;
        Ok(if first_side == LEFT {
            [first_input, second_input]
        } else {
            [second_input, first_input]
        })
    }

    fn filter_null_keys(self, input: Input<'a>, key: &Expr) -> Result<Input<'a>> {
        let has_key = !key.is_null();
        let filter_batch =
            move |batch: LazyBatch| Ok(batch.with_filter(batch.bind_expr(self.context, &has_key)?));
        Ok(match input {
            Input::Single(batch) => Input::Single(filter_batch(batch)?),
            Input::Chunked(batches) => {
                Input::Chunked(Box::new(batches.map(move |batch| filter_batch(batch?))))
            }
        })
    }
}
