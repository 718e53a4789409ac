//! Executes GPU subplans: trees of adjacent GPU operators.

mod driver;
mod fallback;
mod gpu_exec;
mod output;
mod result_batch;
mod result_buffer;
mod shared_dictionary;
mod subplan;

pub use gpu_exec::enable_profiling;
pub(crate) use gpu_exec::{ExecutionPolicy, GpuExec, OperatorInput};
