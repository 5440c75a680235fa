//! Kubernetes quantities, such as `1`, `"1000m"`, `"80Gi"` and `"1e3"`.
//!
//! `kube_quantity` 0.9 is not used because it rejects `1E`, `1Ei` and `1e30`, which are all valid.

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// The largest magnitude that Kubernetes documents. Capping to it keeps every sum finite.
const MAX: f64 = i64::MAX as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quantity(pub f64);

impl Quantity {
    fn parse(text: &str) -> Option<f64> {
        let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|name| *name == suffix);
        let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
        let exponent: i64 = match decimal.iter().position(|name| *name == suffix) {
            Some(index) => 3 * index as i64 - 9,
            None if binary.is_some() => 0,
            None => suffix.strip_prefix(['e', 'E'])?.parse().ok()?,
        };
        // The API server reads a number with no digits as 0.
        let is_blank = !text.is_empty() && ["", "+", "-", ".", "+.", "-."].contains(&number);
        let value = if is_blank { 0.0 } else { format!("{number}e{exponent}").parse().ok()? };
        Some(value * binary.map_or(1.0, |index| 1024f64.powi(index as i32 + 1)))
    }

    pub fn of(json: &Value) -> Option<f64> {
        let value = json.as_f64().or_else(|| Self::parse(json.as_str()?.trim()))?;
        Some(value.clamp(-MAX, MAX))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(input)?;
        let amount = Self::of(&value).map(Self);
        amount.ok_or_else(|| D::Error::custom(format!("{value} is not a quantity")))
    }
}

#[test]
fn the_whole_grammar_is_read_and_nothing_else() {
    let valid = "0=0 +2=2 -1.5=-1.5 .5=0.5 1.=1 007=7 .=0 Ki=0 3n=3e-9 3u=3e-6 1000m=1 1k=1e3 \
        1M=1e6 1G=1e9 1T=1e12 1P=1e15 1.5E=1.5e18 1Ki=1024 0.5Mi=524288 1Gi=1073741824 \
        1Ti=1099511627776 1Pi=1125899906842624 1Ei=1152921504606846976 1e3=1e3 1E3=1e3 1E+3=1e3 \
        8e-3=0.008 1e30=inf 99Ei=inf 1e2000000000=inf -1e400=-inf 0e400=0 1e-400=0";
    for (text, expected) in valid.split(' ').filter_map(|pair| pair.split_once('=')) {
        let expected = expected.parse::<f64>().unwrap().clamp(-MAX, MAX);
        assert_eq!(Quantity::of(&text.into()), Some(expected), "{text}");
    }
    for text in ["", "1K", "1GB", "1 Gi", "1e", "1e1.5", "1e3Ki", "--1", "1.2.3", "NaN", "inf", "é"]
    {
        assert_eq!(Quantity::of(&text.into()), None, "{text}");
    }
}
