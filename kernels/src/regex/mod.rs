//! Compiles regular expressions and LIKE patterns to the DFA tables that `cuda/regex.cuh` reads.
//!
//! The DFA's alphabet is equivalence classes of code points, not bytes. Unicode `\w` therefore
//! costs one column, and Unicode `\b` is as cheap as ASCII `\b`.
//!
//! The stages are `syntax`, `classes`, `alphabet`, `dfa`, `minimize` and `table`. For capture
//! groups, `tagged` and `capture` replace the last three. For bounded repetitions that would make
//! `dfa` exponential, `gaps` replaces it.

mod alphabet;
mod cache;
mod capture;
mod classes;
mod determinize;
mod dfa;
mod gaps;
mod like;
mod minimize;
mod syntax;
mod table;
mod tagged;
#[cfg(test)]
mod tests;
mod trie;

use std::fmt;
use std::sync::{Arc, LazyLock};

use regex_automata::nfa::thompson::WhichCaptures;
use regex_syntax::hir::Hir;

use self::alphabet::Alphabet;
use self::cache::{CompileCache, TableSize};
pub use self::capture::Pattern;
pub(crate) use self::capture::{CaptureTable, ReplacementToken};
use self::classes::CharClasses;
use self::dfa::Dfa;
use self::gaps::Gaps;
use self::table::DfaTable;
use crate::error::{Error, Result};

/// The maximum pattern length in bytes. A LIKE pattern is measured after translation to a regex.
pub const MAX_PATTERN_BYTES: usize = 32 << 10;
/// The maximum number of character equivalence classes in one pattern.
pub const MAX_CLASSES: usize = 2048;
/// The maximum number of DFA states before minimization.
pub const MAX_STATES: usize = 200_000;
/// The maximum of state count times class count. A transition takes four bytes on the device.
pub const MAX_TRANSITIONS: usize = 1 << 22;
/// The maximum determinization work, approximately in NFA states visited. Unlike a timeout, this
/// rejects the same patterns on every machine.
pub const MAX_BUILD_STEPS: usize = 1 << 27;
/// The maximum memory for determinization.
pub const MAX_BUILD_BYTES: usize = 64 << 20;

/// The maximum number of DFA states of a union of patterns before minimization.
const MAX_UNION_STATES: usize = 2048;

static AUTOMATON_CACHE: LazyLock<CompileCache<Vec<String>, Automaton>> =
    LazyLock::new(CompileCache::new);

/// A compiled pattern that tests whether a string contains a match.
pub struct Automaton {
    /// The automaton matches if any of these does.
    patterns: Vec<String>,
    table: DfaTable,
}

impl Automaton {
    /// Compiles an unanchored pattern in the syntax of the `regex` crate. Flags are inline: `(?i)`.
    ///
    /// Returns [`Error::Unsupported`] if `regex` rejects `pattern` or it exceeds a limit.
    pub fn compile_regex(pattern: &str) -> Result<Arc<Automaton>> {
        Self::get_or_compile(vec![pattern.into()], MAX_STATES)
    }

    /// Compiles the union of `patterns`. Returns `None` unless its table fits in shared memory,
    /// where it is as fast as each single pattern.
    pub(crate) fn compile_union(patterns: Vec<String>) -> Option<Arc<Automaton>> {
        let union = Self::get_or_compile(patterns, MAX_UNION_STATES).ok();
        union.filter(|union| union.shared_byte_count().is_some())
    }

    pub(crate) fn patterns(&self) -> &[String] {
        &self.patterns
    }

    /// Compiles a LIKE or ILIKE pattern with arrow's semantics, under the limits of a regex.
    pub fn compile_like(pattern: &str, case_insensitive: bool) -> Result<Arc<Automaton>> {
        Self::compile_regex(&like::translate_to_regex(pattern, case_insensitive))
    }

    /// The `table` argument of the device functions. Its length is a multiple of 16, and its device
    /// address must be 16-byte aligned.
    pub fn table(&self) -> &[u8] {
        &self.table.bytes
    }

    /// The shared memory size that `regex_stage` and `regex_match_shared` need, or `None` if only
    /// `regex_match` can run this automaton. It is one of two sizes, so that patterns reuse
    /// kernels.
    pub fn shared_byte_count(&self) -> Option<usize> {
        self.table.shared_byte_count
    }

    fn get_or_compile(patterns: Vec<String>, max_states: usize) -> Result<Arc<Automaton>> {
        AUTOMATON_CACHE.get_or_build(patterns.clone(), || {
            Self::compile_patterns(patterns, max_states)
        })
    }

    fn compile_patterns(patterns: Vec<String>, max_states: usize) -> Result<Automaton> {
        let alternatives = patterns
            .iter()
            .map(|pattern| syntax::parse_pattern(pattern));
        let hir = Hir::alternation(alternatives.collect::<Result<_>>()?);
        let classes = CharClasses::new(&hir)?;
        let alphabet = Alphabet::new(&classes);
        let nfa = syntax::build_nfa(&alphabet.encode_pattern(&hir), WhichCaptures::None)?;
        let build_full_dfa = || {
            Dfa::new(
                &alphabet.encode_unanchored_pattern(&hir),
                alphabet.symbols(),
                max_states,
            )
        };
        let dfa = match (Gaps::try_from_nfa(&nfa), alphabet.get_single_byte_symbols()) {
            (Some(gaps), Some(class_bytes)) => gaps
                .build_dfa(&nfa, &class_bytes, max_states)
                .or_else(|_| build_full_dfa())?,
            _ => build_full_dfa()?,
        };
        Ok(Automaton {
            patterns,
            table: DfaTable::new(&minimize::minimize_dfa(&dfa), &classes),
        })
    }
}

impl TableSize for Automaton {
    fn table_byte_count(&self) -> usize {
        self.table().len()
    }
}

impl fmt::Debug for Automaton {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Automaton").field(&self.patterns).finish()
    }
}

/// Returns the regular expression that matches `literal` literally.
pub fn escape_literal(literal: &str) -> String {
    regex_syntax::escape(literal)
}

fn create_limit_error(limit: usize, unit: &str) -> Error {
    Error::Unsupported(format!("the pattern exceeds the limit of {limit} {unit}"))
}
