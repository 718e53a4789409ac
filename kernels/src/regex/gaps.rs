//! Determinizes patterns with gaps (bounded repetitions of one class), as in
//! `error.{0,100}timeout`.
//!
//! Subset construction tracks every offset at which a gap may have begun, so the DFA is exponential
//! in the bound. But a thread with more repetitions remaining matches whatever one with fewer does.
//! To test only whether a match exists, it suffices to keep that thread.

use std::cmp::Reverse;

use regex_automata::nfa::thompson::{NFA, State as NfaState, Transition};
use regex_automata::util::primitives::StateID;

use super::MAX_TRANSITIONS;
use super::determinize::{Determinizer, SearchMode, UNSET, VmState};
use super::dfa::{ACCEPT, Dfa, REJECT};
use crate::error::Result;

/// Shorter gaps add few states under ordinary subset construction.
const MIN_GAP_LENGTH: usize = 4;

/// An NFA state inside a gap, from which a thread may consume one more character or exit.
#[derive(Clone, Copy)]
struct GapPosition<'a> {
    /// The gap's last state, which identifies the gap.
    last_state: StateID,
    /// The number of characters that the gap may still consume.
    remaining_count: usize,
    transitions: &'a [Transition],
    exit_state: StateID,
}

/// The gap position, if any, of each NFA state.
pub(super) struct Gaps<'a>(Vec<Option<GapPosition<'a>>>);

impl<'a> Gaps<'a> {
    /// Returns `None` if `nfa` has no gap of at least `MIN_GAP_LENGTH`.
    pub(super) fn try_from_nfa(nfa: &'a NFA) -> Option<Self> {
        let mut positions: Vec<Option<GapPosition>> = vec![None; nfa.states().len()];
        // The NFA compiler numbers a gap's states in order, so reverse order visits successors
        // first.
        for id in (0..positions.len()).rev().map(StateID::must) {
            positions[id] =
                find_consuming_branches(nfa, id).find_map(|(transitions, exit_state)| {
                    let next = transitions[0].next;
                    if next == exit_state {
                        return Some(GapPosition {
                            last_state: id,
                            remaining_count: 1,
                            exit_state,
                            transitions,
                        });
                    }
                    let get_bounds = |range: &Transition| (range.start, range.end);
                    let successor = positions[next].filter(|successor| {
                        successor.exit_state == exit_state
                            && successor
                                .transitions
                                .iter()
                                .map(get_bounds)
                                .eq(transitions.iter().map(get_bounds))
                    })?;
                    Some(GapPosition {
                        remaining_count: successor.remaining_count + 1,
                        ..successor
                    })
                });
        }
        let has_long_gap = positions
            .iter()
            .flatten()
            .any(|position| position.remaining_count >= MIN_GAP_LENGTH);
        has_long_gap.then_some(Self(positions))
    }

    /// Builds the DFA. `class_bytes` holds the symbol of each character class in `nfa`.
    pub(super) fn build_dfa(
        &self,
        nfa: &NFA,
        class_bytes: &[u8],
        max_states: usize,
    ) -> Result<Dfa> {
        let max_states = max_states.min(MAX_TRANSITIONS / class_bytes.len());
        let mut determinizer = Determinizer::new(nfa, 0, SearchMode::Unanchored, max_states);
        for (terminal_id, best_match) in [(REJECT, None), (ACCEPT, Some([UNSET; 2]))] {
            assert_eq!(
                determinizer.intern_state(VmState::new_terminal(best_match))?,
                terminal_id
            );
        }
        let mut dfa = Dfa {
            start_state: determinizer.intern_state(VmState::new_start(None))?,
            class_count: class_bytes.len(),
            transitions: Vec::new(),
            accepts_at_end: Vec::new(),
        };
        while let Some(state) = determinizer.get_state(dfa.state_count() as u32) {
            for &byte in class_bytes {
                let next_state = determinizer.compute_next_state(&state, Some(byte));
                dfa.transitions.push(match next_state.best_match {
                    Some(_) => ACCEPT,
                    None => determinizer.intern_state(self.prune_threads(next_state))?,
                });
            }
            dfa.accepts_at_end.push(
                determinizer
                    .compute_next_state(&state, None)
                    .best_match
                    .is_some(),
            );
        }
        Ok(dfa)
    }

    /// Keeps one thread in each gap and sorts the threads, because priority does not affect the
    /// result.
    fn prune_threads(&self, mut state: VmState) -> VmState {
        let get_sort_key = |id: StateID| {
            self.0[id].map_or((id, 0), |position| {
                (position.last_state, position.remaining_count)
            })
        };
        state
            .threads
            .sort_by_key(|&(id, _)| Reverse((get_sort_key(id), id)));
        state.threads.dedup_by_key(|(id, _)| get_sort_key(*id).0);
        state
    }
}

/// If state `id` branches between consuming one character and an alternative, returns the consuming
/// transitions, which all have one target, and the alternative, for each branch order that fits.
fn find_consuming_branches(
    nfa: &NFA,
    id: StateID,
) -> impl Iterator<Item = (&[Transition], StateID)> {
    let branch_orders = match *nfa.state(id) {
        NfaState::BinaryUnion { alt1, alt2 } => Some([(alt1, alt2), (alt2, alt1)]),
        _ => None,
    };
    branch_orders
        .into_iter()
        .flatten()
        .filter_map(|(consuming_state, alternative)| {
            let ranges = match nfa.state(consuming_state) {
                NfaState::ByteRange { trans } => std::slice::from_ref(trans),
                NfaState::Sparse(sparse) => &sparse.transitions[..],
                _ => return None,
            };
            let next = ranges.first()?.next;
            ranges
                .iter()
                .all(|range| range.next == next)
                .then_some((ranges, alternative))
        })
}
