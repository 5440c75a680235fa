"""llama.cpp running a small model, and gateways in front of it."""

import hashlib
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anthropic
import openai
import pytest

ROOT = Path(__file__).parent.parent
RIGS = ROOT / ".rigs"


def pytest_addoption(parser):
    parser.addoption("--engine", help="the URL of a running engine that serves `smol`")


def pytest_report_header(config):
    if url := config.getoption("--engine"):
        return [f"engine: {url}"]
    return [f"model: {name.read_text()}" for name in RIGS.glob("model/name")]


def wait_for(what, check, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if found := check():
                return found
        except OSError:
            pass
        time.sleep(0.05)
    pytest.fail(f"gave up waiting for {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, **streams):
    if not Path(command[0]).exists():
        pytest.fail(f"{command[0]} is missing; `make e2e` installs it")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="session")
def binary():
    command = ["cargo", "metadata", "--no-deps", "--format-version", "1"]
    metadata = json.loads(subprocess.check_output(command, cwd=ROOT))
    return Path(metadata["target_directory"]) / "debug/anteroom"


@contextmanager
def llama_server():
    """Yields its URL and its process."""
    port = free_port()
    flags = f"--alias smol --host 127.0.0.1 --port {port} --metrics --offline --no-ui"
    sizes = "--ctx-size 4096 --parallel 2 --threads 1 --cache-ram 0"
    command = [RIGS / "llama/bin/llama-server", "--model", RIGS / "model/smol.gguf"]
    with running(command + f"{flags} {sizes}".split(), stderr=subprocess.DEVNULL) as process:
        wait_for("llama.cpp", lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}", process


@pytest.fixture(scope="session")
def engine(request):
    if url := request.config.getoption("--engine"):
        yield url
        return
    with llama_server() as (url, _):
        yield url


class Gateway:
    def __init__(self, url, log):
        self.url = url
        self.log = log

    def openai(self, key, **options):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def anthropic(self, key, **options):
        return anthropic.Anthropic(base_url=self.url, api_key=key, **options)

    def lines(self, count):
        """The access log, once it has this many lines."""
        wait_for("the access log", lambda: self.log.read_text().count("\n") >= count)
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture
def start_gateway(binary, engine, tmp_path):
    """Starts a gateway whose keys are its tenants' names."""

    def start(tenants, pool=(), **settings):
        def key(name):
            return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest()}

        listen, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
        config = {
            "listen": listen,
            "admin": {"listen": admin},
            "pools": [{"name": "smol", "backends": [engine], **dict(pool)}],
            "tenants": [{"name": n, "keys": [key(n)], **rest} for n, rest in tenants.items()],
            **settings,
        }
        file, log = tmp_path / "anteroom.yaml", tmp_path / "access.log"
        file.write_text(json.dumps(config))
        output = stack.enter_context(log.open("w"))
        stack.enter_context(running([binary, "serve", "--config", file], stdout=output))
        wait_for("the gateway", lambda: urllib.request.urlopen(f"http://{admin}/readyz"))
        return Gateway(f"http://{listen}", log)

    with ExitStack() as stack:
        yield start
