//! Partitions all code points into the equivalence classes that a pattern does not distinguish.

use std::collections::BTreeSet;

use regex_syntax::hir::{Class, Hir, HirKind, Literal, LookSet};

use super::{MAX_CLASSES, create_limit_error};
use crate::error::{Error, Result};

/// The first code point that is not ASCII.
pub(super) const ASCII_END: u32 = 0x80;
const CODE_POINTS_END: u32 = char::MAX as u32 + 1;

/// How a pattern's look-around assertions (`\b`, `(?m)^` and so on) classify a character.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LookCategory {
    Word,
    LineFeed,
    CarriageReturn,
    Other,
}

/// Code points, as sorted half-open ranges.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct CodePointSet(Vec<(u32, u32)>);

impl CodePointSet {
    fn new(inclusive_ranges: impl IntoIterator<Item = (char, char)>) -> CodePointSet {
        // Surrogates join the preceding character's range, so that they do not form a class.
        let get_successor = |c: char| (c..=char::MAX).nth(1).map_or(CODE_POINTS_END, u32::from);
        let ranges = inclusive_ranges.into_iter();
        CodePointSet(
            ranges
                .map(|(first, last)| (first.into(), get_successor(last)))
                .collect(),
        )
    }

    fn from_char(c: char) -> CodePointSet {
        CodePointSet::new([(c, c)])
    }

    fn from_class(class: &Class) -> CodePointSet {
        match class {
            Class::Unicode(class) => {
                CodePointSet::new(class.iter().map(|range| (range.start(), range.end())))
            }
            // The parser allows only ASCII here.
            Class::Bytes(class) => CodePointSet::new(
                class
                    .iter()
                    .map(|range| (range.start().into(), range.end().into())),
            ),
        }
    }

    fn contains(&self, code_point: u32) -> bool {
        let next_index = self.0.partition_point(|&(_, end)| end <= code_point);
        self.0
            .get(next_index)
            .is_some_and(|range| range.0 <= code_point)
    }
}

/// A partition of the code points. Classes with a non-ASCII member have the lowest indices.
pub(super) struct CharClasses {
    /// The first code point of each run of consecutive code points in one class.
    run_starts: Vec<u32>,
    run_classes: Vec<u16>,
    /// One code point of each class, non-ASCII if the class has any.
    representatives: Vec<u32>,
    category_sets: Vec<(CodePointSet, LookCategory)>,
}

impl CharClasses {
    pub(super) fn new(hir: &Hir) -> Result<CharClasses> {
        let category_sets = build_category_sets(hir.properties().look_set())?;
        let mut sets = category_sets.iter().map(|(set, _)| set.clone()).collect();
        collect_sets(hir, &mut sets);

        let ranges = sets.iter().flat_map(|set| &set.0);
        let boundaries = ranges.flat_map(|&(start, end)| [start, end]);
        let mut run_starts: Vec<u32> = boundaries
            .filter(|&boundary| boundary < CODE_POINTS_END)
            .collect();
        run_starts.extend([0, ASCII_END]);
        run_starts.sort();
        run_starts.dedup();

        // Numbering from the highest code point down puts the non-ASCII classes first.
        let mut run_classes = label_runs(&run_starts, &sets)?;
        let mut class_indices = vec![None; MAX_CLASSES];
        let mut representatives = Vec::new();
        for (class, &start) in run_classes.iter_mut().zip(&run_starts).rev() {
            *class = *class_indices[usize::from(*class)].get_or_insert_with(|| {
                representatives.push(start);
                representatives.len() as u16 - 1
            });
        }
        Ok(CharClasses {
            run_starts,
            run_classes,
            representatives,
            category_sets,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.representatives.len()
    }

    pub(super) fn count_non_ascii_classes(&self) -> usize {
        self.representatives
            .partition_point(|&code_point| code_point >= ASCII_END)
    }

    pub(super) fn get_class(&self, code_point: u32) -> usize {
        self.find_run(code_point).0
    }

    /// Returns the class of `code_point` and the exclusive end of its run, `u32::MAX` for the last
    /// run.
    pub(super) fn find_run(&self, code_point: u32) -> (usize, u32) {
        let next_index = self
            .run_starts
            .partition_point(|&start| start <= code_point);
        let end = self.run_starts.get(next_index).copied().unwrap_or(u32::MAX);
        (self.run_classes[next_index - 1].into(), end)
    }

    /// Returns the equivalence classes whose union is `class`, a bracket class of the pattern.
    pub(super) fn find_classes_in(&self, class: &Class) -> impl Iterator<Item = usize> {
        let set = CodePointSet::from_class(class);
        (0..self.len()).filter(move |&class| set.contains(self.representatives[class]))
    }

    pub(super) fn get_category(&self, class: usize) -> LookCategory {
        let mut category_sets = self.category_sets.iter();
        let entry = category_sets.find(|(set, _)| set.contains(self.representatives[class]));
        entry.map_or(LookCategory::Other, |&(_, category)| category)
    }
}

/// Returns the characters of `literal`. The parser allows only valid UTF-8.
pub(super) fn decode_literal(literal: &Literal) -> impl Iterator<Item = char> {
    literal.0.utf8_chunks().flat_map(|run| run.valid().chars())
}

fn build_category_sets(looks: LookSet) -> Result<Vec<(CodePointSet, LookCategory)>> {
    let word_pattern = match (looks.contains_word_unicode(), looks.contains_word_ascii()) {
        (true, true) => {
            let reason = "the pattern mixes ASCII and Unicode word boundaries";
            return Err(Error::Unsupported(reason.into()));
        }
        (true, false) => Some(r"\w"),
        (false, true) => Some(r"(?-u)\w"),
        (false, false) => None,
    };
    let mut category_sets = Vec::new();
    if let Some(word_pattern) = word_pattern
        && let HirKind::Class(class) = super::syntax::parse_pattern(word_pattern)?.kind()
    {
        category_sets.push((CodePointSet::from_class(class), LookCategory::Word));
    }
    if looks.contains_anchor_line() {
        category_sets.push((CodePointSet::from_char('\n'), LookCategory::LineFeed));
    }
    if looks.contains_anchor_crlf() {
        category_sets.push((CodePointSet::from_char('\r'), LookCategory::CarriageReturn));
    }
    Ok(category_sets)
}

fn collect_sets(hir: &Hir, sets: &mut BTreeSet<CodePointSet>) {
    match hir.kind() {
        HirKind::Literal(literal) => {
            sets.extend(decode_literal(literal).map(CodePointSet::from_char))
        }
        HirKind::Class(class) => sets.extend([CodePointSet::from_class(class)]),
        other => other.subs().iter().for_each(|sub| collect_sets(sub, sets)),
    }
}

/// Labels the runs so that two have the same label if and only if each set contains both or
/// neither.
fn label_runs(run_starts: &[u32], sets: &BTreeSet<CodePointSet>) -> Result<Vec<u16>> {
    let find_run_index = |boundary: u32| run_starts.partition_point(|&start| start < boundary);
    let mut labels = vec![0; run_starts.len()];
    let mut label_sizes = vec![run_starts.len()];
    for set in sets {
        let runs: Vec<usize> = set
            .0
            .iter()
            .flat_map(|range| find_run_index(range.0)..find_run_index(range.1))
            .collect();
        let mut contained_counts = vec![0; label_sizes.len()];
        for &run in &runs {
            contained_counts[labels[run]] += 1;
        }
        let mut new_labels: Vec<usize> = (0..label_sizes.len()).collect();
        for (label, &count) in contained_counts.iter().enumerate() {
            if 0 < count && count < label_sizes[label] {
                label_sizes[label] -= count;
                new_labels[label] = label_sizes.len();
                label_sizes.push(count);
            }
        }
        if label_sizes.len() > MAX_CLASSES {
            return Err(create_limit_error(MAX_CLASSES, "character classes"));
        }
        for run in runs {
            labels[run] = new_labels[labels[run]];
        }
    }
    Ok(labels.into_iter().map(|label| label as u16).collect())
}
