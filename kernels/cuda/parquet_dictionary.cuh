// Merges the dictionaries of many row groups, so that equal strings get equal codes.

DEV String load_entry(const Args& args, u32 entry) { return String{(const u8*)load<u64>(args.at[0], entry), load<u32>(args.at[1], entry)}; }

// Arguments: addresses, lengths, entry count, zeroed hash slots, slot count, representatives
// (output), representative flags (output). Among equal entries, the first to claim a slot is the
// representative.
KERNEL find_representative_entries(const Args args) {
    for_each_row(args.at[2], [&](u32 entry) {
        String string = load_entry(args, entry);
        u32 *slots = (u32*)args.at[3], representative;
        for (u32 slot = __umulhi(hash_string(0, string), args.at[4]);; slot = slot + 1 < args.at[4] ? slot + 1 : 0) {
            u32 slot_value = atomicCAS(slots + slot, 0u, entry + 1);
            representative = slot_value ? slot_value - 1 : entry;
            if (string_equal(string, load_entry(args, representative))) break;
        }
        ((u32*)args.at[5])[entry] = representative;
        ((u32*)args.at[6])[entry] = representative == entry;
    });
}

// Arguments: addresses, lengths, entry count, representatives, exclusive prefix sum of the flags,
// addresses (output), lengths (output). Compacts the representatives, and replaces each entry's
// representative with its index in the output.
KERNEL assign_dictionary_codes(const Args args) {
    for_each_row(args.at[2], [&](u32 entry) {
        u32 representative = ((u32*)args.at[3])[entry], code = load<u32>(args.at[4], representative);
        ((u32*)args.at[3])[entry] = code;
        if (representative != entry) return;
        String string = load_entry(args, entry);
        ((u64*)args.at[5])[code] = (u64)string.bytes;
        ((u32*)args.at[6])[code] = string.length;
    });
}
