//! Prints a [`KernelProgram`] as CUDA C++: calls into the device library in `cuda/`.
//!
//! The code for a row is the body of a lambda, so `return` ends the work on that row.

mod instructions;
mod sinks;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::device::MAX_ARGUMENTS;
use crate::ir::DeviceType;
use crate::lir::{ArgumentIndex, Block, KernelProgram, Operand, Pipeline};
use crate::runtime::{Header, Program};

/// The shared memory that a block may declare.
const MAX_SHARED_BYTE_COUNT: usize = 48 << 10;
/// The shared memory of `for_each_selected_row`.
const ROW_QUEUE_BYTE_COUNT: usize = 8 * (256 + 32) * 4;

/// The C++ name of `data_type`.
pub(super) fn get_type_name(data_type: DeviceType) -> &'static str {
    match data_type {
        DeviceType::Void => "void",
        DeviceType::Bool => "bool",
        DeviceType::I32 => "i32",
        DeviceType::U32 => "u32",
        DeviceType::I64 => "i64",
        DeviceType::U64 => "u64",
        DeviceType::I128 => "i128",
        DeviceType::U128 => "u128",
        DeviceType::F32 => "float",
        DeviceType::F64 => "double",
        DeviceType::String => "String",
        DeviceType::CaseTable => "CaseTable",
        DeviceType::SmallCaptureTable => "CaptureTable<4>",
        DeviceType::LargeCaptureTable => "CaptureTable<12>",
    }
}

/// The C++ type of a stored value of `width` bytes.
fn get_stored_type_name(width: usize) -> &'static str {
    ["u8", "u16", "u32", "u64", "Wide"][width.ilog2() as usize]
}

fn format_argument(index: ArgumentIndex) -> String {
    format!("A({})", index.0)
}

/// `operand`, converted to `data_type`.
fn format_operand(operand: Operand, data_type: DeviceType) -> String {
    let source = match operand {
        Operand::Register(register) => format!("r{}", register.index),
        Operand::Argument(index, argument_type) => {
            let [first, second] =
                [0, 1].map(|offset| format_argument(ArgumentIndex(index.0 + offset)));
            let type_name = get_type_name(argument_type);
            match argument_type {
                DeviceType::I128 | DeviceType::U128 => {
                    format!("({type_name})join_words({first}, {second})")
                }
                DeviceType::F32 => format!("__uint_as_float((u32){first})"),
                DeviceType::F64 => format!("__longlong_as_double((i64){first})"),
                DeviceType::String => format!("(String{{(const u8*){first}, (u32){second}}})"),
                DeviceType::CaseTable
                | DeviceType::SmallCaptureTable
                | DeviceType::LargeCaptureTable => {
                    format!("{type_name}{{{first}}}")
                }
                _ => format!("({type_name}){first}"),
            }
        }
        Operand::Bool(value) => value.to_string(),
        Operand::Immediate(value) => format!("{value}u"),
        Operand::Zero(_) => return format!("{}{{}}", get_type_name(data_type)),
        Operand::RowIndex => "row".into(),
        Operand::IsLive => "is_live".into(),
    };
    if operand.data_type() == data_type {
        source
    } else {
        format!("({}){source}", get_type_name(data_type))
    }
}

struct Printer<'a> {
    program: &'a KernelProgram,
    headers: BTreeSet<Header>,
    /// Types, ahead of the kernel.
    declarations: String,
    /// Declarations and initialization that the whole block runs first.
    prologue: String,
    shared_byte_count: usize,
    declared_registers: HashSet<usize>,
    /// The automata that the prologue copies to shared memory.
    staged_automata: HashSet<ArgumentIndex>,
    /// The vector load of each array that the unrolled block being printed reads, by argument index.
    vector_loads: BTreeMap<usize, String>,
}

/// The source of `program`, which has one kernel. If the argument array is longer than
/// [`MAX_ARGUMENTS`], the kernel takes only the address of a device copy.
pub(super) fn print_program(program: &KernelProgram) -> Program {
    let mut printer = Printer {
        program,
        headers: [Header::Base, Header::Rows, Header::Operators].into(),
        declarations: String::new(),
        prologue: String::new(),
        shared_byte_count: ROW_QUEUE_BYTE_COUNT,
        declared_registers: HashSet::new(),
        staged_automata: HashSet::new(),
        vector_loads: BTreeMap::new(),
    };
    let (names, code) = printer.print_kernel();
    let (word_count, argument) = match program.arguments.len() {
        word_count @ ..=MAX_ARGUMENTS => (word_count, "args.at[n]"),
        _ => (1, "load<u64>(args.at[0], n)"),
    };
    let Printer {
        declarations,
        prologue,
        ..
    } = &printer;
    let body = format!(
        "struct Args {{ u64 at[{word_count}]; }};\n#define A(n) {argument}\n{declarations}KERNEL {}(const Args args) {{\n{prologue}{code}}}\n",
        names[0]
    );
    Program {
        headers: printer
            .headers
            .iter()
            .map(|header| header.get_source())
            .collect(),
        body,
        kernel_names: names,
    }
}

impl Printer<'_> {
    fn include_header(&mut self, header: Header) {
        self.headers.insert(header);
        for &dependency in header.get_dependencies() {
            self.include_header(dependency);
        }
    }

    fn format_row_count(&self) -> String {
        format!(
            "(u32){}",
            format_argument(self.program.pipeline.row_count_argument)
        )
    }

    /// The loop over the rows of the program's pipeline.
    fn print_row_loop(&mut self) -> String {
        let Pipeline {
            prefilters,
            body,
            is_body_unrolled,
            ..
        } = &self.program.pipeline;
        let (row_count, mut head) = (self.format_row_count(), String::new());
        for prefilter in prefilters {
            let result = format_operand(prefilter.result, DeviceType::U32);
            let stage = self.print_unrolled(&prefilter.body, |code| {
                format!("{code}passed |= {result} << r;\n")
            });
            head +=
                &format!("if (live_rows) {{\nu32 passed = 0;\n{stage}live_rows &= passed;\n}}\n");
        }
        if *is_body_unrolled {
            let body =
                self.print_unrolled(body, |code| format!("if (is_live) [&] {{\n{code}}}();\n"));
            return format!(
                "for_each_group({row_count}, [&](u32 first, u32 live_rows) {{\n{head}if (!live_rows) return;\n{body}}});\n"
            );
        }
        let body = format!("[&](u32 row) {{\n{}}}", self.print_block(body));
        if prefilters.is_empty() {
            return format!("for_each_row({row_count}, {body});\n");
        }
        format!(
            "for_each_selected_row({row_count}, [&](u32 first, u32 live_rows) {{\n{head}return live_rows;\n}}, {body});\n"
        )
    }

    /// The vector loads of `block`, then a loop over a thread's rows around `wrap_code` of its code.
    fn print_unrolled(
        &mut self,
        block: &Block,
        wrap_code: impl FnOnce(String) -> String,
    ) -> String {
        let code = wrap_code(self.print_block(block));
        let loads: String = std::mem::take(&mut self.vector_loads)
            .into_values()
            .collect();
        format!(
            "{loads}#pragma unroll\nfor (u32 r = 0; r < GROUP; r++) {{\nconst u32 row = first + r;\nconst bool is_live = live_rows >> r & 1;\n{code}}}\n"
        )
    }
}
