//! Kubernetes quantities, such as `1`, `"1000m"` and `"80Gi"`.

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

const SUFFIXES: [(&str, f64); 11] = [
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", crate::GIB),
    ("Ti", crate::GIB * 1024.0),
    ("Pi", crate::GIB * 1_048_576.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quantity(pub f64);

impl Quantity {
    pub fn parse(text: &str) -> Option<Self> {
        let scaled =
            SUFFIXES.iter().find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, *scale)));
        let (number, scale) = scaled.unwrap_or((text, 1.0));
        number
            .parse::<f64>()
            .ok()
            .map(|number| number * scale)
            .filter(|amount| amount.is_finite())
            .map(Self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(input)?;
        let amount = value.as_f64().map(Self).or_else(|| Self::parse(value.as_str()?));
        amount.ok_or_else(|| D::Error::custom(format!("{value} is not a quantity")))
    }
}
