//! Builds the expressions that evaluate a [`Pattern`] with the functions of `cuda/capture.cuh`.

use super::{Comparison, DeviceTable, DeviceType, Expr, RowError, function};
use crate::error::Result;
use crate::regex::{Automaton, CaptureTable, Pattern, ReplacementToken};

/// The maximum input length in bytes of a search that restarts at each position, which can take
/// quadratic time. A longer string raises a row error.
const MAX_RESTARTED_STRING_BYTES: usize = 16 << 10;
/// Tables with at most this many registers use a specialization with cheaper transitions.
const SMALL_REGISTER_COUNT: usize = 4;

impl Pattern {
    /// Returns whether `string` contains a match.
    pub fn is_match(&self, string: &Expr) -> Result<Expr> {
        Ok(string.matches(Automaton::compile_regex(self.source())?))
    }

    /// Returns group `group_index` of the first match in `string`, or NULL if the group did not
    /// match. Group 0 is the whole match.
    pub fn extract_group(&self, string: &Expr, group_index: usize) -> Result<Expr> {
        let arguments = self.build_search_arguments(string, group_index)?;
        let group = Expr::call(&function::CAPTURE_GROUP, arguments);
        Ok(group.null_unless(
            &!group
                .call_unary(&function::STRING_ADDRESS)
                .equals(&Expr::int(0)),
        ))
    }

    /// Returns the number of non-overlapping matches in `string`.
    pub fn count_matches(&self, string: &Expr) -> Result<Expr> {
        let arguments = self.build_search_arguments(string, 0)?;
        Ok(Expr::call(&function::COUNT_MATCHES, arguments))
    }

    /// Replaces the first match in `string`, or every match if `replace_all` is set. In
    /// `replacement`, `$1` and `${name}` refer to groups.
    pub fn replace_matches(
        &self,
        string: &Expr,
        replacement: &str,
        replace_all: bool,
    ) -> Result<Expr> {
        let tokens = self.parse_replacement(replacement)?;
        if let [ReplacementToken::Group(group_index)] = tokens[..]
            && self.is_anchored()
        {
            let arguments = self.build_search_arguments(string, group_index)?;
            return Ok(Expr::call(&function::CAPTURE_OR_ALL, arguments));
        }
        let mut arguments = self.build_search_arguments(string, 0)?.to_vec();
        arguments.push(Expr::boolean(replace_all));
        for token in tokens {
            arguments.push(match token {
                ReplacementToken::Literal(literal) => Expr::string(&literal),
                // The search for a group begins at the start of a match, so it never restarts.
                ReplacementToken::Group(index) => Expr::table(self.compile_capture_table(index)?),
            });
        }
        Ok(Expr::call(&function::REPLACE_MATCHES, arguments))
    }

    /// Returns `string`, with a length check if the search may be quadratic, and the table for
    /// `group_index`.
    fn build_search_arguments(&self, string: &Expr, group_index: usize) -> Result<[Expr; 2]> {
        let table = self.compile_capture_table(group_index)?;
        let mut string = string.clone();
        if table.needs_restart && self.has_unbounded_match_length() {
            let length = string.call_unary(&function::STRING_LENGTH);
            let max_length = Expr::from_usize(MAX_RESTARTED_STRING_BYTES);
            let is_too_long = length.compare(Comparison::Greater, &max_length);
            string = string.evaluate_after(&[RowError::SearchInputTooLong
                .build_code_if(&is_too_long)
                .raise_row_error()]);
        }
        Ok([string, Expr::table(table)])
    }
}

impl DeviceTable for CaptureTable {
    fn device_type(&self) -> DeviceType {
        if self.register_count <= SMALL_REGISTER_COUNT {
            DeviceType::SmallCaptureTable
        } else {
            DeviceType::LargeCaptureTable
        }
    }

    fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
