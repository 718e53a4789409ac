//! The table of aggregate functions, which grouped aggregates and window aggregates share.

mod basic;
mod builder;
mod definition;
mod statistics;

use std::any::{Any, TypeId};
use std::sync::{Arc, LazyLock};

use datafusion::functions_aggregate::{
    average, bool_and_or, count, median, min_max, percentile_cont, stddev, sum, variance,
};
use datafusion::logical_expr::AggregateUDF;
use datafusion_cuda_kernels::ir::Reduction;

pub(super) use builder::AggregateBuilder;
pub(super) use definition::AggregateOptions;
use definition::{AggregateDefinition, Arguments, Distinct, PartialState};
use statistics::VarianceType;

/// One row for each supported function. The key is the type of the implementation, because a
/// user-defined function can have the name of a built-in one.
static AGGREGATES: LazyLock<Vec<(TypeId, AggregateDefinition)>> = LazyLock::new(|| {
    #[rustfmt::skip]
    let aggregates: [(Arc<AggregateUDF>, AggregateDefinition); _] = [
        (count::count_udaf(), AggregateDefinition {
            arguments: Arguments::Validity,
            distinct: Distinct::Deduplicated,
            partial_state: PartialState::FinalValue,
            ..AggregateDefinition::new(basic::reduce_count, |_, state| Ok(state[0].clone()))
        }),
        (sum::sum_udaf(), AggregateDefinition {
            distinct: Distinct::Deduplicated,
            partial_state: PartialState::FinalValue,
            ..AggregateDefinition::new(basic::reduce_sum, basic::finish_sum)
        }),
        (average::avg_udaf(), AggregateDefinition {
            distinct: Distinct::Deduplicated,
            partial_state: PartialState::Columns(basic::build_average_state),
            translate_sliding: Some(basic::translate_sliding_average),
            ..AggregateDefinition::new(basic::reduce_average, basic::finish_average)
        }),
        (min_max::min_udaf(), MINIMUM),
        (min_max::max_udaf(), MAXIMUM),
        (bool_and_or::bool_and_udaf(), MINIMUM),
        (bool_and_or::bool_or_udaf(), MAXIMUM),

        (variance::var_samp_udaf(), AggregateDefinition::new(
            statistics::reduce_variance,
            |_, state| Ok(statistics::finish_variance(state, VarianceType::Sample)),
        )),
        (variance::var_pop_udaf(), AggregateDefinition::new(
            statistics::reduce_variance,
            |_, state| Ok(statistics::finish_variance(state, VarianceType::Population)),
        )),
        (stddev::stddev_udaf(), AggregateDefinition::new(
            statistics::reduce_variance,
            |_, state| Ok(statistics::finish_stddev(state, VarianceType::Sample)),
        )),
        (stddev::stddev_pop_udaf(), AggregateDefinition::new(
            statistics::reduce_variance,
            |_, state| Ok(statistics::finish_stddev(state, VarianceType::Population)),
        )),
        (median::median_udaf(), AggregateDefinition::new(
            statistics::reduce_median,
            statistics::finish_median,
        )),
        (percentile_cont::percentile_cont_udaf(), AggregateDefinition {
            arguments: Arguments::Values(2),
            ..AggregateDefinition::new(statistics::reduce_percentile, statistics::finish_percentile)
        }),
    ];
    aggregates
        .into_iter()
        .map(|(function, definition)| (get_implementation_type(&function), definition))
        .collect()
});

const MINIMUM: AggregateDefinition = AggregateDefinition {
    distinct: Distinct::Ignored,
    partial_state: PartialState::FinalValue,
    ..AggregateDefinition::new(
        |call| Ok(basic::reduce_extreme(call, Reduction::Min)),
        |call, state| Ok(basic::finish_extreme(call, state, Reduction::Min)),
    )
};

const MAXIMUM: AggregateDefinition = AggregateDefinition {
    reduce: |call| Ok(basic::reduce_extreme(call, Reduction::Max)),
    finish: |call, state| Ok(basic::finish_extreme(call, state, Reduction::Max)),
    ..MINIMUM
};

fn get_implementation_type(function: &AggregateUDF) -> TypeId {
    (function.inner().as_ref() as &dyn Any).type_id()
}

fn find_definition(function: &AggregateUDF) -> Option<&'static AggregateDefinition> {
    let implementation = get_implementation_type(function);
    let row = AGGREGATES.iter().find(|(key, _)| *key == implementation);
    row.map(|(_, definition)| definition)
}
