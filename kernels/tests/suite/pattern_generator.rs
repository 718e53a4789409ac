//! Generates random patterns and strings from one small alphabet, so that matches are frequent.

use rand::Rng;

const COMMON_CHARACTERS: &[char] = &['a', 'b', 'k', 's', ' ', '1', 'é', '\n'];

/// Special case folding, the boundaries of each UTF-8 length, combining marks, non-ASCII digits and
/// whitespace, and metacharacters.
const EDGE_CASE_CHARACTERS: &str = "ABKSiI_%\\.*-[$\r\t\0\x7FÉßẞſ\u{212A}İıΣσςЖж٤語語ひ🙂𝒜𐐀𐐨\u{301}\u{200D}\
    \u{80}\u{A0}ÿ\u{7FF}\u{800}\u{2028}\u{D7FF}\u{E000}\u{FFFF}\u{10000}\u{10FFFF}";

const CLASSES: &str = r". . . \w \w \W \d \D \s \S \pL \PL \p{Lu} \p{Greek} \p{Han} \p{Emoji}
    [a-z] [^a-z] [[:alpha:]] [[:^space:]] [à-ÿ] [^\x00-\x7F] [\w&&[^a-k]] [\pL--\p{Latin}] [a&&b]
    [\x{7FF}-\x{10000}] [^\x{D7FF}] [^\x{E000}] (?s:.) (?-u:\w) (?-u:\s) (?-u:[a-k]) \r\n";
const ANCHORS: &str = r"^ $ \A \z (?m:^) (?m:$) (?mR:^) (?mR:$)";
const WORD_BOUNDARIES: &str = r"\b \b \B \< \> \b{start-half} \b{end-half}";
const QUANTIFIERS: &str = "* + ? *? +? ?? {0} {2} {3} {0,2} {1,3} {2,} {2,5}?";
const FLAGS: &str = "i i s m R mR is U -i";

/// Generates a valid regular expression. A few exceed a limit of the automaton.
pub fn generate_regex(rng: &mut impl Rng) -> String {
    let use_ascii_boundaries = rng.random_bool(0.2);
    let body = generate_alternation(rng, 2, use_ascii_boundaries);
    match rng.random_range(0..8) {
        0 | 1 => format!("(?{}){body}", choose_token(rng, FLAGS)),
        2 => format!("^(?:{body})$"),
        _ => body,
    }
}

/// Generates a LIKE pattern. An escape can occur at any position.
pub fn generate_like_pattern(rng: &mut impl Rng) -> String {
    (0..rng.random_range(0..7))
        .map(|_| match rng.random_range(0..12) {
            0..4 => '%',
            4 | 5 => '_',
            6 => '\\',
            _ => generate_character(rng),
        })
        .collect()
}

/// Generates a string that is usually short and sometimes ASCII-only.
pub fn generate_string(rng: &mut impl Rng) -> String {
    let max_length = [3, 3, 9, 24, 90][rng.random_range(0..5)];
    let is_ascii_only = rng.random_bool(0.3);
    let mut string = String::new();
    for _ in 0..rng.random_range(0..=max_length) {
        match generate_character(rng) {
            '\r' if rng.random() => string.push_str("\r\n"),
            c if is_ascii_only && !c.is_ascii() => {}
            c => string.push(c),
        }
    }
    string
}

fn generate_alternation(rng: &mut impl Rng, depth: u32, use_ascii_boundaries: bool) -> String {
    let mut pattern = String::new();
    for branch in 0..[1, 1, 1, 2, 3][rng.random_range(0..5)] {
        if branch > 0 {
            pattern.push('|');
        }
        let min_atom_count = u32::from(rng.random_bool(0.9));
        for _ in 0..rng.random_range(min_atom_count..5) {
            pattern += &generate_atom(rng, depth, use_ascii_boundaries);
            if rng.random_bool(0.25) {
                pattern += choose_token(rng, QUANTIFIERS);
            }
        }
    }
    pattern
}

fn generate_atom(rng: &mut impl Rng, depth: u32, use_ascii_boundaries: bool) -> String {
    let escape_character = |c: char| regex::escape(&c.to_string());
    match rng.random_range(0..14) {
        0..3 => choose_token(rng, CLASSES).to_owned(),
        3 => choose_token(rng, ANCHORS).to_owned(),
        4 | 5 if use_ascii_boundaries => format!("(?-u:{})", choose_token(rng, WORD_BOUNDARIES)),
        4 | 5 => format!("(?:{})", choose_token(rng, WORD_BOUNDARIES)),
        6 => {
            let negation = if rng.random() { "^" } else { "" };
            let (a, b) = (generate_character(rng), generate_character(rng));
            format!(
                "[{negation}{}-{}]",
                escape_character(a.min(b)),
                escape_character(a.max(b))
            )
        }
        7 if depth > 0 => format!(
            "({})",
            generate_alternation(rng, depth - 1, use_ascii_boundaries)
        ),
        8 if depth > 0 => {
            let flags = choose_token(rng, FLAGS);
            format!(
                "(?{flags}:{})",
                generate_alternation(rng, depth - 1, use_ascii_boundaries)
            )
        }
        _ => escape_character(generate_character(rng)),
    }
}

fn generate_character(rng: &mut impl Rng) -> char {
    match rng.random_range(0..30) {
        0 => rng.random(),
        1..10 => choose_item(rng, EDGE_CASE_CHARACTERS.chars()),
        _ => choose_item(rng, COMMON_CHARACTERS.iter().copied()),
    }
}

fn choose_token(rng: &mut impl Rng, tokens: &'static str) -> &'static str {
    choose_item(rng, tokens.split_whitespace())
}

fn choose_item<T>(rng: &mut impl Rng, mut items: impl Iterator<Item = T> + Clone) -> T {
    let index = rng.random_range(0..items.clone().count());
    items.nth(index).expect("the index is in range")
}
