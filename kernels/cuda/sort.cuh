// One pass of a stable merge sort. Each element computes its output index among FAN_IN adjacent runs.
// An element is a row index and a prefix of its sort key. `compare_rows` is called only for equal prefixes.

constexpr u32 FAN_IN = 4;

// `rows_in` is null on the first pass, where each row index equals its element index.
template <class CompareRows>
DEV void merge_runs(u32 row_count, u32 run_length, const u64* keys_in, const u32* rows_in, u64* keys_out,
                    u32* rows_out, CompareRows compare_rows) {
    for_each_row(row_count, [&](u32 index) {
        u64 key = keys_in[index];
        u32 row = rows_in ? rows_in[index] : index, own_run = index / run_length;
        u32 output_index = own_run / FAN_IN * FAN_IN * run_length + index % run_length;
        for (u32 other_run = own_run / FAN_IN * FAN_IN;
             other_run < (own_run / FAN_IN + 1) * FAN_IN && (u64)other_run * run_length < row_count; other_run++) {
            if (other_run == own_run) continue;
            u32 run_start = other_run * run_length;
            bool is_earlier_run = other_run < own_run;
            output_index += partition_point(min(run_length, row_count - run_start), [&](u32 offset, bool& precedes) {
                u64 other_key = keys_in[run_start + offset];
                precedes = other_key < key;
                if (other_key != key) return;
                u32 other_row = rows_in ? rows_in[run_start + offset] : run_start + offset;
                compare_rows(is_earlier_run ? row : other_row, is_earlier_run ? other_row : row, precedes);
                precedes = precedes != is_earlier_run;
            });
        }
        keys_out[output_index] = key;
        rows_out[output_index] = row;
    });
}
