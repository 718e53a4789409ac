//! Rewrites casts to a nullable field into a form that survives serialization.
//!
//! `UnionExec` makes a non-null input column nullable with a cast to an explicit target field.
//! `datafusion-proto` encodes only the cast's data type, so a worker would decode another schema.
//! `TRY_CAST` to an expression's own type returns its values unchanged, and is always nullable.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column, TryCastExpr};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};

use crate::plan_util::{self, PlanRef, nodes};

/// Applies the rewrite to the plans of another planner.
#[derive(Debug)]
pub(super) struct NullabilityPlanner(pub Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for NullabilityPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<PlanRef> {
        let original = self.0.create_physical_plan(plan, session).await?;
        let rewritten = original.clone().transform_up(rewrite_node)?;
        // `TRY_CAST` propagates no ordering, and stage planning relies on the declared orderings.
        // If one is lost, the original is kept, and the round-trip check decides where it runs.
        let is_equivalent = rewritten.transformed
            && (nodes(&original).map(get_properties))
                .eq(nodes(&rewritten.data).map(get_properties));
        Ok(if is_equivalent {
            rewritten.data
        } else {
            original
        })
    }
}

fn get_properties(node: &PlanRef) -> impl PartialEq + use<> {
    (
        node.schema(),
        node.output_ordering().map(ToString::to_string),
        node.output_partitioning().to_string(),
    )
}

/// Rewrites a projection, or a file scan into which the optimizer has merged one.
fn rewrite_node(node: PlanRef) -> Result<Transformed<PlanRef>> {
    let (exprs, input_schema) = if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        (projection.expr(), projection.input().schema())
    } else if let Some(source) =
        plan_util::get_file_scan_config(&node).map(|config| &config.file_source)
        && let Some(projection) = source.projection()
    {
        (
            projection.as_ref(),
            source.table_schema().table_schema().clone(),
        )
    } else {
        return Ok(Transformed::no(node));
    };
    let schema = node.schema();
    let needs_try_cast: Vec<_> = (exprs.iter().zip(schema.fields()))
        .map(|(output, field)| {
            Ok(field.is_nullable() && has_nullable_cast(&output.expr, &input_schema)?)
        })
        .collect::<Result<_>>()?;
    if !needs_try_cast.contains(&true) {
        return Ok(Transformed::no(node));
    }

    let create_output = |index: usize, field: &FieldRef, mut expr: PhysicalExprRef| {
        if needs_try_cast[index] {
            expr = Arc::new(TryCastExpr::new(expr, field.data_type().clone()));
        }
        ProjectionExpr::new(expr, field.name())
    };
    let fields = schema.fields().iter().enumerate();
    if let [input] = node.children()[..] {
        let outputs =
            fields.map(|(index, field)| create_output(index, field, exprs[index].expr.clone()));
        let projection = ProjectionExec::try_new(outputs, input.clone())?;
        return Ok(Transformed::yes(Arc::new(projection)));
    }
    let outputs = fields.map(|(index, field)| {
        create_output(index, field, Arc::new(Column::new(field.name(), index)))
    });
    let projection = ProjectionExec::try_new(outputs, node.clone())?;
    Ok(match node.try_swapping_with_projection(&projection)? {
        Some(scan) => Transformed::yes(scan),
        None => Transformed::no(node),
    })
}

/// Whether `root` casts a non-null operand to an explicitly nullable field.
fn has_nullable_cast(root: &PhysicalExprRef, input_schema: &Schema) -> Result<bool> {
    root.exists(|expr| match expr.downcast_ref::<CastExpr>() {
        Some(cast) if cast.target_nullable() == Some(true) => {
            Ok(!cast.expr().return_field(input_schema)?.is_nullable())
        }
        _ => Ok(false),
    })
}
