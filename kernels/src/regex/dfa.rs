//! Determinizes a pattern into a DFA that only tests whether a match exists.

use std::collections::HashMap;

use regex_automata::Anchored;
use regex_automata::hybrid::{LazyStateID, dfa as lazy};
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::util::start;
use regex_syntax::hir::Hir;

use super::alphabet::Symbol;
use super::{MAX_BUILD_BYTES, MAX_BUILD_STEPS, MAX_TRANSITIONS, create_limit_error, syntax};
use crate::error::{Error, Result};

pub(super) type StateId = u32;

/// The absorbing state of a failed search.
pub(super) const REJECT: StateId = 0;
/// The absorbing state of a successful search.
pub(super) const ACCEPT: StateId = 1;

/// A DFA over equivalence classes of code points.
pub(super) struct Dfa {
    pub(super) start_state: StateId,
    pub(super) class_count: usize,
    /// A row of `class_count` next states for each state.
    pub(super) transitions: Vec<StateId>,
    /// For each state, whether a string that ends in that state matches.
    pub(super) accepts_at_end: Vec<bool>,
}

impl Dfa {
    /// Builds the anchored DFA of `hir`, which is encoded in `symbols`.
    pub(super) fn new(hir: &Hir, symbols: &[Symbol], max_states: usize) -> Result<Dfa> {
        let class_count = symbols.len();
        let mut enumerator = LazyDfaEnumerator::new(hir, max_states)?;
        let mut dfa = Dfa {
            start_state: enumerator.get_start_state()?,
            class_count,
            transitions: [vec![REJECT; class_count], vec![ACCEPT; class_count]].concat(),
            accepts_at_end: vec![false, true],
        };
        while let Some(&source) = enumerator
            .discovered_states
            .get(dfa.state_count() - ABSORBING_STATE_COUNT)
        {
            if (enumerator.discovered_states.len() + ABSORBING_STATE_COUNT) * class_count
                > MAX_TRANSITIONS
            {
                return Err(create_limit_error(MAX_TRANSITIONS, "DFA transitions"));
            }
            for &symbol in symbols {
                dfa.transitions
                    .push(enumerator.compute_next_state(source, symbol)?);
            }
            dfa.accepts_at_end
                .push(enumerator.is_accepting_at_end(source)?);
        }
        Ok(dfa)
    }

    pub(super) fn state_count(&self) -> usize {
        self.accepts_at_end.len()
    }

    pub(super) fn get_row(&self, state: StateId) -> &[StateId] {
        &self.transitions[state as usize * self.class_count..][..self.class_count]
    }
}

/// The number of absorbing states, `REJECT` and `ACCEPT`, which precede the discovered states.
const ABSORBING_STATE_COUNT: usize = 2;

/// Enumerates the states of a lazy DFA, which never builds the states that follow a match.
struct LazyDfaEnumerator {
    lazy_dfa: lazy::DFA,
    cache: lazy::Cache,
    discovered_states: Vec<LazyStateID>,
    state_ids: HashMap<LazyStateID, StateId>,
    step_count: usize,
    max_states: usize,
}

impl LazyDfaEnumerator {
    fn new(hir: &Hir, max_states: usize) -> Result<LazyDfaEnumerator> {
        let nfa = syntax::build_nfa(hir, WhichCaptures::None)?;
        // A full cache must be an error, because clearing it would change the state ids.
        let lazy_config = lazy::Config::new()
            .cache_capacity(MAX_BUILD_BYTES)
            .minimum_cache_clear_count(Some(0));
        let lazy_dfa = lazy::Builder::new()
            .configure(lazy_config)
            .build_from_nfa(nfa)
            .map_err(create_memory_limit_error)?;
        Ok(LazyDfaEnumerator {
            cache: lazy_dfa.create_cache(),
            lazy_dfa,
            discovered_states: Vec::new(),
            state_ids: HashMap::new(),
            step_count: 0,
            max_states,
        })
    }

    fn get_start_state(&mut self) -> Result<StateId> {
        let config = start::Config::new().anchored(Anchored::Yes);
        let start = self.lazy_dfa.start_state(&mut self.cache, &config);
        self.intern_state(start.map_err(create_memory_limit_error)?)
    }

    fn compute_next_state(&mut self, mut state: LazyStateID, symbol: Symbol) -> Result<StateId> {
        for byte in symbol.bytes() {
            let previous_usage = self.cache.memory_usage();
            let next = self.lazy_dfa.next_state(&mut self.cache, state, byte);
            state = next.map_err(create_memory_limit_error)?;
            self.count_build_steps(self.cache.memory_usage().saturating_sub(previous_usage))?;
            if state.is_match() {
                return Ok(ACCEPT);
            }
        }
        self.intern_state(state)
    }

    fn is_accepting_at_end(&mut self, state: LazyStateID) -> Result<bool> {
        let end = self.lazy_dfa.next_eoi_state(&mut self.cache, state);
        Ok(end.map_err(create_memory_limit_error)?.is_match())
    }

    /// Counts the work for a new state of `new_byte_count`. It takes one row, plus about one byte
    /// for each NFA state in it. Filling the row visits each of those NFA states once per column.
    fn count_build_steps(&mut self, new_byte_count: usize) -> Result<()> {
        let columns = self.lazy_dfa.byte_classes();
        let row_byte_count = size_of::<LazyStateID>() << columns.stride2();
        self.step_count += new_byte_count.saturating_sub(row_byte_count) * columns.alphabet_len();
        if self.step_count > MAX_BUILD_STEPS {
            return Err(create_limit_error(MAX_BUILD_STEPS, "determinization steps"));
        }
        Ok(())
    }

    fn intern_state(&mut self, state: LazyStateID) -> Result<StateId> {
        let state_id = *self.state_ids.entry(state).or_insert_with(|| {
            self.discovered_states.push(state);
            (ABSORBING_STATE_COUNT + self.discovered_states.len() - 1) as StateId
        });
        if state_id as usize >= self.max_states {
            return Err(create_limit_error(self.max_states, "DFA states"));
        }
        Ok(state_id)
    }
}

fn create_memory_limit_error(_: impl std::error::Error) -> Error {
    create_limit_error(MAX_BUILD_BYTES, "bytes of determinization memory")
}
