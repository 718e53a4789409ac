//! Infers a node's physical type, range, nullability and cost from those of its arguments.

use arrow::array::Array as _;

use super::function::{MAX_BUILT_STRING_BYTE_COUNT, Returns};
use super::{DeviceType, Expr, InputDependency, Op, OverflowMode, RowError, SignatureType};
use crate::types::{Arithmetic, PhysicalType, ValueRange, get_physical_type};

/// Arrays with at most this many rows fit in the L1 cache, so a gather from them does not stall.
const MAX_CACHED_ROW_COUNT: usize = 4096;

/// The inferred properties of an expression.
#[derive(Debug, Clone)]
pub(crate) struct ExprProperties {
    pub physical_type: PhysicalType,
    pub range: ValueRange,
    pub is_nullable: bool,
    /// Can raise a row error, so it must not be evaluated on rows that an earlier filter rejects.
    pub is_fallible: bool,
    /// Contains a loop, so it should be short-circuited and should not be unrolled.
    pub is_expensive: bool,
    /// Builds a new string, which launches separate kernels during binding.
    pub builds_string: bool,
    /// The length of the longest chain of dependent random-access loads.
    pub gather_depth: u32,
    /// The number of nodes. A shared node is counted once per use.
    pub node_count: u32,
    pub depth: u32,
    pub input_dependency: InputDependency,
}

impl ExprProperties {
    /// Returns the default properties: a boolean with each flag that any of `args` has.
    fn from_arguments(args: &[Expr]) -> Self {
        let iter_properties = || args.iter().map(Expr::properties);
        Self {
            physical_type: PhysicalType::Bool,
            range: ValueRange::new(0, 1),
            is_nullable: iter_properties().any(|arg| arg.is_nullable),
            is_fallible: iter_properties().any(|arg| arg.is_fallible),
            is_expensive: iter_properties().any(|arg| arg.is_expensive),
            builds_string: iter_properties().any(|arg| arg.builds_string),
            gather_depth: iter_properties()
                .map(|arg| arg.gather_depth)
                .max()
                .unwrap_or(0),
            node_count: iter_properties().fold(1, |node_count, arg| {
                node_count.saturating_add(arg.node_count)
            }),
            depth: iter_properties().map(|arg| arg.depth).max().unwrap_or(0) + 1,
            input_dependency: iter_properties().fold(InputDependency::None, |inputs, arg| {
                match (inputs, arg.input_dependency) {
                    (InputDependency::None, other) | (other, InputDependency::None) => other,
                    (a, b) if a == b => a,
                    _ => InputDependency::Many,
                }
            }),
        }
    }

    pub fn infer(op: &Op, args: &[Expr]) -> Self {
        let mut properties = Self::from_arguments(args);
        let boolean_type = (PhysicalType::Bool, ValueRange::new(0, 1));
        (properties.physical_type, properties.range) = match op {
            Op::Input {
                index,
                physical_type,
                range,
            } => {
                (properties.is_nullable, properties.input_dependency) =
                    (true, InputDependency::One(*index));
                (*physical_type, *range)
            }
            Op::RowIndex(row_count) | Op::CandidateIndex(row_count) => {
                properties.input_dependency = InputDependency::Many;
                (PhysicalType::Int, ValueRange::from_index_count(*row_count))
            }
            Op::Null(physical_type) => {
                properties.is_nullable = true;
                (*physical_type, ValueRange::from_value(0))
            }
            Op::NumericLiteral(PhysicalType::Bool, _)
            | Op::Table(_)
            | Op::And
            | Op::Or
            | Op::Not => boolean_type,
            Op::NumericLiteral(physical_type, value) => {
                (*physical_type, ValueRange::from_value(*value))
            }
            Op::StringLiteral(string) => (
                PhysicalType::String,
                ValueRange::new(0, string.len() as i128),
            ),
            Op::LoadFromHost(array) => get_physical_type(array.data_type()).unwrap_or(boolean_type),
            Op::Load(array) => {
                let is_gather = !matches!(args[0].op(), Op::RowIndex(_))
                    && array.row_count > MAX_CACHED_ROW_COUNT;
                properties.gather_depth += u32::from(is_gather);
                (array.physical_type, array.range)
            }
            Op::IsNull | Op::IsNotDistinctFrom | Op::Compare(_) => {
                properties.is_nullable &= matches!(op, Op::Compare(_));
                properties.is_expensive |=
                    args.len() > 1 && args[0].physical_type() == PhysicalType::String;
                boolean_type
            }
            Op::Case => {
                let iter_values = || args.iter().skip(1).step_by(2).chain(args.last());
                properties.is_nullable = args.chunks(2).any(is_branch_nullable);
                let non_null_values =
                    iter_values().filter(|value| !matches!(value.op(), Op::Null(_)));
                let range = non_null_values.map(Expr::range).reduce(ValueRange::union);
                (
                    args[1].physical_type(),
                    range.unwrap_or(ValueRange::from_value(0)),
                )
            }
            Op::IfNull => {
                properties.is_nullable = args[1].is_nullable();
                (
                    args[0].physical_type(),
                    args[0].range().union(args[1].range()),
                )
            }
            Op::EvaluateAfter => {
                properties.is_nullable = args[0].is_nullable();
                (args[0].physical_type(), args[0].range())
            }
            Op::NullUnless | Op::Require => {
                properties.is_fallible |= matches!(op, Op::Require);
                properties.is_nullable = matches!(op, Op::NullUnless) || args[1].is_nullable();
                (args[1].physical_type(), args[1].range())
            }
            Op::Raise => {
                properties.is_fallible = true;
                boolean_type
            }
            Op::RestrictToRange(range, OverflowMode::Wrap) => (PhysicalType::Int, *range),
            Op::RestrictToRange(range, overflow_mode) => {
                properties.is_fallible |= RowError::from_overflow_mode(*overflow_mode).is_some();
                properties.is_nullable |= *overflow_mode == OverflowMode::Null;
                (PhysicalType::Int, args[0].range().clamp(*range))
            }
            Op::Arithmetic { op, checked } => {
                let range = args[0].range().apply_arithmetic(*op, args[1].range());
                let is_division = matches!(op, Arithmetic::Divide | Arithmetic::Remainder);
                properties.is_fallible |=
                    *checked && range.is_none() || is_division && args[1].range().contains_value(0);
                properties.is_expensive |= is_division
                    && !ValueRange::I64.contains_range(args[0].range().union(args[1].range()));
                (PhysicalType::Int, range.unwrap_or(ValueRange::ANY))
            }
            Op::Call(function) => {
                properties.is_expensive |= function.loops;
                match function.returns {
                    Returns::Any => match function.signature.result {
                        SignatureType::Exact(DeviceType::F32) => {
                            (PhysicalType::F32, boolean_type.1)
                        }
                        SignatureType::Exact(DeviceType::F64) => {
                            (PhysicalType::F64, boolean_type.1)
                        }
                        _ => boolean_type,
                    },
                    Returns::LikeFirst => (args[0].physical_type(), args[0].range()),
                    Returns::BuiltString => {
                        properties.builds_string = true;
                        (
                            PhysicalType::String,
                            ValueRange::new(0, MAX_BUILT_STRING_BYTE_COUNT),
                        )
                    }
                    Returns::InRange(infer_range) => (PhysicalType::Int, infer_range(args)),
                }
            }
            Op::RegexMatch(_) => {
                properties.is_expensive = true;
                boolean_type
            }
            Op::BinarySearch(candidate_count) => {
                (properties.is_expensive, properties.input_dependency) =
                    (true, args[1].properties().input_dependency);
                (
                    PhysicalType::Int,
                    ValueRange::from_index_count(candidate_count + 1),
                )
            }
            Op::HashLookup(_, row_count) => {
                (properties.is_expensive, properties.is_nullable) = (true, true);
                properties.gather_depth += 1;
                (PhysicalType::Int, ValueRange::from_index_count(*row_count))
            }
        };
        properties
    }
}

/// Whether a CASE branch can yield NULL. `WHEN x IS NOT NULL THEN x` cannot.
fn is_branch_nullable(branch: &[Expr]) -> bool {
    let (condition, value) = (&branch[0], &branch[branch.len() - 1]);
    let null_checked = match (condition.op(), condition.args()) {
        (Op::Not, [test]) if matches!(test.op(), Op::IsNull) => test.args().first(),
        _ => None,
    };
    value.is_nullable() && null_checked.is_none_or(|null_checked| null_checked.id() != value.id())
}
