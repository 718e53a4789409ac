//! Builds a GPU subplan whose boundaries preserve the properties that the surrounding plan
//! requires.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use super::planner::Planner;
use super::requirements::{Requirements, check_terminates};
use crate::exec::{GpuExec, OperatorInput};
use crate::placement::PlacementDecision;
use crate::plan_util::{
    PlanRef, UnsupportedReason, check_single_order, classify_non_compute_node, get_partition_count,
    has_partition_constants, is_key_partitioned, may_stream_unbounded_rows, nodes, skip_exchanges,
    unsupported,
};
use crate::translate::{GpuOperator, split_scan, translate_operator};

/// Whether `node` computes on the GPU, or forwards the rows of a node that does.
fn is_gpu_compute_node(node: &PlanRef, is_order_required: bool) -> bool {
    translate_operator(node, is_order_required)
        .is_ok_and(|operator| has_gpu_computation(node, &operator))
}

fn has_gpu_computation(node: &PlanRef, operator: &GpuOperator) -> bool {
    classify_non_compute_node(node).is_none()
        || operator.inputs.iter().any(|(input, is_order_required)| {
            let (input, is_order_required) = skip_exchanges(input, *is_order_required);
            is_gpu_compute_node(input, is_order_required)
        })
}

fn check_standalone_benefit(operator: &GpuOperator) -> Result<(), UnsupportedReason> {
    match operator.cpu_exprs.first() {
        Some(cpu_expr) if operator.is_unprofitable_alone => Err(cpu_expr.reason.clone()),
        _ => Ok(()),
    }
}

impl Planner<'_> {
    /// Builds the GPU subplan whose root is `node`.
    pub(super) fn build_subplan(
        &mut self,
        node: &PlanRef,
        requirements: Requirements,
    ) -> Result<PlanRef, UnsupportedReason> {
        if requirements.needs_partitioning && has_partition_constants(node) {
            unsupported!(
                "the parent of {} requires the inputs of a union to stay in separate partitions",
                node.name()
            );
        }
        let cpu_plan = split_scan(node)?;
        let operator = translate_operator(&cpu_plan, requirements.needs_order)?;
        check_standalone_benefit(&operator)?;
        if !has_gpu_computation(&cpu_plan, &operator) {
            unsupported!(
                "{} only forwards rows, and there is no GPU operator below it",
                node.name()
            );
        }
        let required_partitioning = if requirements.needs_partitioning && is_key_partitioned(node) {
            get_required_partitioning(node)?
        } else {
            None
        };
        // A repartition preserves the order of one input partition, but not of several.
        let partition_count = if required_partitioning.is_some()
            && requirements.needs_order
            && node.output_ordering().is_some()
        {
            1
        } else {
            get_partition_count(node)
        };
        let subplan = self.build_operator(
            &cpu_plan,
            operator,
            requirements.needs_order,
            requirements,
            partition_count,
        )?;
        let placed_plan = match self
            .auto_placer
            .as_ref()
            .map(|auto_placer| auto_placer.choose_device(node, &subplan))
            .transpose()?
        {
            Some(PlacementDecision::Cpu(cpu_plan, reason)) => {
                nodes(&cpu_plan).for_each(|node| self.record_reason(node, &reason));
                return Ok(cpu_plan);
            }
            Some(PlacementDecision::Gpu(timed_plan)) => timed_plan,
            None => subplan,
        };
        Ok(match required_partitioning {
            Some(partitioning) => Arc::new(RepartitionExec::try_new(placed_plan, partitioning)?),
            None => placed_plan,
        })
    }

    /// `requirements` are those that the CPU operators above would have after a runtime fallback.
    fn build_operator(
        &mut self,
        cpu_plan: &PlanRef,
        operator: GpuOperator,
        is_order_required: bool,
        requirements: Requirements,
        partition_count: usize,
    ) -> Result<Arc<GpuExec>, UnsupportedReason> {
        check_terminates(cpu_plan, &operator, requirements.needs_early_rows)?;
        let mut inputs = Vec::new();
        for (index, (input, is_order_required)) in operator.inputs.iter().enumerate() {
            let (descendant, is_order_required) = skip_exchanges(input, *is_order_required);
            inputs.push(OperatorInput {
                node: self.build_input(
                    descendant,
                    is_order_required,
                    requirements.for_descendant(cpu_plan, index, descendant),
                )?,
                cpu_plan: descendant.clone(),
            });
        }
        Ok(Arc::new(GpuExec::new(
            cpu_plan.clone(),
            operator,
            inputs,
            is_order_required,
            requirements.needs_early_rows && may_stream_unbounded_rows(cpu_plan),
            partition_count,
        )))
    }

    /// Builds the input of a GPU operator: another GPU operator, or a source.
    fn build_input(
        &mut self,
        node: &PlanRef,
        is_order_required: bool,
        requirements: Requirements,
    ) -> Result<PlanRef, UnsupportedReason> {
        let translation = split_scan(node).and_then(|cpu_plan| {
            let operator = translate_operator(&cpu_plan, is_order_required)?;
            // A streamed scan's rows are on the host anyway. A Parquet scan stays a source of the
            // subplan, since DataFusion's own scan can return different rows than resident columns
            // do.
            let is_scan = |(input, _): &(PlanRef, bool)| {
                let (source, _) = skip_exchanges(input, false);
                source.children().is_empty() && !crate::plan_util::is_parquet_scan(source)
            };
            if !self.options.cache && operator.inputs.iter().all(is_scan) {
                check_standalone_benefit(&operator)?;
            }
            Ok((operator, cpu_plan))
        });
        let reason = match translation {
            // A merge of CPU inputs already produces the required single stream.
            Ok((operator, cpu_plan))
                if node.is::<SortPreservingMergeExec>()
                    && !has_gpu_computation(&cpu_plan, &operator) =>
            {
                UnsupportedReason("exchange".into())
            }
            Ok((operator, cpu_plan)) => {
                match self.build_operator(
                    &cpu_plan,
                    operator,
                    is_order_required,
                    requirements,
                    get_partition_count(node),
                ) {
                    Ok(operator) => return Ok(operator),
                    Err(reason) => reason,
                }
            }
            Err(reason) => reason,
        };
        if is_order_required {
            check_single_order(node)?;
        }
        let source = self.keep_on_cpu(
            node,
            Requirements {
                needs_order: is_order_required || requirements.needs_order,
                ..requirements
            },
            &reason,
        )?;
        Ok(match source.output_ordering() {
            Some(ordering) if is_order_required && get_partition_count(&source) > 1 => Arc::new(
                SortPreservingMergeExec::new(ordering.clone(), source.clone()),
            ),
            _ => source,
        })
    }
}

/// Returns the partitioning that a `RepartitionExec` above the subplan must restore. Only that
/// operator computes the hash that the rest of the plan expects.
fn get_required_partitioning(node: &PlanRef) -> Result<Option<Partitioning>, UnsupportedReason> {
    if nodes(node)
        .any(|descendant| descendant.children().is_empty() && is_key_partitioned(descendant))
    {
        unsupported!(
            "the parent of {} relies on how the table's files are partitioned",
            node.name()
        );
    }
    if let Partitioning::Hash(keys, _) = node.output_partitioning() {
        for key in keys {
            if key.exists(|expr| Ok(expr.is::<UnKnownColumn>()))? {
                return Ok(None);
            }
        }
    }
    Ok(Some(node.output_partitioning().clone()))
}
