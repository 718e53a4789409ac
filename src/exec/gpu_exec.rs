//! The plan node of every GPU operator.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::execution_plan::{EmissionType, EvaluationType};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
    StatisticsContext,
};

use super::output::ExecutionTracker;
use crate::metrics::OperatorMetrics;
use crate::plan_util::{PlanRef, has_partition_constants};
use crate::translate::GpuOperator;

/// An input of a GPU operator.
#[derive(Clone)]
pub(crate) struct OperatorInput {
    /// Another GPU operator of the same subplan, or a source.
    pub node: PlanRef,
    /// The descendant of the operator's `cpu_plan` that `node` replaces.
    pub cpu_plan: PlanRef,
}

/// When a subplan waits for the GPU, and when it falls back to the CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExecutionPolicy {
    /// `gpu.mode = 'force'`: like `Blocking`, but emits the rows of a large result before it is
    /// complete, after which no runtime fallback is possible.
    Forced,
    /// Waits for its kernels to compile.
    Blocking,
    /// Like `Blocking`, but chosen from a cost estimate, so it falls back if statistics prune most
    /// of the input.
    Speculative,
    /// Falls back instead of waiting for a kernel to compile.
    NonBlocking,
    /// The result is discarded, so a failure causes no fallback.
    WarmUp,
}

/// A GPU operator without its execution state.
#[derive(Clone)]
pub(super) struct OperatorDefinition {
    /// The node that the operator replaces, with its original descendants. A runtime fallback
    /// executes a reset copy.
    pub cpu_plan: PlanRef,
    pub operator: GpuOperator,
    pub inputs: Vec<OperatorInput>,
    /// Whether the parent relies on the order of the rows.
    pub is_order_required: bool,
    /// Whether a `LIMIT` above it may end the query long before its last row.
    pub is_limited: bool,
    /// Whether to count the rows of every operator, and time every kernel.
    pub is_profiled: bool,
    pub policy: ExecutionPolicy,
    pub metrics: Arc<OperatorMetrics>,
    pub properties: Arc<PlanProperties>,
}

/// A GPU operator. Executing it executes the whole subplan of which it is the root.
pub(crate) struct GpuExec {
    pub(super) definition: Arc<OperatorDefinition>,
    executions: ExecutionTracker,
}

impl GpuExec {
    /// Rows are distributed arbitrarily over `partition_count` partitions, each of which is ordered
    /// if `is_order_required`.
    pub fn new(
        cpu_plan: PlanRef,
        operator: GpuOperator,
        inputs: Vec<OperatorInput>,
        is_order_required: bool,
        is_limited: bool,
        partition_count: usize,
    ) -> Self {
        let mut equivalences = cpu_plan.properties().eq_properties.clone();
        if !is_order_required {
            equivalences.clear_orderings();
        }
        if has_partition_constants(&cpu_plan) {
            equivalences.clear_per_partition_constants();
        }
        let emission_type = if operator.is_row_wise {
            cpu_plan.properties().emission_type
        } else {
            EmissionType::Both
        };
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partition_count),
            emission_type,
            cpu_plan.properties().boundedness,
        );
        let properties = Arc::new(properties.with_evaluation_type(EvaluationType::Eager));
        Self::from_definition(OperatorDefinition {
            cpu_plan,
            operator,
            inputs,
            is_order_required,
            is_limited,
            is_profiled: false,
            policy: ExecutionPolicy::Forced,
            metrics: Arc::default(),
            properties,
        })
    }

    fn from_definition(definition: OperatorDefinition) -> Self {
        Self {
            definition: Arc::new(definition),
            executions: ExecutionTracker::default(),
        }
    }

    /// Returns a copy with `policy` and with separate metrics.
    pub fn clone_with_policy(&self, policy: ExecutionPolicy) -> Arc<Self> {
        Arc::new(Self::from_definition(OperatorDefinition {
            policy,
            metrics: Arc::default(),
            ..OperatorDefinition::clone(&self.definition)
        }))
    }

    pub fn has_cpu_expressions(&self) -> bool {
        !self.definition.operator.cpu_exprs.is_empty()
    }

    /// Lists the expressions that the CPU evaluates, with their reasons, if there are any.
    pub fn describe_cpu_expressions(&self) -> Option<String> {
        (self.definition.operator.cpu_exprs.iter())
            .map(|entry| format!("{} is computed on the CPU: {}", entry.expr, entry.reason.0))
            .reduce(|descriptions, description| format!("{descriptions}; {description}"))
    }

    /// Whether the subplan must emit rows at a point from which the CPU plan could not resume.
    pub fn emits_before_completion(&self) -> bool {
        self.definition.is_limited && !self.definition.is_row_wise()
    }

    pub fn policy(&self) -> ExecutionPolicy {
        self.definition.policy
    }

    pub fn operator_metrics(&self) -> &Arc<OperatorMetrics> {
        &self.definition.metrics
    }
}

/// Sets the GPU operators of `plan` to count rows and time kernels, for `EXPLAIN ANALYZE`.
pub fn enable_profiling(plan: PlanRef) -> Result<PlanRef> {
    let profile_node = |node: PlanRef| match node.downcast_ref::<GpuExec>() {
        Some(operator) => {
            let definition = OperatorDefinition {
                is_profiled: true,
                // Counting rows needs additional kernels, which no warm-up has compiled.
                policy: match operator.policy() {
                    ExecutionPolicy::NonBlocking => ExecutionPolicy::Blocking,
                    policy => policy,
                },
                ..OperatorDefinition::clone(&operator.definition)
            };
            Ok(Transformed::yes(
                Arc::new(GpuExec::from_definition(definition)) as PlanRef,
            ))
        }
        None => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_up(profile_node)?.data)
}

impl fmt::Debug for GpuExec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_tuple(self.name())
            .field(&self.children())
            .finish()
    }
}

impl DisplayAs for GpuExec {
    /// Writes the details of `cpu_plan` under this node's name.
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        let cpu_plan = &self.definition.cpu_plan;
        let cpu_description =
            fmt::from_fn(|formatter| cpu_plan.fmt_as(format, formatter)).to_string();
        match format {
            DisplayFormatType::TreeRender => formatter.write_str(&cpu_description),
            _ => write!(
                formatter,
                "{}{}",
                self.name(),
                cpu_description
                    .find(':')
                    .map_or("", |colon_index| &cpu_description[colon_index..])
            ),
        }
    }
}

impl ExecutionPlan for GpuExec {
    fn name(&self) -> &str {
        self.definition.operator.name
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.definition.properties
    }

    fn children(&self) -> Vec<&PlanRef> {
        self.definition
            .inputs
            .iter()
            .map(|input| &input.node)
            .collect()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.definition.cpu_plan.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<PlanRef>) -> Result<PlanRef> {
        let mut definition = OperatorDefinition::clone(&self.definition);
        if children.len() != definition.inputs.len() {
            return internal_err!(
                "{} requires {} inputs, but got {}",
                self.name(),
                definition.inputs.len(),
                children.len()
            );
        }
        definition
            .inputs
            .iter_mut()
            .zip(children)
            .for_each(|(input, child)| input.node = child);
        Ok(Arc::new(Self::from_definition(definition)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.executions
            .execute_partition(&self.definition, partition, context)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(
            self.operator_metrics()
                .to_metrics_set(self.definition.is_profiled),
        )
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        match args.partition() {
            None => StatisticsContext::new().compute(&*self.definition.cpu_plan, args),
            Some(_) => Ok(Arc::new(Statistics::new_unknown(&self.schema()))),
        }
    }
}
