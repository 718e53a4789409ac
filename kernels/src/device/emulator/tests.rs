//! Tests of the emulator's CUDA semantics, error detection and fault injection.

use std::collections::HashSet;

use super::*;
use crate::device::{BLOCK_THREADS, MAX_ARGUMENTS};

/// Runs `body` with `out` pointing to one zeroed word per thread, and returns those words. Argument
/// 0 is `out`, and every other argument `i` has the value `i`.
fn run_kernel(word_count: usize, block_count: usize, body: &str) -> Result<Vec<u64>> {
    let source = format!(
        r#"typedef unsigned long long u64;
        struct Args {{ u64 at[{word_count}]; }};
        extern "C" __global__ void __launch_bounds__(256) test(const Args args) {{
            u64* out = (u64*)args.at[0];
            const unsigned id = blockIdx.x * blockDim.x + threadIdx.x, FULL_MASK = ~0u;
            {body}
        }}"#
    );
    let device = Emulator::new()?;
    let kernel = device
        .load_kernels(&device.compile_source(&source)?, &["test"])?
        .remove(0);
    let mut out = vec![0u64; block_count * BLOCK_THREADS];
    let mut arguments: Vec<u64> = (0..word_count as u64).collect();
    arguments[0] = device.upload(bytemuck::cast_slice(&out))?;
    // SAFETY: the tests' kernels stay within `out`.
    unsafe {
        kernel.launch(block_count, &arguments)?;
        device.download(&mut [(arguments[0], bytemuck::cast_slice_mut(&mut out))])?;
    }
    Ok(out)
}

fn assert_thread_outputs(block_count: usize, body: &str, get_expected: impl Fn(u64) -> u64) {
    let out = run_kernel(1, block_count, body).unwrap();
    assert_eq!(
        out,
        (0..out.len() as u64).map(get_expected).collect::<Vec<_>>()
    );
}

fn assert_kernel_fails(body: &str, expected_message: &str) {
    let error = run_kernel(1, 1, body).unwrap_err().to_string();
    assert!(error.contains(expected_message), "{error}");
}

#[test]
fn kernels_receive_arguments_of_any_length() {
    for word_count in [2, 3, 17, 65, MAX_ARGUMENTS] {
        let out = run_kernel(word_count, 1, "out[id] = args.at[sizeof(args) / 8 - 1];");
        assert_eq!(out.unwrap(), [word_count as u64 - 1; BLOCK_THREADS]);
    }
}

#[test]
fn barrier_orders_shared_memory_and_ignores_exited_threads() {
    let body = "__shared__ unsigned ids[256];
        ids[threadIdx.x] = id;
        if (id % 2) return;
        __syncthreads();
        out[id] = ids[255 - threadIdx.x];";
    assert_thread_outputs(5, body, |id| if id % 2 == 1 { 0 } else { id ^ 255 });
}

#[test]
fn shared_memory_is_initially_nonzero_in_each_block() {
    let body = "auto read_and_clear = [](auto i) {
            __shared__ __align__(16) unsigned words[256];
            unsigned previous = words[i];
            words[i] = 0;
            return previous;
        };
        out[id] = read_and_clear(threadIdx.x) != 0;";
    assert_thread_outputs(3, body, |_| 1);
}

#[test]
fn warp_votes_and_shuffles_match_cuda() {
    let scan_body = "u64 sum = 1ull << 40;
        for (int step = 1; step < 32; step *= 2) {
            u64 lower_sum = __shfl_up_sync(FULL_MASK, sum, step);
            if (id % 32 >= step) sum += lower_sum;
        }
        out[id] = sum;";
    assert_thread_outputs(2, scan_body, |id| (id % 32 + 1) << 40);
    let shuffle_body =
        "out[id] = __shfl_sync(FULL_MASK, id, 3) + __shfl_xor_sync(FULL_MASK, (double)id, 5)
        + __shfl_down_sync(FULL_MASK, id, 1);";
    assert_thread_outputs(1, shuffle_body, |id| {
        (id & !31 | 3) + (id ^ 5) + (id + 1).min(id | 31)
    });
    let vote_body =
        "out[id] = __ballot_sync(FULL_MASK, id % 4 == 3) + __any_sync(FULL_MASK, id == 40)
        + 2 * __all_sync(FULL_MASK, id > 0);";
    assert_thread_outputs(1, vote_body, |id| {
        0x8888_8888 + u64::from(id / 32 == 1) + 2 * u64::from(id >= 32)
    });
}

#[test]
fn intrinsics_and_library_calls_match_cuda() {
    let body = "__int128 wide = (__int128)(id + 1) << 100;
        out[id] = wide / ((__int128)1 << 100) == id + 1 && (double)wide == (id + 1) * 0x1p100
            && fmod(id + 0.5, 1.0) == 0.5 && roundf(id + 0.5f) == id + 1 && __popcll(~0ull) == 64
            && __brev(6) == 0x60000000 && __clz(0) == 32 && __ffs(8) == 4
            && __byte_perm(0x33221100, 0x77665544, 0x0527) == 0x00552277
            && __funnelshift_r(0x10, 1, 36) == 0x10000001 && __umul64hi(1ull << 63, 6) == 3
            && __float_as_uint(1.0f) == 0x3f800000 && min(id, 0u) == 0;";
    assert_thread_outputs(1, body, |_| 1);
}

#[test]
fn atomics_are_unordered_and_data_races_lose_updates() {
    let previous_values = run_kernel(
        1,
        4,
        "u64 previous = atomicAdd(out, 1); if (id) out[id] = previous;",
    )
    .unwrap();
    assert_eq!(previous_values[0], 1024);
    assert_eq!(previous_values.iter().collect::<HashSet<_>>().len(), 1024);
    assert!(!previous_values[1..].is_sorted());
    let racy_body = "u64 previous = out[0]; atomicAdd(out + 1, 1); out[0] = previous + 1;";
    assert!(run_kernel(1, 4, racy_body).unwrap()[0] < 1024);
}

#[test]
fn spin_lock_makes_progress() {
    let body = "while (atomicCAS(out + 1, 0, 1)) {}
        u64 previous = out[0];
        __threadfence();
        out[0] = previous + 1;
        atomicExch(out + 1, 0);";
    assert_eq!(run_kernel(1, 2, body).unwrap()[0], 512);
}

#[test]
fn invalid_kernels_return_errors() {
    assert_kernel_fails(
        "if (id % 2) __syncthreads(); else __syncwarp();",
        "deadlock",
    );
    let divergent_body =
        "if (id % 2) __ballot_sync(FULL_MASK, 1); else __shfl_sync(FULL_MASK, id, 0);";
    assert_kernel_fails(divergent_body, "deadlock");
    assert_kernel_fails("out[id] = __ldg((uint4*)(out + 1)).x;", "misaligned");
    assert_kernel_fails("*(u64*)((char*)out + 4) = 1;", "misaligned");
    assert_kernel_fails("undeclared();", "undeclared");
}

#[test]
fn injected_faults_take_effect() {
    let device = Emulator::new().unwrap();
    let faults = device.fault_injector();
    faults.fail_allocation(Some(1));
    let address = device.allocate(32).unwrap();
    let upload_result = device.upload(&[0; 16]);
    assert!(matches!(
        upload_result,
        Err(Error::OutOfMemory { byte_count: 16 })
    ));
    device.allocate(16).unwrap();
    // SAFETY: the allocation is live and unused.
    unsafe { device.free(address, 32) };
    assert_eq!(
        (faults.allocation_count(), faults.live_byte_count()),
        (3, 16)
    );

    faults.set_external_memory_usage(TOTAL_MEMORY - 64);
    assert_eq!(device.get_free_memory().unwrap(), 48);
    assert!(device.allocate(64).is_err());

    faults.lose_context();
    assert!(device.is_lost() && device.allocate(16).is_err());
}
