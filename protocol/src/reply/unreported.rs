//! What a whole reply was charged for, where its `usage` is missing or leaves work out.

use serde_json::Value;

use super::Usage;
use crate::request::TOKENS_PER_SECOND;
use crate::{Api, Inspection};

/// Of English text, for output that no engine counts.
const BYTES_PER_TOKEN: u64 = 4;

/// The usage of a route that gives it in a shape of its own. A prompt of 0 stands for the estimate.
pub fn usage_of_route(api: Api, reply: &[u8]) -> Option<Usage> {
    let parsed = || serde_json::from_slice::<Value>(reply).unwrap_or_default();
    let (prompt, output) = match api {
        Api::Audio => {
            let parsed = parsed();
            let duration = &parsed["duration"];
            let seconds = (parsed["usage"]["seconds"].as_f64().or(duration.as_f64()))
                .or_else(|| duration.as_str()?.parse().ok());
            let text = parsed["text"].as_str().map_or(reply.len(), str::len) as u64;
            let tokens = (seconds.unwrap_or(0.0) * TOKENS_PER_SECOND).ceil() as u32;
            (tokens.into(), text.div_ceil(BYTES_PER_TOKEN))
        }
        Api::Tokenize => {
            let parsed = parsed();
            // TGI gives a list of tokens, and TEI a list of such lists.
            let tokens = parsed["tokens"].as_array().or(parsed.as_array())?;
            (tokens.iter().map(|token| token.as_array().map_or(1, Vec::len) as u64).sum(), 0)
        }
        _ => return None,
    };
    Some(Usage { prompt, output, cached: None })
}

/// What llama.cpp leaves out of the usage of a reply with several choices: it reports only the first.
pub struct Uncounted {
    /// The other prompts, and the text of the other choices that stopped by themselves. Each is a list of
    /// strings and token ids.
    pub prompts: Vec<Value>,
    pub texts: Vec<Value>,
    /// The output that is known without a tokenizer.
    pub output: u64,
}

impl Uncounted {
    /// `None` if the usage covers every choice. Only llama.cpp gives `timings`.
    pub fn of(request: &Inspection, reply: &[u8]) -> Option<Self> {
        let reply: Value = serde_json::from_slice(reply).ok()?;
        let others =
            reply["choices"].as_array().filter(|_| reply["timings"].is_object())?.get(1..)?;
        let mut uncounted = Self { prompts: Vec::new(), texts: Vec::new(), output: 0 };
        for choice in others {
            let message = &choice["message"];
            let calls = message["tool_calls"].as_array().into_iter().flatten();
            let texts =
                [&choice["text"], &message["content"], &message["reasoning_content"]].into_iter();
            let texts = texts
                .chain(calls.map(|call| &call["function"]["arguments"]))
                .filter(|it| it.is_string());
            let bytes: usize = texts.clone().filter_map(Value::as_str).map(str::len).sum();
            match request.size.output_limit {
                Some(limit) if choice["finish_reason"] == "length" && limit <= bytes as u64 => {
                    uncounted.output += limit
                }
                _ => {
                    uncounted.texts.extend(texts.cloned());
                    // The token that ended it.
                    uncounted.output += 1;
                }
            }
        }
        let prompt =
            request.fields.last("prompt").filter(|_| request.size.sequences > request.copies);
        let prompts: Vec<Value> =
            prompt.and_then(|it| serde_json::from_slice(it.raw).ok()).unwrap_or_default();
        // A list that mixes text and token ids is one prompt, which the number of choices shows.
        for prompt in
            prompts.into_iter().take((others.len() + 1) / request.copies.max(1) as usize).skip(1)
        {
            match prompt {
                Value::Array(mixed) => uncounted.prompts.extend(mixed),
                Value::Object(mut prompt) => {
                    uncounted.prompts.extend(prompt.remove("prompt_string"))
                }
                text => uncounted.prompts.push(text),
            }
        }
        Some(uncounted)
    }

    /// The tokens in `prompts` or `texts`, for when the backend will not say.
    pub fn estimate(list: &[Value]) -> u64 {
        list.iter()
            .map(|it| it.as_str().map_or(1, |text| (text.len() as u64).div_ceil(BYTES_PER_TOKEN)))
            .sum()
    }
}
