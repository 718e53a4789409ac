//! Runs a [`KernelProgram`](crate::lir::KernelProgram), by printing it as CUDA C++ and compiling that.

mod cuda_source;
mod launch;
#[cfg(all(test, feature = "emulator"))]
mod tests;

pub(crate) use launch::launch_program;
