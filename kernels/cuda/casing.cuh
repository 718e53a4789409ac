// Case conversion, using the tables of src/ir/casing.rs.

constexpr u32 CASE_PAGE_SIZE = 64;
constexpr u32 CASE_PAGE_COUNT = 2048;
constexpr u32 CAPITAL_SIGMA = 0x3A3;
constexpr u64 FINAL_SIGMA_BYTES = 0x82CF;

struct CaseTable {
    // The address of these sections:
    //   u8[CASE_PAGE_COUNT]        the page index of each block of CASE_PAGE_SIZE code points
    //   u32, u32                   the run count, and the byte offset of the runs
    //   u64[page][CASE_PAGE_SIZE]  the mapped bytes, with their count in the top byte; 0 if unmapped
    //   u32[run]                   the last code point of the run times four, plus its Property
    u64 address;

    enum Property { OTHER, CASED, IGNORABLE };

    DEV u64 get_mapping(u32 code_point) const {
        if (code_point >= CASE_PAGE_SIZE * CASE_PAGE_COUNT) return 0;
        return load<u64>(address + CASE_PAGE_COUNT + 8, load<u8>(address, code_point / CASE_PAGE_SIZE) * CASE_PAGE_SIZE + code_point % CASE_PAGE_SIZE);
    }

    DEV u32 get_property(String character) const {
        const u32 code_point = decode_code_point(character), run_count = load<u32>(address + CASE_PAGE_COUNT, 0);
        const u64 runs = address + load<u32>(address + CASE_PAGE_COUNT, 1);
        return load<u32>(runs, partition_point(run_count, [&](u32 run, bool& is_before) { is_before = load<u32>(runs, run) / 4 < code_point; })) % 4;
    }
};

// Returns whether the sigma at `offset` ends a word.
__device__ __noinline__ bool is_final_sigma(CaseTable table, String string, u32 offset) {
    const auto is_ignorable = [&](String character) { return table.get_property(character) == CaseTable::IGNORABLE; };
    String prefix = trim_end_while(String{string.bytes, offset}, is_ignorable);
    if (prefix.length == 0 || table.get_property(get_character_before(prefix, prefix.length)) != CaseTable::CASED) return false;
    String suffix = trim_start_while(slice_bytes(string, offset + 2, string.length), is_ignorable);
    return suffix.length == 0 || table.get_property(get_character_at(suffix, 0)) != CaseTable::CASED;
}

template <bool TO_LOWER, class Out> DEV void change_case(Out& out, String string, CaseTable table) {
    constexpr u64 FIRST_LETTER = TO_LOWER ? 'A' : 'a';
    WordReader reader(string.bytes);
#pragma unroll 1
    for (u32 start = 0; start < string.length; start += 8) {
        const u32 byte_count = min(string.length - start, 8u);
        const u64 word = reader.next() & get_low_bytes_mask(byte_count);
        if (!(word & HIGH_BITS)) {
            u64 letter_mask = word + LOW_BITS * (0x80 - FIRST_LETTER) & ~(word + LOW_BITS * (0x80 - FIRST_LETTER - 26)) & HIGH_BITS;
            out.push(word ^ letter_mask >> 2, byte_count);
            continue;
        }
#pragma unroll 1
        for (u32 offset = start; offset < start + byte_count; offset++) {
            if (is_continuation_byte(string.bytes[offset])) continue;
            const String character = get_character_at(string, offset);
            const u32 code_point = decode_code_point(character);
            u64 mapping = table.get_mapping(code_point);
            if (TO_LOWER && code_point == CAPITAL_SIGMA && is_final_sigma(table, string, offset)) mapping = 2ull << 56 | FINAL_SIGMA_BYTES;
            out.push(mapping ? mapping & get_low_bytes_mask(7) : load_string_word(character, 0), mapping ? mapping >> 56 : character.length);
        }
    }
}

template <class Out> DEV void string_lower(Out& out, String string, CaseTable table) { change_case<true>(out, string, table); }
template <class Out> DEV void string_upper(Out& out, String string, CaseTable table) { change_case<false>(out, string, table); }
