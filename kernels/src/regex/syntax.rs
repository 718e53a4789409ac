//! Parses a pattern. Rejects it if the `regex` crate does, or if that crate's result is unreliable.

use regex_automata::meta;
use regex_automata::nfa::thompson::{self, NFA, WhichCaptures};
use regex_syntax::hir::{Class, Hir, HirKind, Look};
use regex_syntax::utf8::Utf8Sequences;

use super::{MAX_PATTERN_BYTES, create_limit_error};
use crate::error::{Error, Result};

/// The `regex` crate's default limit on the size of an NFA.
const NFA_SIZE_LIMIT: usize = 10 << 20;
/// An upper bound on the size of an NFA state, including its transitions.
const NFA_STATE_BYTES: usize = 64;
/// An upper bound on the NFA states that connect one subexpression to its neighbours.
const CONNECTING_STATES: usize = 4;

pub(super) fn parse_pattern(pattern: &str) -> Result<Hir> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(create_limit_error(MAX_PATTERN_BYTES, "bytes"));
    }
    let hir = regex_syntax::parse(pattern).map_err(convert_syntax_error)?;
    if may_match_inside_character(&hir) {
        let reason = "the pattern may match the empty string inside a character";
        return Err(Error::Unsupported(reason.into()));
    }
    // Building the crate's own engine takes milliseconds, so do it only if the limit may be
    // exceeded.
    if estimate_max_nfa_states(&hir) > NFA_SIZE_LIMIT / NFA_STATE_BYTES {
        let config = meta::Config::new()
            .nfa_size_limit(Some(NFA_SIZE_LIMIT))
            .onepass(false)
            .dfa(false);
        let build_result = meta::Builder::new().configure(config).build_from_hir(&hir);
        build_result.map_err(|_| create_nfa_size_error())?;
    }
    Ok(hir)
}

/// Builds the NFA of a pattern that is encoded in alphabet symbols.
pub(super) fn build_nfa(hir: &Hir, captures: WhichCaptures) -> Result<NFA> {
    let config = thompson::Config::new()
        .utf8(false)
        .which_captures(captures)
        .nfa_size_limit(Some(NFA_SIZE_LIMIT));
    let nfa = thompson::Compiler::new()
        .configure(config)
        .build_from_hir(hir);
    nfa.map_err(|_| create_nfa_size_error())
}

pub(super) fn create_nfa_size_error() -> Error {
    Error::Unsupported(format!(
        "the pattern is too big to compile: its NFA exceeds {NFA_SIZE_LIMIT} bytes"
    ))
}

fn convert_syntax_error(error: regex_syntax::Error) -> Error {
    // Use only the error kind: the full message quotes the pattern over several lines.
    let reason = match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        other => other.to_string(),
    };
    Error::Unsupported(format!("the pattern is invalid: {reason}"))
}

/// The `regex` crate skips such a match, and may skip a valid one with it: `é|(?-u:\B)` misses
/// "aéa". Its result then depends on which of its engines runs.
fn may_match_inside_character(hir: &Hir) -> bool {
    let properties = hir.properties();
    let assertions_true_inside_character = [
        Look::WordAsciiNegate,
        Look::WordStartHalfAscii,
        Look::WordEndHalfAscii,
    ];
    properties.minimum_len().is_none_or(|length| length == 0)
        && assertions_true_inside_character
            .iter()
            .any(|&look| properties.look_set().contains(look))
}

/// Returns an upper bound on the state count of the `regex` crate's UTF-8 NFA, forward or reverse.
fn estimate_max_nfa_states(hir: &Hir) -> usize {
    let state_count = match hir.kind() {
        HirKind::Literal(literal) => 2 * literal.0.len(),
        HirKind::Class(Class::Bytes(class)) => class.ranges().len(),
        HirKind::Class(Class::Unicode(class)) => class
            .iter()
            .flat_map(|range| Utf8Sequences::new(range.start(), range.end()))
            .map(|sequence| sequence.len())
            .sum(),
        HirKind::Repetition(repetition) => {
            let repeat_count = repetition.max.unwrap_or(repetition.min).max(1);
            estimate_max_nfa_states(&repetition.sub).saturating_mul(repeat_count as usize)
        }
        other => {
            let child_state_counts = other.subs().iter().map(estimate_max_nfa_states);
            child_state_counts.fold(0, usize::saturating_add)
        }
    };
    state_count.saturating_add(CONNECTING_STATES)
}
