//! Answers cut anywhere, in every API, must reach the client as if they had not been.

use bytes::Bytes;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::event::text_of;
use super::*;
use crate::reply::{data_of, events};
use crate::{Api, EventMeter, Usage, inspect};

const VLLM: &str = include_str!("../../fixtures/vllm-chat-stream.sse");
const LLAMA: &str = include_str!("../../fixtures/llama-cpp-chat-stream.sse");
const PROMPT_TOKENS: u64 = 37;
const WORDS: [&str; 9] = ["Dear", " \"sir\"", ",", "\n\n", "é", " is", " ", " 😀\\", " end"];

fn request(api: Api, limit: usize, more: Value) -> String {
    let mut body = match api {
        Api::GenerateStream => json!({"inputs": "Hi", "parameters": {"max_new_tokens": limit}}),
        Api::Completions => json!({"prompt": "Hi", "max_tokens": limit}),
        Api::Responses => json!({"input": "Hi", "max_output_tokens": limit, "store": false}),
        _ => json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": limit}),
    };
    body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    body.to_string()
}

fn continuation(api: Api, body: &str) -> Option<Continuation> {
    Continuation::of(&inspect(api, body.as_bytes()).unwrap())
}

fn parsed(stream: &[u8]) -> Vec<Value> {
    let data = events(stream).map(|event| data_of(event).unwrap().1);
    data.map(|data| serde_json::from_slice(data).unwrap_or("[DONE]".into())).collect()
}

fn framed(events: &[Value]) -> Vec<String> {
    let frame = |event: &Value| match (event.as_str(), event["type"].as_str()) {
        (Some(done), _) => format!("data: {done}\n\n"),
        (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
        _ => format!("data: {event}\n\n"),
    };
    events.iter().map(frame).collect()
}

/// What an engine streams on leg number `leg`, with `kept` tokens of prefix, up to the request's limit.
fn written(api: Api, leg: usize, kept: usize, words: &[&str]) -> Vec<Value> {
    let (prompt, output, text) = (PROMPT_TOKENS + kept as u64, words.len() as u64, words.concat());
    let (id, item_id) = (format!("id{leg}"), format!("item{leg}"));
    let all = |opening: Vec<Value>, word: &dyn Fn(&str) -> Value, closing: Vec<Value>| {
        opening
            .into_iter()
            .chain(words.iter().map(|text| word(text)))
            .chain(closing)
            .collect::<Vec<_>>()
    };
    let chunk = |choice: Value| json!({"id": id, "created": leg, "choices": [choice]});
    let usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output});
    let usage = json!({"id": id, "created": leg, "choices": [], "usage": usage});
    match api {
        Api::Chat => all(
            vec![chunk(json!({"index": 0, "delta": {"role": "assistant", "content": ""}}))],
            &|word| chunk(json!({"index": 0, "delta": {"content": word}, "finish_reason": null})),
            vec![
                chunk(json!({"index": 0, "delta": {}, "finish_reason": "length"})),
                usage,
                "[DONE]".into(),
            ],
        ),
        Api::Completions => all(
            vec![],
            &|word| chunk(json!({"index": 0, "text": word, "finish_reason": null})),
            vec![
                chunk(json!({"index": 0, "text": "", "finish_reason": "length"})),
                usage,
                "[DONE]".into(),
            ],
        ),
        Api::Messages => all(
            vec![
                json!({"type": "message_start", "message": {"id": id, "content": [], "usage": {"input_tokens": prompt}}}),
                json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
            ],
            &|word| json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}),
            vec![
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": null}, "usage": {"output_tokens": output}}),
                json!({"type": "message_stop"}),
            ],
        ),
        Api::Responses => {
            let item = json!({"id": item_id, "type": "message", "content": [{"type": "output_text", "text": text}]});
            let usage = json!({"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output});
            let mut events = all(
                vec![
                    json!({"type": "response.created", "response": {"id": id, "created_at": leg}}),
                    json!({"type": "response.output_item.added", "item": {"id": item_id, "type": "message"}}),
                ],
                &|word| json!({"type": "response.output_text.delta", "item_id": item_id, "delta": word}),
                vec![
                    json!({"type": "response.output_text.done", "item_id": item_id, "text": text}),
                    json!({"type": "response.output_item.done", "item": item}),
                    json!({"type": "response.incomplete", "response": {"id": id, "created_at": leg, "output": [item], "usage": usage}}),
                ],
            );
            events
                .iter_mut()
                .enumerate()
                .for_each(|(at, event)| event["sequence_number"] = at.into());
            events
        }
        _ => {
            let mut events = all(
                vec![],
                &|word| json!({"token": {"text": word}, "generated_text": null}),
                vec![],
            );
            events.iter_mut().enumerate().for_each(|(at, event)| event["index"] = (at + 1).into());
            let last = events.last_mut().unwrap();
            last["generated_text"] = text.into();
            last["details"] = json!({"finish_reason": "length", "generated_tokens": output, "input_length": prompt});
            events
        }
    }
}

/// The same, made from a real engine's chat stream.
fn recorded(capture: &str, leg: usize, kept: usize, words: &[&str]) -> Vec<Value> {
    let mut skipped = text_count(capture) - words.len();
    let mut events = parsed(capture.as_bytes());
    events.retain(|event| {
        let is_skipped = skipped > 0 && !text_of(Api::Chat, event).is_empty();
        skipped -= usize::from(is_skipped);
        !is_skipped
    });
    for event in events.iter_mut().filter(|event| event.is_object() && leg > 0) {
        (event["id"], event["created"]) = (format!("id{leg}").into(), leg.into());
        if let Some(usage) = event.get_mut("usage") {
            usage["prompt_tokens"] = (PROMPT_TOKENS + kept as u64).into();
            usage["completion_tokens"] = words.len().into();
        }
    }
    events
}

fn texts(api: Api, events: &[Value]) -> Vec<String> {
    events
        .iter()
        .map(|event| text_of(api, event).to_owned())
        .filter(|text| !text.is_empty())
        .collect()
}

fn text_count(capture: &str) -> usize {
    texts(Api::Chat, &parsed(capture.as_bytes())).len()
}

/// From the leg's number, the tokens kept and the words left, to the leg's events.
type Engine<'a> = dyn Fn(usize, usize, &[&str]) -> Vec<Value> + 'a;

/// Runs an answer whose legs break after these numbers of events and so many bytes more, in pieces of
/// `piece` bytes. The engine writes `words` on from wherever its prompt ends. Returns what the client got.
fn spliced(
    api: Api,
    words: &[&str],
    engine: &Engine,
    cuts: &[(usize, usize)],
    piece: usize,
) -> Vec<u8> {
    let body = request(api, words.len(), json!({}));
    let (mut splicer, mut client) = (Splicer::new(api), Vec::new());
    let (mut kept, mut left, mut first_leg) = (0, words, 0);
    for leg in 0.. {
        let events = framed(&engine(leg - first_leg, kept, left));
        let stream = events.concat().into_bytes();
        let cut = cuts.get(leg).map_or(stream.len(), |&(whole, more)| {
            let whole = whole % events.len();
            events[..whole].concat().len() + more % (events[whole].len() - 2)
        });
        for bytes in stream[..cut].chunks(piece) {
            client.extend(splicer.feed(Bytes::copy_from_slice(bytes)));
        }
        assert_eq!(splicer.broken(), None);
        match splicer.delivered() {
            Delivered::Other => break,
            Delivered::Nothing => (splicer, first_leg) = (Splicer::new(api), leg + 1),
            Delivered::Text => {
                let prefix = splicer.prefix();
                kept = (0..).find(|&count| words[..count].concat() == prefix).unwrap();
                let next = splicer.next_leg(
                    &continuation(api, &body).unwrap(),
                    body.as_bytes(),
                    kept as u64,
                );
                let next = next.unwrap();
                let limit = inspect(api, &next).unwrap().size.output_limit;
                assert_eq!(limit, Some((words.len() - kept).max(1) as u64));
                assert!(String::from_utf8_lossy(&next).contains(&json!(prefix).to_string()[1..]));
                left = if kept < words.len() { &words[kept..] } else { &[" more"] };
            }
        }
    }
    client
}

/// Compares all but how the text is divided between events.
fn assert_same(api: Api, joined: &[u8], uncut: &[Value]) {
    let without_text = |events: &[Value]| {
        let mut events = events.to_vec();
        events.retain(|event| event::role_of(api, event) != event::Role::Text);
        for event in &mut events {
            event.get_mut("created").map(Value::take);
            event.pointer_mut(event::text_pointer(api)).map(Value::take);
            event
                .as_object_mut()
                .map(|fields| fields.remove("sequence_number").or(fields.remove("index")));
        }
        events
    };
    let got = parsed(joined);
    assert_eq!(texts(api, &got).concat(), texts(api, uncut).concat());
    assert_eq!(without_text(&got), without_text(uncut));
    for (at, event) in got.iter().enumerate() {
        assert!(event["id"].is_null() || event["id"] == uncut[0]["id"]);
        // A recording's own times differ by a second or so, and a later leg's are the leg's number.
        let created =
            |event: &Value| event["created"].as_u64().map(|time| time / 100 + u64::from(time == 0));
        assert!(event["created"].is_null() || created(event) == created(&uncut[0]));
        assert!(event["item_id"].is_null() || event["item_id"] == "item0");
        assert!(event["sequence_number"].is_null() || event["sequence_number"] == at);
        assert!(api != Api::GenerateStream || event["index"] == at + 1);
    }
    let usage = |stream: Vec<u8>| {
        let mut meter = EventMeter::new(api, false);
        meter.feed(stream.into());
        meter
            .usage()
            .filter(|_| meter.is_complete)
            .map(|Usage { prompt, output, .. }| (prompt, output))
    };
    assert_eq!(usage(joined.to_vec()), Some((PROMPT_TOKENS, texts(api, uncut).len() as u64)));
}

const APIS: [Api; 5] =
    [Api::Chat, Api::Completions, Api::Messages, Api::Responses, Api::GenerateStream];

fn check_everything(cuts: &[(usize, usize)], piece: usize) {
    for capture in [VLLM, LLAMA] {
        let uncut = parsed(capture.as_bytes());
        let words = texts(Api::Chat, &uncut);
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let engine = |leg, kept, words: &[&str]| recorded(capture, leg, kept, words);
        assert_same(Api::Chat, &spliced(Api::Chat, &words, &engine, cuts, piece), &uncut);
    }
    for api in APIS {
        let engine = |leg, kept, words: &[&str]| written(api, leg, kept, words);
        assert_same(api, &spliced(api, &WORDS, &engine, cuts, piece), &written(api, 0, 0, &WORDS));
    }
}

#[test]
fn every_stream_cut_at_every_event_arrives_whole() {
    for event in 0..20 {
        check_everything(&[(event, 0)], usize::MAX);
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn streams_cut_many_times_at_any_byte_arrive_whole(
        cuts in prop::collection::vec((0..20usize, 0..300usize), 0..5),
        piece in 20..600usize,
    ) {
        check_everything(&cuts, piece);
    }
}

#[test]
fn a_stream_that_is_not_cut_passes_byte_for_byte() {
    for capture in [VLLM.to_owned(), LLAMA.replace('\n', "\r\n"), VLLM.trim_end().to_owned()] {
        let mut splicer = Splicer::new(Api::Chat);
        let mut passed: Vec<_> = capture
            .as_bytes()
            .chunks(50)
            .map(|piece| splicer.feed(piece.to_vec().into()))
            .collect();
        passed.push(splicer.flush());
        assert_eq!(passed.concat(), capture.as_bytes());
    }
}

/// A splicer that has delivered `words` of a chat request with these further fields, and begun a second leg.
fn second_leg(words: &[&str], more: Value) -> (Splicer, impl Fn(&mut Splicer) -> Value) {
    let (mut splicer, body) = (Splicer::new(Api::Chat), request(Api::Chat, 100, more));
    splicer.feed(framed(&written(Api::Chat, 0, 0, words))[..=words.len()].concat().into());
    let kept = words.len() as u64;
    let next = move |splicer: &mut Splicer| {
        let request = continuation(Api::Chat, &body).unwrap();
        serde_json::from_slice(&splicer.next_leg(&request, body.as_bytes(), kept).unwrap()).unwrap()
    };
    next(&mut splicer);
    (splicer, next)
}

fn feed(splicer: &mut Splicer, events: &[Value]) -> Vec<Value> {
    parsed(&splicer.feed(framed(events).concat().into()))
}

#[test]
fn an_engine_that_starts_again_is_never_spliced_in() {
    let words = ["The", " capital of France", " is Paris,", " a city known for", " its"];
    for kept in 1..=words.len() {
        let (mut splicer, _) = second_leg(&words[..kept], json!({}));
        assert!(feed(&mut splicer, &written(Api::Chat, 1, kept, &words)).is_empty());
        assert_eq!(splicer.broken(), Some(&Break::StartedAgain));
    }

    let (mut splicer, _) = second_leg(&words, json!({}));
    let thinks = json!({"id": "b", "choices": [{"delta": {"reasoning": "Hm"}}]});
    assert!(feed(&mut splicer, &[thinks]).is_empty());
    assert_eq!(splicer.broken(), Some(&Break::StartedAgain));

    let (mut splicer, _) = second_leg(&words, json!({}));
    let alike = feed(&mut splicer, &written(Api::Chat, 1, 5, &[" The", " city"]));
    assert_eq!(texts(Api::Chat, &alike), [" The", " city"]);
}

#[test]
fn a_stop_string_across_the_seam_ends_the_answer() {
    let (mut splicer, next) = second_leg(&["a", " EN"], json!({"stop": ["END!"]}));
    assert!(feed(&mut splicer, &written(Api::Chat, 1, 2, &["D", "! more"])).is_empty());
    assert_eq!(splicer.broken(), Some(&Break::Stopped));
    assert_eq!(next(&mut splicer)["max_tokens"], 1);
    let closing = feed(&mut splicer, &written(Api::Chat, 2, 2, &["D"]));
    assert_eq!((closing.len(), &closing[0]["choices"][0]["finish_reason"]), (3, &json!("stop")));
    assert_eq!(
        closing[1]["usage"],
        json!({"prompt_tokens": 37, "completion_tokens": 2, "total_tokens": 39})
    );

    let (mut splicer, _) = second_leg(&["a", " EN"], json!({"stop": "END!"}));
    assert_eq!(
        texts(Api::Chat, &feed(&mut splicer, &written(Api::Chat, 1, 2, &["D", "S"]))),
        ["D", "S"]
    );
}

#[test]
fn an_abort_or_an_engine_s_error_breaks_the_leg_and_is_not_passed_on() {
    let abort =
        json!({"id": "a", "choices": [{"delta": {"content": "x"}, "finish_reason": "abort"}]});
    let died = json!({"error": {"message": "engine died", "code": 500}});
    for (event, expected) in
        [(abort, Break::Aborted), (died, Break::Failed(Some("engine died".into())))]
    {
        let (mut splicer, opening) =
            (Splicer::new(Api::Chat), &written(Api::Chat, 0, 0, &WORDS)[..2]);
        assert_eq!(feed(&mut splicer, &[opening, &[event, "[DONE]".into()]].concat()), opening);
        assert_eq!((splicer.broken(), splicer.prefix()), (Some(&expected), "Dear".to_owned()));
    }
}

#[test]
fn tool_calls_reasoning_and_second_choices_cannot_be_continued_once_delivered() {
    let deltas = [json!({"tool_calls": [{"index": 0}]}), json!({"reasoning_content": "Hm"})];
    let choices = deltas.map(|delta| json!({"delta": delta}));
    for choice in choices.into_iter().chain([json!({"index": 1, "delta": {"content": "b"}})]) {
        let (mut splicer, text) = (Splicer::new(Api::Chat), &written(Api::Chat, 0, 0, &WORDS)[..2]);
        let events = [text, &[json!({"id": "a", "choices": [choice]})], &text[1..]].concat();
        assert_eq!((feed(&mut splicer, &events), splicer.delivered()), (events, Delivered::Other));
    }
}

#[test]
fn only_requests_that_would_go_on_faithfully_are_continued() {
    let own = |content: Value| json!([{"role": "user", "content": "Hi"}, {"content": content, "role": "assistant"}]);
    let cases = [
        (
            Api::Chat,
            json!({"response_format": {"type": "text"}, "echo": false, "tools": [{}]}),
            Some(true),
        ),
        (
            Api::Chat,
            json!({"messages": own("So".into()), "continue_final_message": true}),
            Some(true),
        ),
        (Api::Chat, json!({"frequency_penalty": 0.5}), Some(false)),
        (Api::Responses, json!({"store": null}), Some(false)),
        (Api::Chat, json!({"messages": own("So".into())}), None),
        (Api::Chat, json!({"messages": own(json!([])), "continue_final_message": true}), None),
        (Api::Chat, json!({"messages": []}), None),
        (Api::Chat, json!({"n": 2}), None),
        (Api::Chat, json!({"response_format": {"type": "json_object"}}), None),
        (Api::Chat, json!({"tools": [{}], "tool_choice": "required"}), None),
        (Api::Chat, json!({"include_reasoning": false}), None),
        (Api::Completions, json!({"max_tokens": null}), None),
        (Api::Completions, json!({"prompt": [1, 2]}), None),
        (Api::Completions, json!({"echo": true}), None),
        (Api::Messages, json!({"tools": [{}]}), None),
        (Api::Responses, json!({"text": {"format": {"type": "json_schema"}}}), None),
        (Api::GenerateStream, json!({"parameters": {"max_new_tokens": 9, "grammar": {}}}), None),
    ];
    for (api, more, is_exact) in cases {
        let body = request(api, 9, more);
        assert_eq!(continuation(api, &body).map(|found| found.is_exact), is_exact, "{body}");
    }
}

#[test]
fn a_leg_lowers_every_limit_extends_the_client_s_own_prefill_and_keeps_the_rest_as_written() {
    let body = r#"{"tools":[{"b":1,"a":2}],"messages":[{"role":"assistant","content":"So"}],
        "continue_final_message":true,"max_tokens":50,"max_completion_tokens":30,"min_tokens":12}"#;
    let leg =
        continuation(Api::Chat, body).unwrap().leg(body.as_bytes(), " \"it\"", 10, None).unwrap();
    let expected = r#"{"tools":[{"b":1,"a":2}],"messages":[{"role":"assistant","content":"So \"it\""}],"continue_final_message":true,"add_generation_prompt":false,"max_tokens":40,"max_completion_tokens":20,"min_tokens":2}"#;
    assert_eq!(leg.body, expected);
}

#[test]
fn a_stream_is_assembled_into_its_api_s_whole_reply() {
    let whole = |api, events: &[Value]| {
        let mut assembler = Assembler::new(api);
        assembler.feed(framed(events).concat().as_bytes());
        assembler.finish().map(|body| serde_json::from_slice::<Value>(&body).unwrap())
    };
    let places = [
        ("/choices/0/message/content", "/usage/completion_tokens"),
        ("/choices/0/text", "/usage/completion_tokens"),
        ("/content/0/text", "/usage/output_tokens"),
        ("/output/0/content/0/text", "/usage/output_tokens"),
    ];
    for (api, (text, tokens)) in APIS.into_iter().zip(places) {
        let reply = whole(api, &written(api, 0, 0, &WORDS)).unwrap();
        assert_eq!(
            [reply.pointer(text), reply.pointer(tokens)],
            [Some(&json!(WORDS.concat())), Some(&json!(9))]
        );
        assert_eq!(reply["id"], "id0");
    }
    let generated = whole(Api::GenerateStream, &written(Api::GenerateStream, 0, 0, &WORDS));
    assert_eq!(generated, Ok(json!({"generated_text": WORDS.concat()})));

    let reply = whole(Api::Chat, &parsed(LLAMA.as_bytes())).unwrap();
    let content = "The capital of France is Paris. It is a city known for its historical landmarks";
    let choice = json!({"finish_reason": "length", "index": 0, "message": {"role": "assistant", "content": content}});
    assert_eq!(
        (&reply["choices"], &reply["object"]),
        (&json!([choice]), &json!("chat.completion"))
    );
    assert_eq!(whole(Api::Chat, &[json!({"error": {"code": 400}})]).unwrap_err().0, Some(400));
}

#[test]
fn embeddings_in_parts_come_back_in_order_with_their_usage_summed() {
    let inputs: Vec<String> = (0..50).map(|number| format!("{number:1000}")).collect();
    let body = json!({"model": "m", "input": inputs}).to_string();
    let of = |body: &str| EmbeddingParts::of(&body.to_owned().into());
    let mut parts = of(&body).unwrap();
    assert_eq!((parts.count(), parts.push(br#"{"data":[]}"#)), (7, None));
    while let Some(request) = parts.next_request() {
        let request: Value = serde_json::from_slice(&request.concat()).unwrap();
        let inputs = request["input"].as_array().unwrap().iter().enumerate();
        let data: Vec<_> =
            inputs.map(|(index, input)| json!({"index": index, "embedding": input})).collect();
        let reply = json!({"model": request["model"], "usage": {"prompt_tokens": data.len()}, "data": data});
        parts.push(reply.to_string().as_bytes()).unwrap();
    }
    let data: Vec<_> = inputs
        .iter()
        .enumerate()
        .map(|(index, input)| json!({"index": index, "embedding": input}))
        .collect();
    let expected =
        json!({"model": "m", "data": data, "usage": {"prompt_tokens": 50, "total_tokens": 50}});
    assert_eq!(serde_json::from_slice::<Value>(&parts.take_reply()).unwrap(), expected);
    assert!(of(&json!({"input": vec![7; 50_000]}).to_string()).is_none());
}

#[test]
fn the_probe_passes_only_an_engine_that_goes_on_from_its_prefix() {
    let stream = |words: &[&str]| Bytes::from(framed(&written(Api::Chat, 0, 0, words)).concat());
    let probe = PrefillProbe::new(Api::Chat, None, false);
    let challenges =
        probe.challenges("", stream(&["four,", " five,", " six,", " seven,"])).unwrap();
    let prefix = |request: &[u8]| {
        serde_json::from_slice::<Value>(request).unwrap()["messages"][1]["content"].take()
    };
    assert_eq!([0, 1].map(|at| prefix(&challenges[at].0)), ["four, five,", "four, five"]);
    let met = |answers: [&str; 2]| {
        [0, 1].map(|at| probe.is_met(&challenges[at].1, stream(&[answers[at]])))
    };
    assert_eq!(met([" six, seven", ", six, seven"]), [true, true]);
    assert_eq!(met(["four, five, six"; 2]), [false, false]);
    assert_eq!(met([" six, seven"; 2]), [true, false], "a new turn that counts on");
    assert_eq!(met(["six, seven", ", six, seven"]), [false, true], "an engine that trims");
    assert_eq!(probe.challenges("", stream(&[" word"; 10])), None);
}

#[test]
fn a_response_whose_last_leg_has_no_text_still_ends_with_the_whole_text() {
    let (mut splicer, body) =
        (Splicer::new(Api::Responses), request(Api::Responses, 100, json!({})));
    feed(&mut splicer, &written(Api::Responses, 0, 0, &WORDS)[..4]);
    splicer.next_leg(&continuation(Api::Responses, &body).unwrap(), body.as_bytes(), 2).unwrap();
    let last =
        feed(&mut splicer, &[json!({"type": "response.completed", "response": {"output": []}})]);
    let item = &last[0]["response"]["output"][0];
    assert_eq!(
        (&item["id"], &item["content"][0]["text"]),
        (&json!("item0"), &json!(WORDS[..2].concat()))
    );
}
