//! The real driver's current context is the same before and after a query.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::DataType::Int64;
use datafusion_cuda_kernels::device::{Cuda, Device};
use datafusion_cuda_kernels::ir::{Expr, Plan};
use datafusion_cuda_kernels::{DeviceId, Gpu};
use libloading::Library;

use crate::fixture::{create_scan, create_table, run_plan};

type ContextHandle = *mut c_void;
type CreateContext = unsafe extern "C" fn(*mut ContextHandle, c_uint, c_int) -> c_uint;
type GetContext = unsafe extern "C" fn(*mut ContextHandle) -> c_uint;
type DestroyContext = unsafe extern "C" fn(ContextHandle) -> c_uint;

/// Runs a query on the shared device, then opens, uses and drops a second handle to it.
fn use_device(ordinal: usize) {
    let table = create_table([Arc::new(Int64Array::from(vec![1, 2, 3]))]);
    let (input, columns) = create_scan(0, &table);
    let plan = Plan::Project(input, vec![columns[0].clone() + Expr::int(1)]);
    let result = run_plan(&plan, &[&table], &[Int64]);
    assert_eq!(result.get_integers(0), [Some(2), Some(3), Some(4)]);
    Gpu::describe_device(&DeviceId::Ordinal(ordinal)).unwrap();

    let device = Cuda::open(ordinal).unwrap();
    let address = device.allocate(16).unwrap();
    let (mut source, mut target) = (vec![7; 16], [0; 16]);
    // SAFETY: each range is the whole allocation, which is not used after it is freed.
    unsafe {
        device.write(address, &source).unwrap();
        source.fill(0);
        device.download(&mut [(address, &mut target)]).unwrap();
        device.free(address, 16);
    }
    assert_eq!(target, [7; 16]);
    device.trim_pool();
}

#[test]
fn current_context_is_restored() {
    let device = std::env::var("DATAFUSION_CUDA_TEST_DEVICE").unwrap_or_default();
    let Ok(ordinal) = device.parse::<usize>() else {
        println!("skipped: DATAFUSION_CUDA_TEST_DEVICE is not the ordinal of a GPU");
        return;
    };
    // SAFETY: the library is the CUDA driver, and the types are those of `cuda.h`.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        let create_context = driver.get::<CreateContext>("cuCtxCreate_v2").unwrap();
        let get_context = driver.get::<GetContext>("cuCtxGetCurrent").unwrap();
        let destroy_context = driver.get::<DestroyContext>("cuCtxDestroy_v2").unwrap();
        let get_current_context = || {
            let mut context = ptr::null_mut();
            assert_eq!(get_context(&mut context), 0);
            context
        };

        use_device(ordinal);
        assert_eq!(get_current_context(), ptr::null_mut());

        let mut foreign_context = ptr::null_mut();
        assert_eq!(create_context(&mut foreign_context, 0, ordinal as c_int), 0);
        use_device(ordinal);
        assert_eq!(get_current_context(), foreign_context);
        assert_eq!(destroy_context(foreign_context), 0);
    }
}
