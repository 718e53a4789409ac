//! Inspects and rewrites DataFusion's physical plans, and defines the plan nodes and data sources
//! that every higher layer must recognize.

mod classify;
#[cfg(feature = "distributed")]
mod cluster_nodes;
mod early_termination;
pub(crate) mod errors;
mod ordering;
#[cfg(feature = "distributed")]
mod received;
mod scans;
pub(crate) mod snapshot;
pub(crate) mod snapshot_source;
mod stopwatch;
mod traversal;
mod uncached_source;
mod unsupported;

use std::sync::Arc;

pub(crate) use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;

pub(crate) use classify::*;
#[cfg(feature = "distributed")]
pub(crate) use cluster_nodes::*;
pub(crate) use early_termination::*;
pub(crate) use ordering::*;
#[cfg(feature = "distributed")]
pub(crate) use received::ReceivedExec;
pub(crate) use scans::*;
pub(crate) use stopwatch::StopwatchExec;
pub use traversal::nodes;
pub(crate) use traversal::{replace_children, replace_descendant};
pub use uncached_source::UncachedMemorySource;
pub(crate) use unsupported::*;

/// A node of a physical plan.
pub(crate) type PlanRef = Arc<dyn ExecutionPlan>;
