// Regex matching with one thread per string, over the DFA tables that src/regex builds.
//
// Each input byte is mapped to a code, and each code is one DFA transition:
//   0 to 127     an ASCII character
//   128          a no-op: a continuation byte, or a byte past the end
//   129 + class  the lead byte of a non-ASCII character
//
// Strings are valid UTF-8. The aligned words that contain a string, and the following word, must be
// readable.

// The header of a DFA table. Offsets are in bytes from the header, and are multiples of 16.
struct RegexHeader {
  u32 start_state;
  // u16[node][64]: a trie from UTF-8 bytes to a class. Zero if non-ASCII is always class 0.
  u32 trie_offset;
  // u8[state][code]: the direct table, for shared memory. A row ends with the end-of-input result.
  u32 direct_offset;
  u32 direct_stride;
  u32 direct_byte_count;
  // u16[code]: the column of each code in the class rows.
  u32 columns_offset;
  // u32[state][column]: the class rows, always present. A row ends with the end-of-input result.
  u32 class_rows_offset;
  u32 class_rows_stride;
};
ASSERT_SIZE(RegexHeader, 32);
ASSERT_OFFSET(RegexHeader, start_state, 0);
ASSERT_OFFSET(RegexHeader, trie_offset, 4);
ASSERT_OFFSET(RegexHeader, direct_offset, 8);
ASSERT_OFFSET(RegexHeader, direct_stride, 12);
ASSERT_OFFSET(RegexHeader, direct_byte_count, 16);
ASSERT_OFFSET(RegexHeader, columns_offset, 20);
ASSERT_OFFSET(RegexHeader, class_rows_offset, 24);
ASSERT_OFFSET(RegexHeader, class_rows_stride, 28);

// State 0 (reject) and state 1 (accept) are absorbing.
constexpr u32 REGEX_ACCEPT = 1;
constexpr u32 REGEX_FIRST_CLASS = 129;

DEV RegexHeader load_regex_header(const u8* table) {
  const uint4 a = __ldg((const uint4*)table);
  const uint4 b = __ldg((const uint4*)table + 1);
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// Returns the byte length of the UTF-8 character that starts with `lead_byte`.
DEV u32 get_utf8_length(u32 lead_byte) {
  return 1 + (lead_byte >= 0xC0) + (lead_byte >= 0xE0) + (lead_byte >= 0xF0);
}

// Returns the class of a non-ASCII character.
DEV u32 lookup_char_class(const u16* trie, const u8* character) {
  const u32 lead_byte = character[0];
  u32 entry = __ldg(trie + (lead_byte & 63));
  entry = __ldg(trie + (entry * 64 + (character[1] & 63)));
  if (lead_byte >= 0xE0) entry = __ldg(trie + (entry * 64 + (character[2] & 63)));
  if (lead_byte >= 0xF0) entry = __ldg(trie + (entry * 64 + (character[3] & 63)));
  return entry;
}

DEV u32 extract_regex_code(u64 codes, u32 index) {
  return __byte_perm((u32)(codes >> (index & 4) * 8), 0, 0x4440 | (index & 3));
}

// Passes `string` to `advance_state(state, codes, lookup_mask, bytes)`, eight bytes per call, until
// the string ends or the state is absorbing. Non-ASCII characters are passed as class 0. Where a
// trie lookup is needed to correct that, the lowest bit of their byte is set in `lookup_mask`.
template <typename AdvanceState>
DEV u32 run_regex_dfa(const RegexHeader& header, String string, AdvanceState advance_state) {
  u32 state = header.start_state;
  if (string.length == 0) return state;
  const u32 misalignment = (u32)(u64)string.bytes & 7;
  const uint2* aligned = (const uint2*)(string.bytes - misalignment);
  uint2 current = *aligned;
#pragma unroll 1
  for (u32 remaining = string.length;; remaining -= 8) {
    const uint2 next = aligned[1];
    const u32 low = misalignment & 4 ? current.y : current.x;
    const u32 middle = misalignment & 4 ? next.x : current.y;
    const u32 high = misalignment & 4 ? next.y : next.x;
    u64 codes = __funnelshift_r(low, middle, misalignment * 8) |
                (u64)__funnelshift_r(middle, high, misalignment * 8) << 32;

    const u64 past_end_mask = remaining < 8 ? ~0ull << remaining * 8 : 0;
    codes &= ~past_end_mask;
    u64 lookup_mask = 0;
    if (const u64 non_ascii = codes & HIGH_BITS) {
      const u64 lead_bits = (non_ascii & codes << 1) >> 7;
      codes = (codes & ~(non_ascii - (non_ascii >> 7))) | lead_bits;
      if (header.trie_offset) lookup_mask = lead_bits;
    }
    // Code 128, the high bit alone, is the no-op.
    codes |= past_end_mask & HIGH_BITS;

    state = advance_state(state, codes, lookup_mask, (const u8*)aligned + misalignment);
    if (remaining <= 8 || state <= REGEX_ACCEPT) return state;
    current = next;
    ++aligned;
  }
}

// Copies the direct table to 16-byte aligned shared memory. All threads of the block must call
// this, followed by a barrier.
DEV void regex_stage(u8* shared, const u8* table) {
  const RegexHeader header = load_regex_header(table);
  const uint4* direct = (const uint4*)(table + header.direct_offset);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < header.direct_byte_count / 16; i += blockDim.x) {
    ((uint4*)shared)[i] = __ldg(direct + i);
  }
}

// Returns whether `string` contains a match, using the table that regex_stage copied to `shared`.
DEV bool regex_match_shared(const u8* shared, const u8* table, String string) {
  const RegexHeader header = load_regex_header(table);
  const u16* trie = (const u16*)(table + header.trie_offset);
  const u32 stride = header.direct_stride;
  const auto advance_state = [=](u32 state, u64 codes, u64 lookup_mask, const u8* bytes) {
    // Lanes diverge only to patch their codes, and reconverge for the eight transitions.
#pragma unroll 1
    for (; lookup_mask; lookup_mask &= lookup_mask - 1) {
      const u32 bit = __ffsll(lookup_mask) - 1;
      codes += (u64)lookup_char_class(trie, bytes + bit / 8) << bit;
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) state = shared[state * stride + extract_regex_code(codes, i)];
    return state;
  };
  const u32 final_state = run_regex_dfa(header, string, advance_state);
  return shared[final_state * stride + stride - 1] == REGEX_ACCEPT;
}

// Returns whether `string` contains a match, using a table of any size in global memory.
DEV bool regex_match(const u8* table, String string) {
  const RegexHeader header = load_regex_header(table);
  const u16* trie = (const u16*)(table + header.trie_offset);
  const u16* columns = (const u16*)(table + header.columns_offset);
  const u32* rows = (const u32*)(table + header.class_rows_offset);
  const u32 stride = header.class_rows_stride;
  const auto get_next_state = [=](u32 state, u32 code) {
    return __ldg(rows + (state * stride + __ldg(columns + code)));
  };
  const auto advance_state = [=](u32 state, u64 codes, u64 lookup_mask, const u8* bytes) {
    if (lookup_mask) {
      // A code may exceed one byte here, so it cannot be patched into `codes`.
#pragma unroll 1
      for (u32 i = 0; i < 8; ++i) {
        u32 code = extract_regex_code(codes, i);
        if (code == REGEX_FIRST_CLASS) code += lookup_char_class(trie, bytes + i);
        state = get_next_state(state, code);
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < 8; ++i) state = get_next_state(state, extract_regex_code(codes, i));
    }
    return state;
  };
  const u32 final_state = run_regex_dfa(header, string, advance_state);
  return __ldg(rows + (final_state * stride + stride - 1)) == REGEX_ACCEPT;
}

// Case-sensitive LIKE with a pattern that is not constant.
DEV bool like_dynamic(String string, String pattern) {
  u32 string_offset = 0, pattern_offset = 0;
  // The offsets just after the most recent %, the only one that can need backtracking. Zero before
  // the first %.
  u32 retry_pattern_offset = 0, retry_string_offset = 0;
  while (string_offset < string.length) {
    if (pattern_offset < pattern.length) {
      u8 expected = pattern.bytes[pattern_offset++];
      if (expected == '%') {
        if (pattern_offset == pattern.length) return true;
        retry_pattern_offset = pattern_offset;
        retry_string_offset = string_offset;
        continue;
      }
      if (expected == '_') {
        string_offset += get_utf8_length(string.bytes[string_offset]);
        continue;
      }
      if (expected == '\\' && pattern_offset < pattern.length) expected = pattern.bytes[pattern_offset++];
      if (expected == string.bytes[string_offset++]) continue;
    }
    if (retry_pattern_offset == 0) return false;
    retry_string_offset += get_utf8_length(string.bytes[retry_string_offset]);
    string_offset = retry_string_offset;
    pattern_offset = retry_pattern_offset;
  }
  while (pattern_offset < pattern.length && pattern.bytes[pattern_offset] == '%') ++pattern_offset;
  return pattern_offset == pattern.length;
}
