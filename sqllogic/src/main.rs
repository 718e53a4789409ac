//! The `sqllogic` command, which compares datafusion-cuda's query results with DataFusion's.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    datafusion_cuda_sqllogic::main(std::env::args_os().collect())
}
