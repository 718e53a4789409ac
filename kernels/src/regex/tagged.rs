//! Builds a tagged DFA, which also tracks the start and end offsets of one capture group.
//!
//! A state is a Pike VM's thread list and best match, without their offsets. The offsets are held
//! in registers, oldest first, so states that differ only in offsets are identical.

use regex_automata::nfa::thompson::NFA;

use super::create_limit_error;
use super::determinize::{CURRENT_OFFSET, Determinizer, SearchMode, Tag, Tags, UNSET, VmState};
use crate::error::Result;

/// The maximum number of offsets that are live at once.
const MAX_REGISTERS: usize = 12;

/// The best match of each terminal state, in the order of `CaptureOutcome` in `cuda/capture.cuh`.
const TERMINAL_MATCHES: [Option<Tags>; 4] = [None, Some([UNSET; 2]), Some([0, 0]), Some([0, 1])];

/// The transition rows that `cuda/capture.cuh` reads, preceded by the row of start states.
#[derive(Default)]
pub(super) struct TaggedDfa {
    pub(super) rows: Vec<u32>,
    pub(super) register_count: usize,
}

impl TaggedDfa {
    /// `class_bytes` holds the symbol of each character class in `nfa`.
    pub(super) fn new(
        nfa: &NFA,
        class_bytes: &[u8],
        group_index: usize,
        search_mode: SearchMode,
        max_states: usize,
    ) -> Result<Self> {
        let (mut dfa, mut determinizer) = (
            Self::default(),
            Determinizer::new(nfa, group_index, search_mode, max_states),
        );
        for best_match in TERMINAL_MATCHES {
            determinizer.intern_state(VmState::new_terminal(best_match))?;
        }
        for previous_byte in class_bytes.iter().copied().map(Some).chain([None; 2]) {
            dfa.rows
                .push(determinizer.intern_state(VmState::new_start(previous_byte))?);
        }
        for state_id in 0.. {
            let Some(state) = determinizer.get_state(state_id) else {
                break;
            };
            for next_byte in class_bytes.iter().copied().map(Some).chain([None]) {
                let mut next_state = determinizer.compute_next_state(&state, next_byte);
                let action = dfa.assign_registers(&mut next_state)?;
                // The no-op column precedes the end-of-input column.
                dfa.rows.extend(next_byte.is_none().then_some(state_id));
                dfa.rows
                    .push(determinizer.intern_state(next_state)? | action << 16);
            }
        }
        Ok(dfa)
    }

    /// Renumbers the live registers of `next_state` contiguously. Returns the device's action: the
    /// 1-based register to write in the low four bits, and above them the mask of registers to
    /// drop.
    fn assign_registers(&mut self, next_state: &mut VmState) -> Result<u32> {
        let threads = next_state.threads.iter_mut().map(|(_, tags)| tags);
        let tags = threads.chain(&mut next_state.best_match).flatten();
        let tags: Vec<_> = tags.filter(|tag| **tag != UNSET).collect();
        let live_mask = tags
            .iter()
            .fold(0u32, |live_mask, tag| live_mask | 1 << **tag);
        for tag in tags {
            *tag = (live_mask & ((1 << *tag) - 1)).count_ones() as Tag;
        }
        self.register_count = self.register_count.max(live_mask.count_ones() as usize);
        if self.register_count > MAX_REGISTERS {
            return Err(create_limit_error(
                MAX_REGISTERS,
                "offset registers for a capture group",
            ));
        }
        // Registers above the last retained one are overwritten, so they need not be dropped.
        let retained_mask = live_mask & !(1 << CURRENT_OFFSET);
        let dropped_mask = !retained_mask & ((1 << retained_mask.checked_ilog2().unwrap_or(0)) - 1);
        let written_register = if live_mask == retained_mask {
            0
        } else {
            live_mask.count_ones()
        };
        Ok(written_register | dropped_mask << 4)
    }
}
