//! Translates aggregate function calls according to their rows in the aggregate table.

use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_cuda_kernels::ir::{AggregateExpr, Expr, Reduction};
use datafusion_cuda_kernels::types::ValueRange;

use super::definition::{
    AggregateArgument, AggregateCall, AggregateDefinition, AggregateOptions, Arguments, Distinct,
    PartialState, SlidingForm,
};
use super::find_definition;
use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};
use crate::translate::expr::{ExprScope, TypedExpr};

/// Collects the reductions of one operator's aggregates.
pub(in crate::translate) struct AggregateBuilder<'a, 'b> {
    scope: &'a mut ExprScope<'b>,
    /// The output column index of the first reduction.
    first_index: usize,
    options: AggregateOptions,
    reductions: Vec<AggregateExpr>,
    /// The shared sort keys, by argument and FILTER clause.
    sort_keys: Vec<((PhysicalExprRef, Option<PhysicalExprRef>), Expr)>,
}

impl<'a, 'b> AggregateBuilder<'a, 'b> {
    pub fn new(
        scope: &'a mut ExprScope<'b>,
        first_index: usize,
        options: AggregateOptions,
    ) -> Self {
        Self {
            scope,
            first_index,
            options,
            reductions: Vec::new(),
            sort_keys: Vec::new(),
        }
    }

    pub fn into_reductions(self) -> Vec<AggregateExpr> {
        self.reductions
    }

    /// Adds the reductions of `function` over the rows that pass `filter`. Returns its output
    /// columns: the final value, or the state columns of a partial aggregate.
    pub fn add_aggregate(
        &mut self,
        function: &AggregateFunctionExpr,
        filter: Option<&PhysicalExprRef>,
    ) -> Result<Vec<Expr>, UnsupportedReason> {
        let Some(definition) = find_definition(function.fun()) else {
            unsupported!(
                "the aggregate function {} is not supported",
                function.fun().name()
            );
        };
        self.check_modifiers(definition, function)?;
        if self.options.is_sliding
            && let Some(translate_sliding) = definition.translate_sliding
            && let Some(SlidingForm { reductions, finish }) =
                translate_sliding(function, self.scope)
        {
            return Ok(vec![finish(&self.add_reductions(reductions))]);
        }

        let call = self.translate_call(definition, function, filter)?;
        let mut reductions = (definition.reduce)(&call)?;
        if function.is_distinct() && definition.distinct == Distinct::Deduplicated {
            deduplicate_reductions(&call, &mut reductions)?;
        }
        let state = self.add_reductions(reductions);
        let final_value = (definition.finish)(&call, &state)?;
        match definition.partial_state {
            PartialState::Columns(build_state) if self.options.is_partial => {
                build_state(&call, &state)
            }
            _ => Ok(vec![final_value]),
        }
    }

    /// Checks that `definition` supports the call's DISTINCT clause and the operator's mode.
    fn check_modifiers(
        &self,
        definition: &AggregateDefinition,
        function: &AggregateFunctionExpr,
    ) -> Result<(), UnsupportedReason> {
        let name = function.fun().name();
        let needs_deduplication =
            function.is_distinct() && definition.distinct != Distinct::Ignored;
        if needs_deduplication && definition.distinct == Distinct::Unsupported {
            unsupported!("the aggregate function {name} is not supported with DISTINCT");
        }
        if self.options.is_partial
            && (needs_deduplication
                || matches!(definition.partial_state, PartialState::Unsupported))
        {
            let modifier = if needs_deduplication {
                " with DISTINCT"
            } else {
                ""
            };
            unsupported!(
                "the aggregate function {name}{modifier} is not supported in an AggregateExec \
                 with mode=Partial that is separate from its final aggregate"
            );
        }
        Ok(())
    }

    fn translate_call<'c>(
        &mut self,
        definition: &AggregateDefinition,
        function: &'c AggregateFunctionExpr,
        filter: Option<&PhysicalExprRef>,
    ) -> Result<AggregateCall<'c>, UnsupportedReason> {
        let exprs = function.expressions();
        let value_count = match definition.arguments {
            Arguments::Values(count) => Some(count),
            Arguments::Validity => function.is_distinct().then_some(1),
        };
        if let Some(expected_count) = value_count.filter(|count| *count != exprs.len()) {
            unsupported!(
                "the aggregate function {} is supported with {expected_count} arguments, but has \
                 {}",
                function.fun().name(),
                exprs.len()
            );
        }
        let predicate = match filter {
            Some(filter) => self.scope.translate_boolean(filter)?,
            None => Expr::boolean(true),
        };
        let mut arguments = Vec::new();
        for expr in exprs {
            let value = self.translate_argument(&expr, &predicate, value_count.is_some())?;
            let sort_key = self.get_sort_key((expr, filter.cloned()), &value);
            arguments.push(AggregateArgument { value, sort_key });
        }
        Ok(AggregateCall {
            function,
            options: self.options,
            filter: predicate,
            arguments,
        })
    }

    /// Translates `expr`, as NULL in the rows that `filter` rejects. DataFusion may not evaluate it
    /// for those rows, so no subexpression of a filtered argument is extracted for the CPU.
    fn translate_argument(
        &mut self,
        expr: &PhysicalExprRef,
        filter: &Expr,
        needs_value: bool,
    ) -> Result<TypedExpr, UnsupportedReason> {
        let may_use_cpu = self.scope.may_use_cpu;
        self.scope.may_use_cpu &= filter.is_boolean_literal(true);
        let argument = if needs_value {
            self.scope.translate_value(expr)
        } else {
            self.scope.translate_pass_through(expr)
        };
        self.scope.may_use_cpu = may_use_cpu;
        let mut argument = argument?;
        argument.expr = filter.if_else(
            argument.expr.clone(),
            Expr::null(argument.expr.physical_type()),
        );
        Ok(argument)
    }

    fn get_sort_key(
        &mut self,
        source: (PhysicalExprRef, Option<PhysicalExprRef>),
        value: &TypedExpr,
    ) -> Expr {
        if let Some((_, sort_key)) = self
            .sort_keys
            .iter()
            .find(|(existing, _)| *existing == source)
        {
            return sort_key.clone();
        }
        let sort_key = value.to_total_order_key();
        self.sort_keys.push((source, sort_key.clone()));
        sort_key
    }

    /// Appends `reductions`, and returns a reference to the result column of each.
    fn add_reductions(&mut self, reductions: Vec<AggregateExpr>) -> Vec<Expr> {
        let indices = self.first_index + self.reductions.len()..;
        let state = indices
            .zip(&reductions)
            .map(|(index, reduction)| {
                Expr::input(
                    index,
                    reduction.physical_type(),
                    get_result_range(reduction),
                )
            })
            .collect();
        self.reductions.extend(reductions);
        state
    }
}

/// Makes each of `reductions` read one row for each distinct value of the call's first argument.
fn deduplicate_reductions(
    call: &AggregateCall,
    reductions: &mut [AggregateExpr],
) -> Result<(), UnsupportedReason> {
    let key = call.get_first_argument().to_total_order_key();
    for reduction in reductions {
        let AggregateExpr::SinglePass(aggregate) = reduction else {
            unsupported!(
                "the aggregate function {} is not supported with DISTINCT, because it needs \
                 several passes",
                call.function.fun().name()
            );
        };
        aggregate.distinct = Some(key.clone());
    }
    Ok(())
}

fn get_result_range(reduction: &AggregateExpr) -> ValueRange {
    match reduction {
        AggregateExpr::SinglePass(aggregate) => match aggregate.reduction {
            Reduction::Count => ValueRange::from_unsigned_bits(63),
            Reduction::Sum => ValueRange::ANY,
            Reduction::Min | Reduction::Max => aggregate.value.range(),
        },
        AggregateExpr::SquaredDeviations(_) => ValueRange::ANY,
        AggregateExpr::OrderStatistic { value, .. } => value.range(),
    }
}
