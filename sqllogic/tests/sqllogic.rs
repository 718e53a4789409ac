//! Runs each `.slt` file and each scenario as a named test, on `DATAFUSION_CUDA_TEST_DEVICE`.

use std::process::ExitCode;

fn main() -> ExitCode {
    datafusion_cuda_sqllogic::run_tests(libtest_mimic::Arguments::from_args())
}
