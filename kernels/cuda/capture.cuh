// Finds the offsets of one capture group, using the tagged DFAs of src/regex/capture.rs.
//
// Candidate start and end offsets of the group are held in registers, oldest first. A transition
// therefore only drops some registers and appends the current offset.

template <u32 REGISTER_COUNT> struct CaptureTable {
    // The address of a CaptureHeader, followed by the sections that it describes.
    u64 address;
};

struct CaptureHeader {
    // u32[state][column]: the next state, the 1-based register to write (from bit 16), and the mask
    // of registers to drop first (from bit 20). The class columns are followed by a no-op column
    // and an end-of-input column. Row -1 holds the start state for each preceding class, and for
    // offset 0.
    u32 rows_offset;
    u32 column_count;
    // As in RegexHeader.
    u32 trie_offset;
    // Whether the DFA is anchored, so that the search must restart it at each offset.
    u32 needs_restart;
    // u8[256] follows: the column of a byte, or TRIE_LOOKUP.
};
ASSERT_SIZE(CaptureHeader, 16);
ASSERT_OFFSET(CaptureHeader, rows_offset, 0);
ASSERT_OFFSET(CaptureHeader, column_count, 4);
ASSERT_OFFSET(CaptureHeader, trie_offset, 8);
ASSERT_OFFSET(CaptureHeader, needs_restart, 12);

constexpr u32 TRIE_LOOKUP = 255;

// The terminal states of a search.
enum CaptureOutcome { NO_MATCH, NO_GROUP, EMPTY_GROUP, GROUP_FOUND };

struct CaptureResult {
    u32 outcome, start, end;
};

// Finds the leftmost-first match at or after offset `start_offset`. Not inlined, because a
// replacement has several call sites.
template <u32 REGISTER_COUNT> __device__ __noinline__ CaptureResult search_capture(CaptureTable<REGISTER_COUNT> table, String string, u32 start_offset) {
    const uint4 words = __ldg((const uint4*)table.address);
    const CaptureHeader header{words.x, words.y, words.z, words.w};
    const u64 rows = table.address + header.rows_offset;
    const u32 end_column = header.column_count - 1;
    const auto get_column = [&](u32 byte, const u8* character) -> u32 {
        const u32 column = load<u8>(table.address + sizeof(CaptureHeader), byte);
        return column == TRIE_LOOKUP ? lookup_char_class((const u16*)(table.address + header.trie_offset), character) : column;
    };

    u32 state, registers[REGISTER_COUNT] = {};
    const auto apply_transition = [&](u32 column, u32 offset) {
        const u32 entry = load<u32>(rows, state * header.column_count + column);
        state = entry & 0xFFFF;
        if (entry == state) return;
#pragma unroll 1
        for (u32 drop_mask = entry >> 20; drop_mask;) {
            const u32 dropped_index = 31 - __clz(drop_mask);
            drop_mask ^= 1u << dropped_index;
#pragma unroll
            for (u32 i = 0; i + 1 < REGISTER_COUNT; i++) registers[i] = i >= dropped_index ? registers[i + 1] : registers[i];
        }
        const u32 written_index = (entry >> 16 & 15) - 1;
#pragma unroll
        for (u32 i = 0; i < REGISTER_COUNT; i++) registers[i] = i == written_index ? offset : registers[i];
    };

#pragma unroll 1
    for (;; start_offset += get_character_at(string, start_offset).length) {
        const u8* previous_character = start_offset ? get_character_before(string, start_offset).bytes : nullptr;
        state = load<u32>(rows - header.column_count * 4, previous_character ? get_column(*previous_character, previous_character) : end_column);
        WordReader reader(string.bytes + start_offset);
#pragma unroll 1
        for (u32 offset = start_offset; offset < string.length && state > GROUP_FOUND; offset += 8) {
            // Continuation bytes are no-ops, so they pad the last word.
            const u64 valid_mask = get_low_bytes_mask(string.length - offset);
            u64 word = reader.next() & valid_mask | HIGH_BITS & ~valid_mask;
#pragma unroll 4
            for (u32 i = 0; i < 8; i++, word >>= 8) apply_transition(get_column((u8)word, string.bytes + offset + i), offset + i);
        }
        apply_transition(end_column, string.length);
        if (state != NO_MATCH || !header.needs_restart || start_offset == string.length) break;
    }
    if (state < EMPTY_GROUP) return CaptureResult{state, 0, 0};
    return CaptureResult{state, registers[0], state == GROUP_FOUND ? registers[1] : registers[0]};
}

// Returns the group, or a string with a null address if the group did not match.
template <class Table> DEV String capture_group(String string, Table table) {
    const CaptureResult result = search_capture(table, string, 0);
    return result.outcome < EMPTY_GROUP ? String{} : slice_bytes(string, result.start, result.end);
}

// Returns the group, or all of `string` if the pattern does not match.
template <class Table> DEV String capture_or_all(String string, Table table) {
    const CaptureResult result = search_capture(table, string, 0);
    return result.outcome == NO_MATCH ? string : slice_bytes(string, result.start, result.end);
}

// Calls `visit` for each match until it returns false. Skips an empty match that is adjacent to the
// previous match.
template <class Table, class Visit> DEV void for_each_match(String string, Table table, Visit visit) {
#pragma unroll 1
    for (u32 start_offset = 0, previous_end = NOT_FOUND;;) {
        const CaptureResult result = search_capture(table, string, start_offset);
        if (result.outcome == NO_MATCH || result.end != previous_end && !visit(result) || result.end == string.length) return;
        start_offset = previous_end = result.end;
        if (result.outcome == EMPTY_GROUP) start_offset += get_character_at(string, start_offset).length;
    }
}

template <class Table> DEV u32 count_matches(String string, Table table) {
    u32 match_count = 0;
    for_each_match(string, table, [&](CaptureResult) { return ++match_count > 0; });
    return match_count;
}

template <class Out, class Table> DEV void append_group(Out& out, String string, u32 match_start, Table group_table) {
    const CaptureResult result = search_capture(group_table, string, match_start);
    out.append(slice_bytes(string, result.start, result.end));
}

// `append_replacement` takes the byte offset at which a match starts.
template <class Out, class Table, class Replace>
DEV void replace_matches(Out& out, String string, Table table, bool replace_all, Replace append_replacement) {
    u32 copied_offset = 0;
    for_each_match(string, table, [&](CaptureResult result) {
        out.append(slice_bytes(string, copied_offset, result.start));
        append_replacement(result.start);
        copied_offset = result.end;
        return replace_all;
    });
    out.append(slice_bytes(string, copied_offset, string.length));
}
