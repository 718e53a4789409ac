//! Prints each sink's state around the row loop, and the operations on that state.

use super::{Printer, format_argument, format_operand, get_stored_type_name, get_type_name};
use crate::ir::{DeviceType, Reduction};
use crate::lir::{
    GroupCache, KernelProgram, MergePass, Operand, ProjectedColumn, Sink, SinkOperation,
};
use crate::runtime::Header;

/// `operand` in its own type. C++ converts it further.
fn format_value(operand: Operand) -> String {
    format_operand(operand, operand.data_type())
}

impl Printer<'_> {
    /// Returns the kernel's name and its statements.
    pub(super) fn print_kernel(&mut self) -> (&'static [&'static str], String) {
        match &self.program.sink {
            Sink::SetBits { words, has_repeats } => {
                let setter = format!(
                    "BitSetter<{has_repeats}> bits{{(u32*){}}};",
                    format_argument(*words)
                );
                (
                    &["set_bits"],
                    format!("{setter}\n{}bits.flush();\n", self.print_row_loop()),
                )
            }
            Sink::Project(columns) => (&["project"], self.print_project(columns)),
            Sink::Insert => {
                let (flag, rows) = (
                    self.format_flag(KernelProgram::SINK_FLAG_OFFSET),
                    self.print_row_loop(),
                );
                (
                    &["insert"],
                    format!(
                        "bool has_duplicate = false;\n{rows}if (has_duplicate) raise_flag({flag});\n"
                    ),
                )
            }
            Sink::Accumulate(cache) => (&["accumulate"], self.print_accumulate(cache)),
            Sink::MergeRuns(pass) => (&["merge"], self.print_merge_pass(pass)),
            Sink::FindRowErrors { .. } => (&["find_row_errors"], self.print_row_loop()),
            Sink::MeasureStrings { max_length } => {
                self.include_header(Header::Compose);
                let (address, rows) = (format_argument(*max_length), self.print_row_loop());
                (
                    &["measure_strings"],
                    format!(
                        "u32 max_length = 0;\n{rows}store_atomic_max({address}, max_length);\n"
                    ),
                )
            }
            Sink::WriteStrings => {
                self.include_header(Header::Compose);
                (&["write_strings"], self.print_row_loop())
            }
        }
    }

    /// Whole warps run, because a warp writes each word of a bitmap.
    fn print_project(&mut self, columns: &[ProjectedColumn]) -> String {
        let (mut declarations, mut stores) = (String::new(), String::new());
        for (index, column) in columns.iter().enumerate() {
            let (address, type_name) = (
                format_argument(column.values),
                column.width.map_or("bool", get_stored_type_name),
            );
            declarations +=
                &format!("{type_name} out{index}{{}};\nbool is_valid{index} = false;\n");
            stores += &match column.width {
                Some(_) => format!("(({type_name}*){address})[row] = out{index};\n"),
                None => format!("store_bit({address}, row, out{index});\n"),
            };
            if let Some(validity) = column.validity {
                stores += &format!(
                    "store_bit({}, row, is_valid{index});\n",
                    format_argument(validity)
                );
            }
        }
        let (row_count, body) = (
            self.format_row_count(),
            self.print_block(&self.program.pipeline.body),
        );
        format!(
            "for_each_lane({row_count}, [&](u32 row) {{\n{declarations}if (row < {row_count}) [&] {{\n{body}}}();\n{stores}}});\n"
        )
    }

    fn print_accumulate(&mut self, cache: &GroupCache) -> String {
        self.include_header(Header::Groups);
        let (mut fields, mut visits) = (String::new(), String::new());
        for (accumulator_type, word_index) in &cache.accumulators {
            let field_type = match (accumulator_type.reduction, accumulator_type.state_type) {
                (Reduction::Sum, DeviceType::F64) => "FloatSum".into(),
                (Reduction::Sum, state_type) => format!("Sum<{}>", get_type_name(state_type)),
                _ => "Max".into(),
            };
            fields += &format!("{field_type} at{word_index}; ");
            visits += &format!("visit(at{word_index}, {word_index}); ");
        }
        self.declarations = format!(
            "struct Partial {{ {fields}template <class Visit> DEV void for_each_field(Visit visit) {{ {visits}}} }};\n"
        );

        let GroupCache {
            record_word_count,
            line_count,
            has_dedicated_lines,
            ..
        } = cache;
        let (word_count, owner_count) = (
            line_count * record_word_count,
            if *has_dedicated_lines { 1 } else { *line_count },
        );
        self.shared_byte_count += word_count * size_of::<u64>() + owner_count * size_of::<u32>();
        let (records, spread) = (
            format_argument(cache.records),
            format_argument(cache.spread),
        );
        format!(
            "__shared__ u64 lines[{word_count}];\n__shared__ u32 owners[{owner_count}];\n\
             Groups<Partial, {record_word_count}, {line_count}, {has_dedicated_lines}> groups{{lines, owners, (u64*){records}, (u32){spread}}};\n\
             groups.clear_lines();\n{}groups.flush_lines();\n",
            self.print_row_loop()
        )
    }

    fn print_merge_pass(&mut self, pass: &MergePass) -> String {
        self.include_header(Header::Sort);
        let [run_length, input_keys, input_rows, output_keys, output_rows] = [
            pass.run_length,
            pass.input_keys,
            pass.input_rows,
            pass.output_keys,
            pass.output_rows,
        ]
        .map(format_argument);
        format!(
            "merge_runs({}, (u32){run_length}, (const u64*){input_keys}, (const u32*){input_rows}, (u64*){output_keys}, (u32*){output_rows},\n\
             [&](u32 row, u32 other, bool& precedes) {{ {}(other, precedes); }});\n",
            self.format_row_count(),
            self.print_predicate(&pass.precedes)
        )
    }

    pub(super) fn print_sink_operation(&mut self, operation: &SinkOperation) -> String {
        match operation {
            SinkOperation::SetBits { word_index, mask } => {
                format!(
                    "bits.set({}, {});",
                    format_operand(*word_index, DeviceType::U64),
                    format_operand(*mask, DeviceType::U32)
                )
            }
            SinkOperation::StoreColumn {
                column_index,
                value,
            } => {
                let stored_value = match value.data_type() {
                    DeviceType::U128 => format!("split_words({})", format_value(*value)),
                    _ => format_value(*value),
                };
                format!("out{column_index} = {stored_value}; is_valid{column_index} = true;")
            }
            SinkOperation::RecordDuplicate { is_duplicate } => {
                format!("has_duplicate |= {};", format_value(*is_duplicate))
            }
            SinkOperation::EnterGroup { slot } => format!(
                "groups.enter_group({});",
                format_operand(*slot, DeviceType::U32)
            ),
            SinkOperation::Accumulate { word_index, value } => format!(
                "groups.partial.at{word_index}.add({});",
                format_value(*value)
            ),
            SinkOperation::UpdateBestRow {
                slot,
                word_index,
                is_better,
            } => format!(
                "update_best_row(groups.get_record({}) + {word_index}, row, {});",
                format_operand(*slot, DeviceType::U32),
                self.print_predicate(is_better)
            ),
            SinkOperation::BeginString(None) => "StringMeasurer out;".into(),
            SinkOperation::BeginString(Some((bytes, offset))) => {
                format!(
                    "StringWriter out((const u8*){} + {});",
                    format_argument(*bytes),
                    format_operand(*offset, DeviceType::U64)
                )
            }
            SinkOperation::Append(call) => format!(
                "{}(out, {});",
                call.function.name,
                self.print_operands(call)
            ),
            SinkOperation::ReplaceMatches {
                call,
                match_start,
                replacement,
            } => format!(
                "{}(out, {}, [&](u32 r{}) {{\n{}}});",
                call.function.name,
                self.print_operands(call),
                match_start.index,
                self.print_block(replacement)
            ),
            SinkOperation::EndString {
                length: Some(length),
            } => {
                self.print_write(*length, "out.length")
                    + " max_length = max(max_length, (u32)out.length);"
            }
            SinkOperation::EndString { length: None } => "out.finish();".into(),
        }
    }
}
