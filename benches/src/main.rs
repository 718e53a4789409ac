//! The benchmark binary. `bench --help` lists its options.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    datafusion_cuda_bench::main(std::env::args_os().collect())
}
