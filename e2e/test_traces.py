"""Traces, as a receiver built on OpenTelemetry's own protocol definitions gets them."""

import gzip
import ssl
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from conftest import free_port, running, wait_for
from stand_ins import Engine, serving

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
MESSAGES = [{"role": "user", "content": "a private prompt"}]


@contextmanager
def over_http(exports, authority=None, is_mutual=False):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(gzip.decompress(body)))
            self.send_response(200)
            self.end_headers()

    tls = authority and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if authority:
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.configure_trust(tls)
        tls.verify_mode = ssl.CERT_REQUIRED if is_mutual else ssl.CERT_NONE
    with serving(Receiver, tls) as url:
        yield url


@contextmanager
def over_grpc(exports, authority=None, is_mutual=False):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    if authority:
        own = authority.issue_cert("127.0.0.1")
        pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())
        tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), is_mutual)
        url = f"https://127.0.0.1:{server.add_secure_port('127.0.0.1:0', tls)}"
    else:
        url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield url
    finally:
        server.stop(0)


@pytest.fixture
def engine(binary):
    address = f"127.0.0.1:{free_port()}"
    with running([binary, "mock", "--model", "m", "--step-ms", "15", "--listen", address]):
        wait_for("the engine", lambda: urllib.request.urlopen(f"http://{address}/health"))
        yield f"http://{address}"


@pytest.fixture
def export_to(monkeypatch):
    def configure(url, protocol="http/protobuf"):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")

    return configure


def whole_trace(exports):
    """The request's span and its children in order, once the request has ended."""

    def find():
        scopes = [scope for it in exports for own in it.resource_spans for scope in own.scope_spans]
        spans = [span for scope in scopes for span in scope.spans if span.trace_id.hex() == TRACE]
        spans.sort(key=lambda span: span.start_time_unix_nano)
        return spans if spans and spans[0].parent_span_id.hex() == PARENT else None

    return wait_for("the trace", find, 30)


def attributes(span):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}


def ask(gateway, tenant, tokens, **options):
    chat = gateway.openai(tenant, max_retries=0).chat.completions
    return chat.create(model="m", messages=MESSAGES, max_tokens=tokens, stream=True, **options)


each_protocol = pytest.mark.parametrize(
    ("protocol", "receiver"), [("http/protobuf", over_http), ("grpc", over_grpc)]
)


@each_protocol
def test_a_request_that_is_queued_preempted_and_continued_is_one_trace(
    start_gateway, export_to, protocol, receiver
):
    exports = []
    with receiver(exports) as url:
        export_to(url, protocol)
        tenants = {"chat": {"class": "interactive"}, "jobs": {"class": "batch"}}
        gateway = start_gateway(tenants, pool={"max_concurrency_per_backend": 1})
        first = ask(gateway, "chat", 100)
        job = ask(gateway, "jobs", 200, extra_headers=TRACEPARENT)
        list(first)
        for _ in range(10):
            next(job)
        list(ask(gateway, "chat", 5))
        list(job)
        request, *steps = whole_trace(exports)

    assert request.name == "chat m"
    assert {step.parent_span_id for step in steps} == {request.span_id}
    assert [(step.name, attributes(step)["anteroom.result"]) for step in steps] == [
        ("wait", "granted"),
        ("attempt", "preempted"),
        ("wait", "granted"),
        ("attempt", "ok"),
    ]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.usage.output_tokens": 200,
        "anteroom.tenant": "jobs",
    }
    assert expected.items() <= attributes(request).items()
    assert "private" not in str(exports)
    assert gateway.lines(3)[-1]["trace_id"] == TRACE


@each_protocol
@pytest.mark.parametrize(
    "variables",
    [
        {"SSL_CERT_FILE": "authority"},
        {
            "OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE": "authority",
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": "certificate",
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": "key",
        },
    ],
    ids=["system", "mutual"],
)
def test_traces_reach_a_receiver_over_tls(
    start_gateway, export_to, monkeypatch, tmp_path, protocol, receiver, variables
):
    exports, authority = [], trustme.CA()
    client = authority.issue_cert("gateway")
    authority.cert_pem.write_to_path(tmp_path / "authority")
    client.cert_chain_pems[0].write_to_path(tmp_path / "certificate")
    client.private_key_pem.write_to_path(tmp_path / "key")
    for name, file in variables.items():
        monkeypatch.setenv(name, str(tmp_path / file))
    with receiver(exports, authority, is_mutual="key" in variables.values()) as url:
        export_to(url, protocol)
        list(ask(start_gateway({"app": {}}), "app", 1, extra_headers=TRACEPARENT))
        assert [span.name for span in whole_trace(exports)] == ["chat m", "attempt"]


@pytest.mark.parametrize(("file", "cause"), [("absent", "cannot read"), (__file__, "PEM")])
def test_an_unusable_certificate_is_named_at_start(
    binary, engine, export_to, monkeypatch, file, cause
):
    export_to("https://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", file)
    command = [binary, "serve", "--backend", engine, "--listen", "127.0.0.1:0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert ended.returncode != 0
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in ended.stderr
    assert cause in ended.stderr


def test_the_engine_is_told_the_attempt_as_its_parent(start_gateway, export_to, monkeypatch):
    exports, parents = [], []

    class Traced(Engine):
        def do_GET(self):
            self.reply({"data": [{"id": "m"}]})

        def do_POST(self):
            self.body()
            parents.append(self.headers["traceparent"])
            self.stream([{"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}])

    with over_http(exports) as url, serving(Traced) as traced:
        export_to(url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
        gateway = start_gateway({"app": {}}, pool={"backends": [traced]})
        list(ask(gateway, "app", 1, extra_headers=TRACEPARENT))
        _, attempt = whole_trace(exports)
    assert parents == [f"00-{TRACE}-{attempt.span_id.hex()}-01"]


def test_serving_goes_on_while_the_receiver_is_gone_or_hangs(start_gateway, export_to):
    has_export, may_answer = threading.Event(), threading.Event()

    class Hanging(BaseHTTPRequestHandler):
        def do_POST(self):
            has_export.set()
            may_answer.wait()

    with serving(Hanging) as url:
        export_to(url)
        gateway = start_gateway({"app": {}})
        list(ask(gateway, "app", 1))
        assert has_export.wait(30)
        for _ in range(10):
            list(ask(gateway, "app", 1, timeout=5))
        may_answer.set()
    for _ in range(10):
        list(ask(gateway, "app", 1, timeout=5))
    assert [line["outcome"] for line in gateway.lines(21)] == ["ok"] * 21
