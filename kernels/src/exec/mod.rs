//! Plan execution.
//!
//! An operator maps [`LazyBatch`]es to lazy batches, usually by extending their expressions. A
//! kernel is launched only when rows must be materialized or counted, and it fuses all pending
//! expressions.

mod aggregate;
mod bind;
mod dictionary;
mod encode;
mod host_function;
mod join;
mod key_table;
mod keys;
mod lazy_batch;
mod materialize;
mod sinks;
mod sort;
mod spill;
mod string_builder;
mod window;

use std::collections::VecDeque;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aggregate::multi_pass::execute_multi_pass_aggregate;
use lazy_batch::LazyBatch;
use materialize::BatchCollector;

use crate::column::DeviceBatch;
use crate::error::{Error, Result};
use crate::ir::{Expr, Plan};
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// The input of a [`Plan::SourceScan`].
pub trait Source {
    /// Returns an estimate of the total row count.
    fn estimate_row_count(&self) -> usize;

    /// Returns the next chunk, which is never empty, or `None` on every call after the last chunk.
    /// May block.
    fn read_next_chunk(&self) -> Result<Option<DeviceBatch>>;
}

/// Executes `plan` and returns an iterator over the chunks of its result. Every call of `next` may
/// block.
///
/// Filters, projections, limits and order-preserving joins pull an input chunk only when an output
/// chunk is requested. If `may_split` is set, a result chunk that exceeds device memory is split
/// into smaller ones.
pub fn execute_plan<'a>(
    context: &'a ExecutionContext,
    plan: &Plan,
    sources: &'a [&'a dyn Source],
    may_split: bool,
) -> Result<impl Iterator<Item = Result<DeviceBatch>> + use<'a>> {
    let batches = Executor {
        context,
        sources,
        is_limited: false,
    }
    .execute_operator(plan)?;
    let device_batches = batches.flat_map(move |batch| {
        let mut pending = vec![batch.and_then(|batch| batch.compact_rows(context))];
        iter::from_fn(move || {
            loop {
                let batch = match pending.pop()? {
                    Ok(batch) => batch,
                    Err(error) => return Some(Err(error)),
                };
                match batch.clone().into_device_batch(context) {
                    Err(Error::OutOfMemory { .. })
                        if may_split && batch.row_count > spill::MIN_PARTITION_ROWS =>
                    {
                        let half_row_count = batch.row_count / 2;
                        pending.extend(
                            [
                                batch.slice_rows(half_row_count, batch.row_count - half_row_count),
                                batch.slice_rows(0, half_row_count),
                            ]
                            .map(Ok),
                        );
                    }
                    device_batch => return Some(device_batch),
                }
            }
        })
    });
    Ok(device_batches
        .filter(|device_batch| !matches!(device_batch, Ok(DeviceBatch { row_count: 0, .. }))))
}

type LazyBatches<'a> = Box<dyn Iterator<Item = Result<LazyBatch>> + 'a>;

/// Returns an iterator over `batch` alone.
fn yield_batch<'a>(batch: LazyBatch) -> LazyBatches<'a> {
    Box::new(iter::once(Ok(batch)))
}

fn yield_nothing<'a>() -> LazyBatches<'a> {
    Box::new(iter::empty())
}

/// Returns the iterator in `batches`, or one that yields only its error.
fn flatten_result(batches: Result<LazyBatches<'_>>) -> LazyBatches<'_> {
    batches.unwrap_or_else(|error| Box::new(iter::once(Err(error))))
}

/// Returns one projection of `batch` for each entry of `projections`. Evaluates the filters only
/// once.
fn expand_batch<'a>(
    context: &ExecutionContext,
    mut batch: LazyBatch,
    projections: &[Vec<Expr>],
) -> Result<LazyBatches<'a>> {
    batch.count_rows(context)?;
    let projected_batches = projections
        .iter()
        .map(|projection| batch.project_columns(context, projection));
    Ok(Box::new(projected_batches.collect::<Vec<_>>().into_iter()))
}

/// An operator's input, read ahead far enough to determine whether it is a single batch.
enum Input<'a> {
    Single(LazyBatch),
    Chunked(LazyBatches<'a>),
}

impl<'a> Input<'a> {
    fn new(mut batches: LazyBatches<'a>, physical_types: &[PhysicalType]) -> Result<Self> {
        let Some(first) = batches.next().transpose()? else {
            return Ok(Self::Single(LazyBatch::new_empty(physical_types)));
        };
        Ok(match batches.next().transpose()? {
            Some(second) => {
                Self::Chunked(Box::new([Ok(first), Ok(second)].into_iter().chain(batches)))
            }
            None => Self::Single(first),
        })
    }

    fn into_batches(self) -> LazyBatches<'a> {
        match self {
            Self::Single(batch) if batch.row_count == 0 => yield_nothing(),
            Self::Single(batch) => yield_batch(batch),
            Self::Chunked(batches) => batches,
        }
    }

    /// Concatenates all rows into one batch.
    fn into_single_batch(self, context: &ExecutionContext) -> Result<LazyBatch> {
        match self {
            Self::Single(batch) => Ok(batch),
            Self::Chunked(mut batches) => {
                let mut collector = BatchCollector::default();
                batches.try_for_each(|batch| collector.push_batch(context, batch?))?;
                collector.take_batch(context)
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Executor<'a> {
    context: &'a ExecutionContext,
    sources: &'a [&'a dyn Source],
    /// Whether a limit consumes these rows incrementally, and so may finish before the last one.
    is_limited: bool,
}

impl<'a> Executor<'a> {
    /// Returns the output batches of `plan`, omitting those whose `row_count` is 0.
    fn execute_operator(self, plan: &Plan) -> Result<LazyBatches<'a>> {
        let batches = Self {
            is_limited: false,
            ..self
        }
        .execute_with_yields(plan)?;
        Ok(Box::new(batches.filter(|batch| {
            !matches!(batch, Ok(LazyBatch { row_count: 0, .. }))
        })))
    }

    /// Like [`Executor::execute_operator`], but an input chunk without output rows yields a batch
    /// with no rows or columns, so that a union can switch to another input.
    fn execute_with_yields(self, plan: &Plan) -> Result<LazyBatches<'a>> {
        let context = self.context;
        let batches: LazyBatches = match plan {
            Plan::Scan {
                source_index: source,
                ..
            } => {
                let source = self.sources[*source];
                Box::new(
                    iter::from_fn(|| source.read_next_chunk().transpose())
                        .map(|device_batch| Ok(LazyBatch::from_device_batch(&device_batch?))),
                )
            }
            Plan::Filter(input, predicate) => {
                let predicate = predicate.clone();
                self.map_batches(input, move |batch| batch.apply_filter(context, &predicate))?
            }
            Plan::Project(input, columns) => {
                let columns = columns.clone();
                self.map_batches(input, move |batch| batch.project_columns(context, &columns))?
            }
            Plan::Expand(input, projections) => {
                let projections = projections.clone();
                Box::new(
                    self.execute_with_yields(input)?
                        .flat_map(move |batch| match batch {
                            Ok(batch) if batch.row_count == 0 => yield_batch(batch),
                            batch => flatten_result(
                                batch.and_then(|batch| expand_batch(context, batch, &projections)),
                            ),
                        }),
                )
            }
            Plan::HostCall(input, arguments, function) => {
                let (arguments, function) = (arguments.clone(), function.clone());
                self.map_batches(input, move |batch| {
                    host_function::append_host_column(context, batch, &arguments, &*function)
                })?
            }
            Plan::Window(window) => yield_batch(window::execute_window(
                context,
                self.execute_to_single_batch(&window.input)?,
                window,
            )?),
            Plan::MultiPassAggregate {
                input,
                key_count,
                aggregates,
            } => yield_batch(execute_multi_pass_aggregate(
                context,
                self.execute_to_single_batch(input)?,
                *key_count,
                aggregates,
            )?),
            Plan::Join(join) => self.execute_join(join)?,
            Plan::Aggregate {
                input,
                keys,
                aggregates,
            } => {
                aggregate::execute_aggregate(context, self.execute_input(input)?, keys, aggregates)?
            }
            Plan::Sort { input, keys, fetch } => yield_batch(sort::execute_sort(
                context,
                self.execute_input(input)?,
                keys,
                *fetch,
            )?),
            Plan::Limit { input, skip, fetch } => {
                let is_limited = self.is_limited || fetch.is_some();
                Self { is_limited, ..self }.execute_limit(
                    input,
                    *skip,
                    fetch.unwrap_or(usize::MAX),
                )?
            }
            Plan::Union(inputs) => self.execute_union(inputs),
            Plan::CountRows(input, counter) => {
                let counter = counter.clone();
                self.map_batches(input, move |batch| {
                    // Count a clone and restore `kernel_time`, so that profiling changes neither
                    // the execution nor its metrics.
                    let kernel_time = context.stats.kernel_time.load(Relaxed);
                    counter.fetch_add(batch.clone().count_rows(context)?, Relaxed);
                    context.stats.kernel_time.store(kernel_time, Relaxed);
                    Ok(batch)
                })?
            }
        };
        Ok(Box::new(batches.map(move |batch| match batch? {
            LazyBatch { row_count: 0, .. } => Ok(LazyBatch::new_empty(&[])),
            batch => batch.materialize_if_too_complex(context),
        })))
    }

    fn map_batches(
        self,
        input: &Plan,
        transform: impl Fn(LazyBatch) -> Result<LazyBatch> + 'a,
    ) -> Result<LazyBatches<'a>> {
        Ok(Box::new(self.execute_with_yields(input)?.map(
            move |batch| match batch? {
                batch if batch.row_count == 0 => Ok(batch),
                batch => transform(batch),
            },
        )))
    }

    fn execute_input(self, plan: &Plan) -> Result<Input<'a>> {
        Input::new(self.execute_operator(plan)?, &plan.get_output_types())
    }

    fn execute_to_single_batch(self, plan: &Plan) -> Result<LazyBatch> {
        self.execute_input(plan)?.into_single_batch(self.context)
    }

    fn execute_limit(
        self,
        input: &Plan,
        mut skip: usize,
        mut remaining_row_count: usize,
    ) -> Result<LazyBatches<'a>> {
        let mut batches = if remaining_row_count == 0 {
            yield_nothing()
        } else {
            self.execute_with_yields(input)?
        };
        let mut apply_limit = move |batch: LazyBatch, remaining_row_count: &mut usize| {
            let batch = batch.compact_rows(self.context)?;
            let start = skip.min(batch.row_count);
            let row_count = (batch.row_count - start).min(*remaining_row_count);
            (skip, *remaining_row_count) = (skip - start, *remaining_row_count - row_count);
            Ok(if row_count == batch.row_count {
                batch
            } else {
                batch.slice_rows(start, row_count)
            })
        };
        Ok(Box::new(iter::from_fn(move || {
            if remaining_row_count == 0 {
                None
            } else {
                Some(
                    batches
                        .next()?
                        .and_then(|batch| apply_limit(batch, &mut remaining_row_count)),
                )
            }
        })))
    }

    /// Executes `inputs` sequentially, so that only one holds memory. Under a limit they are polled
    /// round-robin, because one may be unbounded while another has the required rows.
    fn execute_union(self, inputs: &[Arc<Plan>]) -> LazyBatches<'a> {
        let execute_lazily = |input: &Arc<Plan>| {
            iter::once(input.clone())
                .flat_map(move |input| flatten_result(self.execute_with_yields(&input)))
        };
        let mut pending_inputs: VecDeque<_> = inputs.iter().map(execute_lazily).collect();
        Box::new(iter::from_fn(move || {
            loop {
                let Some(batch) = pending_inputs.front_mut()?.next() else {
                    pending_inputs.pop_front();
                    continue;
                };
                pending_inputs.rotate_left(self.is_limited.into());
                return Some(batch);
            }
        }))
    }

    /// Estimates an upper bound on the output row count of `plan` without executing it.
    fn estimate_row_count(self, plan: &Plan) -> usize {
        match plan {
            Plan::Scan {
                source_index: source,
                ..
            } => self.sources[*source].estimate_row_count(),
            Plan::Join(join) => join
                .iter_output_sides()
                .map(|side| self.estimate_row_count(&join.inputs[side]))
                .max()
                .unwrap_or(0),
            Plan::Aggregate { keys, .. } if keys.is_empty() => 1,
            Plan::MultiPassAggregate { key_count: 0, .. } => 1,
            Plan::Window(window) => self.estimate_row_count(&window.input),
            Plan::Expand(input, projections) => self
                .estimate_row_count(input)
                .saturating_mul(projections.len()),
            Plan::Sort { input, fetch, .. } | Plan::Limit { input, fetch, .. } => self
                .estimate_row_count(input)
                .min(fetch.unwrap_or(usize::MAX)),
            Plan::Union(inputs) => inputs.iter().fold(0, |row_count, input| {
                self.estimate_row_count(input).saturating_add(row_count)
            }),
            Plan::Filter(input, _)
            | Plan::Project(input, _)
            | Plan::CountRows(input, _)
            | Plan::HostCall(input, ..)
            | Plan::MultiPassAggregate { input, .. }
            | Plan::Aggregate { input, .. } => self.estimate_row_count(input),
        }
    }
}
