//! Tests of limits, errors and table sizes. Match results are tested on a device.

use super::*;

fn get_unsupported_reason(pattern: &str) -> String {
    match Automaton::compile_regex(pattern) {
        Err(Error::Unsupported(reason)) => reason,
        other => panic!("expected Error::Unsupported, got {other:?}"),
    }
}

fn compile_table(pattern: &str) -> Vec<u8> {
    Automaton::compile_regex(pattern).unwrap().table().to_vec()
}

fn get_shared_byte_count(pattern: &str) -> Option<usize> {
    Automaton::compile_regex(pattern)
        .unwrap()
        .shared_byte_count()
}

/// Returns an alternation of `word_count` two-character words, with no character used twice.
fn build_han_alternation(word_count: usize) -> String {
    let chars: Vec<char> = ('一'..).take(2 * word_count).collect();
    let words: Vec<String> = chars.chunks(2).map(String::from_iter).collect();
    words.join("|")
}

#[test]
fn invalid_patterns_give_single_line_errors() {
    let nested = format!("{}a{}", "(".repeat(300), ")".repeat(300));
    for pattern in ["(", r"(a)\1", "(?=a)", r"\p{Nope}", r"(?-u:\xFF)", &nested] {
        let reason = get_unsupported_reason(pattern);
        assert!(reason.contains("invalid") && !reason.contains('\n'));
    }
}

#[test]
fn nfa_size_limit_matches_regex_crate() {
    for pattern in [r"^\w{100}", r"^\w{300}", "^((a{999}){999}){999}"] {
        match ::regex::Regex::new(pattern) {
            Ok(_) => assert!(Automaton::compile_regex(pattern).is_ok()),
            Err(_) => assert!(get_unsupported_reason(pattern).contains("too big")),
        }
    }
}

#[test]
fn limit_errors_include_the_limit() {
    let cases = [
        ("a".repeat(MAX_PATTERN_BYTES + 1), MAX_PATTERN_BYTES),
        (build_han_alternation(MAX_CLASSES / 2), MAX_CLASSES),
        ("(a|b)*a(a|b){40}".to_owned(), MAX_STATES),
        (
            format!("^(?:{}){{20}}", build_han_alternation(500)),
            MAX_TRANSITIONS,
        ),
        (
            format!("a{{9000}}(?:{})", build_han_alternation(90)),
            MAX_BUILD_STEPS,
        ),
    ];
    for (pattern, limit) in cases {
        let reason = get_unsupported_reason(&pattern);
        assert!(reason.contains(&limit.to_string()), "{limit}: {reason}");
    }
}

#[test]
fn mixed_ascii_and_unicode_word_boundaries_are_rejected() {
    assert!(get_unsupported_reason(r"\ba(?-u:\b)").contains("mixes"));
}

#[test]
fn empty_matches_inside_a_character_are_rejected() {
    assert!(get_unsupported_reason(r"é|(?-u:\B)").contains("inside a character"));
    assert!(Automaton::compile_regex(r"é(?-u:\B)").is_ok());
}

#[test]
fn shared_memory_size_is_rounded_to_one_of_two_values() {
    assert_eq!(get_shared_byte_count(r"\b\w+\s\d{3}\b"), Some(8192));
    assert_eq!(get_shared_byte_count("^a{200}"), Some(32768));
    assert_eq!(get_shared_byte_count("^a{300}"), None);
}

#[test]
fn large_automata_use_global_memory() {
    assert_eq!(get_shared_byte_count("7.{16}$"), None);
    assert_eq!(
        get_shared_byte_count(&format!(r"\b(?:{})\b", build_han_alternation(200))),
        None
    );
}

#[test]
fn bounded_gaps_produce_small_tables() {
    assert_eq!(get_shared_byte_count("a.{0,20}b"), Some(8192));
    assert_eq!(get_shared_byte_count(r"a\w{1,20}?\b"), Some(8192));
    for pattern in ["error.{0,100}timeout", "(?i)user.{2,50}failed[^!]{0,50}$"] {
        assert!(compile_table(pattern).len() < 4 << 20);
    }
}

#[test]
fn equivalent_patterns_produce_identical_tables() {
    assert_eq!(compile_table("ab"), compile_table("(?s)^.*a+b+?.*$"));
    assert_eq!(compile_table(""), compile_table("(?s).*"));
    let like = Automaton::compile_like(r"%a\%_", false).unwrap();
    assert_eq!(like.table(), compile_table("(?s)a%.$"));
    assert_eq!(like.table().len() % 16, 0);
}

#[test]
fn cache_evicts_least_recently_used_entry() {
    let cache = CompileCache::<usize, Automaton>::new();
    for index in 0..=cache::MAX_ENTRIES {
        cache.insert(index, Err(syntax::create_nfa_size_error()));
        assert!(cache.get(&0).is_some());
    }
    assert!(cache.get(&1).is_none());
    assert!(cache.get(&2).is_some());
}

#[test]
fn cache_evicts_entries_above_the_byte_limit() {
    struct HalfLimitTable;
    impl TableSize for HalfLimitTable {
        fn table_byte_count(&self) -> usize {
            cache::MAX_TABLE_BYTES / 2
        }
    }
    let cache = CompileCache::new();
    for key in [0, 1, 1, 2] {
        cache.insert(key, Ok(Arc::new(HalfLimitTable)));
    }
    let is_cached = [0, 1, 2].map(|key| cache.get(&key).is_some());
    assert_eq!(is_cached, [false, true, true]);
}
