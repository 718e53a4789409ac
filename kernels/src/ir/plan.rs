//! Relational operators.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::{AggregateExpr, Expr, Join, Window, WindowFunction};
use crate::column::{Column, DeviceBatch};
use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// A tree of operators. Expressions read the columns of their operator's input.
///
/// Keys, sort values and the arguments of `Min` and `Max` must not be floats: pass their ranks.
#[derive(Debug, Clone)]
pub enum Plan {
    /// The chunks of one of the sources passed to [`crate::execute_plan`].
    Scan {
        /// The index of the source.
        source_index: usize,
        /// The physical types of the source's columns.
        physical_types: Vec<PhysicalType>,
    },
    /// The rows for which the predicate is true. Preserves order.
    Filter(Arc<Plan>, Expr),
    /// One output column per expression.
    Project(Arc<Plan>, Vec<Expr>),
    /// Applies each projection list to every input row. Does not preserve order.
    Expand(Arc<Plan>, Vec<Vec<Expr>>),
    /// Appends a column that the host function computes from the arguments. Preserves order.
    HostCall(Arc<Plan>, Vec<Expr>, Arc<dyn HostFunction>),
    /// Window functions.
    Window(Box<Window>),
    /// A join.
    Join(Box<Join>),
    /// One row per distinct key: `keys`, then `aggregates`. Exactly one row if `keys` is empty.
    Aggregate {
        /// The rows to group.
        input: Arc<Plan>,
        /// The group keys. NULL keys form a group.
        keys: Vec<Expr>,
        /// The aggregates to evaluate for each group.
        aggregates: Vec<Aggregate>,
    },
    /// Like [`Plan::Aggregate`], but materializes its input. See [`Plan::new_aggregate`].
    MultiPassAggregate {
        /// The rows to group.
        input: Arc<Plan>,
        /// The number of leading input columns that are group keys.
        key_count: usize,
        /// The aggregates to evaluate for each group.
        aggregates: Vec<AggregateExpr>,
    },
    /// A stable sort.
    Sort {
        /// The rows to sort.
        input: Arc<Plan>,
        /// The sort keys, most significant first.
        keys: Vec<SortKey>,
        /// The maximum number of output rows.
        fetch: Option<usize>,
    },
    /// A contiguous range of the input rows.
    Limit {
        /// The input. Reading stops once `skip + fetch` rows are consumed.
        input: Arc<Plan>,
        /// The number of leading rows to discard.
        skip: usize,
        /// The maximum number of output rows.
        fetch: Option<usize>,
    },
    /// The rows of one or more inputs. Does not preserve order.
    Union(Vec<Arc<Plan>>),
    /// Adds the input's row count to the counter. Costs an extra pass, so it is for profiling.
    CountRows(Arc<Plan>, Arc<AtomicUsize>),
}

/// A deterministic function that has no kernel and is evaluated on the host.
pub trait HostFunction: Debug + Send + Sync {
    /// Returns the physical type of the result.
    fn physical_type(&self) -> PhysicalType;

    /// Returns one result per row of `arguments`, which is non-empty and can be downloaded.
    fn call(&self, context: &ExecutionContext, arguments: &DeviceBatch) -> Result<Column>;
}

/// A reduction operator. NULLs are ignored. All but `Count` return NULL if there are no values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    /// The number of values.
    Count,
    /// The sum of 64-bit floats, or of integers, wrapping at 128 bits.
    Sum,
    /// The minimum.
    Min,
    /// The maximum.
    Max,
}

/// A single-pass aggregate. To exclude a row from it, make `value` NULL for that row.
#[derive(Debug, Clone)]
pub struct Aggregate {
    /// The reduction operator.
    pub reduction: Reduction,
    /// The argument.
    pub value: Expr,
    /// If set, only one row per distinct value of this key is aggregated in each group.
    pub distinct: Option<Expr>,
}

impl Aggregate {
    /// Creates an aggregate without DISTINCT.
    pub fn new(reduction: Reduction, value: Expr) -> Self {
        Self {
            reduction,
            value,
            distinct: None,
        }
    }

    /// Returns the physical type of the result.
    pub fn physical_type(&self) -> PhysicalType {
        if self.reduction == Reduction::Count {
            PhysicalType::Int
        } else {
            self.value.physical_type()
        }
    }
}

/// One key of a sort order.
#[derive(Debug, Clone)]
pub struct SortKey {
    /// The expression to sort by.
    pub value: Expr,
    /// Whether greater values come first.
    pub descending: bool,
    /// Whether NULLs come first.
    pub nulls_first: bool,
}

impl SortKey {
    pub(crate) fn new_ascending(value: Expr) -> Self {
        Self {
            value,
            descending: false,
            nulls_first: false,
        }
    }
}

impl Plan {
    /// Whether execution may terminate before a source is exhausted.
    pub fn has_limit(&self) -> bool {
        match self {
            Self::Scan { .. } => false,
            Self::Limit { input, fetch, .. } => {
                fetch.is_some() && !input.is_blocking() || input.has_limit()
            }
            Self::Join(join) => join.inputs.iter().any(|input| input.has_limit()),
            Self::Union(inputs) => inputs.iter().any(|input| input.has_limit()),
            Self::Window(window) => window.input.has_limit(),
            Self::Aggregate { input, .. }
            | Self::MultiPassAggregate { input, .. }
            | Self::Sort { input, .. }
            | Self::Filter(input, _)
            | Self::Project(input, _)
            | Self::Expand(input, _)
            | Self::HostCall(input, ..)
            | Self::CountRows(input, _) => input.has_limit(),
        }
    }

    /// Whether the plan finishes reading its sources before it emits its first row.
    pub fn is_blocking(&self) -> bool {
        match self {
            Self::Scan { .. } | Self::Join(_) | Self::Union(_) => false,
            Self::Aggregate { .. }
            | Self::MultiPassAggregate { .. }
            | Self::Window(_)
            | Self::Sort { .. } => true,
            Self::Limit { input, .. }
            | Self::Filter(input, _)
            | Self::Project(input, _)
            | Self::Expand(input, _)
            | Self::HostCall(input, ..)
            | Self::CountRows(input, _) => input.is_blocking(),
        }
    }

    /// Returns the physical types of the output columns.
    pub fn get_output_types(&self) -> Vec<PhysicalType> {
        match self {
            Self::Scan { physical_types, .. } => physical_types.clone(),
            Self::Project(_, columns) => columns.iter().map(Expr::physical_type).collect(),
            Self::Join(join) => join.output.iter().map(Expr::physical_type).collect(),
            Self::Aggregate {
                keys, aggregates, ..
            } => keys
                .iter()
                .map(Expr::physical_type)
                .chain(aggregates.iter().map(Aggregate::physical_type))
                .collect(),
            Self::MultiPassAggregate {
                input,
                key_count,
                aggregates,
            } => {
                let key_types = input.get_output_types().into_iter().take(*key_count);
                key_types
                    .chain(aggregates.iter().map(AggregateExpr::physical_type))
                    .collect()
            }
            Self::Expand(_, projections) => {
                projections[0].iter().map(Expr::physical_type).collect()
            }
            Self::HostCall(input, _, function) => {
                [input.get_output_types(), vec![function.physical_type()]].concat()
            }
            Self::Window(window) => {
                let result_types = window.functions.iter().map(WindowFunction::physical_type);
                window
                    .input
                    .get_output_types()
                    .into_iter()
                    .chain(result_types)
                    .collect()
            }
            Self::Union(inputs) => inputs[0].get_output_types(),
            Self::Filter(input, _)
            | Self::Sort { input, .. }
            | Self::Limit { input, .. }
            | Self::CountRows(input, _) => input.get_output_types(),
        }
    }
}
