use std::fs;
use std::path::Path;

use super::*;
use crate::device::{Emulator, FaultInjector};
use crate::runtime::program::MAX_SOURCE_BYTES;

static HEADER: &str = "struct Args { unsigned long long at[1]; };";
const NO_TIMEOUT: Duration = Duration::MAX;

fn create_program(index: usize) -> Program {
    Program {
        headers: vec![HEADER],
        body: format!(r#"extern "C" __global__ void run(const Args args) {{}} // {index}"#),
        kernel_names: &["run"],
    }
}

fn create_compiler(
    cache_directory: Option<&Path>,
    limits: CompilerLimits,
) -> (Compiler, Arc<FaultInjector>) {
    let emulator = Emulator::new().unwrap();
    let faults = emulator.fault_injector();
    let compiler =
        Compiler::with_limits(Arc::new(emulator), cache_directory.map(Into::into), limits);
    (compiler, faults)
}

fn get_origin(compiler: &Compiler, index: usize) -> KernelOrigin {
    compiler
        .get_kernels(&create_program(index), NO_TIMEOUT)
        .unwrap()
        .1
}

fn get_origin_after_restart(directory: &Path) -> KernelOrigin {
    get_origin(
        &create_compiler(Some(directory), CompilerLimits::default()).0,
        0,
    )
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn kernels_are_cached_in_memory_and_on_disk_until_cleared() {
    let directory = tempfile::tempdir().unwrap();
    let (compiler, _) = create_compiler(Some(directory.path()), CompilerLimits::default());
    assert_eq!(compiler.get_median_compile_time(), None);
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Compiled);
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Memory);
    assert!(compiler.get_median_compile_time().is_some());
    assert_eq!(
        get_origin_after_restart(directory.path()),
        KernelOrigin::Disk
    );
    compiler.clear_cache();
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Compiled);
}

#[test]
fn concurrent_requests_share_one_compilation() {
    let (compiler, _) = create_compiler(None, CompilerLimits::default());
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| get_origin(&compiler, 0));
        }
    });
    assert_eq!(compiler.inner.state.lock().compile_times.len(), 1);
}

#[test]
fn transient_failure_is_not_cached() {
    let (compiler, faults) = create_compiler(None, CompilerLimits::default());
    faults.fail_compiles(true);
    let result = compiler.get_kernels(&create_program(0), NO_TIMEOUT);
    assert!(matches!(result, Err(Error::Compile(_))));
    faults.fail_compiles(false);
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Compiled);
}

#[test]
fn rejection_is_cached() {
    let (compiler, faults) = create_compiler(None, CompilerLimits::default());
    let mut invalid_program = create_program(0);
    invalid_program.body += "\nnot C++";
    let is_rejected = || {
        matches!(
            compiler.get_kernels(&invalid_program, NO_TIMEOUT),
            Err(Error::Rejected(_))
        )
    };
    assert!(is_rejected());
    // A second compilation would now fail with `Error::Compile`.
    faults.fail_compiles(true);
    assert!(is_rejected());
    compiler.clear_cache();
    assert!(!is_rejected());
}

#[test]
fn compilation_continues_after_the_timeout() {
    let (compiler, faults) = create_compiler(None, CompilerLimits::default());
    faults.hang_compiles(true);
    let result = compiler.get_kernels(&create_program(0), Duration::from_millis(1));
    assert!(matches!(result, Err(Error::Compile(_))));
    faults.hang_compiles(false);
    get_origin(&compiler, 0);
    assert_eq!(compiler.inner.state.lock().compile_times.len(), 1);
}

#[test]
fn permit_of_a_hung_compilation_expires() {
    let limits = CompilerLimits {
        max_concurrent_compilations: 1,
        hang_timeout: Duration::from_millis(10),
        ..CompilerLimits::default()
    };
    let (compiler, _) = create_compiler(None, limits);
    let _hung_permit = compiler.inner.semaphore.acquire_permit();
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Compiled);
}

#[test]
fn oversized_source_is_unsupported() {
    let (compiler, _) = create_compiler(None, CompilerLimits::default());
    let mut oversized_program = create_program(0);
    oversized_program.body += &" ".repeat(MAX_SOURCE_BYTES);
    let result = compiler.get_kernels(&oversized_program, NO_TIMEOUT);
    assert!(matches!(result, Err(Error::Unsupported(_))));
}

#[test]
fn least_recently_used_program_is_unloaded() {
    let limits = CompilerLimits {
        max_loaded_programs: NonZero::new(2).unwrap(),
        ..CompilerLimits::default()
    };
    let (compiler, _) = create_compiler(None, limits);
    for index in [0, 1, 0, 2] {
        get_origin(&compiler, index);
    }
    assert_eq!(get_origin(&compiler, 0), KernelOrigin::Memory);
    assert_eq!(get_origin(&compiler, 1), KernelOrigin::Compiled);
}

#[test]
fn corrupt_cache_file_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    get_origin_after_restart(directory.path());
    let file = list_files(directory.path()).remove(0);
    let mut flipped_bytes = fs::read(&file).unwrap();
    flipped_bytes[100] ^= 1;
    for corrupt_bytes in [&flipped_bytes[..], &flipped_bytes[..50], &[]] {
        fs::write(&file, corrupt_bytes).unwrap();
        assert_eq!(
            get_origin_after_restart(directory.path()),
            KernelOrigin::Compiled
        );
        assert_eq!(
            get_origin_after_restart(directory.path()),
            KernelOrigin::Disk
        );
    }
}

#[test]
fn compilation_succeeds_with_an_unwritable_cache_directory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let directory = file.path().join("cache");
    assert_eq!(get_origin_after_restart(&directory), KernelOrigin::Compiled);
}

#[test]
fn images_of_another_compiler_are_not_read() {
    let directory = tempfile::tempdir().unwrap();
    let open_cache = |identity| DiskCache::new(directory.path().into(), identity, 1000);
    open_cache("old").write_image("source", b"image").unwrap();
    assert_eq!(open_cache("old").read_image("source").unwrap(), b"image");
    assert_eq!(open_cache("new").read_image("source"), None);
}

#[test]
fn pruning_limits_the_cache_size_and_keeps_unrelated_files() {
    let directory = tempfile::tempdir().unwrap();
    let unrelated_file = directory.path().join("notes.txt");
    fs::write(&unrelated_file, [0; 5000]).unwrap();
    let cache = DiskCache::new(directory.path().into(), "compiler", 1000);
    for index in 0..20 {
        cache.write_image(&index.to_string(), &[0; 200]).unwrap();
    }
    assert!(unrelated_file.exists());
    assert_eq!(list_files(directory.path()).len(), 1 + 4);
}
