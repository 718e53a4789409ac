//! Rejects a user-defined function that a decoder would resolve to the built-in of the same name.

use std::any::Any;
use std::sync::LazyLock;

use datafusion::common::not_impl_err;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, WindowUDF};

use super::has_same_type;

static DEFAULT_SESSION: LazyLock<SessionState> =
    LazyLock::new(|| SessionStateBuilder::new_with_default_features().build());

/// Compares types rather than values, since a built-in function may hold session options.
fn check_implementation(name: &str, actual: &dyn Any, built_in: Option<&dyn Any>) -> Result<()> {
    if built_in.is_some_and(|built_in| !has_same_type(actual, built_in)) {
        return not_impl_err!("the user-defined function {name} has a built-in function's name");
    }
    Ok(())
}

/// Defines a check for one function type, given the session's registry for that type.
macro_rules! define_check {
    ($check:ident, $function_type:ty, $registry:ident) => {
        pub(super) fn $check(function: &$function_type) -> Result<()> {
            let built_in = DEFAULT_SESSION.$registry().get(function.name());
            let built_in = built_in.map(|built_in| &**built_in.inner() as &dyn Any);
            check_implementation(function.name(), &**function.inner(), built_in)
        }
    };
}

define_check!(check_scalar, ScalarUDF, scalar_functions);
define_check!(check_aggregate, AggregateUDF, aggregate_functions);
define_check!(check_window, WindowUDF, window_functions);
define_check!(check_higher_order, HigherOrderUDF, higher_order_functions);
