"""Servers that cannot run here, as their documented replies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(handler, tls=None):
    """Yields the URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Engine(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, kind="application/json", **headers):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(200)
        for name, value in {"content-type": kind, "content-length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events):
        self.reply("".join(f"data: {json.dumps(it)}\n\n" for it in events), "text/event-stream")

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["content-length"])))


class Tgi(Engine):
    def do_GET(self):
        pages = {
            "/info": {"model_id": "org/m", "max_total_tokens": 2048},
            "/v1/models": {"data": [{"id": "org/m", "owned_by": "org/m"}]},
        }
        self.reply(pages.get(self.path, ""))

    def chat(self, body):
        message = {"role": "assistant", "content": f"I am {body['model']}"}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        usage = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
        about = {"id": "", "object": "chat.completion", "created": 1, "system_fingerprint": "3"}
        self.reply({**about, "model": "org/m", "choices": [choice], "usage": usage})

    def do_POST(self):
        body = self.body()
        if self.path == "/v1/chat/completions":
            return self.chat(body)
        assert self.path == "/"
        tokens = [{"id": 1, "text": it, "logprob": -0.5, "special": False} for it in ("a", " b")]
        details = {"finish_reason": "length", "generated_tokens": 2, "seed": None}
        if body.get("stream"):
            events = [{"index": at, "token": it} for at, it in enumerate(tokens)]
            last = {**details, "input_length": 5} if body["parameters"].get("details") else None
            events[-1].update(generated_text="a b", details=last)
            self.stream(events)
        else:
            answer = {
                "generated_text": "a b",
                "details": {**details, "prefill": [], "tokens": tokens},
            }
            self.reply([answer], x_prompt_tokens=5, x_generated_tokens=2)


class BreakingResponses(Engine):
    """Begins an answer on the Responses API as vLLM does, and never ends it."""

    def do_GET(self):
        self.reply({"data": [{"id": "m"}]})

    def do_POST(self):
        self.body()
        response = {"id": "resp_1", "created_at": 1, "model": "m", "output": []}
        item = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
        place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
        part = {"type": "output_text", "text": "", "annotations": []}
        events = [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            {"type": "response.content_part.added", **place, "part": part},
            {"type": "response.output_text.delta", **place, "delta": "Half"},
        ]
        self.stream({**event, "sequence_number": at} for at, event in enumerate(events))
