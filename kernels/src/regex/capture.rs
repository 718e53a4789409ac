//! Compiles patterns to the tables with which `cuda/capture.cuh` finds the offsets of a group.

use std::fmt;
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use regex_automata::PatternID;
use regex_automata::nfa::thompson::{NFA, WhichCaptures};
use regex_automata::util::interpolate;
use regex_syntax::hir::{Hir, Look};

use super::alphabet::Alphabet;
use super::cache::{CompileCache, TableSize};
use super::classes::{ASCII_END, CharClasses};
use super::determinize::SearchMode;
use super::tagged::TaggedDfa;
use super::{syntax, trie};
use crate::error::{Error, Result};
use crate::types::assert_layout;

/// The maximum state count of an unanchored DFA. Above it, the search restarts an anchored DFA at
/// each position.
const MAX_UNANCHORED_STATES: usize = 2048;
const MAX_ANCHORED_STATES: usize = 1 << 14;
/// The maximum number of group references and literals in a replacement.
const MAX_REPLACEMENT_TOKENS: usize = 32;
/// The column value of a byte whose class must be looked up in the trie.
const TRIE_LOOKUP: u8 = 255;

/// Mirrors `CaptureHeader` in `capture.cuh`, which documents the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CaptureHeader {
    rows_offset: u32,
    column_count: u32,
    trie_offset: u32,
    needs_restart: u32,
}

assert_layout!(CaptureHeader, size = 16, {
    rows_offset: 0, column_count: 4, trie_offset: 8, needs_restart: 12,
});

/// Tables by pattern source and group index.
static TABLE_CACHE: LazyLock<CompileCache<(String, usize), CaptureTable>> =
    LazyLock::new(CompileCache::new);

/// A pattern in the syntax of the `regex` crate, with that crate's leftmost-first semantics.
pub struct Pattern {
    source: String,
    hir: Hir,
}

impl Pattern {
    /// Parses `source`. Automata are compiled on first use, which may still exceed a limit.
    pub fn new(source: &str) -> Result<Self> {
        Ok(Self {
            source: source.into(),
            hir: syntax::parse_pattern(source)?,
        })
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// Returns the number of capture groups, excluding the whole match.
    pub fn group_count(&self) -> usize {
        self.hir.properties().explicit_captures_len()
    }

    /// Returns whether every group participates in every match.
    pub fn has_only_required_groups(&self) -> bool {
        self.hir.properties().static_explicit_captures_len() == Some(self.group_count())
    }

    /// Returns whether every match spans the whole string.
    pub fn is_anchored(&self) -> bool {
        self.is_start_anchored() && self.hir.properties().look_set_suffix().contains(Look::End)
    }

    fn is_start_anchored(&self) -> bool {
        let prefix_assertions = self.hir.properties().look_set_prefix();
        prefix_assertions.contains(Look::Start)
    }

    pub(crate) fn has_unbounded_match_length(&self) -> bool {
        self.hir.properties().maximum_len().is_none()
    }

    /// Splits `replacement` into non-empty literals and references to existing groups.
    pub(crate) fn parse_replacement(&self, replacement: &str) -> Result<Vec<ReplacementToken>> {
        use ReplacementToken::{Group, Literal};
        let may_use_names = replacement.contains('$') && self.source.contains('<');
        let nfa = may_use_names.then(|| self.build_nfa()).transpose()?;
        let (mut tokens, mut suffix) = (Vec::new(), String::new());
        interpolate::string(
            replacement,
            |group_index, prefix| {
                if group_index <= self.group_count() {
                    tokens.extend([Literal(std::mem::take(prefix)), Group(group_index)]);
                }
            },
            |name| nfa.as_ref()?.1.group_info().to_index(PatternID::ZERO, name),
            &mut suffix,
        );
        tokens.push(Literal(suffix));
        tokens.retain(|token| !matches!(token, Literal(literal) if literal.is_empty()));
        if tokens.len() > MAX_REPLACEMENT_TOKENS {
            return Err(Error::Unsupported(format!(
                "the replacement string has {} literals and group references, which exceeds the \
                 limit of {MAX_REPLACEMENT_TOKENS}",
                tokens.len()
            )));
        }
        Ok(tokens)
    }

    /// Returns the table for `group_index`, from the cache if possible.
    pub(crate) fn compile_capture_table(&self, group_index: usize) -> Result<Arc<CaptureTable>> {
        let key = (self.source.clone(), group_index);
        TABLE_CACHE.get_or_build(key, || self.build_capture_table(group_index))
    }

    /// Returns the character classes, the NFA over their symbols, and the symbol of each class.
    fn build_nfa(&self) -> Result<(CharClasses, NFA, Vec<u8>)> {
        let classes = CharClasses::new(&self.hir)?;
        let alphabet = Alphabet::new(&classes);
        let class_bytes = alphabet
            .get_single_byte_symbols()
            .filter(|class_bytes| class_bytes.len() < TRIE_LOOKUP.into());
        let class_bytes = class_bytes.ok_or_else(|| {
            Error::Unsupported(format!(
                "the pattern distinguishes too many classes of characters ({}) to capture groups",
                classes.len()
            ))
        })?;
        let nfa = syntax::build_nfa(&alphabet.encode_pattern(&self.hir), WhichCaptures::All)?;
        Ok((classes, nfa, class_bytes))
    }

    fn build_capture_table(&self, group_index: usize) -> Result<CaptureTable> {
        let (classes, nfa, class_bytes) = self.build_nfa()?;
        let build_table = |mode, max_states, needs_restart| {
            let dfa = TaggedDfa::new(&nfa, &class_bytes, group_index, mode, max_states)?;
            Ok(CaptureTable::new(&dfa, &classes, needs_restart))
        };
        if self.is_start_anchored() {
            return build_table(SearchMode::Anchored, MAX_ANCHORED_STATES, false);
        }
        build_table(SearchMode::Unanchored, MAX_UNANCHORED_STATES, false)
            .or_else(|_: Error| build_table(SearchMode::Anchored, MAX_ANCHORED_STATES, true))
    }
}

/// One element of a replacement string.
pub(crate) enum ReplacementToken {
    Literal(String),
    /// The index of a capture group.
    Group(usize),
}

/// The serialized tagged DFA for one group, in the layout that `cuda/capture.cuh` documents.
pub(crate) struct CaptureTable {
    pub(crate) bytes: Vec<u8>,
    pub(crate) register_count: usize,
    /// Whether the DFA is anchored although the pattern is not, so that the search must restart it
    /// at each position.
    pub(crate) needs_restart: bool,
}

impl CaptureTable {
    fn new(dfa: &TaggedDfa, classes: &CharClasses, needs_restart: bool) -> Self {
        let needs_trie = classes.count_non_ascii_classes() > 1;
        let get_column = |byte: u32| match byte {
            ..ASCII_END => classes.get_class(byte) as u8,
            ASCII_END..0xC0 => classes.len() as u8,
            _ if needs_trie => TRIE_LOOKUP,
            _ => 0,
        };
        let byte_columns: Vec<u8> = (0..256).map(get_column).collect();
        let trie = if needs_trie {
            trie::build_trie(classes)
        } else {
            Vec::new()
        };
        let rows: &[u8] = bytemuck::cast_slice(&dfa.rows);

        let column_count = classes.len() + 2;
        let start_row_offset = size_of::<CaptureHeader>() + byte_columns.len();
        let header = CaptureHeader {
            rows_offset: (start_row_offset + 4 * column_count) as u32,
            column_count: column_count as u32,
            trie_offset: (start_row_offset + rows.len()) as u32,
            needs_restart: needs_restart.into(),
        };
        Self {
            bytes: [
                bytemuck::bytes_of(&header),
                &byte_columns[..],
                rows,
                bytemuck::cast_slice(trie.as_flattened()),
            ]
            .concat(),
            register_count: dfa.register_count,
            needs_restart,
        }
    }
}

impl TableSize for CaptureTable {
    fn table_byte_count(&self) -> usize {
        self.bytes.len()
    }
}

impl fmt::Debug for CaptureTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureTable")
            .field("register_count", &self.register_count)
            .finish_non_exhaustive()
    }
}
