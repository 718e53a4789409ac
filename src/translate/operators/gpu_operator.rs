//! The result of translating an operator.

use std::sync::Arc;

use datafusion_cuda_kernels::ir::{Expr, Plan};

use crate::plan_util::PlanRef;
use crate::translate::expr::{CpuExpr, ExprScope};

/// Builds an operator's kernel plan from the kernel plans of its inputs.
type PlanBuilder = Arc<dyn Fn(Vec<Arc<Plan>>) -> Arc<Plan> + Send + Sync>;

/// A translated operator.
#[derive(Clone)]
pub(crate) struct GpuOperator {
    pub name: &'static str,
    pub build_plan: PlanBuilder,
    /// Each input node of the CPU plan, and whether the operator needs its order.
    pub inputs: Vec<(PlanRef, bool)>,
    /// Whether it reads a scalar subquery, and so must be translated again for each execution.
    pub reads_subquery: bool,
    /// Whether it casts a dictionary to `Utf8View`. DataFusion returns an empty string for a NULL
    /// dictionary value but NULL for a NULL key, and kernels cannot distinguish the two.
    pub loses_null_entries: bool,
    /// Whether each output row depends on exactly one input row.
    pub is_row_wise: bool,
    /// Whether it consumes a whole input, other than a join's build side, before it outputs a row.
    pub is_blocking: bool,
    /// The subexpressions that it evaluates on the CPU.
    pub cpu_exprs: Vec<CpuExpr>,
    /// Whether it is row-wise and starts by downloading all its rows for a CPU expression. Such an
    /// operator is profitable only if it joins adjacent GPU operators into one GPU subplan.
    pub is_unprofitable_alone: bool,
}

impl GpuOperator {
    pub(super) fn new(
        name: &'static str,
        inputs: Vec<(PlanRef, bool)>,
        build_plan: impl Fn(Vec<Arc<Plan>>) -> Arc<Plan> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            build_plan: Arc::new(build_plan),
            inputs,
            reads_subquery: false,
            loses_null_entries: false,
            is_row_wise: false,
            is_blocking: false,
            cpu_exprs: Vec::new(),
            is_unprofitable_alone: false,
        }
    }

    /// Creates an operator that outputs the rows of `input` unchanged.
    pub(super) fn from_input(name: &'static str, input: &PlanRef, needs_order: bool) -> Self {
        Self::new(name, vec![(input.clone(), needs_order)], |inputs| {
            inputs[0].clone()
        })
    }

    pub(super) fn into_blocking(self) -> Self {
        Self {
            is_blocking: true,
            ..self
        }
    }

    /// Appends the plan node that `build_next` creates from the current plan.
    pub(super) fn add_step(
        self,
        build_next: impl Fn(Arc<Plan>) -> Plan + Send + Sync + 'static,
    ) -> Self {
        let build_input = self.build_plan;
        Self {
            build_plan: Arc::new(move |inputs| Arc::new(build_next(build_input(inputs)))),
            ..self
        }
    }

    pub(super) fn add_projection(self, columns: Vec<Expr>) -> Self {
        self.add_step(move |input| Plan::Project(input, columns.clone()))
    }

    /// Limits the output to `fetch` rows. DataFusion limits each partition and then the merged
    /// rows; a single global limit gives an equally valid result.
    pub(super) fn add_limit(self, fetch: Option<usize>) -> Self {
        match fetch {
            Some(_) => Self {
                is_row_wise: false,
                ..self.add_step(move |input| Plan::Limit {
                    input,
                    skip: 0,
                    fetch,
                })
            },
            None => self,
        }
    }

    /// Appends the pending CPU columns of `scope`. The current output must consist of the input
    /// columns of `scope` and the CPU columns that were appended earlier.
    pub(super) fn add_cpu_columns(mut self, scope: &mut ExprScope) -> Self {
        for column in scope.take_pending_cpu_columns() {
            let (arguments, function) = (column.arguments, column.function);
            self = self
                .add_step(move |input| Plan::HostCall(input, arguments.clone(), function.clone()));
            self.cpu_exprs.push(column.description);
        }
        self
    }
}
