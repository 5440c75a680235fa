//! Token counts, under the field names of each API.

use serde::{Deserialize, Deserializer};

/// Token counts as a backend reported them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt: u64,
    pub output: u64,
    pub cached: Option<u64>,
}

/// An OpenAI or Anthropic `usage`, or TGI's `details`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct TokenCounts {
    #[serde(alias = "input_length")]
    prompt_tokens: Option<u32>,
    input_tokens: Option<u32>,
    #[serde(alias = "generated_tokens")]
    completion_tokens: Option<u32>,
    output_tokens: Option<u32>,
    total_tokens: Option<u32>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Cached>,
    /// Anthropic's; not part of its `input_tokens`.
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    /// In Cohere's `meta`.
    billed_units: Option<BilledUnits>,
    /// The tokens of the sequences that TGI made and did not choose.
    #[serde(default, deserialize_with = "generated_in_all")]
    best_of_sequences: u32,
}

fn generated_in_all<'de, D: Deserializer<'de>>(list: D) -> Result<u32, D::Error> {
    let sequences = Option::<Vec<TokenCounts>>::deserialize(list)?.into_iter().flatten();
    Ok(sequences.filter_map(|it| it.completion_tokens).fold(0, u32::saturating_add))
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct BilledUnits {
    input_tokens: Option<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Cached {
    cached_tokens: Option<u32>,
}

impl TokenCounts {
    /// Whether a field of this name holds token counts.
    pub fn is_field(key: &[u8]) -> bool {
        matches!(key, b"usage" | b"details" | b"meta")
    }

    pub fn parse(object: &[u8]) -> Option<Self> {
        let counts: Self = serde_json::from_slice(object).ok()?;
        let billed = counts.billed_units.and_then(|units| units.input_tokens);
        Some(Self { input_tokens: counts.input_tokens.or(billed), ..counts })
    }

    /// From the headers of TGI, of TEI, or of vLLM's binary embeddings.
    pub fn from_headers<'a>(header: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        #[derive(Deserialize)]
        struct Metadata {
            usage: TokenCounts,
        }
        let count = |name| str::from_utf8(header(name)?).ok()?.parse().ok();
        let completion_tokens = count("x-generated-tokens");
        // TGI's prompt count alone is ignored, or the output would go uncharged.
        let prompt_tokens =
            completion_tokens.and(count("x-prompt-tokens")).or(count("x-compute-tokens"));
        let metadata =
            header("metadata").and_then(|text| serde_json::from_slice::<Metadata>(text).ok());
        Self { prompt_tokens, completion_tokens, ..Self::default() }
            .or(metadata.map(|it| it.usage).unwrap_or_default())
    }

    /// Fills the counts that these leave out from an earlier report. Reports are cumulative.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens.or(earlier.prompt_tokens),
            input_tokens: self.input_tokens.or(earlier.input_tokens),
            completion_tokens: self.completion_tokens.or(earlier.completion_tokens),
            output_tokens: self.output_tokens.or(earlier.output_tokens),
            total_tokens: self.total_tokens.or(earlier.total_tokens),
            prompt_tokens_details: self.prompt_tokens_details.or(earlier.prompt_tokens_details),
            cache_read_input_tokens: self
                .cache_read_input_tokens
                .or(earlier.cache_read_input_tokens),
            cache_creation_input_tokens: self
                .cache_creation_input_tokens
                .or(earlier.cache_creation_input_tokens),
            billed_units: None,
            best_of_sequences: self.best_of_sequences.max(earlier.best_of_sequences),
        }
    }

    pub fn usage(self) -> Option<Usage> {
        let wide = |count: Option<u32>| count.map(u64::from);
        let output = wide(self.completion_tokens.or(self.output_tokens));
        let extra = [self.cache_read_input_tokens, self.cache_creation_input_tokens];
        let prompt = wide(self.prompt_tokens)
            .or(wide(self.input_tokens)
                .map(|own| own + extra.into_iter().filter_map(wide).sum::<u64>()))
            .or(wide(self.total_tokens).map(|total| total.saturating_sub(output.unwrap_or(0))));
        let cached = self.prompt_tokens_details.and_then(|details| details.cached_tokens);
        prompt.or(output).map(|_| Usage {
            prompt: prompt.unwrap_or(0),
            output: output.unwrap_or(0) + u64::from(self.best_of_sequences),
            cached: wide(cached.or(self.cache_read_input_tokens)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_s_counts_are_read_and_impossible_ones_are_not() {
        let read = |object: &str| {
            let usage = TokenCounts::parse(object.as_bytes())?.usage()?;
            Some((usage.prompt, usage.output, usage.cached))
        };
        let responses =
            r#"{"input_tokens":9,"input_tokens_details":{"cached_tokens":4},"output_tokens":2}"#;
        assert_eq!(read(responses), Some((9, 2, Some(4))));
        let tgi = r#"{"input_length":9,"generated_tokens":2,"best_of_sequences":[{"generated_tokens":7}]}"#;
        assert_eq!(read(tgi), Some((9, 9, None)));
        let nulls = r#"{"total_tokens":9,"completion_tokens":null,"prompt_tokens_details":null}"#;
        assert_eq!(read(nulls), Some((9, 0, None)));
        for count in ["-1", "1.5", "\"2\"", "4294967296", "{}"] {
            assert_eq!(
                read(&format!(r#"{{"prompt_tokens":9,"completion_tokens":{count}}}"#)),
                None
            );
        }
    }
}
