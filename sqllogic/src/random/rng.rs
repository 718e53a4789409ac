//! The random number generator of the query generators.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The random number generator of one node of a query's syntax tree.
///
/// The query shape and the literals come from separate streams, so a shape can be repeated with
/// other literals. Each node has its own generator, so pruning a node during shrinking does not
/// change its siblings.
pub struct QueryRng<'a> {
    shape_rng: StdRng,
    literal_rng: StdRng,
    literal_seed: u64,
    /// Whether each node is enabled, indexed by its shape seed modulo the length.
    enabled_nodes: &'a [bool],
    /// Whether this node is omitted, or generated in its simplest form if it is required.
    pub is_pruned: bool,
}

impl<'a> QueryRng<'a> {
    pub fn new(shape_seed: u64, literal_seed: u64, enabled_nodes: &'a [bool]) -> Self {
        Self {
            shape_rng: StdRng::seed_from_u64(shape_seed),
            literal_rng: StdRng::seed_from_u64(!shape_seed ^ literal_seed),
            literal_seed,
            enabled_nodes,
            is_pruned: !enabled_nodes[shape_seed as usize % enabled_nodes.len()],
        }
    }

    /// Returns the generator of the next child node.
    pub fn fork_child(&mut self) -> Self {
        Self::new(
            self.shape_rng.random(),
            self.literal_seed,
            self.enabled_nodes,
        )
    }

    /// With a probability of `percent` %, returns the generator of a child node that is not pruned.
    pub fn fork_optional_child(&mut self, percent: usize) -> Option<Self> {
        let child = self.fork_child();
        (self.sample_bool(percent) && !child.is_pruned).then_some(child)
    }

    /// Returns the generators of 1 to `max_count` child nodes.
    pub fn fork_children(&mut self, max_count: usize) -> Vec<Self> {
        let mut children = vec![self.fork_child()];
        children.extend((1..max_count).filter_map(|_| self.fork_optional_child(50)));
        children
    }

    /// Samples `0..bound` from the shape stream.
    pub fn sample_index(&mut self, bound: usize) -> usize {
        self.shape_rng.random_range(..bound)
    }

    /// Returns true with a probability of `percent` %, from the shape stream.
    pub fn sample_bool(&mut self, percent: usize) -> bool {
        self.sample_index(100) < percent
    }

    /// Samples one of `options` from the shape stream.
    pub fn choose_option<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.sample_index(options.len())]
    }

    /// Samples one of `options` from the literal stream, which differs between runs of a shape.
    pub fn choose_literal<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.sample_literal(options.len())]
    }

    /// Samples `0..bound` from the literal stream.
    pub fn sample_literal(&mut self, bound: usize) -> usize {
        self.literal_rng.random_range(..bound)
    }
}
