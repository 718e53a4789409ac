//! A trie from the UTF-8 bytes of a non-ASCII character to its class, with one lookup per byte.

use std::collections::HashMap;

use super::classes::{ASCII_END, CharClasses};

/// Indexed by the low six bits of a byte. An entry is a node id, or a class after the character's
/// last byte.
pub(super) type TrieNode = [u16; 64];

/// Returns the nodes, root first. Every path ends in a non-ASCII class, even for malformed UTF-8.
pub(super) fn build_trie(classes: &CharClasses) -> Vec<TrieNode> {
    let mut builder = TrieBuilder {
        classes,
        nodes: vec![[0; 64]],
        node_ids: HashMap::new(),
    };
    builder.nodes[0] = std::array::from_fn(|low_bits| {
        let lead_byte = 0xC0 | low_bits as u8;
        let continuation_count = lead_byte.leading_ones().min(4) - 1;
        let payload = u32::from(lead_byte & (0x3F >> continuation_count));
        builder.build_node(payload << (6 * continuation_count), continuation_count)
    });
    builder.nodes
}

struct TrieBuilder<'a> {
    classes: &'a CharClasses,
    nodes: Vec<TrieNode>,
    node_ids: HashMap<TrieNode, u16>,
}

impl TrieBuilder<'_> {
    /// Returns the node id for the code points from `first_code_point` on that differ only in their
    /// last `continuation_count` bytes.
    fn build_node(&mut self, first_code_point: u32, continuation_count: u32) -> u16 {
        let code_points_per_entry = 1 << (6 * (continuation_count - 1));
        let mut node = [0; 64];
        let mut filled_count = 0;
        while filled_count < node.len() {
            let start = first_code_point + filled_count as u32 * code_points_per_entry;
            let (class, run_end) = self.classes.find_run(start.max(ASCII_END));
            let entry = match continuation_count {
                1 => class as u16,
                _ => self.build_node(start, continuation_count - 1),
            };
            // Entries whose code points are all in one run are identical.
            let identical_count = ((run_end - start) / code_points_per_entry)
                .clamp(1, (node.len() - filled_count) as u32)
                as usize;
            node[filled_count..][..identical_count].fill(entry);
            filled_count += identical_count;
        }
        // There are about 18,500 blocks of 64 code points, so a node id fits in a `u16`.
        *self.node_ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            (self.nodes.len() - 1) as u16
        })
    }
}
