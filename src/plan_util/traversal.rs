//! Traverses and rewrites physical plans.

use std::sync::Arc;

use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;

use super::PlanRef;

/// Iterates over all nodes of `plan` in pre-order.
pub fn nodes(plan: &PlanRef) -> impl Iterator<Item = &PlanRef> {
    let mut stack = vec![plan];
    std::iter::from_fn(move || {
        let node = stack.pop()?;
        stack.extend(node.children().into_iter().rev());
        Some(node)
    })
}

/// Returns the chain of single-input nodes from `node` down to `descendant`, with `replacement` in
/// place of `descendant`. See [`replace_children`] for `resets_state`.
pub(crate) fn replace_descendant(
    node: &PlanRef,
    descendant: &PlanRef,
    replacement: PlanRef,
    resets_state: bool,
) -> Result<PlanRef> {
    match node.children()[..] {
        _ if Arc::ptr_eq(node, descendant) => Ok(replacement),
        [child] => replace_children(
            node,
            vec![replace_descendant(
                child,
                descendant,
                replacement,
                resets_state,
            )?],
            resets_state,
        ),
        _ => internal_err!(
            "expected a chain of single-input nodes down to {}, but found {}",
            descendant.name(),
            node.name()
        ),
    }
}

/// Returns `node` over `children`. If `resets_state`, it shares no execution state with `node`.
pub(crate) fn replace_children(
    node: &PlanRef,
    children: Vec<PlanRef>,
    resets_state: bool,
) -> Result<PlanRef> {
    let node = replace_children_if_necessary(node.clone(), children)?;
    if resets_state {
        node.reset_state()
    } else {
        Ok(node)
    }
}
