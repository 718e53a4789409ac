//! The kernel core of `datafusion-cuda`: relational operators over Arrow data, run as generated,
//! fused CUDA kernels. It does not depend on DataFusion.
//!
//! Describe a query as an [`ir::Plan`], open a [`Gpu`], and call [`execute_plan`] with an
//! [`ExecutionContext`] and a [`Source`] for each scan. Each resulting [`DeviceBatch`] can be
//! downloaded as Arrow arrays.
//!
//! The modules are layers, and each imports only those before it: `error`, `types`, `regex`,
//! `device`, `runtime`, `column`, `ir`, `lir`, `backend`, `exec`, `parquet`.

mod backend;
mod column;
pub mod device;
mod error;
mod exec;
pub mod ir;
mod lir;
pub mod parquet;
pub mod regex;
mod runtime;
pub mod types;

pub use column::{
    Column, DeviceBatch, HostBatch, UploadedBatch, estimate_upload_bytes, load_resident_column,
};
pub use error::{Error, Result};
pub use exec::{Source, execute_plan};
pub use runtime::{
    CacheEntry, CacheKey, ColumnOrigin, DeviceId, DeviceStatus, ExecutionContext,
    ExecutionSettings, ExecutionStats, Gpu, ReserveHostMemory,
};
pub use types::get_physical_type;
