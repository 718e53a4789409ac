//! Logic, comparisons, arithmetic and bit operations.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_expr::split_conjunction;
use datafusion_cuda_kernels::ir::{Comparison, Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::{Arithmetic, PhysicalType};

use super::{ExprTranslator, TypedExpr, TypedExprResult, get_power_of_ten};
use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};

impl ExprTranslator {
    pub(super) fn translate_binary(
        &mut self,
        binary: &BinaryExpr,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        use Operator as O;
        let (left, op, right) = (binary.left(), *binary.op(), binary.right());
        match op {
            O::And | O::Or => return self.translate_logical_chain(binary, input),
            O::LikeMatch | O::ILikeMatch | O::NotLikeMatch | O::NotILikeMatch => {
                let matches = self.translate_like(
                    left,
                    right,
                    matches!(op, O::ILikeMatch | O::NotILikeMatch),
                    input,
                )?;
                return Ok(matches.negate_if(matches!(op, O::NotLikeMatch | O::NotILikeMatch)));
            }
            O::RegexMatch | O::RegexIMatch | O::RegexNotMatch | O::RegexNotIMatch => {
                let matches = self.translate_regex_match(
                    left,
                    right,
                    matches!(op, O::RegexIMatch | O::RegexNotIMatch).then_some("i"),
                    input,
                )?;
                return Ok(matches.negate_if(matches!(op, O::RegexNotMatch | O::RegexNotIMatch)));
            }
            O::StringConcat => {
                let (left_value, right_value) = (
                    self.translate_value(left, input)?,
                    self.translate_value(right, input)?,
                );
                if left_value.data_type != right_value.data_type
                    || !left_value.data_type.is_string()
                {
                    unsupported!(
                        "the operator || is not supported for {} and {}",
                        left_value.data_type,
                        right_value.data_type
                    );
                }
                return Ok(TypedExpr::new(
                    concat_strings([left_value.expr, right_value.expr]),
                    left_value.data_type,
                ));
            }
            O::Plus | O::Minus => {
                let sign = if op == O::Plus { 1 } else { -1 };
                if let Some(sum) = self.add_interval(left, sign, right, input)? {
                    return Ok(sum);
                } else if op == O::Plus
                    && let Some(sum) = self.add_interval(right, sign, left, input)?
                {
                    return Ok(sum);
                }
            }
            _ => {}
        }

        let (left_value, right_value) = (
            self.translate_value(left, input)?,
            self.translate_value(right, input)?,
        );
        let build_comparison = |comparison| {
            left_value.check_comparable(&right_value)?;
            Ok(TypedExpr::from_boolean(
                left_value
                    .to_comparison_key()
                    .compare(comparison, &right_value.to_comparison_key()),
            ))
        };
        // `BinaryExpr` has no getter for `fail_on_overflow`.
        let is_checked = || binary.clone().with_fail_on_overflow(false) != *binary;
        let get_overflow_mode = || {
            if is_checked() {
                OverflowMode::RowError
            } else {
                OverflowMode::Wrap
            }
        };
        match op {
            O::Eq => build_comparison(Comparison::Equal),
            O::NotEq => build_comparison(Comparison::NotEqual),
            O::Lt => build_comparison(Comparison::Less),
            O::LtEq => build_comparison(Comparison::LessOrEqual),
            O::Gt => build_comparison(Comparison::Greater),
            O::GtEq => build_comparison(Comparison::GreaterOrEqual),
            O::IsDistinctFrom | O::IsNotDistinctFrom => {
                left_value.check_comparable(&right_value)?;
                Ok(TypedExpr::from_boolean(
                    left_value
                        .to_comparison_key()
                        .is_not_distinct_from(&right_value.to_comparison_key()),
                )
                .negate_if(op == O::IsDistinctFrom))
            }
            _ => {
                let (arithmetic, overflow) = match op {
                    O::Plus => (Arithmetic::Add, get_overflow_mode()),
                    O::Minus => (Arithmetic::Subtract, get_overflow_mode()),
                    O::Multiply => (Arithmetic::Multiply, get_overflow_mode()),
                    O::Divide => (Arithmetic::Divide, OverflowMode::RowError),
                    O::Modulo => (Arithmetic::Remainder, OverflowMode::RowError),
                    _ => return translate_bitwise(op, left_value, right_value),
                };
                translate_arithmetic(op, arithmetic, left_value, right_value, overflow)
            }
        }
    }

    /// Translates a chain of ANDs, or of ORs, iteratively, so that its length needs no stack.
    fn translate_logical_chain(
        &mut self,
        chain: &BinaryExpr,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        let (mut pending, mut operands) = (vec![chain.right(), chain.left()], Vec::new());
        while let Some(expr) = pending.pop() {
            match expr
                .downcast_ref::<BinaryExpr>()
                .filter(|nested| nested.op() == chain.op())
            {
                Some(nested) => pending.extend([nested.right(), nested.left()]),
                None => operands.push(self.translate_boolean(expr, input)?),
            }
        }
        let combine_operands = if *chain.op() == Operator::And {
            Expr::all
        } else {
            Expr::any
        };
        // Whether DataFusion short-circuits a failing operand depends on the batch, so a row error
        // in any operand causes a runtime fallback.
        Ok(TypedExpr::from_boolean(
            combine_operands(operands.clone())
                .merge_regex_matches()
                .evaluate_after(&operands[1..]),
        ))
    }

    /// Translates a filter `predicate`, for which NULL is equivalent to false. A row that one
    /// conjunct rejects raises no row error in a later conjunct.
    pub fn translate_predicate(
        &mut self,
        predicate: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Expr, UnsupportedReason> {
        let conjuncts = split_conjunction(predicate)
            .into_iter()
            .map(|conjunct| self.translate_boolean(conjunct, input));
        Ok(Expr::all(conjuncts.collect::<Result<Vec<_>, _>>()?).merge_regex_matches())
    }
}

fn translate_arithmetic(
    operator: Operator,
    op: Arithmetic,
    left_value: TypedExpr,
    right_value: TypedExpr,
    overflow: OverflowMode,
) -> TypedExprResult {
    use DataType::{Date32, Decimal128, Duration, Int64, Timestamp};
    let get_result_type = || {
        BinaryTypeCoercer::new(&left_value.data_type, &operator, &right_value.data_type)
            .get_result_type()
    };
    let is_additive = matches!(op, Arithmetic::Add | Arithmetic::Subtract);
    Ok(match (&left_value.data_type, &right_value.data_type) {
        (left, right) if left == right && left.is_integer() => TypedExpr::new(
            left_value.expr.wrapping_arithmetic(op, &right_value.expr),
            left_value.data_type,
        )
        .fit_to_type(overflow),
        (left, right) if left == right && left.is_floating() => {
            let function = match op {
                Arithmetic::Add => &function::FLOAT_ADD,
                Arithmetic::Subtract => &function::FLOAT_SUBTRACT,
                Arithmetic::Multiply => &function::FLOAT_MULTIPLY,
                Arithmetic::Divide => &function::FLOAT_DIVIDE,
                Arithmetic::Remainder => &function::FLOAT_REMAINDER,
            };
            TypedExpr::new(
                Expr::call(function, [left_value.expr, right_value.expr]),
                left_value.data_type,
            )
        }
        (&Decimal128(_, left), &Decimal128(_, right)) => {
            let data_type @ Decimal128(_, scale) = get_result_type()? else {
                unsupported!(
                    "{} {operator} {} is not supported: its result type is not Decimal128",
                    left_value.data_type,
                    right_value.data_type
                )
            };
            let (left_exponent, right_exponent) = match op {
                Arithmetic::Multiply => (0, 0),
                Arithmetic::Divide => {
                    ((scale - left + right).max(0), (left - scale - right).max(0))
                }
                _ => (scale - left, scale - right),
            };
            TypedExpr::new(
                rescale_decimal(left_value.expr, left_exponent)?
                    .checked_arithmetic(op, &rescale_decimal(right_value.expr, right_exponent)?),
                data_type,
            )
        }
        (Date32, Date32) if op == Arithmetic::Subtract => {
            TypedExpr::new(left_value.expr - right_value.expr, Int64)
        }
        (Timestamp(left, _), Timestamp(right, _))
            if left == right && op == Arithmetic::Subtract =>
        {
            TypedExpr::new(left_value.expr - right_value.expr, Duration(*left))
                .fit_to_type(OverflowMode::RowError)
        }
        (Timestamp(left, _) | Duration(left), Duration(right)) if left == right && is_additive => {
            TypedExpr::new(
                left_value.expr.wrapping_arithmetic(op, &right_value.expr),
                left_value.data_type,
            )
            .fit_to_type(OverflowMode::RowError)
        }
        (left, right) => {
            unsupported!("the operator {operator} is not supported for {left} and {right}")
        }
    })
}

fn rescale_decimal(value: Expr, exponent: i8) -> Result<Expr, UnsupportedReason> {
    Ok(if exponent == 0 {
        value
    } else {
        value.checked_arithmetic(
            Arithmetic::Multiply,
            &Expr::int(get_power_of_ten(exponent)?),
        )
    })
}

fn translate_bitwise(
    op: Operator,
    left_value: TypedExpr,
    right_value: TypedExpr,
) -> TypedExprResult {
    let function = match op {
        _ if left_value.data_type != right_value.data_type
            || !left_value.data_type.is_integer() =>
        {
            unsupported!(
                "the operator {op} is not supported for {} and {}",
                left_value.data_type,
                right_value.data_type
            )
        }
        Operator::BitwiseAnd => &function::BIT_AND,
        Operator::BitwiseOr => &function::BIT_OR,
        Operator::BitwiseXor => &function::BIT_XOR,
        Operator::BitwiseShiftLeft => &function::SHIFT_LEFT,
        Operator::BitwiseShiftRight => &function::SHIFT_RIGHT,
        _ => unsupported!("the operator {op} is not supported"),
    };
    let operand = if matches!(op, Operator::BitwiseShiftLeft | Operator::BitwiseShiftRight) {
        let bit_count = 8 * left_value.data_type.primitive_width().unwrap_or(8) as i64;
        Expr::call(
            &function::BIT_AND,
            [right_value.expr, Expr::int(bit_count - 1)],
        )
    } else {
        right_value.expr
    };
    Ok(TypedExpr::new(
        Expr::call(function, [left_value.expr, operand]),
        left_value.data_type,
    )
    .wrap_to_type())
}

/// Translates `-value`. `overflow` applies to the minimum value of an integer type.
pub(in crate::translate) fn translate_negation(
    value: TypedExpr,
    overflow: OverflowMode,
) -> TypedExprResult {
    let TypedExpr { expr, data_type } = value;
    Ok(match expr.physical_type() {
        PhysicalType::F32 | PhysicalType::F64 => {
            TypedExpr::new(expr.call_unary(&function::FLOAT_NEGATE), data_type)
        }
        _ if data_type.is_signed_integer() || data_type.is_decimal() => TypedExpr::new(
            Expr::int(0).checked_arithmetic(Arithmetic::Subtract, &expr),
            data_type,
        )
        .fit_to_type(overflow),
        _ => unsupported!("negation is not supported for {data_type}"),
    })
}

/// Concatenates `operands`; the result is NULL if any operand is. Nested concatenations are
/// flattened, so that the result is written in one pass.
pub(in crate::translate) fn concat_strings(operands: impl IntoIterator<Item = Expr>) -> Expr {
    let flatten_operand = |operand: Expr| {
        operand
            .as_call(&function::CONCAT)
            .map_or_else(|| vec![operand.clone()], <[_]>::to_vec)
    };
    Expr::call(
        &function::CONCAT,
        operands
            .into_iter()
            .flat_map(flatten_operand)
            .collect::<Vec<_>>(),
    )
}
