//! Runs Apache DataFusion's queries on NVIDIA GPUs, with the same results as on the CPU.
//!
//! ```
//! use datafusion::prelude::SessionContext;
//! use datafusion_cuda::GpuExt;
//!
//! let ctx = SessionContext::new().with_gpu();
//! ```
//!
//! Without a usable GPU, queries run on the CPU. [`GpuOptions`] lists the settings. The table
//! functions `gpu_explain('SELECT …')`, `gpu_devices()` and `gpu_cache()` show the placement of each
//! operator with its reason, the devices, and the resident columns.

#[cfg(feature = "distributed")]
pub mod distributed;
mod exec;
#[doc(hidden)]
pub mod internal;
mod metrics;
mod optimizer;
mod options;
mod placement;
mod plan_util;
mod report;
mod runtime;
mod serializing;
mod session;
mod source;
mod table_functions;
mod translate;

pub use datafusion_cuda_kernels::DeviceId;
pub use datafusion_cuda_kernels::device::DeviceInfo;
pub use metrics::GpuReport;
pub use optimizer::GpuRule;
pub use options::{ChunkRows, Fallback, GpuOptions, MemoryLimit, Mode, open_gpu};
pub use plan_util::nodes;
pub use runtime::{GpuRuntime, warm_ups_done};
pub use serializing::check_serializable;
pub use session::GpuExt;
