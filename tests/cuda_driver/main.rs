//! Tests of the CUDA driver layer against a mock driver, which needs a process of its own.
#![cfg(target_os = "linux")]

mod mock_driver;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::config::ExtensionOptions;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuExt, GpuOptions};
use datafusion_cuda_kernels::device::{Address, Cuda, Device};
use datafusion_cuda_kernels::{DeviceId, Error, Gpu};

use mock_driver::{FREE_BYTES, INTEGRATED_DEVICE, MockDriver};

const KERNEL_SOURCE: &str = r#"extern "C" __global__ void noop(unsigned long long word) {}"#;

fn download_bytes(device: &Cuda, address: Address, byte_count: usize) -> Vec<u8> {
    let mut bytes = vec![0; byte_count];
    // SAFETY: the callers pass the range of a live allocation.
    unsafe { device.download(&mut [(address, &mut bytes)]) }.unwrap();
    bytes
}

#[test]
fn every_entry_point_restores_the_current_context() {
    let mock = MockDriver::lock_instance();
    // Device 0 has a memory pool, and device 1 has none.
    for (ordinal, caller_device) in [(0, None), (0, Some(0)), (0, Some(2)), (1, Some(2))] {
        mock.set_current_device(caller_device);
        let expected_stack = mock.get_context_stack();
        let expected_resources = (mock.get_retain_counts(), mock.get_live_handle_count());
        let assert_restored = |entry_point: &str| {
            assert_eq!(mock.get_context_stack(), expected_stack, "{entry_point}");
        };

        let device = Cuda::open(ordinal).unwrap();
        assert_restored("open");
        assert_eq!(device.get_free_memory().unwrap(), FREE_BYTES);
        assert_restored("free_memory");
        let oversized_result = device.allocate(2 * FREE_BYTES);
        assert!(matches!(oversized_result, Err(Error::OutOfMemory { .. })));
        assert_restored("a failed allocate");
        let pinned = device.allocate_pinned(64).unwrap();
        assert_restored("allocate_pinned");
        let address = device.upload(&[1; 16]).unwrap();
        assert_restored("upload");
        let image = device.compile_source(KERNEL_SOURCE).unwrap();
        let kernels = device.load_kernels(&image, &["noop"]).unwrap();
        assert_restored("load");
        // SAFETY: every range lies in a live allocation, and the kernel takes one word.
        unsafe {
            device.fill_zeros(address, 4).unwrap();
            assert_restored("zero");
            device.write(address + 4, &[2; 4]).unwrap();
            assert_restored("write");
            kernels[0].launch(1, &[address]).unwrap();
            assert_restored("launch");
            let expected_bytes = [[0; 4], [2; 4], [1; 4], [1; 4]].concat();
            assert_eq!(download_bytes(&device, address, 16), expected_bytes);
            assert_restored("download");
            device.free(address, 16);
            assert_restored("free");
            device.free_pinned(pinned, 64);
            assert_restored("free_pinned");
        }
        device.trim_pool();
        assert_restored("trim");
        drop(device);
        assert_restored("drop of the device");
        drop(kernels);
        assert_restored("drop of the kernels");
        let resources = (mock.get_retain_counts(), mock.get_live_handle_count());
        assert_eq!(resources, expected_resources);
    }
}

#[test]
fn sticky_error_restores_the_current_context() {
    let mock = MockDriver::lock_instance();
    mock.set_current_device(Some(2));
    let device = Cuda::open(0).unwrap();
    let image = device.compile_source(KERNEL_SOURCE).unwrap();
    let kernels = device.load_kernels(&image, &["noop"]).unwrap();
    // SAFETY: the kernel takes one word.
    let error = unsafe { kernels[0].launch(1, &[0]) }.unwrap_err();
    assert!(error.to_string().contains("CUDA error 700"), "{error}");
    assert!(device.is_lost() && device.allocate(16).is_err());
    drop((device, kernels));
    assert_eq!(mock.get_context_stack(), (Some(2), 1));
}

#[test]
fn write_retains_its_source_without_synchronizing() {
    let mock = MockDriver::lock_instance();
    let device = Cuda::open(0).unwrap();
    let expected_bytes: Vec<u8> = (0..=u8::MAX).flat_map(|value| [value; 64]).collect();
    let address = device.allocate(expected_bytes.len()).unwrap();
    let synchronization_count = mock.get_synchronization_count();
    for (index, chunk) in expected_bytes.chunks(64).enumerate() {
        let mut source = chunk.to_vec();
        // SAFETY: the range lies in the allocation.
        unsafe { device.write(address + 64 * index as u64, &source) }.unwrap();
        source.fill(0xEE);
    }
    assert_eq!(mock.get_synchronization_count(), synchronization_count);
    let bytes = download_bytes(&device, address, expected_bytes.len());
    assert!(bytes == expected_bytes, "a copy read a modified source");

    // SAFETY: the range lies in the allocation.
    unsafe { device.write(address, &[7; 64]) }.unwrap();
    drop(device);
    assert_eq!(mock.get_modified_source_count(), 0);
}

#[test]
fn write_bounds_the_retained_host_memory() {
    let mock = MockDriver::lock_instance();
    let device = Cuda::open(0).unwrap();
    let source = vec![1; 1 << 20];
    let address = device.allocate(source.len()).unwrap();
    let synchronization_count = mock.get_synchronization_count();
    for _ in 0..80 {
        // SAFETY: the range is the whole allocation.
        unsafe { device.write(address, &source) }.unwrap();
    }
    assert_eq!(mock.get_synchronization_count() - synchronization_count, 2);
}

#[test]
fn gpu_devices_leaves_no_context() {
    let mock = MockDriver::lock_instance();
    mock.set_current_device(Some(1));
    let retain_counts = mock.get_retain_counts();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let batches = runtime.block_on(async {
        let context = SessionContext::new().with_gpu();
        let frame = context.sql("SELECT * FROM gpu_devices()").await.unwrap();
        frame.collect().await.unwrap()
    });
    assert_eq!(mock.get_retain_counts(), retain_counts);
    assert_eq!(retain_counts[0], 0, "the default device is open");
    assert_eq!(mock.get_context_stack(), (Some(1), 1));

    let devices = &batches[0];
    let names: Vec<_> = devices["name"]
        .as_string::<i32>()
        .iter()
        .flatten()
        .collect();
    assert_eq!(names, ["Mock 0", "Mock 1", "Mock 2", "Mock 3"]);
    let free_memory = devices["free_memory"].as_primitive::<UInt64Type>();
    assert_eq!(free_memory.values(), &[FREE_BYTES as u64; 4]);
    for (field, column) in devices.schema().fields().iter().zip(devices.columns()) {
        let expected_null_count = if field.name() == "problem" { 4 } else { 0 };
        assert_eq!(column.null_count(), expected_null_count, "{field}");
    }
}

#[test]
fn default_memory_limit_is_lower_on_an_integrated_gpu() {
    let _mock = MockDriver::lock_instance();
    let resolve_limit = |ordinal: usize, setting: Option<&str>| {
        let mut options = GpuOptions::default();
        if let Some(value) = setting {
            options.set("memory_limit", value).unwrap();
        }
        let gpu = Gpu::open(&DeviceId::Ordinal(ordinal)).unwrap();
        options.memory_limit.resolve_bytes(&gpu)
    };
    assert_eq!(resolve_limit(2, None), FREE_BYTES / 10 * 9);
    assert_eq!(resolve_limit(INTEGRATED_DEVICE, None), FREE_BYTES / 4);
    assert_eq!(
        resolve_limit(INTEGRATED_DEVICE, Some("auto")),
        FREE_BYTES / 4
    );
    assert_eq!(
        resolve_limit(INTEGRATED_DEVICE, Some("90%")),
        FREE_BYTES / 10 * 9
    );
    assert_eq!(resolve_limit(INTEGRATED_DEVICE, Some("8G")), 8 << 30);
}

/// Cargo unifies the `cuda-*` features of cudarc, and these change its bindings for all dependents.
#[test]
fn no_dependency_selects_a_cudarc_version() {
    let lock_file = include_str!("../../Cargo.lock");
    assert!(!lock_file.contains(r#"name = "cudarc""#));
}
