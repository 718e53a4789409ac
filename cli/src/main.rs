//! DataFusion's SQL shell, running its queries on NVIDIA GPUs.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    datafusion_cuda_cli::main(std::env::args_os().collect())
}
