//! Lowers the operators of a GPU subplan to one plan of the kernel crate.

use std::sync::Arc;

use datafusion_cuda_kernels::ir::Plan;
use datafusion_cuda_kernels::types::PhysicalType;
use datafusion_cuda_kernels::{Error, Result};

use super::gpu_exec::{GpuExec, OperatorDefinition};
use crate::plan_util::PlanRef;
use crate::translate::{GpuOperator, get_physical_type_and_range, translate_operator};

fn get_definition(node: &PlanRef) -> Option<&OperatorDefinition> {
    node.downcast_ref::<GpuExec>()
        .map(|gpu_exec| &*gpu_exec.definition)
}

fn get_physical_types(node: &PlanRef) -> Vec<PhysicalType> {
    let schema = node.schema();
    let fields = schema.fields().iter();
    fields
        .map(|field| get_physical_type_and_range(field.data_type()).0)
        .collect()
}

impl GpuExec {
    /// Returns the CPU nodes that the subplan reads, from left to right.
    pub fn collect_sources(&self) -> Vec<&PlanRef> {
        self.definition.collect_sources()
    }
}

impl OperatorDefinition {
    pub(super) fn collect_sources(&self) -> Vec<&PlanRef> {
        let inputs = self.inputs.iter().map(|input| &input.node);
        inputs
            .flat_map(|node| get_definition(node).map_or_else(|| vec![node], Self::collect_sources))
            .collect()
    }

    /// Whether `predicate` is true for any operator of the subplan.
    pub(super) fn has_operator(&self, predicate: fn(&GpuOperator) -> bool) -> bool {
        let mut children = self
            .inputs
            .iter()
            .filter_map(|input| get_definition(&input.node));
        predicate(&self.operator) || children.any(|child| child.has_operator(predicate))
    }

    /// Whether the subplan only filters and projects, so that the CPU plan can resume at any row.
    pub(super) fn is_row_wise(&self) -> bool {
        !self.has_operator(|operator| !operator.is_row_wise)
    }

    /// Returns the kernel plan. Its scans are numbered in the order of [`Self::collect_sources`].
    pub(super) fn lower_subplan(&self) -> Result<Arc<Plan>> {
        let input = self.lower_operator(&mut 0)?;
        let (actual_types, expected_types) =
            (input.get_output_types(), get_physical_types(&self.cpu_plan));
        if actual_types != expected_types {
            return Err(Error::Internal(format!(
                "{} computes columns of the physical types {actual_types:?}, but its schema has {expected_types:?}",
                self.operator.name
            )));
        }
        if !self.is_limited {
            return Ok(input);
        }
        // The actual limit is applied above the subplan.
        Ok(Arc::new(Plan::Limit {
            input,
            skip: 0,
            fetch: Some(usize::MAX),
        }))
    }

    fn lower_operator(&self, next_source_index: &mut usize) -> Result<Arc<Plan>> {
        let mut inputs = Vec::new();
        for input in &self.inputs {
            inputs.push(match get_definition(&input.node) {
                Some(child) if self.is_profiled => Arc::new(Plan::CountRows(
                    child.lower_operator(next_source_index)?,
                    child.metrics.output_row_count.clone(),
                )),
                Some(child) => child.lower_operator(next_source_index)?,
                None => {
                    *next_source_index += 1;
                    Arc::new(Plan::Scan {
                        source_index: *next_source_index - 1,
                        physical_types: get_physical_types(&input.node),
                    })
                }
            });
        }
        if !self.operator.reads_subquery {
            return Ok((self.operator.build_plan)(inputs));
        }
        let operator = translate_operator(&self.cpu_plan, self.is_order_required)
            .map_err(|reason| Error::Unsupported(reason.0))?;
        Ok((operator.build_plan)(inputs))
    }
}
