//! Prices and costs, as exact decimals.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

/// A sum of money, in 10^-12 of whichever unit prices are given in. A price has at most six decimals
/// and is for a million tokens, so every cost is a whole number of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(pub u128);

impl Amount {
    pub const UNIT: u128 = 1_000_000_000_000;
    const MILLIONTH: u128 = 1_000_000;
    const LARGEST: f64 = 1e12;

    pub fn to_f64(self) -> f64 {
        self.0 as f64 / Self::UNIT as f64
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse::<f64>().ok().filter(|it| (0.0..=Self::LARGEST).contains(it));
        // A float prints as the shortest decimal that reads back the same, which is what was written.
        let plain = number.map(|number| number.abs().to_string()).unwrap_or_default();
        let (whole, decimals) = plain.split_once('.').unwrap_or((&plain, ""));
        let millionths = format!("{whole}{decimals:0<6}").parse::<u128>().ok();
        (millionths.filter(|_| number.is_some() && decimals.len() <= 6))
            .map(|millionths| Self(millionths * Self::MILLIONTH))
            .ok_or_else(|| format!("`{text}` is not an amount such as 0.25, with no currency sign and at most 6 decimals"))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = format!("{}.{:012}", self.0 / Self::UNIT, self.0 % Self::UNIT);
        f.write_str(exact.trim_end_matches('0').trim_end_matches('.'))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{input: 0.20, output: 0.60}`")]
pub struct Price {
    /// Of prompt tokens.
    #[serde(default)]
    pub input: Amount,
    /// Of prompt tokens that came from the prefix cache; `input` if omitted.
    pub cached_input: Option<Amount>,
    /// Of generated tokens.
    #[serde(default)]
    pub output: Amount,
}

impl Price {
    /// `input` includes the `cached` tokens.
    pub fn cost(&self, input: u64, cached: u64, output: u64) -> Amount {
        let cached = cached.min(input);
        let cached_price = self.cached_input.unwrap_or(self.input);
        let parts = [(self.input, input - cached), (cached_price, cached), (self.output, output)];
        Amount(parts.map(|(price, tokens)| price.0 / 1_000_000 * u128::from(tokens)).iter().sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_are_exact_and_amounts_print_as_written() {
        let amount = |text: &str| text.parse::<Amount>();
        for text in ["0", "20", "100", "0.1", "0.000001", "123456.654321"] {
            assert_eq!(amount(text).unwrap().to_string(), text);
        }
        assert_eq!(amount("1e-6"), amount("0.000001"));
        assert!(["-1", "$2", "0.0000001", "NaN", "1,5", ""].iter().all(|it| amount(it).is_err()));
        let [input, cached, output] = ["0.1", "0.02", "0.2"].map(|text| amount(text).unwrap());
        let price = Price { input, cached_input: Some(cached), output };
        assert_eq!(price.cost(1_000_001, 1, 1_000_000).to_string(), "0.30000002");
    }
}
