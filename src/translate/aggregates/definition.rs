//! The columns of the aggregate table.

use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_cuda_kernels::ir::{Aggregate, AggregateExpr, Expr, Reduction};

use crate::plan_util::UnsupportedReason;
use crate::translate::expr::{ExprScope, TypedExpr};

/// Returns the reductions whose results form the state of a call.
pub(super) type Reduce = fn(&AggregateCall) -> Result<Vec<AggregateExpr>, UnsupportedReason>;

/// Computes a `T` from the state, which has one expression for each reduction, in order.
pub(super) type Finish<T = Expr> = fn(&AggregateCall, &[Expr]) -> Result<T, UnsupportedReason>;

/// Returns the [`SlidingForm`] of a call, or `None` to use `reduce` and `finish`.
pub(super) type TranslateSliding =
    fn(&AggregateFunctionExpr, &mut ExprScope) -> Option<SlidingForm>;

/// The reductions of a call over a sliding frame, and the computation of its final value.
pub(super) struct SlidingForm {
    pub reductions: Vec<AggregateExpr>,
    pub finish: fn(&[Expr]) -> Expr,
}

/// How one aggregate function is computed.
pub(super) struct AggregateDefinition {
    pub arguments: Arguments,
    pub distinct: Distinct,
    pub reduce: Reduce,
    /// Computes the final value. It is also called for a partial aggregate, to check the types.
    pub finish: Finish,
    pub partial_state: PartialState,
    /// An alternative for sliding frames, which support only counts and integer sums.
    pub translate_sliding: Option<TranslateSliding>,
}

impl AggregateDefinition {
    /// Defines a function of one argument that supports neither DISTINCT nor partial aggregation.
    pub const fn new(reduce: Reduce, finish: Finish) -> Self {
        Self {
            arguments: Arguments::Values(1),
            distinct: Distinct::Unsupported,
            reduce,
            finish,
            partial_state: PartialState::Unsupported,
            translate_sliding: None,
        }
    }
}

/// The arguments that a function accepts.
pub(super) enum Arguments {
    /// Exactly this number of arguments, of types that kernels can read.
    Values(usize),
    /// Any number of arguments of any type, of which only the validity is read. With DISTINCT, it
    /// is equivalent to `Values(1)`.
    Validity,
}

/// The effect of DISTINCT on a function.
#[derive(PartialEq, Eq)]
pub(super) enum Distinct {
    Unsupported,
    /// Duplicates do not change the result.
    Ignored,
    /// Each reduction, which must be a single-pass one, reads one row for each distinct value of
    /// the first argument.
    Deduplicated,
}

/// The state columns that DataFusion's final aggregate expects from a partial aggregate.
pub(super) enum PartialState {
    Unsupported,
    /// One column with the final value.
    FinalValue,
    /// One column for each entry of the function's `state_fields`.
    Columns(Finish<Vec<Expr>>),
}

/// The properties of the operator that evaluates an aggregate.
#[derive(Clone, Copy, Default)]
pub(in crate::translate) struct AggregateOptions {
    /// Whether the operator outputs DataFusion's state columns instead of final values.
    pub is_partial: bool,
    /// Whether float `min` and `max` start from the largest finite magnitude, as DataFusion's
    /// grouped accumulators do.
    pub has_finite_initial_extremes: bool,
    /// Whether it is a window whose frame can start after the first row of the partition.
    pub is_sliding: bool,
}

/// An aggregate function call with translated arguments.
pub(super) struct AggregateCall<'a> {
    pub function: &'a AggregateFunctionExpr,
    pub options: AggregateOptions,
    /// The FILTER clause, or `true`.
    pub filter: Expr,
    pub arguments: Vec<AggregateArgument>,
}

/// One argument of an [`AggregateCall`].
pub(super) struct AggregateArgument {
    /// NULL in the rows that the FILTER clause rejects.
    pub value: TypedExpr,
    /// The total order key of `value`. Calls with the same argument and FILTER clause share this
    /// node, so their order statistics share a sort.
    pub sort_key: Expr,
}

impl AggregateCall<'_> {
    pub fn get_first_argument(&self) -> &TypedExpr {
        &self.arguments[0].value
    }

    /// Returns the reason for a first argument of an unsupported type.
    pub fn create_type_reason(&self) -> UnsupportedReason {
        UnsupportedReason(format!(
            "the aggregate function {} is not supported for {}",
            self.function.fun().name(),
            self.get_first_argument().data_type
        ))
    }
}

/// Creates a single-pass `reduction` of `value`.
pub(super) fn create_reduction(reduction: Reduction, value: &Expr) -> AggregateExpr {
    AggregateExpr::SinglePass(Aggregate::new(reduction, value.clone()))
}
