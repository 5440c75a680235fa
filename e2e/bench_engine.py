"""Figures on a real model, through the official client. `make bench-engine` prints them."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from test_bursts import burst, serving

TOPICS = ["rain", "a cat", "the sea", "trains", "bread", "a king", "Mars", "music", "a bee", "ice"]
TENANTS = {"jobs": {"class": "batch"}, "app": {"class": "interactive"}}


def ask(client, prompt, max_tokens):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(
        model="smol", messages=messages, max_tokens=max_tokens, temperature=0, stream=True
    )


def story(client, topic, max_tokens):
    return ask(client, f"Write a very long story about {topic}.", max_tokens)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def first_token_time(client, number):
    return timed(lambda: list(ask(client, f"What follows {number}?", 1)))


def test_bursts_beside_going_direct(binary, engine):
    flags = ["--model", "smol", "--max-num-seqs", "2", "--step-ms", "10"]
    with serving(binary, "mock", *flags) as mock:
        for name, url, tokens in [("mock", mock, 60), ("real", engine, 24)]:
            direct = timed(lambda url=url, tokens=tokens: burst(url, tokens))
            with serving(binary, "serve", "--backend", url) as gateway:
                through = timed(lambda url=gateway, tokens=tokens: burst(url, tokens))
            print(f"\nburst on the {name} engine: {through:.1f} s against {direct:.1f} s direct")


def test_first_token_with_both_slots_held_by_batch(start_gateway):
    gateway = start_gateway(TENANTS)
    jobs, app = gateway.openai("jobs"), gateway.openai("app", max_retries=0)
    unloaded = median(first_token_time(app, number) for number in range(5))
    loaded = []
    for number in range(5):
        with story(jobs, TOPICS[number], 400) as one, story(jobs, TOPICS[-number - 1], 400) as two:
            assert all(text_of(next(stream) for _ in range(5)) for stream in (one, two))
            loaded.append(first_token_time(app, 10 + number))
    print(f"\nfirst token: {unloaded:.2f} s unloaded, {sorted(round(t, 2) for t in loaded)} loaded")


def test_how_often_a_continued_answer_equals_the_uncut_one(start_gateway):
    gateway = start_gateway(TENANTS, pool={"max_concurrency_per_backend": 1})
    jobs, app = gateway.openai("jobs"), gateway.openai("app", max_retries=0)
    equal = 0
    with ThreadPoolExecutor() as pool:
        for number, topic in enumerate(TOPICS):
            uncut = text_of(story(app, topic, 60))
            stream = story(jobs, topic, 60)
            first = [next(stream) for _ in range(5 + 2 * number)]
            rest = pool.submit(list, stream)
            first_token_time(app, number)
            equal += text_of(first + rest.result()) == uncut
    cut = sum("preemptions" in line for line in gateway.lines(3 * len(TOPICS)))
    assert cut == len(TOPICS)
    print(f"\n{equal} of {cut} continued answers equal the uncut one")
