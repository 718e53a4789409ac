//! Hooks for this workspace's tests, benchmark and Python package. They are not part of the public
//! API and can change in any release.

pub use datafusion_cuda_kernels::Gpu;
pub use datafusion_cuda_kernels::device::add_python_site;

pub use crate::exec::enable_profiling;
pub use crate::optimizer::{Placement, explain_physical_plan, may_rewrite_plan};
pub use crate::plan_util::UncachedMemorySource;
pub use crate::report::explain_logical_plan;
pub use crate::serializing::check_round_trip;
