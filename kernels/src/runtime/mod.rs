//! Open devices and their resources: memory, pinned buffers, the compiler, the resident cache, and
//! the execution context through which a query uses them.

mod cache;
mod compiler;
mod context;
mod gpu;
mod headers;
mod memory;
mod pinned;
mod program;

pub use cache::{CacheEntry, CacheKey, ColumnOrigin};
pub(crate) use cache::{CachedValue, get_or_load};
#[cfg(test)]
pub(crate) use context::PADDING_BYTES;
pub use context::{ExecutionContext, ExecutionSettings, ExecutionStats, ReserveHostMemory};
pub use gpu::{DeviceId, DeviceStatus, Gpu};
pub(crate) use headers::Header;
pub(crate) use memory::Buffer;
pub(crate) use pinned::{PINNED_BUFFER_BYTES, PinnedBuffer};
pub(crate) use program::Program;
