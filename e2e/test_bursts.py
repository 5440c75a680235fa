"""A script that works against the bare engine works through a gateway with no configuration."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

import openai

from conftest import free_port, running, wait_for

CALLS = 40


@contextmanager
def serving(binary, *arguments):
    address = f"127.0.0.1:{free_port()}"
    with running([binary, *arguments, "--listen", address], stdout=subprocess.DEVNULL):
        wait_for(arguments[0], lambda: b"smol" in urlopen(f"http://{address}/v1/models").read())
        yield f"http://{address}"


def burst(url, max_tokens):
    """Makes all calls at once, with no retries to hide a refusal. Returns their finish reasons."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def call(number):
        messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
        reply = client.chat.completions.create(
            model="smol", messages=messages, max_tokens=max_tokens
        )
        return reply.choices[0].finish_reason

    with ThreadPoolExecutor(CALLS) as pool:
        return list(pool.map(call, range(CALLS)))


def test_a_burst_on_a_two_slot_mock_loses_nothing(binary):
    flags = ["--model", "smol", "--max-num-seqs", "2", "--step-ms", "10"]
    with (
        serving(binary, "mock", *flags) as mock,
        serving(binary, "serve", "--backend", mock) as gateway,
    ):
        assert burst(gateway, 60) == ["length"] * CALLS


def test_a_burst_on_a_real_model_loses_nothing(binary, engine):
    with serving(binary, "serve", "--backend", engine) as gateway:
        assert set(burst(gateway, 4)) <= {"length", "stop"}
