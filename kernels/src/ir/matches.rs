//! Merges regex matches on the same string into one automaton, so that the string is scanned once.

use super::{Expr, Op};
use crate::regex::Automaton;

impl Expr {
    /// Returns an equivalent expression in which the matches of an OR, or the negated matches of an
    /// AND, on the same string use one automaton.
    pub fn merge_regex_matches(&self) -> Self {
        let is_negated = match self.op() {
            Op::And => true,
            Op::Or => false,
            _ => return self.clone(),
        };
        let mut operands: Vec<Self> = Vec::new();
        let mut pending = self.args().to_vec();
        while !pending.is_empty() {
            let first_operand = pending.remove(0);
            let merged = first_operand.as_match(is_negated).and_then(|(_, string)| {
                let get_patterns_on_string = |operand: &Self| {
                    let (automaton, input) = operand.as_match(is_negated)?;
                    (input.id() == string.id()).then(|| automaton.patterns().to_vec())
                };
                let pattern_lists: Vec<_> = [&first_operand]
                    .into_iter()
                    .chain(&pending)
                    .filter_map(get_patterns_on_string)
                    .collect();
                let union = (pattern_lists.len() > 1)
                    .then(|| Automaton::compile_union(pattern_lists.concat()))??;
                pending.retain(|operand| get_patterns_on_string(operand).is_none());
                Some(if is_negated {
                    !string.matches(union)
                } else {
                    string.matches(union)
                })
            });
            operands.push(merged.unwrap_or(first_operand));
        }
        if is_negated {
            Self::all(operands)
        } else {
            Self::any(operands)
        }
    }

    fn as_match(&self, is_negated: bool) -> Option<(&Automaton, &Self)> {
        match (self.op(), self.args()) {
            (Op::Not, [operand]) if is_negated => operand.as_match(false),
            (Op::RegexMatch(automaton), [string]) if !is_negated => Some((automaton, string)),
            _ => None,
        }
    }
}
