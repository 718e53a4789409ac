//! The typed intermediate representation (IR) of a query: expressions and plans.
//!
//! Integers, dates, timestamps and decimals are all mathematical integers with an inferred
//! [`ValueRange`]. The caller expresses widths, wrapping and scales as explicit operations. An operation
//! that the inferred ranges prove redundant is eliminated.

mod aggregate;
mod build;
mod casing;
mod expr;
pub mod function;
mod join;
mod matches;
mod pattern;
mod plan;
mod properties;
mod read_column;
mod row_error;
mod signature;
mod window;

pub use aggregate::{AggregateExpr, GroupingSet};
pub use expr::{Comparison, Expr, OverflowMode};
pub(crate) use expr::{DeviceTable, InputDependency, Op};
pub use join::{Join, JoinSideRole, RangeListener};
pub use plan::{Aggregate, HostFunction, Plan, Reduction, SortKey};
pub(crate) use row_error::RowError;
pub(crate) use signature::{DeviceType, Signature, SignatureType};
pub use window::{Frame, FrameBound, Window, WindowFunction};
