//! Translates DataFusion's physical operators and expressions into the kernel crate's IR.
//!
//! A translation either succeeds or returns the reason why it is unsupported. There is no other
//! list of what is supported.

mod aggregates;
mod expr;
mod functions;
mod operators;
mod windows;

pub(crate) use expr::{get_download_type, get_physical_type_and_range};
pub(crate) use operators::{GpuOperator, split_scan, translate_operator, withdraw_dynamic_filter};
