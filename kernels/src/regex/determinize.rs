//! Enumerates DFA states by simulating a Pike VM over an NFA at compile time.

use std::collections::HashMap;

use regex_automata::nfa::thompson::{self, NFA};
use regex_automata::util::primitives::StateID;

use super::alphabet::canonicalize_byte;
use super::create_limit_error;
use crate::error::Result;

/// The maximum total number of NFA state visits.
const MAX_STEPS: usize = 1 << 23;

/// A symbolic offset in the string: a register index, `CURRENT_OFFSET` or `UNSET`.
pub(super) type Tag = u8;
pub(super) const CURRENT_OFFSET: Tag = 31;
pub(super) const UNSET: Tag = Tag::MAX;
/// The start and end offsets of a group.
pub(super) type Tags = [Tag; 2];

/// The VM's state between two characters.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct VmState {
    /// The previous character, as the canonical byte of its assertion category.
    previous_byte: Option<u8>,
    /// Ordered by descending priority.
    pub(super) threads: Vec<(StateID, Tags)>,
    /// Whether a match may start at this offset.
    can_start_match: bool,
    pub(super) best_match: Option<Tags>,
}

impl VmState {
    pub(super) fn new_start(previous_byte: Option<u8>) -> Self {
        Self {
            previous_byte: previous_byte.map(canonicalize_byte),
            can_start_match: true,
            ..Self::default()
        }
    }

    pub(super) fn new_terminal(best_match: Option<Tags>) -> Self {
        Self {
            best_match,
            ..Self::default()
        }
    }
}

/// Whether a match may start at any offset, or only at the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SearchMode {
    Unanchored,
    Anchored,
}

pub(super) struct Determinizer<'a> {
    nfa: &'a NFA,
    group_index: usize,
    search_mode: SearchMode,
    max_states: usize,
    states: Vec<VmState>,
    state_ids: HashMap<VmState, u32>,
    /// For each NFA state, the last generation that visited it.
    visited: Vec<usize>,
    generation: usize,
    step_count: usize,
}

impl<'a> Determinizer<'a> {
    pub(super) fn new(
        nfa: &'a NFA,
        group_index: usize,
        search_mode: SearchMode,
        max_states: usize,
    ) -> Self {
        Self {
            nfa,
            group_index,
            search_mode,
            max_states,
            states: Vec::new(),
            state_ids: HashMap::new(),
            visited: vec![0; nfa.states().len()],
            generation: 0,
            step_count: 0,
        }
    }

    /// Returns the id of `state`. Ids are assigned in order of first occurrence.
    pub(super) fn intern_state(&mut self, state: VmState) -> Result<u32> {
        if self.states.len() > self.max_states {
            return Err(create_limit_error(self.max_states, "DFA states"));
        } else if self.step_count > MAX_STEPS {
            return Err(create_limit_error(MAX_STEPS, "determinization steps"));
        }
        Ok(*self.state_ids.entry(state).or_insert_with_key(|state| {
            self.states.push(state.clone());
            self.states.len() as u32 - 1
        }))
    }

    pub(super) fn get_state(&self, state_id: u32) -> Option<VmState> {
        self.states.get(state_id as usize).cloned()
    }

    /// Returns the state after `next_byte`, which is `None` at the end of the string.
    pub(super) fn compute_next_state(
        &mut self,
        source: &VmState,
        next_byte: Option<u8>,
    ) -> VmState {
        use thompson::State as NfaState;
        self.generation += 1;
        let look_context: Vec<u8> = source.previous_byte.into_iter().chain(next_byte).collect();
        let look_offset = usize::from(source.previous_byte.is_some());
        let mut successor = VmState {
            best_match: source.best_match,
            ..VmState::default()
        };

        let start_thread = source
            .can_start_match
            .then(|| (self.nfa.start_anchored(), [UNSET; 2]));
        let mut stack: Vec<_> = source
            .threads
            .iter()
            .copied()
            .chain(start_thread)
            .rev()
            .collect();
        while let Some((id, mut tags)) = stack.pop() {
            self.step_count += 1;
            if std::mem::replace(&mut self.visited[id], self.generation) == self.generation {
                continue;
            }
            let mut add_thread =
                |target: Option<StateID>| successor.threads.extend(target.map(|id| (id, tags)));
            match self.nfa.state(id) {
                NfaState::ByteRange { trans } => add_thread(
                    next_byte
                        .filter(|&byte| trans.matches_byte(byte))
                        .map(|_| trans.next),
                ),
                NfaState::Sparse(sparse) => {
                    add_thread(next_byte.and_then(|byte| sparse.matches_byte(byte)))
                }
                NfaState::Dense(dense) => {
                    add_thread(next_byte.and_then(|byte| dense.matches_byte(byte)))
                }
                NfaState::Look { look, next } => {
                    let is_satisfied =
                        self.nfa
                            .look_matcher()
                            .matches(*look, &look_context, look_offset);
                    stack.extend(is_satisfied.then_some((*next, tags)));
                }
                NfaState::Union { alternates } => {
                    stack.extend(alternates.iter().rev().map(|&id| (id, tags)))
                }
                NfaState::BinaryUnion { alt1, alt2 } => {
                    stack.extend([(*alt2, tags), (*alt1, tags)])
                }
                NfaState::Capture {
                    next,
                    group_index,
                    slot,
                    ..
                } => {
                    if group_index.as_usize() == self.group_index {
                        let is_group_start = slot.as_usize() % 2 == 0;
                        tags = if is_group_start {
                            [CURRENT_OFFSET, UNSET]
                        } else {
                            [tags[0], CURRENT_OFFSET]
                        };
                    }
                    stack.push((*next, tags));
                }
                NfaState::Fail => {}
                NfaState::Match { .. } => {
                    successor.best_match = Some(tags);
                    break;
                }
            }
        }

        // Of two threads in the same NFA state, the one with lower priority can never be the best
        // match.
        self.generation += 1;
        successor.threads.retain(|(id, _)| {
            std::mem::replace(&mut self.visited[*id], self.generation) != self.generation
        });
        let is_still_searching =
            source.can_start_match && next_byte.is_some() && successor.best_match.is_none();
        successor.can_start_match =
            is_still_searching && self.search_mode == SearchMode::Unanchored;
        if successor.can_start_match || !successor.threads.is_empty() {
            successor.previous_byte = next_byte.map(canonicalize_byte);
        }
        successor
    }
}
