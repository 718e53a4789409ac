//! IN lists.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Decimal128Array, StringArray};
use datafusion::physical_expr::expressions::InListExpr;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::Expr;
use datafusion_cuda_kernels::types::PhysicalType;

use super::typed::get_stored_integer;
use super::{ExprTranslator, TypedExpr, TypedExprResult};
use crate::plan_util::{UnsupportedReason, unsupported};

/// The maximum length of an IN list.
const MAX_ITEMS: usize = 65_536;
/// The maximum length of a list that is compared item by item. Longer lists use binary search.
const MAX_LINEAR_SEARCH_ITEMS: usize = 12;

impl ExprTranslator {
    pub(super) fn translate_in_list(
        &mut self,
        list: &InListExpr,
        input: &[TypedExpr],
    ) -> TypedExprResult {
        if list.len() > MAX_ITEMS {
            unsupported!(
                "an IN list of {} items exceeds the limit of {MAX_ITEMS} items",
                list.len()
            );
        }
        let value = self.translate_value(list.expr(), input)?;
        let (mut constants, mut comparisons) = (Vec::new(), Vec::new());
        for item in list.list() {
            match self.get_constant(item)? {
                Some(constant) if list.len() > MAX_LINEAR_SEARCH_ITEMS && !constant.is_null() => {
                    constants.push(constant)
                }
                _ => comparisons.push(value.equals_by_bits(&self.translate_value(item, input)?)?),
            }
        }
        if !constants.is_empty() {
            value.check_comparable(&TypedExpr::try_from_scalar(&constants[0])?)?;
            let (key, sorted_items) = (
                value.to_total_order_key().to_numeric(),
                build_sorted_array(&constants, value.expr.physical_type())?,
            );
            comparisons.insert(
                0,
                key.look_up_sorted(&sorted_items, &sorted_items)
                    .equals(&key),
            );
        }
        let is_member = if comparisons.is_empty() {
            Expr::boolean(false).null_unless(&!value.expr.is_null())
        } else {
            Expr::any(comparisons)
        };
        Ok(TypedExpr::from_boolean(is_member).negate_if(list.negated()))
    }
}

fn build_sorted_array(
    constants: &[ScalarValue],
    physical_type: PhysicalType,
) -> Result<ArrayRef, UnsupportedReason> {
    fn sort_items<T: Ord>(
        items: impl Iterator<Item = Option<T>>,
    ) -> Result<Vec<T>, UnsupportedReason> {
        let Some(mut items) = items.collect::<Option<Vec<_>>>() else {
            unsupported!("an IN list with items of different types is not supported")
        };
        items.sort_unstable();
        Ok(items)
    }
    Ok(match physical_type {
        PhysicalType::String => Arc::new(StringArray::from(sort_items(
            constants.iter().map(|item| item.try_as_str().flatten()),
        )?)),
        _ => Arc::new(Decimal128Array::from(sort_items(
            constants.iter().map(get_stored_integer),
        )?)),
    })
}
