//! The C interface of the CUDA driver, resolved at run time.
//!
//! Every symbol has the same signature in the drivers for CUDA 12 and 13. A name with the suffix
//! `_v2` is the symbol that `cuda.h` maps the unsuffixed name to; the unsuffixed symbol also
//! exists, with an obsolete signature.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;

use crate::device::Address;

/// `CUresult`. Not an enum, because a newer driver may return any value.
pub(super) type Status = c_uint;
pub(super) type DeviceHandle = c_int;
pub(super) type ContextHandle = *mut c_void;
pub(super) type StreamHandle = *mut c_void;
pub(super) type EventHandle = *mut c_void;
pub(super) type PoolHandle = *mut c_void;
pub(super) type ModuleHandle = *mut c_void;
pub(super) type FunctionHandle = *mut c_void;

pub(super) const SUCCESS: Status = 0;
pub(super) const ERROR_OUT_OF_MEMORY: Status = 2;
pub(super) const ERROR_NO_DEVICE: Status = 100;

/// The errors after which every call in the context fails.
pub(super) const STICKY_ERRORS: &[Status] = &[
    4,   // CUDA_ERROR_DEINITIALIZED
    214, // CUDA_ERROR_ECC_UNCORRECTABLE
    220, // CUDA_ERROR_NVLINK_UNCORRECTABLE
    226, // CUDA_ERROR_CONTAINED
    700, // CUDA_ERROR_ILLEGAL_ADDRESS
    702, // CUDA_ERROR_LAUNCH_TIMEOUT
    709, // CUDA_ERROR_CONTEXT_IS_DESTROYED
    710, // CUDA_ERROR_ASSERT
    714, // CUDA_ERROR_HARDWARE_STACK_ERROR
    715, // CUDA_ERROR_ILLEGAL_INSTRUCTION
    716, // CUDA_ERROR_MISALIGNED_ADDRESS
    717, // CUDA_ERROR_INVALID_ADDRESS_SPACE
    718, // CUDA_ERROR_INVALID_PC
    719, // CUDA_ERROR_LAUNCH_FAILED
    721, // CUDA_ERROR_TENSOR_MEMORY_LEAK
    810, // CUDA_ERROR_MPS_CLIENT_TERMINATED
    911, // CUDA_ERROR_EXTERNAL_DEVICE
    999, // CUDA_ERROR_UNKNOWN
];

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_BLOCKING_SYNC: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const MEMHOSTALLOC_PORTABLE: c_uint = 1;
const MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
const MEM_LOCATION_TYPE_DEVICE: c_uint = 1;

/// A subset of `CUdevice_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum DeviceAttribute {
    MultiprocessorCount = 16,
    Integrated = 18,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MemoryPoolsSupported = 115,
}

/// A subset of `CUmemPool_attribute`. The value of each is a `u64`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum PoolAttribute {
    ReleaseThreshold = 4,
    ReservedMemoryCurrent = 5,
    UsedMemoryCurrent = 7,
}

/// `CUmemPoolProps`. Newer drivers define fields inside `reserved`, for which zero is the default.
#[repr(C)]
pub(super) struct PoolProperties {
    allocation_type: c_uint,
    handle_types: c_uint,
    location_type: c_uint,
    location_id: c_int,
    win32_security_attributes: *mut c_void,
    reserved: [u8; 64],
}

impl PoolProperties {
    /// The properties of a pool in the memory of the device `ordinal`, private to this process.
    pub(super) fn from_ordinal(ordinal: c_int) -> Self {
        Self {
            allocation_type: MEM_ALLOCATION_TYPE_PINNED,
            handle_types: 0,
            location_type: MEM_LOCATION_TYPE_DEVICE,
            location_id: ordinal,
            win32_security_attributes: ptr::null_mut(),
            reserved: [0; 64],
        }
    }
}

macro_rules! declare_api {
    ($(fn $symbol:ident($($parameter:ident: $type:ty),* $(,)?);)*) => {
        /// The driver functions that this crate calls.
        #[expect(non_snake_case, reason = "each field has the name of its symbol")]
        pub(super) struct Api {
            $(pub(super) $symbol: unsafe extern "C" fn($($parameter: $type),*) -> Status,)*
        }

        impl Api {
            /// # Safety
            /// `library` must be the CUDA driver, and stay loaded while the result is used.
            pub(super) unsafe fn bind_symbols(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each field has the type that `cuda.h` declares for its symbol.
                unsafe { Ok(Self { $($symbol: *library.get(stringify!($symbol))?,)* }) }
            }
        }
    };
}

declare_api! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(status: Status, message: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut DeviceHandle, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: DeviceHandle);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: DeviceAttribute, device: DeviceHandle);
    fn cuDeviceTotalMem_v2(byte_count: *mut usize, device: DeviceHandle);

    fn cuDevicePrimaryCtxRetain(context: *mut ContextHandle, device: DeviceHandle);
    fn cuDevicePrimaryCtxRelease_v2(device: DeviceHandle);
    fn cuCtxPushCurrent_v2(context: ContextHandle);
    fn cuCtxPopCurrent_v2(context: *mut ContextHandle);

    fn cuStreamCreate(stream: *mut StreamHandle, flags: c_uint);
    fn cuStreamSynchronize(stream: StreamHandle);
    fn cuStreamDestroy_v2(stream: StreamHandle);
    fn cuEventCreate(event: *mut EventHandle, flags: c_uint);
    fn cuEventRecord(event: EventHandle, stream: StreamHandle);
    fn cuEventSynchronize(event: EventHandle);
    fn cuEventDestroy_v2(event: EventHandle);

    fn cuMemGetInfo_v2(free_bytes: *mut usize, total_bytes: *mut usize);
    fn cuMemAlloc_v2(address: *mut Address, byte_count: usize);
    fn cuMemFree_v2(address: Address);
    fn cuMemHostAlloc(memory: *mut *mut c_void, byte_count: usize, flags: c_uint);
    fn cuMemFreeHost(memory: *mut c_void);
    fn cuMemPoolCreate(pool: *mut PoolHandle, properties: *const PoolProperties);
    fn cuMemPoolSetAttribute(pool: PoolHandle, attribute: PoolAttribute, value: *mut u64);
    fn cuMemPoolGetAttribute(pool: PoolHandle, attribute: PoolAttribute, value: *mut u64);
    fn cuMemPoolTrimTo(pool: PoolHandle, min_retained_bytes: usize);
    fn cuMemPoolDestroy(pool: PoolHandle);
    fn cuMemAllocFromPoolAsync(address: *mut Address, byte_count: usize, pool: PoolHandle, stream: StreamHandle);
    fn cuMemFreeAsync(address: Address, stream: StreamHandle);

    fn cuMemsetD8Async(target: Address, value: u8, byte_count: usize, stream: StreamHandle);
    fn cuMemcpyHtoDAsync_v2(target: Address, source: *const u8, byte_count: usize, stream: StreamHandle);
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: Address, byte_count: usize, stream: StreamHandle);

    fn cuModuleLoadData(module: *mut ModuleHandle, image: *const u8);
    fn cuModuleUnload(module: ModuleHandle);
    fn cuModuleGetFunction(function: *mut FunctionHandle, module: ModuleHandle, name: *const c_char);
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        block_count: *mut c_int,
        function: FunctionHandle,
        block_size: c_int,
        dynamic_shared_bytes: usize,
    );
    fn cuLaunchKernel(
        function: FunctionHandle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        dynamic_shared_bytes: c_uint,
        stream: StreamHandle,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    );
}
