// In-place segmented inclusive scans for sums and maxima. In `scan_tiles`, a warp scans one tile and
// stores its last value. Those values are scanned recursively, and `propagate_carries` combines each
// with the next tile. The cost is independent of the segment lengths.

constexpr u32 SCAN_TILE_ITEMS = 16 * WARP;

struct ScanArguments {
    u64 operator_code, item_count;
    u64 values, segments;           // segment indices are in ascending order
    u64 last_values, last_segments; // one entry per tile
};
ASSERT_SIZE(ScanArguments, 48);
ASSERT_OFFSET(ScanArguments, operator_code, 0);
ASSERT_OFFSET(ScanArguments, item_count, 8);
ASSERT_OFFSET(ScanArguments, values, 16);
ASSERT_OFFSET(ScanArguments, segments, 24);
ASSERT_OFFSET(ScanArguments, last_values, 32);
ASSERT_OFFSET(ScanArguments, last_segments, 40);

template <class T> DEV T shuffle_from_lane(T value, u32 source_lane) {
    return __shfl_sync(ALL_LANES, value, source_lane);
}
template <> DEV u128 shuffle_from_lane(u128 value, u32 source_lane) {
    u64 low = shuffle_from_lane((u64)value, source_lane);
    return join_words(low, shuffle_from_lane((u64)(value >> 64), source_lane));
}

// Calls `visit` with a zero of the item type and the binary operator that `operator_code` selects.
template <class Visit> DEV void dispatch_scan_operator(u64 operator_code, Visit visit) {
    auto add_values = [](auto a, auto b) { return a + b; };
    auto select_max = [](auto a, auto b) { return a > b ? a : b; };
    switch (operator_code) {
        case 0: return visit(u64{}, add_values);
        case 1: return visit(u128{}, add_values);
        case 2: return visit(u64{}, select_max);
        case 3: return visit(u128{}, select_max);
        default: return visit(double{}, [](double a, double b) { return float_add(a, b); });
    }
}

KERNEL scan_tiles(const ScanArguments arguments) {
    dispatch_scan_operator(arguments.operator_code, [&](auto carry, auto combine) {
        auto* values = (decltype(carry)*)arguments.values;
        for (u32 tile = get_thread_index() / WARP; (u64)tile * SCAN_TILE_ITEMS < arguments.item_count;
             tile += get_thread_count() / WARP) {
            u32 carry_segment = NO_ROW;
            for (u32 first_index = tile * SCAN_TILE_ITEMS;
                 first_index < min((u64)(tile + 1) * SCAN_TILE_ITEMS, arguments.item_count); first_index += WARP) {
                u32 index = first_index + get_lane_index();
                u32 segment = index < arguments.item_count ? load<u32>(arguments.segments, index) : NO_ROW;
                auto value = index < arguments.item_count ? values[index] : carry;
#pragma unroll
                for (u32 distance = 1; distance < WARP; distance *= 2) {
                    auto lower_value = shuffle_from_lane(value, (get_lane_index() - distance) % WARP);
                    u32 lower_segment = shuffle_from_lane(segment, (get_lane_index() - distance) % WARP);
                    if (get_lane_index() >= distance && lower_segment == segment) value = combine(lower_value, value);
                }
                if (segment == carry_segment) value = combine(carry, value);
                if (index < arguments.item_count) values[index] = value;
                carry = shuffle_from_lane(value, WARP - 1);
                carry_segment = shuffle_from_lane(segment, WARP - 1);
            }
            if (get_lane_index() == 0) {
                ((decltype(carry)*)arguments.last_values)[tile] = carry;
                ((u32*)arguments.last_segments)[tile] = carry_segment;
            }
        }
    });
}

KERNEL propagate_carries(const ScanArguments arguments) {
    dispatch_scan_operator(arguments.operator_code, [&](auto zero, auto combine) {
        auto *values = (decltype(zero)*)arguments.values, *last_values = (decltype(zero)*)arguments.last_values;
        for_each_row(arguments.item_count, [&](u32 index) {
            if (index >= SCAN_TILE_ITEMS &&
                load<u32>(arguments.segments, index) == load<u32>(arguments.last_segments, index / SCAN_TILE_ITEMS - 1))
                values[index] = combine(last_values[index / SCAN_TILE_ITEMS - 1], values[index]);
        });
    });
}
