"""The Files and Batch API, through the official SDK, to a real model."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pytest

from conftest import ROOT, free_port, running, wait_for

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
QUESTION = {"model": "smol", "messages": MESSAGES, "max_tokens": 12, "temperature": 0}


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, monkeypatch):
    if request.param == "sqlite":
        yield {"path": "anteroom.db"}
        return
    # Debian keeps the server's programs off the path, and they refuse to run as root.
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user or os.geteuid())
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        create = ["--no-sync", "--no-locale", "-EUTF8", "--auth=trust", "--username=a", "data"]
        subprocess.run([programs / "initdb", *create], check=True, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with running([programs / "postgres", "-Ddata", "-k", "", *address], **options) as server:
            is_ready = [programs / "pg_isready", "--quiet", *address]
            wait_for("PostgreSQL", lambda: subprocess.call(is_ready) == 0)
            monkeypatch.setenv("DATABASE_URL", f"postgres://a@127.0.0.1:{port}/postgres")
            yield {"url": {"env": "DATABASE_URL"}}
            server.send_signal(signal.SIGQUIT)
            server.wait()


def submit(client, url, bodies, **options):
    rows = [
        {"custom_id": str(number), "method": "POST", "url": url, "body": body}
        for number, body in enumerate(bodies)
    ]
    text = "\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")
    life = {"anchor": "created_at", "seconds": 3600}
    file = client.files.create(file=("in.jsonl", text), purpose="batch", expires_after=life)
    assert (file.bytes, file.expires_at - file.created_at) == (len(text), 3600)
    assert client.files.wait_for_processing(file.id).status == "processed"
    return client.batches.create(
        input_file_id=file.id, endpoint=url, completion_window="24h", **options
    ).id


def results(client, batch_id, status):
    wait_for(status, lambda: client.batches.retrieve(batch_id).status == status)
    batch = client.batches.retrieve(batch_id)
    files = [batch.output_file_id, batch.error_file_id]
    texts = [client.files.content(file).text if file else "" for file in files]
    return [[json.loads(line) for line in text.splitlines()] for text in texts]


def test_the_sdk_uploads_polls_pages_cancels_and_downloads(start_gateway, store):
    gateway = start_gateway({"app": {}, "other": {}}, store=store)
    client = gateway.openai("app", max_retries=0, _strict_response_validation=True)
    prompt = {"model": "smol", "prompt": "Once", "max_tokens": 5}
    ids = [
        submit(client, CHAT, [QUESTION, {**QUESTION, "max_tokens": 40}], metadata={"job": "é"}),
        submit(client, "/v1/completions", [prompt]),
        submit(
            client, "/v1/responses", [{"model": "smol", "input": "Hi", "max_output_tokens": 16}]
        ),
    ]
    chats, texts, responses = (
        [row["response"]["body"] for row in results(client, it, "completed")[0]] for it in ids
    )
    assert ["Paris" in chat["choices"][0]["message"]["content"] for chat in chats] == [True] * 2
    assert texts[0]["choices"][0]["text"] and responses[0]["output"]
    batch = client.batches.retrieve(ids[0])
    assert batch.metadata == {"job": "é"}
    assert batch.usage.total_tokens == sum(chat["usage"]["total_tokens"] for chat in chats)

    ids.append(submit(client, CHAT, [QUESTION] * 500))
    wait_for("a result", lambda: client.batches.retrieve(ids[-1]).request_counts.completed)
    assert client.batches.cancel(ids[-1]).status in ("cancelling", "cancelled")
    done, dropped = results(client, ids[-1], "cancelled")
    assert sorted(int(row["custom_id"]) for row in done + dropped) == list(range(500))
    assert done and {row["error"]["code"] for row in dropped} == {"batch_cancelled"}

    assert [batch.id for batch in client.batches.list(limit=3)] == ids[::-1]
    files = list(client.files.list(limit=2))
    assert len(files) == 9
    with pytest.raises(openai.NotFoundError):
        gateway.openai("other").files.content(files[0].id)
    assert all(client.files.delete(file.id).deleted for file in files)
    assert not list(client.files.list())


def test_the_manual_s_example_runs(start_gateway):
    gateway = start_gateway({"app": {}}, store={"path": "anteroom.db"})
    example = (ROOT / "docs/batch.md").read_text().split("```python")[1].split("```")[0]
    variables = {"OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "app"}
    printed = subprocess.check_output([sys.executable, "-c", example], env=variables, text=True)
    assert {"France", "Peru", "Kenya"} <= {line.split(" ")[0] for line in printed.splitlines()}
