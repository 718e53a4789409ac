//! The physical types and value ranges that columns, expressions and kernels share.

mod layout;
mod physical;
mod range;

pub(crate) use layout::assert_layout;
pub use physical::{PhysicalType, get_physical_type};
pub use range::{Arithmetic, ValueRange};
