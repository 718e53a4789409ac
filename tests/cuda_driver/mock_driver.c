// A mock of libcuda and libnvrtc. Device memory is host memory, and kernels do nothing.
//
// It is as strict as the driver's documentation allows: a call fails unless the context of its
// handle is current, and an asynchronous copy reads its source only when it is waited for.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_COUNT = 4, INTEGRATED_DEVICE = 3, MAX_STACK_DEPTH = 16 };
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
#define TOTAL_BYTES ((size_t)16 << 30)
#define FREE_BYTES ((size_t)10 << 30)

typedef struct { int retain_count; } Context;

typedef struct Copy {
  void* target;
  const void* source;
  // The bytes of a host source when the copy was queued.
  void* snapshot;
  size_t byte_count;
  struct Copy* next;
} Copy;

// A stream, event, pool or module.
typedef struct Handle {
  Context* context;
  Copy *first_copy, *last_copy;
  struct Handle* recorded_stream;
} Handle;

static Context primary_contexts[DEVICE_COUNT];
static _Thread_local Context* context_stack[MAX_STACK_DEPTH];
static _Thread_local int stack_depth;
static pthread_mutex_t copy_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int live_handle_count, modified_source_count;
static _Thread_local int synchronization_count;

static Context* get_current_context(void) { return stack_depth ? context_stack[stack_depth - 1] : NULL; }

#define REQUIRE(condition, status) if (!(condition)) return status
#define REQUIRE_CONTEXT() REQUIRE(get_current_context() && get_current_context()->retain_count, INVALID_CONTEXT)
#define REQUIRE_CONTEXT_OF(handle) REQUIRE((handle)->context == get_current_context(), INVALID_CONTEXT)

static int create_handle(Handle** handle) {
  REQUIRE_CONTEXT();
  *handle = calloc(1, sizeof(Handle));
  (*handle)->context = get_current_context();
  live_handle_count++;
  return SUCCESS;
}

static void run_copies(Handle* stream) {
  pthread_mutex_lock(&copy_mutex);
  for (Copy* copy; (copy = stream->first_copy); free(copy)) {
    if (copy->snapshot && memcmp(copy->snapshot, copy->source, copy->byte_count)) modified_source_count++;
    memcpy(copy->target, copy->source, copy->byte_count);
    free(copy->snapshot);
    stream->first_copy = copy->next;
  }
  pthread_mutex_unlock(&copy_mutex);
}

static int destroy_handle(Handle* handle) {
  REQUIRE_CONTEXT_OF(handle);
  run_copies(handle);
  free(handle);
  live_handle_count--;
  return SUCCESS;
}

static int enqueue_copy(Handle* stream, Copy fields) {
  REQUIRE_CONTEXT_OF(stream);
  Copy* copy = malloc(sizeof(Copy));
  *copy = fields;
  pthread_mutex_lock(&copy_mutex);
  *(stream->first_copy ? &stream->last_copy->next : &stream->first_copy) = copy;
  stream->last_copy = copy;
  pthread_mutex_unlock(&copy_mutex);
  return SUCCESS;
}

// Functions for the tests. Each takes and returns an int.

int mock_get_retain_count(int device) { return primary_contexts[device].retain_count; }
int mock_get_live_handle_count(int unused) { return live_handle_count; }
int mock_get_modified_source_count(int unused) { return modified_source_count; }
int mock_get_synchronization_count(int unused) { return synchronization_count; }
int mock_get_stack_depth(int unused) { return stack_depth; }
int mock_get_current_device(int unused) { return stack_depth ? get_current_context() - primary_contexts : -1; }
int mock_set_current_device(int device) {
  stack_depth = 0;
  if (device >= 0) context_stack[stack_depth++] = &primary_contexts[device];
  return SUCCESS;
}

// libcuda

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }
int cuDriverGetVersion(int* version) { *version = 13010; return SUCCESS; }
int cuGetErrorString(int status, const char** message) { *message = "mock error"; return SUCCESS; }
int cuDeviceGetCount(int* count) { *count = DEVICE_COUNT; return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char* name, int capacity, int device) { snprintf(name, capacity, "Mock %d", device); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t* byte_count, int device) { *byte_count = TOTAL_BYTES; return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = 132; return SUCCESS;                          // MULTIPROCESSOR_COUNT
    case 18: *value = device == INTEGRATED_DEVICE; return SUCCESS;  // INTEGRATED
    case 75: *value = 9; return SUCCESS;                            // COMPUTE_CAPABILITY_MAJOR
    case 76: *value = 0; return SUCCESS;                            // COMPUTE_CAPABILITY_MINOR
    case 115: *value = device != 1; return SUCCESS;                 // MEMORY_POOLS_SUPPORTED
    default: return INVALID_VALUE;
  }
}

int cuDevicePrimaryCtxRetain(Context** context, int device) { (*context = &primary_contexts[device])->retain_count++; return SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int device) { primary_contexts[device].retain_count--; return SUCCESS; }
int cuCtxPushCurrent_v2(Context* context) {
  REQUIRE(stack_depth < MAX_STACK_DEPTH, INVALID_VALUE);
  context_stack[stack_depth++] = context;
  return SUCCESS;
}
int cuCtxPopCurrent_v2(Context** context) {
  REQUIRE(stack_depth, INVALID_CONTEXT);
  *context = context_stack[--stack_depth];
  return SUCCESS;
}

int cuStreamCreate(Handle** stream, unsigned flags) { return create_handle(stream); }
int cuStreamDestroy_v2(Handle* stream) { return destroy_handle(stream); }
int cuStreamSynchronize(Handle* stream) {
  REQUIRE_CONTEXT_OF(stream);
  synchronization_count++;
  run_copies(stream);
  return SUCCESS;
}
int cuEventCreate(Handle** event, unsigned flags) { return create_handle(event); }
int cuEventDestroy_v2(Handle* event) { return destroy_handle(event); }
int cuEventRecord(Handle* event, Handle* stream) { REQUIRE_CONTEXT_OF(event); event->recorded_stream = stream; return SUCCESS; }
int cuEventSynchronize(Handle* event) { return cuStreamSynchronize(event->recorded_stream); }

int cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
  REQUIRE_CONTEXT();
  *free_bytes = FREE_BYTES;
  *total_bytes = TOTAL_BYTES;
  return SUCCESS;
}
int cuMemAlloc_v2(void** address, size_t byte_count) {
  REQUIRE_CONTEXT();
  REQUIRE(byte_count <= FREE_BYTES, OUT_OF_MEMORY);
  return posix_memalign(address, 256, byte_count) ? OUT_OF_MEMORY : SUCCESS;
}
int cuMemFree_v2(void* address) { REQUIRE_CONTEXT(); free(address); return SUCCESS; }
int cuMemHostAlloc(void** memory, size_t byte_count, unsigned flags) { return cuMemAlloc_v2(memory, byte_count); }
int cuMemFreeHost(void* memory) { return cuMemFree_v2(memory); }
int cuMemPoolCreate(Handle** pool, const int* properties) {
  // Pinned, not exportable, on the current device, and zero up to the struct's 88 bytes.
  const int expected[22] = {1, 0, 1, mock_get_current_device(0)};
  REQUIRE(!memcmp(properties, expected, sizeof expected), INVALID_VALUE);
  return create_handle(pool);
}
int cuMemPoolDestroy(Handle* pool) { return destroy_handle(pool); }
int cuMemPoolSetAttribute(Handle* pool, int attribute, uint64_t* value) { REQUIRE_CONTEXT_OF(pool); return SUCCESS; }
int cuMemPoolGetAttribute(Handle* pool, int attribute, uint64_t* value) { REQUIRE_CONTEXT_OF(pool); *value = 0; return SUCCESS; }
int cuMemPoolTrimTo(Handle* pool, size_t min_retained_bytes) { REQUIRE_CONTEXT_OF(pool); return SUCCESS; }
int cuMemAllocFromPoolAsync(void** address, size_t byte_count, Handle* pool, Handle* stream) {
  REQUIRE_CONTEXT_OF(pool);
  return cuMemAlloc_v2(address, byte_count);
}
int cuMemFreeAsync(void* address, Handle* stream) { REQUIRE_CONTEXT_OF(stream); run_copies(stream); return cuMemFree_v2(address); }

int cuMemsetD8Async(void* target, unsigned char value, size_t byte_count, Handle* stream) {
  REQUIRE_CONTEXT_OF(stream);
  run_copies(stream);
  memset(target, value, byte_count);
  return SUCCESS;
}
int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t byte_count, Handle* stream) {
  return enqueue_copy(stream, (Copy){target, source, memcpy(malloc(byte_count), source, byte_count), byte_count});
}
int cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t byte_count, Handle* stream) {
  return enqueue_copy(stream, (Copy){target, source, NULL, byte_count});
}

int cuModuleLoadData(Handle** module, const void* image) { return create_handle(module); }
int cuModuleUnload(Handle* module) { return destroy_handle(module); }
int cuModuleGetFunction(Handle** function, Handle* module, const char* name) { REQUIRE_CONTEXT_OF(module); *function = module; return SUCCESS; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, Handle* function, int block_size, size_t shared_bytes) {
  REQUIRE_CONTEXT_OF(function);
  *block_count = 8;
  return SUCCESS;
}
// A kernel whose first argument is zero raises a sticky error.
int cuLaunchKernel(Handle* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, Handle* stream, uint64_t** parameters, void** extra) {
  REQUIRE_CONTEXT_OF(function);
  REQUIRE_CONTEXT_OF(stream);
  return parameters[0][0] ? SUCCESS : ILLEGAL_ADDRESS;
}

// libnvrtc. Every output is an empty string.

int nvrtcVersion(int* major, int* minor) { *major = 13; *minor = 0; return SUCCESS; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return SUCCESS; }
int nvrtcGetSupportedArchs(int* architectures) { *architectures = 90; return SUCCESS; }
int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, void* headers, void* names) { return SUCCESS; }
int nvrtcCompileProgram(void* program, int option_count, void* options) { return SUCCESS; }
int nvrtcDestroyProgram(void** program) { return SUCCESS; }
const char* nvrtcGetErrorString(int status) { return "mock error"; }
#define DEFINE_OUTPUT(name) \
  int nvrtcGet##name##Size(void* program, size_t* size) { *size = 1; return SUCCESS; } \
  int nvrtcGet##name(void* program, char* output) { *output = 0; return SUCCESS; }
DEFINE_OUTPUT(ProgramLog)
DEFINE_OUTPUT(CUBIN)
DEFINE_OUTPUT(PTX)
