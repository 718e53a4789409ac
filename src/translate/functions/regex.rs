//! Regular expression functions with a scalar result.

use std::sync::LazyLock;

use datafusion_cuda_kernels::ir::{Comparison, Expr, function};
use datafusion_cuda_kernels::regex::Pattern;
use regex::Regex;

use super::{ExprResult, FunctionCall};
use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::expr::StringArgument;

impl FunctionCall<'_> {
    /// Returns the flags in the argument at `index`, which must be omitted or a non-NULL constant.
    pub(super) fn get_flags(&mut self, index: usize) -> Result<Option<String>, UnsupportedReason> {
        (index < self.args.len())
            .then(|| self.get_constant_string(index))
            .transpose()
    }

    /// Returns the pattern in the second argument, prefixed with `flags` as inline flags.
    pub(super) fn get_pattern(
        &mut self,
        flags: Option<String>,
    ) -> Result<String, UnsupportedReason> {
        let flags = flags.map_or(String::new(), |flags| format!("(?{flags})"));
        Ok(flags + &self.get_constant_string(1)?)
    }
}

pub(super) fn translate_regexp_like(call: FunctionCall) -> ExprResult {
    let flags = match call
        .args
        .get(2)
        .map(|flags| call.translator.classify_string_argument(flags))
        .transpose()?
    {
        Some(StringArgument::Constant(flags)) => Some(flags),
        None | Some(StringArgument::Null) => None,
        Some(StringArgument::NonConstant) => {
            return Err(call.create_argument_reason(2, "a constant"));
        }
    };
    Ok(call
        .translator
        .translate_regex_match(&call.args[0], &call.args[1], flags.as_deref(), call.input)?
        .expr)
}

pub(super) fn translate_regexp_count(mut call: FunctionCall) -> ExprResult {
    let flags = call.get_flags(3)?.filter(|flags| !flags.is_empty());
    let (pattern, string) = (
        Pattern::new(&call.get_pattern(flags)?)?,
        call.translate_string(0)?,
    );
    match call.get_constant_integer(2, 1)? - 1 {
        ..0 => Err(call.create_argument_reason(2, "at least 1")),
        0 => Ok(pattern.count_matches(&string)?),
        skip_count => {
            let skip_count = Expr::int(skip_count);
            let suffix = Expr::call(
                &function::SLICE,
                [string.clone(), skip_count.clone(), Expr::int(i64::MAX)],
            );
            let is_past_end = string
                .call_unary(&function::CHARACTERS)
                .compare(Comparison::Less, &skip_count);
            Ok(is_past_end.if_else(Expr::int(0), pattern.count_matches(&suffix)?))
        }
    }
}

pub(super) fn translate_regexp_replace(mut call: FunctionCall) -> ExprResult {
    static POSIX_GROUP: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\{1,2}(\d+)").expect("POSIX_GROUP is a valid pattern"));
    static CRLF_OR_VERBOSE_FLAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\(\?[a-zA-Z]*[Rx]").expect("CRLF_OR_VERBOSE_FLAG is a valid pattern")
    });

    let flags = call.get_flags(3)?;
    let is_global = flags.as_ref().is_some_and(|flags| flags.contains('g'));
    let source = call.get_pattern(
        flags
            .filter(|flags| flags != "g")
            .map(|flags| flags.replace('g', "")),
    )?;
    let (pattern, replacement) = (Pattern::new(&source)?, call.get_constant_string(2)?);
    let replacement = POSIX_GROUP.replace_all(&replacement, "$${$1}");

    // DataFusion strips `.*$` from such a pattern, and assumes that a match spans the whole string.
    let is_rewritten =
        !is_global && replacement == "${1}" && source.starts_with('^') && source.ends_with(".*$");
    if is_rewritten
        && pattern.group_count() == 1
        && (!pattern.is_anchored() || CRLF_OR_VERBOSE_FLAG.is_match(&source))
    {
        unsupported!(
            "regexp_replace is not supported with pattern={source:?} and \
             replacement={replacement:?}: DataFusion's optimization for anchored patterns changes \
             the result"
        );
    }
    Ok(pattern.replace_matches(&call.translate_string(0)?, &replacement, is_global)?)
}
