//! The allow list and the comparison for the physical expressions of a node.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::format::DEFAULT_CAST_OPTIONS;
use datafusion::common::not_impl_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr,
    IsNullExpr, LambdaExpr, LambdaVariable, LikeExpr, Literal, NegativeExpr, NotExpr, TryCastExpr,
    lit,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{HigherOrderFunctionExpr, PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;

use super::{functions, has_same_type, is_any_of};

/// Every expression and subexpression of `node`, in pre-order. Dynamic filters are omitted: they
/// only prune, their keys are among the producer's expressions, and a decoder may add its own.
fn collect_expressions(node: &Arc<dyn ExecutionPlan>) -> Result<Vec<PhysicalExprRef>> {
    let mut expressions = Vec::new();
    node.apply_expressions(&mut |root| {
        root.apply(|expr| {
            if expr.is::<DynamicFilterPhysicalExpr>() {
                return Ok(TreeNodeRecursion::Jump);
            }
            expressions.push(expr.clone());
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(expressions)
}

pub(super) fn check_expressions(node: &Arc<dyn ExecutionPlan>) -> Result<()> {
    collect_expressions(node)?.iter().try_for_each(check_expr)
}

/// Checks `expr`, apart from its children.
fn check_expr(expr: &PhysicalExprRef) -> Result<()> {
    let has_no_metadata = |metadata: Option<&HashMap<_, _>>| metadata.is_none_or(HashMap::is_empty);
    let is_allowed = if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        functions::check_scalar(call.fun())?;
        expr.return_field(&Schema::empty())?.metadata().is_empty()
    } else if let Some(call) = expr.downcast_ref::<HigherOrderFunctionExpr>() {
        functions::check_higher_order(call.fun())?;
        true
    } else if let Some(literal) = expr.downcast_ref::<Literal>() {
        literal.value().data_type() != DataType::Float16
            && *literal == Literal::new(literal.value().clone())
    } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        // `fail_on_overflow` is not serialized, and only equality reveals it.
        let unchecked = BinaryExpr::new(lit(0), *binary.op(), lit(0));
        strip_operands(expr)?.downcast_ref() == Some(&unchecked)
    } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        *cast.cast_options() == DEFAULT_CAST_OPTIONS && has_no_metadata(cast.target_metadata())
    } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
        has_no_metadata(cast.target_metadata())
    } else {
        is_any_of!(
            &**expr,
            [
                CaseExpr,
                Column,
                InListExpr,
                IsNotNullExpr,
                IsNullExpr,
                LambdaExpr,
                LambdaVariable,
                LikeExpr,
                NegativeExpr,
                NotExpr,
                ScalarSubqueryExpr,
            ]
        )
    };
    if !is_allowed {
        return not_impl_err!("the expression {expr} is not known to survive serialization");
    }
    Ok(())
}

/// A binary expression with constant operands, so that comparing it does not recurse.
fn strip_operands(binary: &PhysicalExprRef) -> Result<PhysicalExprRef> {
    binary.clone().with_new_children(vec![lit(0), lit(0)])
}

pub(super) fn has_same_expressions(
    original: &Arc<dyn ExecutionPlan>,
    decoded: &Arc<dyn ExecutionPlan>,
) -> Result<bool> {
    let (original, decoded) = (
        collect_expressions(original)?,
        collect_expressions(decoded)?,
    );
    for (original, decoded) in original.iter().zip(&decoded) {
        if !is_same_expr(original, decoded)? {
            return Ok(false);
        }
    }
    Ok(original.len() == decoded.len())
}

/// Compares two expressions apart from their children. Plain equality would also compare the
/// session options that each function call holds.
fn is_same_expr(original: &PhysicalExprRef, decoded: &PhysicalExprRef) -> Result<bool> {
    let children = original.children();
    if !has_same_type(&**original, &**decoded) || children.len() != decoded.children().len() {
        return Ok(false);
    }
    if let Some(call) = original.downcast_ref::<ScalarFunctionExpr>() {
        let schema = Schema::empty();
        return Ok(
            decoded.downcast_ref().map(ScalarFunctionExpr::fun) == Some(call.fun())
                && original.return_field(&schema)? == decoded.return_field(&schema)?,
        );
    }
    if let Some(call) = original.downcast_ref::<HigherOrderFunctionExpr>() {
        return Ok(decoded.downcast_ref().map(HigherOrderFunctionExpr::fun) == Some(call.fun()));
    }
    if let Some(cast) = original.downcast_ref::<CastExpr>() {
        // An explicit nullability matters only through the node's schema, which is compared.
        return Ok(decoded.downcast_ref::<CastExpr>().is_some_and(|decoded| {
            decoded.cast_type() == cast.cast_type() && decoded.cast_options() == cast.cast_options()
        }));
    }
    if let Some(cast) = original.downcast_ref::<TryCastExpr>() {
        return Ok(decoded.downcast_ref().map(TryCastExpr::cast_type) == Some(cast.cast_type()));
    }
    if original.is::<BinaryExpr>() {
        return Ok(strip_operands(original)? == strip_operands(decoded)?);
    }
    // Equality would compare the containers of the results, and a decoded plan has its own.
    if original.is::<ScalarSubqueryExpr>() {
        return Ok(original.to_string() == decoded.to_string());
    }
    let children = children.into_iter().cloned().collect();
    Ok(decoded.clone().with_new_children(children)?.eq(original))
}
