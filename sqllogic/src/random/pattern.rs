//! Random LIKE patterns and regular expressions, over the alphabet of the random strings.

use super::rng::QueryRng;

pub fn generate_like_pattern(rng: &mut QueryRng) -> String {
    const TOKENS: [&str; 16] = [
        "%", "_", "_", "a", "a", "b", "b", "A", "k", "s", "é", "σ", "🙂", " ", r"\%", r"\\",
    ];
    // The leading and trailing wildcards select the kernel, so they come from the shape stream.
    let (prefix, suffix) =
        rng.choose_option(&[("%", "%"), ("%", "%"), ("", "%"), ("%", ""), ("", "")]);
    let middle: String = (0..=rng.sample_index(3))
        .map(|_| rng.choose_literal(&TOKENS))
        .collect();
    format!("{prefix}{middle}{suffix}")
}

pub fn generate_regex(rng: &mut QueryRng) -> String {
    let flags = rng.choose_option(&["", "", "", "(?i)", "(?s)", "(?m)"]);
    let has_word_boundaries = rng.sample_bool(25);
    format!(
        "{flags}{}",
        generate_alternation(rng, has_word_boundaries, 1)
    )
}

fn generate_alternation(rng: &mut QueryRng, has_word_boundaries: bool, depth: usize) -> String {
    let branches = (0..rng.choose_literal(&[1, 1, 2, 3])).map(|_| {
        let terms =
            (0..=rng.sample_literal(3)).map(|_| generate_term(rng, has_word_boundaries, depth));
        terms.collect::<String>()
    });
    branches.collect::<Vec<_>>().join("|")
}

fn generate_term(rng: &mut QueryRng, has_word_boundaries: bool, depth: usize) -> String {
    const ATOMS: [&str; 20] = [
        "a",
        "a",
        "b",
        "b",
        "k",
        "S",
        "é",
        "ς",
        "🙂",
        " ",
        ".",
        ".",
        r"\d",
        r"\s",
        r"\n",
        r"\.",
        "[a-k]",
        "[^ab]",
        "[é-語]",
        r"\p{Greek}",
    ];
    let quantifier =
        rng.choose_literal(&["", "", "", "", "*", "+", "?", "+?", "{2}", "{1,3}", "{0,5}"]);
    match rng.sample_literal(20) {
        0..=1 => rng.choose_literal(&["^", "$"]).to_string(),
        2..=5 if has_word_boundaries => rng.choose_literal(&[r"\b", r"\b", r"\B"]).to_string(),
        // These large classes get no quantifier, because automaton construction would dominate the
        // run.
        6 => rng.choose_literal(&[r"\w", r"\W"]).to_string(),
        7..=9 if depth > 0 => format!(
            "({}){quantifier}",
            generate_alternation(rng, has_word_boundaries, depth - 1)
        ),
        _ => format!("{}{quantifier}", rng.choose_literal(&ATOMS)),
    }
}
