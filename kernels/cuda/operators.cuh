// The operators that lowering emits. `src/ir/function.rs` has their signatures, and every operand
// arrives with its parameter's type. They are macros, because a kernel has thousands of them and a
// function call costs compile time.

#define logical_not(a) (!(a))
#define logical_and(a, b) ((bool)((a) & (b)))
#define logical_or(a, b) ((bool)((a) | (b)))
#define select_value(condition, a, b) ((condition) ? (a) : (b))

#define is_equal(a, b) ((a) == (b))
#define is_not_equal(a, b) ((a) != (b))
#define is_less(a, b) ((a) < (b))
#define is_less_or_equal(a, b) ((a) <= (b))
#define is_outside(value, low, high) ((bool)((value) < (low) | (value) > (high)))

#define wrapping_add(a, b) ((a) + (b))
#define wrapping_subtract(a, b) ((a) - (b))
#define wrapping_multiply(a, b) ((a) * (b))
#define wrap_to_i8(a) ((i32)(signed char)(a))
#define wrap_to_i16(a) ((i32)(short)(a))
#define wrap_to_u8(a) ((u32)(u8)(a))
#define wrap_to_u16(a) ((u32)(u16)(a))

#define get_word_index(bit_index) ((bit_index) / 32)
#define get_bit_mask(bit_index) (1u << (bit_index) % 32)

#define store_byte(address, index, value) (void)(((u8*)(address))[index] = (value))
#define store_u32(address, index, value) (void)(((u32*)(address))[index] = (value))
#define store_string_view(address, index, value) (void)(((String*)(address))[index] = (value))
#define load_string_view(address, index) String(((const String*)(address))[index])
