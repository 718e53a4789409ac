//! TPC-H's substitution parameters, in the order of their placeholders in each query.
//!
//! Q11's fraction is omitted, since it is derived from the scale.

use std::ops::RangeInclusive;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tpchgen::distribution::{Distribution, Distributions};

const VALIDATION_PARAMETERS: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#23,MED BOX",
    "300",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];

/// Returns the validation parameters, for which TPC-H publishes reference results.
pub fn get_validation_parameters(query_number: i32) -> Vec<String> {
    VALIDATION_PARAMETERS[query_number as usize - 1]
        .split(',')
        .map(str::to_owned)
        .collect()
}

/// Generates random parameters by the specification's rules for `query_number`.
pub fn generate_parameters(query_number: i32, rng: &mut StdRng) -> Vec<String> {
    let distributions = Distributions::static_default();
    let mut generator = ParameterGenerator {
        rng,
        values: Vec::new(),
    };
    match query_number {
        1 => generator.push_number(60..=120),
        2 => generator
            .push_number(1..=50)
            .push_type_syllables(2..=2)
            .push_choice(distributions.regions()),
        3 => generator
            .push_choice(distributions.market_segments())
            .push_day_of_march_1995(),
        4 | 15 => generator.push_month((1993, 1), (1997, 10)),
        5 => generator.push_choice(distributions.regions()).push_year(),
        6 => generator.push_year().push_discount().push_number(24..=25),
        7 => generator.push_distinct(2, distributions.nations().get_values()),
        8 => generator
            .push_nation_and_region()
            .push_choice(distributions.part_types()),
        9 => generator.push_choice(distributions.part_colors()),
        10 => generator.push_month((1993, 2), (1995, 1)),
        11 | 21 => generator.push_choice(distributions.nations()),
        12 => generator
            .push_distinct(2, distributions.ship_modes().get_values())
            .push_year(),
        13 => generator
            .push_distinct(1, &["special", "pending", "unusual", "express"])
            .push_distinct(1, &["packages", "requests", "accounts", "deposits"]),
        14 => generator.push_month((1993, 1), (1997, 12)),
        16 => generator
            .push_brand()
            .push_type_syllables(0..=1)
            .push_distinct(8, &Vec::from_iter(1..=50)),
        17 => generator
            .push_brand()
            .push_choice(distributions.part_containers()),
        18 => generator.push_number(312..=315),
        19 => generator
            .push_brand()
            .push_brand()
            .push_brand()
            .push_number(1..=10)
            .push_number(10..=20)
            .push_number(20..=30),
        20 => generator
            .push_choice(distributions.part_colors())
            .push_year()
            .push_choice(distributions.nations()),
        22 => generator.push_distinct(7, &Vec::from_iter(10..=34)),
        _ => unreachable!("TPC-H has 22 queries"),
    };
    generator.values
}

/// Each method appends to `values`.
struct ParameterGenerator<'a> {
    rng: &'a mut StdRng,
    values: Vec<String>,
}

impl ParameterGenerator<'_> {
    fn push_with(&mut self, generate_value: impl FnOnce(&mut StdRng) -> String) -> &mut Self {
        self.values.push(generate_value(self.rng));
        self
    }

    fn push_distinct(&mut self, count: usize, choices: &[impl ToString]) -> &mut Self {
        let chosen = choices.choose_multiple(self.rng, count);
        self.values.extend(chosen.map(ToString::to_string));
        self
    }

    fn push_choice(&mut self, distribution: &Distribution) -> &mut Self {
        self.push_distinct(1, distribution.get_values())
    }

    fn push_number(&mut self, range: RangeInclusive<u32>) -> &mut Self {
        self.push_with(|rng| rng.random_range(range).to_string())
    }

    fn push_discount(&mut self) -> &mut Self {
        self.push_with(|rng| format!("0.0{}", rng.random_range(2..=9)))
    }

    fn push_brand(&mut self) -> &mut Self {
        self.push_with(|rng| {
            format!(
                "Brand#{}{}",
                rng.random_range(1..=5),
                rng.random_range(1..=5)
            )
        })
    }

    fn push_year(&mut self) -> &mut Self {
        self.push_with(|rng| format!("{}-01-01", rng.random_range(1993..=1997)))
    }

    /// Appends the first day of a month from `first` to `last`, each a `(year, month)` pair.
    fn push_month(&mut self, first: (u32, u32), last: (u32, u32)) -> &mut Self {
        let [first, last] = [first, last].map(|(year, month)| year * 12 + month - 1);
        let month = self.rng.random_range(first..=last);
        self.push_with(|_| format!("{}-{:02}-01", month / 12, month % 12 + 1))
    }

    fn push_day_of_march_1995(&mut self) -> &mut Self {
        self.push_with(|rng| format!("1995-03-{:02}", rng.random_range(1..=31)))
    }

    /// Appends the `syllables` range of the three words of a `p_type` value.
    fn push_type_syllables(&mut self, syllables: RangeInclusive<usize>) -> &mut Self {
        let types = Distributions::static_default().part_types();
        let part_type = types.get_value(self.rng.random_range(0..types.size()));
        self.push_with(|_| Vec::from_iter(part_type.split(' '))[syllables].join(" "))
    }

    fn push_nation_and_region(&mut self) -> &mut Self {
        let distributions = Distributions::static_default();
        let nation = self.rng.random_range(0..distributions.nations().size());
        // tpchgen stores a nation's region key as its weight.
        let region = distributions.nations().get_weight(nation) as usize;
        self.push_with(|_| distributions.nations().get_value(nation).into())
            .push_with(|_| distributions.regions().get_value(region).into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::SeedableRng;

    use super::*;

    fn sample_parameters(query_number: i32) -> BTreeSet<Vec<String>> {
        let mut rng = StdRng::seed_from_u64(0);
        (0..1000)
            .map(|_| generate_parameters(query_number, &mut rng))
            .collect()
    }

    #[test]
    fn generated_and_validation_parameter_counts_match() {
        for query_number in 1..=22 {
            let expected_count = get_validation_parameters(query_number).len();
            assert!(
                sample_parameters(query_number)
                    .iter()
                    .all(|values| values.len() == expected_count),
                "Q{query_number}"
            );
        }
    }

    #[test]
    fn months_cover_their_range_exactly() {
        let months = sample_parameters(10);
        assert_eq!(months.len(), 24);
        assert_eq!(months.first().unwrap(), &["1993-02-01"]);
        assert_eq!(months.last().unwrap(), &["1995-01-01"]);
    }

    #[test]
    fn distinct_parameters_have_no_duplicates() {
        for values in [7, 12, 16, 22].into_iter().flat_map(sample_parameters) {
            assert_eq!(
                BTreeSet::from_iter(&values).len(),
                values.len(),
                "{values:?}"
            );
        }
    }

    #[test]
    fn q8_pairs_a_nation_with_its_own_region() {
        let pairs: BTreeSet<_> = sample_parameters(8)
            .iter()
            .map(|values| values[..2].join("/"))
            .collect();
        assert_eq!(pairs.len(), 25);
        assert!(pairs.contains("BRAZIL/AMERICA") && pairs.contains("JAPAN/ASIA"));
    }
}
