//! The errors that a kernel raises for a row.

use super::{Expr, OverflowMode};
use crate::error::Error;

/// The code that a kernel writes to its error flag. Only the first also occurs in DataFusion.
#[derive(Debug, Clone, Copy)]
pub(crate) enum RowError {
    /// An error of the query: an overflow, a division by zero or a failed cast.
    InvalidValue = 1,
    /// A hash table insertion exceeded the maximum probe length.
    ProbeLimitExceeded,
    /// A function built a string that exceeds 2 GiB.
    BuiltStringTooLong,
    /// The input of a capturing search that restarts at each position exceeds 16 KiB.
    SearchInputTooLong,
    /// A column has a value outside the range that the plan declares for it.
    DeclaredRangeViolation,
}

impl RowError {
    /// Returns the error that an out-of-range value raises in `mode`, if any.
    pub fn from_overflow_mode(mode: OverflowMode) -> Option<Self> {
        match mode {
            OverflowMode::RowError => Some(Self::InvalidValue),
            OverflowMode::InternalError => Some(Self::DeclaredRangeViolation),
            OverflowMode::Null | OverflowMode::Wrap => None,
        }
    }

    /// Returns an expression for this error's code if `condition` is true, and zero otherwise.
    pub fn build_code_if(self, condition: &Expr) -> Expr {
        condition.to_numeric() * Expr::int(self as u8)
    }

    /// Returns an expression for whether `code` is zero, which denotes no error.
    pub fn is_success_code(code: &Expr) -> Expr {
        code.equals(&Expr::int(0))
    }

    /// Converts a nonzero `code` to an [`Error`].
    pub fn convert_code_to_error(code: u32) -> Error {
        if code == Self::DeclaredRangeViolation as u32 {
            return Error::Internal(
                "a column has a value outside the range that the plan declares for it".into(),
            );
        }
        let limits = [
            (
                Self::ProbeLimitExceeded,
                "key collisions exceed the maximum probe length of a hash table",
            ),
            (
                Self::BuiltStringTooLong,
                "the result of a string function exceeds the limit of 2 GiB",
            ),
            (
                Self::SearchInputTooLong,
                "a string exceeds the limit of 16 KiB for a pattern that restarts at each position",
            ),
        ];
        let limit = limits
            .into_iter()
            .find(|(row_error, _)| *row_error as u32 == code);
        limit.map_or(Error::RowError, |(_, message)| {
            Error::Unsupported(message.into())
        })
    }
}
