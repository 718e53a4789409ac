//! A kernel expression paired with its Arrow type.

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::get_physical_type;
use datafusion_cuda_kernels::ir::{Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::{PhysicalType, ValueRange};

use super::TypedExprResult;
use crate::plan_util::{UnsupportedReason, unsupported};

/// Returns the physical type and value range of `data_type`. A column of a type that kernels cannot
/// read is a pass-through column: it stays on the host, and kernels read row indices.
pub(crate) fn get_physical_type_and_range(data_type: &DataType) -> (PhysicalType, ValueRange) {
    get_physical_type(data_type).unwrap_or((PhysicalType::Int, ValueRange::I64))
}

/// Returns the Arrow type in which a column of `data_type` is downloaded.
pub(crate) fn get_download_type(data_type: &DataType) -> DataType {
    match data_type {
        _ if get_physical_type(data_type).is_none() => DataType::Int64,
        DataType::Dictionary(_, values) => (**values).clone(),
        _ => data_type.clone(),
    }
}

/// Returns an input reference for each field of `schema`, numbered from `first_index`.
pub(in crate::translate) fn build_input_columns(
    schema: &Schema,
    first_index: usize,
) -> Vec<TypedExpr> {
    let types = schema.fields().iter().map(|field| field.data_type());
    let build_column = |(index, data_type): (usize, &DataType)| {
        let (physical_type, range) = get_physical_type_and_range(data_type);
        TypedExpr::new(
            Expr::input(first_index + index, physical_type, range),
            data_type.clone(),
        )
    };
    types.enumerate().map(build_column).collect()
}

pub(in crate::translate) fn get_power_of_ten(exponent: i8) -> Result<i128, UnsupportedReason> {
    let power = u32::try_from(exponent)
        .ok()
        .and_then(|exponent| 10i128.checked_pow(exponent));
    power.ok_or_else(|| {
        UnsupportedReason(format!(
            "scaling a decimal by 10^{exponent} is not supported"
        ))
    })
}

pub(in crate::translate) fn get_decimal_range(
    precision: u8,
) -> Result<ValueRange, UnsupportedReason> {
    let max_value = get_power_of_ten(precision as i8)? - 1;
    Ok(ValueRange::new(-max_value, max_value))
}

/// Returns the integer representation of a non-NULL `value`; for a float, its total order rank.
pub(in crate::translate) fn get_stored_integer(value: &ScalarValue) -> Option<i128> {
    use ScalarValue as S;
    let compute_rank = |bits: i64, magnitude: i64| if bits < 0 { bits ^ magnitude } else { bits };
    Some(match *value {
        S::Boolean(value) => value?.into(),
        S::Int8(value) => value?.into(),
        S::Int16(value) => value?.into(),
        S::UInt8(value) => value?.into(),
        S::UInt16(value) => value?.into(),
        S::UInt32(value) => value?.into(),
        S::UInt64(value) => value?.into(),
        S::Int32(value)
        | S::Date32(value)
        | S::Time32Second(value)
        | S::Time32Millisecond(value) => value?.into(),
        S::Int64(value)
        | S::Date64(value)
        | S::Time64Microsecond(value)
        | S::Time64Nanosecond(value)
        | S::TimestampSecond(value, _)
        | S::TimestampMillisecond(value, _)
        | S::TimestampMicrosecond(value, _)
        | S::TimestampNanosecond(value, _)
        | S::DurationSecond(value)
        | S::DurationMillisecond(value)
        | S::DurationMicrosecond(value)
        | S::DurationNanosecond(value) => value?.into(),
        S::Decimal128(value, ..) => value?,
        S::Float32(value) => compute_rank((value?.to_bits() as i32).into(), i32::MAX.into()).into(),
        S::Float64(value) => compute_rank(value?.to_bits() as i64, i64::MAX).into(),
        _ => return None,
    })
}

#[derive(Debug, Clone)]
pub(in crate::translate) struct TypedExpr {
    pub expr: Expr,
    pub data_type: DataType,
}

impl TypedExpr {
    pub fn new(expr: Expr, data_type: DataType) -> Self {
        Self { expr, data_type }
    }

    pub fn from_boolean(expr: Expr) -> Self {
        Self::new(expr, DataType::Boolean)
    }

    pub fn null(data_type: &DataType) -> Self {
        Self::new(
            Expr::null(get_physical_type_and_range(data_type).0),
            data_type.clone(),
        )
    }

    pub fn try_from_scalar(value: &ScalarValue) -> TypedExprResult {
        let expr = match (
            value,
            value.try_as_str().flatten(),
            get_stored_integer(value),
        ) {
            _ if value.is_null() => return Ok(Self::null(&value.data_type())),
            (ScalarValue::Boolean(Some(value)), ..) => Expr::boolean(*value),
            (ScalarValue::Float32(Some(value)), ..) => Expr::f32(*value),
            (ScalarValue::Float64(Some(value)), ..) => Expr::f64(*value),
            (_, Some(string), _) => Expr::string(string),
            (.., Some(integer)) => Expr::int(integer),
            _ => unsupported!("the type {} is not supported", value.data_type()),
        };
        Ok(Self::new(expr, value.data_type()))
    }

    pub fn negate_if(self, negated: bool) -> Self {
        if negated {
            Self::from_boolean(!self.expr)
        } else {
            self
        }
    }

    fn is_float(&self) -> bool {
        matches!(
            self.expr.physical_type(),
            PhysicalType::F32 | PhysicalType::F64
        )
    }

    /// Returns a key that orders -0 before +0, as in sorts, IN lists, `min` and `max`.
    pub fn to_total_order_key(&self) -> Expr {
        if self.is_float() {
            self.expr.call_unary(&function::FLOAT_RANK)
        } else {
            self.expr.clone()
        }
    }

    /// Returns a key for which -0 equals +0, as in comparisons, join keys and group keys.
    pub fn to_comparison_key(&self) -> Expr {
        if self.is_float() {
            self.expr
                .call_unary(&function::NORMALIZE_ZERO)
                .call_unary(&function::FLOAT_RANK)
        } else {
            self.expr.clone()
        }
    }

    /// Inverts [`Self::to_total_order_key`] or [`Self::to_comparison_key`] for a `key` of this
    /// type.
    pub fn decode_key(&self, key: Expr) -> Expr {
        match self.expr.physical_type() {
            PhysicalType::F32 => key.call_unary(&function::F32_FROM_RANK),
            PhysicalType::F64 => key.call_unary(&function::F64_FROM_RANK),
            _ => key,
        }
    }

    /// Checks that both operands have the same type, as they do after DataFusion's type coercion.
    /// Any other comparison stays on the CPU.
    pub fn check_comparable(&self, other: &Self) -> Result<(), UnsupportedReason> {
        let are_strings = self.expr.physical_type() == PhysicalType::String
            && other.expr.physical_type() == PhysicalType::String;
        if self.data_type != other.data_type && !are_strings {
            unsupported!(
                "comparing {} with {} is not supported",
                self.data_type,
                other.data_type
            );
        }
        Ok(())
    }

    pub fn equals_by_bits(&self, other: &Self) -> Result<Expr, UnsupportedReason> {
        if self.data_type.is_null() || other.data_type.is_null() {
            return Ok(Expr::null(PhysicalType::Bool));
        }
        self.check_comparable(other)?;
        Ok(self
            .to_total_order_key()
            .equals(&other.to_total_order_key()))
    }

    /// Restricts an integer value to the range of its type. `overflow` applies to other values.
    pub fn fit_to_type(self, overflow: OverflowMode) -> Self {
        match get_physical_type_and_range(&self.data_type) {
            (PhysicalType::Int, range) if self.expr.physical_type() == PhysicalType::Int => Self {
                expr: self.expr.restrict_to_range(range, overflow),
                ..self
            },
            _ => self,
        }
    }

    pub fn wrap_to_type(self) -> Self {
        self.fit_to_type(OverflowMode::Wrap)
    }
}
