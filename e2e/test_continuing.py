"""Answers of a real model that are preempted or lose their server, through the official client."""

from concurrent.futures import ThreadPoolExecutor

from conftest import llama_server

TOKENS = 90
TOPICS = ["a lighthouse keeper", "a fox in winter"]


def story(topic):
    messages = [{"role": "user", "content": f"Write a very long story about {topic}."}]
    return {"model": "smol", "messages": messages, "max_tokens": TOKENS, "temperature": 0}


def open_stream(client, ask):
    return client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )


def whole_text(chunks, uncut):
    """Checks that the chunks are one answer, counted as the uncut one is, and returns its text."""
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    text = "".join(choice.delta.content or "" for choice in choices)
    assert len({chunk.id for chunk in chunks}) == 1
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert chunks[-1].usage.completion_tokens == TOKENS
    assert chunks[-1].usage.prompt_tokens == uncut.usage.prompt_tokens
    return text


def assert_goes_on(text, before_cut, uncut):
    """A few words past the seam are the uncut answer's. Later ones may differ, by rounding."""
    known = len(before_cut) + 8
    assert text[:known] == uncut.choices[0].message.content[:known]


def test_a_chat_takes_a_slot_from_batch_work_which_still_arrives_whole(start_gateway):
    gateway = start_gateway({"jobs": {"class": "batch"}, "app": {"class": "interactive"}})
    jobs, app = gateway.openai("jobs", max_retries=0), gateway.openai("app", max_retries=0)
    uncut = app.chat.completions.create(**{**story(TOPICS[0]), "max_tokens": 12})
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(jobs.chat.completions.create, **story(TOPICS[1]))
        stream = open_stream(jobs, story(TOPICS[0]))
        first = [next(stream) for _ in range(6)]
        rest = pool.submit(list, stream)
        ask = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        list(app.chat.completions.create(**ask, stream=True))
        assert not rest.done()
        assert not unstreamed.done()
        text = whole_text(first + rest.result(), uncut)
    assert_goes_on(text, "", uncut)
    assert unstreamed.result().usage.completion_tokens == TOKENS
    assert unstreamed.result().choices[0].finish_reason == "length"
    batch = [line for line in gateway.lines(4) if line["class"] == "batch"]
    assert sum(line.get("preemptions", 0) for line in batch) >= 1
    assert [line["output_tokens"] for line in batch] == [TOKENS, TOKENS]


def test_an_answer_outlives_the_server_that_began_it(start_gateway, engine):
    with llama_server() as (doomed, process):
        gateway = start_gateway({"app": {}}, pool={"backends": [doomed, engine]})
        client = gateway.openai("app", max_retries=0)
        stream = open_stream(client, story(TOPICS[0]))
        first = [next(stream) for _ in range(8)]
        process.kill()
        chunks = first + list(stream)
    uncut = client.chat.completions.create(**{**story(TOPICS[0]), "max_tokens": 20})
    before_cut = "".join(chunk.choices[0].delta.content or "" for chunk in first)
    assert_goes_on(whole_text(chunks, uncut), before_cut, uncut)
    line = gateway.lines(2)[0]
    assert (line["outcome"], line["continuations"], line["backend"]) == ("ok", 1, engine)
