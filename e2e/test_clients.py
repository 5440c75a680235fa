"""Hugging Face's, JavaScript's and browsers' clients, and the requests of coding agents."""

import http.client
import json
import os
import queue
import shutil
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler

import huggingface_hub
import openai
import pytest
import requests
import text_generation

from conftest import RIGS, ROOT, free_port, running, wait_for
from stand_ins import BreakingResponses, Tgi, serving

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
BEARER = {"authorization": "Bearer app"}


def charged(line):
    return line["prompt_tokens"], line["output_tokens"]


def post(url, body, headers=BEARER):
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request).read().decode()


def events(stream):
    return [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]


def test_hugging_face_clients_generate_text_on_tgi(start_gateway):
    with serving(Tgi) as tgi:
        limits = {"limits": {"requests_per_minute": 1, "burst_requests": 5}}
        gateway = start_gateway({"app": limits}, pool={"backends": [tgi]})
        hub = huggingface_hub.InferenceClient(gateway.url, provider="hf-inference", api_key="app")
        assert hub.text_generation("Once", max_new_tokens=2) == "a b"
        assert list(hub.text_generation("Once", max_new_tokens=2, stream=True)) == ["a", " b"]
        old = text_generation.Client(gateway.url, headers=BEARER)
        assert old.generate("Once", max_new_tokens=2).generated_text == "a b"
        assert [it.token.text for it in old.generate_stream("Once")] == ["a", " b"]
        assert [charged(line) for line in gateway.lines(4)] == [(5, 2)] * 4
        assert hub.get_endpoint_info()["model_id"] == "org/m"
        assert hub.health_check()
        with pytest.raises(text_generation.errors.OverloadedError):
            old.generate("Once")


def test_hugging_face_clients_chat_under_their_placeholder_names(start_gateway):
    with serving(Tgi) as tgi:
        gateway = start_gateway({"app": {}}, pool={"backends": [tgi]})
        hub = huggingface_hub.InferenceClient(base_url=gateway.url, api_key="app")
        for chat in (hub.chat_completion, text_generation.Client(gateway.url, headers=BEARER).chat):
            assert chat(MESSAGES).choices[0].message.content == "I am org/m"
    assert [line["requested_model"] for line in gateway.lines(2)] == ["dummy", "tgi"]


@pytest.fixture
def js(tmp_path):
    """A folder with the scripts and the packages that they import."""
    folder = shutil.copytree(ROOT / "e2e/js", tmp_path / "js")
    (folder / "node_modules").symlink_to(RIGS / "js-clients/node_modules")
    return folder


def node(js, gateway, scenario):
    return json.loads(subprocess.check_output(["node", js / "node.mjs", gateway.url, scenario]))


def test_javascript_clients_are_answered_under_a_public_name(start_gateway, js):
    models = [{"name": "public", "targets": [{"model": "smol"}]}]
    seen = node(js, start_gateway({"app": {}}, models=models), "answers")
    assert seen["models"] == ["public"] * 3
    assert all("Paris" in text for text in [*seen["texts"], seen["vercel"]["text"]])
    assert seen["vercel"]["errors"] == []


def test_javascript_clients_hear_why_a_response_failed(start_gateway, js):
    with serving(BreakingResponses) as engine:
        pool = {"backends": [engine], "continue_streams": False}
        seen = node(js, start_gateway({"app": {}}, pool=pool), "failure")
    assert (seen["raised"], seen["vercel"]["text"]) == ("backend_error", "Half")
    errors = seen["vercel"]["errors"]
    assert errors and all("broke off" in it and "TypeValidation" not in it for it in errors)


def test_a_page_in_chromium_is_answered_and_can_read_a_refusal(start_gateway, js, tmp_path):
    (js / "index.html").write_text('<script type="module" src="page.mjs"></script>')
    posted = queue.Queue()

    class Site(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_error(404)

    def visit(url):
        flags = ["--headless", "--no-proxy-server", "--remote-debugging-port=0"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += [f"--user-data-dir={tmp_path / str(abs(hash(url)))}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        with running([shutil.which("chromium"), *flags, url], stderr=subprocess.DEVNULL):
            return posted.get(timeout=90)

    site = partial(Site, directory=js)
    with serving(site) as allowed, serving(site) as other:
        limits = {"limits": {"requests_per_minute": 1}}
        gateway = start_gateway({"app": limits}, http={"cors_origins": [allowed]})
        assert visit(f"{other}/?{gateway.url}") == {"error": {}}
        seen = visit(f"{allowed}/?{gateway.url}")
    assert "Paris" in seen["text"]
    assert seen["error"]["status"] == 429 and int(seen["error"]["retry"]) > 0
    assert seen["error"]["id"] == gateway.lines(2)[1]["request_id"]


def test_claude_code_s_documented_requests_are_served(start_gateway):
    models = [{"name": "claude-local", "aliases": ["claude-*"], "targets": [{"model": "smol"}]}]
    gateway = start_gateway({"app": {}}, models=models)
    headers = {
        "x-api-key": "app",
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "claude-code-20250219",
        "x-claude-code-session-id": "one",
    }
    listing = urllib.request.Request(f"{gateway.url}/v1/models?limit=1000", headers=headers)
    assert json.load(urllib.request.urlopen(listing))["data"][0]["id"] == "claude-local"
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1"},
        {"type": "text", "text": "Answer in one word.", "cache_control": {"type": "ephemeral"}},
    ]
    for model in ("claude-opus-4-5", "claude-haiku-4-5-20251001"):
        ask = {"model": model, "system": system, "messages": MESSAGES}
        count = json.loads(post(f"{gateway.url}/v1/messages/count_tokens?beta=true", ask, headers))
        ask |= {"max_tokens": 32000, "stream": True, "thinking": {"type": "adaptive"}}
        ask |= {"stop_sequences": [".", "\n"], "temperature": 0}
        start, *_, last = events(post(f"{gateway.url}/v1/messages?beta=true", ask, headers))
        assert (start["message"]["model"], last["type"]) == (model, "message_stop")
    *_, counting, answering = gateway.lines(5)
    assert (charged(counting), answering["prompt_tokens"]) == ((0, 0), count["input_tokens"])


def test_codex_s_documented_requests_are_served(start_gateway):
    gateway = start_gateway({"app": {}})
    offer = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    upgrade = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    offer.request("GET", "/v1/responses", headers={**BEARER, **upgrade})
    assert offer.getresponse().status == 426
    content = [{"type": "input_text", "text": "What is the capital of France? One word."}]
    ask = {
        "model": "smol",
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": content}],
        "tools": [{"type": "function", "name": "shell", "parameters": {"type": "object"}}],
        "tool_choice": "auto",
        "store": False,
        "stream": True,
        "prompt_cache_key": "one",
        # Codex sends no limit, and so small a model might not stop.
        "max_output_tokens": 16,
    }
    *_, last = events(post(f"{gateway.url}/v1/responses", ask, {**BEARER, "session_id": "one"}))
    assert last["type"] == "response.completed"
    assert gateway.lines(2)[1]["output_tokens"] == last["response"]["usage"]["output_tokens"]


def test_every_prompt_and_choice_is_charged_though_llama_cpp_reports_one(start_gateway, engine):
    gateway = start_gateway({"app": {}})
    prompts = ["Hi", "Count on: one, two, three, four, five, six, seven, eight,"]
    tokens = len(json.loads(post(f"{engine}/tokenize", {"content": prompts}))["tokens"])
    for stream in (False, True):
        ask = {"model": "smol", "max_tokens": 4, "ignore_eos": True, "stream": stream}
        post(f"{gateway.url}/v1/completions", {**ask, "prompt": prompts})
        post(f"{gateway.url}/v1/completions", {**ask, "prompt": "Hi", "n": 2})
        post(f"{gateway.url}/v1/chat/completions", {**ask, "messages": MESSAGES, "n": 2})
    assert [charged(line) for line in gateway.lines(6)] == [(tokens, 8), (1, 8), (37, 8)] * 2


def test_no_reply_of_llama_cpp_shows_what_another_tenant_has_cached(start_gateway):
    gateway = start_gateway({"app": {}, "other": {}})
    ask = {"model": "smol", "messages": MESSAGES, "max_tokens": 1}
    post(f"{gateway.url}/v1/chat/completions", ask, {"authorization": "Bearer other"})
    whole = json.loads(post(f"{gateway.url}/v1/chat/completions", ask))
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    *_, last = events(post(f"{gateway.url}/v1/chat/completions", {**ask, "stream": True}))
    for timings in (whole["timings"], last["timings"]):
        assert "predicted_n" in timings and not {"cache_n", "prompt_n"} & set(timings)
    start, *_ = events(post(f"{gateway.url}/v1/messages", {**ask, "stream": True}))
    assert start["message"]["usage"]["input_tokens"] == whole["usage"]["prompt_tokens"]


def test_the_sdk_s_default_retries_outlast_a_restart(binary, engine, tmp_path):
    listen, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
    config = {"listen": listen, "admin": {"listen": admin}, "anonymous": True}
    config["pools"] = [{"name": "smol", "backends": [engine]}]
    (tmp_path / "anteroom.yaml").write_text(json.dumps(config))
    serve = [binary, "serve", "--config", tmp_path / "anteroom.yaml"]
    chat = openai.OpenAI(base_url=f"http://{listen}/v1", api_key="none").chat.completions
    ask = partial(chat.create, model="smol", messages=MESSAGES)
    with running(serve, stdout=subprocess.PIPE) as old, ThreadPoolExecutor(1) as background:
        wait_for("the gateway", lambda: urllib.request.urlopen(f"http://{admin}/readyz"))
        with ask(stream=True, max_tokens=1500, extra_body={"ignore_eos": True}):
            old.terminate()
            wait_for("the drain", lambda: requests.get(f"http://{admin}/readyz").status_code == 503)
            answer = background.submit(ask, max_tokens=1)
            assert json.loads(old.stdout.readline())["outcome"] == "draining"
        old.wait()
        time.sleep(1)
        with running(serve):
            assert answer.result().choices
