"""The official clients, through the gateway, to a real model."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from conftest import free_port, running, wait_for

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
QUESTION = {"model": "smol", "messages": MESSAGES, "max_tokens": 12}


def charged(line):
    return line["prompt_tokens"], line["output_tokens"]


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_openai_is_answered_and_charged_the_servers_usage(start_gateway):
    gateway = start_gateway({"app": {}})
    client = gateway.openai("app")
    ask = {**QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**ask)
    plain = list(client.chat.completions.create(**ask, stream=True))
    counted = list(
        client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    )
    assert "Paris" in whole.choices[0].message.content
    assert "Paris" in text_of(plain)
    assert all(chunk.choices for chunk in plain)

    usages = [whole.usage, counted[-1].usage, counted[-1].usage]
    expected = [(usage.prompt_tokens, usage.completion_tokens) for usage in usages]
    assert [charged(line) for line in gateway.lines(3)] == expected
    assert [model.id for model in client.models.list()] == ["smol"]


def test_completions_and_responses_are_charged_the_servers_usage(start_gateway):
    gateway = start_gateway({"app": {}})
    client = gateway.openai("app")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.completions.create(model="smol", prompt="Once", max_tokens=5, **options)
    *_, event = client.responses.create(model="smol", input="Hi", max_output_tokens=16, stream=True)
    assert [charged(line) for line in gateway.lines(2)] == [
        (last.usage.prompt_tokens, last.usage.completion_tokens),
        (event.response.usage.input_tokens, event.response.usage.output_tokens),
    ]


def test_anthropic_works_on_messages(start_gateway):
    gateway = start_gateway({"app": {}})
    client = gateway.anthropic("app")
    whole = client.messages.create(**QUESTION)
    with client.messages.stream(**QUESTION) as stream:
        streamed = stream.get_final_message()
    for message, line in zip([whole, streamed], gateway.lines(2), strict=True):
        usage = message.usage
        assert message.content[0].text
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        assert charged(line) == (usage.input_tokens + cached, usage.output_tokens)
    with pytest.raises(anthropic.AuthenticationError):
        gateway.anthropic("wrong").messages.create(**QUESTION)


def test_the_client_sleeps_on_our_429_and_its_retry_succeeds(start_gateway):
    limits = {"requests_per_minute": 10, "burst_requests": 1}
    gateway = start_gateway({"app": {"limits": limits}})
    client = gateway.openai("app", max_retries=1)
    client.chat.completions.create(**{**QUESTION, "max_tokens": 1})
    began = time.monotonic()
    client.chat.completions.create(**QUESTION)
    lines = gateway.lines(3)
    assert [line["outcome"] for line in lines] == ["ok", "rate_limit_requests", "ok"]
    assert time.monotonic() - began >= lines[1]["retry_after_ms"] / 1000


def test_a_batch_flood_does_not_keep_an_interactive_key_out(start_gateway):
    tenants = {"bulk": {"class": "batch"}, "chat": {"class": "interactive"}}
    classes = [{"name": name, "queue_timeout": "5m"} for name in ("interactive", "batch")]
    gateway = start_gateway(tenants, {"max_concurrency_per_backend": 2}, classes=classes)
    bulk = gateway.openai("bulk", max_retries=0)
    with ThreadPoolExecutor(24) as threads:
        flood = [threads.submit(bulk.chat.completions.create, **QUESTION) for _ in range(24)]
        before = len(gateway.lines(2))
        gateway.openai("chat", max_retries=0).chat.completions.create(**QUESTION)
    assert all(reply.result().choices for reply in flood)
    order = [line["tenant"] for line in gateway.lines(25)]
    assert order.index("chat") <= before + 6 < 20


def test_overload_with_no_cap_keeps_admitted_requests_within_their_objectives(
    start_gateway, binary, engine
):
    """The objectives and the load are set from this machine's own speed, measured first."""

    def load(url, *flags):
        command = [binary, "load", "--url", url, "--generate", "tiny", "--json", "-", *flags]
        return json.loads(subprocess.check_output(command))["runs"][0]

    alone = load(engine, "--speedup", "0.25", "--duration", "10s")
    ttft, gap = alone["ttft"][0], alone["inter_token"][0]
    objectives = {"ttft": f"{round(6000 * ttft + 20000 * gap)}ms"}
    objectives["inter_token"] = f"{round(5000 * gap)}ms"
    gateway = start_gateway({}, {"objectives": objectives}, anonymous=True)
    run = load(
        gateway.url,
        *["--rate", str(10 / (ttft + 20 * gap)), "--duration", "45s", "--warm-up", "15s"],
        *["--ttft", objectives["ttft"], "--inter-token", objectives["inter_token"]],
    )
    print(objectives, {name: run[name] for name in ("requests", "admitted", "met_objectives")})
    assert 0 < run["admitted"] < 0.7 * run["requests"]
    assert run["met_objectives"] >= 0.8 * run["admitted"]
    assert not run["failed"]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_the_sdks_raise_when_a_backend_dies_in_mid_stream(start_gateway, binary, api):
    address = f"127.0.0.1:{free_port()}"
    with running([binary, "mock", "--listen", address, "--model", "smol"]) as mock:
        gateway = start_gateway({"app": {}}, {"backends": [f"http://{address}"]})
        client, long = gateway.openai("app"), {**QUESTION, "max_tokens": 5000, "stream": True}
        wait_for("the mock", lambda: client.models.list().data)
        stream = {
            "chat": lambda: client.chat.completions.create(**long),
            "responses": lambda: client.responses.create(
                model="smol", input="Hi", max_output_tokens=5000, stream=True
            ),
            "messages": lambda: gateway.anthropic("app").messages.create(**long),
        }[api]()
        with pytest.raises((openai.APIError, anthropic.APIError), match="broke off"):
            for _ in stream:
                mock.kill()
