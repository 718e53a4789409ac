//! Resolves a program's arguments, launches its kernel, and reads its flags.

use super::cuda_source::print_program;
use crate::device::MAX_ARGUMENTS;
use crate::error::{Error, Result};
use crate::ir::RowError;
use crate::lir::{Argument, Assertion, KernelProgram};
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::ValueRange;

/// Runs `program`, and returns its sink flag.
///
/// A program with flags is waited for: a row that raised an error has written nothing, so no other
/// kernel may run before the error is seen.
pub(crate) fn launch_program(context: &ExecutionContext, program: &KernelProgram) -> Result<bool> {
    let flags = match program.flags {
        Some(_) => context.allocate_zeroed(KernelProgram::FLAGS_BYTE_COUNT)?,
        None => Buffer::default(),
    };
    let resolve_argument = |argument: &Argument| match argument {
        Argument::Word(word) => Ok(*word),
        Argument::Address { buffer, offset } => Ok(buffer.address() + *offset as u64),
        Argument::Constant(constant) => context.intern_constant(constant.as_bytes()),
        Argument::Flags => Ok(flags.address()),
    };
    let mut words = program
        .arguments
        .iter()
        .map(resolve_argument)
        .collect::<Result<Vec<_>>>()?;
    let spilled_words;
    if words.len() > MAX_ARGUMENTS {
        spilled_words = context.copy_to_device(bytemuck::cast_slice(&words))?;
        words = vec![spilled_words.address()];
    }

    let source = print_program(program);
    let kernel_name = source.kernel_names[0];
    // SAFETY: the source was printed for these arguments, whose buffers the program holds. Every
    // index in it lies in a range that was measured or is checked.
    unsafe {
        context.launch_kernel(
            &source,
            kernel_name,
            program.pipeline.get_thread_count(),
            &words,
        )?
    };
    if program.flags.is_none() {
        return Ok(false);
    }

    let flags = context
        .read_ranges(&[(&flags, 0, KernelProgram::FLAGS_BYTE_COUNT)])?
        .swap_remove(0);
    let get_flag = |offset: usize| flags.typed_data::<u32>()[offset / size_of::<u32>()];
    if let Some(index) = get_flag(KernelProgram::ASSERTION_OFFSET).checked_sub(1) {
        return Err(describe_failure(
            &program.assertions[index as usize],
            kernel_name,
        ));
    }
    match get_flag(KernelProgram::ROW_ERROR_OFFSET) {
        0 => Ok(get_flag(KernelProgram::SINK_FLAG_OFFSET) != 0),
        code => Err(RowError::convert_code_to_error(code)),
    }
}

fn describe_failure(assertion: &Assertion, kernel_name: &str) -> Error {
    let violation = assertion.expected_range.map_or_else(
        || "is NULL, but was inferred not to be".to_string(),
        |ValueRange { lo, hi }| format!("is outside the range {lo}..={hi}"),
    );
    let operator = format!("{:?}", assertion.expr.op());
    Error::Internal(format!(
        "range assertion failed in the kernel {kernel_name}: the value of {operator:.200} {violation}"
    ))
}
