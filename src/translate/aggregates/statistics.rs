//! Variance, standard deviation, median and percentiles, finished with DataFusion's arithmetic.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::Literal;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::function::{
    FLOAT_ABS, FLOAT_ADD, FLOAT_DIVIDE, FLOAT_MULTIPLY, FLOAT_RANK, FLOAT_SQRT, FLOAT_SUBTRACT,
    FLOAT_TO_INT, TO_F32, TO_F64,
};
use datafusion_cuda_kernels::ir::{AggregateExpr, Comparison, Expr, OverflowMode, Reduction};
use datafusion_cuda_kernels::types::{Arithmetic, PhysicalType, ValueRange};

use super::definition::{AggregateCall, create_reduction};
use crate::plan_util::{UnsupportedReason, unsupported};

/// The exclusive bound on the magnitude of a variance input. The squares of larger values may
/// overflow, and whether they do in DataFusion depends on the row order.
const MAX_VARIANCE_INPUT: f64 = 1e140;
/// DataFusion truncates an interpolation weight to a multiple of `1 / WEIGHT_STEPS`.
const WEIGHT_STEPS: f64 = 1e6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum VarianceType {
    Sample,
    Population,
}

/// The state is the count and the sum of squared deviations.
pub(super) fn reduce_variance(
    call: &AggregateCall,
) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let argument = &call.arguments[0];
    let (value, DataType::Float64) = (&argument.value.expr, &argument.value.data_type) else {
        return Err(call.create_type_reason());
    };
    let magnitude_key = value.call_unary(&FLOAT_ABS).call_unary(&FLOAT_RANK);
    let is_in_range = magnitude_key.compare(
        Comparison::Less,
        &Expr::f64(MAX_VARIANCE_INPUT).call_unary(&FLOAT_RANK),
    );
    Ok(vec![
        create_reduction(Reduction::Count, &argument.sort_key),
        AggregateExpr::SquaredDeviations(value.require_condition(&is_in_range)),
    ])
}

pub(super) fn finish_variance(state: &[Expr], variance_type: VarianceType) -> Expr {
    let (count, squared_deviations) = (state[0].clone(), state[1].clone());
    let divisor = count - Expr::int(variance_type == VarianceType::Sample);
    Expr::call(
        &FLOAT_DIVIDE,
        [squared_deviations, divisor.call_unary(&TO_F64)],
    )
    .null_unless(&is_positive(&divisor))
}

pub(super) fn finish_stddev(state: &[Expr], variance_type: VarianceType) -> Expr {
    finish_variance(state, variance_type).call_unary(&FLOAT_SQRT)
}

pub(super) fn reduce_median(call: &AggregateCall) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let (DataType::Float32 | DataType::Float64 | DataType::Decimal128(..)) =
        call.get_first_argument().data_type
    else {
        return Err(call.create_type_reason());
    };
    let positions = [1, 0].map(|offset| (create_count_input() - Expr::int(offset)) / Expr::int(2));
    Ok(reduce_order_statistics(call, positions))
}

pub(super) fn finish_median(
    call: &AggregateCall,
    state: &[Expr],
) -> Result<Expr, UnsupportedReason> {
    let [count, low, high] = decode_order_statistics(call, state);
    let is_odd = is_positive(&(count % Expr::int(2)));
    Ok(is_odd.if_else(low.clone(), compute_midpoint(low, high)))
}

pub(super) fn reduce_percentile(
    call: &AggregateCall,
) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let (DataType::Float32 | DataType::Float64) = call.get_first_argument().data_type else {
        return Err(call.create_type_reason());
    };
    let (position, _) = locate_percentile(get_percentile(call)?, &create_count_input());
    Ok(reduce_order_statistics(
        call,
        [position.clone(), position + Expr::int(1)],
    ))
}

pub(super) fn finish_percentile(
    call: &AggregateCall,
    state: &[Expr],
) -> Result<Expr, UnsupportedReason> {
    let [count, low, high] = decode_order_statistics(call, state);
    let (_, fraction) = locate_percentile(get_percentile(call)?, &count);
    let is_between = is_positive(&fraction.call_unary(&FLOAT_RANK));
    Ok(is_between.if_else(interpolate_linearly(&low, &high, fraction), low))
}

/// The state is the count and the sort keys at the two `positions` in ascending order.
fn reduce_order_statistics(call: &AggregateCall, positions: [Expr; 2]) -> Vec<AggregateExpr> {
    let sort_key = &call.arguments[0].sort_key;
    let [low, high] = positions.map(|position| AggregateExpr::OrderStatistic {
        value: sort_key.clone(),
        position,
    });
    vec![create_reduction(Reduction::Count, sort_key), low, high]
}

/// Returns the count and the two values from the `state` of [`reduce_order_statistics`].
fn decode_order_statistics(call: &AggregateCall, state: &[Expr]) -> [Expr; 3] {
    let decode_value = |index: usize| call.get_first_argument().decode_key(state[index].clone());
    [state[0].clone(), decode_value(1), decode_value(2)]
}

/// Returns the percentile argument of `call`, adjusted for ascending order.
fn get_percentile(call: &AggregateCall) -> Result<f64, UnsupportedReason> {
    let argument = &call.function.expressions()[1];
    let Some(&ScalarValue::Float64(Some(percentile @ 0.0..=1.0))) =
        argument.downcast_ref().map(Literal::value)
    else {
        unsupported!(
            "the percentile of percentile_cont must be a Float64 literal from 0 to 1, but is \
             {argument}"
        );
    };
    let is_descending = call
        .function
        .order_bys()
        .first()
        .is_some_and(|key| key.options.descending);
    Ok(if is_descending {
        1.0 - percentile
    } else {
        percentile
    })
}

fn is_positive(integer: &Expr) -> Expr {
    integer.compare(Comparison::Greater, &Expr::int(0))
}

/// Returns the only input column of a position expression: the group's count of values.
fn create_count_input() -> Expr {
    Expr::input(0, PhysicalType::Int, ValueRange::from_unsigned_bits(31))
}

/// Returns the integer and fractional parts of the position of `percentile` among `count` values.
fn locate_percentile(percentile: f64, count: &Expr) -> (Expr, Expr) {
    let last_position = (count.clone() - Expr::int(1)).call_unary(&TO_F64);
    let exact_position = Expr::call(&FLOAT_MULTIPLY, [Expr::f64(percentile), last_position]);
    let position = truncate_to_i32(&exact_position);
    let fraction = Expr::call(
        &FLOAT_SUBTRACT,
        [exact_position, position.call_unary(&TO_F64)],
    );
    (position, fraction)
}

fn truncate_to_i32(float: &Expr) -> Expr {
    float
        .call_unary(&FLOAT_TO_INT)
        .restrict_to_range(ValueRange::I32, OverflowMode::Wrap)
}

fn compute_midpoint(low: Expr, high: Expr) -> Expr {
    let two = match low.physical_type() {
        PhysicalType::F32 => Expr::f32(2.0),
        PhysicalType::F64 => Expr::f64(2.0),
        _ => return low.checked_arithmetic(Arithmetic::Add, &high) / Expr::int(2),
    };
    Expr::call(&FLOAT_DIVIDE, [Expr::call(&FLOAT_ADD, [low, high]), two])
}

fn interpolate_linearly(low: &Expr, high: &Expr, fraction: Expr) -> Expr {
    let step_count = truncate_to_i32(&Expr::call(
        &FLOAT_MULTIPLY,
        [fraction, Expr::f64(WEIGHT_STEPS)],
    ));
    let weight = Expr::call(
        &FLOAT_DIVIDE,
        [step_count.call_unary(&TO_F64), Expr::f64(WEIGHT_STEPS)],
    );
    let [start, end] = [low, high].map(|bound| bound.call_unary(&TO_F64));
    let difference = Expr::call(&FLOAT_SUBTRACT, [end, start.clone()]);
    let result = Expr::call(
        &FLOAT_ADD,
        [start, Expr::call(&FLOAT_MULTIPLY, [difference, weight])],
    );
    if low.physical_type() == PhysicalType::F32 {
        result.call_unary(&TO_F32)
    } else {
        result
    }
}
