//! Checks that a decoded plan is equivalent to the `datafusion` package's original.
//!
//! A node is accepted only if it is on the allow list of [`check_serializable`], and matches the
//! original in everything that the FFI exposes: name, schema, partitioning, ordering and
//! expressions. The FFI does not expose a node's own options, so limits are inferred from
//! statistics, and [`crate::file_scan_check`] verifies file scans.

use std::fmt::Display;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::not_impl_err;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::{CastExpr, Literal, TryCastExpr};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_cuda::internal::UncachedMemorySource;
use datafusion_cuda::{check_serializable, nodes};

use crate::proxy_exec::ProxyExec;
use crate::{PlanRef, memory_scan};

/// Fails, with the reason, unless `copy` is equivalent to `original`.
pub fn check_plan(original: &PlanRef, copy: &PlanRef) -> Result<()> {
    if copy.schema() != original.schema() {
        return not_impl_err!("serialization changes the schema of {}", original.name());
    }
    if is_passed_by_handle(copy) {
        return Ok(());
    }
    // A union's cast to nullable is lost, so the decoded union adds a projection of its own.
    let copy = if count_top_projections(copy) > count_top_projections(original) {
        copy.children()[0]
    } else {
        copy
    };
    check_serializable(copy)?;
    compare_properties(original, copy)?;
    compare_expressions(original, copy)?;
    check_limit(original, copy)?;
    let mut inputs = original.children().into_iter().zip(copy.children());
    inputs.try_for_each(|(original, copy)| check_plan(original, copy))
}

/// Whether `node` was created by this library, and was therefore never serialized.
fn is_passed_by_handle(node: &PlanRef) -> bool {
    let source = node.downcast_ref().map(DataSourceExec::data_source);
    node.is::<ProxyExec>()
        || source.is_some_and(|source| {
            source.is::<MemorySourceConfig>() || source.is::<UncachedMemorySource>()
        })
}

fn count_top_projections(node: &PlanRef) -> usize {
    let chain = nodes(node).take_while(|node| node.name() == ProjectionExec::static_name());
    chain.count()
}

/// Expressions of the two libraries have different Rust types, so their string forms are compared.
fn compare_property(
    node: &PlanRef,
    property: &str,
    original: impl Display,
    copy: impl Display,
) -> Result<()> {
    let (original, copy) = (original.to_string(), copy.to_string());
    if original == copy {
        return Ok(());
    }
    let name = node.name();
    not_impl_err!("serialization changes the {property} of {name} from {original} to {copy}")
}

fn compare_properties(original: &PlanRef, copy: &PlanRef) -> Result<()> {
    type PropertyFormatter = fn(&PlanRef) -> String;
    let properties: [(&str, PropertyFormatter); 5] = [
        ("type", |node| node.name().into()),
        ("input count", |node| node.children().len().to_string()),
        ("boundedness", |node| format!("{:?}", node.boundedness())),
        ("partitioning", |node| {
            node.output_partitioning().to_string()
        }),
        ("ordering", |node| {
            (node.output_ordering()).map_or_else(|| "none".into(), ToString::to_string)
        }),
    ];
    properties
        .into_iter()
        .try_for_each(|(property, format_property)| {
            compare_property(
                original,
                property,
                format_property(original),
                format_property(copy),
            )
        })
}

/// Omits the dynamic filters that `node` produces: they only prune, and decoding may add one.
fn collect_expressions(node: &PlanRef) -> Result<Vec<PhysicalExprRef>> {
    let mut expressions = Vec::new();
    node.apply_expressions(&mut |expr| {
        expressions.extend(expr.expression_id().is_none().then(|| expr.clone()));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(expressions)
}

fn compare_expressions(original: &PlanRef, copy: &PlanRef) -> Result<()> {
    let (originals, copies) = (collect_expressions(original)?, collect_expressions(copy)?);
    compare_property(original, "expression count", originals.len(), copies.len())?;
    let empty_schema = Schema::empty();
    for (original_expr, copy_expr) in originals.iter().zip(&copies) {
        compare_property(original, "expression", original_expr, copy_expr)?;
        if !has_same_fields(original_expr, copy_expr, &empty_schema) {
            return not_impl_err!("serialization changes a type or metadata in {original_expr}");
        }
    }
    Ok(())
}

/// Compares what an expression's string form omits: the type and metadata of each subexpression
/// that stores a field of its own, and can therefore return it for `empty_schema`.
fn has_same_fields(
    original: &PhysicalExprRef,
    copy: &PhysicalExprRef,
    empty_schema: &Schema,
) -> bool {
    let stores_field = copy.is::<Literal>()
        || copy.is::<ScalarFunctionExpr>()
        || copy.is::<CastExpr>()
        || copy.is::<TryCastExpr>();
    if stores_field && let Ok(expected) = original.return_field(empty_schema) {
        let is_same = match copy.return_field(empty_schema) {
            Ok(actual) => {
                actual.data_type() == expected.data_type()
                    && actual.metadata() == expected.metadata()
            }
            // A decoded cast has only a target type, which its string form includes.
            Err(_) => expected.metadata().is_empty(),
        };
        if !is_same {
            return false;
        }
    }
    let (originals, copies) = (original.children(), copy.children());
    originals.len() == copies.len()
        && (originals.into_iter().zip(copies))
            .all(|(original, copy)| has_same_fields(original, copy, empty_schema))
}

/// Most nodes serialize their limit or offset in 32 bits. The original's estimated row count can
/// show that it was not truncated. A limit on each of several partitions derives from a global one.
fn check_limit(original: &PlanRef, copy: &PlanRef) -> Result<()> {
    let offset = copy.downcast_ref().map(GlobalLimitExec::skip);
    let needs_no_check = copy.is::<SortExec>()
        || copy.is::<SortPreservingMergeExec>()
        || copy.output_partitioning().partition_count() > 1;
    let is_preserved = match (copy.fetch(), offset) {
        (None, None) => true,
        _ if needs_no_check => true,
        (_, Some(_)) => {
            let expected = memory_scan::estimate_row_count(original)?;
            expected.get_value() > Some(&0)
                && expected.get_value() == memory_scan::estimate_row_count(copy)?.get_value()
        }
        (Some(limit), None) => match memory_scan::estimate_row_count(original)? {
            Precision::Exact(row_count) => row_count <= limit,
            Precision::Inexact(row_count) => row_count == limit && limit > 0,
            Precision::Absent => false,
        },
    };
    if is_preserved {
        Ok(())
    } else {
        not_impl_err!(
            "the statistics of {} do not prove that its LIMIT and OFFSET are below 2^32",
            original.name()
        )
    }
}
