// The subset of CUDA C++ that the kernels use, implemented for the host's compiler.
//
// This file is parsed for every kernel, so it has no includes, and its functions are inline or
// templates, which are cheap unless used. Threads switch only in calls to the scheduler, so a loop
// that waits for another thread must contain an atomic or a fence.

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Blocks run one at a time, so shared memory can be static. The image has no other zero-initialized
// data, so the scheduler fills all of .bss with a nonzero byte before each block.
#define __shared__ static

extern "C" {
extern char __bss_start[] __attribute__((visibility("hidden")));
extern char _end[] __attribute__((visibility("hidden")));
__attribute__((visibility("protected"))) emulator::Module emulator_module = {__bss_start, _end};

double fmod(double, double), fabs(double), trunc(double), round(double);
double floor(double), ceil(double), sqrt(double);
float fmodf(float, float), fabsf(float), truncf(float), roundf(float);
float floorf(float), ceilf(float), sqrtf(float);
}

inline float fmod(float a, float b) { return fmodf(a, b); }
inline float fabs(float a) { return fabsf(a); }
inline float trunc(float a) { return truncf(a); }
inline float round(float a) { return roundf(a); }
inline float floor(float a) { return floorf(a); }
inline float ceil(float a) { return ceilf(a); }
inline float sqrt(float a) { return sqrtf(a); }

#define threadIdx (emulator_module.thread)
#define blockIdx (emulator_module.block)
#define gridDim (emulator_module.grid)
#define blockDim (emulator::Index{256})

struct __align__(8) uint2 {
  unsigned x, y;
};
struct __align__(16) uint4 {
  unsigned x, y, z, w;
};
struct __align__(16) ulonglong2 {
  unsigned long long x, y;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline ulonglong2 make_ulonglong2(unsigned long long x, unsigned long long y) { return {x, y}; }

namespace emulator {

template <class T>
struct Identity {
  using Type = T;
};

// A non-deduced context, so that only the pointer determines an atomic's type, as in CUDA's
// overloads.
template <class T>
using Operand = typename Identity<T>::Type;

template <class To, class From>
To bit_cast(From from) {
  union {
    From from;
    To to;
  } converter = {from};
  return converter.to;
}

inline unsigned vote_in_warp(WarpOperation operation, unsigned mask, bool predicate) {
  return emulator_sync_warp(emulator_module.scheduler, operation, mask, predicate, 0);
}

// If `source_lane` is outside the warp, returns the caller's own value.
template <class T>
T shuffle_value(WarpOperation operation, unsigned mask, T value, unsigned source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "shuffles move 32 or 64 bits");
  using Word = unsigned long long;
  return bit_cast<T>(emulator_sync_warp(emulator_module.scheduler, operation, mask,
                                        bit_cast<Word>(value),
                                        source_lane < 32 ? source_lane : threadIdx.x % 32));
}

}  // namespace emulator

// Called by -fsanitize=alignment, because the host permits misaligned accesses and a GPU does not.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator_abort_launch(emulator_module.scheduler, "misaligned address");
}

inline void __syncthreads() { emulator_sync_block(emulator_module.scheduler); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::vote_in_warp(emulator::SYNC, mask, false); }
inline void __threadfence() { emulator_preempt(emulator_module.scheduler); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return emulator::vote_in_warp(emulator::BALLOT, mask, predicate);
}
inline int __any_sync(unsigned mask, int predicate) {
  return emulator::vote_in_warp(emulator::ANY, mask, predicate) != 0;
}
inline int __all_sync(unsigned mask, int predicate) {
  return emulator::vote_in_warp(emulator::ALL, mask, !predicate) == 0;
}

template <class T>
auto __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::shuffle_value(emulator::SHUFFLE, mask, +value, lane & 31);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  return emulator::shuffle_value(emulator::SHUFFLE_UP, mask, +value, threadIdx.x % 32 - delta % 32);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned delta) {
  return emulator::shuffle_value(emulator::SHUFFLE_DOWN, mask, +value,
                                 threadIdx.x % 32 + delta % 32);
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return emulator::shuffle_value(emulator::SHUFFLE_XOR, mask, +value,
                                 (threadIdx.x ^ lane_mask) % 32);
}

// Other threads may run before and after, which exposes both a stale read before the atomic and a
// late write after it.
#define EMULATOR_ATOMIC(name, updated, ...)                      \
  template <class T>                                             \
  T name(T* address, __VA_ARGS__) {                              \
    emulator_preempt(emulator_module.scheduler);                 \
    T old = *address;                                            \
    *address = updated;                                          \
    emulator_preempt(emulator_module.scheduler);                 \
    return old;                                                  \
  }

EMULATOR_ATOMIC(atomicAdd, old + value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicOr, old | value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicAnd, old & value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicMax, old > value ? old : value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicMin, old < value ? old : value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicExch, value, emulator::Operand<T> value)
EMULATOR_ATOMIC(atomicCAS, old == expected ? value : old, emulator::Operand<T> expected,
                emulator::Operand<T> value)

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcs(const T* address) {
  return *address;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned __brev(unsigned x) {
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  x = (x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f);
  return __builtin_bswap32(x);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bit_cast<double>(x); }

// As on a GPU, if one operand is NaN, the other is returned.
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}
