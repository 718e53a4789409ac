// Types, loads and integer arithmetic that every kernel uses.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef int i32;
typedef long long i64;
typedef __int128 i128;

#define DEV __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(256)

// Layout checks for the structs shared with Rust, where `assert_layout!` states the same values.
// NVRTC has no `offsetof`, and NVRTC 12.0 has no `__builtin_offsetof`.
#ifdef __CUDACC_RTC__
#define OFFSET_OF(Type, field) __INTADDR__(&((Type*)0)->field)
#else
#define OFFSET_OF(Type, field) __builtin_offsetof(Type, field)
#endif
#define ASSERT_SIZE(Type, size) static_assert(sizeof(Type) == size, "size of " #Type)
#define ASSERT_OFFSET(Type, field, offset) static_assert(OFFSET_OF(Type, field) == offset, "offset of " #Type "::" #field)

constexpr u32 BLOCK = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 NO_ROW = 0xffffffffu;
constexpr u64 HIGH_BITS = 0x8080808080808080ull;

// Valid UTF-8. The aligned 16-byte blocks that contain the string, and 16 bytes after it, are readable.
struct String {
    const u8* bytes;
    u32 length;
};

// A stored 128-bit integer, aligned to 8 bytes only.
struct Wide {
    u64 low, high;
    DEV operator u128() const { return (u128)high << 64 | low; }
};
ASSERT_SIZE(Wide, 16);
ASSERT_OFFSET(Wide, low, 0);
ASSERT_OFFSET(Wide, high, 8);

DEV u32 get_lane_index() { return threadIdx.x % WARP; }
DEV u32 get_lower_lanes_mask() { return (1u << get_lane_index()) - 1; }
DEV u32 get_thread_index() { return blockIdx.x * BLOCK + threadIdx.x; }
DEV u32 get_thread_count() { return gridDim.x * BLOCK; }

DEV u128 join_words(u64 low, u64 high) { return Wide{low, high}; }
DEV Wide split_words(u128 value) { return Wide{(u64)value, (u64)(value >> 64)}; }

template <class T> DEV T load(u64 address, u64 index) { return __ldg((const T*)address + index); }
template <> DEV Wide load<Wide>(u64 address, u64 index) {
    return Wide{load<u64>(address, 2 * index), load<u64>(address, 2 * index + 1)};
}

// Loads 8 bytes from an unaligned `address`. Always reads two consecutive aligned words.
DEV u64 load_unaligned_u64(u64 address) {
    u32 shift = address % 8 * 8;
    address -= address % 8;
    return load<u64>(address, 0) >> shift | load<u64>(address, 1) << 1 << 63 - shift;
}

template <class Size> DEV void store_number(u64 address, Size width, Size index, u128 value) {
    switch (width) {
        case 1: ((u8*)address)[index] = value; break;
        case 2: ((u16*)address)[index] = value; break;
        case 4: ((u32*)address)[index] = value; break;
        case 8: ((u64*)address)[index] = value; break;
        default: ((Wide*)address)[index] = split_words(value);
    }
}

DEV bool load_bit(u64 address, u64 index) { return load<u32>(address, index / 32) >> index % 32 & 1; }

template <class Offset> DEV String load_string(u64 offsets, u64 bytes, u32 index) {
    Offset start = load<Offset>(offsets, index);
    return String{(const u8*)bytes + start, (u32)(load<Offset>(offsets, index + 1) - start)};
}

// Each warp writes one whole word, so no atomic is needed. Lanes without a row must pass `bit` = false.
DEV void store_bit(u64 address, u32 index, bool bit) {
    u32 word = __ballot_sync(ALL_LANES, bit);
    if (get_lane_index() == 0) ((u32*)address)[index / WARP] = word;
}

DEV void raise_flag(u64 address, u32 code = 1) { *(volatile u32*)address = code; }

// Sets the flag at `error_flag` and records `code` for `row` in `row_codes`.
DEV void flag_row(u64 error_flag, u64 row_codes, u32 row, u32 code) {
    raise_flag(error_flag);
    ((u8*)row_codes)[row] = code;
}

// Returns the inclusive prefix sum of `value` across the warp.
template <class T> DEV T compute_warp_prefix_sum(T value) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        T lower_sum = __shfl_up_sync(ALL_LANES, value, distance);
        if (get_lane_index() >= distance) value += lower_sum;
    }
    return value;
}

// Returns the first index in [0, count) for which `predicate` is false, or `count`.
template <class Predicate> DEV u32 partition_point(u32 count, Predicate predicate) {
    u32 low = 0;
    while (count > 0) {
        u32 half = count / 2;
        bool is_satisfied = false;
        predicate(low + half, is_satisfied);
        low = is_satisfied ? low + half + 1 : low;
        count = is_satisfied ? count - half - 1 : half;
    }
    return low;
}

DEV i64 hash_combine(u64 seed, u64 value) {
    u64 mixed = (seed ^ value) * 0x9e3779b97f4a7c15ull;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull;
    return mixed ^ mixed >> 32;
}

// Equal values hash equally at any width: the high word has no effect if it is the sign extension.
DEV i64 hash_number(u64 seed, i128 value) {
    u64 high_word_delta = (u64)(value >> 64) - (u64)((i64)value >> 63);
    return hash_combine(seed + high_word_delta * 0xd6e8feb86659fd93ull, (u64)value);
}

DEV u32 compute_bloom_mask(u64 hash) { return 1u << (hash >> 59) | 1u << (hash >> 54 & 31) | 1u << (hash >> 49 & 31); }

DEV i32 bool_to_integer(bool value) { return value; }
template <class T> DEV T bit_and(T a, T b) { return a & b; }
template <class T> DEV T bit_or(T a, T b) { return a | b; }
template <class T> DEV T bit_xor(T a, T b) { return a ^ b; }
DEV i64 shift_left(u64 value, u32 count) { return value << (count & 63); }
template <class T> DEV T shift_right(T value, u32 count) { return value >> min(count, (u32)sizeof(T) * 8 - 1); }
