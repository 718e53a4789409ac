//! Prints instructions as statements.

use super::{
    MAX_SHARED_BYTE_COUNT, Printer, format_argument, format_operand, get_stored_type_name,
    get_type_name,
};
use crate::ir::DeviceType;
use crate::lir::{
    Argument, ArgumentIndex, ArrayAccess, Block, Call, Constant, HashTableOperand, Instruction,
    KernelProgram, Operand, Predicate, Register, Sink,
};
use crate::runtime::Header;

impl Printer<'_> {
    pub(super) fn print_block(&mut self, block: &Block) -> String {
        block
            .iter()
            .map(|instruction| self.print_instruction(instruction) + "\n")
            .collect()
    }

    fn print_instruction(&mut self, instruction: &Instruction) -> String {
        let format_condition = |condition: &Operand| format_operand(*condition, DeviceType::Bool);
        let (target, value) = match instruction {
            Instruction::Assign { target, source } => {
                (target, format_operand(*source, target.data_type))
            }
            Instruction::Call { target, call } => {
                let call = format!("{}({})", call.function.name, self.print_operands(call));
                let Some(target) = target else {
                    return call + ";";
                };
                (target, call)
            }
            Instruction::Load {
                target,
                array,
                access,
                index,
            } => (target, self.print_load(*array, *access, *index)),
            Instruction::MatchRegex {
                target,
                automaton,
                string,
            } => (target, self.print_match(*automaton, *string)),
            Instruction::If { condition, body } => {
                return format!(
                    "if ({}) {{\n{}}}",
                    format_condition(condition),
                    self.print_block(body)
                );
            }
            Instruction::SkipRow { condition } => {
                return format!("if ({}) return;", format_condition(condition));
            }
            Instruction::Raise { condition, code } => {
                let code = format_operand(*code, DeviceType::U32);
                let report = match self.program.sink {
                    Sink::FindRowErrors { codes } => {
                        let flag = self.format_flag(KernelProgram::SINK_FLAG_OFFSET);
                        format!("flag_row({flag}, {}, row, {code})", format_argument(codes))
                    }
                    _ => format!(
                        "raise_flag({}, {code})",
                        self.format_flag(KernelProgram::ROW_ERROR_OFFSET)
                    ),
                };
                return format!("if ({}) return {report};", format_condition(condition));
            }
            Instruction::BinarySearch {
                target,
                count,
                is_before,
            } => {
                let count = format_operand(*count, DeviceType::U32);
                (
                    target,
                    format!(
                        "partition_point({count}, {})",
                        self.print_predicate(is_before)
                    ),
                )
            }
            Instruction::FindKey {
                target,
                table,
                hash,
                is_equal,
            } => {
                let (table, hash) = (
                    self.print_hash_table(*table),
                    format_operand(*hash, DeviceType::U64),
                );
                (
                    target,
                    format!("{table}.find({hash}, {})", self.print_predicate(is_equal)),
                )
            }
            Instruction::ClaimKey {
                slot,
                is_new,
                table,
                hash,
                is_equal,
            } => {
                let (table, hash) = (
                    self.print_hash_table(*table),
                    format_operand(*hash, DeviceType::U64),
                );
                let claim = format!(
                    "{table}.claim({hash}, row, r{}, {})",
                    is_new.index,
                    self.print_predicate(is_equal)
                );
                return self.print_write(*is_new, "false") + &self.print_write(*slot, &claim);
            }
            Instruction::Sink(operation) => return self.print_sink_operation(operation),
        };
        self.print_write(*target, &value)
    }

    /// Assigns `value` to `target`. The first write declares it.
    pub(super) fn print_write(&mut self, target: Register, value: &str) -> String {
        if self.declared_registers.insert(target.index) {
            format!(
                "{} r{} = {value};",
                get_type_name(target.data_type),
                target.index
            )
        } else {
            format!("r{} = {value};", target.index)
        }
    }

    /// The operands of `call`, each converted to its parameter's type.
    pub(super) fn print_operands(&mut self, call: &Call) -> String {
        self.include_header(call.function.header);
        let pairs = call.operands.iter().zip(call.function.signature.parameters);
        let operands = pairs.map(|(operand, parameter)| {
            format_operand(*operand, parameter.resolve_type(call.type_argument))
        });
        operands.collect::<Vec<_>>().join(", ")
    }

    /// A lambda that takes a candidate row, and sets a flag to the predicate's result.
    pub(super) fn print_predicate(&mut self, predicate: &Predicate) -> String {
        let candidate = predicate
            .candidate
            .map(|register| format!(" r{}", register.index));
        format!(
            "[&](u32{}, bool& result) {{\n{}result = {};\n}}",
            candidate.unwrap_or_default(),
            self.print_block(&predicate.body),
            format_operand(predicate.result, DeviceType::Bool)
        )
    }

    /// The address of the flag at `offset`.
    pub(super) fn format_flag(&self, offset: usize) -> String {
        let flags = self
            .program
            .flags
            .expect("a program that sets a flag has the argument");
        format!("{} + {offset}", format_argument(flags))
    }

    fn print_hash_table(&mut self, table: HashTableOperand) -> String {
        self.include_header(Header::HashTable);
        let (slots, capacity) = (
            format_argument(table.slots),
            format_argument(table.capacity),
        );
        format!(
            "HashTable{{(u64*){slots}, (u32){capacity}, {}}}",
            table.stride
        )
    }

    fn print_load(
        &mut self,
        array: ArgumentIndex,
        access: ArrayAccess,
        index: Option<Operand>,
    ) -> String {
        let address = format_argument(array);
        let index = index.map(|index| format_operand(index, DeviceType::U64));
        let mut add_vector_load = |load: String| {
            self.vector_loads
                .insert(array.0, format!("const auto v{} = {load};\n", array.0));
            format!("v{}", array.0)
        };
        match (access, index) {
            (ArrayAccess::Bit, Some(index)) => format!("load_bit({address}, {index})"),
            (ArrayAccess::Bit, None) => {
                add_vector_load(format!("load<u8>({address}, first / 8)")) + " >> r & 1"
            }
            (ArrayAccess::Fixed { width, stride }, Some(index)) => {
                format!(
                    "load<{}>({address} + {index} * {stride}, 0)",
                    get_stored_type_name(width)
                )
            }
            (ArrayAccess::Fixed { width, .. }, None) => {
                add_vector_load(format!(
                    "load_group<{}>({address}, first)",
                    get_stored_type_name(width)
                )) + ".at[r]"
            }
            (ArrayAccess::String { width, bytes }, index) => format!(
                "load_string<{}>({address}, {}, {})",
                get_stored_type_name(width),
                format_argument(bytes),
                index.as_deref().unwrap_or("row")
            ),
        }
    }

    /// Matches from shared memory, if the automaton's table still fits there.
    fn print_match(&mut self, automaton: ArgumentIndex, string: Operand) -> String {
        self.include_header(Header::Regex);
        let (table, shared_table) = (
            format!("(const u8*){}", format_argument(automaton)),
            format!("table{}", automaton.0),
        );
        if let Argument::Constant(Constant::Automaton(compiled)) =
            &self.program.arguments[automaton.0]
            && let Some(byte_count) = compiled.shared_byte_count()
            && self.shared_byte_count + byte_count <= MAX_SHARED_BYTE_COUNT
            && self.staged_automata.insert(automaton)
        {
            self.prologue += &format!(
                "__shared__ __align__(16) u8 {shared_table}[{byte_count}];\nregex_stage({shared_table}, {table});\n__syncthreads();\n"
            );
            self.shared_byte_count += byte_count;
        }
        let string = format_operand(string, DeviceType::String);
        if self.staged_automata.contains(&automaton) {
            format!("regex_match_shared({shared_table}, {table}, {string})")
        } else {
            format!("regex_match({table}, {string})")
        }
    }
}
