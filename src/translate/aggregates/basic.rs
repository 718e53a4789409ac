//! The single-pass aggregates: count, sum, average, minimum and maximum.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion_cuda_kernels::ir::{
    AggregateExpr, Comparison, Expr, OverflowMode, Reduction, function,
};
use datafusion_cuda_kernels::types::{Arithmetic, PhysicalType, ValueRange};

use super::definition::{AggregateCall, SlidingForm, create_reduction};
use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::expr::cast::divide_as_floats;
use crate::translate::expr::{ExprScope, TypedExpr, get_decimal_range, get_power_of_ten};

/// The minimum decimal precision for which DataFusion's `avg` sums in 256 bits.
const MIN_WIDE_SUM_PRECISION: u8 = 26;

/// Counts the rows in which no argument is NULL.
pub(super) fn reduce_count(call: &AggregateCall) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let counted = match &call.arguments[..] {
        [argument] => argument.value.expr.clone(),
        arguments => {
            let validities = arguments
                .iter()
                .map(|argument| !argument.value.expr.is_null());
            let conditions = [call.filter.clone()].into_iter().chain(validities);
            Expr::boolean(true).null_unless(&Expr::all(conditions))
        }
    };
    Ok(vec![create_reduction(Reduction::Count, &counted)])
}

pub(super) fn reduce_sum(call: &AggregateCall) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let value = &call.get_first_argument().expr;
    match value.physical_type() {
        PhysicalType::Int | PhysicalType::F64 => Ok(vec![create_reduction(Reduction::Sum, value)]),
        _ => Err(call.create_type_reason()),
    }
}

pub(super) fn finish_sum(call: &AggregateCall, state: &[Expr]) -> Result<Expr, UnsupportedReason> {
    let result_type = call.function.field().data_type().clone();
    Ok(TypedExpr::new(state[0].clone(), result_type)
        .wrap_to_type()
        .expr)
}

/// `reduction` is `Min` or `Max`.
pub(super) fn reduce_extreme(call: &AggregateCall, reduction: Reduction) -> Vec<AggregateExpr> {
    vec![create_reduction(
        reduction,
        &call.get_first_argument().to_total_order_key(),
    )]
}

/// Decodes the result of [`reduce_extreme`]. With `has_finite_initial_extremes`, an infinity that
/// cannot replace DataFusion's initial value becomes that value.
pub(super) fn finish_extreme(call: &AggregateCall, state: &[Expr], reduction: Reduction) -> Expr {
    let (argument, key) = (call.get_first_argument(), &state[0]);
    let extreme = argument.decode_key(key.clone());
    let (infinity, max_finite) = match argument.expr.physical_type() {
        _ if !call.options.has_finite_initial_extremes => return extreme,
        PhysicalType::F32 => (Expr::f32(f32::INFINITY), Expr::f32(f32::MAX)),
        PhysicalType::F64 => (Expr::f64(f64::INFINITY), Expr::f64(f64::MAX)),
        _ => return extreme,
    };
    let apply_sign = |magnitude: Expr| match reduction {
        Reduction::Max => magnitude.call_unary(&function::FLOAT_NEGATE),
        _ => magnitude,
    };
    let infinity_key = apply_sign(infinity).call_unary(&function::FLOAT_RANK);
    key.compare(Comparison::Equal, &infinity_key)
        .if_else(apply_sign(max_finite), extreme)
}

/// The state is the count and the sum.
pub(super) fn reduce_average(
    call: &AggregateCall,
) -> Result<Vec<AggregateExpr>, UnsupportedReason> {
    let argument = call.get_first_argument();
    let value = match argument.data_type {
        // The 128-bit sum cannot overflow for values within 88 bits.
        DataType::Decimal128(MIN_WIDE_SUM_PRECISION.., _) => argument
            .expr
            .restrict_to_range(ValueRange::from_signed_bits(88), OverflowMode::RowError),
        _ => argument.expr.clone(),
    };
    Ok([Reduction::Count, Reduction::Sum]
        .map(|reduction| create_reduction(reduction, &value))
        .into())
}

pub(super) fn finish_average(
    call: &AggregateCall,
    state: &[Expr],
) -> Result<Expr, UnsupportedReason> {
    let (count, sum) = (&state[0], &state[1]);
    Ok(
        match (
            &call.get_first_argument().data_type,
            call.function.field().data_type(),
        ) {
            (DataType::Float64, _) => Expr::call(
                &function::FLOAT_DIVIDE,
                [sum.clone(), count.call_unary(&function::TO_F64)],
            ),
            (DataType::Decimal128(_, scale), DataType::Decimal128(precision, result_scale)) => sum
                .checked_arithmetic(
                    Arithmetic::Multiply,
                    &Expr::int(get_power_of_ten(result_scale - scale)?),
                )
                .checked_arithmetic(Arithmetic::Divide, count)
                .restrict_to_range(get_decimal_range(*precision)?, OverflowMode::RowError),
            _ => return Err(call.create_type_reason()),
        },
    )
}

pub(super) fn build_average_state(
    call: &AggregateCall,
    state: &[Expr],
) -> Result<Vec<Expr>, UnsupportedReason> {
    let data_type = &call.get_first_argument().data_type;
    if let DataType::Decimal128(MIN_WIDE_SUM_PRECISION.., _) = data_type {
        unsupported!(
            "avg of {data_type} is not supported in an AggregateExec with mode=Partial: its \
             state has the type Decimal256"
        );
    }
    // DataFusion divides by any count that is not NULL, so the count of an empty group is NULL.
    let (count, sum) = (&state[0], &state[1]);
    Ok(vec![count.null_unless(&!sum.is_null()), sum.clone()])
}

/// Computes `avg(CAST(integer AS DOUBLE))` from an integer sum. DataFusion's sliding float sum adds
/// and subtracts, so it accumulates rounding errors; for values within 33 bits it has none in
/// frames of fewer than 2^21 rows.
pub(super) fn translate_sliding_average(
    function: &AggregateFunctionExpr,
    scope: &mut ExprScope,
) -> Option<SlidingForm> {
    let arguments = function.expressions();
    let cast = arguments.first()?.downcast_ref::<CastExpr>()?;
    let value = scope.translate_value(cast.expr()).ok()?;
    if function.is_distinct()
        || !value.data_type.is_integer()
        || *cast.cast_type() != DataType::Float64
    {
        return None;
    }
    let value = value
        .expr
        .restrict_to_range(ValueRange::from_signed_bits(33), OverflowMode::RowError);
    Some(SlidingForm {
        reductions: [Reduction::Sum, Reduction::Count]
            .map(|reduction| create_reduction(reduction, &value))
            .into(),
        finish: |state| divide_as_floats(&state[0], &state[1]),
    })
}
