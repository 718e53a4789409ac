//! Reduces a scan's predicate to the conditions by which pruning cannot drop a matching row.
//!
//! Resident columns are not pruned, so any other pruning would make results depend on `gpu.cache`.
//! A filter above the scan evaluates the original predicate.
//!
//! The exception is a float comparison in the query's own filter. DataFusion always prunes by it,
//! although statistics omit NaN. So does the plugin, and a resident column with a NaN is not used.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator;
use datafusion::parquet::arrow::parquet_column;
use datafusion::parquet::basic::{SortOrder, Type};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::statistics::Statistics;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr,
    Literal, NegativeExpr, TryCastExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{conjunction, split_conjunction};

use super::footer::Footer;
use super::{FileSource, ParquetFiles};
use crate::plan_util::PhysicalExprRef;

impl ParquetFiles {
    /// A predicate that `predicate`, the scan's own or a snapshot of it, implies. Apart from NaN, it
    /// is sound for row group statistics, page indexes and Bloom filters in all of the scan's files.
    pub(super) fn weaken_predicate(&self, predicate: &PhysicalExprRef) -> PhysicalExprRef {
        let sound_predicate = self.keep_sound_conditions(predicate, false);
        conjunction(
            [sound_predicate]
                .into_iter()
                .chain(self.find_nan_pruning_predicate()),
        )
    }

    /// The sound part of the scan's static predicate, if pruning by it may drop a NaN that matches.
    pub(super) fn find_nan_pruning_predicate(&self) -> Option<PhysicalExprRef> {
        let predicate = self.source.filter()?;
        let is_static = |conjunct: &&PhysicalExprRef| {
            !contains_expr(conjunct, |expr| expr.is::<DynamicFilterPhysicalExpr>())
        };
        let predicate = conjunction(
            split_conjunction(&predicate)
                .into_iter()
                .filter(is_static)
                .cloned(),
        );
        let is_float_literal = |expr: &PhysicalExprRef| get_non_nan_float(expr).is_some();
        if !contains_expr(&predicate, is_float_literal) {
            return None;
        }
        let [with_nan, without_nan] =
            [false, true].map(|ignores_nan| self.keep_sound_conditions(&predicate, ignores_nan));
        (!with_nan.eq(&without_nan)).then_some(without_nan)
    }

    fn keep_sound_conditions(
        &self,
        predicate: &PhysicalExprRef,
        ignores_nan: bool,
    ) -> PhysicalExprRef {
        let table_schema = self.source.table_schema().table_schema();
        let describe_column = |column: Column| {
            let (index, field) = table_schema.column_with_name(column.name())?;
            let mut properties = ColumnProperties::new(field);
            // The remaining columns are partition columns, whose values are exact.
            if index < self.config.file_schema().fields().len() {
                for file in &self.files {
                    properties.add_file(field, &file.footer);
                }
            }
            Some((field.name().as_str(), properties))
        };
        let columns = collect_columns(predicate).into_iter();
        let columns = columns.filter_map(describe_column).collect();
        SoundnessCheck {
            columns,
            ignores_nan,
        }
        .weaken_conjunction(predicate)
    }
}

/// The reliability of one column's statistics across all files of a scan.
struct ColumnProperties<'a> {
    table_type: &'a DataType,
    /// Whether min and max, cast to `table_type`, bound every value but NULL and NaN.
    has_valid_bounds: bool,
    /// DataFusion reads a missing null count as zero.
    has_null_counts: bool,
    changes_time_unit: bool,
}

impl<'a> ColumnProperties<'a> {
    fn new(field: &'a Field) -> Self {
        Self {
            table_type: field.data_type(),
            has_valid_bounds: true,
            has_null_counts: true,
            changes_time_unit: false,
        }
    }

    fn add_file(&mut self, field: &Field, footer: &Footer) {
        let Some((leaf_index, file_field)) =
            parquet_column(footer.get_parquet_schema(), &footer.schema, field.name())
        else {
            // A column that the file lacks is NULL. A nested column has no statistics of its own.
            self.has_valid_bounds &= footer.schema.index_of(field.name()).is_err();
            return;
        };
        self.has_valid_bounds &= is_prunable_cast(file_field.data_type(), self.table_type);
        self.changes_time_unit |= changes_time_unit(file_field.data_type(), self.table_type);
        for row_group in footer.metadata.row_groups() {
            let chunk = row_group.column(leaf_index);
            self.has_valid_bounds &= has_valid_bounds(chunk);
            self.has_null_counts &= !file_field.is_nullable()
                || (chunk.statistics())
                    .is_none_or(|statistics| statistics.null_count_opt().is_some());
        }
    }
}

struct SoundnessCheck<'a> {
    /// The properties of a predicate's columns, by name.
    columns: HashMap<&'a str, ColumnProperties<'a>>,
    /// Whether a condition counts as sound although pruning by it drops a NaN that matches.
    ignores_nan: bool,
}

impl SoundnessCheck<'_> {
    fn weaken_conjunction(&self, predicate: &PhysicalExprRef) -> PhysicalExprRef {
        let conjuncts = split_conjunction(predicate);
        let comparisons: Vec<_> = (conjuncts.iter())
            .filter_map(|conjunct| FloatComparison::try_from_expr(conjunct))
            .collect();
        let weaken_conjunct =
            |conjunct: &PhysicalExprRef| match conjunct.downcast_ref::<BinaryExpr>() {
                Some(binary) if *binary.op() == Operator::Or => {
                    let (left, right) = (
                        self.weaken_conjunction(binary.left()),
                        self.weaken_conjunction(binary.right()),
                    );
                    Some(Arc::new(BinaryExpr::new(left, Operator::Or, right)) as PhysicalExprRef)
                }
                _ => (self.is_sound(conjunct, &comparisons)).then(|| conjunct.clone()),
            };
        conjunction(conjuncts.into_iter().filter_map(weaken_conjunct))
    }

    /// `comparisons` are the float comparisons in the conjunction that contains `condition`.
    fn is_sound(&self, condition: &PhysicalExprRef, comparisons: &[FloatComparison]) -> bool {
        let columns = collect_columns(condition).into_iter();
        let columns = columns.map(|column| self.columns.get(column.name()));
        let Some(columns) = columns.collect::<Option<Vec<_>>>() else {
            return false;
        };
        let has_float_column =
            (columns.iter()).any(|column| get_value_type(column.table_type).is_floating());
        let casts_time_unit = |expr: &PhysicalExprRef| {
            (self.get_cast_types(expr)).is_some_and(|(from, to)| changes_time_unit(from, to))
        };
        let changes_time_unit = columns.iter().any(|column| column.changes_time_unit)
            || contains_expr(condition, casts_time_unit);
        columns.iter().all(|column| column.has_valid_bounds)
            && !contains_expr(condition, |expr| self.reorders_values(expr))
            && (columns.iter().all(|column| column.has_null_counts)
                || !contains_expr(condition, reads_null_counts))
            && (!changes_time_unit || columns.len() == 1 && has_whole_second_operands(condition))
            && (!has_float_column || is_sound_for_floats(condition, comparisons, self.ignores_nan))
    }

    /// Whether DataFusion prunes through `expr`, although it does not map bounds to bounds.
    fn reorders_values(&self, expr: &PhysicalExprRef) -> bool {
        let is_unsound = if expr.is::<CastExpr>() {
            !(self.get_cast_types(expr)).is_some_and(|(from, to)| is_prunable_cast(from, to))
        } else {
            // The first turns values into NULL, and the second wraps at the minimum integer.
            expr.is::<TryCastExpr>() || expr.is::<NegativeExpr>()
        };
        is_unsound && contains_expr(expr, |child| child.is::<Column>())
    }

    /// The source and target type, if `expr` casts a column or another cast.
    fn get_cast_types<'e>(
        &'e self,
        expr: &'e PhysicalExprRef,
    ) -> Option<(&'e DataType, &'e DataType)> {
        let cast = expr.downcast_ref::<CastExpr>()?;
        let from = match cast.expr().downcast_ref::<Column>() {
            Some(column) => self.columns.get(column.name())?.table_type,
            None => cast.expr().downcast_ref::<CastExpr>()?.cast_type(),
        };
        Some((from, cast.cast_type()))
    }
}

fn contains_expr(root: &PhysicalExprRef, matches: impl Fn(&PhysicalExprRef) -> bool) -> bool {
    root.exists(|expr| Ok(matches(expr))).unwrap_or(true)
}

fn get_value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, value_type) => value_type,
        other => other,
    }
}

/// Whether the cast preserves order, and comparing its result with a literal is equivalent to
/// comparing its input with the converted literal. DataFusion assumes both.
fn is_prunable_cast(from: &DataType, to: &DataType) -> bool {
    use DataType::{Date32, Date64, Float32, Float64, Timestamp};
    let get_scale = |data_type: &DataType| match data_type {
        DataType::Decimal32(_, scale)
        | DataType::Decimal64(_, scale)
        | DataType::Decimal128(_, scale)
        | DataType::Decimal256(_, scale) => u8::try_from(*scale).ok(),
        other => other.is_integer().then_some(0),
    };
    let is_bytes = |data_type: &DataType| data_type.is_string() || data_type.is_binary();
    match (get_value_type(from), get_value_type(to)) {
        (from, to) if from == to || is_bytes(from) && is_bytes(to) => true,
        (Float32 | Float64, Float32 | Float64) | (Date32, Date64 | Timestamp(_, None)) => true,
        // Adding a time zone shifts the values.
        (Timestamp(_, from_zone), Timestamp(_, to_zone)) => {
            from_zone.is_some() || to_zone.is_none()
        }
        (from, Float32 | Float64) => get_scale(from).is_some(),
        (from, to) => (get_scale(from).zip(get_scale(to))).is_some_and(|(from, to)| from <= to),
    }
}

/// DataFusion truncates a literal to the unit of a cast's input, so `t < 1.5 ms` becomes `t < 1 ms`.
fn changes_time_unit(from: &DataType, to: &DataType) -> bool {
    matches!(
        (get_value_type(from), get_value_type(to)),
        (DataType::Timestamp(from_unit, _), DataType::Timestamp(to_unit, _)) if from_unit != to_unit
    )
}

/// Whether every operand of `condition` is a column or a literal that is exact in any time unit.
fn has_whole_second_operands(condition: &PhysicalExprRef) -> bool {
    let is_whole_second = |literal: &Literal| match *literal.value() {
        ScalarValue::TimestampSecond(..) => true,
        ScalarValue::TimestampMillisecond(Some(value), _) => value % 1_000 == 0,
        ScalarValue::TimestampMicrosecond(Some(value), _) => value % 1_000_000 == 0,
        ScalarValue::TimestampNanosecond(Some(value), _) => value % 1_000_000_000 == 0,
        _ => false,
    };
    !contains_expr(condition, |expr| {
        expr.is::<DynamicFilterPhysicalExpr>()
            || expr.children().is_empty()
                && !expr.is::<Column>()
                && !expr.downcast_ref().is_some_and(is_whole_second)
    })
}

fn reads_null_counts(expr: &PhysicalExprRef) -> bool {
    let compares_nulls = |binary: &BinaryExpr| {
        matches!(
            binary.op(),
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom
        )
    };
    is_null_test(expr)
        || expr.is::<DynamicFilterPhysicalExpr>()
        || expr.downcast_ref().is_some_and(compares_nulls)
}

fn is_null_test(expr: &PhysicalExprRef) -> bool {
    expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>()
}

fn has_valid_bounds(chunk: &ColumnChunkMetaData) -> bool {
    let Some(statistics) = chunk.statistics() else {
        return true;
    };
    match statistics {
        _ if statistics.min_bytes_opt().is_none() && statistics.max_bytes_opt().is_none() => true,
        Statistics::Float(bounds) => !bounds
            .min_opt()
            .iter()
            .chain(&bounds.max_opt())
            .any(|bound| bound.is_nan()),
        Statistics::Double(bounds) => !bounds
            .min_opt()
            .iter()
            .chain(&bounds.max_opt())
            .any(|bound| bound.is_nan()),
        // Writers computed the deprecated fields by signed comparison, byte by byte for arrays.
        _ if statistics.is_min_max_deprecated() => {
            chunk.column_descr().sort_order() == SortOrder::SIGNED
                && matches!(chunk.column_type(), Type::INT32 | Type::INT64)
        }
        _ => chunk.column_descr().sort_order() != SortOrder::UNDEFINED,
    }
}

/// Statistics omit NaN, which compares above or below all numbers according to its sign, so
/// `condition` or its conjunction must reject NaN. A Bloom filter distinguishes the two zeros.
fn is_sound_for_floats(
    condition: &PhysicalExprRef,
    comparisons: &[FloatComparison],
    ignores_nan: bool,
) -> bool {
    if let Some(in_list) = condition.downcast_ref::<InListExpr>() {
        let is_nonzero =
            |item: &PhysicalExprRef| get_non_nan_float(item).is_some_and(|value| value != 0.0);
        return (ignores_nan || !in_list.negated())
            && find_cast_column(in_list.expr()).is_some()
            && in_list.list().iter().all(is_nonzero);
    }
    let Some(comparison) = FloatComparison::try_from_expr(condition) else {
        return is_null_test(condition);
    };
    let has_bound = |operators: [Operator; 2]| {
        (comparisons.iter())
            .any(|other| other.column == comparison.column && operators.contains(&other.operator))
    };
    match comparison.operator {
        Operator::Eq => comparison.value != 0.0,
        Operator::Gt | Operator::GtEq | Operator::Lt | Operator::LtEq | Operator::NotEq
            if ignores_nan =>
        {
            true
        }
        Operator::Gt | Operator::GtEq => has_bound([Operator::Lt, Operator::LtEq]),
        Operator::Lt | Operator::LtEq => has_bound([Operator::Gt, Operator::GtEq]),
        _ => false,
    }
}

/// `column <operator> value`, where `value` is not NaN.
struct FloatComparison<'a> {
    column: &'a str,
    operator: Operator,
    value: f64,
}

impl<'a> FloatComparison<'a> {
    fn try_from_expr(expr: &'a PhysicalExprRef) -> Option<Self> {
        let binary = expr.downcast_ref::<BinaryExpr>()?;
        Some(Self {
            column: find_cast_column(binary.left())?.name(),
            operator: *binary.op(),
            value: get_non_nan_float(binary.right())?,
        })
    }
}

/// The column that `expr` reads, directly or through one cast.
fn find_cast_column(expr: &PhysicalExprRef) -> Option<&Column> {
    let input = expr.downcast_ref::<CastExpr>().map_or(expr, CastExpr::expr);
    input.downcast_ref()
}

fn get_non_nan_float(expr: &PhysicalExprRef) -> Option<f64> {
    let value = match *expr.downcast_ref::<Literal>()?.value() {
        ScalarValue::Float32(value) => f64::from(value?),
        ScalarValue::Float64(value) => value?,
        _ => return None,
    };
    (!value.is_nan()).then_some(value)
}
