//! Minimizes a DFA with Hopcroft's algorithm.
//!
//! This also merges each state whose result is already determined into `ACCEPT` or `REJECT`, where
//! the device stops scanning.

use std::ops::Range;

use super::dfa::{Dfa, StateId};

pub(super) fn minimize_dfa(dfa: &Dfa) -> Dfa {
    let partition = partition_equivalent_states(dfa);
    // Numbering the blocks by their first state preserves the ids of `REJECT` and `ACCEPT`.
    let mut block_state_ids = vec![None; partition.block_ranges.len()];
    let mut representatives = Vec::new();
    let new_state_ids: Vec<StateId> = (0..)
        .zip(&partition.block_by_state)
        .map(|(state, &block)| {
            *block_state_ids[block].get_or_insert_with(|| {
                representatives.push(state);
                representatives.len() as StateId - 1
            })
        })
        .collect();
    let targets = representatives.iter().flat_map(|&state| dfa.get_row(state));
    let is_accepting = |&state: &StateId| dfa.accepts_at_end[state as usize];
    Dfa {
        start_state: new_state_ids[dfa.start_state as usize],
        class_count: dfa.class_count,
        transitions: targets.map(|&next| new_state_ids[next as usize]).collect(),
        accepts_at_end: representatives.iter().map(is_accepting).collect(),
    }
}

fn partition_equivalent_states(dfa: &Dfa) -> StatePartition {
    let reverse_transitions = ReverseTransitions::new(dfa);
    let mut partition = StatePartition::new(dfa.state_count());
    partition.split_blocks((0..dfa.state_count()).filter(|&state| dfa.accepts_at_end[state]));
    // Each new block is the smaller half of a split, and only that half is needed as a splitter.
    let mut splitter = 1;
    while let Some(range) = partition.block_ranges.get(splitter) {
        let targets = partition.states[range.clone()].to_vec();
        for class in 0..dfa.class_count {
            partition.split_blocks(
                targets
                    .iter()
                    .flat_map(|&target| reverse_transitions.get_sources(target, class)),
            );
        }
        splitter += 1;
    }
    partition
}

/// The reverse transitions: a linked list of source states for each target and class.
struct ReverseTransitions {
    class_count: usize,
    /// The list heads, indexed by target and class.
    heads: Vec<StateId>,
    /// The list links, indexed by source and class.
    next: Vec<StateId>,
}

impl ReverseTransitions {
    const END: StateId = StateId::MAX;

    fn new(dfa: &Dfa) -> ReverseTransitions {
        let class_count = dfa.class_count;
        let mut heads = vec![Self::END; dfa.transitions.len()];
        let mut next = Vec::with_capacity(heads.len());
        for source in 0..dfa.state_count() as StateId {
            for (class, &target) in dfa.get_row(source).iter().enumerate() {
                let head = &mut heads[target as usize * class_count + class];
                next.push(std::mem::replace(head, source));
            }
        }
        ReverseTransitions {
            class_count,
            heads,
            next,
        }
    }

    fn get_sources(&self, target: usize, class: usize) -> impl Iterator<Item = usize> {
        let follow_link = move |links: &[StateId], state: usize| {
            let source = links[state * self.class_count + class];
            (source != Self::END).then_some(source as usize)
        };
        std::iter::successors(follow_link(&self.heads, target), move |&source| {
            follow_link(&self.next, source)
        })
    }
}

/// A partition of the states. A split takes time proportional to the number of marked states.
struct StatePartition {
    /// All states, with those of one block contiguous.
    states: Vec<usize>,
    position_by_state: Vec<usize>,
    block_by_state: Vec<usize>,
    /// The index range of each block in `states`.
    block_ranges: Vec<Range<usize>>,
    /// During a split, the number of marked states that were moved to the front of each block.
    marked_counts: Vec<usize>,
    marked_blocks: Vec<usize>,
}

impl StatePartition {
    fn new(state_count: usize) -> StatePartition {
        StatePartition {
            states: (0..state_count).collect(),
            position_by_state: (0..state_count).collect(),
            block_by_state: vec![0; state_count],
            block_ranges: std::iter::once(0..state_count).collect(),
            marked_counts: vec![0; state_count],
            marked_blocks: Vec::new(),
        }
    }

    /// Separates `states`, which are distinct, from the rest of their blocks. The smaller half of
    /// each split becomes a new block.
    fn split_blocks(&mut self, states: impl Iterator<Item = usize>) {
        for state in states {
            self.move_to_front(state);
        }
        while let Some(block) = self.marked_blocks.pop() {
            let Range { start, end } = self.block_ranges[block];
            let middle = start + std::mem::take(&mut self.marked_counts[block]);
            if middle == end {
                continue;
            }
            let mut halves = [start..middle, middle..end];
            halves.sort_by_key(Range::len);
            let [smaller, larger] = halves;
            for &state in &self.states[smaller.clone()] {
                self.block_by_state[state] = self.block_ranges.len();
            }
            self.block_ranges[block] = larger;
            self.block_ranges.push(smaller);
        }
    }

    fn move_to_front(&mut self, state: usize) {
        let block = self.block_by_state[state];
        if self.marked_counts[block] == 0 {
            self.marked_blocks.push(block);
        }
        let front = self.block_ranges[block].start + self.marked_counts[block];
        self.marked_counts[block] += 1;
        let displaced = self.states[front];
        self.states.swap(front, self.position_by_state[state]);
        self.position_by_state.swap(state, displaced);
    }
}
