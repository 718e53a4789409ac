//! Kernel tests. They run on the emulator, or on the device that `DATAFUSION_CUDA_TEST_DEVICE`
//! names.

mod bitmaps;
mod current_context;
mod fixture;
mod hash_tables;
mod limits;
mod nulls;
mod pattern_generator;
mod pattern_matching;
mod row_errors;
mod sinks;
