//! Builds the expression that reads a device column.

use super::Expr;
use crate::column::Column;
use crate::types::PhysicalType;

impl Column {
    /// Returns the expression for the value at index `row`.
    pub(crate) fn load_at(&self, row: &Expr) -> Expr {
        let apply_validity = |expr: Expr| match &self.validity {
            Some(validity) => expr.null_unless(&Expr::load(validity, row)),
            None => expr,
        };
        // A string is always a bare load, so that operators can pass its index instead of its bytes.
        match &self.dictionary {
            Some(dictionary) => {
                Expr::load(dictionary, &apply_validity(Expr::load(&self.values, row)))
            }
            None if self.get_physical_type() == PhysicalType::String => {
                Expr::load(&self.values, &apply_validity(row.clone()))
            }
            None => apply_validity(Expr::load(&self.values, row)),
        }
    }
}
