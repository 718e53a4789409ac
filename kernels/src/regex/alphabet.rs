//! Maps each character class to a byte symbol, and rewrites a pattern over those symbols so that
//! `regex-automata` can compile it.
//!
//! A class gets bytes that ASCII assertions treat as they would treat the class itself. If an
//! assertion category has more classes than bytes, each of its symbols has two bytes.

use std::collections::BTreeMap;

use regex_syntax::hir::{
    Capture, Class, ClassBytes, ClassBytesRange, Hir, HirKind, Look, Repetition,
};

use super::classes::{CharClasses, LookCategory, decode_literal};

/// The one or two bytes that encode a character class.
#[derive(Clone, Copy, Default)]
pub(super) struct Symbol {
    prefix_byte: Option<u8>,
    last_byte: u8,
}

impl Symbol {
    pub(super) fn bytes(self) -> impl Iterator<Item = u8> {
        self.prefix_byte.into_iter().chain([self.last_byte])
    }
}

pub(super) struct Alphabet<'a> {
    classes: &'a CharClasses,
    symbols: Vec<Symbol>,
}

impl<'a> Alphabet<'a> {
    pub(super) fn new(classes: &'a CharClasses) -> Self {
        let mut symbols = vec![Symbol::default(); classes.len()];
        for category in [
            LookCategory::Word,
            LookCategory::LineFeed,
            LookCategory::CarriageReturn,
            LookCategory::Other,
        ] {
            let bytes: Vec<u8> = (0..=u8::MAX)
                .filter(|&byte| get_byte_category(byte) == category)
                .collect();
            let all_classes = 0..classes.len();
            let category_classes: Vec<usize> = all_classes
                .filter(|&class| classes.get_category(class) == category)
                .collect();
            for (index, &class) in category_classes.iter().enumerate() {
                // The smallest category has 63 bytes, which form more than `MAX_CLASSES` pairs.
                symbols[class] = Symbol {
                    prefix_byte: (category_classes.len() > bytes.len())
                        .then(|| bytes[index / bytes.len()]),
                    last_byte: bytes[index % bytes.len()],
                };
            }
        }
        Alphabet { classes, symbols }
    }

    /// The symbol of each class.
    pub(super) fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// Returns the byte of each class, or `None` if any symbol has two bytes.
    pub(super) fn get_single_byte_symbols(&self) -> Option<Vec<u8>> {
        let get_single_byte =
            |symbol: &Symbol| symbol.prefix_byte.is_none().then_some(symbol.last_byte);
        self.symbols.iter().map(get_single_byte).collect()
    }

    /// Encodes `hir` after a lazy any-string prefix. An engine's own unanchored search would also
    /// start between the two bytes of a symbol.
    pub(super) fn encode_unanchored_pattern(&self, hir: &Hir) -> Hir {
        let any_string = Hir::repetition(Repetition {
            min: 0,
            max: None,
            greedy: false,
            sub: Box::new(self.encode_class_union(0..self.classes.len())),
        });
        Hir::concat(vec![any_string, self.encode_pattern(hir)])
    }

    pub(super) fn encode_pattern(&self, hir: &Hir) -> Hir {
        let encode_children =
            |subs: &[Hir]| subs.iter().map(|sub| self.encode_pattern(sub)).collect();
        match hir.kind() {
            HirKind::Empty => Hir::empty(),
            HirKind::Literal(literal) => {
                let encode_char = |c: char| self.symbols[self.classes.get_class(c.into())].bytes();
                Hir::literal(
                    decode_literal(literal)
                        .flat_map(encode_char)
                        .collect::<Vec<u8>>(),
                )
            }
            HirKind::Class(class) => self.encode_class_union(self.classes.find_classes_in(class)),
            HirKind::Look(look) => Hir::look(to_ascii_assertion(*look)),
            HirKind::Repetition(repetition) => {
                Hir::repetition(repetition.with(self.encode_pattern(&repetition.sub)))
            }
            HirKind::Capture(capture) => Hir::capture(Capture {
                index: capture.index,
                name: capture.name.clone(),
                sub: Box::new(self.encode_pattern(&capture.sub)),
            }),
            HirKind::Concat(subs) => Hir::concat(encode_children(subs)),
            HirKind::Alternation(subs) => Hir::alternation(encode_children(subs)),
        }
    }

    fn encode_class_union(&self, classes: impl Iterator<Item = usize>) -> Hir {
        let mut ranges_by_prefix = BTreeMap::<Option<u8>, Vec<ClassBytesRange>>::new();
        for Symbol {
            prefix_byte,
            last_byte,
        } in classes.map(|class| self.symbols[class])
        {
            let ranges = ranges_by_prefix.entry(prefix_byte).or_default();
            ranges.push(ClassBytesRange::new(last_byte, last_byte));
        }
        let branches = ranges_by_prefix.into_iter().map(|(prefix_byte, ranges)| {
            let last_byte = Hir::class(Class::Bytes(ClassBytes::new(ranges)));
            Hir::concat(vec![Hir::literal(prefix_byte.as_slice()), last_byte])
        });
        Hir::alternation(branches.collect())
    }
}

/// Returns the canonical byte among those that assertions cannot distinguish from `byte`.
pub(super) fn canonicalize_byte(byte: u8) -> u8 {
    match get_byte_category(byte) {
        LookCategory::Word => b'a',
        LookCategory::Other => b' ',
        LookCategory::LineFeed | LookCategory::CarriageReturn => byte,
    }
}

fn get_byte_category(byte: u8) -> LookCategory {
    match byte {
        b'\n' => LookCategory::LineFeed,
        b'\r' => LookCategory::CarriageReturn,
        _ if regex_syntax::is_word_byte(byte) => LookCategory::Word,
        _ => LookCategory::Other,
    }
}

fn to_ascii_assertion(look: Look) -> Look {
    match look {
        Look::WordUnicode => Look::WordAscii,
        Look::WordUnicodeNegate => Look::WordAsciiNegate,
        Look::WordStartUnicode => Look::WordStartAscii,
        Look::WordEndUnicode => Look::WordEndAscii,
        Look::WordStartHalfUnicode => Look::WordStartHalfAscii,
        Look::WordEndHalfUnicode => Look::WordEndHalfAscii,
        other => other,
    }
}
